"""Find the structure in the user's operators, and pack them into the structured form."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import numpy as np
import torch
from linear_operator import LinearOperator, to_dense
from linear_operator import operators as ops
from torch import Tensor

from .dense import Dense
from .operators import BlockDiagonal
from .structured import Structured

Matrix: TypeAlias = Tensor | LinearOperator


class Packed(NamedTuple):
    """A structured system, and the places in it of the user's variables and rows. Other places are padding."""

    system: Structured
    variables: Tensor
    rows: Tensor


class _Piece(NamedTuple):
    """Some rows that are zero outside the columns from `column` on that `matrix` covers."""

    rows: Sequence[int]
    column: int
    matrix: Tensor


def pack(Q: Matrix, constraints: Sequence[Matrix], batch_shape: torch.Size) -> Packed | None:
    """None if Q has no structure that is known here, or so little that the dense form is cheaper."""
    size = Q.shape[-1]
    squares: list[_Piece] = []
    factors, cuts = [], set(range(size + 1))
    diagonal = torch.zeros(*batch_shape, size, dtype=torch.float64, device=Q.device)
    for scale, term in _terms(Q):
        if isinstance(term, ops.DiagLinearOperator):
            diagonal += _times(scale, term.diagonal().unsqueeze(-1)).squeeze(-1)
        elif isinstance(term, ops.RootLinearOperator) and (scale is None or (scale >= 0).all()):
            root = _times(None if scale is None else scale.double().sqrt(), term.root.to_dense())
            factors.append(root.double().expand(*batch_shape, -1, -1))
        elif isinstance(term, BlockDiagonal | ops.BlockDiagLinearOperator):
            own = list(_pieces(term, 0, scale))
            if any(piece.matrix.shape[-1] != piece.matrix.shape[-2] for piece in own):
                return None
            squares += own
            cuts &= {size, *(piece.column for piece in own)}
        else:
            return None
    offsets = list(itertools.accumulate((matrix.shape[-2] for matrix in constraints), initial=0))
    pieces = [
        piece
        for matrix, offset in zip(constraints, offsets, strict=False)
        for piece in _pieces(matrix, offset, None)
        if piece.matrix.numel()
    ]
    for piece in pieces:  # a block of G joins the blocks of Q that it spans
        if piece.matrix.shape[-1] < size:
            cuts -= set(range(piece.column + 1, piece.column + piece.matrix.shape[-1]))
    starts = sorted(cuts)
    pieces, shared = _split_by_block(pieces, starts)
    factor = torch.cat([diagonal.new_zeros(*batch_shape, size, 0), *factors], -1) if len(factors) != 1 else factors[0]
    if len(starts) < 3 or factor.shape[-1] + sum(len(piece.rows) for piece in shared) > size:
        return None
    return _assemble(starts, squares, diagonal, factor, pieces, shared, offsets[-1])


def _times(scale: Tensor | None, matrix: Tensor) -> Tensor:
    return matrix if scale is None else scale.double() * matrix


def _terms(Q: Matrix, scale: Tensor | None = None) -> Iterator[tuple[Tensor | None, Matrix]]:
    if isinstance(Q, ops.SumLinearOperator):
        for part in Q.linear_ops:
            yield from _terms(part, scale)
    elif isinstance(Q, ops.ConstantMulLinearOperator):
        yield from _terms(Q.base_linear_op, _times(scale, Q.expanded_constant))
    else:
        yield scale, Q


def _pieces(matrix: Matrix, row: int, scale: Tensor | None) -> Iterator[_Piece]:
    if isinstance(matrix, ops.CatLinearOperator) and matrix.cat_dim == -2:
        for part in matrix.linear_ops:
            yield from _pieces(part, row, scale)
            row += part.shape[-2]
        return
    if isinstance(matrix, ops.ConstantMulLinearOperator):
        yield from _pieces(matrix.base_linear_op, row, _times(scale, matrix.expanded_constant))
        return
    if isinstance(matrix, BlockDiagonal):
        blocks = matrix.blocks
    elif isinstance(matrix, ops.BlockDiagLinearOperator):
        blocks = matrix.base_linear_op.to_dense().unbind(-3)
    elif isinstance(matrix, ops.DiagLinearOperator):
        blocks = matrix.diagonal()[..., None, None].unbind(-3)
    else:
        blocks = [to_dense(matrix)]
    column = 0
    for block in blocks:
        yield _Piece(range(row, row + block.shape[-2]), column, _times(scale, block))
        row, column = row + block.shape[-2], column + block.shape[-1]


def _split_by_block(pieces: list[_Piece], starts: list[int]) -> tuple[list[_Piece], list[_Piece]]:
    """Sort full-width rows by where they are non-zero: within one block, or coupling several."""
    within: list[_Piece] = []
    shared: list[_Piece] = []
    for piece in pieces:
        if piece.matrix.shape[-1] < starts[-1]:
            within.append(piece)
            continue
        used = (piece.matrix != 0).reshape(-1, *piece.matrix.shape[-2:]).any(0)
        touched = torch.stack([used[:, start:end].any(-1) for start, end in itertools.pairwise(starts)])
        owners = touched.int().argmax(0).where(touched.sum(0) == 1, -1).tolist()
        for owner, group in itertools.groupby(sorted(range(len(owners)), key=owners.__getitem__), owners.__getitem__):
            index, (start, end) = list(group), (0, starts[-1]) if owner < 0 else starts[owner : owner + 2]
            part = _Piece([piece.rows[i] for i in index], start, piece.matrix[..., index, start:end])
            (shared if owner < 0 else within).append(part)
    return within, shared


def _assemble(
    starts: list[int],
    squares: list[_Piece],
    diagonal: Tensor,
    factor: Tensor,
    pieces: list[_Piece],
    shared: list[_Piece],
    num_rows: int,
) -> Packed:
    batch_shape, count, device = diagonal.shape[:-1], len(starts) - 1, diagonal.device
    sizes = torch.tensor(starts, device=device).diff()
    width = int(sizes.max())
    real = torch.arange(width, device=device) < sizes.unsqueeze(-1)
    variables = real.flatten().nonzero().squeeze(-1)

    def locate(piece: _Piece) -> tuple[int, slice]:
        block = bisect.bisect_right(starts, piece.column) - 1
        return block, slice(piece.column - starts[block], piece.column - starts[block] + piece.matrix.shape[-1])

    def padded(columns: Tensor) -> Tensor:
        if len(variables) == count * width:
            return columns
        return columns.new_zeros(*batch_shape, count * width, columns.shape[-1]).index_copy_(-2, variables, columns)

    Q = torch.diag_embed(padded(diagonal.unsqueeze(-1)).view(*batch_shape, count, width))
    for piece in squares:
        block, columns = locate(piece)
        Q[..., block, columns, columns].add_(piece.matrix)
    # Padding gets curvature on the scale of the rest, and stays at zero.
    curvature = Q.diagonal(dim1=-2, dim2=-1)
    typical = curvature.amax((-2, -1), keepdim=True)
    curvature += ~real * typical.where(typical > 0, 1.0)

    filled, places = [0] * count, []
    for piece in pieces:
        block, columns = locate(piece)
        places.append((block, slice(filled[block], filled[block] + len(piece.rows)), columns))
        filled[block] += len(piece.rows)
    height = max(1, *filled)
    C, rows = Q.new_zeros(*batch_shape, count, height, width), np.full(num_rows, -1)
    for piece, (block, own, columns) in zip(pieces, places, strict=True):
        C[..., block, own, columns] = piece.matrix
        rows[piece.rows] = block * height + np.arange(own.start, own.stop)
    # The rest are the coupling rows, and any rows of a block without columns, which are zero.
    (rest,) = (rows < 0).nonzero()
    rows[rest] = count * height + np.arange(len(rest))
    coupling = Q.new_zeros(*batch_shape, len(rest), starts[-1])
    for piece in shared:
        coupling[..., (rows[piece.rows] - count * height).tolist(), :] = piece.matrix.double()
    system = Structured(Dense((Q + Q.mT) / 2, C), padded(factor), padded(coupling.mT).mT)
    flat = system.map(lambda part: part.reshape(batch_shape.numel(), *part.shape[len(batch_shape) :]))
    return Packed(flat, variables, torch.as_tensor(rows, device=device))
