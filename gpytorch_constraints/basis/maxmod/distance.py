"""L2Mod: the mean square difference of two block-additive splines over the domain, in closed form."""

from typing import NamedTuple

import numpy as np
from torch import Tensor

from .. import splines
from ..bases import BSplineBasis
from ..groups import by_group
from ..splines import Axis


class Part(NamedTuple):
    """One block of a spline, less its average."""

    axes: dict[int, Axis]
    coefficients: np.ndarray


class Spline(NamedTuple):
    average: float
    parts: list[Part]

    @classmethod
    def of(cls, basis: BSplineBasis, coefficients: Tensor) -> "Spline":
        groups, total, parts = basis._on(coefficients.device), 0.0, []
        for group, own in zip(groups, by_group(groups, coefficients.detach()), strict=True):
            for block, axes, values in zip(group.blocks, group.axes, own.cpu().numpy(), strict=True):
                part = Part(
                    dict(zip(basis._blocks[block] if axes else (), axes, strict=True)), values.reshape(group.sizes)
                )
                average = float(_averaged(part, []))
                total += average
                parts.append(part._replace(coefficients=part.coefficients - average))
        return cls(total, parts)


def mean_square_difference(first: Spline, second: Spline) -> float:
    square = _covariance(first, first) - 2 * _covariance(first, second) + _covariance(second, second)
    return max(0.0, square + (first.average - second.average) ** 2)


def _covariance(first: Spline, second: Spline) -> float:
    """Centred blocks with no input in common are orthogonal."""
    total = 0.0
    for a in first.parts:
        for b in second.parts:
            if shared := sorted(a.axes.keys() & b.axes.keys()):
                values = _averaged(a, shared)
                for number in shared:  # each product moves an axis from the front to the back
                    values = np.tensordot(values, splines.gram(a.axes[number], b.axes[number]), (0, 0))
                total += float((values * _averaged(b, shared)).sum())
    return total


def _averaged(part: Part, kept: list[int]) -> np.ndarray:
    """The coefficients of the average over all other inputs, with one dimension for each of `kept`."""
    others = [number for number in part.axes if number not in kept]
    values = part.coefficients.transpose([list(part.axes).index(number) for number in kept + others])
    for number in reversed(others):
        values = values @ splines.averages(part.axes[number])
    return values
