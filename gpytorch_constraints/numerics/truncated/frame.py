"""Coordinates in which the truncated Gaussian is about as wide in every direction."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import ConvergenceError
from .centre import analytic_centre, precision_root, times
from .propagation import barrier_sites, propagate
from .walls import Sums, Walls, nearest, unit_rows, with_idle_row

_STIFFNESS = 0.25  # a direction that the walls confine gets a standard deviation of the root of this
_FAR = 7.0
_TRIAL_DRAWS, _RARELY = 256, 0.02


class Frame(NamedTuple):
    """`u = origin + basis @ z`, with `z = 0` strictly inside.

    The log-density of `z` is `pull' z - |z|^2 / 2 + |tether @ z|^2 / 2`, up to a constant. Trajectories bounce off
    `walls`, whose plain rows come first and have unit length. They pass through `distant`.
    """

    origin: Tensor
    basis: Tensor
    pull: Tensor
    tether: Tensor
    walls: Walls
    distant: Walls


class _Fit(NamedTuple):
    """An interior point, a Gaussian of precision `I + factor' factor`, and how far it is from each plain row."""

    point: Tensor
    factor: Tensor
    distance: Tensor


def find_frame(walls: Walls, mode: Tensor, generator: torch.Generator) -> Frame:
    """The walls move out by half the tolerance, so that even equalities leave an interior."""
    reach = math.sqrt(mode.shape[-1]) + 10  # no draw is further than this from the mode
    plain, summed = walls.select(walls.bound < 0), walls.select(walls.bound >= 0)
    slack = plain.slack(mode.unsqueeze(1)).squeeze(1) + walls.tolerance / 2
    rows, slack = unit_rows(*with_idle_row(plain.rows, slack), reach)
    rows, slack = nearest(slack, reach, rows, slack)
    summed = _relaxed_sums(summed, mode, reach)

    # A bound on a sum is costly to follow and seldom binds, so it joins only when trial draws break it.
    binding = torch.zeros_like(summed.bound, dtype=torch.bool)
    while True:
        fit = _fit(rows, slack, summed.select(binding), -mode)
        broken = _often_broken(summed, fit, generator) & ~binding
        if not broken.any():
            break
        binding |= broken

    factor = fit.factor * math.sqrt(_STIFFNESS)
    identity = torch.eye(mode.shape[-1], dtype=mode.dtype, device=mode.device)
    basis = torch.linalg.solve_triangular(precision_root(factor).mT, identity, upper=True)
    rows, slack = unit_rows(rows @ basis, slack - times(rows, fit.point), math.inf)
    summed = summed._replace(rows=summed.rows @ basis, limits=summed.limits - times(summed.rows, fit.point))
    far = (fit.distance >= _FAR).any(0)
    near_rows, near_slack = nearest(fit.distance, _FAR, rows, slack.clamp_max(1e6))
    origin = mode + fit.point
    return Frame(
        origin,
        basis,
        -times(basis.mT, origin),
        factor @ basis,
        _joined(near_rows, near_slack, summed.select(binding)),
        _joined(rows[:, far], slack[:, far], summed.select(~binding)),
    )


def _joined(rows: Tensor, limits: Tensor, summed: Walls) -> Walls:
    plain = summed.bound.new_full(limits.shape[-1:], -1)
    return Walls(
        torch.cat([rows, summed.rows], 1),
        torch.cat([limits, summed.limits], 1),
        summed.tolerance,
        torch.cat([plain, summed.bound]),
        torch.cat([plain, summed.term]),
    )


def _relaxed_sums(summed: Walls, mode: Tensor, reach: float) -> Walls:
    """The bounds as seen from the mode, with each infinite limit replaced by one that is out of reach."""
    sums = Sums(summed.bound, summed.term)
    slack = summed.slack(mode.unsqueeze(1)).squeeze(1)
    sizes = slack.nan_to_num(posinf=0.0).abs() + 2 * reach * torch.linalg.vector_norm(summed.rows, dim=-1)
    share = summed.tolerance / (2 * max(1, sums.num_terms))
    return summed._replace(limits=torch.minimum(slack, sizes.sum(-1, keepdim=True)) + share)


def _often_broken(summed: Walls, fit: _Fit, generator: torch.Generator) -> Tensor:
    """For each row, whether its bound excludes the interior point or more than a few draws of the Gaussian."""
    sums = Sums(summed.bound, summed.term)
    if not sums.num_bounds:
        return summed.bound < 0
    noise = fit.point.new_empty(*fit.point.shape, _TRIAL_DRAWS).normal_(generator=generator)
    noise[..., 0] = 0
    spread = torch.linalg.solve_triangular(precision_root(fit.factor).mT, noise, upper=True).mT
    broken = sums.slack(summed.slack(fit.point.unsqueeze(1) + spread)) <= 0
    often = (broken[:, 0] | (broken.sum(1) > _RARELY * _TRIAL_DRAWS)).any(0)
    return often[sums.bound_of_term[sums.term_of_row]]


def _fit(rows: Tensor, slack: Tensor, summed: Walls, mean: Tensor) -> _Fit:
    count, dim = rows.shape[-2:]
    if len(summed.bound):
        rows, slack = _lifted(rows, slack, summed)
        mean = torch.nn.functional.pad(mean, (0, rows.shape[-1] - dim))
    centre = analytic_centre(rows, slack, mean)
    if not centre.found.all():
        raise ConvergenceError(
            "Found no point strictly inside the constraints. They contradict each other by more than their "
            "tolerance, or the tolerance is lost in rounding."
        )
    slack = slack - times(rows, centre.point)
    fit, sites = propagate(rows, slack, mean - centre.point, barrier_sites(centre))
    # EP's mean is the better start, but it is sure to be inside only once EP has converged.
    step = 0.9 / (1 - fit.slack / slack).amax(-1, keepdim=True).clamp_min(0.9)
    factor, ceilings = (rows * sites.precision.sqrt().unsqueeze(-1)).tensor_split([dim], -1)
    if len(summed.bound):  # integrate the ceilings out
        span = torch.linalg.qr(ceilings).Q
        factor = factor - span @ (span.mT @ factor)
    return _Fit((centre.point + step * fit.point)[:, :dim], factor, fit.distance[:, :count])


def _lifted(rows: Tensor, slack: Tensor, summed: Walls) -> tuple[Tensor, Tensor]:
    """Plain rows alone, with one more variable per term: a ceiling over its rows, with a vague prior.

    The ceilings would change the distribution, so they serve only to choose the frame.
    """
    sums = Sums(summed.bound, summed.term)
    least = sums.least(summed.limits)
    scale = 3 * torch.linalg.vector_norm(summed.rows, dim=-1).amax(-1, keepdim=True) + summed.tolerance
    identity = torch.eye(sums.num_terms, dtype=rows.dtype, device=rows.device)
    ceilings = torch.cat([-identity[sums.term_of_row], sums.total(identity).T]) * scale.unsqueeze(-1)
    pad = torch.nn.functional.pad
    more_rows, more_slack = unit_rows(
        torch.cat([pad(summed.rows, (0, 0, 0, sums.num_bounds)), ceilings], -1),
        torch.cat([summed.limits - least[:, sums.term_of_row], sums.total(least)], -1),
        1e3,
    )
    return torch.cat([pad(rows, (0, sums.num_terms)), more_rows], 1), torch.cat([slack, more_slack], 1)
