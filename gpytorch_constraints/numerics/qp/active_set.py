"""Direct solvers of the optimality conditions of a dense problem, with its active rows as equalities."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from .arrays import (
    DEFINITE,
    WELL_POSED,
    Array,
    checked_cholesky,
    cholesky_solve,
    diagonal,
    namespace,
    solve_lower,
    times,
    transposed,
)


class Factored(NamedTuple):
    """Q's Cholesky factor `L`, its least pivot as in `checked_cholesky`, and the whitened rows `C L^-T`."""

    factor: Array
    pivot: Array
    rows: Array


def packed_rows(rows: Tensor, active: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The active rows moved to the front and padded with zero rows; their indices; and which are not padding.

    `active` may also hold ranks, and then rows of a higher rank come first.
    """
    present, index = active.sort(dim=-1, descending=True, stable=True)
    width = max(1, int(active.count_nonzero(-1).max()))
    present, index = present[..., :width], index[..., :width]
    rows = rows.gather(-2, index.unsqueeze(-1).expand(*index.shape, rows.shape[-1]))
    return rows.mul_(present.unsqueeze(-1) != 0), index, present


def quick_adjoint(factored: Factored, active: Array, force: Array) -> tuple[Array, Array, Array]:
    """The `z` and `y` with `Q z + C'y = force` and `C z = 0` on the active rows, and the members for which they hold.

    It takes two Cholesky factors, so it needs a well-conditioned Q and independent rows.
    """
    factor, pivot, rows = factored
    if len(active) == 1:  # nothing to pad
        rows = rows[:, active[0]]
        gram = rows @ transposed(rows)
    else:
        rows, _, present = packed_rows(rows, active)
        gram = rows @ transposed(rows) + torch.diag_embed(~present)
    gram_factor, gram_pivot = checked_cholesky(gram)
    half = solve_lower(factor, force)
    packed = cholesky_solve(gram_factor, times(rows, half))
    y = namespace(force).zeros_like(active, dtype=force.dtype)
    y[active] = packed[0] if len(active) == 1 else packed[present]
    z = solve_lower(factor, half - times(transposed(rows), packed), transpose=True)
    return z, y, (pivot > WELL_POSED) & (gram_pivot > WELL_POSED)


class NullSpaceSolver:
    """The sturdy active-set solver. It finds the rows' rank from the rows alone, where Q's conditioning cannot blur it.

    Attributes:
        root: `root @ root.mT` inverts Q on the null space of the active rows. Directions without curvature are left
            out if the system stands `alone`; as a block it may get its curvature from elsewhere, so they get a ridge.
    """

    def __init__(self, Q: Tensor, C: Tensor, active: Tensor, precision: float, *, alone: bool) -> None:
        self._Q = Q
        rows, self._index, self._present = packed_rows(C, active)
        width, size = rows.shape[-2:]
        left, values, right = torch.linalg.svd(rows)
        spanned = values > precision * values[..., :1]
        common = values.shape[-1]
        scaled_right = right[..., :common, :] * torch.where(spanned, 1 / values, 0.0).unsqueeze(-1)
        self._inverse_transposed = left[..., :common] @ scaled_right
        self._left, self._dependent = left, ~pad(spanned, (0, width - common))

        fixed = pad(spanned, (0, size - common))
        basis = right.mT * ~fixed.unsqueeze(-2)
        reduced = basis.mT @ Q @ basis + torch.diag_embed(fixed.to(basis))
        factor, pivot = checked_cholesky(reduced)
        scale = diagonal(Q).amax(-1, keepdim=True)
        definite = (pivot > DEFINITE) & (diagonal(reduced) > DEFINITE * scale).all(-1)
        self.root = solve_triangular(factor.mT, basis, upper=True, left=False)
        if not definite.all():
            curvature, vectors = torch.linalg.eigh(reduced[~definite])
            if alone:
                weight = torch.where(curvature > DEFINITE * scale[~definite].clamp_min(1), curvature.rsqrt(), 0.0)
            else:
                weight = (curvature.clamp_min(0) + 1e-9).rsqrt()
            self.root[~definite] = basis[~definite] @ vectors * weight.unsqueeze(-2)

    def onto_rows(self, gap: Tensor) -> Tensor:
        """The shortest `z` that closes the gaps of the active rows."""
        return times(self._inverse_transposed.mT, gap.gather(-1, self._index) * self._present)

    def balancing(self, force: Tensor, like: Tensor) -> Tensor:
        """The multipliers that balance a force."""
        y = times(self._inverse_transposed, force) * self._present
        return torch.zeros_like(like).scatter_(-1, self._index, y)

    def solve(self, force: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
        z = self.onto_rows(gap)
        z = z + times(self.root, times(self.root.mT, force - times(self._Q, z)))
        return z, self.balancing(force - times(self._Q, z), gap)

    def shortest(self, multipliers: Tensor, units: Tensor) -> Tensor:
        units, dependent = units.gather(-1, self._index), self._dependent.flip(-1).unsqueeze(-2)
        idle = torch.linalg.qr(units.unsqueeze(-1) * self._left.flip(-1) * dependent).Q * dependent
        y = multipliers.gather(-1, self._index) * units * self._present
        y = (y - times(idle, times(idle.mT, y))) / units * self._present
        return torch.zeros_like(multipliers).scatter_(-1, self._index, y)
