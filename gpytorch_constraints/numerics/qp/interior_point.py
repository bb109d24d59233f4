"""Mehrotra's predictor-corrector method with proximal regularisation, for any `System`, on any device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .system import Point, Problem, largest

# How much doubt about the active set may remain when a point is offered for polishing.
_STAGES = (1e-5, 1e-7, 1e-9, 1e-11)
_MAX_ITERATIONS = 150
_PATIENCE = 15


class Style(NamedTuple):
    distance: float  # the least distance of the start from the boundary
    least_ridge: float
    most_ridge: float
    careful: bool = True
    whiten: bool = False  # it serves an ill-conditioned Q, and misleads where Q hardly matters
    refinements: int = 0  # at most, of each Newton step; they help a GP's problems, and harm nearly linear ones


# From the quickest to the surest. The first is for dense problems only: Woodbury's identity is too unstable for it.
STYLES = (
    Style(1e-6, 1e-12, 1e-8, careful=False, whiten=True),
    Style(10.0, 1e-14, 1e-14, whiten=True, refinements=5),
    Style(1.0, 1e-14, 1e-14),
    Style(1e3, 1e-16, 1e-16),
)


class InteriorPoint:
    """Iterate over it for ever more accurate points of a normalised problem.

    Attributes:
        infeasible: For each member, how nearly some multipliers have proved it infeasible; 0 is a proof.
        unbounded: Likewise for a direction of endless descent.
    """

    def __init__(self, problem: Problem, style: Style) -> None:
        self._problem, self._style = problem, style
        self._used = problem.limit.isfinite()
        self._inequality = self._used & ~problem.equal
        self._limit = problem.limit.where(self._used, 0.0)
        self._count = self._inequality.sum(-1, keepdim=True).clamp_min(1)
        self.infeasible = self.unbounded = torch.full_like(problem.linear[:, :1], torch.inf)

    def __iter__(self) -> Iterator[Point]:
        system, linear, _, equal = self._problem
        z, slack, y = self._start()
        active, iterations = equal.expand_as(y), 0
        for target in _STAGES:
            running = torch.ones_like(self._count, dtype=torch.bool)
            best, waited = torch.full_like(self.infeasible, torch.inf), torch.zeros_like(self._count)
            while iterations < _MAX_ITERATIONS:
                curvature, reaction, values = system.hessian(z), system.rows_transposed(y), system.rows(z)
                force = -(curvature + linear + reaction)
                gap = (self._limit - values - slack * self._inequality) * self._used
                mean = self._mean(slack * y)
                residual = torch.maximum(
                    largest(force) / (1 + largest(curvature) + largest(reaction)),
                    largest(gap / (1 + largest(z) + slack)),
                )
                doubt = largest(torch.minimum(slack / (largest(z) + 1e-6), y / (largest(y) + 1e-9)) * self._inequality)
                progress = mean.maximum(residual)
                waited, best = (waited + 1) * ~(progress < 0.9 * best), best.fmin(progress)
                running &= (doubt > target) | (residual > max(1e-4 * target, 1e-12))
                running &= (waited < _PATIENCE) & (self.infeasible.minimum(self.unbounded) > 1e-10)
                if not running.any():
                    break
                iterations += 1
                dz, ds, dy = self._step(slack, y, force, gap, mean)
                running &= (dz.sum(-1, keepdim=True) + dy.sum(-1, keepdim=True)).isfinite()
                if iterations > 8 and (residual > 1e-9).any():
                    self._look_for_proofs(dz, dy)
                # Tapia's indicator: the slack of an active row shrinks faster than its multiplier, at any scale.
                active = torch.where(running, equal | (self._inequality & (ds / slack < dy / y)), active)
                z, slack, y = (torch.where(running, a + da, a) for a, da in ((z, dz), (slack, ds), (y, dy)))
            yield Point(z, y, active)

    def _mean(self, products: Tensor) -> Tensor:
        return (products * self._inequality).sum(-1, keepdim=True) / self._count

    def _start(self) -> tuple[Tensor, Tensor, Tensor]:
        """A least-squares point, with slacks and multipliers on the central path. Loose limits do not pull on it."""
        system, linear, _, equal = self._problem
        weights = self._used / self._limit.abs().clamp_min(1).square().where(~equal, 1.0)
        solve = system.newton(weights, torch.full_like(self.infeasible, 1e-6), False)
        z = solve(-linear, self._limit)[0]
        slack = (self._limit - system.rows(z)) * self._inequality
        shift = (1.5 * largest(slack.clamp_max(0))).maximum(1e-2 * largest(z)).clamp_min(self._style.distance)
        slack = (slack.clamp_min(0) + shift).where(self._inequality, 1.0)
        return z, slack, shift.square() / slack * self._inequality

    def _step(
        self, slack: Tensor, y: Tensor, force: Tensor, gap: Tensor, mean: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        system, inequality = self._problem.system, self._inequality
        ridge = (mean / 100).clamp(self._style.least_ridge, self._style.most_ridge)
        positive = y.where(inequality, 1.0)
        weights = self._used / (
            slack / positive * inequality + ridge.where(inequality, ridge.clamp_min(100 * self._style.least_ridge))
        )
        solve = system.newton(weights, ridge, self._style.careful)

        def direction(wanted: Tensor, refinements: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            """Newton's step towards changing each `slack * y` by `wanted`, and how far it stays positive."""
            shifted = gap - wanted / positive * inequality
            dz, dy = solve(force, shifted)
            for _ in range(refinements):
                left = force - system.hessian(dz) - ridge * dz - system.rows_transposed(dy)
                if not (largest(left) > 1e-2 * largest(force).maximum(mean).clamp_min(1e-15)).any():
                    break
                more_z, more_y = solve(left, torch.zeros_like(gap))
                dz, dy = dz + more_z, dy + more_y
            ds = (wanted - slack * dy) / positive * inequality
            shrinkage = (-torch.minimum(ds / slack, dy / positive * inequality)).amax(-1, keepdim=True)
            return dz, ds, dy, 1 / shrinkage.clamp_min(1e-30)

        _, ds, dy, length = direction(-slack * y, 0)
        length = length.clamp_max(1)
        centring = (self._mean((slack + length * ds) * (y + length * dy)) / mean.clamp_min(1e-300)) ** 3
        dz, ds, dy, length = direction(centring.clamp(1e-6, 1) * mean - slack * y - ds * dy, self._style.refinements)
        length = (0.995 * length).clamp_max(1)
        return length * dz, length * ds, length * dy

    def _look_for_proofs(self, dz: Tensor, dy: Tensor) -> None:
        """On a problem without a solution, the steps turn into Farkas's multipliers or into a ray of descent."""
        system, linear, _, equal = self._problem

        def ratio(defect: Tensor, gain: Tensor, size: Tensor) -> Tensor:
            return torch.where(gain > 1e-11 * size, defect / gain, torch.inf)

        dy = dy.where(equal, dy.clamp_min(0))
        gain = -(self._limit * dy).sum(-1, keepdim=True)
        self.infeasible = self.infeasible.fmin(ratio(largest(system.rows_transposed(dy)), gain, largest(dy)))
        moved = system.rows(dz) * self._used
        defect = largest(system.hessian(dz)).maximum(largest(moved.where(equal, moved.clamp_min(0))))
        self.unbounded = self.unbounded.fmin(ratio(defect, -(linear * dz).sum(-1, keepdim=True), largest(dz)))
