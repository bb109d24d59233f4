"""Correct a pool of rows, setting the budget of risk by the probability that draws show.

A weighted total of the walls' own risks stands in for the joint probability, because it is smooth, exact in the tails
and has a cheap Hessian. Draws then say how large that total may be, and how to weight it.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from torch.special import ndtri

from ..numerics.columns import marked, replaced
from ..numerics.importance import BoxSampler, Measurement
from ..numerics.nearest import Problem, Solution, beyond_distance, risk, within_budget
from ..numerics.sequences import derived_seed
from . import selection
from .plan import Snapshot
from .pool import Pool, snapshot_of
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

    Each member takes the steps that it would take alone. A method's `active` masks those that take this one.

    Attributes:
        current: The pool under `solution`.
        probability: The latest estimate under it, per member.
        members: Which members need a change.
        thinnings: How often each member's walls have been too many.
        chosen: The `members x 2q` mask of `walls`.
    """

    def __init__(
        self, pool: Pool, guess: Snapshot, specification: Specification, dials: Dials, shrink: bool, most_walls: int
    ) -> None:
        self.pool, self.current, self.dials, self._shrink = pool, guess, dials, shrink
        self._level, self._joint, self._seed = specification.level, specification.joint, specification.seed
        self._error, self._most_walls, self._runs = final_error(self._level), most_walls, 0
        self._boost, zeros = torch.ones_like(guess.margins.both_sides), torch.zeros_like(dials.budget)
        self.chosen, self.members, self._weight = self._boost == 0, zeros > 0, zeros[:, None]
        self.walls, self.solution = pool.walls(self.chosen), Solution(zeros[:, None], zeros[:, None], zeros)
        self.probability, self._allowance, self._power, self._exponent = zeros, zeros, zeros + 1, zeros + 1
        self._least = zeros  # the distance that a pointwise level asks for
        self._additions = self._reweightings = self.thinnings = zeros.long()
        self._last = torch.stack([zeros, zeros]) + math.nan  # the logs of the last budget and of its effect

    @property
    def is_out_of_reach(self) -> Tensor:
        return self._is_spent & (self.probability < self._level)

    @property
    def _is_spent(self) -> Tensor:
        """For which members more force is not to be had, or less risk at the walls has stopped helping."""
        return self.solution.is_out_of_reach() | (self.dials.budget < 1e-7 * (1 - self._level))

    def run(self, exponent: Tensor, *, margin: float, final: bool) -> None:
        """Bring the probability, raised to the `exponent`, to `margin` above the level; roughly, unless `final`."""
        self._exponent, self._runs = exponent, self._runs + 1
        if not self.members.all():
            self._enlist(~self.members)
        if not self.members.any():
            self.current = self.pool.original
        elif self._joint:
            self._calibrate(margin, final)
        else:
            self._keep_each(margin)

    def _enlist(self, active: Tensor) -> None:
        """Find the original probability, or a bound on it, and take in the members measurably below the level."""
        bound = self.pool.original.margins.log_probability().amin(-1).exp()
        is_short = bound < self._level - 1e-9
        if self._joint and (is_close := active & ~is_short).any():
            own = marked(is_close)
            sampler = self._sampler(self.pool.original, own, _ADJUSTMENTS + 1)
            value, error = self._powered(sampler.measure(math.inf), own)
            wanted = torch.where((value - self._level).abs() < 5 * error, self._error / 2, math.inf)
            value, error = self._powered(sampler.measure(wanted), own)
            bound, is_short[own] = replaced(bound, own, value.minimum(bound[own])), value < self._level - 3 * error
        self.probability, self.members = bound.where(active, self.probability), self.members | is_short

    def _calibrate(self, margin: float, final: bool) -> None:
        active, best, self._last = self.members, torch.zeros_like(self.probability), self._last + math.nan
        for number in range(_ADJUSTMENTS + 1):
            adding = active & (number < _ADJUSTMENTS)
            while (adding := self._add_walls(adding & (self._additions < _ADDITIONS) & (self.thinnings < 2))).any():
                self._descend(adding, 3e-2)
            is_large = self.chosen.sum(-1) > _MANY_WALLS
            reweight = active & (self._reweightings < torch.where(is_large, 1, 3)) & (final and number < _ADJUSTMENTS)
            error, sampler = self._measure(active, ~reweight & final, number)
            probability, is_spent = self.probability, self._is_spent
            best = best.maximum(probability)
            if (failed := active & self.is_out_of_reach).any() or number == _ADJUSTMENTS:
                self.probability = best.clamp_max(self._level - 1e-9).where(failed, probability)
                return
            aim = self._level + margin + 1.5 * error.clamp_max(self._error)
            is_last = (((probability - aim).abs() < self._error * (6 if final else 20)) | is_spent) & ~reweight
            if reweight.any():
                self._reweight(active, reweight, sampler)
            if not (active := active & (~is_last | final)).any():
                return
            self._adjust(active, aim)
            self._descend(active, torch.where(is_last & ~is_large, 1e-3, 1e-2))
            is_done = active & is_last & ~self._is_spent  # so small an adjustment has the effect that it aims for
            self.probability = aim.where(is_done, probability)
            if not (active := active & ~is_done).any():
                return

    def _keep_each(self, margin: float) -> None:
        """A pointwise level needs no draws. Its distance is adjusted only for rows that are near both their limits."""
        aim = min(self._level + margin + self._error / 50, 1 - 1e-9)
        self._least = target = ndtri(torch.full_like(self._exponent, aim))
        active, best = self.members, torch.zeros_like(target)
        probability = best
        for number in range(2 * _ADDITIONS):
            is_new = self._add_walls(active) | (active & (number == 0))
            is_short = active & ~is_new & (probability < aim - self._error / 50)
            if not (active := is_new | is_short).any() or (is_short & self._is_spent).any():
                break
            self._least = self._least + 1.1 * (target - ndtri(probability)).clamp(0, 1) * is_short
            self._descend(active, 1e-4)
            probability = self.current.margins.log_probability().amin(-1).exp()
            best = best.maximum(probability)
        self.probability = best.where(self._is_spent, probability).where(self.members, self.probability)

    def _add_walls(self, active: Tensor) -> Tensor:
        """Take in the walls that the current solution overlooks. Returns which members gained any."""
        if not active.any():
            return active
        own = marked(active)
        current, chosen = snapshot_of(self.current, own), self.chosen[own]
        added = selection.additions(current, chosen, self._level, self._joint)
        added &= ~(self._is_spent[own] & chosen.any(-1)).unsqueeze(-1)
        gained = replaced(active, own, added.any(-1))
        if not gained.any():
            return gained
        self.chosen, self._additions = replaced(self.chosen, own, chosen | added), self._additions + gained
        if self._joint and (is_many := gained & (self.chosen.sum(-1) > self._most_walls)).any():
            many, self.thinnings = marked(is_many), self.thinnings + is_many
            kept, left = selection.representatives(
                snapshot_of(self.pool.original, many), self.chosen[many], self._most_walls
            )
            self.chosen, self._allowance = replaced(self.chosen, many, kept), replaced(self._allowance, many, left)
        self.walls, self._last, own = self.pool.walls(self.chosen), self._last.where(~gained, math.nan), marked(gained)
        # The other members keep their walls in the same places, with more or less padding.
        parts, walls = (self._weight, *self.solution[:2]), self.walls.of(own)
        weight, push, precision = (pad(part, (0, walls.row.shape[-1] - part.shape[-1])) for part in parts)
        spacing = selection.spacing_weights(snapshot_of(self.current, own), walls) if self._joint else walls.present
        self._weight = replaced(weight, own, spacing * self._boost[own].gather(-1, walls.number))
        self.solution = Solution(push, precision, self.solution.total_force)
        return gained

    def _descend(self, active: Tensor, tolerance: Tensor | float) -> None:
        walls, own, (force, budget) = self.walls, marked(active), self.dials
        original = self.pool.original.margins
        limit = original.both_sides.gather(-1, walls.number).where(walls.present, 0.0)
        parts = (walls.gram, limit, self._weight, original.rounding.gather(-1, walls.row), self._allowance)
        problem = Problem._make([*(part[own] for part in parts), self._shrink])
        distance, sd, tolerance = (part[own] for part in (*self._with_allowance(), tolerance + 0 * budget))
        if self._joint:
            found = within_budget(problem, budget[own], distance, sd, force[own].clamp_min(1e-2), tolerance)
        else:
            found = beyond_distance(problem, self._least[own], distance, sd, tolerance)
        self.solution = Solution._make(replaced(old, own, new) for old, new in zip(self.solution, found, strict=True))
        self.dials = self.dials._replace(total_force=self.solution.total_force)
        self.current = self.pool.corrected(walls, self.solution)

    def _measure(self, active: Tensor, precise: Tensor, number: int) -> tuple[Tensor, BoxSampler]:
        """Update the probability, and return its error. Many draws go only to one that may be the last."""
        own = marked(active)
        sampler = self._sampler(self.current, own, number)
        value, error = self._powered(sampler.measure(math.inf), own)
        is_near = (value - self._level).abs() < 8 * self._error + 3 * error
        wanted = torch.where(is_near, self._error * torch.where(precise[own], 1, 4), math.inf)
        value, error = self._powered(sampler.measure(wanted / self._exponent[own]), own)
        self.probability = replaced(self.probability, own, value)
        return replaced(torch.zeros_like(self.probability), own, error), sampler

    def _reweight(self, measured: Tensor, active: Tensor, sampler: BoxSampler) -> None:
        """Move the weights towards the blame that a sampler of the `measured` members has found."""
        own = marked(measured)
        factor = selection.blame_factors(
            snapshot_of(self.current, own), self.walls.of(own), self._risks()[own], sampler
        )
        factor = replaced(self._boost, own, factor).where(active.unsqueeze(-1), 1.0)
        self._boost, self._weight = self._boost * factor, self._weight * factor.gather(-1, self.walls.number)
        self._reweightings = self._reweightings + active

    def _adjust(self, active: Tensor, aim: Tensor) -> None:
        """Move the budget towards the aim."""
        budget = self.dials.budget
        # Excursions are nearly a Poisson process, so their expected number, -log p, goes with the risk spent; or with a
        # power of it, where rows between the walls fail too.
        log_count = self.probability.clamp(1e-9, 1 - 1e-15).log().neg().log()
        latest = torch.stack([budget.log(), log_count])
        (step, effect), self._last = latest - self._last, latest
        self._power = (effect / step).clamp(0.4, 1).where(active & (step.abs() > 0.4), self._power)
        ratio = ((aim.log().neg().log() - log_count) / self._power).clamp(-3, 3).exp()
        spent = self._risks().sum(-1).clamp(budget / 100, 3 * budget)
        self.dials = self.dials._replace(budget=(spent * ratio).where(active, budget))

    def _risks(self) -> Tensor:
        return self._weight * risk(self._with_allowance()[0]).clamp(1e-300, 1e3)

    def _with_allowance(self) -> tuple[Tensor, Tensor]:
        """The walls' current distances and standard deviations, as the solver sees them."""
        own = self.current.margins.sd.gather(-1, self.walls.row)
        sd = (own.square() + self._allowance.unsqueeze(-1)).sqrt()
        return self.current.margins.both_sides.gather(-1, self.walls.number) * own / sd, sd

    def _sampler(self, snapshot: Snapshot, members: Tensor | slice, number: int) -> BoxSampler:
        (below, above, _, rounding), correlation = snapshot_of(snapshot, members)
        return BoxSampler(correlation, below, above, rounding, derived_seed(self._seed, 9, self._runs, number))

    def _powered(self, measurement: Measurement, members: Tensor | slice) -> Measurement:
        exponent = self._exponent[members]
        return Measurement(measurement.value**exponent, measurement.standard_error * exponent)
