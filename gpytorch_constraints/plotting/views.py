"""The line or plane through a model's inputs that one panel shows."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..inputs import as_box, as_integer, as_tensor
from ..limits import in_box
from ..shapes import Shape
from .subjects import Subject

_POINTS_PER_SIDE = {1: 201, 2: 49}
_MOST_ROWS = 1000


@dataclass(frozen=True)
class View:
    """One or two `inputs` range over `box`, and the others stay as they are in the point `at`."""

    subject: Subject
    inputs: list[int]
    box: Tensor
    at: Tensor

    def __post_init__(self) -> None:
        for number, name in zip(self.inputs, self.names, strict=True):
            if self.box[0, number] == self.box[1, number]:
                raise ValueError(f"{name} takes only the value {self.box[0, number]:g}. Give it a range with domain=.")

    @property
    def names(self) -> list[str]:
        return [self.subject.names[number] for number in self.inputs]

    @property
    def is_slice(self) -> bool:
        """Whether the function also depends on inputs that the panel holds still."""
        blocks = [range(len(self.at))] if self.subject.blocks is None else self.subject.blocks
        x, hidden = self.subject.x, [number for block in blocks for number in block if number not in self.inputs]
        return bool((x[:, hidden] != self.at[hidden]).any())

    def grid(self, box: Tensor | None = None) -> tuple[list[Tensor], Tensor]:
        """The coordinates along each input, and all the points. A curve's include the knots, so corners are sharp."""
        sides = []
        for number in self.inputs:
            lower, upper = (self.box if box is None else box)[:, number].tolist()
            side = torch.linspace(lower, upper, _POINTS_PER_SIDE[len(self.inputs)], dtype=torch.float64, device="cpu")
            if len(self.inputs) == 1 and self.subject.knots is not None:
                side = torch.cat([side, self.subject.knots[number].clamp(lower, upper)]).unique()
            sides.append(side)
        return sides, self._placed(torch.cartesian_prod(*sides).view(-1, len(sides)))

    def data(self) -> tuple[Tensor, Tensor, str] | None:
        """The coordinates, values and label of the rows in sight.

        Rows lie off a slice, so each is moved onto it with its residual: its distance from the curve stays true.
        """
        subject = self.subject
        rows, total = self.rows()
        if subject.y is None or not total:
            return None
        x, y = subject.x[rows], subject.y[rows]
        coordinates, name = x[:, self.inputs], "data" if len(rows) == total else f"data ({len(rows):,} of {total:,})"
        if not self.is_slice:
            return coordinates, y, name
        moved = y - subject.centre(x) + subject.centre(self._placed(coordinates))
        return coordinates, moved, f"{name}, moved to the slice"

    def rows(self) -> tuple[Tensor, int]:
        """The rows in sight, or a fixed sample of them if they would hide the rest; and how many there are."""
        rows = in_box(self.subject.x[:, self.inputs], self.box[:, self.inputs]).nonzero().squeeze(-1)
        order = torch.randperm(len(rows), generator=torch.Generator().manual_seed(0), device="cpu")
        return rows[order[:_MOST_ROWS].sort().values], len(rows)

    def extent(self, shape: Shape) -> Tensor | None:
        """The part of the box in which a shape applies; None if the panel misses it."""
        region = None if shape.region is None else as_box(shape.region, "region", allow_infinite=True)
        box = self.at.repeat(2, 1)
        box[:, self.inputs] = self.box[:, self.inputs]
        for limits in (region, self.subject.scope):
            if limits is not None:
                if limits.shape != box.shape:
                    raise ValueError(f"{shape} has a region of {limits.shape[1]} input(s); expected {box.shape[1]}.")
                box = torch.stack([box[0].maximum(limits[0]), box[1].minimum(limits[1])])
        return box if (box[0] <= box[1]).all() else None

    def _placed(self, coordinates: Tensor) -> Tensor:
        points = self.at.repeat(len(coordinates), 1)
        points[:, self.inputs] = coordinates
        return points


def as_input(subject: Subject, value: Any, name: str) -> int:
    """An input's position, from that or from its name."""
    names = list(subject.names)
    if isinstance(value, str):
        if value not in names:
            raise ValueError(f"{name} names {value!r}; expected an index or one of {names}.")
        return names.index(value)
    if (number := as_integer(value, name)) >= len(names):
        raise ValueError(f"{name} names input {number}; expected one from 0 to {len(names) - 1}.")
    return number


def box_and_point(subject: Subject, domain: Any, at: Any) -> tuple[Tensor, Tensor]:
    """The box to show, and the point that slices pass through: by default, the median of each input."""
    count = subject.x.shape[-1]
    box = subject.domain if domain is None else as_box(domain, "domain").to(subject.domain)
    if box.shape[-1] != count:
        raise ValueError(f"domain has shape {tuple(box.shape)}; expected 2 x {count}, one column per input.")
    point = subject.x.median(0).values.clamp(box[0], box[1])
    # A pandas row is matched by its labels if they are the inputs' names, since its order may be another.
    if isinstance(at, Mapping) or (hasattr(at, "keys") and set(at.keys()) <= set(subject.names)):
        for key, value in at.items():
            if (number := as_tensor(value, "at")).numel() != 1:
                raise ValueError(
                    f"at holds {number.numel()} values for input {key!r}; expected one. Plot each in turn."
                )
            point[as_input(subject, key, "at")] = float(number)
    elif at is not None:
        point = as_tensor(at, "at").detach().to(point).flatten()
        if len(point) != count:
            raise ValueError(f"at has {len(point)} value(s); expected {count}, or a dict such as {{1: 0.5}}.")
    return box, point
