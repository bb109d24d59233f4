"""Maximise a likelihood subject to a chance constraint, giving the last word to plain Monte Carlo."""

import contextlib
import functools
import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from ..errors import InfeasibleConstraintError
from ..fitting.objective import BREAKDOWNS
from ..fitting.result import summarise
from ..fitting.runs import ROUGH, SCOUTING_ITERATIONS, Fit, Outcome, is_repeating
from ..numerics.optimiser import Evaluation, Optimiser, choose
from ..numerics.sequences import derived_seed
from . import search
from .plan import Plan, Snapshot
from .posterior import open_posterior
from .shortfall import score
from .specification import Specification
from .tracker import Tracker
from .verification import Verification, verify_afresh

# A lengthscale near zero looks like a rough kernel, which is the fault of the run and not of the model.
_DEAD_ENDS = (*BREAKDOWNS, InfeasibleConstraintError)
_CHECKS = 8
_FINALISTS = 3
_NEARLY = 0.05  # a shortfall that the final run will surely close
_FAR, _TIME_TO_ARRIVE = 0.5, 30  # a shortfall, and the steps after which it ends a run that is losing anyway
_OUT_OF_SIGHT = 1e12  # the least merit of a run that ends further from the level
_WORTHWHILE = 0.01  # the gain in loss that another finalist must promise
_SOFT_MAXIMUM = 0.01


class Solution(NamedTuple):
    """Each member's best checked point so far. Its loss is infinite until one passes."""

    x: Tensor
    loss: Tensor
    converged: Tensor
    multiplier: Tensor
    probability: Tensor  # members x models: several models if they share their parameters
    standard_error: Tensor

    def replaced(self, members: Tensor, other: "Solution") -> "Solution":
        return Solution(*(choose(members, new, old) for new, old in zip(other, self, strict=True)))


class ConstrainedFit:
    """Call `solve` once. Afterwards `plan` suits the solution, and `check` is the last check made."""

    def __init__(self, fit: Fit, specification: Specification) -> None:
        """Raises now, not after the unconstrained fit, if the shapes do not suit the model."""
        self._objective, self._starts, self._max_iterations, self._bar = fit
        self._specification, self._tracker = specification, Tracker(specification, search.SKETCHING)
        self._snapshot: Snapshot | None = None
        self._idle: Tensor | None = None  # the members that a trial step leaves where they are
        self._plans = self._checks = 0
        self.check: Verification | None = None
        self._last_checked = self._starts[0]

        level = specification.level
        self._num_samples = max(100_000, round(1e6 * level * (1 - level)))
        error = math.sqrt(level * (1 - level) / self._num_samples)
        # Aim a little high, so that a check passes although it is noisy.
        self._aim = level + min(3 * error, (1 - level) / 2)
        self._highest = self._aim + min(3.5 * error, (1 - level) / 2)
        self._first_bias = self._score(self._aim) - self._score(level)
        self._bias: Tensor | float = self._first_bias  # it gains what the checks show the shortfall to miss

        objective = self._objective
        with objective.settled_at(self._starts[-1]), open_posterior(objective.model) as posterior:
            plan = self._tracker.replan(posterior, specification.seed)
            self._may_be_rigid = bool(plan.snapshot(posterior).margins.is_rigid.any())
        if plan.exponent.shape != objective.batch_shape and objective.coordinates.members > 1:
            raise ValueError(
                f"The points make a batch of shape {tuple(plan.exponent.shape)}, but the model's is "
                f"{tuple(objective.batch_shape)}. To fit, give each model in the batch one set of points."
            )
        self.batch_shape = plan.exponent.shape

    @property
    def plan(self) -> Plan | None:
        return self._tracker.plan

    def solve(self, unconstrained: Outcome) -> Solution:
        x = unconstrained.x
        zeros, never = x.new_zeros(self.batch_shape).view(len(x), -1), x.new_full((len(x),), math.inf)
        best = Solution(x, never, unconstrained.converged, zeros[:, 0], zeros, zeros)
        self._tracker.effort = search.SCOUTING
        self._replan(x, afresh=True)
        is_slack = self._evaluate(x).excess < 0
        if is_slack.all():
            best = self._finish(x, is_slack, best)
            is_slack = best.loss.isfinite()
        if not is_slack.all():
            for place, (start, merit) in enumerate(self._finalists(x, ~is_slack)):
                trying = (merit < (best.loss - _WORTHWHILE).clamp_max(_OUT_OF_SIGHT)) | (place == 0)
                if trying.any():
                    best = self._finish(choose(trying & merit.isfinite(), start, best.x), trying, best)
        if not best.loss.isfinite().all():
            raise self._out_of_reach(best.probability.view(self.batch_shape))
        if not best.x.equal(self._last_checked):
            self._replan(best.x, afresh=True)
        return best

    def _out_of_reach(self, best: Tensor) -> InfeasibleConstraintError:
        level = self._specification.level
        where = f" (batch members {(best < level).nonzero().squeeze(-1).tolist()})" if best.ndim else ""
        return InfeasibleConstraintError(
            f"The level {level} is out of reach: the best probability found was {summarise(best)}{where}, and the "
            "model is unchanged. Check that the shapes agree with each other and with the data; or lower the level, "
            "loosen the limits, shrink the domain, or free more parameters (the noise, the mean).",
            best.to(self._objective.dtype),
        )

    def _finalists(self, unconstrained: Tensor, members: Tensor) -> list[tuple[Tensor, Tensor]]:
        """The best distinct ends of short runs on coarse points, and their merits. Finer points only raise those."""
        self._tracker.effort, self._bias = search.SKETCHING, self._first_bias
        # Gradual runs all pass near an unconstrained optimum, so one is enough. The others stay near their starts.
        runs = [*((choose(members, start, unconstrained), False) for start in self._starts), (unconstrained, True)]
        ends: list[tuple[Tensor, Tensor]] = []
        for number, (start, gradual) in enumerate(runs):
            self._bar.set_description(f"constraint, start {number + 1}/{len(runs)}", refresh=False)
            ends.append(self._scout(start, gradual, members.clone(), ends))
        xs, merits = (torch.stack(part) for part in zip(*ends, strict=True))
        merits, order = merits.sort(dim=0, stable=True)
        return list(zip(xs.take_along_dim(order.unsqueeze(-1), 0), merits, strict=True))[:_FINALISTS]

    def _scout(
        self, start: Tensor, gradual: bool, members: Tensor, ends: list[tuple[Tensor, Tensor]]
    ) -> tuple[Tensor, Tensor]:
        """Where a run ends, and its merit: the loss, or far more if the level is not in sight; infinite if not new."""
        never = start.new_full((len(start),), math.inf)
        try:
            self._replan(start, afresh=True)
        except _DEAD_ENDS:
            return start, never
        optimiser = Optimiser(self._evaluate, start, ROUGH, gradual=gradual)

        def merit() -> Tensor:
            loss, _, excess, _ = optimiser.current
            within = loss + optimiser.multiplier * excess.clamp_min(0)
            return within.where(excess < _NEARLY, _OUT_OF_SIGHT * (1 + excess)).nan_to_num(math.inf, math.inf)

        steps, to_beat = itertools.count(1), functools.reduce(torch.minimum, (end[1] for end in ends), never)

        def drop_losers() -> None:
            loss, _, excess, _ = optimiser.current
            is_lost = (excess > _FAR) & (loss > to_beat) & (next(steps) >= _TIME_TO_ARRIVE)
            members.logical_and_(~is_lost & ~is_repeating(optimiser.x, merit() + _WORTHWHILE, ends))

        self._run(optimiser, members, min(SCOUTING_ITERATIONS, self._max_iterations), 1.5, drop_losers)
        return optimiser.x, merit().where(members, math.inf)

    def _finish(self, x: Tensor, members: Tensor, best: Solution) -> Solution:
        """Converge on fine points, check by Monte Carlo, and shift the target by what the check shows, in turns."""
        self._bar.set_description("constraint, final", refresh=False)
        self._tracker.effort, self._bias = search.FINISHING, self._first_bias
        level, to_beat = self._specification.level, best.loss
        # A dead end here means that the run ended at parameters too extreme to evaluate.
        with contextlib.suppress(*_DEAD_ENDS):
            self._replan(x, afresh=True)
            optimiser = Optimiser(self._evaluate, x, ROUGH / 10)
            for attempt in range(_CHECKS):
                self._run(optimiser, members, self._max_iterations, 0.5)
                loss, _, excess, _ = optimiser.current
                if not (members := members & (loss < to_beat)).any():
                    break
                found = Solution(
                    optimiser.x, loss, optimiser.finished, optimiser.multiplier, *self._verify(optimiser.x)
                )
                lowest = found.probability.amin(-1)
                passes, is_nearer = lowest >= level, best.loss.isinf() & (lowest > best.probability.amin(-1))
                best = best.replaced(members & is_nearer, found._replace(loss=best.loss))
                best = best.replaced(members & passes & (loss < best.loss), found)
                is_bound = excess < _NEARLY
                members = members & torch.where(
                    passes, (optimiser.multiplier > 0) & (lowest > self._highest), is_bound | (attempt == 0)
                )
                if not members.any():
                    break
                correction = self._score(self._aim) - score(lowest, level) - excess
                self._bias = self._bias + correction.clamp(-0.5, 0.5).where(members & is_bound, 0.0)
                optimiser.restart(members)
        return best

    def _run(
        self,
        optimiser: Optimiser,
        members: Tensor,
        iterations: int,
        drift: float,
        after_step: Callable[[], None] | None = None,
    ) -> None:
        """Run these members, making a new plan whenever one has outgrown the old. `after_step` may drop some."""
        since = 0
        optimiser.finished = optimiser.finished | ~members
        for _ in range(iterations):
            if optimiser.finished.all():
                break
            self._idle = optimiser.finished if len(members) > 1 else None
            try:
                optimiser.advance()
            finally:
                self._idle = None
            self._bar.update()
            if after_step is not None:
                after_step()
            optimiser.finished, since = optimiser.finished | ~members, since + 1
            if (since >= 8 or optimiser.finished.all()) and (moved := members & (self._drift() > drift)).any():
                with contextlib.suppress(*_DEAD_ENDS):
                    self._replan(optimiser.x)
                optimiser.restart(moved)
                since = 0

    def _drift(self) -> Tensor | float:
        if self.plan is None or self._snapshot is None:  # every evaluation under this plan has broken down
            return 0.0
        return self.plan.drift(self._snapshot).view(self._objective.coordinates.members, -1).amax(-1)

    def _evaluate(self, x: Tensor) -> Evaluation:
        def excess() -> Tensor:
            with open_posterior(self._objective.model) as posterior:
                shortfall, snapshot = self._tracker.shortfall(posterior, self._idle)
            self._snapshot = snapshot.detach()
            if not self._may_be_rigid:
                # A linear kernel has no curvature. But a lengthscale so long that the slope vanishes in rounding does
                # not make a function both increasing and decreasing.
                shortfall = shortfall.masked_fill(snapshot.margins.is_rigid.any(-1), math.nan)
            # Members that share parameters are one problem, whose inequality is the worst of theirs.
            return _SOFT_MAXIMUM * (shortfall.reshape(len(x), -1) / _SOFT_MAXIMUM).logsumexp(-1) + self._bias

        return self._objective.evaluate(x, excess)

    def _replan(self, x: Tensor, *, afresh: bool = False) -> None:
        self._plans, self._snapshot = self._plans + 1, None
        with self._objective.settled_at(x), open_posterior(self._objective.model) as posterior:
            self._tracker.replan(posterior, derived_seed(self._specification.seed, 7, self._plans), afresh=afresh)

    def _verify(self, x: Tensor) -> tuple[Tensor, Tensor]:
        seed, self._checks = derived_seed(self._specification.seed, 8, self._checks), self._checks + 1
        with self._objective.settled_at(x), open_posterior(self._objective.model) as posterior:
            self.check = verify_afresh(posterior, self._specification, self._num_samples, seed)
        self._last_checked = x
        return self.check.value.view(len(x), -1).to(x), self.check.standard_error.view(len(x), -1).to(x)

    def _score(self, probability: float) -> float:
        return float(score(torch.tensor(probability, dtype=torch.float64, device="cpu"), self._specification.level))
