"""The optimality (KKT) conditions: how well a point meets them, and solving them on an active set."""

import math

import torch
from torch import Tensor

from .arrays import Array, dot, largest, namespace, once_if_shared
from .system import Newton, Point, Problem, System

EXACT = 1e-13  # an error that is rounding
ACCEPTABLE = 1e-9
INDEPENDENT = 1e-11  # the least relative singular value of independent rows
_SLACK_ALLOWANCE, _GAP_ALLOWANCE = 10, 1000  # rows and the objective may be off by this many times the error
_FLOOR = 1e-4  # an entry is measured against no less than this share of the largest of its kind


def assess(problem: Problem, z: Array, multipliers: Array, far: Tensor | None = None) -> tuple[Array, Point]:
    """Each member's largest residual, relative to the terms that cancel in it, and the point with its active set.

    Multipliers that are negative, or on rows with slack, are dropped, and so show up as a residual force. The error of
    a point that is not finite is NaN.

    Far out along a direction without curvature, the rounding in `Q z` would excuse any residual, and hide that the
    problem is unbounded. So a normalised problem comes with a column `far`, beyond which z excuses no more, unless
    active limits hold it there. In unknown units, the residual must instead be small beside the forces other than Q's.
    """
    system, linear, limit, equal = problem
    xp, sizes, reach, slope = namespace(z), system.map(lambda part: once_if_shared(abs, part)), abs(z), abs(linear)
    floor, used = _FLOOR * largest(reach), limit < math.inf
    reach += floor if far is None else floor.clip(1e-7, 1.0)
    limit = xp.where(used, limit, 0.0)
    overshoot = system.rows(z) - limit
    excess = xp.where(used, overshoot / (_SLACK_ALLOWANCE * (sizes.rows(reach) + abs(limit)) + 1e-300), -1.0)
    bound = equal | ((multipliers > 0) & (excess > -ACCEPTABLE))
    multipliers = multipliers * bound

    if far is not None:
        reach = reach.minimum(largest(limit * bound).maximum(far))
    bend, bend_terms, pull = system.hessian(z), sizes.hessian(reach), slope + sizes.rows_transposed(abs(multipliers))
    force, terms, cancelled = bend + linear + system.rows_transposed(multipliers), bend_terms + pull, bend_terms + slope
    terms, cancelled = terms + (_FLOOR * largest(terms) + 1e-300), dot(reach, cancelled)
    if far is None:
        terms = xp.minimum(terms, 1e6 * largest(pull) + 1e-300)
    else:
        cancelled = cancelled.minimum(far**2)

    # Where there is no interior, huge multipliers that cancel would excuse any residual too. The duality gap shows it.
    objective = abs(dot(z, bend)) + abs(dot(z, linear)) + _FLOOR * cancelled
    gap = abs(dot(z, force)) + abs(dot(multipliers, overshoot))
    gap /= xp.where(objective > 0, _GAP_ALLOWANCE * objective, math.inf)

    error = largest(xp.concatenate([force / terms, excess * (bound | (excess > 0)), gap], -1))
    return error[:, 0], Point(z, multipliers, bound | (excess > -EXACT))


def regularisation(problem: Problem, sizes: System, z: Tensor, y: Tensor, share: float) -> tuple[Tensor, Tensor]:
    """A ridge for each variable and a softness for each row, worth `share` of the terms in that entry's condition.

    So rounding in a residual cannot move a point far along a direction that the conditions leave free, however its
    entries differ in size, and a true residual is hardly resisted. `sizes` is the system's absolute value.
    """
    z, y = (part.abs() + (1e-7 * largest(part) + 1e-12) for part in (z, y))
    forces = sizes.hessian(z) + problem.linear.abs() + sizes.rows_transposed(y)
    lengths = sizes.rows(z) + problem.limit.nan_to_num(0.0, 0.0).abs()
    return share * (forces / z + 1e-20), share * (lengths / y + 1e-20)


def polish(problem: Problem, point: Point, precision: float | None) -> Point:
    """Solve the conditions of a normalised problem on the point's active set, and correct that set for another round.

    Rows that are dependent to `precision` are found and left out. With None, a trace of regularisation copes with them.
    """
    system, linear, limit, equal = problem
    z, y, active = point
    if precision is None:
        ridge, softness = regularisation(problem, system.map(abs), z, y, 1e-12)
        solve = system.newton(active / softness, ridge, True)
    else:
        solve = system.on_active(active, precision).solve
    z, y = refine(system, solve, -linear, limit.where(active, 0.0), active, z, y * active)
    broken = system.rows(z) - limit > (precision or INDEPENDENT) / 100 * largest(z)
    return Point(z, y, (active & (y >= 0)) | broken | equal)


def refine(
    system: System, solve: Newton, force: Tensor, gap: Tensor, active: Tensor, z: Tensor, y: Tensor
) -> tuple[Tensor, Tensor]:
    """Iterative refinement. Corrections are shortest, so dependent rows keep the signs of the multipliers given."""
    previous = torch.inf
    for _ in range(8):
        dz, dy = solve(force - system.hessian(z) - system.rows_transposed(y), (gap - system.rows(z)) * active)
        z, y = z + dz, y + dy
        change = float((largest(dz) / largest(z)).nan_to_num(0.0, 0.0).max())
        if change < 1e-15 or change > previous / 2:
            break
        previous = change
    return z, y
