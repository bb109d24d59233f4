"""Fit a model's parameters, and meet its chance constraint if it has one."""

import dataclasses
from typing import Any

import torch
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor
from tqdm import tqdm

from .chance.constrained_fit import ConstrainedFit
from .chance.constraint import ChanceConstraint
from .chance.mll import ChanceConstrainedMLL, check_mll
from .chance.model import ChanceConstrainedGP
from .chance.multiplier import Multiplier
from .evaluation import restored_on_failure
from .fitting.objective import Objective
from .fitting.result import FitResult
from .fitting.runs import Outcome, fit_unconstrained
from .inputs import as_integer

_QUIET_SECONDS = 3


def fit_mll(
    mll: MarginalLogLikelihood,
    *,
    train_x: Any = None,
    train_y: Any = None,
    num_restarts: int = 5,
    max_iterations: int = 500,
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
    num_restarts, seed = as_integer(num_restarts, "num_restarts"), as_integer(seed, "seed")
    max_iterations = as_integer(max_iterations, "max_iterations", 1)
    plain, chance = _split(mll)
    with (
        torch.inference_mode(False),
        restored_on_failure(mll),
        torch.enable_grad(),
        tqdm(delay=_QUIET_SECONDS, disable=not progress, leave=False, unit=" steps") as bar,
    ):
        mll.train()
        objective = Objective(plain, train_x, train_y, seed)
        starts = [objective.coordinates.current(), *(objective.coordinates.start(n, seed) for n in range(num_restarts))]
        if chance is None:
            outcome = fit_unconstrained(objective, starts, max_iterations, bar)
            result = _report(objective, outcome)
        else:
            fit = ConstrainedFit(objective, chance._specification, max_iterations, bar)
            fit.refuse_bad_input(starts[-1])
            baseline = fit_unconstrained(objective, starts, max_iterations, bar)
            outcome, check, plan, multiplier = fit.solve(baseline, starts)
            result, free = _report(objective, outcome), _report(objective, baseline)
            result = dataclasses.replace(
                result,
                probability=check.value.to(result.loss),
                standard_error=check.standard_error.to(result.loss),
                resolution=None if check.resolution is None else check.resolution.to(result.loss),
                unconstrained_loss=free.loss,
                unconstrained_training_error=free.training_error,
                likelihood_cost=(result.loss - free.loss) * objective.num_observations,
            )
            chance._resume_from(plan, Multiplier.settled(multiplier, check.value.shape))
        objective.write(outcome.x)
    mll.eval()
    return result


def _split(mll: Any) -> tuple[MarginalLogLikelihood, ChanceConstraint | None]:
    """The plain objective, and the chance constraint if there is one."""
    if isinstance(mll, ChanceConstrainedMLL):
        return mll.mll, mll.chance_constraint
    return mll, mll.model.chance_constraint if isinstance(mll.model, ChanceConstrainedGP) else None


def _report(objective: Objective, outcome: Outcome) -> FitResult:
    error: Tensor | None = objective.training_error(outcome.x)
    with objective.settled_at(outcome.x) as loss:
        dtype = objective.dtype
        return FitResult(loss.to(dtype), bool(outcome.converged.all()), None if error is None else error.to(dtype))
