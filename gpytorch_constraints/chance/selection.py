"""Which of a pool's walls a correction works with, and how much the risk of each counts."""

import math
from statistics import NormalDist

import torch
from torch import Tensor

from ..numerics.columns import packed, submatrix
from ..numerics.importance import BoxSampler, crowding
from ..numerics.nearest import risk
from ..numerics.pivoting import pivoted_basis
from ..numerics.sequences import fixed_normals
from .plan import Snapshot
from .pool import Walls

_ALIKE = 0.97  # the correlation at which one wall stands for another
_PRIOR_DRAWS = 4


def additions(current: Snapshot, chosen: Tensor, level: float, joint: bool) -> Tensor:
    """The walls at risk that none of the `chosen` stands for. A member that has none yet gains at least its nearest."""
    distance, is_first = current.margins.both_sides, ~chosen.any(-1, keepdim=True)
    least = distance.where(chosen, math.inf).amin(-1, keepdim=True)
    reach, slack = (least.clamp_min(1) + 2, 0.15) if joint else (least - 1e-3, 1e-3)
    reach = reach.where(~is_first, NormalDist().inv_cdf(max(0.8, level)) + 3.5)
    added = _overlooked(current, chosen, reach, slack)
    if joint:  # stragglers that hold little of the risk are left to the measurement
        risks = risk(distance.clamp_min(-10))
        added &= (risks * added).sum(-1, keepdim=True) > 0.05 * (risks * chosen).sum(-1, keepdim=True)
    return added | torch.zeros_like(added).scatter_(-1, distance.argmin(-1, keepdim=True), is_first)


def _overlooked(current: Snapshot, chosen: Tensor, reach: Tensor, slack: float) -> Tensor:
    """Walls within `reach`, and `slack` nearer than any chosen one like them; thinned until none is like another."""
    size = current.correlation.shape[-1]
    distance, chosen = current.margins.both_sides.view(-1, 2, size).float(), chosen.view(-1, 2, size)
    at_risk = (distance < reach.view(-1, 1, 1)) & ~chosen
    priority = fixed_normals(size, 1, 0, distance.device)[:, 0].float()
    added, alike = torch.zeros_like(chosen), current.correlation > _ALIKE
    for side in at_risk.any(-1).any(0).nonzero()[:, 0].tolist():
        own = distance[:, side]
        is_nearer = own < _least_among(alike, own.where(chosen[:, side], math.inf)) - slack
        added[:, side] = _thinned(alike, at_risk[:, side] & is_nearer, own, priority)
    return added.flatten(1)


def representatives(original: Snapshot, wanted: Tensor, most: int) -> tuple[Tensor, Tensor]:
    """Of too many `wanted` walls, those that best explain the rest; and the variance that they typically leave.

    A correction cannot narrow that variance, so each chosen wall must make room for it.
    """
    sides = wanted.view(len(wanted), 2, -1)
    rows, present = packed(sides.any(1))
    correlation = submatrix(original.correlation, rows, rows).mul_(present.unsqueeze(-1) & present.unsqueeze(-2))
    basis = pivoted_basis(correlation, 1e-10)
    is_pivot, is_later = (part.ne(0).any(-1) for part in (basis[..., :most], basis[..., most:]))
    left = (correlation @ basis[..., most:]).square().sum(-1).where(is_later & ~is_pivot, math.nan)
    is_many = present.sum(-1, keepdim=True) > most
    kept = torch.zeros_like(sides[:, 0]).scatter(-1, rows, is_pivot.where(is_many, present))
    return (sides & kept.unsqueeze(1)).flatten(1), left.nanquantile(0.75, -1).nan_to_num(0.0)


def spacing_weights(current: Snapshot, walls: Walls) -> Tensor:
    """Weights under which a total of risks counts places, however densely the walls lie."""
    correlation = submatrix(current.correlation, walls.row, walls.row) * walls.sign.unsqueeze(-1)
    return walls.present / crowding(correlation * walls.sign.unsqueeze(-2), walls.present)


def blame_factors(current: Snapshot, walls: Walls, expected: Tensor, sampler: BoxSampler) -> Tensor:
    """For every wall of the pool, a factor that moves its `expected` risk towards its share of the drawn failures.

    When the two agree, the weighted risk has the gradient of the joint probability, and so the same optimum.
    """
    likeness = submatrix(current.correlation, walls.row) * walls.sign.unsqueeze(-1)
    padding = 9 * ~walls.present.unsqueeze(-1)
    owner = torch.cat([(likeness + padding).argmin(1), (likeness - padding).argmax(1)], -1)
    seen = torch.zeros_like(expected).scatter_add_(-1, owner, sampler.blame())
    prior = _PRIOR_DRAWS / sampler.count.unsqueeze(-1)
    return ((seen + prior) / (expected / expected.sum(-1, keepdim=True) + prior)).pow(0.7).gather(-1, owner)


def _least_among(alike: Tensor, values: Tensor) -> Tensor:
    """For each row, the least value among the rows like it."""
    return values.unsqueeze(-2).where(alike, math.inf).amin(-1)


def _thinned(alike: Tensor, candidates: Tensor, distance: Tensor, priority: Tensor) -> Tensor:
    """Candidates such that every other is like one of them: first the locally riskiest, then some at random."""
    kept, order = torch.zeros_like(candidates), distance + 1e-4 * priority
    while candidates.any():
        first = candidates & (order <= _least_among(alike, order.where(candidates, math.inf)))
        kept |= first
        candidates, order = candidates & ~(alike & first.unsqueeze(-2)).any(-1), priority.expand_as(distance)
    return kept
