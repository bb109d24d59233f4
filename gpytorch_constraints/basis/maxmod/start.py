"""The least structure that the shapes themselves call for, whatever the data say."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from ... import shapes as sh
from ...limits import limit_at
from ...numerics.sequences import sobol_points
from .layout import Layout, linked

_ENDS = (0.0, 1.0)
_CURVED = tuple(np.linspace(0, 1, 9).tolist())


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
    probes = sobol_points(32, count, 0).to(domain).view(2, 16, count) * (domain[1] - domain[0]) + domain[0]

    def moved(*numbers: int, share: float = 1.0) -> Tensor:
        weights = domain.new_tensor([share * (number in numbers) for number in range(count)])
        return function(probes[0].lerp(probes[1], weights))

    base = moved()
    rounding = eps * base.nan_to_num(0.0, 0.0, 0.0).abs().max()

    def matters(difference: Tensor) -> bool:
        return bool((difference.abs() > rounding).any())

    singles = {number: value for number in range(count) if matters((value := moved(number)) - base)}
    knots = {i: _CURVED if matters(value + base - 2 * moved(i, share=0.5)) else _ENDS for i, value in singles.items()}
    pairs = [
        (i, j) for i in singles for j in singles if i < j and matters(moved(i, j) + base - singles[i] - singles[j])
    ]
    return [{number: knots[number] for number in part} for part in (*((i,) for i in singles), *pairs)]
