"""`plot_blocks`: the terms of a block-additive model."""

from typing import Any

import torch

from ..inputs import as_fraction, as_integer
from .marks import axis_labels
from .panels import MOST_PANELS, as_axes, draw_map, listed, panels, returned
from .subjects import opened
from .views import View, box_and_point

_BAND_DRAWS = 1000


def plot_blocks(
    model: Any,
    *,
    ax: Any = None,
    blocks: Any = None,
    at: Any = None,
    coverage: float | None = 0.95,
    member: Any = None,
    names: Any = None,
    color: Any = "C0",
    seed: int = 0,
) -> Any:
    """Draw each block's part of the mode, less its average over the domain.

    A block of one input is a curve with a band, and a block of two is a map. A larger one is a map of its first two
    inputs, with the others held still.

    Args:
        model: A `BasisGP`, the result of `maxmod`, or a fitted `ShapeConstrainedRegressor`.
        ax: One Axes per block. By default, those of a new figure.
        blocks: Which to draw, by position in `basis.blocks`. By default all; or, if there are more than twelve or more
            than `ax` holds, those that vary most.
        at: Where the further inputs of a large block are held, as for `plot_posterior`.
        coverage: The probability of a curve's band, or None for no band.
        member: The index of one member of a batched model.
        names: The inputs' names.
        color: Of the curves.
        seed: Fixes the draws behind the bands.

    Returns:
        The Axes, or an array of them if there are several panels.
    """
    given = as_axes(ax)
    coverage = None if coverage is None else as_fraction(coverage, "coverage", 0.95)
    with opened(model, member=member, names=names, seed=seed) as subject:
        if not subject.blocks:
            what = "is not a sum of blocks" if subject.blocks is None else "is a constant, with no blocks"
            raise ValueError(f"This model {what}. Use plot_posterior.")
        box, point = box_and_point(subject, None, at)
        chosen = subject.blocks if blocks is None else _chosen(subject.blocks, blocks)
        views = [View(subject, block[:2], box, point) for block in chosen]
        modes = [subject.block_mode(view.grid()[1], block) for view, block in zip(views, chosen, strict=True)]
        kept, room = list(range(len(chosen))), len(given) or MOST_PANELS
        if blocks is None and len(kept) > room:
            kept = sorted(torch.stack([mode.std() for mode in modes]).topk(room).indices.tolist())
        axes = panels(given, len(kept), sharey=all(len(chosen[position]) == 1 for position in kept))
        if not given:  # on a scale of its own, a block that does nothing would look as strong as any other
            curves = [panel for panel, position in zip(axes, kept, strict=True) if len(chosen[position]) == 1]
            for panel in curves[1:] if len(curves) < len(axes) else ():
                panel.sharey(curves[0])
        for panel, position in zip(axes, kept, strict=True):
            view, block, mode = views[position], chosen[position], modes[position]
            if len(block) == 1:
                _curve(panel, view, mode, coverage, color)
            else:
                draw_map(panel, view.grid()[0], mode, "", centred=True)
            panel.set(**dict(zip(("xlabel", "ylabel"), axis_labels(view), strict=False)))
            held = [f"{subject.names[number]} = {point[number]:.3g}" for number in block[2:]]
            panel.set_title(f"f({', '.join([*view.names, *held])})", fontsize="medium")
    return returned(axes)


def _chosen(every: list[list[int]], blocks: Any) -> list[list[int]]:
    positions = [as_integer(position, "A position in blocks") for position in listed(blocks)]
    if not positions or max(positions) >= len(every):
        raise ValueError(f"blocks is {blocks!r}; expected positions from 0 to {len(every) - 1} in {every}.")
    return [every[position] for position in positions]


def _curve(ax: Any, view: View, mode: torch.Tensor, coverage: float | None, color: Any) -> None:
    (x,), points = view.grid()
    ax.plot(x, mode, color=color, lw=2)
    if coverage is not None:
        # Along one block's input the other blocks are constant, so centring a draw of the sum removes them.
        draws = view.subject.draws(points, _BAND_DRAWS)
        draws = draws - torch.trapezoid(draws, x).unsqueeze(-1) / (x[-1] - x[0])
        band = draws.quantile(x.new_tensor([1 - coverage, 1 + coverage]) / 2, 0)
        ax.fill_between(x, *band, color=color, alpha=0.2, lw=0)
    rows = view.subject.x[view.rows()[0], view.inputs[0]]
    ax.plot(rows, torch.zeros_like(rows), "|", color="0.3", alpha=0.5, transform=ax.get_xaxis_transform())
    ax.margins(x=0.01)
