"""The part of a basis model that holds its data and their noise, behind GPyTorch's usual attributes."""

import copy
from typing import Any, TypeVar

import numpy as np
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from gpytorch.models import ExactGP
from torch import Tensor, nn

from ..inputs import as_training_data
from . import checks
from .bases import BSplineBasis
from .data import Data
from .groups import joined
from .marginal import variances_of
from .rebasing import rebase

_Model = TypeVar("_Model", bound="DataHolder")


class DataHolder(ExactGP):
    """The data live in one object, which keeps what it has computed from them when `scratch_state` copies the model."""

    def __init__(self, basis: BSplineBasis, data: Data, likelihood: Any) -> None:
        super().__init__(None, None, likelihood.to(data.x.device, data.x.dtype))
        self._basis, self._data = basis, data

    def __setattr__(self, name: str, value: Any) -> None:
        # NumPy and pandas data arrive as float64, while GPyTorch's modules start as float32.
        if isinstance(value, nn.Module) and "_data" in self.__dict__:
            value.to(self._data.x.device, self._data.x.dtype)
        super().__setattr__(name, value)

    @property
    def basis(self) -> BSplineBasis:
        return self._basis

    @property
    def train_inputs(self) -> tuple[Tensor]:
        return (self._data.x,)

    @train_inputs.setter
    def train_inputs(self, value: Any) -> None:
        if value is not None:
            self.set_train_data(inputs=value)

    @property
    def train_targets(self) -> Tensor:
        return self._data.y

    @train_targets.setter
    def train_targets(self, value: Any) -> None:
        if value is not None:
            self.set_train_data(targets=value)

    def set_train_data(self, inputs: Any = None, targets: Any = None, strict: bool = True) -> None:
        """Replace the data, checked as in the constructor. If `strict`, their shapes may not change."""
        if isinstance(inputs, tuple | list) and len(inputs) == 1 and isinstance(inputs[0], Tensor):
            inputs = inputs[0]
        old = self._data
        x, y = as_training_data(old.x if inputs is None else inputs, old.y if targets is None else targets)
        if strict and (x.shape, y.shape) != (old.x.shape, old.y.shape):
            raise ValueError(
                f"The new data have shapes {tuple(x.shape)} and {tuple(y.shape)}; expected {tuple(old.x.shape)} and "
                f"{tuple(old.y.shape)}. To change the number of rows, pass strict=False."
            )
        self._data = checks.checked_data(self.basis, x.to(old.x), y.to(old.y), old.sharded)
        rebase(self, self._data)

    def transform_inputs(self, X: Tensor) -> Tensor:
        """The identity. BoTorch's `fit_gpytorch_mll` calls it."""
        return X

    def get_fantasy_model(self: _Model, inputs: Any, targets: Any, **kwargs: Any) -> _Model:
        """A copy with more rows, and the same hyperparameters. With fixed noise, pass theirs as `noise`."""
        x, y = as_training_data(inputs, targets)
        old = self._data
        model = copy.deepcopy(self, {id(part): part for part in self._shared_with_copies()})
        if isinstance(self.likelihood, FixedNoiseGaussianLikelihood):
            if kwargs.get("noise") is None:
                raise ValueError("This model has fixed noise. Pass the new rows' variances as noise=.")
            noise = checks.known_noise(kwargs["noise"], y.shape[-1], old).to(old.y)
            model.likelihood.noise_covar.noise = joined([self.likelihood.noise_covar.noise, noise])
        model.set_train_data(joined([old.x, x.to(old.x)], -2), joined([old.y, y.to(old.y)]), strict=False)
        return model

    def _shared_with_copies(self) -> tuple[object, ...]:
        """Large parts that never change in place."""
        return (self._data,)

    def _fresh_data(self) -> Data:
        if self._data.is_stale():
            self.set_train_data()
        return self._data

    def _data_scales(self) -> tuple[Tensor, Tensor, Tensor]:
        """The inputs' ranges, and the targets' mean and variance, from which `fit_mll` takes its starts."""
        return self._data.ranges(), self._data.offset, self._data.scale.square()

    def _training_noise(self) -> Tensor:
        """`... x 1` or `... x n` variances."""
        data = self._data
        checks.check_noise(self.likelihood, data)
        covariance = self.likelihood._shaped_noise_covar(data.y.shape[-1:], data.x)
        return variances_of(covariance)

    def _prediction_noise(self, observation_noise: Any, x: Tensor) -> Tensor | None:
        if not isinstance(observation_noise, bool | np.bool_ | None):
            noise = checks.as_variances(observation_noise, "observation_noise", x.shape[-2]).to(x.device)
            return noise.double()
        if not observation_noise:
            return None
        if isinstance(self.likelihood, FixedNoiseGaussianLikelihood):
            return self._data.average(self._training_noise().detach()).unsqueeze(-1)
        return self.likelihood._shaped_noise_covar(x.shape[:-1], x).diagonal().double()
