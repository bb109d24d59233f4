"""Solve `x = update(x)` by Anderson acceleration."""

from collections.abc import Callable

import torch
from torch import Tensor

_MEMORY = 8
_DAMPING = 0.6
_MOST_STEPS = 300
_NEARLY_LINEAR = 0.1


def fixed_point(update: Callable[[Tensor], Tensor], start: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """Each member's best point, `members x size`, and its largest residual. The entries should be of order 1."""
    point = best = start
    least = torch.full_like(start[:, :1], torch.inf)
    steps, changes = start.new_zeros(2, len(start), _MEMORY, start.shape[-1])
    last_damped = last_residual = start
    for count in range(_MOST_STEPS):
        residual = update(point) - point
        size = residual.abs().amax(-1, keepdim=True)
        best, least = torch.where(size < least, point, best), torch.fmin(size, least)
        if least.max() < tolerance:
            break
        damped = point.add(residual, alpha=_DAMPING)
        if count:
            change = residual - last_residual
            scale = torch.linalg.vector_norm(change, dim=-1, keepdim=True).clamp_min(1e-100).reciprocal()
            steps[:, count % _MEMORY], changes[:, count % _MEMORY] = (damped - last_damped) * scale, change * scale
        # Extrapolation is safe only near the solution. Elsewhere forget the past, which leaves a damped step.
        changes *= (size < _NEARLY_LINEAR).unsqueeze(-1)
        gram = changes @ changes.mT
        gram.diagonal(dim1=-2, dim2=-1).add_(1e-8)
        weights = torch.linalg.solve_ex(gram, changes @ residual.unsqueeze(-1)).result
        point, last_damped, last_residual = damped - (weights.mT @ steps).squeeze(-2), damped, residual
    return best, least.squeeze(-1)
