"""`plot_maxmod`: the course of a search."""

from typing import Any

import numpy as np
from matplotlib.ticker import MaxNLocator

from ..basis.maxmod.history import MaxModResult, Step
from .panels import as_axes, panels
from .subjects import input_names

_QUANTITIES = {
    "training_error": "training error",
    "l2mod": "change of the mode (L2Mod)",
    "criterion": "criterion",
    "evidence": "evidence",
}
_MOVES = {
    "activate": ("C0", "o"),
    "refine": ("C2", "s"),
    "merge": ("C1", "D"),
    "drop": ("C3", "X"),
    "split": ("C4", "P"),
}
_MOST_LABELS = 40


def plot_maxmod(result: Any, *, ax: Any = None, quantity: str = "training_error", names: Any = None) -> Any:
    """Draw a search step by step: each move, the error that it left, and the size of the basis.

    Args:
        result: What `maxmod` returned, or its `.history`.
        ax: By default, that of a new figure. The size goes on a twin of it.
        quantity: The field of each step to draw: "training_error", "l2mod", "criterion" or "evidence".
        names: The inputs' names.

    Returns:
        The Axes.
    """
    steps = result.history if isinstance(result, MaxModResult) else result
    if not (isinstance(steps, list | tuple) and steps and all(isinstance(step, Step) for step in steps)):
        raise ValueError(f"result is a {type(result).__name__}; expected what maxmod returned, or its .history.")
    if quantity not in _QUANTITIES:
        raise ValueError(f"quantity is {quantity!r}; expected one of {list(_QUANTITIES)}.")
    names = input_names(names, len(steps[0].basis.knots))
    (panel,) = panels(as_axes(ax), 1)
    numbers, moves = np.arange(len(steps)), np.array([step.move for step in steps])
    values = np.array([getattr(step, quantity) for step in steps])
    if quantity != "evidence" and (values > 0).any():
        values = np.where(values > 0, values, np.nan)
        panel.set_yscale("log")
    panel.plot(numbers, values, color="0.3", lw=1)
    for move in dict.fromkeys(moves):
        color, marker = _MOVES.get(move, ("0.3", "o"))
        panel.scatter(numbers[moves == move], values[moves == move], color=color, marker=marker, label=move, zorder=3)
    if len(steps) <= _MOST_LABELS:
        panel.set_xticks(numbers, [_label(step, names) for step in steps], rotation=60, ha="right", fontsize="small")
        for tick in panel.get_xticklabels():
            tick.set_rotation_mode("anchor")
    else:
        panel.set_xlabel("step")
    panel.set_ylabel(_QUANTITIES[quantity])
    panel.legend(fontsize="small", loc="center left")

    sizes = panel.twinx()
    sizes.bar(numbers, [step.num_functions for step in steps], color="0.9")
    sizes.set_ylabel("basis functions (bars)")
    sizes.yaxis.set_major_locator(MaxNLocator(integer=True))
    panel.set_zorder(sizes.get_zorder() + 1)
    panel.patch.set_visible(False)
    return panel


def _label(step: Step, names: list[str]) -> str:
    inputs = (
        ", ".join(names[number] for number in step.inputs) if len(step.inputs) <= 3 else f"{len(step.inputs)} inputs"
    )
    return f"{step.move} {inputs}".strip()
