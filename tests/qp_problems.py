"""Quadratic programs for the tests, and an independent solver."""

import functools
import math

import clarabel
import numpy as np
import pytest
import scipy.optimize
import scipy.sparse
import torch
from support import F64, base_kernel, grid, normal, uniform


def random_qp(size, inequalities, equalities=0, *, rank=None, batch=(), seed=0):
    """A feasible problem. If Q is singular, box rows keep it bounded."""
    shapes = [(size, size + 3 if rank is None else rank), (size,), (inequalities, size), (equalities, size), (size, 1)]
    root, p, G, A, inside = (normal(*batch, *shape, seed=10 * seed + i) for i, shape in enumerate(shapes))
    if rank is not None:
        G = torch.cat([G, torch.eye(size).expand(*batch, -1, -1), -torch.eye(size).expand(*batch, -1, -1)], -2)
    h = (G @ inside)[..., 0] + uniform(*G.shape[:-1], seed=10 * seed + 5)
    return [root @ root.mT, 3 * p, G, h, A, (A @ inside)[..., 0]]


def gp_qp(knots, inputs, kernel, noise, *, whiten, seed=0):
    """The mode of a hat-basis GP that is increasing and non-negative, on data that are neither.

    Returns Q, p, G and h, and the matrix that takes the solution to the values at the knots.
    """
    axis, x = grid(knots), uniform(40, inputs, seed=seed)
    y = torch.sigmoid(10 * x.mean(-1) - 5) + 0.1 * torch.sin(15 * x[:, 0]) - 0.05
    hats = (1 - (x.unsqueeze(-1) - axis).abs() * (knots - 1)).clamp_min(0)
    identity = torch.eye(knots, dtype=F64)
    features, rows, points = hats[:, 0], identity.diff(dim=0), axis.unsqueeze(-1)
    if inputs == 2:
        features, points = (hats[:, 0, :, None] * hats[:, 1, None, :]).flatten(1), torch.cartesian_prod(axis, axis)
        rows = torch.cat([torch.kron(rows, identity), torch.kron(identity, rows)])
    identity = torch.eye(len(points), dtype=F64)
    G = -torch.cat([rows, identity])
    prior = base_kernel(kernel).double()(2.5 * points).to_dense().detach() + (1e-10 if whiten else 1e-8) * identity
    root = torch.linalg.cholesky(prior) if whiten else identity
    features, precision = features @ root, identity if whiten else torch.cholesky_inverse(torch.linalg.cholesky(prior))
    return [precision + features.T @ features / noise, -features.T @ y / noise, G @ root, 0 * G[:, 0]], root


def monotone_block(knots, inputs, kernel, lengthscale, x):
    """A tensor block's prior root, its whitened rows for increasing in every input, and its whitened features at x."""
    axis, identity = grid(knots), torch.eye(knots, dtype=F64)
    covariance = base_kernel(kernel).double()(axis * (math.log(2) / lengthscale)).to_dense().detach()
    root = torch.linalg.cholesky(
        functools.reduce(torch.kron, [covariance] * inputs) + 1e-10 * torch.eye(knots**inputs, dtype=F64)
    )
    steps = [[identity.diff(dim=0) if i == j else identity for i in range(inputs)] for j in range(inputs)]
    hats = (1 - (x.unsqueeze(-1) - axis).abs() * (knots - 1)).clamp_min(0).unbind(-2)
    features = functools.reduce(lambda a, b: (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2), hats)
    return root, -torch.cat([functools.reduce(torch.kron, step) for step in steps]) @ root, features @ root


def reference(Q, p, G, h, A=None, b=None):
    """Clarabel's solution of one problem."""
    A, b = (G[:0], h[:0]) if A is None else (A, b)
    settings = clarabel.DefaultSettings()
    settings.verbose = False
    settings.tol_gap_abs = settings.tol_gap_rel = settings.tol_feas = 1e-10
    hessian, rows = (
        scipy.sparse.triu(Q.double().numpy(), format="csc"),
        scipy.sparse.csc_matrix(torch.cat([A, G]).double()),
    )
    cones = [clarabel.ZeroConeT(len(b)), clarabel.NonnegativeConeT(len(h))]
    solution = clarabel.DefaultSolver(
        hessian, p.double().numpy(), rows, torch.cat([b, h]).double().numpy(), cones, settings
    ).solve()
    return torch.from_numpy(np.array(solution.x))


def least_distance(Q, p, G, *, factor=None):
    """The solution for a definite Q and `G z <= 0`, from SciPy's non-negative least squares on the dual."""
    factor = torch.linalg.cholesky(Q) if factor is None else factor
    rows, centre = (
        torch.linalg.solve_triangular(factor, G.T, upper=False),
        torch.linalg.solve_triangular(factor, -p[:, None], upper=False),
    )
    rows = rows / rows.norm(dim=0)
    matrix, target = rows.numpy(), centre[:, 0].numpy()
    # Dependent rows can mislead it, so it checks itself, and then tries with a trace of a ridge to part them.
    for ridge in (0, 1e-10, 1e-9, 1e-8):
        stacked = np.vstack([matrix, ridge * np.eye(len(G))]) if ridge else matrix
        weights = scipy.optimize.nnls(stacked, np.pad(target, (0, len(stacked) - len(target))), maxiter=100 * len(G))[0]
        excess = matrix.T @ (target - matrix @ weights)
        if np.where(weights > 0, abs(excess), excess).max() <= 1e-10 * abs(target).max():
            break
    else:
        raise AssertionError("The reference solver failed.")
    return torch.linalg.solve_triangular(factor.T, centre - rows @ torch.from_numpy(weights)[:, None], upper=True)[:, 0]


def objective(Q, p, z):
    return (z @ Q @ z / 2 + p @ z).item()


def assert_optimal(z, Q, p, G, h, A, b, best=None):
    best = objective(Q, p, reference(Q, p, G, h, A, b) if best is None else best)
    assert objective(Q, p, z) == pytest.approx(best, rel=1e-6, abs=1e-7)
    assert (torch.cat([G @ z - h, (A @ z - b).abs()]) < 1e-6 * torch.cat([h, b]).abs().clamp_min(1)).all()


def cvxqp(size, equalities):
    """The CVXQP family of CUTE, which is part of the Maros-Meszaros set."""
    i, identity = torch.arange(1, size + 1), torch.eye(size, dtype=F64)
    terms = identity + identity[(2 * i - 1) % size] + identity[(3 * i - 1) % size]
    A = (identity + 2 * identity[(4 * i - 1) % size] + 3 * identity[(5 * i - 1) % size])[:equalities]
    h = torch.tensor([-0.1, 10], dtype=F64).repeat_interleave(size)
    return [terms.T @ (i[:, None] * terms), 0 * h[:size], torch.cat([-identity, identity]), h, A, 6 + 0 * A[:, 0]]


def planted_qp(size, seed):
    """A sparse, degenerate, badly scaled and nearly linear problem, built around a known optimum, which comes last."""
    generator = np.random.default_rng(seed)

    def magnitudes(*shape, decades, density=1.0):
        return 10 ** generator.uniform(-decades / 2, decades / 2, shape) * (generator.random(shape) < density)

    def sparse(rows):
        return magnitudes(rows, size, decades=4, density=4 / size) * generator.choice([-1, 1], (rows, size))

    z, A, G, root = (
        100 * magnitudes(size, decades=5, density=0.6),
        sparse(size // 2),
        sparse(size // 2),
        sparse(size // 10),
    )
    G = np.concatenate([G, -np.eye(size)])
    slack = np.concatenate([100 * magnitudes(size // 2, decades=5, density=0.6), z])
    y, nu = magnitudes(len(G), decades=4, density=0.7) * (slack == 0), generator.standard_normal(len(A))
    Q = root.T @ root / 100
    return [torch.from_numpy(part) for part in (Q, -Q @ z - G.T @ y - A.T @ nu, G, G @ z + slack, A, A @ z, z)]
