"""The optimality (KKT) conditions: how well a point meets them, and solving them on an active set."""

from collections.abc import Iterator

import torch
from torch import Tensor

from .dense import Dense, Factored, RangeSpaceSolver
from .scaling import balance
from .system import ActiveSolver, Point, Problem, System, largest

EXACT = 1e-13  # an error that is rounding
ACCEPTABLE = 1e-9
INDEPENDENT = 1e-11  # the least relative singular value of independent rows
_SLACK_ALLOWANCE = 10  # rows may be off by this many times the error


def assess(problem: Problem, z: Tensor, multipliers: Tensor, least_size: Tensor | float = 0.0) -> tuple[Tensor, Point]:
    """Each member's largest residual, relative to the terms that cancel in it, and the point with its active set.

    Multipliers that are negative, or on rows with slack, are dropped, and so show up as a residual force.
    """
    system, linear, limit, equal = problem
    sizes, reach = system.map(torch.abs), z.abs()
    reach = reach.add(largest(reach), alpha=1e-4).add_(least_size)
    excess = (system.rows(z) - limit) / (sizes.rows(reach) + limit.abs()).mul_(_SLACK_ALLOWANCE).add_(1e-300)
    excess = excess.nan_to_num_(-1.0)  # where the limit is infinite
    bound = equal | ((multipliers > 0) & (excess > -ACCEPTABLE))
    multipliers = multipliers.where(bound, 0.0)
    pull = linear.abs() + sizes.rows_transposed(multipliers.abs())
    terms = sizes.hessian(reach) + pull
    # Far out along a direction without curvature, the rounding in Q z would excuse any residual, and hide that the
    # problem is unbounded. So the residual must also be small beside the other forces, unless p is zero.
    ceiling = 1e6 * largest(pull).where(linear.any(-1, keepdim=True), torch.inf)
    terms = terms.add(largest(terms), alpha=1e-4).add_(1e-300).minimum(ceiling)
    force = (system.hessian(z) + linear + system.rows_transposed(multipliers)) / terms
    error = largest(torch.cat([force, excess.where(bound, excess.relu())], -1)).squeeze(-1)
    return error.nan_to_num_(torch.inf), Point(z, multipliers, bound | (excess > -EXACT))


def polish(problem: Problem, point: Point, rounds: int, precision: float) -> Iterator[Point]:
    """Solve the conditions on the active set, then correct the set, in turns. The problem should be normalised."""
    system, linear, limit, equal = problem
    z, y, active = point
    previous: Tensor | float = torch.inf
    for _ in range(rounds):
        solver = system.on_active(active, precision)
        z, y = _refine(system, solver, -linear, limit.where(active, 0.0), active, z, y * active)
        yield Point(z, y, active)
        broken = system.rows(z) - limit > precision / 100 * largest(z)
        corrected = (active & (y >= 0)) | broken | equal
        changes = (corrected != active).sum(-1)
        if not ((changes > 0) & (changes <= previous)).any():  # settled, or straying
            return
        active, previous = corrected, changes


def _refine(
    system: System, solver: ActiveSolver, force: Tensor, gap: Tensor, active: Tensor, z: Tensor, y: Tensor
) -> tuple[Tensor, Tensor]:
    """Iterative refinement. Corrections are shortest, so dependent rows keep the signs of the multipliers given."""
    previous = torch.inf
    for _ in range(8):
        dz, dy = solver.solve(force - system.hessian(z) - system.rows_transposed(y), (gap - system.rows(z)) * active)
        z, y = z + dz, y + dy
        change = float((largest(dz) / largest(z)).nan_to_num(0.0, 0.0).max())
        if change < 1e-13 or change > previous / 2:
            break
        previous = change
    return z, y


def sensitivities(
    system: System, factored: Factored | None, point: Point, upstream: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """The adjoint `(z, y)` for the gradient `upstream`, and the point's own multipliers. Both have the least norm."""
    if not isinstance(system, Dense):
        return _sturdy_sensitivities(system, point, upstream)
    quick = RangeSpaceSolver(system, factored or system.factored(), point.active)
    found = (*quick.adjoint(upstream), point.multipliers)
    if quick.usable.all():
        return found
    rest = ~quick.usable
    others = _sturdy_sensitivities(
        system.map(lambda part: part[rest]), Point(*(part[rest] for part in point)), upstream[rest]
    )
    z, y, multipliers = (part.index_put((rest,), other) for part, other in zip(found, others, strict=True))
    return z, y, multipliers


def _sturdy_sensitivities(system: System, point: Point, upstream: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    columns, rows, curvature = balance(system, upstream, 4)
    objective = torch.where(curvature > 0, 1 / curvature, 1.0)
    system, units, zero = system.scaled(columns, rows, objective), rows / objective, torch.zeros_like(rows)
    solver = system.on_active(point.active, INDEPENDENT)
    z, y = _refine(system, solver, upstream * columns * objective, zero, point.active, torch.zeros_like(upstream), zero)
    return z * columns, solver.shortest(y, units) * units, solver.shortest(point.multipliers / units, units) * units
