"""Fit a model's parameters, and meet its chance constraint if it has one."""

from typing import Any

from gpytorch.mlls import MarginalLogLikelihood

from .chance.fit import fit_with_constraint, split
from .chance.mll import check_mll
from .fitting.result import FitResult
from .fitting.runs import Settings, fit_unconstrained, opened_fit, report
from .inputs import as_integer

_QUIET_SECONDS = 3


def fit_mll(
    mll: MarginalLogLikelihood,
    *,
    train_x: Any = None,
    train_y: Any = None,
    num_restarts: int = Settings.num_restarts,
    max_iterations: int = Settings.max_iterations,
    seed: int = 0,
    progress: bool = True,
) -> FitResult:
    """Maximise a marginal likelihood by a quasi-Newton method, and leave the model in eval mode.

    If the objective holds a chance constraint, the fit meets it: the result is the best likelihood found among
    parameters whose probability, checked by plain Monte Carlo, is at least the level. The work is done in float64 with
    exact solves. Parameters with `requires_grad=False` stay as they are.

    Args:
        mll: A GPyTorch marginal likelihood, or a `ChanceConstrainedMLL`.
        train_x: The inputs, for a variational model, which does not hold them.
        train_y: The targets, likewise.
        num_restarts: How many starts on the data's own scale to try, besides the model's current parameters.
        max_iterations: The most evaluations in one run of the optimiser.
        seed: Fixes the starts and any randomness in the model. The global generator is left alone.
        progress: Whether to show progress, on standard error, once the fit has taken three seconds.

    Returns:
        `.loss`, `.converged` and `.training_error`. With a constraint, also `.probability`, `.standard_error`,
        `.resolution`, `.likelihood_cost`, `.unconstrained_loss` and `.unconstrained_training_error`.

    Raises:
        InfeasibleConstraintError: If the level is out of reach. After any error the model is as it was.
    """
    check_mll(mll)
    settings = Settings(
        train_x,
        train_y,
        as_integer(num_restarts, "num_restarts"),
        as_integer(max_iterations, "max_iterations", 1),
        as_integer(seed, "seed"),
        _QUIET_SECONDS if progress else None,
    )
    if split(mll)[1] is not None:
        return fit_with_constraint(mll, settings)
    with opened_fit(mll, mll, settings) as fit:
        outcome = fit_unconstrained(fit)
        result = report(fit.objective, outcome)
        fit.objective.write(outcome.x)
    return result
