"""The marginal likelihood of a basis model, given that its shapes hold."""

from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.mlls import ExactMarginalLogLikelihood, MarginalLogLikelihood
from torch import Tensor

from ..inputs import as_integer, as_targets
from ..numerics.truncated.probability import log_probability
from .conditioning import Conditioned
from .model import BasisGP

_MOST_FUNCTIONS = 3000


class TruncatedMLL(MarginalLogLikelihood):
    """`(log p(y) + log P(shapes | y) - log P(shapes)) / n`, with the stock MLL's priors on the hyperparameters.

    The stock MLL scores the data under all functions, and this under those that have the shapes. It is deterministic
    and differentiable in the hyperparameters, and costs far more. It refuses bounds on a sum of blocks, and
    equalities, which include a cell that two regions force to be flat: put a knot where they meet.

    Args:
        mll: The `ExactMarginalLogLikelihood` of a `BasisGP`.
        seed: Fixes any directions behind the two probabilities.

    Example:
        >>> from gpytorch_constraints import HatBasis, Increasing
        >>> model = BasisGP([0.0, 0.5, 1.0], [0.0, 0.4, 1.0], HatBasis.uniform((0, 1), 6), Increasing())
        >>> stock = ExactMarginalLogLikelihood(model.likelihood, model)
        >>> data = model(*model.train_inputs), model.train_targets
        >>> bool(TruncatedMLL(stock)(*data) > stock(*data))
        True
    """

    def __init__(self, mll: ExactMarginalLogLikelihood, *, seed: int = 0) -> None:
        if not isinstance(mll, ExactMarginalLogLikelihood) or not isinstance(mll.model, BasisGP):
            raise ValueError(
                f"mll is a {type(mll).__name__} of a {type(getattr(mll, 'model', None)).__name__}; expected "
                "ExactMarginalLogLikelihood(model.likelihood, model) for a BasisGP."
            )
        super().__init__(mll.likelihood, mll.model)
        self.mll, self.seed = mll, as_integer(seed, "seed")
        self._check()

    def _check(self) -> None:
        if self.model._rows.num_bounds:
            raise ValueError(
                "TruncatedMLL cannot weigh a bound on a sum of blocks. Fit with the stock MLL, or use one block."
            )
        if self.model.basis.num_functions > _MOST_FUNCTIONS:
            raise ValueError(
                f"The basis has {self.model.basis.num_functions:,} functions, and TruncatedMLL takes up to "
                f"{_MOST_FUNCTIONS:,}. Fit with the stock MLL, or use fewer knots."
            )

    def forward(self, output: MultivariateNormal, target: Any, *args: Any) -> Tensor:
        """`output` is the model's prior at its training inputs, and `target` its training targets."""
        self._check()
        held = self.model.train_targets
        if target is not held and not torch.equal(as_targets(target, "target", held.shape[-1]).to(held), held):
            raise ValueError("target differs from the model's train_targets. Call model.set_train_data first.")
        value = self.mll(output, held, *args)
        prior, observations, rows, limits = self.model._problem()
        if not len(rows):
            return value
        value = value.expand(torch.broadcast_shapes(value.shape, limits.shape[:-1]))
        gaussian, logs = Conditioned(prior, observations), []
        for centre, root in ((gaussian.mean, gaussian.root), (prior.mean, gaussian.prior_root)):
            matrix, room = rows.in_coordinates(centre, root, limits)
            matrix = matrix.expand(*value.shape, -1, -1).reshape(value.numel(), *matrix.shape[-2:])
            logs.append(
                log_probability(matrix, room.expand(*value.shape, -1).reshape(value.numel(), -1), seed=self.seed)
            )
        return value + ((logs[0] - logs[1]).view(value.shape) / output.event_shape.numel()).to(value)
