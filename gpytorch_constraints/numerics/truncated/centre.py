"""A point well inside `rows @ u <= limits`, found from outside."""

from typing import NamedTuple

import torch
from torch import Tensor

_MOST_STEPS = 150
_CHOLESKY_CONDITION = 1e10


class Centre(NamedTuple):
    """`found` is false for a member whose polytope seems to have no interior."""

    point: Tensor
    slack: Tensor
    force: Tensor
    found: Tensor


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (vector.unsqueeze(-2) @ matrix.mT).squeeze(-2)


def precision_root(factor: Tensor) -> Tensor:
    """A lower triangular root of `I + factor' factor`."""
    if torch.linalg.vector_norm(factor, dim=(-2, -1)).max() ** 2 < _CHOLESKY_CONDITION:
        precision = factor.mT @ factor
        precision.diagonal(dim1=-2, dim2=-1).add_(1)
        return torch.linalg.cholesky(precision)
    # Across a thin slab the product would round the identity away.
    identity = torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device)
    stacked = torch.cat([factor, identity.expand(len(factor), -1, -1)], -2)
    return torch.linalg.qr(stacked, mode="reduced" if factor.requires_grad else "r").R.mT


def solve(root: Tensor, vector: Tensor) -> Tensor:
    """`(root root')^-1 vector`."""
    half = torch.linalg.solve_triangular(root, vector.unsqueeze(-1), upper=False)
    return torch.linalg.solve_triangular(root.mT, half, upper=True).squeeze(-1)


def analytic_centre(rows: Tensor, limits: Tensor, mean: Tensor) -> Centre:
    """Roughly minimise `|u - mean|^2 / 2 - sum(log(slack))`, by primal-dual Newton steps from `u = 0`.

    The rows have unit length or are zero. At the minimum `u - mean + rows' force = 0` and `slack * force = 1`.
    """
    point = torch.zeros_like(mean)
    scale = 1 + torch.cat([mean.abs(), -limits], -1).amax(-1, keepdim=True)
    slack = limits.clamp_min(0) + scale
    force = scale.square() / slack
    found = torch.zeros_like(mean[:, 0], dtype=torch.bool)
    for _ in range(_MOST_STEPS):
        weight = force / slack
        root = precision_root(rows * weight.sqrt().unsqueeze(-1))
        gap = limits - times(rows, point) - slack
        target = (0.1 * (slack * force).mean(-1, keepdim=True)).clamp_min(1)
        pull = target / slack - weight * gap
        move = solve(root, mean - point - times(rows.mT, pull))
        slack_move = gap - times(rows, move)
        force_move = target / slack - force - weight * slack_move
        shrinkage = torch.maximum(-slack_move / slack, -force_move / force).amax(-1, keepdim=True)
        # Without an interior the forces grow without end; stop such a member before they overflow.
        stopped = found | ~(weight.amax(-1) < 1e40)
        step = 0.9 / shrinkage.clamp_min(0.9) * ~stopped.unsqueeze(-1)
        point, slack, force = point + step * move, slack + step * slack_move, force + step * force_move
        inside = (limits - times(rows, point) > slack / 2).all(-1)
        found |= inside & ((step == 1) & (target == 1)).squeeze(-1)
        if (found | stopped).all():
            break
    return Centre(point, slack, force, found)
