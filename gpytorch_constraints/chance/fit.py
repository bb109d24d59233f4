"""The fit of an objective that holds a chance constraint, for `fit_mll` and for BoTorch's `fit_gpytorch_mll`."""

import dataclasses
from typing import Any

from ..fitting.objective import PENALTY_TERM
from ..fitting.result import FitResult
from ..fitting.runs import Outcome, Settings, fit_unconstrained, opened_fit, report
from .constrained_fit import ConstrainedFit
from .constraint import ChanceConstraint
from .multiplier import Multiplier


def split(mll: Any) -> tuple[Any, ChanceConstraint | None]:
    """The plain objective, and the chance constraint if there is one."""
    if isinstance(chance := getattr(mll, "chance_constraint", None), ChanceConstraint):
        return mll.mll, chance
    return mll, mll.model.chance_constraint if PENALTY_TERM in mll.model._added_loss_terms else None


def fit_with_constraint(mll: Any, settings: Settings) -> FitResult:
    plain, chance = split(mll)
    assert chance is not None
    with opened_fit(mll, plain, settings) as fit:
        constrained, objective = ConstrainedFit(fit, chance._specification), fit.objective
        baseline = fit_unconstrained(fit)
        solution = constrained.solve(baseline)
        result, free = report(objective, Outcome(solution.x, solution.converged)), report(objective, baseline)
        objective.write(solution.x)
        chance._resume_from(constrained.plan, Multiplier.settled(solution.multiplier, constrained.batch_shape))
    resolution = None if constrained.check is None else constrained.check.resolution
    return dataclasses.replace(
        result,
        probability=solution.probability.view(constrained.batch_shape).to(result.loss),
        standard_error=solution.standard_error.view(constrained.batch_shape).to(result.loss),
        resolution=None if resolution is None else resolution.to(result.loss),
        unconstrained_loss=free.loss,
        unconstrained_training_error=free.training_error,
        likelihood_cost=(result.loss - free.loss) * objective.num_observations,
    )


def take_over_botorch_fit(model: Any) -> None:
    """Make `fit_gpytorch_mll` meet the constraint. Its own optimiser never calls `step`, and ends below the level.

    It leaves the fit to a model's `custom_fit`, and offers an objective no such hook.
    """
    model.custom_fit = _custom_fit


def _custom_fit(mll: Any, **options: Any) -> Any:
    """BoTorch's own fit for a plain objective. With a constraint, that only gives a start, and only if customised."""
    from botorch.fit import fit_gpytorch_mll  # it is the caller, so it is there

    is_plain = split(mll)[1] is None
    if is_plain or hasattr(type(mll.model), "custom_fit") or any(value is not None for value in options.values()):
        del mll.model.custom_fit
        try:
            fit_gpytorch_mll(mll, **options)
        finally:
            take_over_botorch_fit(mll.model)
    if not is_plain:
        fit_with_constraint(mll, Settings())
    return mll
