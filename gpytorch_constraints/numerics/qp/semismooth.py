"""Newton's method on the low-rank part of a structured problem, with each block solved exactly.

With the blocks whitened, the objective is `|u|^2 / 2 + |F'u|^2 / 2 + p'u`. Given `m = F'u`, the blocks separate, and
`u(m)` is the feasible point nearest to `-p - F m`. The dual function of `m` is concave and piecewise quadratic, with
gradient `F'u(m) - m` and curvature `I + F'PF`, where `P` projects onto the null space of the active rows. So Newton's
method ends on the exact solution, and each step needs a product only as large as the active set.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .active_set import packed_rows
from .arrays import DEFINITE, checked_cholesky, cholesky_solve, sturdy_cholesky
from .projection import Polyhedra
from .structured import Structured, add_gram
from .system import Problem

# A step has a fixed cost, and each projection costs the share of the variables that active rows hold. Well before the
# end of the budget the interior-point method would have finished, so it takes over.
_STEP_COST, _BUDGET = 0.2, 40.0
_CROWDED = 0.35  # if active rows hold this share and the gradient still grows, that method takes over at once
_MAX_TRIALS = 12
_FLAT = 0.3  # a line search ends where the slope is this share of its first value
_ROUNDING = 2e-15


def separates(system: Structured) -> bool:
    return not system.coupling.shape[-2] and bool((checked_cholesky(system.blocks.Q)[1] > DEFINITE).all())


def solve_by_blocks(problem: Problem) -> tuple[Tensor, Tensor]:
    """The solutions and multipliers of a problem that `separates`; NaN where the method gives up."""
    members = torch.arange(len(problem.linear), device=problem.linear.device).split(1)
    z, multipliers = zip(*(_Dual(problem.take(member)).maximise() for member in members), strict=True)
    return torch.cat(z), torch.cat(multipliers)


class _Iterate(NamedTuple):
    m: Tensor
    centre: Tensor  # -p - F m, by block
    u: Tensor
    multipliers: Tensor
    gradient: Tensor

    def crowding(self) -> float:
        return int(self.multipliers.count_nonzero()) / self.u.numel()


class _Dual:
    """The dual function of a single problem."""

    def __init__(self, problem: Problem) -> None:
        assert isinstance(problem.system, Structured)
        system, self._forward, transposed = problem.system.whitened()
        self._factor, self._rows = system.factor[0], system.blocks.C[0]
        self._by_block = system.by_block(system.factor)[0]
        self._blocks = Polyhedra(self._rows, system.by_block(problem.limit)[0], system.by_block(problem.equal[None])[0])
        identity = torch.eye(self._factor.shape[-1], dtype=torch.float64, device=self._factor.device)
        self._curvature = add_gram(identity, self._factor)
        self._active = torch.zeros_like(self._rows[..., 0], dtype=torch.bool)
        # p and F m cancel to many digits. So they meet once, before whitening, and the centre is updated from then on.
        m = cholesky_solve(sturdy_cholesky(self._curvature), -transposed(problem.linear)[0] @ self._factor)
        centre = -transposed(problem.linear + problem.system.factor[0] @ m)
        self._unconstrained, self._spent = (m, system.by_block(centre)[0]), 0.0

    def maximise(self) -> tuple[Tensor, Tensor]:
        at, rounding = self._evaluate(*self._unconstrained), _ROUNDING * self._curvature.diagonal().sqrt()
        allowance, previous = 1, torch.inf
        # Where daqp fails, NaN ends the loop.
        while (at.gradient.abs() > (noise := allowance * rounding * (at.centre.norm() + at.u.norm()))).any():
            size = float(at.gradient.norm())
            if self._spent > _BUDGET or (size > previous and at.crowding() > _CROWDED):
                return torch.full_like(at.u.view(1, -1), torch.nan), at.multipliers.view(1, -1)
            previous = size
            if (at.gradient.abs() < 100 * noise).all():  # one more step does all that steps can do
                allowance = 100
            at = self._search(at, self._newton_step(at))
            self._spent += _STEP_COST
        return self._forward(at.u.view(1, -1)), at.multipliers.view(1, -1)

    def _evaluate(self, m: Tensor, centre: Tensor, guess: Tensor | None = None) -> _Iterate:
        u, multipliers = self._blocks.nearest(centre, guess)
        at = _Iterate(m, centre, u, multipliers, u.flatten() @ self._factor - m)
        self._spent += at.crowding()
        return at

    def _newton_step(self, at: _Iterate) -> Tensor:
        active = at.multipliers != 0  # daqp keeps these rows independent
        if not torch.equal(active, self._active):
            self._update_curvature(active)
        return cholesky_solve(sturdy_cholesky(self._curvature), at.gradient)

    def _update_curvature(self, active: Tensor) -> None:
        """Only the directions that rows newly hold, or have let go, change `F'PF`."""
        # The rows that stay active come first, so the rest of each orthogonal basis spans those directions.
        order = torch.stack([active, self._active]).int() + (active & self._active)
        rows, _, order = packed_rows(self._rows.expand(2, -1, -1, -1), order)
        directions, _, present = packed_rows(torch.linalg.qr(rows.mT).Q.mT, order == 1)
        held, freed = (torch.cat(directions.unbind(), -2) @ self._by_block).chunk(2, -2)
        add_gram(add_gram(self._curvature, freed[present[1]]), held[present[0]], -1.0)
        self._active = active

    def _search(self, start: _Iterate, step: Tensor) -> _Iterate:
        """The full step, or else a point near the line's maximum. It uses slopes, as values drown in rounding."""
        move, first = (self._factor @ step).view_as(start.centre), float(start.gradient @ step)
        at, length, (short, rising), (long, falling) = start, 1.0, (0.0, first), (1.0, 0.0)
        for _ in range(_MAX_TRIALS):
            at = self._evaluate(start.m + length * step, start.centre - length * move, at.multipliers != 0)
            slope = float(at.gradient @ step)
            if slope < -_FLAT * first:
                long, falling = length, slope
            elif slope > _FLAT * first and length < 1:
                short, rising = length, slope
            else:
                break
            length = short + (long - short) * min(max(rising / (rising - falling), 0.3), 0.7)
        return at
