"""`plot_posterior`: curves, maps and surfaces."""

from collections.abc import Iterable
from typing import Any, NamedTuple

import numpy as np
import torch

from ..inputs import as_fraction, as_integer
from ..shapes import Shape, as_shapes
from . import marks
from .panels import MOST_PANELS, as_axes, as_image, draw_map, listed, panels, returned
from .subjects import Subject, opened
from .views import View, as_input, box_and_point


class _Style(NamedTuple):
    coverage: float | None
    num_draws: int
    color: Any
    label: str


def plot_posterior(
    model: Any,
    *,
    ax: Any = None,
    dim: Any = None,
    at: Any = None,
    domain: Any = None,
    coverage: float | None = 0.95,
    num_draws: int = 5,
    centre: str | None = None,
    shape_constraints: Shape | Iterable[Shape] | None = None,
    output: int = 0,
    member: Any = None,
    names: Any = None,
    color: Any = "C0",
    label: str | None = None,
    legend: bool = True,
    seed: int = 0,
) -> Any:
    """Draw the data, the mode or mean, a pointwise band of the latent function, some draws and the limits.

    One input gives a curve. Two give a map, or a surface on 3-D Axes. More give one slice per input, for up to twelve
    inputs along which the prediction moves most. Inactive inputs do not count.

    Args:
        model: A `BasisGP`, a `CorrectedGP`, any exact or variational GP, the result of `maxmod`, or a fitted
            `ShapeConstrainedRegressor`. It may be in either mode.
        ax: An Axes, or one per slice. By default, those of a new figure.
        dim: The inputs to vary, by index or name. Two give a map, unless `ax` holds an Axes for each.
        at: Where the other inputs are held: a point, or a dict of some inputs. By default, at their medians.
        domain: The `2 x d` box to show. By default the basis's or the constraint's, or else the data's range.
        coverage: The band's probability, or None for no band.
        num_draws: How many draws a curve shows.
        centre: "mode" or "mean". The default is the mode, which for a Gaussian is the mean.
        shape_constraints: The shapes to mark, in place of the model's own.
        output: Which output of a multi-output model.
        member: The index of one member of a batched model.
        names: The inputs' names.
        color: Of the curve, its band and its draws.
        label: The curve's name in the legend.
        legend: Whether to add a legend.
        seed: Fixes the draws.

    Returns:
        The Axes, or an array of them if there are several panels.

    Example:
        >>> from gpytorch_constraints import BasisGP, HatBasis, Increasing
        >>> model = BasisGP([0.0, 0.3, 0.6, 1.0], [0.0, 0.6, 0.4, 1.0], HatBasis.uniform((0, 1), 11), Increasing())
        >>> plot_posterior(model).get_xlabel()
        'x (increasing)'
    """
    given, num_draws = as_axes(ax), as_integer(num_draws, "num_draws")
    coverage = None if coverage is None else as_fraction(coverage, "coverage", 0.95)
    with opened(model, member=member, output=output, centre=centre, names=names, seed=seed) as subject:
        if shape_constraints is not None:
            subject.shapes, subject.scope = as_shapes(shape_constraints), None
        views = _views(subject, dim, *box_and_point(subject, domain, at), len(given))
        style = _Style(coverage, num_draws, color, subject.centre_name if label is None else label)
        axes = panels(given, len(views), sharey=len(views) > 1)
        for panel, view in zip(axes, views, strict=True):
            if panel.name == "3d" and len(view.inputs) == 1:
                raise ValueError("ax is three-dimensional, but the panel has one input. Pass two, as in dim=(0, 1).")
            draw = _curve if len(view.inputs) == 1 else _surface if panel.name == "3d" else _map
            draw(panel, view, style)
    if not given:
        for panel in axes:
            panel.set_ylabel(panel.get_ylabel() if panel.get_subplotspec().is_first_col() else "")  # type: ignore[union-attr]
    if legend:
        entries = {name: mark for panel in axes for mark, name in zip(*panel.get_legend_handles_labels(), strict=True)}
        if given or len(axes) == len(views[0].inputs) == 1:
            axes[0].legend(entries.values(), entries, fontsize="small")
        else:
            axes[0].figure.legend(entries.values(), entries, fontsize="small", loc="outside upper center", ncols=4)
    return returned(axes)


def _views(subject: Subject, dim: Any, box: torch.Tensor, at: torch.Tensor, num_axes: int) -> list[View]:
    if dim is None:
        inputs = subject.active or [0]
    else:
        inputs = [as_input(subject, item, "dim") for item in listed(dim)]
        if not inputs or len(set(inputs)) < len(inputs):
            raise ValueError(f"dim is {dim!r}; expected one input, or several different ones.")
    if len(inputs) == 2 and num_axes < 2:
        return [View(subject, inputs, box, at)]
    views = [View(subject, [number], box, at) for number in inputs]
    room = num_axes or MOST_PANELS
    if dim is None and len(views) > room:
        swings = torch.stack([subject.centre(view.grid()[1]).std() for view in views])
        views = [views[position] for position in sorted(swings.topk(room).indices.tolist())]
    return views


def _curve(ax: Any, view: View, style: _Style) -> None:
    subject, ((x,), points) = view.subject, view.grid()
    shown = [subject.centre(points)]
    ax.plot(x, shown[0], color=style.color, lw=2, label=style.label, zorder=2.5)
    if style.coverage is not None:
        band = subject.band(points, style.coverage)
        ax.fill_between(x, *band, color=style.color, alpha=0.2, lw=0, label=_band_name(style.coverage))
        shown.append(band.flatten())
    if style.num_draws:
        lines = ax.plot(x, subject.draws(points, style.num_draws).T, color=style.color, lw=0.7, alpha=0.55)
        lines[0].set_label("draws")
    if (data := view.data()) is not None:
        coordinates, y, name = data
        few = len(y) <= 60 and not view.is_slice
        look = {"s": 20, "color": "0.1", "zorder": 3} if few else {"s": 9, "color": "0.3", "alpha": 0.6, "zorder": 1.5}
        ax.scatter(coordinates[:, 0], y, lw=0, label=name, **look)
        shown.append(y)
    marks.mark_curve(ax, view, torch.cat(shown))
    ax.margins(x=0.01)
    ax.set(xlabel=marks.axis_labels(view)[0], ylabel="y")


def _map(ax: Any, view: View, style: _Style) -> None:
    subject, (sides, points) = view.subject, view.grid()
    centre = subject.centre(points)
    filled = draw_map(ax, sides, centre, style.label)
    if style.coverage is not None:
        lower, upper = subject.band(points, style.coverage)
        lines = ax.contour(*sides, as_image(sides, upper - lower), 3, colors="white", linewidths=0.7, alpha=0.8)
        ax.clabel(lines, fontsize="x-small", fmt="%.3g")
        ax.plot([], [], color="0.75", lw=1, label=f"width of the {_band_name(style.coverage)}")
    if (data := view.data()) is not None:
        coordinates, y, name = data
        look = {"cmap": filled.cmap, "norm": filled.norm, "s": 26 if len(y) <= 150 else 10, "zorder": 3}
        ax.scatter(*coordinates.T, c=y, edgecolors="white", linewidths=0.8, clip_on=False, label=name, **look)
    marks.mark_map(ax, view, filled, centre)
    ax.set(**dict(zip(("xlabel", "ylabel"), marks.axis_labels(view), strict=True)))


def _surface(ax: Any, view: View, style: _Style) -> None:
    subject, (sides, points) = view.subject, view.grid()
    mesh, shown = np.meshgrid(*sides), subject.centre(points)
    ax.plot_surface(*mesh, as_image(sides, shown), color=style.color, alpha=0.6, lw=0, label=style.label)
    if style.coverage is not None:
        shown = subject.band(points, style.coverage)
        for side in shown:
            look = {"color": "0.4", "lw": 0.4, "rcount": 8, "ccount": 8}
            ax.plot_wireframe(*mesh, as_image(sides, side), label=_band_name(style.coverage), **look)
    if (data := view.data()) is not None:
        ax.scatter(*data[0].T, data[1], s=10, color="0.1", label=data[2])
    marks.mark_surface(ax, view, shown)
    ax.set(**dict(zip(("xlabel", "ylabel"), marks.axis_labels(view), strict=True)), zlabel="y")


def _band_name(coverage: float) -> str:
    return f"{100 * coverage:g}% band"
