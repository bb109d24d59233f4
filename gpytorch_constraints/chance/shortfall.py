"""One smooth number per batch member that is positive when the level is missed, and has a gradient even at p = 0."""

import torch
from torch import Tensor
from torch.special import ndtri

from .plan import Plan, Snapshot

_DIRECTIONS = 2048
_SOFT_MINIMUM = 0.01


def score(probability: Tensor, level: float) -> Tensor:
    """The normal quantile of a probability, levelling off far below and far above the level."""
    floor, ceiling = 0.01 * level, 1 - 1e-3 * (1 - level)
    return ndtri(floor + (ceiling - floor) * probability)


def shortfall(plan: Plan, snapshot: Snapshot, level: float, *, joint: bool, seed: int) -> Tensor:
    """`score(level) - score(p)`, plus a term from the single rows that vanishes once `p > level / 2`."""
    log_probability = snapshot.margins.log_probability()
    if joint:
        probability = plan.joint_probability(snapshot, _DIRECTIONS, seed).value
    else:
        quantiles = ndtri(log_probability.exp().clamp(1e-12, 1 - 1e-12))
        probability = torch.special.ndtr(-_SOFT_MINIMUM * (-quantiles / _SOFT_MINIMUM).logsumexp(-1))
    # When no ray meets the shape, the estimate is flat. The rows' own probabilities still point the way.
    guide = (-log_probability.sum(-1)).log1p() * (1 - 2 * probability / level).clamp_min(0).square()
    return score(probability.new_tensor(level), level) - score(probability, level) + guide
