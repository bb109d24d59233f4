import math

import pytest
import torch
from qp_problems import gp_qp, random_qp
from support import F64, normal
from torch.autograd import gradcheck
from torch.testing import assert_close

from gpytorch_constraints import QPLayer

pytestmark = pytest.mark.parametrize("solver", ["auto", "torch", "qpth"])


def leaves(parts):
    return [part.clone().requires_grad_() for part in parts]


@pytest.mark.parametrize("equalities", [0, 2])
def test_all_six_arguments(solver, equalities):
    problem = random_qp(5, 8, equalities, batch=(2,))[: 6 if equalities else 4]
    assert gradcheck(QPLayer(solver=solver), leaves(problem), fast_mode=solver != "auto")


def test_parameters_shared_across_a_batch(solver):
    Q, _, G, h, A, b = random_qp(4, 6, 1)
    problem = [Q, 3 * normal(2, 3, 4), G[None], h + normal(3, 6).abs(), A, b]
    assert gradcheck(QPLayer(solver=solver), leaves(problem), fast_mode=solver != "auto")


@pytest.mark.parametrize("rank", [0, 2])
def test_a_singular_q(solver, rank):
    _, p, G, h, A, b = random_qp(5, 4, 1, rank=rank)

    def solve(root, *rest):
        return QPLayer(solver=solver)(root @ root.T, *rest)

    assert gradcheck(solve, leaves([normal(5, rank), p, G, h, A, b]), fast_mode=True)


def test_a_monotone_grid_whose_active_rows_are_dependent(solver):
    (Q, p, G, h), _ = gp_qp(5, 2, 2.5, 1e-2, whiten=True)
    p = -p  # data that fall, so that whole cells go flat
    G, h = G[:40], h[:40]
    layer = QPLayer(solver=solver)
    active = (G @ layer(Q, p, G, h)).abs() < 1e-9
    assert torch.linalg.matrix_rank(G[active]) < active.sum()
    assert gradcheck(lambda Q, p: layer(Q, p, G, h), leaves([Q, p]), fast_mode=True)


def test_dependent_rows_get_the_multipliers_of_least_norm(solver):
    G = torch.tensor([[1, 0, 0], [3, 0, 0], [0, 1, 0], [1, 1, 0], [0, 0, 1], [0, 0, 1]], dtype=F64)
    h, p = torch.tensor([1, 3, 2, 3, 50, math.inf], dtype=F64), torch.tensor([-9, -8, -1], dtype=F64)
    Q, p, G, h = leaves([torch.eye(3, dtype=F64), p, G, h])
    z, upstream = QPLayer(solver=solver)(Q, p, G, h), torch.tensor([1, 2, 4], dtype=F64)
    z.backward(upstream)
    inverse = torch.linalg.pinv(G[:4].detach().T)
    y, dy, dz = inverse @ -(z + p).detach(), inverse @ -upstream, torch.tensor([0, 0, -4], dtype=F64)
    assert_close(h.grad, torch.cat([-dy, torch.zeros(2)]))
    assert_close(G.grad[:4], torch.outer(dy, z.detach()) + torch.outer(y, dz))
    assert not G.grad[4:].any()


def test_a_batch_that_mixes_easy_and_degenerate_members(solver):
    Q, p, G, h, _, _ = random_qp(4, 8, batch=(3,))
    G[1, 4:], h[1, 4:] = G[1, :4], h[1, :4]
    batch, upstream = leaves([Q, p, G, h]), normal(3, 4)
    together = torch.autograd.grad(QPLayer(solver=solver)(*batch), batch, upstream)
    for member in range(3):
        alone = leaves([part[member].detach() for part in batch])
        assert_close(
            [g[member] for g in together], list(torch.autograd.grad(QPLayer()(*alone), alone, upstream[member]))
        )


def test_float32_and_no_rows(solver):
    Q, p = leaves(part.float() for part in random_qp(4, 1)[:2])
    ours = torch.autograd.grad(QPLayer(solver=solver)(Q, p, None, None).sum(), (Q, p))
    assert_close(ours, torch.autograd.grad(torch.linalg.solve((Q + Q.T) / 2, -p).sum(), (Q, p)), rtol=1e-4, atol=1e-5)
