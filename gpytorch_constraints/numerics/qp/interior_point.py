"""Mehrotra's predictor-corrector method with proximal regularisation, for any `System`, on any device."""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from .arrays import largest
from .optimality import regularisation
from .system import Point, Problem

_MAX_ITERATIONS = 200
_PATIENCE = 15
PROVED = 1e-10


class Style(NamedTuple):
    """A way to run the method."""

    distance: float  # the least distance of the start from the boundary
    rounding: float  # the regularisation, relative to each entry's own terms; with 0, it is coarse and steps are cheap
    whiten: bool  # it serves an ill-conditioned Q, and misleads where Q hardly matters
    stages: tuple[float, ...]  # how much doubt about the active set may remain when a point is offered for polishing


_TO_THE_END = (1e-6, 1e-9, 1e-12, 1e-15, 1e-18, 1e-24)
QUICK = Style(1e-6, 0.0, True, (1e-5, 1e-7))
CURVED = Style(10.0, 3e-14, True, (1e-5, 1e-7, 1e-9, 1e-11, 1e-14))
NEAR = Style(1e-2, 3e-13, False, _TO_THE_END)
FAR = Style(1.0, 3e-14, False, _TO_THE_END)


class InteriorPoint:
    """Iterate over it for ever more accurate points of a normalised problem.

    Attributes:
        infeasible: For each member, how nearly some multipliers have proved it infeasible; 0 is a proof.
        unbounded: Likewise for a direction of endless descent.
    """

    def __init__(self, problem: Problem, style: Style) -> None:
        self._problem, self._style = problem, style
        self._sizes = problem.system.map(abs) if style.rounding else None
        self._used = problem.limit.isfinite()
        self._inequality = self._used & ~problem.equal
        self._limit = problem.limit.where(self._used, 0.0)
        self._count = self._inequality.sum(-1, keepdim=True).clamp_min(1)
        self.infeasible = self.unbounded = torch.full_like(problem.linear[:, :1], torch.inf)

    def __iter__(self) -> Iterator[Point]:
        system, linear, _, equal = self._problem
        z, slack, y = self._start()
        active, iterations, offered = equal.expand_as(y), 0, -1
        budget = _MAX_ITERATIONS if self._style.rounding else _MAX_ITERATIONS // 5
        for target in self._style.stages:
            running = torch.ones_like(self._count, dtype=torch.bool)
            best, waited = torch.full_like(self.infeasible, torch.inf), torch.zeros_like(self._count)
            while iterations < budget:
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
                running &= (waited < _PATIENCE) & (self.infeasible.minimum(self.unbounded) > PROVED)
                go_on, suspect = torch.stack([running.any(), (residual > 1e-9).any()]).tolist()
                if not go_on:
                    break
                iterations += 1
                dz, ds, dy = self._step(z, slack, y, force, gap, mean)
                running &= (dz.sum(-1, keepdim=True) + dy.sum(-1, keepdim=True)).isfinite()
                if iterations > 8 and suspect:
                    self._look_for_proofs(dz, dy)
                # Tapia's indicator: the slack of an active row shrinks faster than its multiplier, at any scale.
                active = torch.where(running, equal | (self._inequality & (ds / slack < dy / y)), active)
                z, slack, y = (torch.where(running, a + da, a) for a, da in ((z, dz), (slack, ds), (y, dy)))
            if iterations > offered:
                yield Point(z, y, active)
            offered = iterations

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

    def _regularisation(self, z: Tensor, y: Tensor, mean: Tensor) -> tuple[Tensor, Tensor]:
        """The curvature added to the variables, and the give added to the rows."""
        if self._sizes is None:
            ridge = (mean / 100).clamp(1e-12, 1e-8)
            return ridge, ridge.where(self._inequality, ridge.clamp_min(1e-10))
        ridge, softness = regularisation(self._problem, self._sizes, z, y, self._style.rounding)
        return ridge.clamp_max(1e-8), softness.clamp_max(1e-8)

    def _step(
        self, z: Tensor, slack: Tensor, y: Tensor, force: Tensor, gap: Tensor, mean: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        system, inequality, careful = self._problem.system, self._inequality, self._sizes is not None
        positive = y.where(inequality, 1.0)
        ridge, softness = self._regularisation(z, y, mean)
        softness = softness + slack / positive * inequality
        solve = system.newton(self._used / softness, ridge, careful)

        def direction(wanted: Tensor, refine: bool) -> tuple[Tensor, Tensor, Tensor, Tensor]:
            """Newton's step towards changing each `slack * y` by `wanted`, and how far it stays positive."""
            shifted = gap - wanted / positive * inequality
            dz, dy = solve(force, shifted)
            if refine:
                left = force - system.hessian(dz) - ridge * dz - system.rows_transposed(dy)
                more_z, more_y = solve(left, shifted - system.rows(dz) + softness * dy)
                dz, dy = dz + more_z, dy + more_y
            ds = (wanted - slack * dy) / positive * inequality
            shrinkage = (-torch.minimum(ds / slack, dy / positive * inequality)).amax(-1, keepdim=True)
            return dz, ds, dy, 1 / shrinkage.clamp_min(1e-30)

        _, ds, dy, length = direction(-slack * y, False)
        length = length.clamp_max(1)
        predicted = self._mean((slack + length * ds) * (y + length * dy))
        centring = ((predicted / mean.clamp_min(1e-300)) ** 3).clamp(1e-6, 1)
        if careful:  # where there is no interior, z and y stay bounded only if the residuals fall in step with the mean
            force, gap = (residual * (1 - centring).clamp_min(0.1) for residual in (force, gap))
        dz, ds, dy, length = direction(centring * mean - slack * y - ds * dy, careful)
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
