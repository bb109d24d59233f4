"""The probability that a Gaussian vector lies in a convex set, by spherical-radial decomposition.

A line `mean + r * root @ v` meets the set `g <= 0` in one interval of `r`, whose ends a root search finds. An end moves
with any parameter as `dr = -dg / (dg/dr)`, so the gradient needs no derivative of the search.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from ..inputs import as_integer, broadcast_shape
from .derivatives import to_first_order
from .line_search import first_positive, lowest
from .sequences import normal_directions
from .srd import FIRST_COUNT, GRAZING_DISTANCE, GRAZING_SHIFT, MAX_COUNT, as_gaussian, is_imprecise

_ENTRIES = 2**20  # of the points in one call to g
_KEPT_ENTRIES = 2**24  # in the graph; beyond them, the backward pass calls g again


def srd_convex_probability(
    g: Callable[[Tensor], Tensor], mean: Any, root: Any, *, num_directions: int | None = None, seed: int = 0
) -> Tensor:
    """`P(g(mean + root @ w) <= 0)` for standard normal `w` and a convex function `g`.

    First derivatives flow to `mean`, `root` and any tensor that `g` uses. The mean may lie outside the set, although a
    small set far from it is then met by few lines. For limits on single entries, `srd_probability` is much faster.

    Args:
        g: Maps `draws x ... x q` vectors, in the inputs' dtype, to `draws x ...` values. With one more dimension at the
            end, it gives several conditions that must all hold. It need not be smooth.
        mean: `... x q`.
        root: `... x q x k`, with `root @ root.mT` the covariance.
        num_directions: How many lines to sample. By default, as many as for the precision of `srd_probability`.
        seed: The same seed gives the same directions.

    Returns:
        The probabilities, with the broadcast batch shape.

    Example:
        >>> radius = torch.tensor(2.0, requires_grad=True)
        >>> inside = srd_convex_probability(lambda xi: xi.norm(dim=-1) - radius, torch.zeros(2), torch.eye(2))
        >>> inside.backward()
        >>> round(inside.item(), 3), round(radius.grad.item(), 3)  # 1 - exp(-2) and 2 exp(-2)
        (0.865, 0.271)
    """
    if not callable(g):
        raise ValueError(f"g is a {type(g).__name__}; expected a function, such as lambda xi: xi.norm(dim=-1) - 1.")
    mean, root, dtype = as_gaussian(mean, root)
    count = None if num_directions is None else as_integer(num_directions, "num_directions", 1)
    lines = _Lines(g, mean, root, dtype, as_integer(seed, "seed"))
    with torch.no_grad():
        ends, counts, value = lines.integrate(count, 0.0)
    if not lines.centre.requires_grad:
        return value.to(dtype)
    change = lines.first_order_change(ends, counts)
    # As in `srd_probability`: on the boundary only grazing lines move, so the gradient is taken from both sides.
    spread = lines.spread()
    if (grazed := lines.centre.abs() < GRAZING_DISTANCE * spread).any():
        with torch.no_grad():
            sides = [lines.integrate(count or 2**15, s * GRAZING_SHIFT * spread * grazed)[:2] for s in (1, -1)]
        change = torch.stack([lines.first_order_change(*side) for side in sides]).mean(0).where(grazed, change)
    return (value + to_first_order(change)).to(dtype)


class _Lines:
    """Lines through the mean. A tensor of places on them is `2 x lines x ...`: forward, then backward."""

    def __init__(
        self, g: Callable[[Tensor], Tensor], mean: Tensor, root: Tensor, dtype: torch.dtype, seed: int
    ) -> None:
        self._g, self._dtype, self._seed = g, dtype, seed
        self._root = root if root.shape[-1] else torch.nn.functional.pad(root, (0, 1))
        shape = broadcast_shape(mean=mean.shape, root_rows=root.shape[:-1])
        if not shape.numel():
            raise ValueError(f"mean and root give vectors of shape {tuple(shape)}; expected at least one entry.")
        probe = g(mean.detach().expand(1, *shape).to(dtype, copy=True))
        if isinstance(probe, Tensor) and len(shape) == 1 and probe.ndim == 1 and len(probe) > 1:
            shape = torch.Size([len(probe), *shape])  # the batch is in g's own parameters
        self._mean, self._batch_shape = mean.expand(shape), shape[:-1]
        self.centre = self._call(self._mean.expand(2, *shape))[0]
        # Columns of zeros, as in a batch of mixed rank, are no dimensions of the sphere.
        self._live = (self._root.detach().abs().amax(-2) > 0).to(root).expand(*self._batch_shape, -1)
        self._half_dof = self._live.sum(-1).clamp_min(1) / 2
        self._size = min(FIRST_COUNT, 2 ** max(4, (_ENTRIES // shape.numel()).bit_length() - 2))

    def _call(self, points: Tensor) -> Tensor:
        value, expected = self._g(points.to(self._dtype).contiguous()), points.shape[:-1]
        if not isinstance(value, Tensor) or value.shape[: len(expected)] != expected or value.ndim > points.ndim:
            found = f"shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
            raise ValueError(
                f"g returned {found} for vectors of shape {tuple(points.shape)}; expected a tensor of shape "
                f"{tuple(expected)}. Reduce over the last dimension alone, as in xi.square().sum(-1) - 1."
            )
        if not value.is_floating_point():
            raise ValueError(f"g returned {value.dtype}; expected real values that are at most 0 inside the set.")
        if value.isnan().any():
            raise ValueError("g returned NaN; expected a number for every vector. Return inf where it is undefined.")
        return (value if value.ndim == len(expected) else value.amax(-1)).double()

    def _steps(self, start: int, size: int) -> Tensor:
        """`size x ... x q`: what a unit of `r` adds to the vector on each line."""
        offset, rank = start % FIRST_COUNT, self._root.shape[-1]
        directions = normal_directions(FIRST_COUNT, rank, self._seed, start - offset, self._root.device)
        directions = directions[offset : offset + size].T
        length = (self._live @ directions.square()).sqrt().clamp_min(1e-150).unsqueeze(-2)
        return (self._root @ directions / length).movedim(-1, 0).contiguous()

    def _along(self, steps: Tensor, places: Tensor) -> Tensor:
        points = torch.addcmul(self._mean, places.unsqueeze(-1), steps)
        return self._call(points.reshape(-1, *self._mean.shape)).view(places.shape)

    def integrate(self, count: int | None, offset: Tensor | float) -> tuple[Tensor, Tensor, Tensor]:
        """The ends of each line's interval in `g <= offset` (NaN if they do not move), the counts, and the mass."""
        counts = torch.full(self._batch_shape, count or FIRST_COUNT, device=self._mean.device)
        found, masses, done, most = [], [], 0, count or FIRST_COUNT
        while done < most:
            size = min(self._size, most - done)
            ends, mass = self._intersect(self._steps(done, size), offset)
            counted = torch.arange(done, done + size, device=counts.device).view(-1, *[1] * counts.ndim) < counts
            found.append(ends.where(counted, math.nan))
            masses.append(mass * counted)
            done += size
            if count is None and done == most < MAX_COUNT:
                is_rough = is_imprecise(torch.cat(masses).view(done, -1).T.contiguous()).view_as(counts)
                counts = counts * (1 + (is_rough & (counts == done)))
                most = int(counts.max())
        return torch.cat(found, 1), counts, torch.cat(masses).sum(0) / counts

    def _intersect(self, steps: Tensor, offset: Tensor | float) -> tuple[Tensor, Tensor]:
        def excess(places: Tensor) -> Tensor:
            return self._along(steps, places) - offset

        reach = ((2 * self._half_dof).sqrt() + 7.5).expand(steps.shape[:-1])  # the radius exceeds it once in 1e12
        outer = torch.stack([reach, -reach])
        outer_value, inner, value = excess(outer), torch.zeros_like(reach), (self.centre - offset).expand_as(reach)
        if (is_outside := value > 0).any():
            if (is_outside & (outer_value <= 0).all(0)).any():
                raise ValueError(
                    "g is positive at the mean, but not on either side of it, so it is not convex. For the outside of "
                    "a convex set, take 1 minus the probability of the inside."
                )
            place, least = lowest(excess, reach, is_outside)
            inner, value = place.where(is_outside, inner), least.where(is_outside, value)
        tolerance = 1e-10 if self._dtype == torch.float64 else 1e-5
        ends = first_positive(excess, inner.expand_as(outer), value.expand_as(outer), outer, outer_value, tolerance)
        # A line is two rays, so the distribution of r is symmetric, with half the chi mass on each side.
        below = ends.sign() * torch.special.gammainc(self._half_dof, ends.square() / 2).where(outer_value > 0, 1.0) / 2
        return ends.where((value <= 0) & (outer_value > 0), math.nan), (below[0] - below[1]) * (value <= 0)

    def first_order_change(self, ends: Tensor, counts: Tensor) -> Tensor:
        """Zero, with the derivative of the mass between these ends."""
        recompute = ends.numel() * self._mean.shape[-1] > _KEPT_ENTRIES
        total = torch.zeros_like(self._half_dof)
        for number, part in enumerate(ends.split(self._size, 1)):
            places, start = part.nan_to_num(0.0).requires_grad_(), number * self._size

            def values(places: Tensor, start: int = start) -> Tensor:
                return self._along(self._steps(start, places.shape[1]), places)

            at_ends = values(places)
            (slope,) = torch.autograd.grad(at_ends.sum(), places, retain_graph=not recompute, materialize_grads=True)
            places = places.detach()
            if recompute:
                at_ends = checkpoint(values, places, use_reentrant=False, preserve_rng_state=False)
            half_dof, half_square = self._half_dof, places.square() / 2
            density = (torch.xlogy(half_dof - 0.5, half_square) - half_square - half_dof.lgamma()).exp() / math.sqrt(2)
            moves = ~part.isnan() & at_ends.isfinite() & (slope.abs() > 0)
            at_ends = at_ends.where(moves, 0.0)
            total = total - ((density / slope.abs()).where(moves, 0.0) * (at_ends - at_ends.detach())).sum((0, 1))
        return total / counts

    def spread(self) -> Tensor:
        """The standard deviation of g's linear part at the mean."""
        point = self._mean.detach().unsqueeze(0).requires_grad_()
        (gradient,) = torch.autograd.grad(self._call(point).sum(), point, materialize_grads=True)
        return torch.linalg.vector_norm(gradient[0].unsqueeze(-2) @ self._root.detach(), dim=(-2, -1)).nan_to_num(0.0)
