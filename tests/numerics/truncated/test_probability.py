"""The log-probability against closed forms, Monte Carlo and finite differences."""

import math

import pytest
import torch
from scipy import stats
from support import grid, normal
from test_devices import only_the_inputs_device
from torch.testing import assert_close

from gpytorch_constraints.errors import NonFiniteError
from gpytorch_constraints.numerics.truncated.probability import log_probability


def eye(size):
    return torch.eye(size, dtype=torch.float64)


def value(rows, limits):
    return log_probability(*(torch.as_tensor(part, dtype=torch.float64)[None] for part in (rows, limits))).item()


def covariance(points, lengthscale, kernel):
    r = torch.cdist(points, points) / lengthscale
    smooth = (-(r**2) / 2).exp() if kernel == "rbf" else (1 + 5**0.5 * r + 5 * r**2 / 3) * (-(5**0.5) * r).exp()
    return smooth + 1e-10 * eye(len(points))


def prior_and_posterior(shape, kernel):
    """Rows and limits for both, as a batch. The data are noisy values of a sigmoid at six of the knots."""
    if shape == "grid":
        points, steps = torch.cartesian_prod(grid(6), grid(6)), eye(6).diff(dim=0)
        rows, limits = -torch.cat([torch.kron(steps, eye(6)), torch.kron(eye(6), steps)]), 0.0
    else:
        points = grid(50).view(-1, 1)
        rows, limits = (-eye(50).diff(dim=0), 0.0) if shape == "increasing" else (torch.cat([eye(50), -eye(50)]), 0.5)
    root = torch.linalg.cholesky(covariance(points, 1.0 if shape == "grid" else 0.4, kernel))
    seen = grid(6, 0, len(points) - 1).long()
    features, y = root[seen] / 0.15, (torch.sigmoid(8 * (points[seen].mean(-1) - 0.5)) - 0.5) / 0.15
    whitened = torch.linalg.cholesky(torch.linalg.inv(eye(len(points)) + features.T @ features))
    mean = root @ whitened @ whitened.T @ features.T @ y
    return rows @ torch.stack([root, root @ whitened]), limits - torch.stack([0 * mean, mean]) @ rows.T


@pytest.mark.parametrize("kernel", ["rbf", "matern"])
@pytest.mark.parametrize("shape", ["increasing", "bounded", "grid"])
def test_gaussian_processes_match_monte_carlo(shape, kernel):
    rows, limits = prior_and_posterior(shape, kernel)
    counts = torch.zeros(2)
    for rounds in range(1, 200):
        counts += (normal(20_000, rows.shape[-1], seed=rounds) @ rows.mT <= limits.unsqueeze(1)).all(-1).sum(-1)
        if counts.min() > 300:
            break
    assert counts.min() > 300
    error = log_probability(rows, limits) - (counts / (20_000 * rounds)).log()
    assert error.abs().max() < 0.2 and error.diff().abs() < 0.2


@pytest.mark.parametrize("size", [10, 50, 200])
def test_ordered_normals(size):
    assert value(-eye(size).diff(dim=0), torch.zeros(size - 1)) == pytest.approx(-math.lgamma(size + 1), rel=1e-3)


@pytest.mark.parametrize("repeats", [1, 40])
@pytest.mark.parametrize("limit", [3.0, 0.0, -5.0, -40.0, -1e4])
def test_independent_walls_are_exact_however_often_repeated(limit, repeats):
    lengths = grid(3 * repeats, 1e-6, 1e3)
    found = value(eye(3).repeat(repeats, 1) * lengths.view(-1, 1), limit * lengths)
    assert found == pytest.approx(3 * stats.norm.logcdf(limit), rel=1e-9, abs=1e-6)


@pytest.mark.parametrize(("lower", "upper"), [(-2, 2), (-0.5, 0.5), (0, 2), (2, 2.5), (0, 1e-7)])
def test_slabs(lower, upper):
    exact = math.log(stats.norm.cdf(upper) - stats.norm.cdf(lower))
    assert value([[1], [-1]], [upper, -lower]) == pytest.approx(exact, abs=0.01)


def test_rows_that_always_hold_change_nothing():
    assert value(torch.zeros(0, 2), torch.zeros(0)) == pytest.approx(0, abs=1e-12)
    assert value([[0, 0], [1, 2], [0, 3], [1, 1]], [0, math.inf, 0, 50]) == pytest.approx(math.log(0.5))


@pytest.mark.parametrize("shift", [0.0, 1e3, -1e3])
@pytest.mark.parametrize("shape", ["increasing", "bounded", "grid"])
def test_gradient_matches_finite_differences(shape, shift):
    rows, limits = prior_and_posterior(shape, "rbf")
    limits = limits + shift * rows[..., 1]
    turn, move = rows @ normal(rows.shape[-1], rows.shape[-1]), rows @ normal(rows.shape[-1], seed=1)

    def along(step):
        return log_probability(rows + step[0] * turn, limits + step[1] * move) @ rows.new_tensor([1, -2])

    (gradient,) = torch.autograd.grad(along(step := rows.new_zeros(2).requires_grad_()), step)
    differences = torch.stack([(along(step) - along(-step)) / 2e-5 for step in 1e-5 * eye(2)])
    assert_close(gradient, differences, rtol=1e-4, atol=1e-4)


def test_a_batch_equals_its_members_with_finite_gradients():
    rows, limits = normal(3, 9, 4), normal(3, 9, seed=1).abs()
    rows[0, :2], rows[1, 1], limits[1, 1], limits[0, 4:6], limits[2] = 0, rows[1, 0], limits[1, 0], math.inf, math.inf

    def with_gradients(*parts):
        parts = [part.clone().requires_grad_() for part in parts]
        result = log_probability(*parts)
        return result, *torch.autograd.grad(result.sum(), parts)

    with only_the_inputs_device():
        together = with_gradients(rows, limits)
    apart = zip(*map(with_gradients, rows.split(1), limits.split(1)), strict=True)
    assert_close(together, [torch.cat(parts) for parts in apart], rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize(
    ("rows", "limits"),
    [
        ([[1, 2], [-1, -2]], [0.3, -0.3]),
        ([[0.1, 0], [0, 0.7], [-0.3, -0.3]], [0.1, 0.7, -0.6]),
        ([[1, 2], [-1, -2]], [0, -1]),
        ([[0, 0]], [-1]),
    ],
)
def test_no_volume_raises(rows, limits):
    with pytest.raises(ValueError, match=r"no volume.*equality"):
        value(rows, limits)


def test_nan_raises():
    with pytest.raises(NonFiniteError):
        value([[1.0]], [math.nan])
