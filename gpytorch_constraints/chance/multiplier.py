"""The penalty, and the feedback that adapts it so that nobody has a weight to tune.

Shortfalls are in standard normal quantiles: at level 0.95, a shortfall of 0.1 is about 0.01 of probability.
"""

from typing import NamedTuple

import torch
from torch import Tensor

_WIDTH = 0.2  # the penalty sets in this far before the aim
_SAFETY, _MOST_SAFETY = 0.04, 1.5  # how far inside the level the aim lies
_FIRST_WEIGHT, _LEAST_WEIGHT, _MOST_WEIGHT = 0.1, 1e-3, 1e4
_HOPELESS_WEIGHT = 1e9  # beyond `_MOST_WEIGHT` the weight has no effect, and only counts the steps spent there
_RISE, _FALL = 0.1, 0.03
_LOOKAHEAD = 15


class Multiplier(NamedTuple):
    """
    Attributes:
        weight: The penalty's slope at the aim.
        recent: A running mean of the shortfall.
        jitter: A running mean square of its jumps past the aim.
    """

    weight: Tensor
    recent: Tensor
    jitter: Tensor

    @classmethod
    def initial(cls, shortfall: Tensor) -> "Multiplier":
        return cls(torch.full_like(shortfall, _FIRST_WEIGHT), shortfall.detach(), torch.zeros_like(shortfall))

    @classmethod
    def settled(cls, lagrange_multiplier: Tensor, batch_shape: torch.Size) -> "Multiplier":
        """The state at a fit's optimum. A multiplier of 0 says nothing of the weight needed once the level binds."""
        weight = lagrange_multiplier.clamp(_LEAST_WEIGHT, _MOST_WEIGHT).where(lagrange_multiplier > 0, _FIRST_WEIGHT)
        weight = weight.expand(batch_shape.numel()).reshape(batch_shape)
        return cls(weight, torch.zeros_like(weight), torch.zeros_like(weight))

    @property
    def is_hopeless(self) -> Tensor:
        return self.weight >= _HOPELESS_WEIGHT

    def _error(self, shortfall: Tensor) -> Tensor:
        """The distance past the aim, in widths. A loop may stop at any step, so the noisier it is the safer it aims."""
        return (shortfall + (_SAFETY + 4 * self.jitter.sqrt()).clamp_max(_MOST_SAFETY)) / _WIDTH

    def penalty(self, shortfall: Tensor) -> Tensor:
        """Zero well inside the level, quadratic around the aim, and linear far outside it."""
        excess = (self._error(shortfall) + 1).clamp_min(0)
        shape = torch.where(excess < 2, excess.square() / 2, 2 * excess - 2)
        return self.weight.clamp_max(_MOST_WEIGHT) * _WIDTH * shape

    def updated(self, shortfall: Tensor) -> "Multiplier":
        """Scale the weight, since the right one may lie anywhere over several orders of magnitude."""
        error, jump = self._error(shortfall), shortfall - self.recent
        trend = jump / 5
        # No rise while the shortfall is closing fast anyway: Adam remembers large gradients, and crawls afterwards.
        rise = (error + _LOOKAHEAD * trend.clamp_max(0) / _WIDTH).clamp(0, 1)
        # An idle penalty keeps some weight, so that it holds when the model comes back.
        fall = error.clamp(-1, 0) * ((error > -1) | (self.weight > _FIRST_WEIGHT))
        weight = self.weight.where(error > 0, self.weight.clamp_max(_MOST_WEIGHT)) * torch.exp(
            _RISE * rise + _FALL * fall
        )
        # Only jumps past the aim count. An aim that gave way to every rise would keep Adam's momentum swinging.
        relapse = jump.minimum(error * _WIDTH).clamp(0, 2) * (self.recent < _WIDTH)
        return Multiplier(
            weight.clamp(_LEAST_WEIGHT, _HOPELESS_WEIGHT),
            self.recent + trend,
            torch.lerp(self.jitter, relapse.square(), 0.04).where(error > -2, 0.99 * self.jitter),
        )
