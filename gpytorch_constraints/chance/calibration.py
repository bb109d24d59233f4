"""Correct a pool of rows, setting the budget of risk by the probability that draws show.

A weighted total of the walls' own risks stands in for the joint probability, because it is smooth, exact in the tails
and has a cheap Hessian. Draws then say how large that total may be, and how to weight it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtri

from ..numerics.importance import BoxSampler, Measurement
from ..numerics.nearest import PIVOT, Problem, Solution, nearest_gaussian, risk
from ..numerics.sequences import derived_seed
from . import selection
from .change import Change
from .plan import Snapshot
from .pool import Pool
from .specification import Specification

_ADDITIONS, _ADJUSTMENTS = 12, 12  # the most passes of each kind
_MOST_WALLS = 640  # or three rows in eight
_MANY_WALLS = 320  # beyond these, solves are costly, and their errors average out
_SHARPNESS = (5.0, 25.0, 125.0, 625.0)  # of a pointwise limit, solve by solve


class Outcome(NamedTuple):
    """A change, the pool's rows under it, and for each member the probability and whether it was changed."""

    change: Change
    snapshot: Snapshot
    probability: Tensor
    is_changed: Tensor
    is_used: Tensor  # the rows at which any member's change is made


class Calibration:
    """Carries what one pool has shown about the budget and the multiplier on to the next.

    Attributes:
        error: The standard error to which a probability is measured in the end.
    """

    def __init__(self, specification: Specification, *, shrink: bool, on_domain: bool, like: Tensor) -> None:
        level = self._level = specification.level
        self._joint, self._seed, self._shrink, self._samplers = specification.joint, specification.seed, shrink, 0
        self.error = min(1.2e-3, 0.016 * (1 - level), 0.05 * level)
        self._margin = (0.7 if self._joint else 0.3) * self.error * on_domain  # for what lies between the points
        self._multiplier = torch.ones_like(like)
        self._budget = torch.full_like(like, -math.log(level)) if self._joint else risk(torch.full_like(like, PIVOT))
        self._centre = torch.full_like(like, PIVOT) if self._joint else ndtri(torch.full_like(like, level))

    def solve(self, pool: Pool, guess: Snapshot, exponent: Tensor, *, final: bool) -> Outcome:
        """Start from `guess`, the pool under an earlier change. What counts is its probability to the `exponent`.

        Unless `final`, the budget is only roughly right. A probability below the level then shows nothing, but
        `is_out_of_reach` does.
        """
        self._pool, self._current, self._exponent = pool, guess, exponent
        probability, self._members = self._shortfall()
        self._chosen = torch.zeros_like(guess.margins.both_sides, dtype=torch.bool)
        self._boost, self._walls = torch.ones_like(guess.margins.both_sides), pool.walls(self._chosen)
        self._allowance, self._thinnings = torch.zeros_like(exponent), 0
        self._power, self._last = torch.ones_like(exponent), None
        zeros = self._boost[:, :1] * 0
        self._solution, self._solves = Solution(zeros, zeros, zeros[:, 0]), 0
        if self._members.any():
            probability = self._calibrate(final).where(self._members, probability)
        else:
            self._current = pool.original
        change, is_used = pool.change(self._walls, self._solution), self._chosen.view(-1, len(pool.rows)).any(0)
        return Outcome(change, self._current, probability, self._members, is_used)

    def is_out_of_reach(self, probability: Tensor) -> Tensor:
        return self._solution.is_out_of_reach() & (probability < self._level)

    def _calibrate(self, final: bool) -> Tensor:
        additions, best = 0, torch.zeros_like(self._budget)
        for number in range(_ADJUSTMENTS):
            while additions < _ADDITIONS and self._thinnings < 2 and self._add_walls():
                additions += 1
                self._descend(3e-2)
            while not self._joint and self._solves < len(_SHARPNESS):
                self._descend(3e-2)
            is_large = self._walls.index.shape[-1] > _MANY_WALLS
            reweight = final and self._joint and number < (1 if is_large else 3)
            (probability, error), sampler = self._measure(precise=final and not reweight)
            best = best.maximum(probability)
            if (failed := self.is_out_of_reach(probability)).any():
                return best.clamp_max(self._level - 1e-9).where(failed, probability)
            aim = self._level + self._margin + 1.5 * error.clamp_max(self.error)
            is_free = self._members & ~self._solution.is_out_of_reach()
            allowed = self.error * ((6 if self._joint else 0.5) if final else 20)
            is_close = bool((((probability - aim).abs() < allowed) | ~is_free).all()) and not reweight
            if is_close and not final:
                break
            self._adjust(probability, aim, sampler if reweight else None)
            self._descend(1e-3 if is_close and not is_large else 1e-2)
            if is_close:  # so small an adjustment has the effect that it aims for
                return aim.where(is_free, probability) if self._joint else self._measure(precise=True)[0].value
        return probability

    def _shortfall(self) -> tuple[Tensor, Tensor]:
        """The original probability, or a bound on it, and which members are measurably below the level."""
        bound = self._pool.original.margins.log_probability().amin(-1).exp()
        is_close = bound >= self._level - 1e-9
        if not self._joint or not is_close.any():
            return bound, ~is_close
        sampler = self._sampler(self._pool.original)
        value, error = self._powered(sampler.measure(math.inf))
        is_doubtful = is_close & ((value - self._level).abs() < 5 * error)
        value, error = self._powered(sampler.measure(torch.where(is_doubtful, self.error / 2, math.inf)))
        return value.minimum(bound), ~is_close | (value < self._level - 3 * error)

    def _add_walls(self) -> bool:
        distance = self._current.margins.both_sides
        if not self._solves:
            reach, slack = distance.new_full((len(distance),), self._level).clamp_min(0.8), 0.0
            reach = ndtri(reach) + 3.5
        else:
            least = distance.where(self._chosen, math.inf).amin(-1)
            reach, slack = (least.clamp_min(1) + 2, 0.15) if self._joint else (least - 2e-3, 2e-3)
        reach = reach.where(self._members & ~self._solution.is_out_of_reach(), -math.inf)
        added = selection.overlooked(self._current, self._chosen, reach, slack, self._solves)
        if not self._solves:
            added.scatter_(-1, distance.argmin(-1, keepdim=True), True)
        elif self._joint:  # stragglers that hold little of the risk are left to the measurement
            risks = risk(distance.clamp_min(-10))
            added &= ((risks * added).sum(-1) > 0.05 * (risks * self._chosen).sum(-1)).unsqueeze(-1)
        if not added.any():
            return False
        self._chosen, most = self._chosen | added, max(_MOST_WALLS, 3 * distance.shape[-1] // 16)
        if self._joint and self._chosen.sum(-1).max() > most:
            self._thinnings += 1
            self._chosen, self._allowance = selection.representatives(self._pool.original, self._chosen, most)
        self._last = None
        self._walls = walls = self._pool.walls(self._chosen)
        self._weight = selection.spacing_weights(self._current, walls) if self._joint else walls.present.double()
        self._weight = self._weight * self._boost.gather(-1, walls.index)
        return True

    def _descend(self, tolerance: float) -> None:
        """Solve for the members that need a change, and leave the others without any push."""
        walls, members = self._walls, self._members
        limit = self._pool.original.margins.both_sides.gather(-1, walls.index).where(walls.present, 0.0)
        distance, sd = self._with_allowance()
        sharpness = 1.0 if self._joint else _SHARPNESS[min(self._solves, len(_SHARPNESS) - 1)]
        parts = (walls.gram, limit, self._weight, self._allowance, self._budget, self._centre)
        found = nearest_gaussian(
            Problem._make([*(part[members] for part in parts), sharpness, self._shrink]),
            distance[members],
            sd[members],
            self._multiplier[members].clamp_min(1e-2),
            tolerance,
        )
        self._multiplier[members] = found.multiplier
        self._solution = Solution(*(p.new_zeros(len(members), *p.shape[1:]).index_put_((members,), p) for p in found))
        self._current, self._solves = self._pool.corrected(walls, self._solution), self._solves + 1

    def _measure(self, *, precise: bool) -> tuple[Measurement, BoxSampler | None]:
        """Many draws are spent only on a probability that is near enough to the level to be the last."""
        if not self._joint:
            value = self._current.margins.log_probability().amin(-1).exp()
            return Measurement(value, torch.full_like(value, self.error / 30)), None
        sampler = self._sampler(self._current)
        value, error = self._powered(sampler.measure(math.inf))
        is_near = (value - self._level).abs() < 8 * self.error + 3 * error
        is_final = precise and bool((is_near | ~self._members | self._solution.is_out_of_reach()).all())
        wanted = torch.where(self._members & is_near, self.error * (1 if is_final else 4), math.inf)
        return self._powered(sampler.measure(wanted / self._exponent)), sampler

    def _adjust(self, probability: Tensor, aim: Tensor, sampler: BoxSampler | None) -> None:
        """Move the budget towards the aim. With a sampler, move the weights too."""
        if not self._joint:
            self._centre = self._centre + (ndtri(aim) - ndtri(probability)).clamp(-1, 1).where(self._members, 0.0)
            return
        if sampler is not None:
            factor = selection.blame_factors(self._current, self._walls, self._risks(), sampler)
            self._boost, self._weight = self._boost * factor, self._weight * factor.gather(-1, self._walls.index)
        # Excursions are nearly a Poisson process, so their expected number, -log p, goes with the risk spent.
        spent = self._risks().sum(-1).clamp(self._budget / 100, 3 * self._budget)
        log_budget, log_count = self._budget.log(), probability.clamp(1e-9, 1 - 1e-15).log().neg().log()
        if self._last is not None:  # where rows between the walls fail too, it goes with a power of that
            step, effect = log_budget - self._last[0], log_count - self._last[1]
            self._power = (effect / step).clamp(0.4, 1).where(step.abs() > 0.4, self._power)
        self._last = log_budget, log_count
        ratio = ((aim.log().neg().log() - log_count) / self._power).clamp(-3, 3).exp()
        self._budget = (spent * ratio).where(self._members, self._budget)

    def _risks(self) -> Tensor:
        return self._weight * risk(self._with_allowance()[0]).clamp(1e-300, 1e3)

    def _with_allowance(self) -> tuple[Tensor, Tensor]:
        """The walls' current distances and standard deviations, as the solver sees them."""
        own = self._current.margins.sd.gather(-1, self._walls.row)
        sd = (own.square() + self._allowance.unsqueeze(-1)).sqrt()
        return self._current.margins.both_sides.gather(-1, self._walls.index) * own / sd, sd

    def _sampler(self, snapshot: Snapshot) -> BoxSampler:
        self._samplers += 1
        (below, above, _, rounding), correlation = snapshot
        return BoxSampler(correlation, below, above, rounding, derived_seed(self._seed, 9, self._samplers))

    def _powered(self, measurement: Measurement) -> Measurement:
        return Measurement(measurement.value**self._exponent, measurement.standard_error * self._exponent)
