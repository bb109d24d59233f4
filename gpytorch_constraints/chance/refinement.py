"""Find a correction. On a domain, add rows to its pool until fresh points show nothing that the pool misses."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.sequences import derived_seed
from . import design, search
from .calibration import Calibration, Outcome
from .change import Change, ChangedPosterior
from .margins import Margins, separate_margins
from .modes import ModalPosterior, Modes, find_modes
from .pool import CLEAN, Pool
from .posterior import Posterior
from .requirement import Requirement, Rows, union
from .smoothness import choose_steps
from .specification import Specification

_ROUNDS, _STEP_ROUNDS = 16, 6
_MANY_ROWS, _MOST_ROWS = 768, 2048
_MOST_ENTRIES = 2**26

DEBUG = False


class Correction(NamedTuple):
    """A change to a posterior, written in `modes` if there are any; the probability under it; and its points' spacing."""

    change: Change
    modes: Modes | None
    probability: Tensor
    resolution: Tensor | None


def corrected_posterior(original: Posterior, change: Change, modes: Modes | None) -> Posterior:
    return ChangedPosterior(original if modes is None else ModalPosterior(original, modes), change)


@torch.no_grad()
def find_correction(posterior: Posterior, specification: Specification, *, shrink: bool) -> tuple[Correction, Tensor]:
    """The correction, and which members it leaves below the level."""
    requirement = specification.requirement(posterior.layout)
    rows, batch_shape = design.coarse_rows(requirement), search.batch_shape_of(posterior, requirement)
    steps, modes = choose_steps(posterior, requirement, rows), None
    if posterior.num_inputs == 1 and any(family.order for family in requirement.families):
        functionals = requirement.functionals(rows, steps, linear=True)
        margins = separate_margins(posterior, functionals, *requirement.limits(rows, batch_shape, linear=True))
        if margins.rounding.max() > CLEAN and (modes := find_modes(posterior, functionals)) is not None:
            posterior = ModalPosterior(posterior, modes)
            steps = choose_steps(posterior, requirement, rows)

    exponent = steps.new_ones(batch_shape.numel())
    calibration = Calibration(specification, shrink=shrink, on_domain=requirement.is_continuous, like=exponent)
    if requirement.is_continuous:
        outcome, resolution = _refine(posterior, requirement, specification, calibration, rows, steps)
    else:
        pool = Pool(posterior, requirement, rows, steps, batch_shape)
        outcome, resolution = calibration.solve(pool, pool.original, exponent, final=True), None
    change, _, probability, is_changed, _ = outcome
    failed = calibration.is_out_of_reach(probability)
    failed = failed if failed.any() else is_changed & (probability < specification.level - calibration.error)
    modes = modes if is_changed.any() else None
    return Correction(change, modes, probability.view(batch_shape), resolution), failed.view(batch_shape)


def _refine(
    posterior: Posterior,
    requirement: Requirement,
    specification: Specification,
    calibration: Calibration,
    rows: Rows,
    steps: Tensor,
) -> tuple[Outcome, Tensor]:
    """Add the places where the mean or the spread escapes the rows, and then those at which draws do."""
    level, joint, batch_shape = specification.level, specification.joint, posterior.batch_shape
    # The exponent may account for about 0.005 of probability before more rows are better than trusting it.
    missed_share = min(0.1, 0.005 / (-level * math.log(level)))
    draws = 8192 if level > 0.85 else 16384
    most_rows = min(_MOST_ROWS, math.isqrt(_MOST_ENTRIES // batch_shape.numel()))
    pool = Pool(posterior, requirement, rows, steps, batch_shape)
    guess, exponent, final = pool.original, steps.new_ones(batch_shape.numel()), not joint
    fresh = rows
    for number in range(_ROUNDS):
        outcome = calibration.solve(pool, guess, exponent, final=final)
        if DEBUG:
            print(
                number,
                len(rows.family),
                final,
                "kl",
                outcome.change.kl_divergence,
                calibration._walls.index.shape,
                calibration._solves,
                outcome.probability,
                exponent,
                steps,
                "round",
                outcome.snapshot.margins.rounding.max(),
                __import__("time").time() % 100,
            )
        is_settled = joint and final and _moved(guess.margins, outcome.snapshot.margins) < 0.6
        if is_settled or number == _ROUNDS - 1 or calibration.is_out_of_reach(outcome.probability).any():
            break
        changed, current = ChangedPosterior(posterior, outcome.change), pool.unflattened(outcome.snapshot)
        seed, kept = derived_seed(specification.seed, 10, number), _worth_keeping(rows, outcome)
        times = 1 + len(rows.family) // 1024 * (posterior.num_inputs == 1)
        fresh = design.fine_rows(requirement, posterior.anchors, rows, current.margins, seed, times)
        candidates = requirement.functionals(fresh, steps, linear=False)
        margins = separate_margins(changed, candidates, *requirement.limits(fresh, batch_shape, linear=False))

        # The last rounds add nothing, so that the exponent accounts for whatever the rows still miss.
        room = min(max(48, len(rows.family)), most_rows - len(kept.family))
        room = room if room > len(kept.family) // 8 and number < _ROUNDS - 2 - joint else 0
        additions = _dips(current.margins, margins, 0.3 if joint else 3e-3, room, seed)
        if joint and not len(additions):
            # The more rows there are, the more another round costs.
            effort = search.Effort(room, 1, draws, missed_share * max(1, len(rows.family) / 320))
            known = search.Known(pool.rows, current, current.basis(high_rank=0))
            exponent, additions = search.find_misses(changed, known, candidates, margins, effort, seed)
            exponent, additions = exponent.flatten(), additions[:room]
        elif not len(additions):
            break
        final, guess, last_steps = not joint or not len(additions), outcome.snapshot, steps
        if len(additions):
            rows, exponent = union(kept, fresh.take(additions)), torch.ones_like(exponent)
        if number < _STEP_ROUNDS:  # a narrower band shows finer detail
            steps = choose_steps(changed, requirement, rows)
        if len(additions) or not steps.equal(last_steps):
            pool = Pool(posterior, requirement, rows, steps, batch_shape)
            guess = pool.under(changed)
    return outcome, design.resolution(requirement, fresh)


def _worth_keeping(rows: Rows, outcome: Outcome) -> Rows:
    """Once the rows are many, only those in use or anywhere near a limit."""
    if len(rows.family) <= _MANY_ROWS:
        return rows
    distance = outcome.snapshot.margins.distance[:, : len(rows.family)]
    is_near = (distance < distance.amin(-1, keepdim=True).clamp_min(2) + 3).any(0)
    is_first = rows.family.diff(prepend=rows.family[:1] - 1) > 0  # no family may lose all its rows
    return rows.take((is_near | is_first | outcome.is_used[: len(is_near)]).nonzero().squeeze(-1))


def _moved(before: Margins, after: Margins) -> float:
    """The largest change in the distance of a row at risk."""
    reach = after.distance.amin(-1, keepdim=True) + 1.5
    return float((before.distance.minimum(reach) - after.distance.minimum(reach)).abs().max())


def _dips(current: Margins, fresh: Margins, tolerance: float, most: int, seed: int) -> Tensor:
    """Risky fresh rows; none unless one is nearer to its limit, by `tolerance`, than any current row."""
    depth = (current.distance.amin(-1, keepdim=True).clamp_max(5) - fresh.distance).reshape(-1, fresh.sd.shape[-1])
    deepest, depth = depth.argmax(-1)[depth.amax(-1) > tolerance], depth.amax(0)
    if not len(deepest) or not most:
        return deepest[:0]
    weight, generator = (3 * depth.clamp(-5, 1)).exp().cpu(), torch.Generator().manual_seed(seed)
    sample = torch.multinomial(weight, min(most, int((depth > -2 * tolerance).sum())), generator=generator)
    return torch.cat([sample.to(deepest.device), deepest])
