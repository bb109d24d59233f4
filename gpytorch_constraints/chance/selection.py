"""Which of a pool's walls a correction works with, and how much the risk of each counts."""

import math

import torch
from torch import Tensor

from ..numerics.columns import submatrix
from ..numerics.importance import BoxSampler, crowding
from ..numerics.pivoting import pivoted_root
from ..numerics.sequences import fixed_normals
from .plan import Snapshot
from .pool import Walls

_ALIKE = 0.97  # the correlation at which one wall stands for another
_PRIOR_DRAWS = 4


def overlooked(current: Snapshot, chosen: Tensor, reach: Tensor, slack: float, stream: int) -> Tensor:
    """Walls within `reach`, and `slack` nearer than any chosen one like them; thinned until none is like another."""
    size = current.correlation.shape[-1]
    distance, chosen = current.margins.both_sides.view(-1, 2, size).float(), chosen.view(-1, 2, size)
    at_risk = (distance < reach.view(-1, 1, 1)) & ~chosen
    priority = fixed_normals(size, 1, stream, distance.device)[:, 0].float()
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
    size = original.correlation.shape[-1]
    chosen, allowance = torch.zeros_like(wanted), original.correlation.new_zeros(len(wanted))
    for member, walls in enumerate(wanted):
        rows = walls.view(2, size).any(0).nonzero().squeeze(-1)
        if len(rows) > most:
            root, pivots = pivoted_root(original.correlation[member, rows][:, rows], 1e-10)
            allowance[member] = root[pivots[most:], most:].square().sum(-1).quantile(0.75) if len(pivots) > most else 0
            rows = rows[pivots[:most]]
        chosen[member].view(2, size)[:, rows] = walls.view(2, size)[:, rows]
    return chosen, allowance


def spacing_weights(current: Snapshot, walls: Walls) -> Tensor:
    """Weights under which a total of risks counts places, however densely the walls lie."""
    correlation = submatrix(current.correlation, walls.row, walls.row) * walls.sign.unsqueeze(-1)
    return walls.present / crowding(correlation * walls.sign.unsqueeze(-2), walls.present)


def blame_factors(current: Snapshot, walls: Walls, expected: Tensor, sampler: BoxSampler) -> Tensor:
    """For every wall of the pool, a factor that moves its `expected` risk towards its share of the drawn failures.

    When the two agree, the weighted risk has the gradient of the joint probability, and so the same optimum.
    """
    likeness = submatrix(current.correlation, walls.row) * walls.sign.unsqueeze(-1)
    owner = torch.cat([likeness.argmin(1), likeness.argmax(1)], -1)
    seen = torch.zeros_like(expected).scatter_add_(-1, owner, sampler.blame())
    prior = _PRIOR_DRAWS / sampler.count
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
