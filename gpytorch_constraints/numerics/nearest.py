"""The Gaussian nearest to a given one in KL, among those that keep clear of some walls.

The walls are `x_i <= limit_i`, for `x` of zero mean and unit variances. `gram` is the part of its covariance that can
be changed. With `d_i` the distance to wall `i` in the new standard deviations `s_i`, the demand is either

    sum_i weight_i * risk(d_i) <= budget,  with  risk = -log Phi;     or     d_i >= least  for each wall.

With `force_i` the Lagrangian's slope in `-d_i`, the optimum has the mean `-gram @ push`, and its precision has gained
`diag(precision)`, where

    push_i = force_i / s_i,     precision_i = push_i * d_i / s_i.

So there is one unknown per wall, whatever the rank. Newton's method solves for it with one symmetric system a step.
The precision is kept positive, so the variance never grows.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import log_ndtr

from .columns import padded_cholesky

_MOST_FORCE = 1e7  # a problem that needs more is out of reach in float64
_ITERATIONS = 80
_REACH = 3.0  # walls this much safer than the nearest keep a trace of force, from which they can come back quickly
_MANY_WALLS, _STIFF = 512, 2e3


class Problem(NamedTuple):
    """Tensors have one leading dimension of members. A wall of weight zero is padding, with zeros in `gram`."""

    gram: Tensor
    limit: Tensor
    weight: Tensor
    rounding: Tensor  # the share of each variance that may be rounding, which limits how far it can be narrowed
    allowance: Tensor  # variance added to every wall's own
    shrink: bool  # whether the covariance may change


class Solution(NamedTuple):
    push: Tensor
    precision: Tensor
    total_force: Tensor

    def is_out_of_reach(self) -> Tensor:
        return self.total_force >= _MOST_FORCE


def risk(distance: Tensor) -> Tensor:
    return -log_ndtr(distance)


def shrinkage_factor(gram: Tensor, precision: Tensor) -> Tensor:
    """The Cholesky factor of `I + sqrt(precision) gram sqrt(precision)`."""
    root = precision.sqrt()
    return padded_cholesky((gram * root.unsqueeze(-1)).mul_(root.unsqueeze(-2)), torch.ones_like(root))[0]


def within_budget(
    problem: Problem, budget: Tensor, distance: Tensor, sd: Tensor, total_force: Tensor, tolerance: Tensor
) -> Solution:
    """Spend the budget of risk, from a guess at the walls' distances and standard deviations and at the total force."""
    newton, weight, budget = _Newton(problem, sd), problem.weight, budget.unsqueeze(-1)
    # No wall starts riskier than the whole budget allows.
    distance = distance.maximum(-torch.special.ndtri(-torch.expm1(-budget).clamp_min(1e-12 - 1))).where(weight > 0, 1e3)
    multiplier = total_force.unsqueeze(-1) / (weight * _hazard(distance)[1]).sum(-1, keepdim=True)
    outcome = _Outcome(problem)
    for _ in range(_ITERATIONS):
        near, hazard = _hazard(distance)
        force, stiffness = (multiplier * weight * hazard).clamp_min(1e-200), near + hazard
        pushes, steps = newton.linearise(force, distance, stiffness, near)

        # The multiplier grows by as much as makes the step meet the budget.
        spent = (weight * risk(distance)).sum(-1, keepdim=True).clamp_min(1e-300)
        relief, response = ((weight * hazard * (distance == near)).unsqueeze(-1) * steps).sum(-2).split(1, -1)
        growth = ((spent * (spent / budget).log() - relief) / response.clamp_min(1e-300)).clamp(-0.7, 4)
        total = force.sum(-1, keepdim=True)
        growth = growth.clamp(1e-9 / total - 1, 1.01 * _MOST_FORCE / total - 1)
        push, step = pushes[..., 0] + growth * pushes[..., 1], steps[..., 0] + growth * steps[..., 1]

        # The force is convex in the distance, so trust it for a wall that nears, and the distance for one that recedes.
        fall = (near - distance - step).clamp_min(0)
        distance = torch.where(fall > 0, near - (stiffness * fall).log1p() / stiffness, distance + step)
        multiplier = multiplier * (1 + growth)
        change = (stiffness * (distance.minimum(near + 1) - near).abs()).maximum(newton.narrowing)
        change = (change.square() * force / total).sum(-1, keepdim=True).sqrt()
        has_converged = change.maximum(growth.abs()).maximum(fall / 30) < tolerance.unsqueeze(-1)
        if outcome.is_complete(push, newton.precision, total * (1 + growth), has_converged):
            break
    return outcome.solution


def beyond_distance(problem: Problem, least: Tensor, distance: Tensor, sd: Tensor, tolerance: Tensor) -> Solution:
    """Keep every wall `least` away, by an interior-point method: `force * slack = gap`, and the gap is let down."""
    newton, present, least = _Newton(problem, sd), problem.weight > 0, least.unsqueeze(-1)
    tolerance = tolerance.unsqueeze(-1)
    gap = (least - problem.limit).where(present, 0.0).amax(-1, keepdim=True).clamp(1, 1e3)
    force = (gap / (distance - least).clamp_min(1)).where(present, 1e-100)
    cut, count, outcome = torch.ones_like(gap), present.sum(-1, keepdim=True), _Outcome(problem)
    for _ in range(2 * _ITERATIONS):
        slack = (gap / force).where(present, 1.0)
        pushes, steps = newton.linearise(force, least + slack, 1 / slack, least + slack.clamp_max(1))
        push, step = (part[..., 0] + (cut - 1) * part[..., 1] for part in (pushes, steps))
        gap, total = gap * cut, force.sum(-1, keepdim=True)
        # The linearised force errs low and the force at the new distance errs high; move only as far as both agree.
        by_distance = gap / (slack + step).clamp_min(1e-100)
        moved = force.maximum(push * newton.sd).minimum(by_distance).clamp(force / 100, 100 * force)
        error = ((moved / force).log().abs() * (force / total)).sum(-1, keepdim=True)
        error = error.maximum((newton.narrowing * (force / total)).sum(-1, keepdim=True))
        is_inside, is_spent = (slack + step > -tolerance).all(-1, keepdim=True), total >= _MOST_FORCE
        is_tight = gap * count < tolerance * total.clamp_min(1e-3)
        if outcome.is_complete(push, newton.precision, total, is_spent | (is_inside & is_tight & (error < tolerance))):
            break
        force = moved.where(present & ~is_spent, force)
        cut = torch.where(is_inside & ~is_tight & ~is_spent, 0.2, 1.0).to(gap)
    return outcome.solution


class _Outcome:
    """Each member's solution as it was when that member converged, so that the others in its batch do not matter."""

    def __init__(self, problem: Problem) -> None:
        zeros, self._present = torch.zeros_like(problem.limit), problem.weight > 0
        self.solution, self._is_done = Solution(zeros, zeros, zeros[:, 0]), zeros[:, :1] > 0

    def is_complete(self, push: Tensor, precision: Tensor, total_force: Tensor, has_converged: Tensor) -> bool:
        """Record an iteration."""
        old, is_done = self.solution, self._is_done
        self.solution = Solution(
            old.push.where(is_done, push),
            old.precision.where(is_done, precision * self._present),
            old.total_force.where(is_done[:, 0], total_force[:, 0]),
        )
        self._is_done = is_done | has_converged.all(-1, keepdim=True)
        return bool(self._is_done.all())


class _Newton:
    """
    Attributes:
        precision: That of the last linearisation.
        sd: The walls' standard deviations under it.
        narrowing: The size of their last change, in logs.
    """

    def __init__(self, problem: Problem, sd: Tensor) -> None:
        self._problem, self.sd = problem, sd
        self.precision = self.narrowing = torch.zeros_like(sd)
        self._rigid = (1 - problem.gram.diagonal(dim1=-2, dim2=-1)).clamp_min(1e-14) + problem.allowance.unsqueeze(-1)

    def linearise(self, force: Tensor, distance: Tensor, stiffness: Tensor, lever: Tensor) -> tuple[Tensor, Tensor]:
        """The new pushes, and the steps in distance, if `log(force)` falls by `stiffness` per unit of distance.

        Each has two columns: with the multiplier as it is, and the change per unit of its relative growth. `lever` is
        the distance by which a force narrows its wall.
        """
        gram, limit, weight, rounding, _, shrink = self._problem
        before, most = self.sd, 0.05 / rounding.clamp_min(1e-11)
        lever = lever.clamp_min(0).minimum(most * before.square() / force) * shrink
        precision = force * lever / before.square()
        # Single precision halves the cost of a large system, and is enough for a step unless the system is stiff.
        is_mild = limit.shape[-1] > _MANY_WALLS and max(precision.max(), (force / before.square()).max()) < _STIFF
        system = gram = gram.float() if is_mild else gram
        offset = -limit
        if shrink:
            self.precision = precision.clamp_min(1e-3 if is_mild else 1e-8)
            covariance = _covariance(gram, self.precision.to(gram))
            self.sd = (covariance.diagonal(dim1=-2, dim2=-1).clamp_min(0) + self._rigid).sqrt()
            self.narrowing, rate = (self.sd / before).log().abs(), (lever / self.sd).to(gram)
            overlap = covariance.square_()  # how fast each variance falls with each precision
            offset = offset + rate * (overlap @ self.precision.to(gram).unsqueeze(-1)).squeeze(-1) / 2
            system = overlap.mul_(rate.unsqueeze(-1)).mul_(rate.unsqueeze(-2) / 2).add_(gram)
        give, present = self.sd / stiffness, (weight > 0).unsqueeze(-1)
        factor = padded_cholesky(system, (give * self.sd / force).clamp(1e-15, 1e30).to(gram))[0]
        targets = (torch.stack([distance * self.sd + offset + give, give], -1) * present).to(gram)
        half = torch.linalg.solve_triangular(factor, targets, upper=False)
        pushes = torch.linalg.solve_triangular(factor.mT, half, upper=True).double()
        return pushes, (1 - pushes * (self.sd / force).unsqueeze(-1)) / stiffness.unsqueeze(-1) * present


def _hazard(distance: Tensor) -> tuple[Tensor, Tensor]:
    """The distances, cut off far from the nearest wall, and `-risk'` there."""
    near = distance.clamp(-1e5, 20).minimum(distance.amin(-1, keepdim=True).clamp_min(2) + _REACH)
    return near, math.sqrt(2 / math.pi) / torch.special.erfcx(-near / math.sqrt(2))


def _covariance(gram: Tensor, precision: Tensor) -> Tensor:
    """`(gram^-1 + diag(precision))^-1`, although `gram` may be singular."""
    complement = torch.cholesky_inverse(shrinkage_factor(gram, precision)).neg_()
    complement.diagonal(dim1=-2, dim2=-1).add_(1)
    inverse_root = precision.rsqrt()
    return complement.mul_(inverse_root.unsqueeze(-1)).mul_(inverse_root.unsqueeze(-2))
