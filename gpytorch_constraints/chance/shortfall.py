"""One smooth number per batch member that is positive when the level is missed, and has a gradient even at p = 0."""

import torch
from torch import Tensor
from torch.special import ndtri

from .margins import Margins
from .plan import Plan, Snapshot
from .specification import Specification

_SOFT_MINIMUM = 0.01


def score(probability: Tensor, level: float) -> Tensor:
    """The normal quantile of a probability, levelling off far below and far above the level."""
    floor, ceiling = 0.01 * level, 1 - 1e-3 * (1 - level)
    return ndtri(floor + (ceiling - floor) * probability)


def shortfall(plan: Plan, snapshot: Snapshot, specification: Specification, num_directions: int | Tensor) -> Tensor:
    """`score(level) - score(p)`, plus a term from the single rows that vanishes once `p > level / 2`."""
    level, log_probability = specification.level, snapshot.margins.log_probability()
    if specification.joint:
        probability = plan.joint_probability(snapshot, num_directions, specification.seed).value
    else:
        quantiles = ndtri(log_probability.exp().clamp(1e-12, 1 - 1e-12))
        probability = torch.special.ndtr(-_SOFT_MINIMUM * (-quantiles / _SOFT_MINIMUM).logsumexp(-1))
    gate = (1 - 2 * probability / level).clamp_min(0).square()
    guide = _guide(plan, snapshot.margins, log_probability)
    return score(probability.new_tensor(level), level) - score(probability, level) + gate * guide


def _guide(plan: Plan, margins: Margins, log_probability: Tensor) -> Tensor:
    """When no ray has the shape the estimate is flat, but the rows' own probabilities still point the way.

    They have one trap: as the lengthscale shrinks, a derivative drowns in its own spread and its probability rises to
    a half. So derivatives also pay for their deficit in units that stay fixed.
    """
    deficit = (2 - margins.distance).clamp(0, 1e6) * margins.sd / plan.planned_sd * plan.functionals.is_derivative
    return (-log_probability.sum(-1)).log1p() + 0.3 * deficit.square().sum(-1).log1p()
