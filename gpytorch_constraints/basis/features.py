"""The values of the basis functions at some points. Few are non-zero, and only those are held."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from ..inputs import first_index
from .groups import Group, joined

_CHUNK_ENTRIES = 2**21


class Features(NamedTuple):
    """A sparse `... x n x width` matrix with the same number of entries in each row."""

    index: Tensor  # type: ignore[assignment]
    values: Tensor
    width: int

    def dense(self) -> Tensor:
        return self.values.new_zeros(*self.values.shape[:-1], self.width).scatter_(-1, self.index, self.values)

    def terms(self, coefficients: Tensor) -> Tensor:
        """Each entry times its coefficient. Their sum over the last dimension is the spline."""
        if coefficients.ndim == 1:
            return coefficients[self.index] * self.values
        batch_shape = np.broadcast_shapes(coefficients.shape[:-1], self.index.shape[:-2])
        index = self.index.flatten(-2).expand(*batch_shape, -1)
        return (
            coefficients.expand(*batch_shape, -1).gather(-1, index).unflatten(-1, self.index.shape[-2:]) * self.values
        )


def check_domain(groups: Sequence[Group], x: Tensor, name: str) -> None:
    """Refuse a point outside the knots of an active input by more than rounding."""
    least, greatest = x.detach().flatten(0, -2).aminmax(dim=0)
    for group in groups:
        for inputs, knots in zip(group.inputs.T, group.extended, strict=True):
            lower, upper = knots[:, 0], knots[:, -1]
            # An end typed as 0.3 in one precision must admit 0.3 in the other.
            size = lower.abs().maximum(upper.abs())
            rounding = (1.2e-7 * size).minimum(1e-5 * (upper - lower)).maximum(torch.finfo(x.dtype).eps * size)
            if ((least[inputs] < lower - rounding) | (greatest[inputs] > upper + rounding)).any():
                outside = (x[..., inputs] < lower - rounding) | (x[..., inputs] > upper + rounding)
                row = outside.any(-1)
                at = int(outside[row][0].nonzero()[0])
                raise ValueError(
                    f"{name} has {int(row.sum())} point(s) outside the basis's domain. The first, at index "
                    f"{first_index(row)}, has {float(x.detach()[row][0, inputs[at]]):.8g} in input {int(inputs[at])}; "
                    f"expected {float(lower[at]):.8g} to {float(upper[at]):.8g}. Build the basis on a wider domain."
                )


def axis_features(group: Group, position: int, x: Tensor) -> Features:
    """`... x n x g x size`: the functions of the input at one position of each block, by de Boor's recursion."""
    knots, axis = group.extended[position], group.axes[0][position]
    degree, values = axis.degree, x[..., group.inputs[:, position]].double()
    inside = values.detach().clamp(knots[:, 0], knots[:, -1])
    values = inside + (values - values.detach()) if values.requires_grad else inside
    inner = knots[:, degree + 1 : -degree - 1].contiguous()
    cell = torch.searchsorted(inner, inside.reshape(-1, len(knots)).T.contiguous(), right=True).T.reshape(inside.shape)
    start = cell + torch.arange(degree, knots.numel(), knots.shape[-1], device=x.device)
    before = [values - knots.take(start - step) for step in range(degree)]
    after = [knots.take(start + (step + 1)) - values for step in range(degree)]
    functions: list[Tensor | float] = [1.0]
    for order in range(1, degree + 1):
        raised, carried = [], None
        for step, function in enumerate(functions):
            rising = before[order - 1 - step]
            part = function * (rising / (rising + after[step]))
            raised.append(function - part if carried is None else function - part + carried)
            carried = part
        functions = [*raised, part]
    index = cell.unsqueeze(-1) + torch.arange(degree + 1, device=x.device)
    return Features(index, torch.stack(functions, -1), axis.size)  # type: ignore[arg-type]


def features(groups: Sequence[Group], x: Tensor) -> Features:
    """`... x n x M`. A row's entries are in the order of the coefficients."""
    indices, parts, start = [], [], 0
    for group in groups:
        count = len(group.blocks)
        index = torch.arange(count, device=x.device).expand(*x.shape[:-1], count).unsqueeze(-1)
        values = torch.ones(index.shape, dtype=torch.float64, device=x.device)
        for position in range(len(group.sizes)):
            axis = axis_features(group, position, x)
            index = (index.unsqueeze(-1) * axis.width + axis.index.unsqueeze(-2)).flatten(-2)
            values = (values.unsqueeze(-1) * axis.values.unsqueeze(-2)).flatten(-2)
        indices.append(index.flatten(-2) + start)
        parts.append(values.flatten(-2))
        start += group.width
    return Features(joined(indices), joined(parts), start)


def entries_per_row(group: Group) -> int:
    return len(group.blocks) * math.prod(axis.degree + 1 for axis in group.axes[0])


def chunks(groups: Sequence[Group], x: Tensor, row_cost: int = 1) -> Iterator[tuple[slice, Features]]:
    """The features of a few rows at a time. `row_cost` is how many numbers the caller will make from one row."""
    cost = max(row_cost, x.shape[:-2].numel() * sum(map(entries_per_row, groups)))
    step = max(1, _CHUNK_ENTRIES // cost)
    for start in range(0, x.shape[-2], step):
        rows = slice(start, start + step)
        yield rows, features(groups, x[..., rows, :])


def spline_values(groups: Sequence[Group], x: Tensor, coefficients: Tensor) -> Tensor:
    """`... x n`, for `... x M` coefficients."""
    cost = coefficients.shape[:-1].numel() * sum(map(entries_per_row, groups))
    return joined([part.terms(coefficients).sum(-1) for _, part in chunks(groups, x, cost)])
