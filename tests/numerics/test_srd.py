import math

import numpy as np
import pandas as pd
import pytest
import scipy.special
import torch
from linear_operator.operators import DiagLinearOperator
from scipy import integrate, stats
from support import F64, base_kernel, grid, normal, share_of_draws, uniform

from gpytorch_constraints import lanczos_root, srd_probability
from gpytorch_constraints.numerics.chi import ChiTail

Phi, phi = stats.norm.cdf, stats.norm.pdf


def tolerance(probability):
    return 0.003 if probability > 0.9 else 0.006


@pytest.mark.parametrize(("lower", "upper"), [(None, 1.0), (-1.0, None), (-0.5, 2.0), (1.0, 3.0), (None, -2.0)])
def test_one_dimension_is_exact(lower, upper):
    expected = Phi(((9e9 if upper is None else upper) - 0.3) / 2) - Phi(((-9e9 if lower is None else lower) - 0.3) / 2)
    assert srd_probability([0.3], [[2.0]], lower, upper).item() == pytest.approx(expected, abs=1e-12)


@pytest.mark.parametrize("seed", range(12))
def test_independent_rows_in_random_boxes_with_means_inside_and_outside(seed):
    size = 2 + seed
    mean, sd = normal(size, seed=seed), 0.5 + uniform(size, seed=seed)
    lower, upper = -1 - 3 * uniform(size, seed=seed + 50) - seed / 5, 1 + 3 * uniform(size, seed=seed + 99) + seed / 5
    lower[0] = mean[0] + 0.3 if seed % 2 else -math.inf
    upper[0] = lower[0].clamp_min(0) + 3
    expected = np.prod(Phi((upper - mean) / sd) - Phi((lower - mean) / sd))
    assert srd_probability(mean, sd.diag(), lower, upper).item() == pytest.approx(expected, abs=tolerance(expected))


@pytest.mark.parametrize("limit", [-0.5, 0.0, 1.5, 2.8])
def test_equicorrelated_rows_match_quadrature(limit):
    size = 30
    expected = integrate.quad(lambda t: phi(t) * Phi(limit * math.sqrt(2) - t) ** size, -9, 9)[0]
    root = lanczos_root((torch.eye(size, dtype=F64) + 1) / 2)
    assert srd_probability(torch.zeros(size), root, upper=limit).item() == pytest.approx(
        expected, abs=tolerance(expected)
    )


@pytest.mark.parametrize("kernel", ["rbf", 2.5, 1.5])
@pytest.mark.parametrize("slack", [1.3, 3.0])
def test_values_slopes_and_curvatures_together_match_a_million_draws(kernel, slack):
    module = base_kernel(kernel).double()
    module.lengthscale = 0.5
    identity = torch.eye(24, dtype=F64)
    rows = torch.cat([identity, identity.diff(dim=0) * 23, identity.diff(n=2, dim=0) * 23**2])
    covariance = rows @ module(grid(24)).to_dense().detach() @ rows.T
    mean = slack * covariance.diagonal().sqrt()
    expected = share_of_draws(mean, covariance, lambda draws: draws >= 0, 10**6)
    assert srd_probability(mean, lanczos_root(covariance), 0).item() == pytest.approx(expected, abs=tolerance(expected))


def test_two_independent_normals_below_one_with_gradients_in_mean_and_covariance():
    mean, covariance = torch.zeros(2, dtype=F64, requires_grad=True), torch.eye(2, dtype=F64, requires_grad=True)
    probability = srd_probability(mean, lanczos_root(covariance), upper=torch.ones(2))
    probability.backward()
    edge, corner = -phi(1) * Phi(1), phi(1) ** 2
    assert probability.item() == pytest.approx(Phi(1) ** 2, abs=2e-4)
    assert mean.grad.tolist() == pytest.approx([edge, edge], abs=1e-3)
    assert covariance.grad.flatten().tolist() == pytest.approx([edge / 2, corner / 2, corner / 2, edge / 2], abs=1e-3)


@pytest.mark.parametrize("first_mean", [0.2, -2.4])
def test_gradients_match_finite_differences(first_mean):
    mean = torch.tensor([[first_mean, 0.5, -0.3, 0.1], [0.0, 0.1, 0.2, 0.3]], dtype=F64)
    inputs = [part.requires_grad_() for part in (mean, normal(4, 3), -2 - uniform(4), 2 + uniform(2, 4))]
    assert torch.autograd.gradcheck(lambda *parts: srd_probability(*parts, num_directions=256), inputs)


@pytest.mark.parametrize("size", [1, 2, 5])
def test_gradient_when_the_mean_lies_on_its_limits(size):
    mean = torch.zeros(size, dtype=F64, requires_grad=True)
    probability = srd_probability(mean, torch.eye(size), lower=0)
    probability.backward()
    assert probability.item() == pytest.approx(0.5**size, abs=0.002)
    assert mean.grad.tolist() == pytest.approx([phi(0) * 0.5 ** (size - 1)] * size, rel=0.2)


def test_infinite_limits_and_rows_without_variance():
    mean = torch.tensor([0.0, 1.0, 0.0], dtype=F64, requires_grad=True)
    root = torch.tensor([[1.0, 0], [0, 0], [0.6, 0.8]], dtype=F64, requires_grad=True)
    upper = torch.tensor([[1.0, 1.0, math.inf], [1.0, 0.999, math.inf]], dtype=F64, requires_grad=True)
    probability = srd_probability(mean, root, -math.inf, upper)
    probability.sum().backward()
    assert probability.tolist() == pytest.approx([Phi(1), 0], abs=1e-3)
    assert upper.grad.flatten().tolist() == pytest.approx([phi(1), 0, 0, 0, 0, 0], abs=1e-3)
    assert mean.grad.isfinite().all() and root.grad.isfinite().all()
    assert srd_probability(mean, root) == 1
    assert srd_probability(mean, root, lower=math.inf) == 0
    assert srd_probability(mean, root[:, :0], upper=1) == 1
    assert srd_probability(mean[:0], root[:0], upper=1) == 1
    assert srd_probability(mean[:1], root[:1], 0, 0).item() == pytest.approx(0, abs=1e-9)


def test_a_batch_of_mixed_rank_equals_its_members():
    mean, root = normal(2, 3, 12) / 2, normal(3, 12, 7, seed=1) / 3
    root[0, :, 2:] = 0
    mean[1, 1, 0] = 2.2
    batch = srd_probability(mean, root, -3, 2)
    for i, j in np.ndindex(2, 3):
        alone = srd_probability(mean[i, j], root[j, :, :2] if j == 0 else root[j], -3, 2)
        assert batch[i, j].item() == pytest.approx(alone.item(), abs=1e-8)


def test_the_result_depends_on_the_seed_alone():
    mean, root = normal(5), normal(5, 4)
    before = torch.get_rng_state()
    first = srd_probability(mean, root, upper=3, seed=7)
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(99)
    assert first == srd_probability(mean, root, upper=3, seed=7) != srd_probability(mean, root, upper=3, seed=8)


def test_containers_units_and_dtypes():
    mean, root = torch.tensor([0, 1]), torch.tensor([[2, 0], [1, 1]])
    expected = srd_probability(mean.double(), root.double(), upper=2.0).item()
    assert srd_probability(mean, root, upper=2) == expected
    assert srd_probability(pd.Series([0, 1]), pd.DataFrame(root.numpy()), upper=np.array([2, 2])) == expected
    for scale in (1e-12, 1e12):
        assert srd_probability(mean.double() * scale, root.double() * scale, upper=2 * scale).item() == pytest.approx(
            expected
        )
    single = srd_probability(mean.float(), root.float(), upper=2)
    assert single.dtype == torch.float32 and single.item() == pytest.approx(expected)


def test_columns_numbers_and_operators_mean_what_vectors_and_matrices_do():
    expected = srd_probability(np.zeros(3), np.eye(3), upper=1)
    assert expected.item() == pytest.approx(Phi(1) ** 3, abs=1e-3)
    assert srd_probability(np.zeros((3, 1)), np.eye(3), upper=pd.DataFrame([1, 1, 1])).equal(expected)
    batch = srd_probability(np.zeros(3), np.eye(3), upper=[[0], [1], [2]])
    assert batch.tolist() == pytest.approx([Phi(limit) ** 3 for limit in range(3)], abs=3e-3)
    assert srd_probability(0, DiagLinearOperator(torch.ones(3, dtype=F64)), upper=1).equal(expected)
    assert srd_probability([0, 0], [1, 2], upper=1).item() == pytest.approx(Phi(0.5))
    assert srd_probability(np.zeros((0, 3)), np.eye(3), upper=1).shape == (0,)


def test_a_batch_taken_in_groups_equals_its_members():
    mean, root = (normal(25, 1500) / 4).requires_grad_(), normal(1500, 40, seed=1) / 8
    batch = srd_probability(mean, root, upper=3, num_directions=64)
    gradient = torch.autograd.grad(batch.sum(), mean)[0]
    for member in (0, 24):
        alone = srd_probability(mean[member], root, upper=3, num_directions=64)
        assert batch[member].item() == pytest.approx(alone.item(), abs=1e-8) and 0.1 < alone < 0.99
        torch.testing.assert_close(gradient[member], torch.autograd.grad(alone, mean)[0][member])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"mean": [0, math.nan]}, "mean has 1 NaN or infinite"),
        ({"root": [[math.inf], [1]]}, "root has 1 NaN or infinite"),
        ({"root": [[1.0]]}, "one row of the root per entry"),
        ({"upper": math.nan}, "upper has 1 NaN"),
        ({"upper": [1, 2, 3]}, "do not broadcast"),
        ({"lower": [0, 3], "upper": 2}, "lower = 3 above upper = 2 at index 1"),
        ({"num_directions": 0}, "num_directions is 0"),
        ({"num_directions": 10**12}, "expected at most"),
        ({"root": np.ones((2, 30_000))}, "30,000 columns"),
        ({"mean": ["a", "b"]}, "mean must be a rectangular array"),
    ],
)
def test_bad_input(arguments, message):
    with pytest.raises(ValueError, match=message):
        srd_probability(**{"mean": [0, 0], "root": [[1.0], [1.0]], **arguments})


@pytest.mark.parametrize("dofs", [(1,), (2,), (1, 2, 7, 48), (3, 200)])
def test_the_chi_tail_is_the_incomplete_gamma_function(dofs):
    half_dof = torch.tensor(dofs, dtype=torch.float64).view(-1, 1, 1) / 2
    s = torch.logspace(-12, 6, 200, dtype=torch.float64).expand(len(dofs), 1, -1)
    expected = torch.from_numpy(scipy.special.gammaincc(half_dof.numpy(), s.numpy()))
    torch.testing.assert_close(ChiTail(half_dof)(s), expected, atol=1e-200, rtol=1e-8)
