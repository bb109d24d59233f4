import math
import sys

import numpy as np
import pytest
import torch
from qp_problems import assert_optimal, gp_qp, least_distance, objective, planted_qp, random_qp, reference
from support import F64, normal
from torch.testing import assert_close

from gpytorch_constraints import InfeasibleConstraintError, QPLayer

own = pytest.mark.parametrize("solver", ["auto", "torch"])
every = pytest.mark.parametrize("solver", ["auto", "torch", "qpth"])


@every
@pytest.mark.parametrize("seed", range(12))
def test_random_definite_semidefinite_and_linear_problems(solver, seed):
    size = 3 + 2 * seed
    problem = random_qp(size, 2 * size, size // 3 * (seed % 2), rank=[None, size // 2, 0][seed % 3], seed=seed)
    assert_optimal(QPLayer(solver=solver)(*problem), *problem)


@own
@pytest.mark.parametrize("seed", range(10))
def test_badly_scaled_degenerate_problems_with_a_known_optimum(solver, seed):
    *problem, best = planted_qp(30 + 4 * seed, seed)
    assert_optimal(QPLayer(solver=solver)(*problem), *problem, best)


@own
@pytest.mark.parametrize("whiten", [True, False])
@pytest.mark.parametrize("noise", [1e-2, 1e-5, 1e-8])
@pytest.mark.parametrize("kernel", ["rbf", 2.5])
@pytest.mark.parametrize(("knots", "inputs"), [(20, 1), (200, 1), (12, 2)])
def test_gp_modes(solver, knots, inputs, kernel, noise, whiten):
    (Q, p, G, h), root = gp_qp(knots, inputs, kernel, noise, whiten=whiten)
    assert_close(
        root @ QPLayer(solver=solver)(Q, p, G, h), root @ least_distance((Q + Q.T) / 2, p, G), atol=1e-6, rtol=0
    )


@pytest.mark.parametrize("noise", [1e-2, 1e-4])
@pytest.mark.parametrize(
    ("solver", "knots", "inputs"), [("auto", 50, 1), ("torch", 50, 1), ("qpth", 50, 1), ("auto", 8, 2), ("torch", 8, 2)]
)
def test_float32_input_gets_the_float64_answer(solver, knots, inputs, noise):
    problem, root = gp_qp(knots, inputs, 2.5, noise, whiten=True)
    problem = [part.float() for part in problem]
    Q, p, G, _ = (part.double() for part in problem)
    z = QPLayer(solver=solver)(*problem)
    assert z.dtype == torch.float32
    assert_close(root @ z.double(), root @ least_distance((Q + Q.T) / 2, p, G), atol=1e-5, rtol=0)


@pytest.mark.parametrize("seed", range(4))
def test_qpth_is_right_or_raises_on_rows_that_float32_left_nearly_dependent(seed):
    problem = [part.float() for part in gp_qp(8, 2, 2.5, 1e-4, whiten=True, seed=seed)[0]]
    try:
        z = QPLayer(solver="qpth")(*problem)
    except RuntimeError as error:
        assert 'Use solver="auto"' in str(error)
    else:
        assert_close(z, QPLayer()(*problem), atol=1e-4, rtol=0)


@own
def test_a_singular_q_that_float32_made_indefinite(solver):
    problem = random_qp(20, 10, rank=5)
    assert torch.linalg.eigvalsh(problem[0].float().double())[0] < -1e-8
    z = QPLayer(solver=solver)(*(part.float() for part in problem)).double()
    assert objective(*problem[:2], z) == pytest.approx(objective(*problem[:2], reference(*problem)), rel=1e-5)


@every
def test_a_row_of_zeros_with_limit_zero(solver):
    assert QPLayer(solver=solver)([[1.0]], [1.0], [[0.0]], [0.0]).item() == pytest.approx(-1, abs=1e-12)


@every
def test_an_optimum_at_which_no_force_acts(solver):
    z = QPLayer(solver=solver)([[2, -2], [-2, 2]], [0, 0], -np.eye(2), [0, 0], [[1, 1]], [1])
    assert z.tolist() == pytest.approx([0.5, 0.5], abs=1e-12)


@every
def test_members_that_differ_in_scale_equal_their_solo_answers(solver):
    Q, p, G, h, A, b = random_qp(8, 14, 2, batch=(4,))
    expected = torch.stack([QPLayer()(*member) for member in zip(Q, p, G, h, A, b, strict=True)])
    cost, size, rows = (
        torch.tensor(scales, dtype=F64)[:, None] for scales in ([1, 1e8, 1e-8, 1], [1, 1, 1e8, 1e-8], [1e8, 1e-8, 1, 1])
    )
    z = QPLayer(solver=solver)(Q * cost[..., None], p * cost * size, G * rows[..., None], h * rows * size, A, b * size)
    assert_close(z / size, expected, atol=1e-9, rtol=0)


@every
def test_missing_repeated_and_infinite_rows(solver):
    layer, (Q, p, G, h, A, b), none = QPLayer(solver=solver), random_qp(6, 9, 2), torch.empty(0)
    assert_close(layer(Q, p, None, None), torch.linalg.solve(Q, -p))
    assert_close(layer(Q, p, G, h + math.inf, none, none), torch.linalg.solve(Q, -p))
    kkt = torch.cat([torch.cat([Q, A.T], 1), torch.cat([A, torch.zeros(2, 2)], 1)])
    assert_close(layer(Q, p, none, none, A, b), torch.linalg.solve(kkt, torch.cat([-p, b]))[:6])
    limits = torch.cat([h, 2 * h, h + math.inf, h + 1e20])
    padded = layer(Q, p, torch.cat([G, 2 * G, -G, -G]), limits, torch.cat([A, A]), torch.cat([b, b]))
    assert_close(padded, reference(Q, p, G, h, A, b), atol=1e-6, rtol=0)


@own
@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize(("quadratic", "linear", "x"), [(0, 1e6, 1.0), (1e6, 0, 1.5 * 2e6 / (2e6 + 1)), (0, 0.5, 0.5)])
def test_slacks_make_a_problem_feasible_at_any_scale(solver, scale, quadratic, linear, x):
    """Minimise x^2 / 2 plus a price on the slacks, with x <= 1 + s and x >= 2 - t."""
    Q, p = torch.tensor([1, quadratic, quadratic], dtype=F64).diag(), torch.tensor([0, linear, linear], dtype=F64)
    G, h = [[1, -1, 0], [-1, 0, -1], [0, -1, 0], [0, 0, -1]], torch.tensor([1, -2, 0, 0], dtype=F64)
    assert (QPLayer(solver=solver)(Q, p * scale, G, h * scale)[0] / scale).item() == pytest.approx(x, rel=1e-8)


@every
def test_batches_broadcast(solver):
    Q, _, G, h, A, b = random_qp(5, 7, 1)
    p, wider = normal(3, 1, 5), h + torch.arange(2)[:, None]
    z = QPLayer(solver=solver)(Q, p, G[None], wider, A, b)
    assert z.shape == (3, 2, 5)
    for i, j in np.ndindex(3, 2):
        assert_close(z[i, j], reference(Q, p[i, 0], G, wider[j], A, b), atol=1e-6, rtol=0)


def test_threads_and_inference_mode_change_nothing(monkeypatch):
    problem = random_qp(30, 60, batch=(40,))
    expected = QPLayer(solver="torch")(*problem)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    with torch.inference_mode():
        assert_close(QPLayer()(*problem), expected)


@every
@pytest.mark.parametrize("scale", [1e-8, 1.0, 1e8])
@pytest.mark.parametrize("gap", [1.0, 1e-5])
def test_an_infeasible_member_is_named(solver, scale, gap):
    Q, p, G, h, _, _ = random_qp(6, 9, batch=(2, 3))
    G[1, 2, 1], h[1, 2, 1] = -G[1, 2, 0], -h[1, 2, 0] - gap
    with pytest.raises(InfeasibleConstraintError, match=r"batch index \(1, 2\) is infeasible") as error:
        QPLayer(solver=solver)(Q, p * scale, G, h * scale)
    assert error.value.best_value[1, 2] >= 0.49 * gap * scale


@every
@pytest.mark.parametrize(
    "rows",
    [
        ([[0.0]], [-1.0]),
        ([[1.0]], [-math.inf]),
        (None, None, [[1.0], [1.0]], [0.0, 1.0]),
        ([[1.0]], [0.0], [[1.0]], [1.0]),
    ],
)
def test_plain_contradictions(solver, rows):
    with pytest.raises(InfeasibleConstraintError, match="infeasible"):
        QPLayer(solver=solver)([[1.0]], [1.0], *rows)


@every
@pytest.mark.parametrize("seed", range(4))
def test_an_unbounded_member_is_named(solver, seed):
    Q, p, G, h, _, _ = random_qp(12, 20, batch=(3,), seed=seed)
    root = normal(12, 6, seed=seed)
    Q[1] = root @ root.T
    ray = torch.linalg.eigh(Q[1]).eigenvectors[:, 0]
    G[1], h[1], p[1] = -G[1] * (G[1] @ ray).sign()[:, None], h[1].abs(), p[1] - (p[1] @ ray + 1) * ray
    with pytest.raises(ValueError, match="batch index 1 is unbounded"):
        QPLayer(solver=solver)(Q, p, G, h)


def test_an_unconverged_member_is_named(monkeypatch):
    monkeypatch.setattr("gpytorch_constraints.numerics.qp.interior_point._MAX_ITERATIONS", 0)
    monkeypatch.setattr("gpytorch_constraints.numerics.qp.solve._POLISH_ROUNDS", 1)
    Q, p, G, h, _, _ = random_qp(10, 30, batch=(2,))
    h[0] += 1e3
    with pytest.raises(RuntimeError, match="batch index 1 did not converge"):
        QPLayer(solver="torch")(Q, p, G, h)


def test_a_wrong_answer_from_daqp_is_not_passed_on(monkeypatch):
    def wrong(Q, p, C, *_, **__):
        return np.ones(len(p)), 0, 1, {"lam": np.ones(len(C)), "iterations": 1}

    monkeypatch.setattr("daqp.solve", wrong)
    problem = random_qp(6, 9, 1)
    assert_optimal(QPLayer()(*problem), *problem)


def test_missing_qpth_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "qpth", None)
    with pytest.raises(ImportError, match=r'pip install "\.\[qpth\]"'):
        QPLayer(solver="qpth")
