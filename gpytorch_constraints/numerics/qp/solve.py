"""Run forward solvers until every member's answer passes the optimality check, or say why none can."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from ...errors import ConvergenceError, InfeasibleConstraintError
from .backends import solve_with_qpth
from .dense import Dense, Factored
from .interior_point import STYLES, InteriorPoint, Style
from .optimality import ACCEPTABLE, EXACT, INDEPENDENT, assess, polish
from .projection import solve_by_projection
from .scaling import Scaled, normalised
from .semismooth import separates, solve_by_blocks
from .structured import Structured
from .system import Point, Problem, largest

_POLISH_ROUNDS = 6
_PROOF = 1e-6


def solve(problem: Problem, solver: str, eps: float, batch_shape: torch.Size) -> tuple[Point, Factored | None]:
    """The solutions, and any factors that the backward pass can reuse.

    `eps` is the precision of the user's Q, and `batch_shape` serves to name a member in an error.
    """
    system, linear, limit, equal = problem
    with_daqp, factored = solver == "auto" and linear.is_cpu, None
    if with_daqp and isinstance(system, Dense):
        factored = system.factored()
        error, point = assess(problem, *solve_by_projection(problem, factored))
    elif with_daqp and isinstance(system, Structured) and separates(system):
        error, point = assess(problem, *solve_by_blocks(problem))
    else:
        error = torch.full_like(linear[:, 0], torch.inf)
        point = Point(torch.zeros_like(linear), torch.zeros_like(limit), equal.expand_as(limit).clone())
    if float(error.max()) > EXACT:
        point = _Search(problem, error, point, eps, batch_shape).finish(solver)
    return point, factored


class _Search:
    """Holds each member's best answer so far, and spends further work only on those that are not yet exact."""

    def __init__(self, problem: Problem, error: Tensor, point: Point, eps: float, batch_shape: torch.Size) -> None:
        self._problem, self._error, self._point, self._batch_shape = problem, error, point, batch_shape
        self._eps, self._acceptable = eps, max(ACCEPTABLE, eps / 4)
        self._infeasible, self._unbounded = torch.full_like(error, torch.inf), torch.full_like(error, torch.inf)

    def finish(self, solver: str) -> Point:
        self._attempt(self._error.isfinite() & (self._error > EXACT), self._current)
        styles = STYLES if isinstance(self._problem.system, Dense) else STYLES[1:]
        own = [(functools.partial(self._interior_point, style), style.whiten) for style in styles]
        for method, whiten in [(self._qpth, True), (self._qpth, False)] if solver == "qpth" else own:
            self._attempt(self._unsettled(), functools.partial(_in_coordinates, method, whiten))
        failed = self._error > self._acceptable
        if failed.any():
            if solver == "qpth":  # it cannot tell why it failed
                self._attempt(failed, functools.partial(_in_coordinates, *own[2]))
            self._raise(failed, solver)
        return self._point

    def _unsettled(self) -> Tensor:
        return (self._error > EXACT) & (self._infeasible.minimum(self._unbounded) > 1e-10)

    def _attempt(self, pending: Tensor, candidates: Callable[[Tensor, Scaled], Iterable[Point]]) -> None:
        members = pending.nonzero().squeeze(-1)
        if not len(members):
            return
        scaled = normalised(self._problem.take(members), passes=4)
        system, concave = scaled.problem.system.convexified(self._eps)
        if concave.any():
            raise ValueError(
                f"Q{self._where(members[concave])} has a negative eigenvalue beyond rounding, so the problem is not "
                "convex. Expected a positive semidefinite Q."
            )
        problem = scaled.problem._replace(system=system)
        scaled = scaled._replace(problem=problem)
        for candidate in candidates(members, scaled):
            candidate = Point(
                candidate.z.nan_to_num(0.0, 0.0, 0.0), candidate.multipliers.nan_to_num(0.0, 0.0, 0.0), candidate.active
            )
            todo = (self._error[members] > EXACT).nonzero().squeeze(-1)
            rest, own = scaled.take(todo), members[todo]
            start = Point(*(part[todo] for part in candidate))
            # Float32 input turns dependent rows into nearly dependent ones, on which an exact polish is unstable.
            for precision in sorted({INDEPENDENT, max(INDEPENDENT, 10 * self._eps)}):
                for point in polish(rest.problem, start, _POLISH_ROUNDS, precision):
                    if self._record(own, rest, point):
                        return
            if self._record(own, rest, start):
                return

    def _record(self, members: Tensor, scaled: Scaled, point: Point) -> bool:
        """Keep the answers that are better, and say whether all these members are now exact."""
        error, point = assess(scaled.problem, point.z, point.multipliers, least_size=1e-7)
        # A limit too large to matter was dropped in scaling, and must still hold.
        original = self._problem.take(members)
        point = scaled.restore(point)
        dropped = scaled.problem.limit.isinf() & (original.system.rows(point.z) > original.limit)
        better = (error < self._error[members]) & ~dropped.any(-1)
        self._error[members[better]] = error[better]
        for best, part in zip(self._point, point, strict=True):
            best[members[better]] = part[better]
        return bool((self._error[members] <= EXACT).all())

    def _current(self, members: Tensor, scaled: Scaled) -> Iterator[Point]:
        yield scaled.convert(Point(*(part[members] for part in self._point)))

    def _interior_point(self, style: Style, members: Tensor, problem: Problem) -> Iterator[Point]:
        method = InteriorPoint(problem, style)
        yield from method
        self._infeasible[members] = self._infeasible[members].minimum(method.infeasible.squeeze(-1))
        self._unbounded[members] = self._unbounded[members].minimum(method.unbounded.squeeze(-1))

    def _qpth(self, members: Tensor, problem: Problem) -> Iterator[Point]:
        with contextlib.suppress(RuntimeError):  # a singular factorisation; the members stay unsolved
            yield solve_with_qpth(problem)

    def _where(self, members: Tensor) -> str:
        if not self._batch_shape:
            return ""
        indices = [tuple(map(int, np.unravel_index(member, self._batch_shape))) for member in members[:8].tolist()]
        more = f" and {len(members) - 8} more" if len(members) > 8 else ""
        return " at batch index " + ", ".join(str(i[0] if len(i) == 1 else i) for i in indices) + more

    def _raise(self, failed: Tensor, solver: str) -> NoReturn:
        infeasible, unbounded = failed & (self._infeasible < _PROOF), failed & (self._unbounded < _PROOF)
        if infeasible.any():
            excess = self._problem.system.rows(self._point.z) - self._problem.limit
            violation = largest(excess.where(self._problem.equal, excess.clamp_min(0))).view(self._batch_shape)
            raise InfeasibleConstraintError(
                f"The QP{self._where(infeasible.nonzero().squeeze(-1))} is infeasible: no z has Gz <= h and Az = b. "
                f"The best point found misses by {float(violation.max()):.3g}. Loosen the limits, or add slacks.",
                violation,
            )
        if unbounded.any():
            raise ValueError(
                f"The QP{self._where(unbounded.nonzero().squeeze(-1))} is unbounded: the objective falls without end "
                "along a direction in which Q has no curvature. Add constraints, or make Q positive definite."
            )
        remedy = (
            'Use solver="auto".'
            if solver == "qpth"
            else "It may be nearly infeasible or unbounded; rescale or loosen it."
        )
        raise ConvergenceError(
            f"The QP{self._where(failed.nonzero().squeeze(-1))} did not converge to a relative KKT residual of "
            f"{self._acceptable:.0e}. {remedy}"
        )


def _in_coordinates(
    method: Callable[[Tensor, Problem], Iterable[Point]], whiten: bool, members: Tensor, scaled: Scaled
) -> Iterator[Point]:
    if not whiten:
        yield from method(members, scaled.problem)
        return
    system, linear, limit, equal = scaled.problem
    system, forward, transposed = system.whitened()
    inner = normalised(Problem(system, transposed(linear), limit, equal), passes=4, only_flat=True)
    for point in map(inner.restore, method(members, inner.problem)):
        yield point._replace(z=forward(point.z))
