"""What a basis model predicts: the Gaussian posterior, truncated to the functions that have the shapes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..inputs import as_fraction, as_integer, as_tensor
from ..numerics.sequences import sobol_points
from ..shapes import Bounded, Shape
from . import splines
from .data import Data
from .features import chunks, entries_per_row, spline_values
from .groups import Group, by_group, joined, kronecker
from .solution import Solution


class ConstrainedPosterior:
    """The posterior at q points, given the data and the shapes. Summaries are `... x q`.

    It is not Gaussian, so the mean plus two standard deviations is no band: use `confidence_region`. The mode solves
    a quadratic program. The other summaries come from draws of the coefficients, which the model makes when they are
    first needed and then keeps, so they agree from call to call and from point to point.

    The mode is differentiable in x, the data, the hyperparameters and the limits. The other summaries, and `rsample`,
    are differentiable in x alone.
    """

    def __init__(
        self, solution: Solution, mode: Tensor, x: Tensor, data: Data, noise: Tensor | None, shapes: Sequence[Shape]
    ) -> None:
        self._solution, self._mode, self._x, self._noise = solution, mode, x, noise
        self._groups, self._offset, self._dtype = data.groups, data.offset.unsqueeze(-1), data.x.dtype
        self._bounds = constant_bounds(shapes)
        self._is_gaussian = not len(solution.problem.rows)

    @property
    def batch_shape(self) -> torch.Size:
        return torch.Size(np.broadcast_shapes(self._mode.shape[:-1], self._x.shape[:-2]))

    @property
    def event_shape(self) -> torch.Size:
        return self._x.shape[-2:-1]

    @property
    def mode(self) -> Tensor:
        """The most probable function. It has the shapes, and takes no sampling."""
        return self._in_units(spline_values(self._groups, self._x, self._mode)).to(self._dtype)

    @property
    def mean(self) -> Tensor:
        """It has the shapes too."""
        coefficients = self._mode.detach() if self._is_gaussian else self._solution.draws().mean(-2)
        return self._in_units(spline_values(self._groups, self._x, coefficients)).to(self._dtype)

    @property
    def variance(self) -> Tensor:
        """Pointwise, with the observation noise if that was asked for."""
        return self._variance().to(self._dtype)

    @property
    def stddev(self) -> Tensor:
        """The root of `variance`."""
        return self._stddev().to(self._dtype)

    def quantile(self, q: Any) -> Tensor:
        """Pointwise quantiles, `q.shape x ... x points`. Without noise they keep bounds and monotonicity."""
        levels = as_tensor(q, "q").detach()
        if not ((levels > 0) & (levels < 1)).all() or not levels.numel():
            raise ValueError(f"q is {q!r}; expected numbers strictly between 0 and 1, such as 0.025.")
        if self._is_gaussian:
            scores = torch.special.ndtri(levels.to(self._offset)).view(-1, *[1] * (len(self.batch_shape) + 1))
            values = self._in_units(spline_values(self._groups, self._x, self._mode.detach())) + scores * self._stddev()
        else:
            values = self._over_draws(self._solution.draws(), functools.partial(self._quantiles, levels.flatten()))
        return values.reshape(*levels.shape, *values.shape[1:]).to(self._dtype)

    def confidence_region(self, coverage: float = 0.95) -> tuple[Tensor, Tensor]:
        """The pointwise band between two quantiles, with equal probability beyond each."""
        tail = (1 - as_fraction(coverage, "coverage", 0.95)) / 2
        lower, upper = self.quantile([tail, 1 - tail])
        return lower, upper

    def rsample(self, sample_shape: Any = ()) -> Tensor:
        """Fresh draws, `sample_shape x ... x q`, which follow `torch.manual_seed`. Their gradients are in x alone.

        A draw is one function, so points in a batch of x that share a batch member of the model share their draws.
        """
        sizes = sample_shape if isinstance(sample_shape, Sequence) else (sample_shape,)
        shape = torch.Size(as_integer(size, "A size in sample_shape") for size in sizes)
        values = self._values(self._solution.sample(max(1, shape.numel())))[: shape.numel()]
        if self._noise is not None:
            values = values + self._noise.detach().sqrt() * torch.randn_like(values)
        return values.reshape(*shape, *values.shape[1:]).to(self._dtype)

    def sample(self, sample_shape: Any = ()) -> Tensor:
        """Like `rsample`, without gradients."""
        with torch.no_grad():
            return self.rsample(sample_shape)

    def __repr__(self) -> str:
        return f"ConstrainedPosterior(batch_shape={tuple(self.batch_shape)}, points={self.event_shape[0]})"

    def _in_units(self, values: Tensor, offset: Tensor | None = None) -> Tensor:
        """Add the offset, and remove the rounding by which a value on a bound may cross it. Gradients are kept."""
        values = values + (self._offset if offset is None else offset)
        if self._bounds == (-math.inf, math.inf):
            return values
        inside = values.detach().clamp(*self._bounds)
        return inside + (values - values.detach()) if values.requires_grad else inside

    def _over_draws(self, draws: Tensor, summary: Callable[[Tensor, slice], Tensor]) -> Tensor:
        """Apply `summary` to the `... x points x N` values of `... x N x M` draws, a few points at a time."""
        cost = self.batch_shape.numel() * max(draws.shape[-2:])
        return joined(
            [
                summary(self._in_units(_product(part.dense(), draws.mT), self._offset.unsqueeze(-1)), rows)
                for rows, part in chunks(self._groups, self._x, cost)
            ]
        )

    def _values(self, draws: Tensor) -> Tensor:
        """`N x ... x q`."""
        return self._over_draws(draws, lambda values, _: values.movedim(-1, 0))

    def _variance(self) -> Tensor:
        parts = []
        for _, part in chunks(self._groups, self._x, self.batch_shape.numel() * self._mode.shape[-1]):
            rows = part.dense()
            root = (
                self._solution.fixed_gaussian.root_of(rows)
                if self._is_gaussian
                else _product(rows, self._solution.root_of_draws)
            )
            parts.append(root.square().sum(-1))
        variance = joined(parts)
        variance = variance.expand(self.batch_shape + self.event_shape)
        return variance if self._noise is None else variance + self._noise.detach()

    def _stddev(self) -> Tensor:
        return self._variance().clamp_min(1e-300).sqrt()

    def _quantiles(self, levels: Tensor, values: Tensor, rows: slice) -> Tensor:
        count = values.shape[-1]
        if self._noise is not None:  # stratified, and the same at every point, so that the bands are smooth
            normals = torch.special.ndtri(sobol_points(count, 1, self._solution.seed)[:, 0]).to(values.device)
            sd = self._noise.detach().sqrt().expand(*self._noise.shape[:-1], self._x.shape[-2])
            values = values + sd[..., rows, None] * normals
        # On a CPU, NumPy sorts twenty times faster.
        is_plain = values.is_cpu and not values.requires_grad
        ordered = torch.from_numpy(np.sort(values.numpy())) if is_plain else values.sort().values
        ranks = [min(max(level * (count + 1) - 1, 0), count - 1) for level in levels.tolist()]
        return torch.stack(
            [ordered[..., math.floor(rank)].lerp(ordered[..., math.ceil(rank)], rank % 1) for rank in ranks]
        )


def _product(features: Tensor, draws: Tensor) -> Tensor:
    """A matrix product that never copies the draws for each batch member of x."""
    return torch.einsum("...qm,...mn->...qn", features, draws)


def constant_bounds(shapes: Sequence[Shape]) -> tuple[float, float]:
    """The tightest numbers that bound the function everywhere."""
    whole = [shape for shape in shapes if isinstance(shape, Bounded) and shape.region is None]
    return (
        max((shape.lower for shape in whole if isinstance(shape.lower, float)), default=-math.inf),
        min((shape.upper for shape in whole if isinstance(shape.upper, float)), default=math.inf),
    )


def centred_blocks(groups: Sequence[Group], x: Tensor, coefficients: Tensor) -> Tensor:
    """`... x q x blocks`: each block's spline, less its average over the domain."""
    centred = []
    for group, own in zip(groups, by_group(groups, coefficients), strict=True):
        columns = zip(*group.axes, strict=True)
        factors = [
            torch.from_numpy(np.stack([splines.averages(axis) for axis in column]))[:, None] for column in columns
        ]
        weights = kronecker(factors).squeeze(-2).to(own) if factors else 1.0
        centred.append((own - (own * weights).sum(-1, keepdim=True)).flatten(-2))
    parts, counts = [], [entries_per_row(group) for group in groups]
    for _, part in chunks(groups, x, coefficients.shape[:-1].numel() * sum(counts)):
        terms = part.terms(joined(centred)).split(counts, -1)
        parts.append(
            joined([own.unflatten(-1, (len(g.blocks), -1)).sum(-1) for g, own in zip(groups, terms, strict=True)])
        )
    return joined(parts, -2)[..., np.argsort([block for group in groups for block in group.blocks]).tolist()]
