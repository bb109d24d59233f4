"""The wrapper that puts a chance constraint on a model the user already has."""

from typing import Any

from gpytorch.distributions import MultivariateNormal
from gpytorch.mlls import MarginalLogLikelihood
from torch import Tensor

from ..evaluation import exact_algebra, outputs_in_batch
from ..inputs import as_targets
from .constraint import ChanceConstraint, check_constraint
from .fit import take_over_botorch_fit
from .model import ChanceConstrainedGP
from .posterior import describe


class ChanceConstrainedMLL(MarginalLogLikelihood):
    """A marginal likelihood minus a chance constraint's penalty: the package's likelihood wrapper.

    It wraps the marginal likelihood, not the observation likelihood, because the constraint concerns the posterior of
    the whole model. For a model that you write yourself, `ChanceConstrainedGP` does the same with the stock MLL.

    Args:
        mll: An exact MLL, a leave-one-out pseudo-likelihood or an ELBO.
        chance_constraint: The constraint on `mll.model`. In your own loop, call its `step` after each optimiser step.

    Example:
        >>> import gpytorch, torch
        >>> from botorch.models import SingleTaskGP
        >>> from gpytorch_constraints import Increasing, fit_mll
        >>> x = torch.linspace(0, 1, 12, dtype=torch.float64).unsqueeze(-1)
        >>> model = SingleTaskGP(x, (3 * x).tanh())
        >>> mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
        >>> result = fit_mll(ChanceConstrainedMLL(mll, ChanceConstraint(Increasing(), (0, 1))))
        >>> bool(result.probability >= 0.95)
        True
    """

    def __init__(self, mll: MarginalLogLikelihood, chance_constraint: ChanceConstraint) -> None:
        check_mll(mll)
        if isinstance(mll, ChanceConstrainedMLL) or isinstance(mll.model, ChanceConstrainedGP):
            raise ValueError(
                "This objective already holds a chance constraint, so wrapping it would penalise twice. Train a "
                "ChanceConstrainedGP with the stock MLL, and put all the shapes in one ChanceConstraint."
            )
        check_constraint(chance_constraint, describe(mll.model).anchors.shape[-1])
        super().__init__(mll.likelihood, mll.model)
        self.mll = mll
        self.chance_constraint = chance_constraint
        take_over_botorch_fit(mll.model)

    def forward(self, output: MultivariateNormal, target: Any, *args: Any, **kwargs: Any) -> Tensor:
        """The wrapped objective, with exact solves at any size, minus the penalty."""
        if not isinstance(target, Tensor) or target.shape[-2:] == (output.event_shape[0], 1):
            target = as_targets(target, "target", *output.event_shape).to(output.loc)
        with exact_algebra():
            value = self.mll(output, target, *args, **kwargs)
        penalty = self.chance_constraint.penalty(self.model)
        if outputs_in_batch(self.model):  # the value has an entry per output, and their sum must hold one penalty
            penalty = penalty.unsqueeze(-1) / self.model.num_outputs
        return value - penalty


def check_mll(mll: Any) -> None:
    """Refuse anything but a marginal likelihood that returns one total."""
    if not isinstance(mll, MarginalLogLikelihood):
        raise ValueError(
            f"mll is a {type(mll).__name__}; expected a marginal likelihood, such as "
            "ExactMarginalLogLikelihood(likelihood, model) or VariationalELBO(likelihood, model, num_data)."
        )
    if not getattr(mll, "combine_terms", True):
        raise ValueError("mll has combine_terms=False, which leaves no total to optimise. Use combine_terms=True.")
