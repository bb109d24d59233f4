"""How fast chains forget. A `history` is `members x steps x chains x values`."""

import math

import torch
from torch import Tensor


def _standardised(history: Tensor) -> Tensor:
    variance, mean = torch.var_mean(history, (1, 2), keepdim=True)
    return (history - mean) * variance.clamp_min(1e-300).rsqrt()


def _largest_noise(history: Tensor) -> float:
    """The typical maximum of one standard normal per member and value."""
    return math.sqrt(2 * math.log(history.shape[0] * history.shape[-1]))


def correlation(history: Tensor, lag: int) -> float:
    """The largest autocorrelation of any value, less what chance would add to so many estimates.

    The mean is pooled, so chains that stay apart show as correlation.
    """
    history = _standardised(history)
    products = history[:, lag:] * history[:, :-lag]
    pairs = products.shape[1] * products.shape[2]
    return float(products.mean((1, 2)).max()) - _largest_noise(history) / math.sqrt(pairs)


def is_drifting(history: Tensor) -> bool:
    """Whether any value's mean over the chains differs between the first step and the last by more than chance."""
    history = _standardised(history)
    change = (history[:, -1] - history[:, 0]).mean(1).abs().max()
    return float(change) > (_largest_noise(history) + 2) * math.sqrt(2 / history.shape[2])
