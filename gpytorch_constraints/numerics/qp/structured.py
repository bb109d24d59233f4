"""A block-diagonal plus low-rank Q, with block-diagonal rows and a few coupling rows. Nothing here is n x n.

Blocks are padded to one size. The low-rank factor and the coupling rows form a border, which Woodbury's identity
eliminates through a matrix of the border's width.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.linalg import solve_triangular
from torch.nn.functional import pad

from .active_set import NullSpaceSolver
from .arrays import cholesky_solve, sturdy_cholesky, times
from .dense import Dense
from .system import Newton, Solve


class Structured(NamedTuple):
    """`Q = blockdiag(blocks.Q) + factor @ factor.mT`. The rows are each block's `C`, and then `coupling`."""

    blocks: Dense  # members x blocks x ...
    factor: Tensor  # members x n x rank
    coupling: Tensor  # members x rows x n

    def by_block(self, vector: Tensor) -> Tensor:
        return vector.unflatten(1, (self.blocks.Q.shape[1], -1))

    def split_rows(self, y: Tensor) -> tuple[Tensor, Tensor]:
        count = self.blocks.C.shape[1:3].numel()
        return self.by_block(y[:, :count]), y[:, count:]

    def hessian(self, z: Tensor) -> Tensor:
        return self.blocks.hessian(self.by_block(z)).flatten(1) + times(self.factor, times(self.factor.mT, z))

    def rows(self, z: Tensor) -> Tensor:
        return torch.cat([self.blocks.rows(self.by_block(z)).flatten(1), times(self.coupling, z)], -1)

    def rows_transposed(self, y: Tensor) -> Tensor:
        own, shared = self.split_rows(y)
        return self.blocks.rows_transposed(own).flatten(1) + times(self.coupling.mT, shared)

    def diagonal(self) -> Tensor:
        return self.blocks.diagonal().flatten(1) + torch.linalg.vector_norm(self.factor, dim=-1).square()

    def map(self, function: Solve) -> "Structured":
        return Structured(self.blocks.map(function), function(self.factor), function(self.coupling))

    def scaled(self, columns: Tensor, rows: Tensor, objective: Tensor) -> "Structured":
        own, shared = self.split_rows(rows)
        return Structured(
            self.blocks.scaled(self.by_block(columns), own, objective.unsqueeze(-1)),
            self.factor * (columns * objective.sqrt()).unsqueeze(-1),
            self.coupling * columns.unsqueeze(-2) * shared.unsqueeze(-1),
        )

    def whitened(self) -> tuple["Structured", Solve, Solve]:
        blocks, transform = self.blocks.whitening()

        def apply(matrix: Tensor, columns: Tensor) -> Tensor:
            return (matrix @ self.by_block(columns)).flatten(1, 2)

        return (
            Structured(blocks, apply(transform.mT, self.factor), apply(transform.mT, self.coupling.mT).mT),
            lambda u: apply(transform, u.unsqueeze(-1)).squeeze(-1),
            lambda z: apply(transform.mT, z.unsqueeze(-1)).squeeze(-1),
        )

    def convexified(self, eps: float) -> tuple["Structured", Tensor]:
        blocks, sign = self.blocks.convexified(eps)
        return self._replace(blocks=blocks), sign.amin(-1)

    def newton(self, weights: Tensor, ridge: Tensor, careful: bool) -> Newton:
        own, shared = self.split_rows(weights)
        factor = self.blocks.newton_factor(own, self.by_block(ridge.expand(self.factor.shape[:2])), careful)
        identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
        strength = shared.sqrt()
        border = _Border(self, solve_triangular(factor.mT, identity, upper=True), strength, torch.ones_like(shared))

        def solve(force: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
            # The border gives the coupling rows' multipliers. Taken from z, they would carry its error times a weight.
            own_gap, shared_gap = self.split_rows(gap)
            force = force + self.blocks.rows_transposed(own * own_gap).flatten(1)
            z, _, m = border.solve(force, 0.0, strength * shared_gap)
            y = own * (self.blocks.rows(self.by_block(z)) - own_gap)
            return z, torch.cat([y.flatten(1), strength * m], -1)

        return solve

    def on_active(self, active: Tensor, precision: float) -> "_ActiveSolver":
        return _ActiveSolver(self, active, precision)


class _Border:
    """Solves `H z + W m = force` and `W'z - S m = gap`, where `root @ root.mT` inverts the block-diagonal `H`.

    `W` holds the low-rank factor, whose softness `S` is 1, and then the coupling rows times `strength`.
    """

    def __init__(self, system: Structured, root: Tensor, strength: Tensor, softness: Tensor) -> None:
        self._system, self._root = system, root
        self._low_rank, self._coupling = (
            (root.mT @ system.by_block(columns)).flatten(1, 2)
            for columns in (system.factor, system.coupling.mT * strength.unsqueeze(-2))
        )
        rank, last = system.factor.shape[-1], [self._coupling.mT @ part for part in (self._low_rank, self._coupling)]
        gram = add_gram(torch.diag_embed(pad(softness, (rank, 0), value=1.0)), self._low_rank)
        gram[:, rank:] += torch.cat(last, -1)
        self._factor = sturdy_cholesky(gram)

    def solve(self, force: Tensor, low_rank_gap: Tensor | float, gap: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """`gap` comes, and `m` is returned, in two parts: for the low-rank factor and for the coupling rows."""
        half = times(self._root.mT, self._system.by_block(force)).flatten(1)
        right = torch.cat([times(self._low_rank.mT, half) - low_rank_gap, times(self._coupling.mT, half) - gap], -1)
        m, y = cholesky_solve(self._factor, right).tensor_split([self._low_rank.shape[-1]], -1)
        half = half - times(self._low_rank, m) - times(self._coupling, y)
        return times(self._root, self._system.by_block(half)).flatten(1), m, y


class _ActiveSolver:
    def __init__(self, system: Structured, active: Tensor, precision: float) -> None:
        own, self._shared = system.split_rows(active)
        self._system, self._blocks = system, NullSpaceSolver(*system.blocks, own, precision, alone=False)
        strength = self._shared.to(system.factor)
        # A trace of softness lets coupling rows depend on other rows; refinement removes its error.
        self._border = _Border(system, self._blocks.root, strength, 1 - strength + 1e-12)

    def solve(self, force: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
        system, (own, shared) = self._system, self._system.split_rows(gap)
        start = self._blocks.onto_rows(own)
        z, m, y = self._border.solve(
            force - system.blocks.hessian(start).flatten(1),
            -times(system.factor.mT, start.flatten(1)),
            (shared - times(system.coupling, start.flatten(1))) * self._shared,
        )
        z, y = z + start.flatten(1), y * self._shared
        force = force - times(system.factor, m) - times(system.coupling.mT, y)
        unbalanced = system.by_block(force) - system.blocks.hessian(system.by_block(z))
        return z, torch.cat([self._blocks.balancing(unbalanced, own).flatten(1), y], -1)

    def shortest(self, multipliers: Tensor, units: Tensor) -> Tensor:
        own, shared = self._system.split_rows(multipliers)
        return torch.cat([self._blocks.shortest(own, self._system.split_rows(units)[0]).flatten(1), shared], -1)


def add_gram(matrix: Tensor, columns: Tensor, weight: float = 1.0) -> Tensor:
    """Add `weight * columns.mT @ columns` in place, in the lower triangle: all that a Cholesky factor reads."""
    add = Tensor.addmm_ if matrix.ndim == 2 else Tensor.baddbmm_
    width = columns.shape[-1]
    strip = max(72, width // 8)
    for start in range(0, width, strip):
        end = min(start + strip, width)
        add(matrix[..., start:end, :end], columns[..., start:end].mT, columns[..., :end], alpha=weight)
    return matrix
