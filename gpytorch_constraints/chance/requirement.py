"""Shapes as rows: which derivative of which output must lie between which limits, and where."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from .. import shapes as sh
from ..inputs import as_points, check_ordered
from ..limits import derivative_limits, expand_limit, in_box, limit_at, linear_limits
from . import functionals
from .functionals import Functionals

_MAX_DOMAIN_INPUTS = 10
_MAX_ROWS = 10_000


class Layout(NamedTuple):
    """What the rows depend on in a model."""

    num_inputs: int
    num_outputs: int
    dtype: torch.dtype
    device: torch.device


@dataclass(frozen=True)
class Family:
    """The rows of one shape along one axis of one output: one row for each point of `box`."""

    shape: sh.Shape
    order: int
    axis: int
    output: int
    box: Tensor
    lower: sh.Limit
    upper: sh.Limit


class Rows(NamedTuple):
    """Some rows, each named by its family's number and its point, and sorted by family."""

    family: Tensor
    points: Tensor  # ... x q x d

    def take(self, index: Tensor) -> "Rows":
        return Rows(self.family[index], self.points[..., index, :])


class _Linear(NamedTuple):
    shape: sh.LinearInequality
    region: Tensor
    rows: Functionals


def join(parts: Sequence[Rows]) -> Rows:
    rows = Rows(torch.cat([part.family for part in parts]), torch.cat([part.points for part in parts], -2))
    return rows.take(rows.family.argsort(stable=True))


def union(*parts: Rows) -> Rows:
    """The distinct rows among some that have no batch."""
    rows = join(parts)
    table = torch.cat([rows.family.unsqueeze(-1), rows.points], -1).unique(dim=0)
    return Rows(table[:, 0].long(), table[:, 1:])


class Requirement:
    """Shapes and their place, checked against the number of inputs and outputs and held in float64 on one device.

    Wherever `linear` is true, the rows of each `LinearInequality` follow the given rows.
    """

    def __init__(
        self, shapes: Sequence[sh.Shape], domain: Tensor | None, points: Tensor | None, layout: Layout
    ) -> None:
        self.layout = layout
        num_inputs, num_outputs, self.dtype, self.device = layout
        self.points = None if points is None else as_points(self._own(points), "points", num_inputs)
        whole = self._own(torch.tensor([[-math.inf], [math.inf]], device="cpu")).expand(2, num_inputs)
        self.domain = whole if domain is None else self._box(domain, "domain", num_inputs)
        self.families: list[Family] = []
        self._linear: list[_Linear] = []
        for shape in shapes:
            region = whole if shape.region is None else self._box(shape.region, f"{_name(shape)}'s region", num_inputs)
            for output in sh.select(shape, "output", num_outputs):
                if isinstance(shape, sh.LinearInequality):
                    self._add_linear(shape, output, region)
                else:
                    order, lower, upper = derivative_limits(shape)
                    box = self._place(shape, region)
                    axes = sh.select(shape, "dim", num_inputs) if order else (0,)
                    self.families += [Family(shape, order, axis, output, box, lower, upper) for axis in axes]
        self.is_continuous = self.points is None and bool(self.families)
        count = sum(len(part.rows) for part in self._linear) + (0 if self.is_continuous else len(self.given().family))
        if count > _MAX_ROWS:
            raise ValueError(
                f"The shapes make {count:,} rows at these points, and their covariance would not fit; the limit is "
                f"{_MAX_ROWS:,}. Pass fewer points, or a domain, so that the points go where the risk is."
            )

    def _own(self, value: object) -> Tensor:
        return torch.as_tensor(value, dtype=torch.float64, device=self.device)

    def _box(self, value: object, name: str, num_inputs: int) -> Tensor:
        box = self._own(value)
        if box.shape[-1] != num_inputs:
            raise ValueError(
                f"{name} covers {box.shape[-1]} input(s), but there are {num_inputs}; expected 2 x {num_inputs}, with "
                "the lower limits in the first row and the upper limits in the second."
            )
        return box

    def _place(self, shape: sh.Shape, region: Tensor) -> Tensor:
        if self.points is not None:
            if not in_box(self.points, region).any():
                raise ValueError(f"{_name(shape)}'s region {shape.region} holds none of the points. Move one of them.")
            return region
        box = torch.stack([self.domain[0].maximum(region[0]), self.domain[1].minimum(region[1])])
        if not box.isfinite().all():
            raise ValueError(f"{_name(shape)} has no place to hold. Give ChanceConstraint a domain or points.")
        if (box[0] > box[1]).any():
            raise ValueError(
                f"{_name(shape)}'s region {shape.region} lies outside the domain {self.domain.tolist()}. Make them "
                "overlap."
            )
        if (free := int((box[0] < box[1]).sum())) > _MAX_DOMAIN_INPUTS:
            raise ValueError(
                f"The domain has {free} free inputs, too many to cover with points; the limit is {_MAX_DOMAIN_INPUTS}. "
                "Pass points instead, or pin inputs with a region whose limits are equal."
            )
        return box

    def _add_linear(self, shape: sh.LinearInequality, output: int, region: Tensor) -> None:
        points = as_points(self._own(shape.points).detach(), "LinearInequality's points", region.shape[-1])
        linear_limits(shape, points, region)  # it refuses a region that leaves no row
        rows = functionals.from_matrix(points, self._own(shape.matrix).detach(), output)
        self._linear.append(_Linear(shape, region, rows))

    def given(self) -> Rows:
        """The rows at the user's points."""
        parts = [self.rows(0, self.domain[:0])]
        if self.points is not None and self.families:
            inside = [in_box(self.points, family.box).reshape(-1, self.points.shape[-2]) for family in self.families]
            parts = [self.rows(number, self.points[..., mask.any(0), :]) for number, mask in enumerate(inside)]
        return join(parts)

    def rows(self, family: int, points: Tensor) -> Rows:
        return Rows(torch.full(points.shape[-2:-1], family, device=self.device), points)

    def _by_family(self, rows: Rows) -> list[tuple[int, Tensor]]:
        counts = rows.family.bincount(minlength=len(self.families)).tolist()
        parts = rows.points.split(counts, -2) if counts else ()
        return [(number, points) for number, points in enumerate(parts) if points.shape[-2]]

    def extent(self, family: Family) -> Tensor:
        """The stretch of the family's axis that its rows span."""
        if self.points is None:
            return family.box[:, family.axis]
        return torch.stack(self.points[..., family.axis].aminmax())

    def functionals(self, rows: Rows, steps: Tensor | Sequence[Tensor], *, linear: bool) -> Functionals:
        """The rows as linear maps. `steps` has each family's finite-difference step."""
        parts = []
        for number, points in self._by_family(rows):
            family = self.families[number]
            parts.append(
                functionals.derivatives(
                    points, family.order, family.axis, family.output, steps[number], self.extent(family)
                )
            )
        return functionals.concatenate(parts + [part.rows for part in self._linear if linear])

    def limits(self, rows: Rows, batch_shape: torch.Size, *, linear: bool) -> tuple[Tensor, Tensor]:
        """The lower and upper limit of each row, `batch_shape x q`."""
        parts = []
        for number, points in self._by_family(rows):
            family = self.families[number]
            lower = self._limit(family, "lower", -math.inf, points, batch_shape)
            upper = self._limit(family, "upper", math.inf, points, batch_shape)
            if callable(family.lower) or callable(family.upper):
                check_ordered(lower, upper, f"At the constraint points, {_name(family.shape)}")
            if points.ndim > 2:  # in a batch of points, a row may be in the region for some members only
                inside = in_box(points, family.box)
                lower, upper = lower.where(inside, -math.inf), upper.where(inside, math.inf)
            parts.append((lower, upper))
        for shape, region, part in self._linear if linear else ():
            sides = linear_limits(shape, part.sites, region)  # afresh, since a limit may be learnt
            lower, upper = (expand_limit(side, (*batch_shape, len(part)), "LinearInequality's limit") for side in sides)
            parts.append((lower, upper))
        return torch.cat([lower for lower, _ in parts], -1), torch.cat([upper for _, upper in parts], -1)

    def _limit(self, family: Family, side: str, default: float, points: Tensor, batch_shape: torch.Size) -> Tensor:
        limit, name = getattr(family, side), f"{_name(family.shape)}'s {side}"
        return limit_at(default if limit is None else limit, name, points, self.dtype, batch_shape)


def _name(shape: sh.Shape) -> str:
    return type(shape).__name__
