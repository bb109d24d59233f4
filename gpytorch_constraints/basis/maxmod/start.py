"""The least structure that the shapes themselves call for, whatever the data say."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ... import shapes as sh
from ...inputs import as_box, as_points
from ...limits import limit_at, limit_batch_shapes
from ...numerics.sequences import sobol_points
from .layout import Layout, linked

_ENDS = (0.0, 1.0)
_ACCURACY = 1e-3  # of a limit's interpolant, as a share of its range
_MOST_FUNCTIONS = 600


def search_domain(x: Tensor, shapes: Sequence[sh.Shape], domain: Any) -> Tensor:
    """The given domain, or the least box that holds the `n x d` data and reaches every place that the shapes name."""
    if any(limit_batch_shapes(shapes)):
        raise ValueError("A limit has batch dimensions, but the search takes one problem. Give each limit as a number.")
    if domain is not None:
        box = as_box(domain, "domain", allow_infinite=True)
        if box.shape[-1] != x.shape[-1] or not box.isfinite().all():
            raise ValueError(
                f"domain is {box.tolist()}; expected 2 x {x.shape[-1]} finite numbers, one column per input."
            )
        return box
    lower, upper = x.double().aminmax(dim=0)
    for shape in shapes:
        if isinstance(shape, sh.LinearInequality):
            points = as_points(shape.points.to(lower), "LinearInequality's points", len(lower))
            lower, upper = lower.minimum(points.amin(0)), upper.maximum(points.amax(0))
        elif shape.region is not None and len(shape.region[0]) == len(lower):
            start, end = lower.new_tensor(shape.region)
            lower, upper = lower.minimum(end), upper.maximum(start)
    return torch.stack([lower, upper])


def first_layout(shapes: Sequence[sh.Shape], domain: Tensor, dtype: torch.dtype, *, single_block: bool) -> Layout:
    layout, link = Layout(), functools.partial(linked, single_block=single_block)
    for shape in shapes:
        for side, sign in (("lower", 1), ("upper", -1)):
            limit = getattr(shape, side, None)
            if isinstance(shape, sh.Slope) and limit is not None and (callable(limit) or sign * limit > 0):
                for number in sh.select(shape, "dim", domain.shape[-1]):
                    layout = link(layout, {number: _ENDS}).layout
            if callable(limit):
                function = functools.partial(limit_at, limit, side, dtype=dtype, batch_shape=torch.Size())
                for wanted in _structure_of(function, domain, 100 * torch.finfo(dtype).eps):
                    layout = link(layout, wanted).layout
    return layout


def _structure_of(
    function: functools.partial[Tensor], domain: Tensor, eps: float
) -> list[dict[int, tuple[float, ...]]]:
    """The inputs on which a limit depends, with knots for any curvature, and the pairs of them that interact."""
    count = domain.shape[-1]
    probes = sobol_points(128, count, 0).to(domain).view(2, 64, count) * (domain[1] - domain[0]) + domain[0]

    def moved(*numbers: int) -> Tensor:
        return function(probes[0].lerp(probes[1], domain.new_tensor([number in numbers for number in range(count)])))

    base = moved()
    rounding = eps * base.nan_to_num(0.0, 0.0, 0.0).abs().max()

    def matters(difference: Tensor) -> bool:
        return bool((difference.abs() > rounding).any())

    singles = {number: value for number in range(count) if matters((value := moved(number)) - base)}
    pairs = [
        (i, j) for i in singles for j in singles if i < j and matters(moved(i, j) + base - singles[i] - singles[j])
    ]
    most = _MOST_FUNCTIONS ** (1 / max(1, len({number for pair in pairs for number in pair})))
    knots = {
        i: _knots(function, probes[0], domain, i, most if any(i in pair for pair in pairs) else 129) for i in singles
    }
    return [{number: knots[number] for number in part} for part in (*((i,) for i in singles), *pairs)]


def _knots(
    function: functools.partial[Tensor], probes: Tensor, domain: Tensor, number: int, most: float
) -> tuple[float, ...]:
    """Knots in one input, each where the limit is furthest from its interpolant along some lines."""
    unit = np.linspace(0, 1, 513)
    lines = probes[:4, None].repeat(1, len(unit), 1)
    lines[..., number] = domain[0, number] + (domain[1, number] - domain[0, number]) * domain.new_tensor(unit)
    values = function(lines.flatten(0, 1)).nan_to_num(0.0, 0.0, 0.0).view(len(lines), -1).cpu().numpy()
    chosen = [0, len(unit) - 1]
    while len(chosen) + 1 <= most:
        errors = np.max([abs(np.interp(unit, unit[chosen], line[chosen]) - line) for line in values], 0)
        if errors.max() <= _ACCURACY * np.ptp(values):
            break
        chosen = sorted([*chosen, int(errors.argmax())])
    return tuple(unit[chosen].tolist())
