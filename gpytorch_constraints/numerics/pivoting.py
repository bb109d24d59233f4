"""Cholesky with pivoting, for a batch of covariances that need not be formed in full.

Pivots are taken a block at a time. Candidates are drawn at random among the rows with most variance left, and those
that the earlier candidates already explain are dropped. So the rounds, and the waits for the device, are few.
"""

import itertools
from collections.abc import Callable

import torch
from torch import Tensor

from .columns import packed, submatrix
from .sequences import fixed_normals

_LEAST_BLOCK, _MOST_BLOCK = 16, 256


def pivoted_root(correlation: Tensor, tolerance: Tensor | float) -> tuple[Tensor, Tensor]:
    """A `... x q x k` root, and the `... x k` rows in which it is lower triangular.

    No row loses more variance than `tolerance`, or than the matrix's own rounding. A member that needs fewer than `k`
    columns has zeros in the others, and -1 for their rows.
    """
    batch_shape, size = correlation.shape[:-2], correlation.shape[-1]
    matrix = correlation.reshape(-1, size, size)
    root, pivots = _factorise(_Matrix(matrix), matrix.diagonal(dim1=-2, dim2=-1), tolerance)
    return root.reshape(*batch_shape, size, -1), pivots.reshape(*batch_shape, -1)


def pivoted_basis(correlation: Tensor, tolerance: float) -> Tensor:
    """The `... x q x k` basis `W` for which `correlation @ W` is the pivoted root. Unneeded columns are zero."""
    root, pivots = pivoted_root(correlation.reshape(-1, *correlation.shape[-2:]), tolerance)
    used, rows = pivots >= 0, pivots.clamp_min(0)
    triangle = submatrix(root, rows) * used.unsqueeze(-1) + torch.diag_embed(~used)
    inverse = torch.linalg.solve_triangular(triangle.mT, torch.diag_embed(used.to(root)), upper=True)
    basis = torch.zeros_like(root).scatter_add_(1, rows.unsqueeze(-1).expand_as(inverse), inverse)
    return basis.reshape(*correlation.shape[:-1], -1)


def root_from_entries(entries: Callable[[Tensor, Tensor], Tensor], variance: Tensor, tolerance: Tensor) -> Tensor:
    """The pivoted root of covariances with these `members x q` diagonals, from few more rows than it has columns.

    `entries` takes r rows and c columns, the same for all members, and returns `members x r x c`.
    """
    return _factorise(_LazyMatrix(entries, variance), variance, tolerance)[0]


class _Matrix:
    least_share = 0.25  # a pivot has at least this share of the largest variance left

    def __init__(self, matrix: Tensor) -> None:
        self._matrix = matrix

    def offer(self, share: Tensor, block: Tensor, columns: Tensor) -> Tensor:
        """Each row's `share` of the largest variance, or zero if it cannot be a pivot now."""
        return share

    def rows(self, index: Tensor) -> Tensor:
        return submatrix(self._matrix, index)


class _LazyMatrix(_Matrix):
    """Rows are costly, so those at hand serve for as long as they make fair pivots."""

    least_share = 0.03

    def __init__(self, entries: Callable[[Tensor, Tensor], Tensor], variance: Tensor) -> None:
        super().__init__(variance.new_zeros(len(variance), 0, variance.shape[-1]))
        self._entries, self._count = entries, 0
        self._place = torch.full_like(variance[0], -1, dtype=torch.long)

    def offer(self, share: Tensor, block: Tensor, columns: Tensor) -> Tensor:
        is_held, eligible = self._place >= 0, share > 0
        needed = ((block[:, 0] - _LEAST_BLOCK) // 2 + 1).minimum(eligible.sum(-1))
        is_short = (eligible & is_held).sum(-1) < needed
        if is_short.any():
            demand = (share * is_short.unsqueeze(-1)).sum(0) * ~is_held
            new = _candidates(demand, min(_LEAST_BLOCK + int(block.max()), int((demand > 0).sum())), self._count)
            self._matrix = _with_room(self._matrix, self._count + len(new))
            self._matrix[:, self._count : self._count + len(new)].index_copy_(-1, columns, self._entries(new, columns))
            self._place[new] = self._count + torch.arange(len(new), device=new.device)
            self._count += len(new)
        return share * (self._place >= 0)

    def rows(self, index: Tensor) -> Tensor:
        return super().rows(self._place[index])


def _factorise(matrix: _Matrix, variance: Tensor, tolerance: Tensor | float) -> tuple[Tensor, Tensor]:
    members, size = variance.shape
    left, columns = variance.clone(), variance.new_zeros(members, _LEAST_BLOCK, size)
    rank = torch.zeros(members, 1, dtype=torch.long, device=left.device)
    pivots, block, width = rank.new_full((members, size + _MOST_BLOCK), -1), rank + _LEAST_BLOCK, 0
    for number in itertools.count():
        # A negative variance shows the matrix's own rounding, which a pivot of that size would blow up.
        is_open = (left > tolerance) & (left > -4 * left.amin(-1, keepdim=True))
        if not is_open.any():
            break
        is_live = left > tolerance**2  # otherwise none of the row's covariances is left above the tolerance
        largest = (left * is_open).amax(-1, keepdim=True)
        least = largest * matrix.least_share
        share = (left / largest).where(is_open & (left >= least), 0.0)
        share = matrix.offer(share, block, is_live.any(0).nonzero().squeeze(-1))

        candidates = _candidates(share, min(size, int(block.max())), number)
        kept = (share.gather(-1, candidates) > 0) & (torch.arange(candidates.shape[-1], device=block.device) < block)
        entries, known = matrix.rows(candidates), _at(columns[:, :width], candidates)
        remainder = _at(entries, candidates) - known.mT @ known
        remainder.diagonal(dim1=-2, dim2=-1).copy_(left.gather(-1, candidates))
        position, present = packed(_independent(remainder, kept, least))

        rows = candidates.gather(-1, position)
        new = submatrix(entries, position).baddbmm_(_at(known, position).mT, columns[:, :width], alpha=-1)
        factor = _factor(submatrix(remainder, position, position), present, 0.0)[0]
        new = torch.linalg.solve_triangular(factor.mT, new.mT, upper=True, left=False).mT
        new = new.mul_(is_live.unsqueeze(1)).mul_(present.unsqueeze(-1))

        slots = rank + torch.arange(rows.shape[-1], device=rows.device)
        columns = _with_room(columns, width + rows.shape[-1])
        columns[torch.arange(members, device=rows.device).unsqueeze(-1), slots] = new
        pivots.scatter_(-1, slots, rows.where(present, -1))
        left -= new.square_().sum(1)
        left.scatter_(-1, rows, left.gather(-1, rows) * ~present)
        count = present.sum(-1, keepdim=True)
        rank, block = rank + count, (3 * count).clamp(_LEAST_BLOCK, _MOST_BLOCK)
        width = int(rank.max())
    return columns[:, : max(1, width)].mT, pivots[:, : max(1, width)]


def _at(matrix: Tensor, columns: Tensor) -> Tensor:
    return matrix.gather(-1, columns.unsqueeze(1).expand(-1, matrix.shape[1], -1))


def _with_room(rows: Tensor, count: int) -> Tensor:
    """At least `count` rows. Doubling keeps the copies few."""
    held = rows.shape[1]
    return rows if count <= held else torch.nn.functional.pad(rows, (0, 0, 0, max(held, count - held)))


def _candidates(share: Tensor, count: int, number: int) -> Tensor:
    """Rows in a fixed, random order that favours a large share of the variance."""
    noise = fixed_normals(share.shape[-1], 1, 3, share.device)[:, 0].roll(number)
    return (share * (noise / 2).exp()).topk(count).indices


def _independent(covariance: Tensor, kept: Tensor, least: Tensor) -> Tensor:
    """Those of the `kept` rows that have a variance of about `least` or more, given the earlier ones."""
    order = torch.arange(1, kept.shape[-1] + 1, device=kept.device)
    for attempt in itertools.count():
        # Jitter carries the first attempt through the rows that add nothing.
        factor, failure = _factor(covariance, kept, 0.0 if attempt else 1e-3 * least)
        is_reached = (order < failure.unsqueeze(-1)) | (failure.unsqueeze(-1) == 0)
        sound = kept & is_reached & (factor.diagonal(dim1=-2, dim2=-1).square() >= least / 2)
        if attempt and sound.equal(kept):
            break
        kept = sound
    return kept


def _factor(covariance: Tensor, kept: Tensor, jitter: Tensor | float) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of the kept rows, with the identity in the others; and the row from 1 where it failed."""
    matrix = covariance * (kept.unsqueeze(-1) & kept.unsqueeze(-2))
    matrix.diagonal(dim1=-2, dim2=-1).add_(~kept).add_(jitter)
    return torch.linalg.cholesky_ex(matrix)
