import math

import pytest
import torch
from linear_operator import operators as ops
from qp_problems import gp_qp, least_distance, objective, reference
from support import F64, normal, uniform
from torch.autograd import gradcheck
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode

from gpytorch_constraints import BlockDiagonal, InfeasibleConstraintError, QPLayer

LAYER = QPLayer(solver="torch")


class LargestTensor(TorchDispatchMode):
    entries = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        for tensor in result if isinstance(result, tuple | list) else [result]:
            if isinstance(tensor, torch.Tensor):
                self.entries = max(self.entries, tensor.numel())
        return result


def parts(sizes, rank, batch=(), seed=0):
    """Roots of the blocks, rows of the blocks, the low-rank factor, two coupling rows, one equality, and p."""
    total = sum(sizes)
    shapes = [(size, size + 1) for size in sizes] + [(2 * size - 2, size) for size in sizes]
    shapes += [(total, rank), (2, total), (1, total), (total,)]
    return [normal(*batch, *shape, seed=1000 * seed + i) for i, shape in enumerate(shapes)]


def assemble(*tensors):
    *blocks, factor, coupling, A, p = tensors
    roots, rows = blocks[: len(blocks) // 2], blocks[len(blocks) // 2 :]
    Q = BlockDiagonal(*(root @ root.mT for root in roots)) + ops.RootLinearOperator(factor)
    G = ops.cat([BlockDiagonal(*rows), coupling], dim=-2)
    return Q, 5 * p, G, 0.3 * uniform(G.shape[-2]), A, torch.zeros(1, dtype=F64)


def dense(problem):
    return [part.to_dense() for part in problem]


@pytest.mark.parametrize("seed", range(8))
def test_unequal_blocks_with_coupling_rows_match_the_dense_form_and_another_solver(seed):
    tensors = [tensor.requires_grad_() for tensor in parts([4, 1, 7, 3, 2 + seed], 1 + seed % 4, seed=seed)]
    problem = assemble(*tensors)
    z, expected = LAYER(*problem), QPLayer()(*dense(assemble(*tensors)))
    assert_close(z, reference(*(part.detach() for part in dense(problem))), atol=1e-5, rtol=0)
    upstream = normal(len(z))
    assert_close(*(torch.autograd.grad(each, tensors, upstream, materialize_grads=True) for each in (z, expected)))


def test_gradcheck_in_a_batch():
    tensors = [tensor.requires_grad_() for tensor in parts([3, 2, 4], 2, batch=(2,))]
    assert gradcheck(lambda *t: LAYER(*assemble(*t)), tensors, fast_mode=True)


def test_shared_operators_with_a_batch_of_linear_terms():
    *tensors, _ = (tensor.requires_grad_() for tensor in parts([3, 2, 4], 2))
    assert gradcheck(lambda *t: LAYER(*assemble(*t, normal(3, 9))), tensors, fast_mode=True)


@pytest.mark.parametrize("solver", ["auto", "torch"])
def test_no_square_matrix_is_built_forward_or_backward(solver):
    tensors = [tensor.requires_grad_() for tensor in parts([5, 8] * 40, 10)]
    with LargestTensor() as largest:
        z = QPLayer(solver=solver)(*assemble(*tensors))
        z.sum().backward()
    assert 520 * 10 <= largest.entries < 520**2 / 10
    assert_close(z, QPLayer()(*dense(assemble(*tensors))))


def separable(rank, seed):
    """Too many variables to be made dense, and no coupling rows. One block has an equality, and one no rows."""
    *blocks, factor, _, A, p = parts([4, 1, 17, 30, 9] * 4, rank, batch=(2,), seed=seed)
    Q = BlockDiagonal(*(root @ root.mT for root in blocks[:20]))
    G = BlockDiagonal(*blocks[20:])
    h = 0.3 * uniform(G.shape[-2]).index_fill(0, torch.tensor([3, 50]), math.inf)
    return Q + ops.RootLinearOperator(factor) if rank else Q, 5 * p, G, h, A * (torch.arange(244) < 4), h[:1] / 100


@pytest.mark.parametrize("rank", [0, 1, 12, 100])
def test_newtons_method_on_the_low_rank_part_needs_no_other_method(monkeypatch, rank):
    monkeypatch.setattr("gpytorch_constraints.numerics.qp.solve.InteriorPoint", None)
    Q, p, G, h, A, b = separable(rank, seed=rank)
    z, used = QPLayer()(Q, p.requires_grad_(), G, h, A, b), h.isfinite()
    for i in range(2):
        expected = reference(Q[i].to_dense(), p[i].detach(), G[i].to_dense()[used], h[used], A[i], b)
        assert_close(z[i], expected, atol=1e-5, rtol=0)
    others = QPLayer()(*dense((Q, p, G, h, A, b)))
    assert_close(*(torch.autograd.grad(each, p, normal(2, 244)) for each in (z, others)))


def test_an_infeasible_block_names_its_member():
    Q, p, G, _, _, _ = separable(3, seed=0)
    with pytest.raises(InfeasibleConstraintError, match="batch index 1 is infeasible"):
        QPLayer()(
            Q, p, BlockDiagonal(*(torch.cat([rows, -rows], -2) for rows in G.blocks)), [[1.0] * 896, [-1.0] * 896]
        )


@pytest.mark.parametrize("whiten", [True, False])
@pytest.mark.parametrize("noise", [1e-2, 1e-5, 1e-8])
def test_an_additive_gp_on_monotone_grids(noise, whiten):
    (prior, _, G, _), root = gp_qp(4, 2, 2.5, math.inf, whiten=whiten)
    hats = uniform(20, 6, 16) ** 20
    features = (hats / hats.sum(-1, keepdim=True) @ root).flatten(1) / math.sqrt(noise)
    Q, G = BlockDiagonal(*[prior] * 6) + ops.RootLinearOperator(features.T), BlockDiagonal(*[G[:24]] * 6)
    p = -features.T @ normal(20) / math.sqrt(noise)
    expected = least_distance(Q.to_dense(), p, G.to_dense())
    assert_close(LAYER(Q, p, G, torch.zeros(144)), expected, atol=1e-5 * expected.abs().max(), rtol=0)


@pytest.mark.parametrize("upper", [1.0, 100.0])
def test_a_bound_on_a_sum_of_blocks_through_slacks_without_curvature(upper):
    """Each block has values and a slack above them all, and the slacks' sum is limited."""
    block = torch.block_diag(torch.eye(4, dtype=F64), torch.zeros(1, 1))
    is_value = torch.tensor([1.0, 1, 1, 1, 0], dtype=F64).repeat(5)
    Q = BlockDiagonal(*[block] * 5) + ops.RootLinearOperator(normal(25, 3) * is_value[:, None])
    rows = torch.cat([torch.eye(4, dtype=F64), -torch.ones(4, 1)], -1)
    G, h = (
        ops.cat([BlockDiagonal(*[rows] * 5), 1 - is_value[None]], dim=-2),
        torch.tensor([0] * 20 + [upper], dtype=F64),
    )
    p = (3 * normal(25, seed=1) * is_value).requires_grad_()
    expected = reference(Q.to_dense(), p.detach(), G.to_dense(), h)
    assert_close(LAYER(Q, p, G, h) * is_value, expected * is_value, atol=1e-6, rtol=0)
    assert gradcheck(lambda p: LAYER(Q, p * is_value, G, h) * is_value, p, fast_mode=True)


STOCK = ops.BlockDiagLinearOperator(normal(4, 3, 5) @ normal(4, 3, 5).mT)
DIAGONAL, LOW_RANK = ops.DiagLinearOperator(0.1 + uniform(12)), ops.LowRankRootLinearOperator(normal(12, 2))


@pytest.mark.parametrize("solver", ["auto", "torch", "qpth"])
@pytest.mark.parametrize(
    "Q",
    [
        STOCK,
        ops.SumLinearOperator(STOCK, LOW_RANK) * 2.0,
        LOW_RANK + DIAGONAL,
        STOCK + DIAGONAL,
        ops.ToeplitzLinearOperator(0.5 ** torch.arange(12.0).double()),
    ],
)
@pytest.mark.parametrize(
    "G",
    [DIAGONAL, -1.0 * BlockDiagonal(normal(5, 4), normal(0, 2), normal(7, 6)), torch.eye(12, dtype=F64).diff(dim=0)],
)
def test_other_operators(solver, Q, G):
    p, h = 3 * normal(12, seed=4), 0.1 * uniform(G.shape[0])
    expected = reference(Q.to_dense(), p, G.to_dense(), h)
    z = QPLayer(solver=solver)(Q, p, G, h)
    assert_close(z, expected, atol=1e-5, rtol=0)
    assert objective(Q.to_dense(), p, z) <= objective(Q.to_dense(), p, expected) + 1e-8


def test_an_infeasible_member_is_named():
    Q, p, G, h, _, _ = assemble(*parts([3, 4, 2], 2))
    G = ops.cat([G, -G.to_dense()[:3].sum(0, keepdim=True)], dim=-2)
    with pytest.raises(InfeasibleConstraintError, match="batch index 1 is infeasible"):
        LAYER(Q, p, G, torch.stack([torch.cat([h, h[:1]]), torch.cat([h, h[:1] - 100])]))


def test_block_diagonal_is_a_linear_operator():
    blocks = [normal(2, 3), normal(4, 1, 2), normal(0, 1)]
    operator = BlockDiagonal(*blocks)
    expected = torch.stack([torch.block_diag(blocks[0], second, blocks[2]) for second in blocks[1]])
    assert_close(operator.to_dense(), expected)
    assert_close(operator @ normal(6, 2), expected @ normal(6, 2))
    assert_close(operator.mT @ normal(3), expected.mT @ normal(3))
    assert_close(operator[1].to_dense(), expected[1])
    with pytest.raises(ValueError, match="each as an argument of its own"):
        BlockDiagonal(torch.ones(3))
