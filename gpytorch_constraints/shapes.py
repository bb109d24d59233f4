"""The vocabulary of shapes. A shape describes the latent function and computes nothing."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from .inputs import as_box, as_integer, as_points, as_tensor, check_ordered

Limit: TypeAlias = float | Tensor | Callable[[Tensor], Any] | None
Indices: TypeAlias = int | Sequence[int] | None


@dataclass(frozen=True, kw_only=True)
class Shape:
    """What all shapes share.

    Args:
        region: The box in which the shape applies: `2 x d`, lower row then upper row, or a pair for one input.
            Infinite entries leave a side open. None is everywhere.
        output: The task or tasks of a multi-output model to which it applies. None is all of them.
    """

    region: Any = None
    output: Indices = None

    def __post_init__(self) -> None:
        if self.region is not None:
            self._set("region", tuple(map(tuple, as_box(self.region, "region", allow_infinite=True).tolist())))
        self._set_indices("output")

    def _set(self, field: str, value: Any) -> None:
        object.__setattr__(self, field, value)

    def _set_indices(self, field: str) -> None:
        value, name = getattr(self, field), f"{type(self).__name__}'s {field}"

        def checked(item: Any) -> int | str:
            return str(item) if isinstance(item, str) and field == "dim" else as_integer(item, name)

        if isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0:
            indices = tuple(dict.fromkeys(map(checked, value)))
            if not indices:
                raise ValueError(f"{name} is empty; expected an index, several, or None for all.")
            self._set(field, indices)
        elif value is not None:
            self._set(field, checked(value))

    def _set_limits(self) -> None:
        name = type(self).__name__
        given = {side: getattr(self, side) for side in ("lower", "upper") if getattr(self, side) is not None}
        if not given:
            raise ValueError(f"{name} has no limit; give lower, upper or both.")
        numeric = {
            side: as_tensor(limit, f"{name}'s {side}", allow_infinite=True)
            for side, limit in given.items()
            if not callable(limit)
        }
        for side, limit in numeric.items():
            if (limit == (math.inf if side == "lower" else -math.inf)).any():
                raise ValueError(f"{name}'s {side} is infinite on the wrong side, so nothing meets it. Flip its sign.")
            self._set(side, float(limit) if limit.ndim == 0 and not limit.requires_grad else limit)
        if len(numeric) == 2:
            check_ordered(numeric["lower"], numeric["upper"], name)


@dataclass(frozen=True)
class Bounded(Shape):
    """`lower <= f(x) <= upper`.

    A limit is a number, a tensor with one number per batch member, or a function from `n x d` points to n values.

    Example:
        >>> positive = Bounded(lower=0)
        >>> under_a_line = Bounded(upper=lambda x: 1 + x[..., 0], region=(0, 0.5))
    """

    lower: Limit = None
    upper: Limit = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_limits()


@dataclass(frozen=True)
class AxisShape(Shape):
    """A shape along one input, several, or (with `dim=None`) all. The scikit-learn regressor also takes names."""

    dim: int | str | Sequence[int | str] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_indices("dim")


@dataclass(frozen=True)
class Increasing(AxisShape):
    """`df/dx >= 0` along `dim`: an input, several, or None for all."""


@dataclass(frozen=True)
class Decreasing(AxisShape):
    """`df/dx <= 0` along `dim`: an input, several, or None for all."""


@dataclass(frozen=True)
class Convex(AxisShape):
    """`d2f/dx2 >= 0` along each input in `dim`, not jointly. A model of several inputs needs `dim`."""


@dataclass(frozen=True)
class Concave(AxisShape):
    """`d2f/dx2 <= 0` along each input in `dim`, not jointly. A model of several inputs needs `dim`."""


@dataclass(frozen=True)
class Slope(AxisShape):
    """`lower <= df/dx <= upper` along `dim`, in the data's units. The limits are as for `Bounded`."""

    lower: Limit = None
    upper: Limit = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self._set_limits()


@dataclass(frozen=True, eq=False)
class LinearInequality(Shape):
    """`lower <= matrix @ f(points) <= upper`. With a `region`, rows that use a point outside it are left out.

    Args:
        points: `m x d`.
        matrix: `r x m`, or a vector for one row.
        lower: A number, or `... x r`.
        upper: Likewise.

    Example:
        >>> rises_by_one = LinearInequality([0.0, 1.0], [-1.0, 1.0], lower=1)
    """

    points: Tensor
    matrix: Tensor
    lower: float | Tensor | None = None
    upper: float | Tensor | None = None

    # Tensors have no truth value, so two of these are equal only if they are one object.
    __eq__ = object.__eq__
    __hash__ = object.__hash__

    def __post_init__(self) -> None:
        super().__post_init__()
        points = as_points(self.points, "LinearInequality's points")
        matrix = torch.atleast_2d(as_tensor(self.matrix, "LinearInequality's matrix"))
        if points.ndim != 2 or matrix.ndim != 2 or matrix.shape[1] != len(points) or len(matrix) == 0:
            raise ValueError(
                f"LinearInequality has points of shape {tuple(points.shape)} and a matrix of shape "
                f"{tuple(matrix.shape)}; expected m x d and r x m, with one column of the matrix per point."
            )
        self._set("points", points)
        self._set("matrix", matrix)
        for side in ("lower", "upper"):
            limit = getattr(self, side)
            if callable(limit):
                raise ValueError(f"LinearInequality's {side} is a function; expected a number, or one per row.")
            if limit is not None:
                limit = as_tensor(limit, f"LinearInequality's {side}", allow_infinite=True)
                if limit.shape == (len(matrix), 1):
                    limit = limit.squeeze(-1)
                if limit.ndim and limit.shape[-1] not in (1, len(matrix)):
                    raise ValueError(
                        f"LinearInequality's {side} has shape {tuple(limit.shape)}; expected a number, or one for "
                        f"each of the matrix's {len(matrix)} row(s)."
                    )
                self._set(side, limit)
        self._set_limits()


def as_shapes(shape_constraints: Shape | Iterable[Shape]) -> tuple[Shape, ...]:
    """One shape or several, as a tuple."""
    shapes = tuple(shape_constraints) if isinstance(shape_constraints, Iterable) else (shape_constraints,)
    for shape in shapes:
        if not isinstance(shape, Shape):
            hint = f"Write {shape.__name__}(...), with brackets." if isinstance(shape, type) else ""
            raise ValueError(
                f"shape_constraints holds {shape!r}; expected shapes such as Bounded(lower=0) or Increasing(). {hint}"
            )
    return shapes


def select(shape: Shape, field: str, count: int) -> tuple[int, ...]:
    """The inputs (`field="dim"`) or outputs (`field="output"`) that a shape names, out of `count`."""
    value, name = getattr(shape, field), type(shape).__name__
    if value is None:
        if field == "dim" and count > 1 and isinstance(shape, Convex | Concave):
            raise ValueError(
                f"{name}() has no dim, but there are {count} inputs. It holds along each named axis, not jointly, "
                f"so name them: {name}(dim=0) or {name}(dim={list(range(count))})."
            )
        return tuple(range(count))
    indices = value if isinstance(value, tuple) else (value,)
    if any(isinstance(index, str) for index in indices):
        raise ValueError(
            f"{name} has dim={value!r}; expected an integer from 0 to {count - 1}. Only ShapeConstrainedRegressor, "
            "given a DataFrame, knows columns by name."
        )
    if max(indices) >= count:
        noun = "input" if field == "dim" else "output"
        raise ValueError(f"{name} has {field}={value}, but with {count} {noun}(s) it must be from 0 to {count - 1}.")
    return indices
