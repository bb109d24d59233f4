"""How shapes appear in a panel: bounds as lines, and the others by name."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from matplotlib.patches import Rectangle
from torch import Tensor

from ..shapes import AxisShape, Bounded, Slope, select
from .panels import as_image
from .views import View

_LIMIT_COLOUR = "C3"
_REGION_COLOURS = ("C2", "C1", "C4", "C5")
_SIGHT = 1.5  # a limit is shown within this many times the height of the rest, so that a loose one cannot flatten it


class Bound(NamedTuple):
    """A limit's values on a grid over the part of the panel in which it applies."""

    sides: list[Tensor]
    points: Tensor
    values: Tensor


def bounds(view: View, shown: Tensor) -> Iterator[Bound]:
    """The limits within sight of the values `shown`, and NaN where they leave it."""
    lower, upper = shown.aminmax()
    reach = _SIGHT * (upper - lower)
    for shape in view.subject.own_shapes():
        if isinstance(shape, Bounded) and (box := view.extent(shape)) is not None:
            sides, points = view.grid(box)
            for limit in (shape.lower, shape.upper):
                if limit is not None:
                    values = view.subject.limit(limit, points)
                    near = (values >= lower - reach) & (values <= upper + reach)
                    if near.any():
                        yield Bound(sides, points, values.where(near, torch.nan))


def axis_shapes(view: View, number: int) -> Iterator[tuple[str, Tensor, bool]]:
    """Each shape along an input: its name, its box, and whether that is the whole panel."""
    for shape in view.subject.own_shapes():
        along = isinstance(shape, AxisShape) and number in select(shape, "dim", len(view.at))
        if along and (box := view.extent(shape)) is not None:
            name = "limited slope" if isinstance(shape, Slope) else type(shape).__name__.lower()
            yield name, box, torch.equal(box[:, view.inputs], view.box[:, view.inputs])


def axis_labels(view: View) -> list[str]:
    """Each input's name, with the shapes that hold all along it."""
    notes = [", ".join(name for name, _, whole in axis_shapes(view, number) if whole) for number in view.inputs]
    return [f"{name} ({note})" if note else name for name, note in zip(view.names, notes, strict=True)]


def mark_curve(ax: Any, view: View, shown: Tensor) -> None:
    number = view.inputs[0]
    for (side,), _, values in bounds(view, shown):
        pinned = "_" if side[0] == side[-1] else ""
        ax.plot(side, values, color=_LIMIT_COLOUR, ls="--", lw=1.2, marker=pinned, ms=12, label="limit", zorder=1.8)
    regions = [(name, box) for name, box, whole in axis_shapes(view, number) if not whole]
    for position, (name, box) in enumerate(regions):
        ax.axvspan(*box[:, number].tolist(), color=_colour(position), alpha=0.09, lw=0, zorder=0, label=name)


def mark_map(ax: Any, view: View, filled: Any, shown: Tensor) -> None:
    """Hatch where the function rests on a limit, mark constant limits on the colour bar, and outline the regions."""
    for sides, points, values in bounds(view, shown):
        if (values == values[0]).all() and filled.levels[0] <= values[0] <= filled.levels[-1]:
            filled.colorbar.ax.axhline(float(values[0]), color=_LIMIT_COLOUR, lw=2.5)
        touching = (view.subject.centre(points) - values).abs() <= 1e-3 * (shown.max() - shown.min())
        if touching.any():
            image = as_image(sides, touching.double())
            ax.contourf(*sides, image, [0.5, 1.5], colors="none", hatches=["///"]).set_edgecolor(_LIMIT_COLOUR)
            ax.fill([], [], fill=False, hatch="///", color=_LIMIT_COLOUR, label="on a limit")
    regions = [
        (f"{name} in {view.subject.names[number]}", box)
        for number in view.inputs
        for name, box, whole in axis_shapes(view, number)
        if not whole
    ]
    for shape in view.subject.own_shapes():
        if isinstance(shape, Bounded) and shape.region is not None and (box := view.extent(shape)) is not None:
            regions.append(("bounded", box))
    for position, (name, box) in enumerate(regions):
        (left, bottom), (right, top) = box[:, view.inputs].tolist()
        style: dict[str, Any] = {"fill": False, "color": _colour(position + 1), "lw": 2, "ls": "--", "label": name}
        ax.add_patch(Rectangle((left, bottom), right - left, top - bottom, **style))


def mark_surface(ax: Any, view: View, shown: Tensor) -> None:
    for sides, _, values in bounds(view, shown):
        mesh = *np.meshgrid(*sides), as_image(sides, values)
        ax.plot_wireframe(*mesh, color=_LIMIT_COLOUR, lw=0.6, ls="--", rcount=4, ccount=4, label="limit")


def _colour(position: int) -> str:
    return _REGION_COLOURS[position % len(_REGION_COLOURS)]
