import copy
import math
import pickle

import numpy as np
import pandas as pd
import pytest
import scipy.sparse
import torch
from linear_operator.operators import DiagLinearOperator
from qp_problems import random_qp, reference
from support import F64, normal
from torch.testing import assert_close

from gpytorch_constraints import QPLayer

own = pytest.mark.parametrize("solver", ["auto", "torch"])


def test_containers():
    z = QPLayer()(pd.DataFrame(np.eye(2, dtype=int)), [-2, 1], torch.eye(2, dtype=torch.long), pd.Series([1, 1]))
    assert_close(z, torch.tensor([1.0, -1.0], dtype=F64))


def test_sparse_matrices():
    Q, p, G, h, A, b = problem = random_qp(4, 6, 1)
    z = QPLayer()(scipy.sparse.csc_matrix(Q), p, G.to_sparse(), h, scipy.sparse.coo_array(A), b)
    assert_close(z, reference(*problem), atol=1e-6, rtol=0)


@own
def test_an_empty_batch(solver):
    Q, p, G, h, _, _ = (part.float().requires_grad_() for part in random_qp(4, 6))
    z = QPLayer(solver=solver)(Q, p.expand(2, 0, 4), G, h)
    assert_close(z, torch.empty(2, 0, 4))
    assert_close(torch.autograd.grad(z.sum(), Q)[0], torch.zeros(4, 4))


@own
def test_a_batch_without_rows(solver):
    Q, p = random_qp(4, 1, batch=(3,))[:2]
    z = QPLayer(solver=solver)(Q, p, torch.empty(3, 0, 4), torch.empty(3, 0), torch.Tensor(), torch.Tensor())
    assert_close(z, torch.linalg.solve(Q, -p))


@own
@pytest.mark.parametrize("size", [6, 120])
def test_shared_matrices_give_each_members_own_answer_and_gradients(solver, size):
    Q, _, G, h, A, b = random_qp(size, 2 * size, 2)
    Q, p, G, h = leaves = [part.requires_grad_() for part in (Q, 3 * normal(3, size), G, h)]
    together = QPLayer(solver=solver)(Q, p, G, h, A, b)
    alone = torch.stack([QPLayer()(Q, linear, G, h, A, b) for linear in p])
    assert_close(together, alone)
    assert_close(*(torch.autograd.grad(z, leaves, normal(3, size, seed=1)) for z in (together, alone)))


@pytest.mark.parametrize("limit", [-1.0, 5.0])
def test_gradients_of_one_small_problem_with_and_without_an_active_row(limit):
    problem = [part.requires_grad_() for part in random_qp(3, 1)[:3]] + [torch.tensor([limit], dtype=F64)]
    problem[1].data *= 0.01
    assert torch.autograd.gradcheck(QPLayer(), problem)


def test_a_second_derivative_is_refused_rather_than_zero():
    Q, p, G, h, _, _ = random_qp(4, 6)
    with pytest.raises(RuntimeError, match="first derivatives only"):
        torch.autograd.functional.hessian(lambda Q: QPLayer()(Q, p, G, h).sum(), Q)
    z = QPLayer()(Q.requires_grad_(), p, G, h).sum()
    assert_close(torch.autograd.grad(z, Q, create_graph=True), torch.autograd.grad(z, Q))


def test_the_result_and_the_inputs_share_no_memory_with_the_backward_pass():
    Q, p, G, h, _, _ = (part.requires_grad_() for part in random_qp(4, 6))
    expected = torch.autograd.grad(QPLayer()(Q, p, G, h).sum(), Q)
    assert_close(torch.autograd.grad(QPLayer()(Q, p, G, h).add_(1).sum(), Q), expected)
    z = QPLayer()(Q, p, G, h).sum()
    G.detach().mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        z.backward()


def test_copies():
    layer, problem = pickle.loads(pickle.dumps(copy.deepcopy(QPLayer(solver="torch")))), random_qp(4, 6)
    assert layer.solver == "torch"
    assert_close(layer(*problem), reference(*problem), atol=1e-6, rtol=0)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            {"Q": torch.stack([torch.eye(2), torch.tensor([1.0, -1]).diag()])},
            "Q at batch index 1 has a negative eigenvalue",
        ),
        ({"Q": torch.tensor([1.0, -1]).diag(), "p": torch.zeros(2)}, "negative eigenvalue"),
        ({"Q": torch.ones(2, 3)}, "Q has shape"),
        ({"Q": None}, "Q or p is missing"),
        ({"p": [0, math.inf]}, "p has 1 NaN or infinite"),
        ({"h": [0, math.nan]}, "h has 1 NaN"),
        ({"h": None}, "Only one of G and h"),
        ({"G": torch.ones(2, 3)}, "expected ... x rows x 2"),
        ({"p": torch.ones(3, 2), "h": torch.ones(4, 2)}, "do not broadcast"),
        ({"p": torch.zeros(1, 2).expand(10**9, 2)}, "would not fit"),
        ({"G": torch.zeros(1, 1).expand(10**10, 2), "h": torch.zeros(1).expand(10**10)}, "would not fit"),
        ({"Q": scipy.sparse.eye(10**5), "p": torch.ones(10**5), "G": None, "h": None}, "would not fit"),
        (
            {
                "Q": DiagLinearOperator(torch.ones(10**5)),
                "p": torch.ones(10**5),
                "G": torch.zeros(1, 1).expand(10**5, 10**5),
                "h": torch.ones(10**5),
            },
            "would not fit",
        ),
        ({"Q": torch.eye(2, dtype=F64) * math.nan}, "Q has 4 NaN"),
        ({"Q": 1e-30 * torch.eye(2), "p": torch.full((2,), 1e20)}, "too large for torch.float32"),
    ],
)
def test_bad_input(change, message):
    with pytest.raises(ValueError, match=message):
        QPLayer()(**{"Q": torch.eye(2), "p": torch.ones(2), "G": torch.eye(2), "h": torch.ones(2), **change})


def test_an_unknown_solver():
    with pytest.raises(ValueError, match="expected one of"):
        QPLayer(solver="osqp")
