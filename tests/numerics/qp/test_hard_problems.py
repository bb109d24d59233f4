"""Problems like the Maros-Meszaros set's: sparse, degenerate, nearly linear and badly scaled."""

import numpy as np
import pytest
import scipy.optimize
import torch
from qp_problems import assert_optimal, cvxqp, planted_qp, random_qp
from support import F64, normal, uniform
from torch.nn.functional import pad
from torch.testing import assert_close

from gpytorch_constraints import InfeasibleConstraintError, QPLayer


@pytest.fixture(params=["auto", "torch"])
def solve(request):
    """A batch of two keeps "torch" on the dense path that it takes on a GPU."""

    def call(Q, p, *rest):
        return QPLayer(solver=request.param)(Q, p.expand(1 + (request.param == "torch"), -1), *rest)[-1]

    return call


@pytest.mark.parametrize("seed", [16, 34, 37, 41])
def test_planted_optima_without_an_interior(solve, seed):
    *problem, best = planted_qp(30 + 4 * seed, seed)
    assert_optimal(solve(*problem), *problem, best)


@pytest.mark.parametrize("solver", ["auto", "torch"])
def test_a_thousand_variables_need_no_dense_factor(monkeypatch, solver):
    monkeypatch.setattr("gpytorch_constraints.numerics.qp.dense.Dense.newton", None)
    problem = cvxqp(1000, 250)
    assert_optimal(QPLayer(solver=solver)(*problem), *problem)


def test_members_of_a_sparse_batch_and_their_gradients():
    Q, _, *rows = cvxqp(200, 50)
    Q, p, direction = Q + torch.eye(200), (100 * normal(2, 200)).requires_grad_(), normal(2, 200, seed=1)
    Q[-1], Q[:, -1] = 0, 0
    z = QPLayer()(Q, p, *rows)
    for member, linear in zip(z.detach(), p.detach(), strict=True):
        assert_optimal(member, Q, linear, *rows)
    moved = (QPLayer()(Q, p + 1e-5 * direction, *rows) - z).detach() / 1e-5
    assert_close(torch.autograd.grad(z, p, direction)[0], moved, atol=1e-7, rtol=0)  # the Jacobian is symmetric


def test_a_convex_fit_with_nearly_dependent_rows(solve):
    """Like YAO and LISWET. The reference is a non-negative sum of hinges, plus a line."""
    t = torch.arange(300, dtype=F64)
    y, identity = torch.sin(t / 300) + 0.1 * torch.sin(t), torch.eye(300, dtype=F64)
    hinges = torch.cat([(t[:, None] - t[:-1]).relu(), -t[:, None], t[:, None] * 0 + 1, t[:, None] * 0 - 1], -1)
    expected = hinges @ torch.from_numpy(scipy.optimize.nnls(hinges.numpy(), y.numpy())[0])
    assert_close(solve(identity, -y, -identity.diff(2, dim=0), torch.zeros(298)), expected, atol=1e-7, rtol=0)


def transport(seed):
    """A linear program whose equalities are dependent, and force some flows to zero."""
    generator, identity, ones = np.random.default_rng(seed), np.eye(14), np.ones((1, 14))
    A = np.vstack([np.kron(identity, ones), np.kron(ones, identity)])
    flows = np.round(10 ** generator.uniform(0, 5, 196)) * (generator.random(196) < 0.1)
    parts = np.zeros((196, 196)), 10 ** generator.uniform(-2, 4, 196), -np.eye(196), np.zeros(196), A, A @ flows
    return [torch.from_numpy(part) for part in parts]


@pytest.mark.parametrize("seed", range(3))
def test_linear_programs_against_the_simplex_method(solve, seed):
    _, p, _, _, A, b = problem = transport(seed)
    best = scipy.optimize.linprog(p.numpy(), A_eq=A.numpy(), b_eq=b.numpy(), method="highs-ds").x
    assert_optimal(solve(*problem), *problem, torch.from_numpy(best))


HARD = [cvxqp(100, 50), transport(0), planted_qp(30, 0)[:6], planted_qp(110, 20)[:6]]


@pytest.mark.parametrize("problem", HARD)
def test_a_ray_beside_a_bounded_problem(solve, problem):
    """Two new variables cancel in every row, and their costs do not."""
    Q, p, G, h, A, b = problem
    G, A = (torch.cat([rows, rows[:, :1], -rows[:, :1]], -1) for rows in (G, A))
    p = torch.cat([p, p.abs().max().clamp_min(1) * torch.tensor([-0.02, 0.01])])
    with pytest.raises(ValueError, match="is unbounded"):
        solve(pad(Q, (0, 2, 0, 2)), p, G, h, A, b)


@pytest.mark.parametrize("problem", HARD[:2])
def test_a_sum_of_equalities_with_the_wrong_limit(solve, problem):
    Q, p, G, h, A, b = problem
    weights = uniform(len(A))
    with pytest.raises(InfeasibleConstraintError, match="is infeasible"):
        solve(Q, p, G, h, torch.cat([A, (weights @ A)[None]]), torch.cat([b, 1.001 * (weights @ b)[None]]))


@pytest.mark.parametrize("seed", range(4))
def test_a_linear_term_that_is_only_rounding(solve, seed):
    Q, p, G, h, A, b = random_qp(12, 4, 2, rank=3, seed=seed)
    problem = [Q, 1e-18 * p, G, h + 5, A, b]
    assert_optimal(solve(*problem), *problem)


@pytest.mark.parametrize("seed", range(3))
def test_variables_in_units_ten_decades_apart(solve, seed):
    Q, p, G, h, A, b = problem = random_qp(16, 12, 4, rank=5, seed=seed)
    units = 10 ** (10 * uniform(16, seed=seed) - 5)
    assert_optimal(units * solve(Q * units * units[:, None], p * units, G * units, h, A * units, b), *problem)


def test_a_definite_problem_is_never_called_unbounded(solve):
    rotation = torch.linalg.qr(normal(5, 5)).Q
    curvature = torch.tensor([1, 1, 1, 1, 1e-11], dtype=F64)
    z = solve(rotation * curvature @ rotation.T, -rotation.sum(-1), None, None)
    assert_close(z @ rotation * curvature, torch.ones(5, dtype=F64), atol=1e-3, rtol=0)
