"""Meet a chance constraint by changing a fitted posterior, and leaving its hyperparameters alone."""

from typing import Any

from ..errors import InfeasibleConstraintError
from ..evaluation import exact_algebra
from ..fitting.result import summarise
from .constraint import ChanceConstraint, check_constraint
from .corrected import CorrectedGP
from .posterior import describe
from .prediction import constants, frozen_posterior
from .refinement import find_correction


def correct_mean(model: Any, chance_constraint: ChanceConstraint) -> CorrectedGP:
    """Shift the posterior mean as little as meets the constraint, in the posterior's own norm.

    The covariance stays as it is, so the mean must clear each limit by the whole width of the band. That can move it
    far; `correct_posterior` is usually much nearer to the data. Arguments, result and errors are the same.

    Example:
        >>> import torch
        >>> from botorch.models import SingleTaskGP
        >>> from gpytorch_constraints import Bounded
        >>> x = torch.linspace(0, 1, 9, dtype=torch.float64).unsqueeze(-1)
        >>> chance = ChanceConstraint(Bounded(lower=0), domain=(0, 1), level=0.7)
        >>> corrected = correct_mean(SingleTaskGP(x, x.square()), chance)
        >>> round(chance.probability(corrected).item(), 1)
        0.7
    """
    return _correct(model, chance_constraint, shrink=False)


def correct_posterior(model: Any, chance_constraint: ChanceConstraint) -> CorrectedGP:
    """The Gaussian process nearest to the model's posterior, in KL divergence, that meets the constraint.

    It moves the mean and narrows the band where the shapes are at risk, and changes little elsewhere. It never
    widens the band. A model that already meets the level comes back with the same posterior.

    Args:
        model: A fitted model of any kind that `ChanceConstraint` takes, in either mode. It is left untouched. Each
            member of a batch is corrected on its own.
        chance_constraint: The shapes, their place and the level. It is left untouched too.

    Returns:
        A `CorrectedGP`, which holds a copy of the model. No gradient flows through the search.

    Raises:
        InfeasibleConstraintError: If the level is out of reach. Its `best_value` is the best probability found.

    Example:
        >>> import torch
        >>> from botorch.models import SingleTaskGP
        >>> from gpytorch_constraints import Increasing
        >>> x = torch.linspace(0, 1, 9, dtype=torch.float64).unsqueeze(-1)
        >>> chance = ChanceConstraint(Increasing(), domain=(0, 1))
        >>> corrected = correct_posterior(SingleTaskGP(x, (5 * x).tanh()), chance)
        >>> round(chance.verify(corrected).value.item(), 2)
        0.95
    """
    return _correct(model, chance_constraint, shrink=True)


def _correct(model: Any, chance_constraint: ChanceConstraint, *, shrink: bool) -> CorrectedGP:
    check_constraint(chance_constraint, describe(model).anchors.shape[-1])
    specification, posterior = chance_constraint._specification, frozen_posterior(model)
    with constants(), exact_algebra():
        correction, failed = find_correction(posterior, specification, shrink=shrink)
    if failed.any():
        best = correction.probability
        where = f" (batch members {failed.nonzero().squeeze(-1).tolist()})" if failed.ndim else ""
        remedy = (
            "Check that the shapes agree with each other, and that the model has the freedom to take them; or lower "
            "the level, loosen the limits or shrink the domain. For a rough kernel, pass points in place of a domain."
            if shrink
            else "The band is too wide for the limits, or they contradict each other. Use correct_posterior, which "
            "narrows the band too, or lower the level."
        )
        raise InfeasibleConstraintError(
            f"No {'Gaussian correction' if shrink else 'shift of the mean'} reaches the level {specification.level}: "
            f"the best probability found was {summarise(best[failed])}{where}. {remedy}",
            best.to(posterior.dtype),
        )
    return CorrectedGP(model, specification, correction, posterior)
