"""A marginal likelihood as a float64 function of coordinates. Evaluating it never changes the model."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import HeteroskedasticNoise
from linear_operator.operators import DenseLinearOperator
from linear_operator.utils.errors import NanError, NotPSDError
from linear_operator.utils.warnings import NumericalWarning
from torch import Tensor

from ..errors import NonFiniteError
from ..evaluation import outcome_units, outputs_in_batch, scratch_state, seeded
from ..inputs import as_points, as_targets, as_tensor, held_targets
from ..numerics.normal import DeferredCovariance, ExactNormal
from ..numerics.optimiser import Evaluation
from .coordinates import Coordinates, DataScales
from .size import check_training_size

PENALTY_TERM = "chance_penalty"  # the added loss term that a fit replaces by a constraint
# What a trial step to absurd parameters can raise.
BREAKDOWNS = (NanError, NotPSDError, NonFiniteError, torch.linalg.LinAlgError)


class Objective:
    """The negative of a plain marginal likelihood, whose model must be in training mode.

    Attributes:
        batch_shape: The shape of the loss.
        coordinates: They have a member for each batch member, or just one if the batch shares any parameter.
    """

    def __init__(self, mll: Any, train_x: Any, train_y: Any, seed: int) -> None:
        self.mll, self.model, self.seed = mll, mll.model, seed
        self._parameters = [parameter for parameter in mll.parameters() if parameter.requires_grad]
        if not self._parameters:
            raise ValueError("The model has no trainable parameter, so there is nothing to fit. Unfreeze one.")
        if any(parameter.is_inference() for parameter in self._parameters):
            raise ValueError(
                "The model was built under torch.inference_mode, so it cannot be trained. Build it outside."
            )
        self.device = self._parameters[0].device
        self._x, self._y = self._data(train_x, train_y)
        self.dtype = self._x.dtype
        with seeded(seed, self.device), torch.no_grad():
            output = self.model(self._x)  # a variational model takes its initial state here
        if isinstance(self.model, gpytorch.models.ExactGP):
            check_training_size(output.lazy_covariance_matrix)
        self._event_ndim = len(output.event_shape)
        if train_y is None:
            held_targets(self.model, output.mean.shape[-self._event_ndim :])
        elif not isinstance(mll.likelihood, gpytorch.likelihoods.SoftmaxLikelihood):
            self._y = as_targets(self._y, "train_y", *output.event_shape)
        self.num_observations = output.event_shape.numel()
        self._is_dense = type(mll) is gpytorch.mlls.ExactMarginalLogLikelihood and _is_dense(output)

        with self.at(None):
            loss = self._loss()
            x = self.model.transform_inputs(self._x.double()) if hasattr(self.model, "input_transform") else self._x
        self.batch_shape = loss.shape
        # Only a Gaussian likelihood puts the targets on the scale of the latent function.
        self._is_regression = isinstance(mll.likelihood, gpytorch.likelihoods._GaussianLikelihoodBase)
        y = self._y.double() if self._is_regression else self._y.new_tensor([-1.0, 1.0], dtype=torch.float64)
        scales = DataScales.of(x.detach().double(), y, self._event_ndim if self._is_regression else 1)
        if hasattr(self.model, "_data_scales"):  # a basis model knows them over all its shards
            scales = DataScales(*self.model._data_scales())
        self.coordinates = Coordinates(mll, scales, loss.numel() if self._is_separable(loss) else 1)

    def _data(self, train_x: Any, train_y: Any) -> tuple[Tensor, Tensor]:
        if isinstance(self.model, gpytorch.models.ExactGP) and (train_x is not None or train_y is not None):
            raise ValueError("An exact GP holds its own data, so fit_mll takes no train_x or train_y. Drop them.")
        if train_x is None and train_y is None and getattr(self.model, "train_inputs", None) is not None:
            if len(self.model.train_inputs) != 1:
                raise ValueError("fit_mll needs a model of one input tensor. Join the inputs into its columns.")
            return as_tensor(self.model.train_inputs[0], "train_x"), as_tensor(self.model.train_targets, "train_y")
        if train_x is None or train_y is None:
            raise ValueError("This model holds no data. Pass both: fit_mll(mll, train_x=..., train_y=...).")
        like = self._parameters[0]
        return as_points(train_x, "train_x").to(like), as_tensor(train_y, "train_y").to(like)

    def _is_separable(self, loss: Tensor) -> bool:
        """Whether each batch member has parameters of its own and no others."""
        if loss.numel() == 1 or any(p.shape[: loss.ndim] != loss.shape for p in self._parameters):
            return False
        # A shared weight matrix can have the batch's size by chance, so see what the first member depends on.
        gradients = torch.autograd.grad(loss.flatten()[0], self._parameters, materialize_grads=True)
        return not any(gradient.reshape(loss.numel(), -1)[1:].any() for gradient in gradients)

    @contextlib.contextmanager
    def at(self, x: Tensor | None) -> Iterator[None]:
        """Inside the block, the model has the parameters at these coordinates."""
        values = None if x is None else self.coordinates.values(x)
        with (
            scratch_state(self.mll, training=True, values=values),
            seeded(self.seed, self.device),
            warnings.catch_warnings(),
        ):
            warnings.simplefilter("ignore", NumericalWarning)  # jitter at a trial point says nothing about the result
            self.model._added_loss_terms.pop(PENALTY_TERM, None)
            yield

    @contextlib.contextmanager
    def settled_at(self, x: Tensor) -> Iterator[Tensor]:
        """Like `at`, without gradients, after the forward pass that sets running statistics. Yields the loss."""
        with torch.no_grad(), self.at(x):
            yield self._loss()

    def _loss(self) -> Tensor:
        is_exact = isinstance(self.model, gpytorch.models.ExactGP)
        x, y = (
            (self.model.train_inputs[0], self.model.train_targets) if is_exact else (self._x.double(), self._y.double())
        )
        inputs = [x] if isinstance(getattr(self.mll.likelihood, "noise_covar", None), HeteroskedasticNoise) else []
        prior = self.model(x)
        loss = -self.mll(_held_dense(prior) if self._is_dense else prior, y, *inputs)
        return loss.sum(-1) if outputs_in_batch(self.model) else loss

    def evaluate(self, x: Tensor, excess: Callable[[], Tensor] | None = None) -> Evaluation:
        """The loss, and the inequality that `excess` computes from the model. Both are NaN after a breakdown."""
        x = x.detach().requires_grad_()
        parts = []
        try:
            with self.at(x):
                values = [self._loss().reshape(len(x), -1).mean(-1), *([] if excess is None else [excess()])]
            for value in values:
                gradient = torch.autograd.grad(value.sum(), x, retain_graph=True, materialize_grads=True)[0]
                parts += [value.detach(), gradient]
        except BREAKDOWNS:
            parts = [x.new_full((len(x),), math.nan), torch.zeros_like(x)]
        if len(parts) == 2:
            parts += [-x.new_ones(len(x)), torch.zeros_like(x)]
        return Evaluation(*parts)

    def training_error(self, x: Tensor) -> Tensor | None:
        """The root mean square of the targets minus the posterior mean (a basis model's mode), in the user's units."""
        if not self._is_regression:
            return None
        with self.settled_at(x), gpytorch.settings.debug(False), gpytorch.settings.skip_posterior_variances():
            model = self.model.eval()
            inputs = model.train_inputs[0] if isinstance(model, gpytorch.models.ExactGP) else self._x.double()
            prediction = model(inputs)
            centre = prediction.mean if isinstance(prediction, torch.distributions.Distribution) else prediction.mode
            centre = model.observe(centre) if hasattr(model, "observe") else centre  # an inverse problem
            square = (centre - self._y).square().flatten(-self._event_ndim).mean(-1)
            square = square if outputs_in_batch(model) else square.unsqueeze(-1)
            units = outcome_units(model)
        return (square if units is None else square * units[1].square()).mean(-1).sqrt()

    @torch.no_grad()
    def write(self, x: Tensor) -> None:
        """Set the real parameters, and let modules that keep running statistics see them."""
        for parameter, value in self.coordinates.values(x).items():
            parameter.copy_(value)
        with seeded(self.seed, self.device), warnings.catch_warnings():
            warnings.simplefilter("ignore", NumericalWarning)
            self.model.train()(self._x)


@torch.no_grad()
def _is_dense(prior: MultivariateNormal) -> bool:
    if type(prior) is not MultivariateNormal:
        return False
    return isinstance(prior.lazy_covariance_matrix.evaluate_kernel(), DenseLinearOperator)


def _held_dense(prior: MultivariateNormal) -> MultivariateNormal:
    """The same prior as an `ExactNormal`, whose density has a cheaper gradient than GPyTorch's."""
    covariance = prior.lazy_covariance_matrix.to_dense()
    return ExactNormal(prior.loc, DeferredCovariance.of(covariance.diagonal(dim1=-2, dim2=-1), lambda: covariance))
