"""Dense matrices. With one more batch dimension, they are also the blocks of the structured form."""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from .active_set import Factored, NullSpaceSolver, packed_rows
from .arrays import (
    DEFINITE,
    Array,
    checked_cholesky,
    cholesky_solve,
    diagonal,
    namespace,
    solve_lower,
    sturdy_cholesky,
    times,
    transposed,
)
from .system import LAST_RESORT, Newton, Solve

_STIFF = 1e-3  # in a normalised problem, a heavier row may swamp the curvature that it is added to
_SMALL = 100  # up to this many variables, looking for a shortcut costs more than it saves


class Dense(NamedTuple):
    Q: Array
    C: Array

    def hessian(self, z: Array) -> Array:
        return times(transposed(self.Q), z)

    def rows(self, z: Array) -> Array:
        return times(self.C, z)

    def rows_transposed(self, y: Array) -> Array:
        return times(transposed(self.C), y)

    def diagonal(self) -> Array:
        return diagonal(self.Q)

    def map(self, function: Solve) -> "Dense":
        return Dense(function(self.Q), function(self.C))

    def scaled(self, columns: Tensor, rows: Tensor, objective: Tensor) -> "Dense":
        across = columns.unsqueeze(-2)
        return Dense(self.Q * across * (objective * columns).unsqueeze(-1), self.C * across * rows.unsqueeze(-1))

    def whitening(self) -> tuple["Dense", Tensor]:
        flat = torch.diag_embed(self.diagonal() == 0).to(self.Q)  # slack variables stay as they are
        factor, pivot = checked_cholesky(self.Q + flat)
        identity, definite = _identity(self.Q), (pivot > DEFINITE)[..., None, None]
        transform = solve_triangular(factor.where(definite, identity).mT, identity, upper=True)
        return Dense((identity - flat).where(definite, self.Q), self.C @ transform), transform

    def whitened(self) -> tuple["Dense", Solve, Solve]:
        system, transform = self.whitening()
        return system, lambda u: times(transform, u), lambda z: times(transform.mT, z)

    def convexified(self, eps: float) -> tuple["Dense", Tensor]:
        rounding = (2 * DEFINITE * self.diagonal().amax(-1) + 1e-300)[..., None, None] * _identity(self.Q)
        sign = (torch.linalg.cholesky_ex(self.Q - rounding).info == 0).int()
        if sign.all() or not (failed := torch.linalg.cholesky_ex(self.Q + rounding).info > 0).any():
            return self, sign
        values, vectors = torch.linalg.eigh(self.Q[failed])
        size = values.abs().amax(-1)
        sign[failed] = -(values[..., 0] < -max(1e-10, 10 * eps * math.sqrt(values.shape[-1])) * size).int()
        negative = values.where(values < -DEFINITE * size.unsqueeze(-1), 0.0)
        Q = self.Q.clone()
        Q[failed] -= 2 * vectors * negative.unsqueeze(-2) @ vectors.mT
        return Dense(Q, self.C), sign

    def newton_factor(self, weights: Tensor, ridge: Tensor, careful: bool) -> Tensor:
        if careful:  # QR never forms the products in which large weights swamp small curvature
            root = sturdy_cholesky(self.Q + torch.diag_embed(ridge.expand_as(self.diagonal()))).mT
            return torch.linalg.qr(torch.cat([weights.sqrt().unsqueeze(-1) * self.C, root], -2), mode="r").R.mT
        matrix = (self.C.mT @ (weights.unsqueeze(-1) * self.C)).add_(self.Q)
        diagonal(matrix).add_(ridge)
        return sturdy_cholesky(matrix)

    def newton(self, weights: Tensor, ridge: Tensor, careful: bool) -> Newton:
        if careful:
            bounds = self.C.count_nonzero(-1) < 2
            stiff = (weights > _STIFF) & ~bounds
            # With very many stiff rows, the QR factor below is the cheaper.
            if stiff.sum(-1).max() <= 2 * self.Q.shape[-1] + _SMALL:
                return self._pivoted(weights, ridge, bounds, stiff)
        factor = self.newton_factor(weights, ridge, careful)

        def solve(force: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
            z = cholesky_solve(factor, force + self.rows_transposed(weights * gap))
            return z, weights * (self.rows(z) - gap)

        return solve

    def _pivoted(self, weights: Tensor, ridge: Tensor, bounds: Tensor, stiff: Tensor) -> Newton:
        """By LU, with the multipliers of the stiff rows as unknowns, so that their weights cannot swamp anything."""
        size, soft = self.Q.shape[-1], weights * ~stiff
        others, index, _ = packed_rows(self.C, (soft > 0) & ~bounds)
        curvature = self.Q.baddbmm(others.mT, others * soft.gather(-1, index).unsqueeze(-1))
        rows, index, present = packed_rows(self.C, stiff)
        matrix = torch.cat([torch.cat([curvature, rows.mT], -1), pad(rows, (0, rows.shape[-2]))], -2)
        ridge = ridge + times(self.C.square().mT, soft * bounds)
        diagonal(matrix).add_(torch.cat([ridge, -1 / weights.gather(-1, index).where(present, 1.0)], -1))
        factors, pivots, _ = torch.linalg.lu_factor_ex(matrix)
        diagonal(factors).masked_fill_(diagonal(factors) == 0, LAST_RESORT)

        def solve(force: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
            right = torch.cat([force + self.rows_transposed(soft * gap), gap.gather(-1, index) * present], -1)
            both = torch.linalg.lu_solve(factors, pivots, right.unsqueeze(-1)).squeeze(-1)
            z = both[:, :size]
            return z, (soft * (self.rows(z) - gap)).scatter_add_(-1, index, both[:, size:])

        return solve

    def on_active(self, active: Tensor, precision: float) -> NullSpaceSolver:
        return NullSpaceSolver(*self, active, precision, alone=True)

    def factored(self) -> Factored:
        if self.Q.shape[-1] > _SMALL and (diagonal(self.Q) == 1).all() and self._is_diagonal():  # a least distance
            return Factored(self.Q, self.Q[:, 0, 0], self.C)
        factor, pivot = checked_cholesky(self.Q)
        return Factored(factor, pivot, solve_lower(factor, self.C))

    def _is_diagonal(self) -> bool:
        return bool(namespace(self.Q).count_nonzero(self.Q) == math.prod(self.Q.shape[:-1]))


def _identity(like: Tensor) -> Tensor:
    return torch.eye(like.shape[-1], dtype=like.dtype, device=like.device).expand_as(like)
