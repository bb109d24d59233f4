"""The penalty's weight, which adapts so that nobody has to tune it."""

import math

import torch
from torch import Tensor

INITIAL_WEIGHT = 0.1
WIDTH = 0.2
UP, DOWN = 0.1, 0.03
SAFETY = 0.03


def penalty(shortfall: Tensor, weight: Tensor) -> Tensor:
    """Zero well inside the level, with slope `weight` at the level, and nearly linear far outside it."""
    excess = ((shortfall + SAFETY) / WIDTH + 1).clamp_min(0)
    return weight * WIDTH * torch.where(excess < 2, excess.square() / 2, 2 * excess - 2)


def updated(weight: Tensor, shortfall: Tensor) -> Tensor:
    error = ((shortfall + SAFETY) / WIDTH).clamp(-1, 1)
    return (weight * torch.exp(torch.where(error > 0, UP, DOWN) * error)).clamp(1e-4, 1e4)
