"""Finding Axes to draw on, and the marks that several plots share."""

import math
from collections.abc import Iterable
from typing import Any

import matplotlib.pyplot as plt
import numpy as np
from matplotlib.axes import Axes
from matplotlib.colors import Normalize
from matplotlib.ticker import MaxNLocator
from torch import Tensor

MOST_PANELS = 12


def as_axes(ax: Any) -> list[Axes]:
    """The user's Axes, in order; none if they gave none."""
    axes = [] if ax is None else list(np.ravel(np.asarray(ax, dtype=object)))
    if ax is not None and not (axes and all(isinstance(item, Axes) for item in axes)):
        raise ValueError(f"ax is {ax!r}; expected a matplotlib Axes, or a sequence of them.")
    return axes


def listed(value: Any) -> list[Any]:
    """One index or name, or several in any container, as a list."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return list(value) if isinstance(value, Iterable) and not isinstance(value, str) else [value]


def panels(given: list[Axes], count: int, *, sharey: bool = False) -> list[Axes]:
    """`count` Axes: the first of those given, or those of a new figure."""
    if given:
        if len(given) < count:
            raise ValueError(f"ax holds {len(given)} Axes, but there are {count} panels to draw. Pass one for each.")
        return given[:count]
    rows = math.ceil(count / 4)
    columns = math.ceil(count / rows)
    size = (6.5, 4.2) if count == 1 else ((3.1 if sharey else 4.0) * columns, 2.7 * rows + 0.5)
    _, grid = plt.subplots(rows, columns, figsize=size, layout="constrained", sharey=sharey, squeeze=False)
    for spare in grid.flat[count:]:
        spare.remove()
    return list(grid.flat[:count])


def returned(axes: list[Axes]) -> Any:
    """One Axes or an array of them, as from `plt.subplots`."""
    return axes[0] if len(axes) == 1 else np.array(axes, dtype=object)


def as_image(sides: list[Tensor], values: Tensor) -> np.ndarray:
    """Values on a grid, with the first input along the columns as matplotlib expects."""
    return values.view(len(sides[0]), len(sides[1])).T.numpy()


def draw_map(ax: Any, sides: list[Tensor], values: Tensor, label: str, *, centred: bool = False) -> Any:
    """Filled contours, with a colour bar."""
    lower, upper = (-values.abs().max(), values.abs().max()) if centred else values.aminmax()
    levels = np.asarray(MaxNLocator(14).tick_values(float(lower), float(upper)))
    colours = {"cmap": "RdBu_r" if centred else "viridis", "norm": Normalize(levels[0], levels[-1])}
    filled = ax.contourf(*sides, as_image(sides, values), levels, **colours)
    ax.figure.colorbar(filled, ax=ax, label=label)
    return filled
