import math

import pytest
import torch
from linear_operator import LinearOperator
from linear_operator.operators import RootLinearOperator
from support import F64, base_kernel, grid, normal
from torch.testing import assert_close

from gpytorch_constraints import lanczos_root, srd_probability


def rbf(size, lengthscale=0.2):
    x = grid(size)
    return torch.exp(-(((x[:, None] - x) / lengthscale) ** 2) / 2)


def with_spectrum(values, seed=0):
    vectors = torch.linalg.qr(normal(len(values), len(values), seed=seed)).Q
    return vectors * values @ vectors.T


class OnlyProducts(LinearOperator):
    """`factor @ factor.T`, which can only be multiplied by a few columns."""

    def __init__(self, factor):
        super().__init__(factor)
        self.factor = factor

    def _matmul(self, columns):
        assert columns.shape[-1] <= 32
        return self.factor @ (self.factor.mT @ columns)

    def _size(self):
        return torch.Size([len(self.factor)] * 2)

    def _transpose_nonbatch(self):
        return self


@pytest.mark.parametrize("size", [1, 4, 1000])
def test_identity(size):
    root = lanczos_root(torch.eye(size, dtype=F64))
    assert_close(root @ root.T, torch.eye(size, dtype=F64), atol=1e-10, rtol=0)


@pytest.mark.parametrize("size", [4, 100])
def test_zero_matrix(size):
    zero = torch.zeros(size, size, dtype=F64, requires_grad=True)
    root = lanczos_root(zero)
    root.sum().backward()
    assert root.shape == (size, 1) and not root.any() and zero.grad.isfinite().all()


@pytest.mark.parametrize("scale", [1e-12, 1e-6, 1e12])
def test_scale_only_scales_the_root(scale):
    assert_close(lanczos_root(rbf(150) * scale) / math.sqrt(scale), lanczos_root(rbf(150)), atol=1e-6, rtol=0)


@pytest.mark.parametrize("kernel", ["rbf", 2.5, 0.5])
@pytest.mark.parametrize("tol", [1e-2, 1e-4, 1e-8])
def test_the_tolerance_is_met_with_nearly_the_least_rank(kernel, tol):
    covariance = base_kernel(kernel).double()(3 * grid(200)).to_dense().detach()
    root = lanczos_root(covariance, tol=tol)
    least = int((torch.linalg.eigvalsh(covariance).cumsum(0) > tol * 100).sum())
    assert 200 - root.square().sum() <= tol * 200
    assert root.shape[-1] <= least  # the best root for half the tolerance


@pytest.mark.parametrize("seed", range(8))
def test_random_spectra_with_repeats_and_gaps(seed):
    repeats = 5 + 7 * seed
    values = torch.tensor([5.0] * repeats + [1.0] * 20 + [0.5**k for k in range(seed, 12)] + [0.0] * 40, dtype=F64)
    covariance = with_spectrum(values, seed)
    root = lanczos_root(covariance)
    assert_close(root @ root.T, covariance, atol=2e-4, rtol=0)


def test_small_rows_survive_beside_large_ones():
    scale = torch.ones(120, dtype=F64)
    scale[60:] = 1e-4
    covariance = torch.block_diag(rbf(60), rbf(60)) * scale * scale[:, None]
    assert_close(lanczos_root(covariance).square().sum(-1), scale**2, atol=0, rtol=2e-4)


def test_a_given_rank_is_the_best_of_that_rank():
    values, vectors = torch.linalg.eigh(rbf(200, 0.1))
    root = lanczos_root(rbf(200, 0.1), 5)
    assert_close(root @ root.T, vectors[:, -5:] * values[-5:] @ vectors[:, -5:].T, atol=1e-6, rtol=0)
    assert lanczos_root(rbf(200), 40).shape == (200, 40)


def test_a_batch_of_mixed_rank_equals_its_members():
    members = [rbf(90, 1.0), 1e-9 * rbf(90, 0.03), torch.zeros(90, 90, dtype=F64), torch.ones(90, 90, dtype=F64)]
    batch = torch.stack(members).requires_grad_()
    roots = lanczos_root(batch)
    (roots * normal(*roots.shape)).sum().backward()
    assert batch.grad.isfinite().all()
    for member, root in zip(members, roots, strict=True):
        alone = lanczos_root(member)
        assert_close(root[:, : alone.shape[1]], alone, atol=1e-6 * member.max().sqrt(), rtol=0)
        assert not root[:, alone.shape[1] :].any()


@pytest.mark.parametrize("rank", [None, 3])
@pytest.mark.parametrize("factor", [normal(6, 8), normal(60, 4)])
def test_gradient_of_the_root_itself(factor, rank):
    assert torch.autograd.gradcheck(lambda f: lanczos_root(f @ f.T, rank), factor.requires_grad_(), fast_mode=True)


def test_gradient_at_repeated_eigenvalues():
    assert torch.autograd.gradcheck(lambda f: lanczos_root(f @ f.T), torch.eye(4, dtype=F64, requires_grad=True))


def test_gradient_of_a_probability_in_the_lengthscale():
    def probability(lengthscale):
        return srd_probability(torch.zeros(200), lanczos_root(rbf(200, lengthscale)), upper=2, num_directions=2048)

    lengthscale = torch.tensor(0.17, dtype=F64, requires_grad=True)
    difference = (probability(0.17 + 1e-5) - probability(0.17 - 1e-5)) / 2e-5
    assert_close(torch.autograd.grad(probability(lengthscale), lengthscale)[0], difference, rtol=2e-3, atol=0)


@pytest.mark.parametrize("operator", [OnlyProducts, RootLinearOperator])
def test_an_operator_far_too_large_to_densify(operator):
    factor, weights = normal(100_000, 6).requires_grad_(), normal(100_000, seed=1)
    root = lanczos_root(operator(factor))
    assert root.shape == (100_000, 6)
    ours, exact = ((weights @ f).square().sum() for f in (root, factor))
    assert_close(ours, exact)
    assert_close(torch.autograd.grad(ours, factor), torch.autograd.grad(exact, factor))


def test_a_kernel_as_the_operator_passes_gradients_to_its_lengthscale():
    kernel = base_kernel("rbf").double()
    ours, exact = lanczos_root(kernel(3 * grid(80))).sum(0).square().sum(), kernel(3 * grid(80)).to_dense().sum()
    assert_close(*(torch.autograd.grad(value, kernel.raw_lengthscale) for value in (ours, exact)), rtol=1e-4, atol=0)


def test_float32_and_determinism():
    before = torch.get_rng_state()
    root = lanczos_root(rbf(500).float())
    assert torch.equal(before, torch.get_rng_state()) and torch.equal(root, lanczos_root(rbf(500).float()))
    assert root.dtype == torch.float32 and root.shape[1] < 14
    assert_close(root @ root.T, rbf(500).float(), atol=5e-5, rtol=0)


@pytest.mark.parametrize(
    ("covariance", "options", "message"),
    [
        (torch.ones(3, 4), {}, "expected a square matrix"),
        (torch.full((3, 3), math.nan), {}, "NaN or infinite"),
        (torch.eye(70).fill_diagonal_(math.inf), {}, "NaN or infinite"),
        (torch.ones(70, 70).tril(), {}, "not symmetric"),
        (torch.stack([torch.eye(2), -torch.eye(2)]), {}, "batch index 1 has a negative eigenvalue"),
        (rbf(100) - torch.eye(100), {}, "negative eigenvalue"),
        (torch.eye(3), {"rank": 0}, "rank is 0"),
        (torch.eye(3), {"tol": -1}, "tol is -1"),
    ],
)
def test_bad_input(covariance, options, message):
    with pytest.raises(ValueError, match=message):
        lanczos_root(covariance, **options)


def test_a_member_of_high_rank_leaves_the_others_as_they_are_alone():
    x = grid(330)
    covariance = torch.stack([torch.exp(-5 * (x[:, None] - x).abs()), rbf(330)])
    root, alone = lanczos_root(covariance), lanczos_root(covariance[1])
    assert_close(root @ root.mT, covariance, atol=1e-4, rtol=0)
    assert_close(root[1], torch.nn.functional.pad(alone, (0, root.shape[-1] - alone.shape[-1])))


def test_a_root_too_large_to_hold_is_refused():
    with pytest.raises(ValueError, match="Ask for a lower rank"):
        lanczos_root(RootLinearOperator(torch.ones(10**6, 1)), rank=10**4)
