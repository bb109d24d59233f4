"""Find the structure in the user's operators, and pack them into the structured form."""

import bisect
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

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

    rows: Tensor
    column: int
    matrix: Tensor


def pack(Q: Matrix, constraints: Sequence[Matrix], batch_shape: torch.Size) -> Packed | None:
    """None if Q has no structure that is known here, or so little that the dense form is cheaper."""
    size, device = Q.shape[-1], Q.device

    def flat(tensor: Tensor) -> Tensor:
        return tensor.double().expand(*batch_shape, -1, -1).reshape(batch_shape.numel(), *tensor.shape[-2:])

    squares: list[_Piece] = []
    factors, cuts = [], set(range(size + 1))
    diagonal = torch.zeros(batch_shape.numel(), size, dtype=torch.float64, device=device)
    for scale, term in _terms(Q):
        if isinstance(term, ops.DiagLinearOperator):
            diagonal += flat(scale * term.diagonal().unsqueeze(-1)).squeeze(-1)
        elif isinstance(term, ops.RootLinearOperator) and (scale >= 0).all():
            factors.append(flat(scale.sqrt() * term.root.to_dense()))
        elif isinstance(term, BlockDiagonal | ops.BlockDiagLinearOperator):
            own = [piece._replace(matrix=flat(scale * piece.matrix)) for piece in _pieces(term, 0)]
            if any(piece.matrix.shape[-1] != piece.matrix.shape[-2] for piece in own):
                return None
            squares += own
            cuts &= {size, *(piece.column for piece in own)}
        else:
            return None
    offsets = list(itertools.accumulate((matrix.shape[-2] for matrix in constraints), initial=0))
    pieces = [
        piece._replace(matrix=flat(piece.matrix))
        for matrix, offset in zip(constraints, offsets, strict=False)
        for piece in _pieces(matrix, offset)
        if piece.matrix.numel()
    ]
    for piece in pieces:  # a block of G joins the blocks of Q that it spans
        if piece.matrix.shape[-1] < size:
            cuts -= set(range(piece.column + 1, piece.column + piece.matrix.shape[-1]))
    starts = sorted(cuts)
    pieces, shared = _split_by_block(pieces, starts)
    factor = torch.cat([diagonal.new_zeros(len(diagonal), size, 0), *factors], -1) if len(factors) != 1 else factors[0]
    if len(starts) < 3 or factor.shape[-1] + sum(len(piece.rows) for piece in shared) > size:
        return None
    return _assemble(starts, squares, diagonal, factor, pieces, shared, offsets[-1])


def _terms(Q: Matrix) -> Iterator[tuple[Tensor, Matrix]]:
    if isinstance(Q, ops.SumLinearOperator):
        for part in Q.linear_ops:
            yield from _terms(part)
    elif isinstance(Q, ops.ConstantMulLinearOperator):
        yield from ((scale * Q.expanded_constant, term) for scale, term in _terms(Q.base_linear_op))
    else:
        yield torch.ones((), dtype=Q.dtype, device=Q.device), Q


def _pieces(matrix: Matrix, row: int) -> Iterator[_Piece]:
    if isinstance(matrix, ops.CatLinearOperator) and matrix.cat_dim == -2:
        for part in matrix.linear_ops:
            yield from _pieces(part, row)
            row += part.shape[-2]
        return
    if isinstance(matrix, ops.ConstantMulLinearOperator):
        scale = matrix.expanded_constant
        yield from (piece._replace(matrix=scale * piece.matrix) for piece in _pieces(matrix.base_linear_op, row))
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
        yield _Piece(torch.arange(row, row + block.shape[-2], device=block.device), column, block)
        row, column = row + block.shape[-2], column + block.shape[-1]


def _split_by_block(pieces: list[_Piece], starts: list[int]) -> tuple[list[_Piece], list[_Piece]]:
    """Sort full-width rows by where they are non-zero: within one block, or coupling several."""
    within, shared = [], []
    for piece in pieces:
        if piece.matrix.shape[-1] < starts[-1]:
            within.append(piece)
            continue
        used = (piece.matrix != 0).any(0)
        touched = torch.stack([used[:, start:end].any(-1) for start, end in itertools.pairwise(starts)])
        alone = touched.sum(0) == 1
        shared.append(_Piece(piece.rows[~alone], 0, piece.matrix[:, ~alone]))
        for (start, end), rows in zip(itertools.pairwise(starts), touched & alone, strict=True):
            within.append(_Piece(piece.rows[rows], start, piece.matrix[:, rows, start:end]))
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
    members, count = len(diagonal), len(starts) - 1
    sizes = torch.tensor(starts, device=diagonal.device).diff()
    width = int(sizes.max())
    real = torch.arange(width, device=diagonal.device) < sizes.unsqueeze(-1)
    variables = real.flatten().nonzero().squeeze(-1)

    def locate(piece: _Piece) -> tuple[int, slice]:
        block = bisect.bisect_right(starts, piece.column) - 1
        return block, slice(piece.column - starts[block], piece.column - starts[block] + piece.matrix.shape[-1])

    def padded(columns: Tensor) -> Tensor:
        if len(variables) == count * width:
            return columns
        return columns.new_zeros(members, count * width, columns.shape[-1]).index_copy_(1, variables, columns)

    Q = torch.diag_embed(padded(diagonal.unsqueeze(-1)).view(members, count, width))
    for piece in squares:
        block, columns = locate(piece)
        Q[:, block, columns, columns] += piece.matrix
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
    C, rows = Q.new_zeros(members, count, height, width), variables.new_full((num_rows,), -1)
    for piece, (block, own, columns) in zip(pieces, places, strict=True):
        C[:, block, own, columns] = piece.matrix
        rows[piece.rows] = torch.arange(block * height + own.start, block * height + own.stop, device=rows.device)
    # The rest are the coupling rows, and any rows of a block without columns, which are zero.
    rest = (rows < 0).nonzero().squeeze(-1)
    rows[rest] = torch.arange(count * height, count * height + len(rest), device=rows.device)
    coupling = Q.new_zeros(members, len(rest), starts[-1])
    for piece in shared:
        coupling[:, rows[piece.rows] - count * height] = piece.matrix
    return Packed(Structured(Dense((Q + Q.mT) / 2, C), padded(factor), padded(coupling.mT).mT), variables, rows)
