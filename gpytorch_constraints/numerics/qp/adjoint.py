"""The linear system behind the backward pass: the optimality conditions, differentiated on the active set."""

import torch
from torch import Tensor

from .active_set import Factored, quick_adjoint
from .arrays import Array, like, to_torch
from .dense import Dense
from .optimality import INDEPENDENT, refine
from .scaling import balance
from .system import Point, System


def adjoint(system: System, factored: Factored | None, point: Point, force: Array) -> tuple[Array, Array, Array]:
    """The `dz` and `dy` with `Q dz + C'dy = force` and `C dz = 0` on the active rows, and the point's multipliers.

    Where those rows are dependent, `dy` and the multipliers have the least norm.
    """
    if not isinstance(system, Dense):
        return _sturdy_adjoint(system, point, force)
    dz, dy, usable = quick_adjoint(factored or system.factored(), point.active, force)
    if usable.all():
        return dz, dy, point.multipliers
    rest, point = ~to_torch(usable), Point(*map(to_torch, point))
    others = _sturdy_adjoint(system.map(lambda part: to_torch(part)[rest]), point.take(rest), to_torch(force)[rest])
    found = zip((dz, dy, point.multipliers), others, strict=True)
    dz, dy, y = (like(force, to_torch(part).index_put((rest,), other)) for part, other in found)
    return dz, dy, y


def _sturdy_adjoint(system: System, point: Point, force: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    columns, rows, curvature = balance(system, force)
    objective = torch.where(curvature > 0, 1 / curvature, 1.0)
    system, units, zero = system.scaled(columns, rows, objective), rows / objective, torch.zeros_like(rows)
    solver = system.on_active(point.active, INDEPENDENT)
    z, y = refine(system, solver.solve, force * columns * objective, zero, point.active, torch.zeros_like(force), zero)
    return z * columns, solver.shortest(y, units) * units, solver.shortest(point.multipliers / units, units) * units
