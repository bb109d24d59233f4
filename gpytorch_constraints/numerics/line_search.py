"""Searches along many lines at once, for a convex function that is known only by its values."""

import math
from collections.abc import Callable

import torch
from torch import Tensor

Function = Callable[[Tensor], Tensor]

_GOLDEN = (math.sqrt(5) - 1) / 2
_GOLDEN_STEPS = 24  # they narrow the interval to 1e-5 of its width
_ROOT_STEPS = 100


def lowest(function: Function, reach: Tensor, wanted: Tensor) -> tuple[Tensor, Tensor]:
    """A place in `[-reach, reach]` where the function is at most zero, or else least; and its value there.

    This is a golden-section search, which ends as soon as all the `wanted` lines have such a place.
    """
    near, far = -reach, reach
    best = torch.lerp(near, far, _GOLDEN)
    value = function(best)
    for _ in range(_GOLDEN_STEPS):
        if not (wanted & (value > 0)).any():
            break
        trial = torch.lerp(far, near, _GOLDEN)
        trial_value = function(trial)
        is_lower = trial_value < value
        near, far = near.where(is_lower, far), best.where(is_lower, trial)
        best, value = trial.where(is_lower, best), trial_value.minimum(value)
    return best, value


def first_positive(
    function: Function, inner: Tensor, inner_value: Tensor, outer: Tensor, outer_value: Tensor, tolerance: float
) -> Tensor:
    """Where the function turns positive on the way from `inner` to `outer`, just on the positive side.

    Each step is an inverse parabola through the last three values if that is monotone, or else halves the bracket.
    Lines on which the sign does not change return `outer`.
    """
    is_open = (inner_value <= 0) & (outer_value > 0)
    new, new_value, other, other_value = inner, inner_value, outer, outer_value
    share = torch.full_like(inner, 0.5)
    for _ in range(_ROOT_STEPS):
        width = (other - new).abs()
        running = is_open & (width > tolerance)
        if not running.any():
            break
        least = (tolerance / 2 / width).clamp_max(0.5)
        trial = torch.lerp(new, other, share.clamp(least, 1 - least) * running)
        value = function(trial).where(running, new_value)
        same_side = (value > 0) == (new_value > 0)
        old, old_value = new.where(same_side, other), new_value.where(same_side, other_value)
        other, other_value = other.where(same_side, new), other_value.where(same_side, new_value)
        new, new_value = trial, value

        place, height = (new - other) / (old - other), (new_value - other_value) / (old_value - other_value)
        share = new_value / (other_value - new_value) * old_value / (other_value - old_value)
        share += (
            (old - new) / (other - new) * new_value / (old_value - new_value) * other_value / (old_value - other_value)
        )
        share = share.where((height.square() < place) & ((1 - height).square() < 1 - place), 0.5)
    return new.where(new_value > 0, other).where(is_open, outer)
