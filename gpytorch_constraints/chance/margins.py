"""How far each row's posterior is from its limits."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.chunks import entries_at_once
from .functionals import Functionals
from .posterior import Posterior

_FAR = 1e15  # stands for an infinite distance, so that no gradient is NaN


class Margins(NamedTuple):
    """Rows scaled to unit variance: each is a standard normal that must lie in `[-below, above]`."""

    below: Tensor
    above: Tensor
    sd: Tensor
    rounding: Tensor  # the share of the variance that may be rounding

    @property
    def distance(self) -> Tensor:
        """Standard deviations to the nearer limit; negative when the mean is outside."""
        return torch.minimum(self.below, self.above)

    @property
    def both_sides(self) -> Tensor:
        """`... x 2q`: the distances to all the lower limits, then to all the upper ones."""
        return torch.cat([self.below, self.above], -1)

    @property
    def is_rigid(self) -> Tensor:
        """Which rows hold only because they have no variance that float64 can show."""
        return (self.distance == _FAR) & (self.rounding >= 0.5)

    def log_probability(self) -> Tensor:
        """Each row's own chance of holding, accurate far into the tails."""
        near = torch.special.log_ndtr(self.distance.clamp(-1e4, 30))
        beyond = torch.special.log_ndtr(-torch.maximum(self.below, self.above).clamp(-1e4, 2e4))
        # Further out, log_ndtr's gradient cancels to noise, and the parabola is all that matters.
        further = (self.distance.clamp_max(-1e4).square() - 1e8) / 2
        return near - further + torch.log(-torch.expm1((beyond - near).clamp(-700, -1e-300)))

    def take(self, index: Tensor) -> "Margins":
        return Margins(*(part[..., index] for part in self))

    def detach(self) -> "Margins":
        return Margins(*(part.detach() for part in self))

    def walls(self, reach: Tensor | float, most: int) -> tuple[Tensor, Tensor, Tensor]:
        """The nearest limits within `reach` of any batch member, as `sign * row <= distance`: row, sign, distance."""
        count, distance = self.sd.shape[-1], self.both_sides
        excess = (distance - reach).reshape(-1, 2 * count).amin(0)
        index = excess.topk(max(1, min(most, int((excess < 0).sum()))), largest=False).indices.sort().values
        return index % count, torch.where(index < count, -1, 1), distance[..., index]


def joint_margins(posterior: Posterior, rows: Functionals, lower: Tensor, upper: Tensor) -> tuple[Margins, Tensor]:
    """The rows' margins and their correlation matrix."""
    mean, covariance, mean_rounding, rounding = posterior.moments(rows)
    variance = covariance.diagonal(dim1=-2, dim2=-1)
    sd = (variance.clamp_min(0) + rounding).clamp_min(1e-300).sqrt()
    fixed = variance <= rounding

    def standardise(limit: Tensor, sign: int) -> Tensor:
        margin = sign * (limit.where(limit.isfinite(), mean.detach()) - mean)
        # A row without variance that sits on its limit holds: a straight line is convex.
        holds = (limit == sign * math.inf) | (fixed & (margin >= -mean_rounding))
        distance = (margin / sd.where(~holds, 1.0)).clamp(-_FAR, _FAR)
        return distance.where(~holds, _FAR).where(limit != -sign * math.inf, -_FAR)

    scale = torch.where(fixed, 0.0, 1 / sd)
    correlation = covariance * (scale.unsqueeze(-1) * scale.unsqueeze(-2))
    identity = torch.eye(len(rows), dtype=torch.bool, device=sd.device)
    margins = Margins(standardise(lower, -1), standardise(upper, 1), sd, rounding / sd.detach().square())
    return margins, correlation.masked_fill(identity, 1.0)


def rows_at_once(posterior: Posterior, members: int, others: int) -> int:
    """How many rows to take at a time, when each needs its covariance with the data and with `others` more."""
    data = 0 if posterior.is_low_rank else posterior.anchors.shape[-2]
    width = max(others, data // 16)  # solves with the data need more rows to run at speed
    return max(16, entries_at_once(posterior.anchors) // (members * width))


def separate_margins(posterior: Posterior, rows: Functionals, lower: Tensor, upper: Tensor) -> Margins:
    """The rows' margins alone, at a cost linear in their number."""
    members = lower.shape[:-1].numel()
    size = rows_at_once(posterior, members, math.isqrt(4 * entries_at_once(lower) // members))
    parts = [
        joint_margins(posterior, rows[index], lower[..., index], upper[..., index])[0]
        for index in torch.arange(len(rows), device=lower.device).split(size)
    ]
    return Margins(*(torch.cat(part, -1) for part in zip(*parts, strict=True)))
