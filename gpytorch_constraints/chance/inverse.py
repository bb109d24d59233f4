"""A Gaussian process that is observed through a linear map."""

import contextlib
import math
from collections.abc import Sequence
from typing import Any

import gpytorch
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.kernels import GridKernel, Kernel
from gpytorch.likelihoods import _GaussianLikelihoodBase
from gpytorch.means import Mean
from torch import Tensor

from ..evaluation import scratch_state
from ..inputs import as_points, as_targets, as_tensor, broadcast_shape, common_dtype
from .forward import ForwardMap
from .inverse_prior import default_prior
from .model import DataHoldingGP
from .prediction import frozen_posterior, predict

_MOST_ROWS = 20_000  # the side of a dense matrix of 3 GB


class LinearInverseGP(DataHoldingGP):
    """The function `f` behind data `train_y = forward_operator @ f(grid) + noise`.

    In training mode, `model(grid)` is the prior of the noiseless data, so the stock MLL trains it. In eval mode,
    `model(x)` is the posterior of `f` at any points, exact at any size and differentiable in x. Chance constraints and
    corrections apply as to any other model.

    Args:
        grid: The `... x N x d` points whose values the operator takes, in any arrangement; or a vector for one input.
        forward_operator: `... x n x N`: a dense or sparse tensor, an array, a SciPy matrix or operator, or a
            LinearOperator, which is only multiplied. It is a constant, and takes no gradient.
        train_y: `... x n`.
        likelihood: A Gaussian likelihood of one task.
        mean_module: The prior mean of `f`. By default a constant, which starts where it best explains the data.
        covar_module: The kernel of `f`. By default a scaled Matern 5/2, which starts on the scale of grid and data.

    Example:
        >>> from gpytorch_constraints import Bounded, ChanceConstraint, correct_posterior
        >>> grid = torch.linspace(0, 1, 50, dtype=torch.float64)
        >>> running_total = torch.ones(50, 50).tril()[4::5] / 50
        >>> totals = running_total.double() @ torch.sin(6 * grid).clamp_min(0)
        >>> noise = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full_like(totals, 1e-5))
        >>> model = LinearInverseGP(grid, running_total, totals, noise)
        >>> rate = correct_posterior(model, ChanceConstraint(Bounded(lower=0), domain=(0, 1)))
        >>> bool(rate(grid).mean.min() > 0)
        True
    """

    _prediction: "_Prediction"

    def __init__(
        self,
        grid: Any,
        forward_operator: Any,
        train_y: Any,
        likelihood: Any,
        *,
        mean_module: Mean | None = None,
        covar_module: Kernel | None = None,
    ) -> None:
        if not isinstance(likelihood, _GaussianLikelihoodBase) or hasattr(likelihood, "num_tasks"):
            raise ValueError(
                f"likelihood is a {type(likelihood).__name__}; expected a Gaussian likelihood of one task, such as "
                "GaussianLikelihood() or FixedNoiseGaussianLikelihood(noise)."
            )
        for name, module in (("mean_module", mean_module), ("covar_module", covar_module)):
            if not isinstance(module, torch.nn.Module | None):
                raise ValueError(
                    f"{name} is {module!r}; expected a GPyTorch module, such as ZeroMean() or RBFKernel(), or None."
                )
        is_structured = covar_module is not None and any(isinstance(m, GridKernel) for m in covar_module.modules())
        _check_size(getattr(forward_operator, "shape", ()), is_structured)  # before the operator is copied
        operator = ForwardMap(forward_operator)
        grid, train_y = _checked(grid, operator, train_y)
        batch_shape = torch.broadcast_shapes(grid.shape[:-2], operator.shape[:-2], train_y.shape[:-1])
        _check_noise(likelihood, batch_shape, train_y.shape[-1])
        # Members share the covariances unless they have a kernel each, as by default they do.
        members = batch_shape if covar_module is None else getattr(covar_module, "batch_shape", ())
        _check_size((*members, *operator.shape[-2:]), is_structured)
        super().__init__(grid, train_y, likelihood)
        self._observation_map = operator
        if mean_module is None or covar_module is None:
            mean, kernel = default_prior(grid, operator, train_y, mean_module)
        self.mean_module = mean if mean_module is None else mean_module
        self.covar_module = kernel if covar_module is None else covar_module
        self._clear_cache()

    @property
    def grid(self) -> Tensor:
        return self.train_inputs[0]

    @property
    def forward_operator(self) -> Any:
        return self._observation_map.operator

    def forward(self, x: Tensor) -> MultivariateNormal:
        """The prior of `f`."""
        return MultivariateNormal(self.mean_module(x), self.covar_module(x))

    def __call__(self, x: Any = None) -> MultivariateNormal:
        """In training mode the prior of the noiseless data; in eval mode the posterior of `f` at x or on the grid."""
        x = self.grid if x is None else as_points(x, "x", self.grid.shape[-1])
        if self.training:
            if not torch.equal(x.to(self.grid), self.grid):
                raise ValueError("In training mode the model takes its grid. To predict at other points, call eval().")
            dtype = self.grid.dtype
            # In float32, a small noise would be lost in the rounding of a large prior variance.
            with contextlib.nullcontext() if dtype == torch.float64 else scratch_state(self, training=True):
                return self._observation_map.image_of(self.forward(self.grid), dtype)
        if gpytorch.settings.prior_mode.on():
            return self.forward(x.to(self.grid))
        # Conditioning is the costly part, so it is kept for as long as nothing in the model changes.
        state = [*self.parameters(), *self.buffers(), self.grid, self.train_targets, self.likelihood.noise]
        kept = self._prediction.state
        if len(kept) != len(state) or not all(_is_same(*pair) for pair in zip(kept, state, strict=True)):
            self._prediction = _Prediction([tensor.detach().clone() for tensor in state], frozen_posterior(self))
        return predict(self._prediction.posterior, x)

    def observe(self, values: Any) -> Tensor:
        """The noiseless data, `... x n`, that `... x N` values on the grid would give."""
        values = as_targets(values, "values", self.grid.shape[-2]).to(self.grid)
        return self._observation_map(values.unsqueeze(-1)).squeeze(-1)

    def _clear_cache(self) -> None:
        self._prediction = _Prediction()

    def set_train_data(self, inputs: Any = None, targets: Any = None, strict: bool = True) -> None:
        """Replace the grid or the data. They must still fit the operator."""
        grid, y = self._replacements(inputs, targets)
        self._store(*_checked(grid, self._observation_map, y), strict)

    def get_fantasy_model(self, inputs: Any, targets: Tensor, **kwargs: Any) -> "LinearInverseGP":
        raise ValueError("A LinearInverseGP takes no fantasies. Build a new one, with more rows in its operator.")

    def _entries(self) -> dict[str, Tensor]:
        return super()._entries() | self._observation_map.entries()

    def _restore(self, saved: dict[str, Tensor]) -> None:
        self._observation_map = self._observation_map.restored(saved)
        super()._restore(saved)
        self._clear_cache()


class _Prediction:
    """A posterior and the model's tensors when it was made. A copy is empty."""

    def __init__(self, state: list[Tensor] | None = None, posterior: Any = None) -> None:
        self.state, self.posterior = state or [], posterior

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return _Prediction, ()


def _is_same(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.device) == (second.dtype, second.device) and torch.equal(first, second)


def _check_size(shape: Sequence[int], is_structured: bool) -> None:
    """Refuse an operator of this shape if the covariances that go with it would not fit."""
    if len(shape) < 2:
        return
    *batch_shape, count, size = shape
    members = math.prod(batch_shape)
    if max(count, 0 if is_structured else size) > (most := int(_MOST_ROWS / math.sqrt(max(1, members)))):
        batch, split = (f" in a batch of {members:,}", ", split the batch") if members > 1 else ("", "")
        raise ValueError(
            f"There are {count:,} observations and {size:,} grid points, and their covariances would not fit; the "
            f"limit{batch} is {most:,} of each. Coarsen the grid{split}, or bin the observations."
        )


def _check_noise(likelihood: Any, batch_shape: torch.Size, count: int) -> None:
    if (noise := getattr(likelihood.noise_covar, "noise", None)) is None:
        return
    noise = as_tensor(noise, "The likelihood's noise")
    if noise.ndim and noise.shape[-1] not in (1, count):
        raise ValueError(
            f"The likelihood has {noise.shape[-1]} noise variances for {count} observations. Give one per observation."
        )
    broadcast_shape(model_batch=batch_shape, noise_batch=noise.shape[:-1])


def _checked(grid: Any, operator: ForwardMap, train_y: Any) -> tuple[Tensor, Tensor]:
    points, y = as_points(grid, "grid"), as_tensor(train_y, "train_y")
    count, size = operator.shape[-2:]
    if points.shape[-2] != size:
        raise ValueError(
            f"grid has shape {tuple(points.shape)} and forward_operator has shape {tuple(operator.shape)}; expected "
            "N x d and n x N, with one column of the operator per grid point. Flatten a grid of several inputs."
        )
    if y.shape[-1:] != (count,) and y.shape[-2:] != (count, 1):
        raise ValueError(
            f"train_y has shape {tuple(y.shape)} and forward_operator has shape {tuple(operator.shape)}; expected one "
            "observation per row of the operator. Flatten an image."
        )
    y = as_targets(y, "train_y", count)
    broadcast_shape(grid_batch=points.shape[:-2], operator_batch=operator.shape[:-2], train_y_batch=y.shape[:-1])
    # An integer tensor says nothing about precision, so it follows its companion.
    floating = [
        t for t, raw in ((points, grid), (y, train_y)) if not isinstance(raw, Tensor) or raw.is_floating_point()
    ]
    dtype, device = common_dtype(*floating or [y]), (points if isinstance(grid, Tensor) else y).device
    return points.to(device, dtype), y.to(device, dtype)
