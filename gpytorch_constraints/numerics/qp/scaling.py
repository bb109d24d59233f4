"""Changes of units, after which fixed tolerances and regularisation mean the same for every problem."""

from typing import NamedTuple

import torch
from torch import Tensor

from .arrays import largest
from .system import Point, Problem, System

_PASSES = 4
_NO_LIMIT = 1e19  # in units of the solution; modelling tools write 1e20 for infinity


class Scaled(NamedTuple):
    """A problem whose `z` is the original's over `columns`, and whose multipliers are the original's over `units`."""

    problem: Problem
    columns: Tensor
    units: Tensor

    def take(self, members: Tensor) -> "Scaled":
        return Scaled(self.problem.take(members), self.columns[members], self.units[members])

    def restore(self, point: Point) -> Point:
        return Point(point.z * self.columns, point.multipliers * self.units, point.active)

    def convert(self, point: Point) -> Point:
        return Point(point.z / self.columns, point.multipliers / self.units, point.active)


def balance(system: System, like: Tensor, only_flat: bool = False) -> tuple[Tensor, Tensor, Tensor]:
    """Ruiz's column scales, the scales that then give rows of unit length, and Q's largest diagonal entry.

    With `only_flat`, variables that have curvature keep their scale, as they should once whitened.
    """
    squares, diagonal, columns = system.map(torch.square), system.diagonal().abs(), torch.ones_like(like)
    for remaining in range(_PASSES, -1, -1):
        rows, curvature = _inverse(squares.rows(columns)), diagonal * columns
        if remaining:
            mass = (curvature * _inverse(largest(curvature))).square() + columns * squares.rows_transposed(rows)
            columns = columns * _inverse(mass.where(diagonal == 0, 0.0) if only_flat else mass).sqrt()
    return columns.sqrt(), rows.sqrt(), largest(curvature)


def normalised(problem: Problem, only_flat: bool = False) -> Scaled:
    """Balance the matrices, then choose units in which the solution and the objective are of order one."""
    columns, rows, curvature = balance(problem.system, problem.linear, only_flat)
    limit, slope = problem.limit * rows, largest(problem.linear * columns)
    limit = limit.where((limit < _NO_LIMIT) | problem.equal, torch.inf)
    # The solution is at least as far out as the limits that 0 breaks, and about as far as the others let it go.
    needed = largest(limit.where((limit < 0) | problem.equal, 0.0))
    room = limit.where((limit > 0) & limit.isfinite(), torch.nan).nanquantile(0.5, -1, True, interpolation="lower")
    size = needed.maximum((slope / curvature).fmin(room).nan_to_num(0.0, 0.0))
    size = size.where(size > 0, 1.0)
    objective = _inverse((curvature * size**2).maximum(slope * size))
    columns, rows = columns * size, rows / size
    system = problem.system.scaled(columns, rows, objective)
    return Scaled(
        Problem(system, problem.linear * columns * objective, limit / size, problem.equal), columns, rows / objective
    )


def _inverse(values: Tensor) -> Tensor:
    return torch.where(values > 0, 1 / values, 1.0)
