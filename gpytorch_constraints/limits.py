"""What a shape limits, and the values of its limits. Both families of models read shapes through these."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from . import shapes as sh
from .inputs import as_tensor


def derivative_limits(shape: sh.Shape) -> tuple[int, sh.Limit, sh.Limit]:
    """The order of the derivative that a shape limits, and its limits."""
    match shape:
        case sh.Bounded():
            return 0, shape.lower, shape.upper
        case sh.Slope():
            return 1, shape.lower, shape.upper
        case sh.Increasing():
            return 1, 0.0, None
        case sh.Decreasing():
            return 1, None, 0.0
        case sh.Convex():
            return 2, 0.0, None
        case sh.Concave():
            return 2, None, 0.0
    raise ValueError(f"{type(shape).__name__} is not a known shape; use one of the package's.")


def limit_at(limit: sh.Limit, name: str, points: Tensor, dtype: torch.dtype, batch_shape: torch.Size) -> Tensor:
    """A limit's `batch_shape x q` values at `q` points. A function is handed the points in the user's `dtype`."""
    count = points.shape[-2]
    if callable(limit):
        name += "(x)"
        value = as_tensor(limit(points.to(dtype, copy=True)), name, allow_infinite=True).to(points)
        value = value.squeeze(-1) if value.shape[-2:] == (count, 1) else value
        return expand_limit(value, (*batch_shape, count), name)
    value = torch.as_tensor(limit, dtype=points.dtype, device=points.device)
    return expand_limit(value, batch_shape, name)[..., None].expand(*batch_shape, count)


def linear_limits(shape: sh.LinearInequality, points: Tensor, region: Tensor) -> tuple[Tensor, Tensor]:
    """The lower and upper limit of each row. Rows that use a point outside the region have none."""
    applies = ~((shape.matrix.to(points) != 0) & ~in_box(points, region)).any(-1)
    if not applies.any():
        raise ValueError(f"Every row of LinearInequality uses a point outside its region {shape.region}. Widen it.")
    lower, upper = (
        torch.as_tensor(none if limit is None else limit, dtype=points.dtype, device=points.device).where(applies, none)
        for limit, none in ((shape.lower, -math.inf), (shape.upper, math.inf))
    )
    return lower, upper


def expand_limit(value: Tensor, shape: Sequence[int], name: str) -> Tensor:
    try:
        return value.expand(shape)
    except RuntimeError:
        raise ValueError(
            f"{name} has shape {tuple(value.shape)}; expected one that broadcasts to {tuple(shape)}. A tensor holds "
            "one limit per batch member, a function returns one per point, and each output takes a shape of its own."
        ) from None


def in_box(points: Tensor, box: Tensor) -> Tensor:
    # A point typed as 0.3 in float32 belongs to a region that ends at 0.3 in float64.
    rounded = box.float().double()
    return (((points >= box[0]) | (points == rounded[0])) & ((points <= box[1]) | (points == rounded[1]))).all(-1)


def limit_batch_shapes(shapes: Sequence[sh.Shape]) -> set[torch.Size]:
    """The batch shapes of the limits that are tensors."""
    return {
        limit.shape[:-1] if isinstance(shape, sh.LinearInequality) else limit.shape
        for shape in shapes
        for limit in (getattr(shape, "lower", None), getattr(shape, "upper", None))
        if isinstance(limit, Tensor)
    }


def has_varying_limit(shape: sh.Shape) -> bool:
    return any(callable(getattr(shape, side, None)) for side in ("lower", "upper"))
