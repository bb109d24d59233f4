"""The probability that a Gaussian vector lies in a box, by spherical-radial decomposition (SRD).

Write the vector as `mean + r * root @ v`, with `v` uniform on the sphere and `r` chi-distributed. Each limit is a wall
`a'(r v) <= margin`. Along one ray the walls leave an interval of `r`, whose mass is known in closed form, so only `v`
is sampled.
"""

import math
from typing import Any, NamedTuple

import numpy as np
import torch
from linear_operator import LinearOperator
from torch import Tensor
from torch.quasirandom import SobolEngine

from ..inputs import as_integer, as_tensor, broadcast_shape, check_ordered, common_dtype
from .chunks import entries_at_once
from .derivatives import first_order
from .rays import FIRST_COUNT, sweep

# A wall this many standard deviations away is crossed with probability 4e-11.
NEGLIGIBLE_DISTANCE = 6.5
# A mean this near to a wall takes its gradient from both sides, this far away; both in standard deviations.
GRAZING_DISTANCE, GRAZING_SHIFT = 1e-3, 0.08

MAX_COUNT = 2**18
_MOST_DIRECTIONS = 2**26
_ERROR_BLOCKS = 16


class Estimate(NamedTuple):
    value: Tensor
    num_directions: Tensor


def srd_probability(
    mean: Any, root: Any, lower: Any = None, upper: Any = None, *, num_directions: int | None = None, seed: int = 0
) -> Tensor:
    """`P(lower <= mean + root @ w <= upper)` for standard normal `w`, in every row at once.

    First derivatives flow to `mean`, `root`, `lower` and `upper`. The mean may lie outside the limits. The estimate
    converges fastest when the root has few columns, in falling order of importance, as `lanczos_root` gives them.

    Args:
        mean: `... x q`, or a number.
        root: `... x q x k`, with `root @ root.mT` the covariance. Rows and columns of zeros are fine.
        lower: A number or `... x q`. None and `-inf` mean no limit.
        upper: Likewise, with `inf`.
        num_directions: How many lines to sample; each is two rays. By default the count doubles from 2,048 until the
            standard error is below 0.0007, or 0.0014 for probabilities under 0.88.
        seed: The same seed gives the same directions.

    Returns:
        The probabilities, with the broadcast batch shape.

    Example:
        >>> round(srd_probability(torch.zeros(2), torch.eye(2), upper=1.0).item(), 2)  # Phi(1) squared
        0.71
    """
    given, (mean, root, dtype) = mean, as_gaussian(mean, root)
    limits = {
        name: as_tensor(limit, name, allow_infinite=True).to(mean)
        for name, limit in (("lower", lower), ("upper", upper))
        if limit is not None
    }
    if np.ndim(given) > mean.ndim:  # beside a column of means a column of limits is a vector, and otherwise a batch
        limits = {
            name: limit[..., 0] if limit.shape[-2:] == np.shape(given)[-2:] else limit for name, limit in limits.items()
        }
    shape = broadcast_shape(mean=mean.shape, root_rows=root.shape[:-1], **{k: v.shape for k, v in limits.items()})
    if shape[-1] != mean.shape[-1]:
        raise ValueError(f"The limits have {shape[-1]} entries but the mean has 1; expected one limit per entry.")
    if len(limits) == 2:
        check_ordered(limits["lower"], limits["upper"], "srd_probability")
    if num_directions is not None:
        num_directions = as_integer(num_directions, "num_directions", 1)
        if num_directions > _MOST_DIRECTIONS:
            raise ValueError(f"num_directions is {num_directions:,}; expected at most {_MOST_DIRECTIONS:,}, or None.")
    estimate = box_probability(
        mean.expand(shape), root, limits.get("lower"), limits.get("upper"), num_directions, as_integer(seed, "seed")
    )
    return estimate.value.to(dtype)


def as_gaussian(mean: Any, root: Any) -> tuple[Tensor, Tensor, torch.dtype]:
    """A checked mean and root in float64 on one device, and the dtype that results take."""
    root = root.to_dense() if isinstance(root, LinearOperator) else root
    given = [item for item in (mean, root) if isinstance(item, Tensor) and item.is_floating_point()]
    mean, root = as_tensor(mean, "mean"), as_tensor(root, "root")
    root = root.view(-1, 1) if root.ndim < 2 else root
    if mean.ndim == 0:
        mean = mean.expand(root.shape[-2])
    elif root.shape[-2] > 1 and mean.shape[-2:] == (root.shape[-2], 1):
        mean = mean.squeeze(-1)
    if root.shape[-2] != mean.shape[-1]:
        raise ValueError(
            f"mean has shape {tuple(mean.shape)} and root has shape {tuple(root.shape)}; expected ... x q and "
            "... x q x k, with one row of the root per entry of the mean."
        )
    if root.shape[-1] > SobolEngine.MAXDIM:
        raise ValueError(
            f"root has {root.shape[-1]:,} columns; expected at most {SobolEngine.MAXDIM:,}. Pass "
            "lanczos_root(covariance), which keeps those that matter."
        )
    given = given or [mean, root]
    dtype, device = common_dtype(*given), given[0].device
    return mean.to(device, torch.float64), root.to(device, torch.float64), dtype


def box_probability(
    mean: Tensor, root: Tensor, lower: Tensor | None, upper: Tensor | None, count: int | Tensor | None, seed: int
) -> Estimate:
    """`srd_probability` for checked float64 input. `mean` has the full batch shape, and `count` may have it too."""
    batch_shape, members = mean.shape[:-1], mean.shape[:-1].numel()
    if mean.numel() == 0:
        return Estimate(mean.sum(-1) + 1, mean.new_zeros(batch_shape, dtype=torch.long))
    if root.numel() == 0:  # a column of zeros changes nothing, and spares the code below its empty cases
        root = torch.nn.functional.pad(root, (0, 1))
    upper = mean.new_full((), math.inf) if lower is None and upper is None else upper
    sides = [(sign, limit) for sign, limit in ((-1, lower), (1, upper)) if limit is not None]
    margin = torch.cat([sign * (limit - mean) for sign, limit in sides], -1).view(members, -1)
    # A large batch goes in groups, so that a root that its members share is never copied for them all.
    size = max(1, 4 * entries_at_once(root) // (margin.shape[-1] * root.shape[-1]))
    roots, margins = root.expand(*mean.shape, -1).reshape(members, *root.shape[-2:]).split(size), margin.split(size)
    counts = count.reshape(members).split(size) if isinstance(count, Tensor) else [count] * len(roots)
    found = [
        _WallProbability.apply(torch.cat([sign * own for sign, _ in sides], -2), *rest, seed)
        for own, *rest in zip(roots, margins, counts, strict=True)
    ]
    return Estimate(*(torch.cat(part).view(batch_shape) for part in zip(*found, strict=True)))


class _WallProbability(torch.autograd.Function):
    """`P(normals @ w <= margin)`. The gradient is summed beside the value, so memory does not grow with the rays."""

    @staticmethod
    def forward(ctx: Any, normals: Tensor, margin: Tensor, count: int | Tensor | None, seed: int) -> tuple[Tensor, ...]:
        wants_gradient = any(ctx.needs_input_grad)
        sd = torch.linalg.vector_norm(normals, dim=-1)
        value, counts, gradients = _integrate(normals, margin, sd, count, seed, wants_gradient)
        if wants_gradient:
            # When the mean lies on a wall, moving the wall changes only the rays that graze it, and a finite sample
            # has none. The gradient is continuous, so take it from both sides.
            grazed = margin.abs() < GRAZING_DISTANCE * sd
            if (some := grazed.any(-1) & (value > 0)).any():
                shift, more = (
                    (GRAZING_SHIFT * sd * grazed)[some],
                    counts[some].clamp_min(2**15) if count is None else counts[some],
                )
                sides = [
                    _integrate(normals[some], margin[some] + s, sd[some], more, seed, True)[2] for s in (shift, -shift)
                ]
                for own, first, second in zip(gradients, *sides, strict=True):
                    own[some] = (first + second) / 2
            ctx.save_for_backward(*gradients, normals, margin)
        ctx.mark_non_differentiable(counts)
        return value, counts

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        by_normals, by_margin = ctx.saved_tensors[:2]
        return upstream[:, None, None] * by_normals, upstream[:, None] * by_margin, None, None


def _integrate(
    normals: Tensor, margin: Tensor, sd: Tensor, count: int | Tensor | None, seed: int, wants_gradient: bool
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    members = len(normals)
    possible = (margin >= -38 * sd).all(-1)  # beyond that, or without variance, a missed limit is certain
    near = (margin < NEGLIGIBLE_DISTANCE * sd) & possible.unsqueeze(-1)
    inverse_margin = torch.where(near, 1 / torch.where(margin.abs() > 1e-12 * sd, margin, 1e-12 * sd), 0.0)
    scaled = normals * inverse_margin.unsqueeze(-1)
    # Columns of zeros, as in a batch of mixed rank, are no dimensions of the sphere.
    live = (normals.abs().amax(-2) > 0).to(normals)
    counts = torch.as_tensor(FIRST_COUNT if count is None else count, device=margin.device).expand(members).clone()
    by_scaled = torch.zeros_like(scaled) if wants_gradient else None
    total, outside = margin.new_zeros(members), (inverse_margin < 0).any(-1)
    # Only a mean outside the limits has walls to enter by, which double the work. So those members go apart.
    for running in outside.argsort(stable=True).split([members - (apart := int(outside.sum())), apart]):
        mass = margin.new_zeros(len(running), 0)
        # In stages, so that members that have had their directions cost nothing more.
        while len(running):
            lines = range(mass.shape[-1], int(counts[running].min()))
            found, gradient = sweep(
                scaled[running], inverse_margin[running], live[running], lines, seed, wants_gradient
            )
            mass = torch.cat([mass, found], -1) if lines.start else found
            total[running] = mass.sum(-1)
            if by_scaled is not None:
                by_scaled.index_add_(0, running, gradient)
            if count is None and lines.stop < MAX_COUNT:
                counts[running] *= 1 + is_imprecise(mass)
            unfinished = (counts[running] > lines.stop).nonzero().squeeze(-1)
            running, mass = running[unfinished], mass[unfinished]

    value = total / counts * possible
    if by_scaled is None:
        return value, counts, ()
    by_normals = by_scaled * (inverse_margin / (2 * counts.unsqueeze(-1))).unsqueeze(-1)
    return value, counts, (by_normals, -(by_normals * scaled).sum(-1))


def is_imprecise(mass: Tensor) -> Tensor:
    """Judge the error from consecutive blocks. The whole Sobol sequence is more even, so this errs on the safe side."""
    spread, value = torch.std_mean(mass.view(len(mass), _ERROR_BLOCKS, -1).mean(-1), -1)
    allowed = torch.where(value < 0.88, 1.4e-3, (0.05 * (1 - value)).clamp(2e-5, 7e-4))
    return spread > allowed * math.sqrt(_ERROR_BLOCKS)
