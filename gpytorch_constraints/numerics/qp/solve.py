"""Run forward solvers until every member's answer passes the optimality check, or say why none can."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NoReturn

import numpy as np
import torch
from torch import Tensor

from ...errors import ConvergenceError, InfeasibleConstraintError
from .active_set import Factored
from .arrays import largest, like, to_torch
from .backends import solve_with_qpth
from .dense import Dense
from .interior_point import CURVED, FAR, NEAR, PROVED, QUICK, InteriorPoint, Style
from .optimality import ACCEPTABLE, EXACT, INDEPENDENT, assess, polish
from .projection import solve_by_projection
from .scaling import Scaled, normalised
from .semismooth import separates, solve_by_blocks
from .sparse import Sparse, is_sparse
from .structured import Structured
from .system import Point, Problem

_POLISH_ROUNDS = 6
_FAR_OUT = 1e4  # for `assess`, in a normalised problem that might be unbounded
_LIKELY = 1e-6  # short of a proof, but the best explanation of a failure
# From these numbers of variables on, sparse factors beat dense ones, and then daqp.
_SPARSE_BEATS_DENSE, _SPARSE_BEATS_DAQP = 150, 500

_Method = Callable[[Tensor, Problem], Iterable[Point]]


def solve(problem: Problem, solver: str, eps: float, batch_shape: torch.Size) -> tuple[Point, Factored | None]:
    """The solutions, and any factors that the backward pass can reuse.

    `eps` is the precision of the user's Q, and `batch_shape` serves to name a member in an error.
    """
    system, linear = problem[:2]
    on_cpu, factored, found = isinstance(linear, np.ndarray) or linear.is_cpu, None, None
    if solver == "auto" and on_cpu:
        if isinstance(system, Dense) and not is_sparse(system, _SPARSE_BEATS_DAQP):
            factored = system.factored()
            found = assess(problem, *solve_by_projection(problem, factored))
        elif isinstance(system, Structured) and separates(system):
            found = assess(problem, *solve_by_blocks(problem))
    if found is not None and found[0].max() <= EXACT:
        return found[1], factored
    search = _Search(problem.in_torch(), eps, batch_shape)
    if found is not None:
        search.start_from(to_torch(found[0]), Point(*map(to_torch, found[1])))
    if solver == "qpth":
        search.with_qpth()
    else:  # SciPy takes one member at a time, which "torch" never does
        search.with_interior_points(may_be_sparse=on_cpu and (solver == "auto" or len(linear) == 1))
    return Point(*(like(linear, part) for part in search.result(solver))), factored


class _Search:
    """Holds each member's best answer so far, and spends further work only on those that are not yet exact."""

    def __init__(self, problem: Problem, eps: float, batch_shape: torch.Size) -> None:
        self._problem, self._batch_shape, (_, linear, limit, equal) = problem, batch_shape, problem
        self._eps, self._acceptable = eps, max(ACCEPTABLE, eps / 4)
        self._point = Point(torch.zeros_like(linear), torch.zeros_like(limit), equal.expand_as(limit).clone())
        self._error, self._infeasible, self._unbounded = (torch.full_like(linear[:, 0], torch.inf) for _ in range(3))
        self._definite = torch.zeros_like(self._error, dtype=torch.bool)
        # Ways to polish. Float32 input turns dependent rows into nearly dependent ones, which must be left out too.
        self._by_rank: Sequence[float | None] = sorted({INDEPENDENT, max(INDEPENDENT, 10 * eps)})
        self._cheaply = [None] if isinstance(problem.system, Dense) else self._by_rank

    def start_from(self, error: Tensor, point: Point) -> None:
        """Keep the members that are exact, and polish those that came near."""
        self._error, self._point = error.where(error <= EXACT, torch.inf), point
        members = (error > EXACT).nonzero().squeeze(-1)
        if len(members):
            scaled = self._scaled(members)
            self._polish(members, scaled, scaled.convert(point.take(members)), self._cheaply)

    def with_interior_points(self, may_be_sparse: bool) -> None:
        system, enough = self._problem.system, EXACT
        if may_be_sparse and isinstance(system, Dense) and is_sparse(system, _SPARSE_BEATS_DENSE):
            for style in (NEAR, FAR):
                for member in self._unsettled().unbind():
                    self._run(style, member[None], sparse=True)
            enough = self._acceptable
        # Woodbury's identity is too unstable for the quick style.
        for style in (QUICK, NEAR, CURVED, FAR) if isinstance(system, Dense) else (CURVED, NEAR, FAR):
            self._run(style, self._unsettled(enough))

    def with_qpth(self) -> None:
        def method(members: Tensor, problem: Problem) -> Iterator[Point]:
            with contextlib.suppress(RuntimeError):  # a singular factorisation; the members stay unsolved
                yield solve_with_qpth(problem)

        for whiten in (True, False):
            self._attempt(self._unsettled(), method, whiten, self._by_rank)

    def result(self, solver: str) -> Point:
        failed = self._error > self._acceptable
        if failed.any():
            if solver == "qpth":  # it cannot tell why it failed
                self._run(FAR, failed.nonzero().squeeze(-1))
            self._raise(failed, solver)
        return self._point

    def _unsettled(self, enough: float = EXACT) -> Tensor:
        return ((self._error > enough) & (self._infeasible.minimum(self._unbounded) > PROVED)).nonzero().squeeze(-1)

    def _run(self, style: Style, members: Tensor, sparse: bool = False) -> None:
        precisions = self._by_rank if style is CURVED else self._cheaply
        self._attempt(members, functools.partial(self._interior_point, style), style.whiten, precisions, sparse)

    def _interior_point(self, style: Style, members: Tensor, problem: Problem) -> Iterator[Point]:
        method = InteriorPoint(problem, style)
        yield from method
        self._infeasible[members] = self._infeasible[members].minimum(method.infeasible.squeeze(-1))
        unbounded = method.unbounded.squeeze(-1).masked_fill(self._definite[members], torch.inf)
        self._unbounded[members] = self._unbounded[members].minimum(unbounded)

    def _attempt(
        self, members: Tensor, method: _Method, whiten: bool, precisions: Sequence[float | None], sparse: bool = False
    ) -> None:
        if len(members):
            scaled = self._scaled(members, sparse)
            for point in _whitened(method, members, scaled.problem) if whiten else method(members, scaled.problem):
                self._polish(members, scaled, point, precisions)
                if (self._error[members] <= EXACT).all():
                    return

    def _scaled(self, members: Tensor, sparse: bool = False) -> Scaled:
        problem = self._problem.take(members)
        if sparse and isinstance(problem.system, Dense):
            problem = problem._replace(system=Sparse.of(problem.system))
        scaled = normalised(problem)
        system, sign = scaled.problem.system.convexified(self._eps)
        self._definite[members], concave = sign > 0, sign < 0
        if concave.any():
            raise ValueError(
                f"Q{self._where(members[concave])} has a negative eigenvalue beyond rounding, so the problem is not "
                "convex. Expected a positive semidefinite Q."
            )
        return scaled._replace(problem=scaled.problem._replace(system=system))

    def _polish(self, members: Tensor, scaled: Scaled, start: Point, precisions: Sequence[float | None]) -> None:
        """Record `start`, and the points that rounds of polishing make of it. Each member leaves when it is done."""
        start = Point(start.z.nan_to_num(0.0, 0.0, 0.0), start.multipliers.nan_to_num(0.0, 0.0, 0.0), start.active)
        for precision in precisions:
            own, rest, point = members, scaled, start
            promising, changes = torch.ones_like(members, dtype=torch.bool), torch.full_like(members, 2**62)
            for _ in range(_POLISH_ROUNDS):
                todo = (promising & (self._error[own] > EXACT)).nonzero().squeeze(-1)
                if not len(todo):
                    break
                own, rest, before, previous = own[todo], rest.take(todo), point.take(todo), changes[todo]
                point = polish(rest.problem, before, precision)
                self._record(own, rest, point)
                changes = (point.active != before.active).sum(-1)
                promising = (changes > 0) & (changes <= previous)  # neither settled nor straying
        todo = (self._error[members] > EXACT).nonzero().squeeze(-1)
        if len(todo):
            self._record(members[todo], scaled.take(todo), start.take(todo))

    def _record(self, members: Tensor, scaled: Scaled, point: Point) -> None:
        """Keep the answers that are better."""
        far = torch.full_like(point.z[:, :1], _FAR_OUT).masked_fill_(self._definite[members, None], torch.inf)
        error, point = assess(scaled.problem, point.z, point.multipliers, far)
        # A limit too large to matter was dropped in scaling, and must still hold.
        original = self._problem.take(members)
        point = scaled.restore(point)
        dropped = scaled.problem.limit.isinf() & (original.system.rows(point.z) > original.limit)
        better = (error < self._error[members]) & ~dropped.any(-1)
        self._error[members] = error.where(better, self._error[members])
        for best, part in zip(self._point, point, strict=True):
            best[members] = part.where(better.unsqueeze(-1), best[members])

    def _where(self, members: Tensor) -> str:
        if not self._batch_shape:
            return ""
        indices = [tuple(map(int, np.unravel_index(member, self._batch_shape))) for member in members[:8].tolist()]
        more = f" and {len(members) - 8} more" if len(members) > 8 else ""
        return " at batch index " + ", ".join(str(i[0] if len(i) == 1 else i) for i in indices) + more

    def _raise(self, failed: Tensor, solver: str) -> NoReturn:
        infeasible, unbounded = failed & (self._infeasible < _LIKELY), failed & (self._unbounded < _LIKELY)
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


def _whitened(method: _Method, members: Tensor, problem: Problem) -> Iterator[Point]:
    system, forward, transposed = problem.system.whitened()
    inner = normalised(Problem(system, transposed(problem.linear), problem.limit, problem.equal), only_flat=True)
    for point in map(inner.restore, method(members, inner.problem)):
        yield point._replace(z=forward(point.z))
