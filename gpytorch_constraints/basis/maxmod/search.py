"""The greedy loop.

Each step screens the moves by their residuals, compares a short list by marginal likelihood, and picks among the best
of those by the MaxMod criterion, which is computed from constrained modes. The step with the best evidence is kept.

A step's cost grows with the rows, and so does the number of knots worth placing. So large data are searched on a
subset, and then on a far larger one, only for the inputs and links that the first could not show.
"""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import torch
from torch import Tensor

from ...errors import InfeasibleConstraintError
from ...limits import has_varying_limit
from ...shapes import Decreasing, Increasing, LinearInequality, Shape, select
from ..features import spline_values
from ..model import BasisGP
from ..pooled import PooledKernel
from ..subsets import spread_rows
from .distance import Spline, mean_square_difference
from .evidence import Evidence, Fit
from .history import History, Step
from .layout import Layout, Move, transfers, undoing
from .screening import Screen, nearby
from .start import first_layout

_PATIENCE = 7
_CLEAR_GAIN = 1.0
_FINALISTS = 3
_LEAST_DELIVERED = 0.2  # of the fall in error that a new input promises without the shapes
_MUCH_UNEXPLAINED = 0.03
_SMALL = 80  # rows or functions, up to which comparing more moves costs little
_LARGE = 300  # functions, above which solving a move costs too much to do it for several
_FIRST_ROWS, _MOST_ROWS, _MOST_VALUES = 2000, 50_000, 2**23


class Options(NamedTuple):
    max_block_size: int
    single_block: bool
    solver: str
    seed: int
    alpha: float
    gamma: float
    tolerance: float


class State(NamedTuple):
    """`mode` is None if the shapes cannot hold in this layout. `error` is a share of the targets' variance."""

    move: Move
    fit: Fit
    mode: Spline | None
    error: float
    path: tuple[Step, ...] = ()


class Search:
    def __init__(self, x: Tensor, y: Tensor, shapes: Sequence[Shape], domain: Tensor, options: Options) -> None:
        self._whole, self._shapes, self.options, self._domain = (x, y), shapes, options, domain.cpu().numpy()
        widths = (domain[1] - domain[0]).tolist()
        everything = Layout(tuple(((i, (0.0, 1.0)),) for i, width in enumerate(widths) if width > 0))
        data = BasisGP(x, y, everything.basis(self._domain))._data  # raises if a row is outside the domain
        self.scale, self.num_rows = float(data.scale), len(y)
        self._use_rows(_FIRST_ROWS)
        self._least = layout = first_layout(shapes, domain, x.dtype, single_block=options.single_block)
        start = self.solved(Move("start", tuple(layout.knots), layout), self._evidence.refit(layout, [1.0]))
        if start.mode is None and not any(map(_is_local, shapes)):
            self.model(layout, start.fit)._solve()  # raises: limits that are the same everywhere need no more knots
        self._origin = start.fit.evidence
        self.best = self._current = start._replace(path=(self.step(start, start),))

    def _use_rows(self, count: int) -> None:
        self._x, self._y = spread_rows(*self._whole, count)
        x, y, (lower, upper) = self._x.double(), self._y.double(), self._x.new_tensor(self._domain, dtype=torch.float64)
        self.unit_x = ((x - lower) / (upper - lower).where(upper > lower, 1.0)).clamp(0, 1)
        self._evidence = Evidence(self.unit_x, (y - y.mean()) / self.scale)
        directions = _directions(self._shapes, x.shape[-1])
        self._screen = Screen(self._evidence, directions, self.options.max_block_size, self.options.single_block)
        self._barred: set[int] = set()  # inputs in which the data want what the shapes forbid
        self._tried: set[int] = set()  # inputs that led nowhere from the best step
        self._stalled, self._is_wide = 0.0, count > _FIRST_ROWS

    def _widen(self) -> bool:
        """Go on from the best step with more rows, if there are any."""
        count = min(self.num_rows, _MOST_ROWS, _MOST_VALUES // self._x.shape[-1])
        if count <= len(self._y) or self.best.mode is None:
            return False
        self._use_rows(count)
        move, fit, *_, path = self.best
        self._origin = self._evidence.refit(self._least, [1.0]).evidence
        state = self.solved(move, self._evidence.refit(move.layout, [fit.lengthscale]))
        self.best = self._current = state._replace(path=path)
        return True

    def history(self) -> History:
        return History(self.best.path)

    def advance(self) -> bool:
        """Make one move, or return False."""
        return self._move() or (self._widen() and self._move())

    def _move(self) -> bool:
        layout, fit = self._current.move.layout, self._current.fit
        if self._stalled >= _PATIENCE or (fit.noise < self.options.tolerance and self._current.mode):
            return self._undo(self.best) or self._try_again()
        count = 8 if min(len(self._y), layout.num_functions) <= _SMALL and not self._is_wide else 3
        residuals, barred = self._evidence.residuals(layout, fit), self._barred | self._tried
        ranked = self._ranked(self._current, self._screen.moves(layout, residuals, count, barred, not self._is_wide))
        # A move that loses may open the way to a gain, but only a cheap one is worth the gamble.
        ranked = [
            (move, own)
            for move, own in ranked
            if own.evidence > fit.evidence
            or not (self._is_wide or (self.best.mode and min(len(self._y), move.layout.num_functions) > _LARGE))
        ]
        if not ranked:
            return self._undo(self.best)
        if ranked[0][1].evidence < fit.evidence + _CLEAR_GAIN and self._current.mode:
            # Several weak inputs hide each other, and show only together. A useless knot costs less, and shows nothing.
            ranked = [pair for pair in ranked if pair[0].kind != "refine"] or ranked
        gain = ranked[0][1].evidence - fit.evidence
        # A move that gains far less than the best is not worth its criterion, which chance alone can make large.
        ranked = ranked[: _FINALISTS if layout.num_functions <= _LARGE else 1]
        finalists = [pair for pair in ranked if pair[1].evidence - fit.evidence >= min(gain, gain / 2)]
        states = [self.solved(*self._placed(*pair)) for pair in finalists]
        chosen = max(states, key=lambda state: self._criterion(self._current, state)[1])
        fresh = chosen.move.layout.knots.keys() - layout.knots.keys()
        promised, delivered = fit.noise - chosen.fit.noise, self._current.error - chosen.error
        if len(fresh) == 1 and delivered < _LEAST_DELIVERED * promised and gain > 0:
            self._barred |= fresh
            return True
        was_stalled = self._stalled
        self._record(self._current, chosen)
        while was_stalled and self._undo(self._current):
            pass
        return True

    def _ranked(self, state: State, moves: list[Move]) -> list[tuple[Move, Fit]]:
        layouts = [move.layout for move in moves]
        fits = self._evidence.compare(state.move.layout, layouts, state.fit.lengthscale) if moves else []
        return sorted(zip(moves, fits, strict=True), key=lambda pair: -pair[1].evidence)

    def _placed(self, move: Move, fit: Fit) -> tuple[Move, Fit]:
        """Optimise a new knot's position, by two rounds of a narrowing grid."""
        for reach in (0.6, 0.15) if move.kind == "refine" else ():
            trials = self._ranked(self._current, nearby(self._current.move.layout, move, reach))
            move, fit = max([(move, fit), *trials[:1]], key=lambda pair: pair[1].evidence)
        return move, fit

    def _try_again(self) -> bool:
        """With few rows and much unexplained, chance can lead the first attempt astray. Make one without its inputs."""
        explored = self._current.move.layout.knots.keys() - self.best.move.layout.knots.keys()
        if self._tried or not explored or len(self._y) > _SMALL or self.best.fit.noise < _MUCH_UNEXPLAINED:
            return False
        order = [i for step in self._current.path[len(self.best.path) :] for i in step.inputs if i in explored]
        self._tried, self._current, self._stalled = set(order[:2]), self.best, 0
        return bool(self._tried)

    def _undo(self, state: State) -> bool:
        """Drop, split or transfer, if that beats the best step."""
        needed = [set(dict(block)) for block in self._least.blocks]
        layout = state.move.layout
        moves = undoing(layout, single_block=self.options.single_block)
        moves += transfers(layout, self.options.max_block_size) if layout.num_functions <= _SMALL else []
        moves = [m for m in moves if all(inputs <= set(dict(m.layout.block_of(min(inputs)))) for inputs in needed)]
        for move, fit in self._ranked(state, moves):
            if fit.evidence > self.best.fit.evidence and (pruned := self.solved(move, fit)).mode:
                self._record(state, pruned)
                return True
        return False

    def model(self, layout: Layout, fit: Fit, *, whole: bool = True) -> BasisGP:
        """With the pooled hyperparameters, on all the rows or on those being searched."""
        x, y = self._whole if whole else (self._x, self._y)
        model = BasisGP(
            x, y, layout.basis(self._domain), self._shapes, solver=self.options.solver, seed=self.options.seed
        )
        kernel, own = cast(PooledKernel, model.covar_module), float(model._data.scale) ** 2
        variance = fit.variance * max(1, len(layout.blocks)) * self.scale**2 / own
        kernel.initialize(raw_scales=kernel.raw_start(fit.lengthscale, variance))
        model.likelihood.noise = y.new_tensor(max(fit.noise * self.scale**2, 2e-8 * own))
        return model

    @torch.no_grad()
    def best_model(self) -> BasisGP:
        model = self.model(self.best.move.layout, self.best.fit)
        if self.best.mode is None:
            model._solve()  # raises, with the cause
        return model

    @torch.no_grad()
    def solved(self, move: Move, fit: Fit, model: BasisGP | None = None) -> State:
        with contextlib.suppress(InfeasibleConstraintError):
            model = model or self.model(move.layout, fit, whole=False)
            coefficients, data = model._solve()[1], model._data
            error = (spline_values(data.groups, data.x, coefficients) - data.centred()).square().mean() / self.scale**2
            return State(move, fit, Spline.of(model.basis, coefficients), float(error))
        return State(move, fit, None, math.nan)

    def _criterion(self, before: State, after: State) -> tuple[float, float]:
        """L2Mod and the criterion. Two fresh inputs merge without growth, and an exact fit has no error."""
        if after.mode is None or before.mode is None:
            return math.nan, -math.inf if after.mode is None else math.inf
        l2mod = mean_square_difference(after.mode, before.mode) / self.scale**2
        growth = max(1, after.move.layout.num_functions - before.move.layout.num_functions)
        return l2mod, l2mod / (growth**self.options.alpha * max(after.error, 1e-12) ** self.options.gamma)

    def step(self, before: State, after: State) -> Step:
        kind, inputs, layout, knot = after.move
        if knot is not None:
            lower, upper = self._domain[:, inputs[0]].tolist()
            knot = lower + (upper - lower) * knot
        error, evidence = math.sqrt(after.error) * self.scale, after.fit.evidence - self._origin
        return Step(kind, inputs, knot, *self._criterion(before, after), error, evidence, layout.basis(self._domain))

    def _record(self, before: State, state: State) -> None:
        length = state.fit.lengthscale
        refitted = self._evidence.refit(state.move.layout, [length / 1.5, length * 1.5])
        state = state._replace(fit=max(state.fit, refitted))
        self._current = state._replace(path=(*before.path, self.step(before, state)))
        self._stalled += 1 if self.best.mode else 0.25  # while the shapes cannot hold, keep looking for longer
        if state.mode and (not self.best.mode or state.fit.evidence > self.best.fit.evidence):
            self.best, self._stalled, self._tried = self._current, 0, set()


def _is_local(shape: Shape) -> bool:
    return shape.region is not None or isinstance(shape, LinearInequality) or has_varying_limit(shape)


def _directions(shapes: Sequence[Shape], count: int) -> list[int]:
    """For each input, 1 if the function must rise in it everywhere, -1 if it must fall, and otherwise 0."""
    signs = [0] * count
    for shape in shapes:
        if isinstance(shape, Increasing | Decreasing) and shape.region is None:
            for number in select(shape, "dim", count):
                signs[number] = 1 if isinstance(shape, Increasing) else -1
    return signs
