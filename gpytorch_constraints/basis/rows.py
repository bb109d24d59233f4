"""Shapes as one-sided linear rows on the coefficients.

The rows depend on the basis and the shapes alone, so they are built once. The limits are evaluated at each use, since
they may hold trainable tensors or functions.
"""

import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from .. import shapes as sh
from ..errors import InfeasibleConstraintError
from ..inputs import as_points
from ..limits import derivative_limits, expand_limit, limit_at, linear_limits
from . import splines
from .bases import BSplineBasis
from .features import check_domain, features
from .groups import by_group, joined
from .interpolation import check_additive, interpolant
from .splines import Axis, Interval

PLAIN = -1
_SIGNS = {"lower": -1.0, "upper": 1.0}
_MOST_ENTRIES = 2**28


class Units(NamedTuple):
    """What a limit needs of the model: a function is called in `dtype`, and coefficients leave out `offset`."""

    batch_shape: torch.Size
    dtype: torch.dtype
    offset: Tensor


class _Piece(NamedTuple):
    """One side of a shape, within one block. `scale` converts a limit to the units of the rows, which are f's."""

    block: int
    matrix: np.ndarray
    scale: np.ndarray
    bound: int
    values: np.ndarray | None  # the same rows for the interpolant of a limit that is a function


class Rows:
    """`matrix @ coefficients <= limits`, apart from rows whose `bound` is not PLAIN.

    Those with one `bound` say together that the sum over blocks of the largest `row @ coefficients - limit` in each
    block is at most 0. That is a bound on a sum of blocks.

    Attributes:
        blocks: For each block, in the order of the coefficients, the rows that involve it alone.
        coupling: Full-width rows, which come last.
        bound: For each row, PLAIN or the number of its bound on a sum.
        owner: For each row, the position of its block; a coupling row's is -1.
    """

    def __init__(self, basis: BSplineBasis, shapes: Sequence[sh.Shape], device: torch.device) -> None:
        self._basis, self._device, self._groups = basis, device, basis._on(device)
        order = [block for group in self._groups for block in group.blocks]
        self._inputs = [basis._blocks[block] if basis._blocks else () for block in order]
        self._home = {number: block for block, inputs in enumerate(self._inputs) for number in inputs}
        self._pieces: list[_Piece] = []
        self._sources: list[Callable[[Units], Tensor]] = []  # each gives the limits of some pieces, in order
        self._coupling: list[tuple[Tensor, Callable[[Units], Tensor]]] = []
        self._num_bounds = 0
        self._check_size(shapes)
        for shape in shapes:
            sh.select(shape, "output", 1)
            if isinstance(shape, sh.LinearInequality):
                self._add_linear(shape)
            else:
                self._add_continuous(shape)
        self._assemble()

    def _own(self, array: np.ndarray) -> Tensor:
        return torch.from_numpy(array).to(self._device)

    def _region(self, shape: sh.Shape) -> np.ndarray:
        count = len(self._basis._axes)
        region = np.array([[-math.inf] * count, [math.inf] * count] if shape.region is None else shape.region)
        if region.shape[1] != count:
            raise ValueError(
                f"{_name(shape)}'s region covers {region.shape[1]} input(s), but there are {count}; expected 2 x "
                f"{count}, with the lower limits in the first row and the upper limits in the second."
            )
        return region

    def _intervals(self, shape: sh.Shape) -> dict[int, Interval]:
        """Where the shape applies, for the active inputs in which that is not everywhere."""
        if shape.region is None:
            return {}
        region, intervals = self._region(shape), {}
        for number in self._home:
            axis, (start, end) = self._basis._axes[number], region[:, number]
            intervals[number] = splines.snapped(axis, (start, end))
            if max(start - axis.span[1], axis.span[0] - end) > 1e-6 * (axis.span[1] - axis.span[0]):
                raise ValueError(
                    f"{_name(shape)}'s region {shape.region} lies outside the basis's domain in input {number}, which "
                    f"is {axis.span}. Make them overlap."
                )
        return intervals

    def _add_continuous(self, shape: sh.Shape) -> None:
        order, *limits = derivative_limits(shape)
        intervals = self._intervals(shape)
        dims = sh.select(shape, "dim", len(self._basis._axes)) if order else ()
        places: list[tuple[int, int]] = [(self._home[dim], dim) for dim in dims if dim in self._home]
        places = places if order else [(block, -1) for block in range(len(self._inputs))]
        for (side, sign), limit in zip(_SIGNS.items(), limits, strict=True):
            if limit is None or (isinstance(limit, float) and math.isinf(limit)):
                continue
            name, bound = f"{_name(shape)}'s {side}", PLAIN
            if not order and len(places) > 1:
                bound, self._num_bounds = self._num_bounds, self._num_bounds + 1
            pieces = []
            for block, dim in places:
                key = self._key(block, intervals), self._inputs[block].index(dim) if order else -1, order
                matrix, scale, values = _block_rows(*key, callable(limit))
                pieces.append(_Piece(block, sign * matrix, sign * scale, bound, values))
            if order and len(places) < len(dims):
                self._sources.append(functools.partial(self._check_inactive, limit, name, sign, intervals))
            if pieces:
                self._pieces += pieces
                self._sources.append(self._source(limit, name, sign, order, pieces, intervals))

    def _check_size(self, shapes: Sequence[sh.Shape]) -> None:
        """Each side of a shape has about one row for each function in its region. Nothing is built to count them."""
        entries, axes = 0, self._basis._axes
        for shape in (shape for shape in shapes if not isinstance(shape, sh.LinearInequality)):
            order, *limits = derivative_limits(shape)
            dims = sh.select(shape, "dim", len(axes)) if order else ()
            blocks = [self._home[dim] for dim in dims if dim in self._home] if order else range(len(self._inputs))
            intervals, sides = self._intervals(shape), sum(limit is not None for limit in limits)
            for block in blocks:
                entries += sides * math.prod(a.size * a.within(span).size for a, span in self._key(block, intervals))
        if entries > _MOST_ENTRIES:
            raise ValueError(
                f"The rows of these shapes on {self._basis.num_functions:,} basis functions would not fit in memory. "
                "Use fewer knots, or smaller blocks."
            )

    def _key(self, block: int, intervals: dict[int, Interval]) -> tuple[tuple[Axis, Interval], ...]:
        axes = self._basis._axes
        return tuple((axes[i], intervals.get(i, axes[i].span)) for i in self._inputs[block])

    def _source(
        self, limit: sh.Limit, name: str, sign: float, order: int, pieces: list[_Piece], intervals: dict[int, Interval]
    ) -> Callable[[Units], Tensor]:
        if callable(limit):
            return functools.partial(self._varying_limits, limit, name, sign, order, pieces, intervals)
        # The first block carries the whole of a constant bound, as it does the constant of the mean.
        scales = [piece.scale * bool(order or piece.block == 0) for piece in pieces]
        return functools.partial(self._constant_limits, limit, name, order, self._own(np.concatenate(scales)))

    def _constant_limits(self, limit: sh.Limit, name: str, order: int, scales: Tensor, units: Units) -> Tensor:
        if isinstance(limit, float) and order:
            return limit * scales
        value = torch.as_tensor(limit, dtype=torch.float64, device=self._device)
        expand_limit(value, units.batch_shape, name)
        value = (value if order else value - units.offset).unsqueeze(-1)
        return torch.where(value.isinf(), math.inf, value.nan_to_num(0.0, 0.0, 0.0) * scales)

    def _interpolate(self, limit: sh.Limit, name: str, sign: float, units: Units) -> list[Tensor]:
        """The coefficients of a limit's interpolant, block by block."""
        function = functools.partial(limit_at, limit, name, dtype=units.dtype, batch_shape=units.batch_shape)
        coefficients = interpolant(function, self._basis, self._device)
        is_local = len(self._inputs) == 1 and max(self._basis.degrees) == 1
        if not (coefficients.isfinite() | (is_local & (coefficients == sign * math.inf))).all():
            raise ValueError(
                f"{name}(x) is infinite at some knots, so it has no interpolant. Expected finite values; to limit only "
                "part of the domain, give the shape a region."
            )
        check_additive(function, self._basis, f"{name}(x)", units.dtype, self._device)
        return [block for part in by_group(self._groups, coefficients) for block in part.unbind(-2)]

    def _tightest(self, parts: list[Tensor], sign: float, intervals: dict[int, Interval]) -> Tensor:
        """`... x blocks`: the tightest value in the region of each block's part of a limit."""
        rows = (self._own(_block_rows(self._key(block, intervals), -1, 0, False)[0]) for block in range(len(parts)))
        return sign * torch.stack([(sign * part @ own.T).amin(-1) for part, own in zip(parts, rows, strict=True)], -1)

    def _varying_limits(
        self,
        limit: sh.Limit,
        name: str,
        sign: float,
        order: int,
        pieces: list[_Piece],
        intervals: dict[int, Interval],
        units: Units,
    ) -> Tensor:
        parts, limits = self._interpolate(limit, name, sign, units), []
        tightest = self._tightest(parts, sign, intervals) if order and len(parts) > 1 else None
        for piece in pieces:
            assert piece.values is not None
            own, rows = parts[piece.block], self._own(piece.values).T
            values = own.nan_to_num(0.0, 0.0, 0.0) @ rows
            if tightest is not None:  # a slope in one block must respect the limit wherever the other blocks are
                values = values + (tightest.sum(-1) - tightest[..., piece.block]).unsqueeze(-1)
            elif not order and piece.block == 0:
                values = values - units.offset.unsqueeze(-1)
            limits.append((values * self._own(piece.scale)).where(own.isinf().double() @ rows.abs() == 0, math.inf))
        return joined(limits)

    def _check_inactive(
        self, limit: sh.Limit, name: str, sign: float, intervals: dict[int, Interval], units: Units
    ) -> Tensor:
        """The slope in an inactive input is 0. That makes no row, and either holds or does not."""
        if callable(limit):
            limit = self._tightest(self._interpolate(limit, name, sign, units), sign, intervals).sum(-1)
        excess = -sign * torch.as_tensor(limit, dtype=torch.float64, device=self._device).detach()
        if (excess > 0).any():
            raise InfeasibleConstraintError(
                f"{name} rules out a slope of 0 in an input that is in no block. Put that input in a block.", excess
            )
        return excess.new_zeros(0)

    def _add_linear(self, shape: sh.LinearInequality) -> None:
        name = "LinearInequality's points"
        points = as_points(shape.points.detach().to(self._device), name, len(self._basis._axes))
        check_domain(self._groups, points, name)
        points, weights = points.double(), shape.matrix.detach().to(self._device, torch.float64)
        region = self._own(self._region(shape))
        matrix = weights @ features(self._groups, points).dense()
        size = weights.abs().amax(-1).clamp_min(1e-300)
        linear_limits(shape, points, region)  # raises now if the region leaves no row
        for position, (side, sign) in enumerate(_SIGNS.items()):
            if getattr(shape, side) is not None:
                source = functools.partial(
                    _linear_limits, shape, points, region, position, weights.sum(-1), sign / size
                )
                self._coupling.append((matrix * (sign / size).unsqueeze(-1), source))

    def _assemble(self) -> None:
        sizes = [math.prod(self._basis._axes[i].size for i in inputs) for inputs in self._inputs]
        matrices: list[list[np.ndarray]] = [[np.zeros((0, size))] for size in sizes]
        for piece in self._pieces:
            matrices[piece.block].append(piece.matrix)
        self.blocks = [self._own(np.concatenate(own)) for own in matrices]
        self.coupling = torch.cat([self._own(np.zeros((0, sum(sizes)))), *(matrix for matrix, _ in self._coupling)])
        counts = [len(piece.matrix) for piece in self._pieces] + [len(self.coupling)]
        owner = np.repeat([piece.block for piece in self._pieces] + [len(sizes)], counts)
        order = owner.argsort(kind="stable")
        self._order, self.owner = self._own(order), self._own(np.where(owner < len(sizes), owner, -1)[order])
        self.bound = self._own(np.repeat([piece.bound for piece in self._pieces] + [PLAIN], counts)[order])
        self.num_bounds = self._num_bounds
        self._pieces = []

    def __len__(self) -> int:
        return len(self.bound)

    def limits(self, units: Units) -> Tensor:
        """`... x rows`; infinite where a row has no limit."""
        parts = [source(units) for source in itertools.chain(self._sources, (source for _, source in self._coupling))]
        return joined([units.offset.new_zeros(0), *parts])[..., self._order]

    def by_block(self, coefficients: Tensor, dim: int = -1) -> Iterator[tuple[Tensor, Tensor]]:
        """Each block's rows, with its part of a dimension of coefficients."""
        return zip(self.blocks, coefficients.split([rows.shape[-1] for rows in self.blocks], dim), strict=True)

    def times(self, columns: Tensor) -> Tensor:
        """All rows, applied to `... x M x c` coefficients."""
        return torch.cat([*(rows @ part for rows, part in self.by_block(columns, -2)), self.coupling @ columns], -2)

    def in_coordinates(self, centre: Tensor, root: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
        """The rows and limits for u, where the coefficients are `centre + root @ u`."""
        return self.times(root), limits - self.times(centre.unsqueeze(-1)).squeeze(-1)


@functools.lru_cache(maxsize=8)  # blocks of one shape come in runs
def _block_rows(
    axes: tuple[tuple[Axis, Interval], ...], position: int, order: int, varying: bool
) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
    """The rows for a derivative along one position of a block, their scales, and the rows for a varying limit."""
    rows = values = np.ones((1, 1))
    scale = np.ones(1)
    for at, (axis, interval) in enumerate(axes):
        own = plain = splines.control_rows(axis, order if at == position else 0, interval)
        size = np.ones(len(own))
        if at == position:
            own, plain = splines.slope_and_value_rows(axis, interval) if varying else (own, plain)
            size = abs(own).max(-1)
        rows, scale = np.kron(rows, own / size[:, None]), np.outer(scale, 1 / size).ravel()
        values = np.kron(values, plain) if varying else values
    return rows, scale, values if varying else None


def _linear_limits(
    shape: sh.LinearInequality, points: Tensor, region: Tensor, side: int, totals: Tensor, scale: Tensor, units: Units
) -> Tensor:
    limit = linear_limits(shape, points, region)[side]
    expand_limit(limit, (*units.batch_shape, len(totals)), "LinearInequality's limit")
    return (limit - units.offset.unsqueeze(-1) * totals) * scale


def _name(shape: sh.Shape) -> str:
    return type(shape).__name__
