"""Find a correction. On a domain, add rows to its pool until fresh points show little that the pool misses."""

import math
from statistics import NormalDist
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.sequences import derived_seed
from ..shapes import AxisShape
from . import design, search
from .calibration import Calibration, Dials, final_error
from .change import Change, ChangedPosterior, SmoothPosterior
from .margins import Margins, separate_margins
from .modes import ModalPosterior, Modes, find_modes
from .pool import CLEAN, Pool
from .posterior import Posterior
from .requirement import Requirement, Rows, union
from .smoothness import choose_steps
from .specification import Specification
from .verification import verify

_CHECKS = 4
_TRUSTED_EXPONENT = 3.0  # a larger one is checked by plain draws
_UNSEEN_IN_A_BOX = 1.3  # the few thousand points of a check miss about a quarter of the failures of so rough a field
_ROUNDS = 9  # in which rows may be added
_MANY_ROWS, _MOST_ENTRIES = 768, 2**26
# A domain's pool may have half as many rows again as walls, so that it shows what happens between them.
_WALLS_ON_A_LINE, _WALLS_IN_A_BOX, _WALLS_AT_POINTS = 1024, 2048, 4096


class Correction(NamedTuple):
    """A change to a posterior, written in `modes` if there are any; the probability under it; its points' spacing."""

    change: Change
    modes: Modes | None
    probability: Tensor
    resolution: Tensor | None


def corrected_posterior(original: Posterior, specification: Specification, correction: Correction) -> Posterior:
    change, modes = correction[:2]
    if change.kl_divergence.any():
        original = _correctable(original, specification)
    return ChangedPosterior(original if modes is None else ModalPosterior(original, modes), change)


def _correctable(posterior: Posterior, specification: Specification) -> Posterior:
    """The part of the posterior that can have the shapes."""
    has_derivatives = any(isinstance(shape, AxisShape) for shape in specification.shapes)
    return SmoothPosterior(posterior) if posterior.has_white_noise and has_derivatives else posterior


@torch.no_grad()
def find_correction(posterior: Posterior, specification: Specification, *, shrink: bool) -> tuple[Correction, Tensor]:
    """The correction, and which members it leaves below the level."""
    posterior, requirement = _correctable(posterior, specification), specification.requirement(posterior.layout)
    rows, batch_shape = design.coarse_rows(requirement), search.batch_shape_of(posterior, requirement)
    if (members := batch_shape.numel()) * len(rows.family) ** 2 > 4 * _MOST_ENTRIES:
        raise ValueError(
            f"The covariances of {len(rows.family):,} rows for each of {members:,} batch members would not fit. "
            f"Correct at most {max(1, 4 * _MOST_ENTRIES // len(rows.family) ** 2):,} at a time, or pass fewer points."
        )
    steps, modes = choose_steps(posterior, requirement, rows), None
    if posterior.num_inputs == 1 and any(family.order for family in requirement.families):
        functionals = requirement.functionals(rows, steps, linear=True)
        margins = separate_margins(posterior, functionals, *requirement.limits(rows, batch_shape, linear=True))
        if margins.rounding.max() > CLEAN and (modes := find_modes(posterior, functionals)) is not None:
            posterior = ModalPosterior(posterior, modes)
            steps = choose_steps(posterior, requirement, rows)

    pool, ones = Pool(posterior, requirement, rows, steps, batch_shape), steps.new_ones(batch_shape.numel())
    found = Calibration(
        pool, pool.original, specification, Dials.initial(specification.level, ones), shrink, _most_walls(requirement)
    )
    resolution = None
    if requirement.is_continuous:
        refinement = _Refinement(posterior, requirement, specification, shrink, found, rows, steps)
        found, resolution = refinement.run()
    else:
        found.run(ones, margin=0.0, final=True)

    failed = found.is_out_of_reach
    if not failed.any():
        failed = found.members & (found.probability < specification.level - 3 * final_error(specification.level))
    change, modes = found.pool.change(found.walls, found.solution), modes if found.members.any() else None
    return Correction(change, modes, found.probability.view(batch_shape), resolution), failed.view(batch_shape)


class _Refinement:
    """Adds the places where the mean or the spread escapes the rows, and then those at which draws do."""

    def __init__(
        self,
        posterior: Posterior,
        requirement: Requirement,
        specification: Specification,
        shrink: bool,
        calibration: Calibration,
        rows: Rows,
        steps: Tensor,
    ) -> None:
        self._posterior, self._requirement, self._specification = posterior, requirement, specification
        self._shrink, self._calibration, self._rows, self._steps = shrink, calibration, rows, steps
        self._fresh, self._least_fresh, self._exponent = rows, 1.0, torch.ones_like(calibration.probability)

    def run(self) -> tuple[Calibration, Tensor]:
        """The search on the last pool, and the spacing of the finest points examined."""
        error = final_error(self._specification.level)  # a share of it is a margin for what lies between the points
        if self._specification.joint:
            self._refine_joint(0.7 * error)
        else:
            self._refine_pointwise(0.3 * error)
        return self._calibration, design.resolution(self._requirement, self._fresh)

    def _refine_joint(self, margin: float) -> None:
        final, finals = False, 0
        for number in range(_ROUNDS + 3):
            calibration, before = self._calibration, self._calibration.current.margins
            calibration.run(self._exponent, margin=margin, final=final)
            finals += final
            # The exponent was found before this run, and holds as long as the run has changed little.
            is_settled = finals > 1 or calibration.thinnings.any() or _moved(before, calibration.current.margins) < 0.25
            if (final and is_settled) or calibration.is_out_of_reach.any():
                break
            final = not self._survey(number)
            finals *= final
        if self._calibration.thinnings.any() or self._exponent.max() > _TRUSTED_EXPONENT:
            self._confirm(margin)

    def _refine_pointwise(self, margin: float) -> None:
        for number in range(_ROUNDS + 2):
            calibration = self._calibration
            calibration.run(self._exponent, margin=margin, final=True)
            if calibration.is_out_of_reach.any():
                return
            self._survey(number)
            if self._calibration is calibration:
                break
        # If the rows ran out before the lowest place was found, they make up for it by keeping further off.
        level, normal = self._specification.level, NormalDist()
        if self._least_fresh < level - margin:
            distance = 2 * normal.inv_cdf(level + margin) - normal.inv_cdf(max(1e-3 * level, self._least_fresh))
            calibration.run(self._exponent, margin=normal.cdf(distance) - level, final=True)

    def _confirm(self, margin: float) -> None:
        """Where walls or rows ran out the exponent is a rough guide, so draws on finer points have the last word."""
        calibration, level = self._calibration, self._specification.level
        for attempt in range(_CHECKS):
            if calibration.is_out_of_reach.any():
                return
            found, error = self._drawn(derived_seed(self._specification.seed, 11, attempt))
            is_short = calibration.members & (found < level - error)
            is_over = calibration.members & (found > level + 0.004 + 3 * error)
            if attempt == _CHECKS - 1 or not (is_short | is_over).any():
                calibration.probability = found.where(is_short, calibration.probability)
                return
            cautious = (found - error * (1 + is_over)).clamp_min(0.01 * level)
            ratio = cautious.log() / calibration.probability.log()
            # What lies between the rows responds less than they do, so overshoot. A step back needs no check.
            factor = ratio.pow(1.5 + attempt).clamp_max(30).where(is_short, ratio.where(is_over, 1.0))
            self._exponent = (self._exponent * factor).clamp_min(1)
            calibration.run(self._exponent, margin=margin, final=True)
            if not is_short.any():
                return

    def _drawn(self, seed: int) -> tuple[Tensor, Tensor]:
        """The probability on the domain by plain draws, and its standard error."""
        changed = self._changed()
        plan = search.make_plan(changed, self._requirement, search.SCOUTING._replace(rounds=1), joint=False, seed=seed)
        check = verify(changed, plan, joint=True, num_samples=20_000, seed=seed)
        power = 1.0 if self._posterior.num_inputs == 1 else _UNSEEN_IN_A_BOX
        return check.value.flatten().double() ** power, check.standard_error.flatten().double() * power

    def _changed(self) -> Posterior:
        calibration = self._calibration
        return ChangedPosterior(self._posterior, calibration.pool.change(calibration.walls, calibration.solution))

    def _survey(self, number: int) -> bool:
        """Look at fresh rows. Add some to the pool and return true, or else let the exponent account for them."""
        posterior, requirement, calibration, rows = self._posterior, self._requirement, self._calibration, self._rows
        level, joint, pool = self._specification.level, self._specification.joint, calibration.pool
        changed = self._changed()
        current, seed = pool.unflattened(calibration.current), derived_seed(self._specification.seed, 10, number)
        times = 2 if posterior.num_inputs == 1 and len(rows.family) > 640 else 1  # fresh rows must outnumber them
        self._fresh = fresh = design.fine_rows(requirement, posterior.anchors, rows, current.margins, seed, times)
        candidates = requirement.functionals(fresh, self._steps, linear=False)
        margins = separate_margins(changed, candidates, *requirement.limits(fresh, pool.batch_shape, linear=False))
        self._least_fresh = math.exp(margins.log_probability().min())

        kept = self._worth_keeping()
        room = self._room(len(kept.family)) if number < _ROUNDS else 0
        additions = _dips(current.margins, margins, 0.3 if joint else 3e-3, room, seed)
        # Once most further rows could not become walls, they are worth their cost only if very much escapes.
        is_full = int(calibration.chosen.sum(-1).max()) > 0.8 * _most_walls(requirement)
        if joint and (is_full or not len(additions)):
            share = _tolerated_share(level, math.inf if is_full else len(rows.family))
            effort = search.Effort(room, 1, 8192 if level > 0.85 else 16384, share)
            known = search.Known(pool.rows, current, current.basis(high_rank=0))
            exponent, catchers = search.find_misses(changed, known, candidates, margins, effort, seed)
            self._exponent = exponent.flatten()
            if not room:  # a large exponent grows as the budget falls; aim to pass `_confirm` at the first attempt
                self._exponent = self._exponent * (self._exponent / 2).clamp(1, 2.2)
            additions = additions if len(additions) and len(catchers) else catchers[:room]
        if len(additions):
            self._rows, self._exponent = union(kept, fresh.take(additions)), torch.ones_like(self._exponent)
        elif number > 0:
            return False
        steps, self._steps = self._steps, choose_steps(changed, requirement, self._rows)  # a narrow band shows more
        if len(additions) or not steps.equal(self._steps):
            pool = Pool(posterior, requirement, self._rows, self._steps, pool.batch_shape)
            dials = calibration.dials
            self._calibration = Calibration(
                pool, pool.under(changed), self._specification, dials, self._shrink, _most_walls(requirement)
            )
        return len(additions) > 0

    def _room(self, kept: int) -> int:
        """How many rows a round may add to those kept; none if they would be too few to matter."""
        count = len(self._rows.family)
        most = min(3 * _most_walls(self._requirement) // 2, math.isqrt(_MOST_ENTRIES // len(self._exponent)))
        room = min(max(48, count), most - kept)
        return room if room > kept // 8 and count < 0.9 * most else 0

    def _worth_keeping(self) -> Rows:
        """Once the rows are many, only those in use or anywhere near a limit."""
        rows, calibration, count = self._rows, self._calibration, len(self._rows.family)
        if count <= _MANY_ROWS:
            return rows
        distance = calibration.current.margins.distance[:, :count]
        is_near = (distance < distance.amin(-1, keepdim=True).clamp_min(2) + 3).any(0)
        is_used = calibration.chosen.view(-1, len(calibration.pool.rows)).any(0)[:count]
        is_first = rows.family.diff(prepend=rows.family[:1] - 1) > 0  # no family may lose all its rows
        return rows.take((is_near | is_used | is_first).nonzero().squeeze(-1))


def _most_walls(requirement: Requirement) -> int:
    if not requirement.is_continuous:
        return _WALLS_AT_POINTS
    return _WALLS_ON_A_LINE if requirement.layout.num_inputs == 1 else _WALLS_IN_A_BOX


def _tolerated_share(level: float, rows: float) -> float:
    """The exponent may account for about 0.005 of probability, and for more the costlier another round is."""
    return min(0.1, 0.005 / (-level * math.log(level))) * min(20, max(0.25, rows / 300, (rows / 300) ** 2))


def _moved(before: Margins, after: Margins) -> float:
    """The typical change in the distance of a row at risk, for the member that has moved most."""
    weight = torch.special.log_ndtr(-after.distance.clamp_max(30)).softmax(-1)
    return float((weight * (before.distance - after.distance).square().clamp_max(4)).sum(-1).max().sqrt())


def _dips(current: Margins, fresh: Margins, tolerance: float, most: int, seed: int) -> Tensor:
    """Risky fresh rows; none unless one is nearer to its limit, by `tolerance`, than any current row."""
    depth = (current.distance.amin(-1, keepdim=True).clamp_max(5) - fresh.distance).reshape(-1, fresh.sd.shape[-1])
    deepest, depth = depth.argmax(-1)[depth.amax(-1) > tolerance], depth.amax(0)
    if not len(deepest) or not most:
        return deepest[:0]
    weight, generator = (3 * depth.clamp(-5, 1)).exp().cpu(), torch.Generator().manual_seed(seed)
    sample = torch.multinomial(weight, min(most, int((depth > -2 * tolerance).sum())), generator=generator)
    return torch.cat([sample.to(deepest.device), deepest[:most]])
