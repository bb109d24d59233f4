"""Dense matrices. With one more batch dimension, they are also the blocks of the structured form."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from .system import Newton, Solve, cholesky_solve, sturdy_cholesky, times

_DEFINITE = 1e-14  # the least pivot, relative to its diagonal entry, that is curvature and not rounding
WELL_POSED = 1e-8  # the least relative pivot at which plain Cholesky factors need no refinement
_SMALL = 100  # up to this many variables, looking for a shortcut costs more than it saves


class Dense(NamedTuple):
    Q: Tensor
    C: Tensor

    def hessian(self, z: Tensor) -> Tensor:
        return times(self.Q.mT, z)

    def rows(self, z: Tensor) -> Tensor:
        return times(self.C, z)

    def rows_transposed(self, y: Tensor) -> Tensor:
        return times(self.C.mT, y)

    def diagonal(self) -> Tensor:
        return self.Q.diagonal(dim1=-2, dim2=-1)

    def map(self, function: Solve) -> "Dense":
        return Dense(function(self.Q), function(self.C))

    def scaled(self, columns: Tensor, rows: Tensor, objective: Tensor) -> "Dense":
        across = columns.unsqueeze(-2)
        return Dense(self.Q * across * (objective * columns).unsqueeze(-1), self.C * across * rows.unsqueeze(-1))

    def definite_factor(self, least_pivot: float = _DEFINITE) -> tuple[Tensor, Tensor]:
        return _checked_cholesky(self.Q, least_pivot)

    def well_conditioned(self) -> bool:
        factor, definite = self.definite_factor()
        least = factor.diagonal(dim1=-2, dim2=-1).amin(-1).square()
        return bool((definite & (least > WELL_POSED * self.diagonal().amax(-1))).all())

    def whitening(self) -> tuple["Dense", Tensor]:
        flat = torch.diag_embed(self.diagonal() == 0).to(self.Q)  # slack variables stay as they are
        factor, definite = _checked_cholesky(self.Q + flat, _DEFINITE)
        identity, definite = _identity(self.Q), definite[..., None, None]
        transform = solve_triangular(factor.where(definite, identity).mT, identity, upper=True)
        return Dense((identity - flat).where(definite, self.Q), self.C @ transform), transform

    def whitened(self) -> tuple["Dense", Solve, Solve]:
        system, transform = self.whitening()
        return system, lambda u: times(transform, u), lambda z: times(transform.mT, z)

    def convexified(self, eps: float) -> tuple["Dense", Tensor]:
        failed = torch.linalg.cholesky_ex(self.Q).info > 0
        if not failed.any():
            return self, failed
        values, vectors = torch.linalg.eigh(self.Q[failed])
        concave, size = torch.zeros_like(failed), values.abs().amax(-1)
        concave[failed] = values[..., 0] < -max(1e-10, 10 * eps * math.sqrt(values.shape[-1])) * size
        negative = values.where(values < -1e-14 * size.unsqueeze(-1), 0.0)
        Q = self.Q.clone()
        Q[failed] -= 2 * vectors * negative.unsqueeze(-2) @ vectors.mT
        return Dense(Q, self.C), concave

    def newton_factor(self, weights: Tensor, ridge: Tensor, careful: bool) -> Tensor:
        if careful:  # QR never forms the products in which large weights swamp small curvature
            root = sturdy_cholesky(self.Q + torch.diag_embed(ridge.expand_as(self.diagonal()))).mT
            return torch.linalg.qr(torch.cat([weights.sqrt().unsqueeze(-1) * self.C, root], -2), mode="r").R.mT
        matrix = (self.C.mT @ (weights.unsqueeze(-1) * self.C)).add_(self.Q)
        matrix.diagonal(dim1=-2, dim2=-1).add_(ridge)
        return sturdy_cholesky(matrix)

    def newton(self, weights: Tensor, ridge: Tensor, careful: bool) -> Newton:
        factor = self.newton_factor(weights, ridge, careful)

        def solve(force: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
            z = cholesky_solve(factor, force + self.rows_transposed(weights * gap))
            return z, weights * (self.rows(z) - gap)

        return solve

    def on_active(self, active: Tensor, precision: float) -> "NullSpaceSolver":
        return NullSpaceSolver(self, active, precision, alone=True)

    def factored(self) -> "Factored":
        if self.Q.shape[-1] > _SMALL and torch.equal(self.Q, _identity(self.Q)):  # a least-distance problem
            return Factored(self.Q, self.Q.new_zeros(len(self.Q), dtype=torch.int32), self.C)
        factor, failed = torch.linalg.cholesky_ex(self.Q)
        return Factored(factor, failed, solve_triangular(factor, self.C.mT, upper=False).mT)


class Factored(NamedTuple):
    """Q's Cholesky factor `L`, where it has not `failed`, and the whitened rows `C L^-T`."""

    factor: Tensor
    failed: Tensor
    rows: Tensor


def packed_rows(rows: Tensor, active: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The active rows moved to the front and padded with zero rows; their indices; and which are not padding."""
    present, index = active.sort(dim=-1, descending=True, stable=True)
    width = max(1, int(active.sum(-1).max()))
    present, index = present[..., :width], index[..., :width]
    rows = rows.gather(-2, index.unsqueeze(-1).expand(*index.shape, rows.shape[-1]))
    return rows.mul_(present.unsqueeze(-1)), index, present


class RangeSpaceSolver:
    """The quick active-set solver: two Cholesky factors. It is right only for the members marked `usable`."""

    def __init__(self, system: Dense, factored: Factored, active: Tensor) -> None:
        self._factor, failed, rows = factored
        self._shape = active.shape
        if len(active) == 1 and len(index := active[0].nonzero().squeeze(-1)):  # nothing to pad
            self._rows, self._index = rows.index_select(1, index), index[None]
            gram = self._rows.bmm(self._rows.mT)
        else:
            self._rows, self._index, present = packed_rows(rows, active)
            gram = self._rows.bmm(self._rows.mT)
            gram.diagonal(dim1=-2, dim2=-1).add_(~present)
        self._gram_factor, dependent = torch.linalg.cholesky_ex(gram)
        pivots = torch.cat([_pivots(system.Q, self._factor), _pivots(gram, self._gram_factor)], -1)
        self.usable = (pivots.amin(-1) > WELL_POSED) & (failed + dependent == 0)

    def adjoint(self, force: Tensor) -> tuple[Tensor, Tensor]:
        """The `z` and `y` with `Q z + C'y = force` and `C z = 0` on the active rows."""
        half = solve_triangular(self._factor, force.unsqueeze(-1), upper=False)
        y = solve_triangular(self._gram_factor, self._rows.bmm(half), upper=False)
        y = solve_triangular(self._gram_factor.mT, y, upper=True)
        z = solve_triangular(self._factor.mT, half.baddbmm_(self._rows.mT, y, alpha=-1), upper=True)
        return z.squeeze(-1), y.new_zeros(self._shape).scatter_(-1, self._index, y.squeeze(-1))


class NullSpaceSolver:
    """The sturdy active-set solver. It finds the rows' rank from the rows alone, where Q's conditioning cannot blur it.

    Attributes:
        root: `root @ root.mT` inverts Q on the null space of the active rows. Directions without curvature are left
            out if the system stands `alone`; as a block it may get its curvature from elsewhere, so they get a ridge.
    """

    def __init__(self, system: Dense, active: Tensor, precision: float, *, alone: bool) -> None:
        self._system = system
        rows, self._index, self._present = packed_rows(system.C, active)
        width, size = rows.shape[-2:]
        left, values, right = torch.linalg.svd(rows)
        spanned = values > precision * values[..., :1]
        common = values.shape[-1]
        scaled_right = right[..., :common, :] * torch.where(spanned, 1 / values, 0.0).unsqueeze(-1)
        self._inverse_transposed = left[..., :common] @ scaled_right
        self._left, self._dependent = left, ~torch.nn.functional.pad(spanned, (0, width - common))

        fixed = torch.nn.functional.pad(spanned, (0, size - common))
        basis = right.mT * ~fixed.unsqueeze(-2)
        reduced = basis.mT @ system.Q @ basis + torch.diag_embed(fixed.to(basis))
        factor, definite = _checked_cholesky(reduced, _DEFINITE)
        scale = system.diagonal().amax(-1, keepdim=True)
        definite &= (reduced.diagonal(dim1=-2, dim2=-1) > _DEFINITE * scale).all(-1)
        self.root = solve_triangular(factor.mT, basis, upper=True, left=False)
        if not definite.all():
            curvature, vectors = torch.linalg.eigh(reduced[~definite])
            if alone:
                weight = torch.where(curvature > _DEFINITE * scale[~definite].clamp_min(1), curvature.rsqrt(), 0.0)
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
        z = z + times(self.root, times(self.root.mT, force - self._system.hessian(z)))
        return z, self.balancing(force - self._system.hessian(z), gap)

    def shortest(self, multipliers: Tensor, units: Tensor) -> Tensor:
        units, dependent = units.gather(-1, self._index), self._dependent.flip(-1).unsqueeze(-2)
        idle = torch.linalg.qr(units.unsqueeze(-1) * self._left.flip(-1) * dependent).Q * dependent
        y = multipliers.gather(-1, self._index) * units * self._present
        y = (y - times(idle, times(idle.mT, y))) / units * self._present
        return torch.zeros_like(multipliers).scatter_(-1, self._index, y)


def _checked_cholesky(matrix: Tensor, least_pivot: float) -> tuple[Tensor, Tensor]:
    factor, failed = torch.linalg.cholesky_ex(matrix)
    return factor, (_pivots(matrix, factor).amin(-1) > least_pivot) & (failed == 0)


def _pivots(matrix: Tensor, factor: Tensor) -> Tensor:
    return factor.diagonal(dim1=-2, dim2=-1).square() / matrix.diagonal(dim1=-2, dim2=-1)


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device).expand_as(like)
