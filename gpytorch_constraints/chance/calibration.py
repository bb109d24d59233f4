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
from ..numerics.nearest import Problem, Solution, beyond_distance, risk, within_budget
from ..numerics.sequences import derived_seed
from . import selection
from .plan import Snapshot
from .pool import Pool
from .specification import Specification

_ADDITIONS, _ADJUSTMENTS = 12, 12  # the most passes of each kind
_MANY_WALLS = 320  # beyond these, solves are costly, and their errors average out


class Dials(NamedTuple):
    """The solver's settings, one per member. What one pool has shown about them carries over to the next."""

    total_force: Tensor
    budget: Tensor

    @classmethod
    def initial(cls, level: float, like: Tensor) -> "Dials":
        """The budget starts where it would be right for independent walls."""
        return cls(torch.ones_like(like), torch.full_like(like, -math.log(level)))


def final_error(level: float) -> float:
    """The standard error to which a probability is measured in the end."""
    return min(1.2e-3, 0.016 * (1 - level), 0.05 * level)


class Calibration:
    """The search on one pool. It starts from `guess`, the pool under an earlier change.

    Attributes:
        current: The pool under `solution`.
        probability: The latest estimate under it, per member.
        members: Which members need a change.
        thinnings: How often the walls have been too many.
        chosen: The `members x 2q` mask of `walls`.
    """

    def __init__(
        self, pool: Pool, guess: Snapshot, specification: Specification, dials: Dials, shrink: bool, most_walls: int
    ) -> None:
        self.pool, self.current, self.dials, self._shrink = pool, guess, dials, shrink
        self._level, self._joint, self._seed = specification.level, specification.joint, specification.seed
        self._error, self._most_walls = final_error(self._level), most_walls
        self._boost, zeros = torch.ones_like(guess.margins.both_sides), torch.zeros_like(dials.budget)
        self.chosen, self.members = self._boost == 0, zeros > 0
        self.walls, self.solution = pool.walls(self.chosen), Solution(zeros[:, None], zeros[:, None], zeros)
        self.probability, self._allowance, self._power, self._exponent = zeros, zeros, zeros + 1, zeros + 1
        self._last: tuple[Tensor, Tensor] | None = None
        self._solves = self._samplers = self._additions = self._reweightings = self.thinnings = 0

    @property
    def is_out_of_reach(self) -> Tensor:
        return self._is_spent & (self.probability < self._level)

    @property
    def _is_spent(self) -> Tensor:
        """For which members more force is not to be had, or less risk at the walls has stopped helping."""
        return self.solution.is_out_of_reach() | (self.dials.budget < 1e-7 * (1 - self._level))

    def run(self, exponent: Tensor, *, margin: float, final: bool) -> None:
        """Bring the probability, raised to the `exponent`, to `margin` above the level; roughly, unless `final`."""
        self._exponent = exponent
        if not self.members.all():
            original, is_short = self._shortfall()
            self.probability = self.probability.where(self.members, original)
            if (is_short & ~self.members).any():
                self.members, self._solves, self._additions, self.thinnings = self.members | is_short, 0, 0, 0
        if not self.members.any():
            self.current = self.pool.original
            return
        probability = self._calibrate(margin, final) if self._joint else self._keep_each(margin)
        self.probability = probability.where(self.members, self.probability)

    def _calibrate(self, margin: float, final: bool) -> Tensor:
        best, self._last = torch.zeros_like(self.probability), None
        for _ in range(_ADJUSTMENTS):
            while self._additions < _ADDITIONS and self.thinnings < 2 and self._add_walls():
                self._descend(3e-2)
            is_large = self.walls.number.shape[-1] > _MANY_WALLS
            reweight = final and self._reweightings < (1 if is_large else 3)
            (probability, error), sampler = self._measure(precise=final and not reweight)
            best, is_spent = best.maximum(probability), self._is_spent
            if (failed := is_spent & (probability < self._level)).any():
                return best.clamp_max(self._level - 1e-9).where(failed, probability)
            aim, is_free = self._level + margin + 1.5 * error.clamp_max(self._error), self.members & ~is_spent
            is_close = (probability - aim).abs() < self._error * (6 if final else 20)
            is_last = bool((is_close | ~is_free).all()) and not reweight
            if is_last and not final:
                return probability
            self._adjust(probability, aim, sampler if reweight else None)
            self._descend(1e-3 if is_last and not is_large else 1e-2)
            if is_last and not self._is_spent.any():
                return aim  # so small an adjustment has the effect that it aims for
        return self._measure(precise=final)[0].value

    def _keep_each(self, margin: float) -> Tensor:
        """A pointwise level needs no draws. Its distance is adjusted only for rows that are near both their limits."""
        aim = min(self._level + margin + self._error / 50, 1 - 1e-9)
        self._least = ndtri(torch.full_like(self._exponent, aim))
        best = torch.zeros_like(self._least)
        for number in range(2 * _ADDITIONS):
            is_new = self._add_walls() or number == 0
            probability = self.current.margins.log_probability().amin(-1).exp()
            if not is_new:
                is_short = self.members & (probability < aim - self._error / 50)
                if not is_short.any() or (is_short & self._is_spent).any():
                    break
                self._least = (
                    self._least + (ndtri(best.new_tensor(aim)) - ndtri(probability)).clamp(0, 1) * is_short * 1.1
                )
            self._descend(1e-4)
            best = best.maximum(self.current.margins.log_probability().amin(-1).exp())
        return best.where(self._is_spent, self.current.margins.log_probability().amin(-1).exp())

    def _shortfall(self) -> tuple[Tensor, Tensor]:
        """The original probability, or a bound on it, and which members are measurably below the level."""
        bound = self.pool.original.margins.log_probability().amin(-1).exp()
        is_close = bound >= self._level - 1e-9
        if not self._joint or not is_close.any():
            return bound, ~is_close
        sampler = self._sampler(self.pool.original)
        value, error = self._powered(sampler.measure(math.inf))
        is_doubtful = is_close & ((value - self._level).abs() < 5 * error)
        value, error = self._powered(sampler.measure(torch.where(is_doubtful, self._error / 2, math.inf)))
        return value.minimum(bound), ~is_close | (value < self._level - 3 * error)

    def _add_walls(self) -> bool:
        distance = self.current.margins.both_sides
        if not self._solves:
            reach, slack = ndtri(torch.full_like(self._exponent, max(0.8, self._level))) + 3.5, 0.0
        else:
            least = distance.where(self.chosen, math.inf).amin(-1)
            reach, slack = (least.clamp_min(1) + 2, 0.15) if self._joint else (least - 1e-3, 1e-3)
        reach = reach.where(self.members & ~self._is_spent, -math.inf)
        added = selection.overlooked(self.current, self.chosen, reach, slack, self._solves)
        if not self._solves:
            added.scatter_(-1, distance.argmin(-1, keepdim=True), True)
        elif self._joint:  # stragglers that hold little of the risk are left to the measurement
            risks = risk(distance.clamp_min(-10))
            added &= ((risks * added).sum(-1) > 0.05 * (risks * self.chosen).sum(-1)).unsqueeze(-1)
        if not added.any():
            return False
        self.chosen, most = self.chosen | added, self._most_walls
        if self._joint and self.chosen.sum(-1).max() > most:
            self.thinnings += 1
            self.chosen, self._allowance = selection.representatives(self.pool.original, self.chosen, most)
        self.walls, self._last, self._additions = self.pool.walls(self.chosen), None, self._additions + 1
        weight = selection.spacing_weights(self.current, self.walls) if self._joint else self.walls.present
        self._weight = weight * self._boost.gather(-1, self.walls.number)
        return True

    def _descend(self, tolerance: float) -> None:
        """Solve for the members that need a change, and leave the others without any push."""
        walls, members, (force, budget) = self.walls, self.members, self.dials
        original = self.pool.original.margins
        limit = original.both_sides.gather(-1, walls.number).where(walls.present, 0.0)
        parts = (walls.gram, limit, self._weight, original.rounding.gather(-1, walls.row), self._allowance)
        problem = Problem._make([*(part[members] for part in parts), self._shrink])
        distance, sd = (part[members] for part in self._with_allowance())
        if self._joint:
            found = within_budget(problem, budget[members], distance, sd, force[members].clamp_min(1e-2), tolerance)
        else:
            found = beyond_distance(problem, self._least[members], distance, sd, tolerance)
        self.solution = Solution(*(p.new_zeros(len(members), *p.shape[1:]).index_put_((members,), p) for p in found))
        self.dials = self.dials._replace(total_force=self.solution.total_force)
        self.current, self._solves = self.pool.corrected(walls, self.solution), self._solves + 1

    def _measure(self, *, precise: bool) -> tuple[Measurement, BoxSampler]:
        """Many draws are spent only on a probability that is near enough to the level to be the last."""
        sampler = self._sampler(self.current)
        value, error = self._powered(sampler.measure(math.inf))
        is_near = (value - self._level).abs() < 8 * self._error + 3 * error
        is_final = precise and bool((is_near | ~self.members | self._is_spent).all())
        wanted = torch.where(self.members & is_near, self._error * (1 if is_final else 4), math.inf)
        return self._powered(sampler.measure(wanted / self._exponent)), sampler

    def _adjust(self, probability: Tensor, aim: Tensor, sampler: BoxSampler | None) -> None:
        """Move the budget towards the aim. With a sampler, move the weights too."""
        budget = self.dials.budget
        if sampler is not None:
            factor = selection.blame_factors(self.current, self.walls, self._risks(), sampler)
            self._boost, self._weight = self._boost * factor, self._weight * factor.gather(-1, self.walls.number)
            self._reweightings += 1
        # Excursions are nearly a Poisson process, so their expected number, -log p, goes with the risk spent; or with a
        # power of it, where rows between the walls fail too.
        log_count = probability.clamp(1e-9, 1 - 1e-15).log().neg().log()
        if self._last is not None:
            step, effect = budget.log() - self._last[0], log_count - self._last[1]
            self._power = (effect / step).clamp(0.4, 1).where(step.abs() > 0.4, self._power)
        self._last = budget.log(), log_count
        ratio = ((aim.log().neg().log() - log_count) / self._power).clamp(-3, 3).exp()
        spent = self._risks().sum(-1).clamp(budget / 100, 3 * budget)
        self.dials = self.dials._replace(budget=(spent * ratio).where(self.members, budget))

    def _risks(self) -> Tensor:
        return self._weight * risk(self._with_allowance()[0]).clamp(1e-300, 1e3)

    def _with_allowance(self) -> tuple[Tensor, Tensor]:
        """The walls' current distances and standard deviations, as the solver sees them."""
        own = self.current.margins.sd.gather(-1, self.walls.row)
        sd = (own.square() + self._allowance.unsqueeze(-1)).sqrt()
        return self.current.margins.both_sides.gather(-1, self.walls.number) * own / sd, sd

    def _sampler(self, snapshot: Snapshot) -> BoxSampler:
        self._samplers += 1
        (below, above, _, rounding), correlation = snapshot
        return BoxSampler(correlation, below, above, rounding, derived_seed(self._seed, 9, self._samplers))

    def _powered(self, measurement: Measurement) -> Measurement:
        return Measurement(measurement.value**self._exponent, measurement.standard_error * self._exponent)
