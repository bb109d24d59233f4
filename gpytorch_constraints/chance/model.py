"""Exact GPs that save their data, and one that carries its own chance constraint."""

from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.mlls import AddedLossTerm
from gpytorch.models import ExactGP
from linear_operator import to_linear_operator
from torch import Tensor, nn

from .. import saving
from ..evaluation import exact_algebra, scratch_state
from ..fitting.objective import PENALTY_TERM
from ..inputs import as_points, as_training_data
from .constraint import ChanceConstraint, check_constraint
from .fit import take_over_botorch_fit


class DataHoldingGP(ExactGP):
    """An `ExactGP` whose modules follow float64 data, and whose `state_dict` holds the data."""

    def __setattr__(self, name: str, value: Any) -> None:
        # NumPy and pandas data arrive as float64, while GPyTorch's modules start as float32.
        if (
            isinstance(value, nn.Module)
            and self.train_targets is not None
            and self.train_targets.dtype == torch.float64
        ):
            value.double()
        super().__setattr__(name, value)

    def _replacements(self, inputs: Any, targets: Any) -> tuple[Any, Any]:
        """The arguments of `set_train_data`, with the current data for those left out."""
        if isinstance(inputs, tuple | list) and len(inputs) == 1 and isinstance(inputs[0], Tensor):
            inputs = inputs[0]
        return self.train_inputs[0] if inputs is None else inputs, self.train_targets if targets is None else targets

    def _store(self, x: Tensor, y: Tensor, strict: bool) -> None:
        super().set_train_data(x.to(self.train_inputs[0]), y.to(self.train_inputs[0]), strict)

    def _entries(self) -> dict[str, Tensor]:
        entries = {"train_x": self.train_inputs[0], "train_y": self.train_targets}
        if isinstance(self.likelihood, FixedNoiseGaussianLikelihood):  # data too, which GPyTorch does not save
            entries["train_noise"] = self.likelihood.noise_covar.noise
        return {"format_version": torch.tensor(saving.FORMAT_VERSION), **entries}

    def _restore(self, saved: dict[str, Tensor]) -> None:
        self.set_train_data(saved["train_x"].clone(), saved["train_y"].clone(), strict=False)
        if "train_noise" in saved:
            self.likelihood.noise_covar.noise = saved["train_noise"].to(self.train_targets, copy=True)

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: entry.detach() for name, entry in self._entries().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, strict: bool, *reports: Any) -> None:
        if saved := saving.take_entries(state_dict, prefix, self._entries(), reports[0]):
            self._restore(saved)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *reports)


class ChanceConstrainedGP(DataHoldingGP):
    """An `ExactGP` whose marginal likelihood includes a chance constraint's penalty.

    Subclass it and write `forward`, as for any `ExactGP`. Train it with `fit_mll`, or with the stock MLL in a loop that
    calls `chance_constraint.step(model)`. To constrain a model of another class, use `ChanceConstrainedMLL`.

    Args:
        train_x: `... x n x d`, or a vector for one input. With float64 data, the modules become float64 too.
        train_y: `... x n`, or `... x n x tasks` with a multitask likelihood.
        likelihood: A Gaussian likelihood.
        chance_constraint: The constraint on this model's posterior.

    Example:
        >>> import gpytorch
        >>> from gpytorch_constraints import Bounded
        >>> class PositiveGP(ChanceConstrainedGP):
        ...     def __init__(self, x, y):
        ...         chance = ChanceConstraint(Bounded(lower=0), domain=(0, 1))
        ...         super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(), chance)
        ...         self.mean_module = gpytorch.means.ConstantMean()
        ...         self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        ...
        ...     def forward(self, x):
        ...         return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))
        >>> model = PositiveGP([0.0, 0.4, 1.0], [0.9, 0.1, 0.5])
    """

    def __init__(self, train_x: Any, train_y: Any, likelihood: Any, chance_constraint: ChanceConstraint) -> None:
        train_x, train_y = as_training_data(train_x, train_y, getattr(likelihood, "num_tasks", None))
        check_constraint(chance_constraint, train_x.shape[-1])
        super().__init__(train_x, train_y, likelihood)
        self.chance_constraint = chance_constraint
        self.register_added_loss_term(PENALTY_TERM)
        self.update_added_loss_term(PENALTY_TERM, _Penalty(self))
        take_over_botorch_fit(self)

    def __call__(self, x: Any, **kwargs: Any) -> MultivariateNormal:
        """The prior at the training inputs in training mode; in eval mode the posterior, exact at any size."""
        train_x = self.train_inputs[0]
        x = as_points(x, "x", train_x.shape[-1]).to(train_x)
        if self.training or x.dtype == torch.float64:
            with exact_algebra():
                return super().__call__(x, **kwargs)
        # A shape often calls for a long lengthscale and a large variance, under which float32 cancels to nothing.
        with scratch_state(self, training=False):
            posterior = super().__call__(x.double(), **kwargs)
            covariance = to_linear_operator(posterior.covariance_matrix.to(x))
            return type(posterior)(posterior.mean.to(x), covariance)

    def get_fantasy_model(self, inputs: Any, targets: Tensor, **kwargs: Any) -> "ChanceConstrainedGP":
        if self.prediction_strategy is None and not self.training:  # a float32 prediction leaves no caches behind
            with exact_algebra():
                super().__call__(self.train_inputs[0][..., :1, :])
        return super().get_fantasy_model(inputs, targets, **kwargs)

    def set_train_data(self, inputs: Any = None, targets: Any = None, strict: bool = True) -> None:
        """Replace the data, which are converted and checked as in the constructor."""
        x, y = self._replacements(inputs, targets)
        self._store(*as_training_data(x, y, getattr(self.likelihood, "num_tasks", None)), strict)


class _Penalty(AddedLossTerm):
    """Holds the model and no tensor, so that copying and pickling work in the middle of training."""

    def __init__(self, model: ChanceConstrainedGP) -> None:
        self.model = model

    def loss(self, *params: Any) -> Tensor:
        model = self.model
        if not model.training:  # the MLL is scoring held-out data
            return model.train_targets.new_zeros(())
        # The exact MLL adds this term, then divides by the number of observations.
        count = model.train_inputs[0].shape[-2] * getattr(model.likelihood, "num_tasks", 1)
        return -count * model.chance_constraint.penalty(model)
