"""The problems that basis models pose, in whitened coordinates, with smooth priors and little noise."""

import math

import pytest
import torch
from linear_operator import operators as ops
from qp_problems import least_distance, monotone_block, reference
from support import F64, uniform
from torch.nn.functional import pad
from torch.testing import assert_close

from gpytorch_constraints import BlockDiagonal, InfeasibleConstraintError, QPLayer

own = pytest.mark.parametrize("solver", ["auto", "torch"])
priors = pytest.mark.parametrize(("kernel", "lengthscale"), [(2.5, 0.7), (2.5, 3.0), ("rbf", 0.7), ("rbf", 3.0)])
wiggles = pytest.mark.parametrize("wiggle", [0, 2])  # with one, the data contradict the shape


def additive(blocks, kernel, lengthscale, noise, wiggle):
    """A block's root and rows; the features, `rows x blocks x 36`, and the targets, both over the noise's sd."""
    x = uniform(6 * blocks, blocks, 2)
    y = (torch.atan(3 * (x[..., 0] + 2 * x[..., 1])) + wiggle * torch.sin(9 * x[..., 0])).sum(-1)
    root, rows, features = monotone_block(6, 2, kernel, lengthscale, x)
    return root, rows, features / math.sqrt(noise), (y - y.mean()) / math.sqrt(noise)


def objective_terms(features, y, curvature):
    Q = ops.SumLinearOperator(ops.DiagLinearOperator(curvature), ops.RootLinearOperator(features.T))
    return Q, -features.T @ y


def assert_as_good_as_clarabel(z, features, y, curvature, G, h):
    """Clarabel gets the residuals as variables, so that it never sees the product of the features."""
    scale, count = y.abs().max(), len(y)
    Q = torch.cat([curvature, torch.ones(count, dtype=F64)]).diag()
    A = torch.cat([features, -torch.eye(count, dtype=F64)], -1) / scale
    best = reference(Q, 0 * Q[0], pad(G, (0, count)), h, A, y / scale)[: len(z)]
    ours, theirs = (float(curvature @ u**2 + (features @ u - y).square().sum()) for u in (z, best))
    assert ours == pytest.approx(theirs, rel=1e-5)
    assert (G @ z - h).max() < 1e-9


@own
@priors
@wiggles
@pytest.mark.parametrize("noise", [1e-2, 1e-6, 1e-10])
@pytest.mark.parametrize("blocks", [3, 7])
def test_an_additive_mode(solver, kernel, lengthscale, wiggle, noise, blocks):
    root, rows, features, y = additive(blocks, kernel, lengthscale, noise, wiggle)
    features, G = features.flatten(1), BlockDiagonal(*[rows] * blocks)
    Q, p = objective_terms(features, y, torch.ones(36 * blocks, dtype=F64))
    z = QPLayer(solver=solver)(Q, p, G, torch.zeros(60 * blocks))
    factor = torch.linalg.qr(torch.cat([features, torch.eye(len(p), dtype=F64)])).R.T
    expected = least_distance(None, p, G.to_dense(), factor=factor)
    # The rounding of p alone moves the mode by about 1e-14 / noise.
    assert_close(z.view(-1, 36) @ root.T, expected.view(-1, 36) @ root.T, atol=1e-8 + 3e-13 / noise, rtol=0)


@own
@priors
@wiggles
@pytest.mark.parametrize("noise", [1e-3, 1e-6])
@pytest.mark.parametrize("blocks", [2, 6])
def test_a_bound_on_a_sum_of_blocks(solver, kernel, lengthscale, wiggle, noise, blocks):
    root, rows, features, y = additive(blocks, kernel, lengthscale, noise, wiggle)
    features, curvature = pad(features, (0, 1)).flatten(1), pad(torch.ones(36, dtype=F64), (0, 1)).repeat(blocks)
    rows = torch.cat([pad(rows, (0, 1)), pad(root, (0, 1), value=-1.0)])
    G = ops.cat([BlockDiagonal(*[rows] * blocks), 1 - curvature[None]], dim=-2)
    h = pad(torch.zeros(96 * blocks, dtype=F64), (0, 1), value=0.8 * math.sqrt(noise) * float(y.max()))
    z = QPLayer(solver=solver)(*objective_terms(features, y, curvature), G, h)
    assert_as_good_as_clarabel(z, features, y, curvature, G.to_dense(), h)


@own
@priors
@wiggles
def test_equalities_written_as_opposite_inequalities(solver, kernel, lengthscale, wiggle):
    root, rows, features, y = additive(6, kernel, lengthscale, 1e-4, wiggle)
    features, curvature = features.flatten(1), torch.ones(216, dtype=F64)
    G = BlockDiagonal(*[torch.cat([root[:1], -root[:1], rows])] * 6)
    h = pad(torch.tensor([-0.5, 0.5], dtype=F64), (0, 60)).repeat(6)
    z = QPLayer(solver=solver)(*objective_terms(features, y, curvature), G, h)
    assert_as_good_as_clarabel(z, features, y, curvature, G.to_dense(), h)


def tensor_block(knots, kernel, lengthscale, wiggle):
    """Q, p and G of one block on three inputs."""
    x = uniform(60, 3)
    y = torch.atan(4 * x.sum(-1) - 6) + wiggle * torch.sin(9 * x[:, 0]) / 4
    _, G, features = monotone_block(knots, 3, kernel, lengthscale, x)
    return torch.eye(knots**3, dtype=F64) + 1e4 * features.T @ features, -1e4 * features.T @ y, G


@priors
@wiggles
def test_a_least_distance_problem_with_many_rows(monkeypatch, kernel, lengthscale, wiggle):
    monkeypatch.setattr("gpytorch_constraints.numerics.qp.projection._MANY_ENTRIES", 0)
    Q, p, G = tensor_block(8, kernel, lengthscale, wiggle)
    root = torch.linalg.inv(torch.linalg.cholesky(Q)).T
    mean = -root @ (root.T @ p)
    u = QPLayer()(torch.eye(512, dtype=F64), torch.zeros(512), G @ root, -G @ mean)
    assert_close(G @ (mean + root @ u), G @ least_distance(Q, p, G), atol=1e-7, rtol=0)


def test_generated_rows_with_a_batch_equalities_and_infinite_limits(monkeypatch):
    monkeypatch.setattr("gpytorch_constraints.numerics.qp.projection._MANY_ENTRIES", 0)
    monkeypatch.setattr("gpytorch_constraints.numerics.qp.projection._ROWS_PER_ROUND", 5)
    monkeypatch.setattr("gpytorch_constraints.numerics.qp.solve._Search", None)  # no other method may step in
    Q, p, G = tensor_block(4, 2.5, 0.7, 2)
    Q, p, h = Q / 1e4, torch.stack([p, -p]) / 1e4, torch.zeros(len(G), dtype=F64)
    h[:4], A, b = math.inf, G[:2], torch.tensor([0.3, -0.2], dtype=F64)
    for z, linear in zip(QPLayer()(Q, p, G, h, A, b), p, strict=True):
        assert_close(G @ z, G @ reference(Q, linear, G[4:], h[4:], A, b), atol=1e-5, rtol=0)


def test_an_infeasible_problem_with_many_rows(monkeypatch):
    monkeypatch.setattr("gpytorch_constraints.numerics.qp.projection._MANY_ENTRIES", 0)
    Q, p, G = tensor_block(4, 2.5, 0.7, 0)
    with pytest.raises(InfeasibleConstraintError, match="infeasible"):
        QPLayer()(Q, p, G, torch.zeros(len(G)), G[:1], [0.1])
