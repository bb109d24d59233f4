"""A representative subset of the rows, for searches that would be slow on them all."""

import torch
from torch import Tensor

from ..numerics.sequences import sobol_points


def spread_rows(x: Tensor, y: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """At most `count` of `n x d` inputs and n targets, whatever their order and units.

    The rows are ranked along a fixed, generic direction, and taken at even steps.
    """
    if len(y) <= count:
        return x, y
    key = torch.zeros(len(y), dtype=torch.float64, device=y.device)
    for weight, column in zip(sobol_points(1, x.shape[-1] + 1, 0)[0].tolist(), [y, *x.T], strict=True):
        least, greatest = column.aminmax()
        key += (1 + weight) * (column.double() - least) / (greatest.double() - least).clamp_min(1e-300)
    ranks = (2 * torch.arange(count, device=y.device) + 1) * len(y) // (2 * count)
    rows = key.argsort()[ranks]
    return x[rows], y[rows]
