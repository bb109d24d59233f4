"""Nearest points of polyhedra, from daqp's dual active-set method. A whitened QP is such a problem.

daqp is not trusted: its answers are assessed like any other. Where it fails, they are NaN.
"""

import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import torch
from torch import Tensor

from .active_set import Factored
from .arrays import Array, like, namespace, solve_lower, times, to_numpy, to_torch
from .system import Problem

_ACTIVE, _EQUALITY, _INFEASIBLE = np.intc(1), np.intc(5), -1  # daqp's codes
_NO_LIMIT = 1e30
_TOLERANCE = 1e-12
_ENTRIES_PER_THREAD = 20_000
_MANY_ENTRIES = 2_000_000  # from here on, it pays to show daqp only the rows that matter
_ROWS_PER_ROUND = 200


class Polyhedra:
    """The sets `rows @ u <= limit`, one for each member, with equality in the rows marked `equal`.

    Attributes:
        steps: How many steps daqp has taken on them.
    """

    def __init__(self, rows: Array, limit: Array, equal: Array) -> None:
        self._rows, self._equal = to_numpy(rows), to_numpy(equal)
        self._upper = np.minimum(to_numpy(limit), _NO_LIMIT, order="C")
        self._lower = np.where(self._equal, self._upper, -_NO_LIMIT)
        self._identity, self.steps = np.eye(rows.shape[-1]), 0

    def nearest(self, centres: Array, guess: Tensor | None = None, workers: int = 1) -> tuple[Array, Array]:
        """The nearest points and their multipliers. `guess` marks independent rows that are likely to be active."""
        import daqp  # here, so that work on a GPU does not need it

        linear = np.negative(to_numpy(centres), order="C")
        points, multipliers = np.full(linear.shape, np.nan), np.zeros(self._upper.shape)
        flags = np.zeros(multipliers.shape, np.intc) if guess is None else guess.numpy() * _ACTIVE
        flags |= self._equal * _EQUALITY
        budget = _step_budget(linear.shape[-1])

        def solve(members: np.ndarray) -> None:
            for i in members.tolist():
                rows = np.ascontiguousarray(self._rows[i])
                data = self._identity, linear[i], rows, self._upper[i], self._lower[i], flags[i]
                found, _, status, info = daqp.solve(*data, primal_tol=_TOLERANCE, eps_prox=0, iter_limit=budget)
                if status == _INFEASIBLE:  # far from the centre, rounding can make opposite rows seem to contradict
                    loose = max(1e-9, _TOLERANCE * abs(linear[i]).max())
                    found, _, status, info = daqp.solve(*data, primal_tol=loose, eps_prox=0, iter_limit=budget)
                if status > 0:
                    points[i], multipliers[i] = found, info["lam"]
                    self.steps += info["iterations"]

        (posed,) = np.isfinite(linear[:, 0]).nonzero()
        if workers > 1:  # daqp releases the interpreter lock
            with ThreadPoolExecutor(workers) as pool:
                list(pool.map(solve, np.array_split(posed, workers)))
        else:
            solve(posed)
        return like(centres, points), like(centres, multipliers)


def _step_budget(size: int) -> int:
    """By about this many steps, the interior-point method would have finished."""
    return 500 + 3 * size


def solve_by_projection(problem: Problem, factored: Factored) -> tuple[Array, Array]:
    """The solutions and multipliers of a dense problem."""
    _, linear, limit, equal = problem
    factor, pivot, rows = factored
    centres = namespace(linear).where(pivot[:, None] > 0, solve_lower(factor, -linear), math.nan)
    members, entries = len(rows), math.prod(rows.shape[1:])
    if entries < _MANY_ENTRIES:
        workers = min(torch.get_num_threads(), members, members * entries // _ENTRIES_PER_THREAD)
        u, multipliers = Polyhedra(rows, limit, equal).nearest(centres, workers=workers)
    else:
        shifted = zip(to_torch(rows), to_torch(limit - times(rows, centres)), strict=True)
        found = [_by_generating_rows(*member, to_torch(equal)) for member in shifted]
        steps, multipliers = (like(rows, torch.stack(parts)) for parts in zip(*found, strict=True))
        u = centres + steps
    return solve_lower(factor, u, transpose=True), multipliers


def _by_generating_rows(rows: Tensor, limit: Tensor, equal: Tensor) -> tuple[Tensor, Tensor]:
    """The point nearest to 0. Each round adds the rows most broken, and solves within the span of the rows in hand."""
    u, multipliers, lengths = torch.zeros_like(rows[0]), torch.zeros_like(limit), rows.norm(dim=-1)
    chosen, times_chosen = torch.zeros_like(equal), torch.zeros_like(limit)
    steps_left = _step_budget(len(u))
    while steps_left > 0:
        excess = ((rows @ u - limit) / lengths).where(~equal, torch.inf).masked_fill_(chosen, 0.0).nan_to_num_(0.0)
        worst, candidates = excess.topk(min(_ROWS_PER_ROUND, len(excess)))
        if worst[0] <= _TOLERANCE:  # solved, or NaN
            return u, multipliers
        times_chosen[candidates[worst > _TOLERANCE]] += 1
        # A row that has had to come back stays, so the rounds cannot cycle.
        chosen = equal | (multipliers != 0) | (times_chosen > 1)
        chosen[candidates[worst > _TOLERANCE]] = True
        reflectors, scales = torch.geqrf(rows[chosen].mT)
        within = Polyhedra(reflectors[: len(scales)].triu().mT[None], limit[None, chosen], equal[chosen])
        step, found = within.nearest(torch.zeros_like(scales[None]), multipliers[None, chosen] != 0)
        u = torch.ormqr(reflectors, scales, torch.nn.functional.pad(step, (0, len(u) - len(scales))).mT).squeeze(-1)
        multipliers = torch.zeros_like(limit).masked_scatter_(chosen, found)
        steps_left -= within.steps
    return u * torch.nan, multipliers
