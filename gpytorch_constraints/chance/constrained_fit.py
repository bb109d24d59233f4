"""Maximise a likelihood subject to a chance constraint, giving the last word to plain Monte Carlo."""

import contextlib
import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..errors import InfeasibleConstraintError
from ..fitting.objective import BREAKDOWNS, Objective
from ..fitting.result import summarise
from ..fitting.runs import ROUGH, SCOUTING_ITERATIONS, Outcome, best_of, run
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
_NEARLY = 0.05  # a shortfall that the final run will surely close
_SOFT_MAXIMUM = 0.01


class Solution(NamedTuple):
    outcome: Outcome
    verification: Verification
    plan: Plan | None
    multiplier: Tensor


class ConstrainedFit:
    def __init__(self, objective: Objective, specification: Specification, max_iterations: int, bar: tqdm) -> None:
        self._objective, self._specification = objective, specification
        self._max_iterations, self._bar = max_iterations, bar
        self._tracker = Tracker(specification, search.SCOUTING)
        self._snapshot: Snapshot | None = None
        self._plans = 0
        self._may_be_rigid = False
        self._bias: Tensor | float = 0.0  # what the checks have shown the shortfall to miss

        level = specification.level
        self._num_samples = max(100_000, round(1e6 * level * (1 - level)))
        error = math.sqrt(level * (1 - level) / self._num_samples)
        # Aim a little high, so that a check passes although it is noisy.
        self._aim = level + min(3 * error, (1 - level) / 2)
        self._highest = self._aim + min(3.5 * error, (1 - level) / 2)

    def refuse_bad_input(self, x: Tensor) -> None:
        """Raise now, not after the unconstrained fit, if the shapes do not suit the model."""
        with self._objective.settled_at(x), open_posterior(self._objective.model) as posterior:
            plan = self._tracker.replan(posterior, self._specification.seed)
            self._may_be_rigid = bool(plan.snapshot(posterior).margins.is_rigid.any())
        if plan.exponent.shape != self._objective.batch_shape and self._objective.coordinates.members > 1:
            raise ValueError(
                f"The points make a batch of shape {tuple(plan.exponent.shape)}, but the model's is "
                f"{tuple(self._objective.batch_shape)}. To fit, give each model in the batch one set of points."
            )

    def solve(self, unconstrained: Outcome, starts: list[Tensor]) -> Solution:
        self._replan(unconstrained.x)
        self._bias = self._score(self._aim) - self._score(self._specification.level)
        settled = self._evaluate(unconstrained.x).excess < 0
        x = unconstrained.x
        if not settled.all():
            # Gradual runs all pass near an unconstrained optimum, so one is enough. The others stay near their starts.
            runs = [(unconstrained.x, True), *((start, False) for start in starts)]
            x, merit = best_of(self._scout(*run, f"{number + 1}/{len(runs)}") for number, run in enumerate(runs))
            x = choose(settled | merit.isinf(), unconstrained.x, x)
        best = unconstrained.x.new_zeros(self._objective.batch_shape)
        accepted = None
        # A dead end here means that even the best run ended at parameters too extreme to evaluate.
        with contextlib.suppress(*_DEAD_ENDS):
            for solution in self._finish(x):
                best = best.maximum(solution.verification.value)
                if (solution.verification.value >= self._specification.level).all():
                    accepted = solution
        if accepted is None:
            raise self._out_of_reach(best)
        return accepted

    def _out_of_reach(self, best: Tensor) -> InfeasibleConstraintError:
        level = self._specification.level
        where = f" (batch members {(best < level).nonzero().squeeze(-1).tolist()})" if best.ndim else ""
        return InfeasibleConstraintError(
            f"The level {level} is out of reach: the best probability found was {summarise(best)}{where}, and the "
            "model is unchanged. Check that the shapes agree with each other and with the data; or lower the level, "
            "loosen the limits, shrink the domain, or free more parameters (the noise, the mean).",
            best.to(self._objective.dtype),
        )

    def _scout(self, start: Tensor, gradual: bool, label: str) -> tuple[Tensor, Tensor]:
        """A short run on coarse points. Its merit is the loss, or far more if the level is not in sight."""
        self._bar.set_description(f"constraint, start {label}", refresh=False)
        try:
            self._replan(start, afresh=True)
        except _DEAD_ENDS:
            return start, start.new_full((len(start),), math.inf)
        optimiser = Optimiser(self._evaluate, start, ROUGH, gradual=gradual)
        self._run(optimiser, min(SCOUTING_ITERATIONS, self._max_iterations), drift=1.5)
        loss, _, excess, _ = optimiser.current
        return optimiser.x, torch.where(
            excess < _NEARLY, loss + optimiser.multiplier * excess.clamp_min(0), 1e12 * (1 + excess)
        )

    def _finish(self, x: Tensor) -> Iterator[Solution]:
        """Converge on fine points, check by Monte Carlo, and shift the target by what the check shows, in turns."""
        self._bar.set_description("constraint, final", refresh=False)
        self._tracker.effort = search.TRAINING
        self._replan(x, afresh=True)
        optimiser = Optimiser(self._evaluate, x, ROUGH / 10)
        level = self._specification.level
        for attempt in range(_CHECKS):
            self._run(optimiser, self._max_iterations, drift=0.5)
            check = self._verify(optimiser.x, attempt)
            yield Solution(Outcome(optimiser.x, optimiser.finished), check, self._tracker.plan, optimiser.multiplier)
            lowest, excess = check.value.reshape(len(x), -1).amin(-1), optimiser.current.excess
            pending = (lowest < level) | ((excess > -_NEARLY) & (lowest > self._highest))
            stuck = (lowest < level) & ~(excess < _NEARLY)
            if not pending.any() or (stuck.any() and attempt > 0):
                return
            correction = self._score(self._aim) - score(lowest, level) - excess
            self._bias = self._bias + correction.clamp(-0.5, 0.5).where(pending & (excess < _NEARLY), 0.0)
            optimiser.restart(pending)

    def _run(self, optimiser: Optimiser, iterations: int, drift: float) -> None:
        """Run, making a new plan whenever the model has outgrown the old one."""
        since = 0

        def keep_plan_fresh() -> None:
            nonlocal since
            since += 1
            plan, snapshot = self._tracker.plan, self._snapshot
            ending = bool(optimiser.finished.all())
            if plan is not None and snapshot is not None and (ending or since >= 8) and plan.drift(snapshot) > drift:
                with contextlib.suppress(*_DEAD_ENDS):
                    self._replan(optimiser.x)
                optimiser.restart(torch.ones_like(optimiser.finished))
                since = 0

        run(optimiser, iterations, self._bar, keep_plan_fresh)

    def _evaluate(self, x: Tensor) -> Evaluation:
        def excess() -> Tensor:
            with open_posterior(self._objective.model) as posterior:
                shortfall, _, snapshot = self._tracker.shortfall(posterior)
            self._snapshot = snapshot.detach()
            if not self._may_be_rigid:
                # A linear kernel has no curvature. But a lengthscale so long that the slope vanishes in rounding does
                # not make a function both increasing and decreasing.
                shortfall = shortfall.masked_fill(snapshot.margins.is_rigid.any(-1), math.nan)
            # Members that share parameters are one problem, whose inequality is the worst of theirs.
            return _SOFT_MAXIMUM * (shortfall.reshape(len(x), -1) / _SOFT_MAXIMUM).logsumexp(-1) + self._bias

        return self._objective.evaluate(x, excess)

    def _replan(self, x: Tensor, *, afresh: bool = False) -> None:
        self._plans += 1
        with self._objective.settled_at(x), open_posterior(self._objective.model) as posterior:
            self._tracker.replan(posterior, derived_seed(self._specification.seed, 7, self._plans), afresh=afresh)

    def _verify(self, x: Tensor, attempt: int) -> Verification:
        specification, seed = self._specification, derived_seed(self._specification.seed, 8, attempt)
        with self._objective.settled_at(x), open_posterior(self._objective.model) as posterior:
            return verify_afresh(posterior, specification, self._num_samples, seed)

    def _score(self, probability: float) -> float:
        return float(score(torch.tensor(probability, dtype=torch.float64, device="cpu"), self._specification.level))
