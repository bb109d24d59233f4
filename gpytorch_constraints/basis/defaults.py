"""The modules that a `BasisGP` makes for itself. Their raw parameters have no units, so any optimiser suits them."""

import functools
import math

import gpytorch
import torch
from gpytorch.constraints import Interval
from gpytorch.priors import NormalPrior
from torch import Tensor

from .data import Data

_FIRST_NOISE, _LEAST_NOISE = 0.01, 1e-8  # as shares of the targets' variance
_NOISE_SPREAD = 4.0  # the prior sd of its log: enough to stop a few noisy rows from being interpolated
_LOST_ROWS = 3.0  # about two go to the mean and the kernel; the third allows for taking those as known
_FEW_ROWS, _ENOUGH_ROWS = 12, 24  # per input


class InUnits(Interval):
    """`origin + unit * raw`, or if `positive`, `origin + unit * exp(raw)`."""

    raw_has_no_units = True  # so `fit_mll` optimises it as it is

    def __init__(self, origin: Tensor, unit: Tensor, *, positive: bool) -> None:
        super().__init__(0.0, math.inf)
        self.positive = positive
        self.lower_bound = origin.clone() if positive else torch.full_like(origin, -math.inf)
        self.upper_bound = torch.full_like(origin, math.inf)
        self.register_buffer("origin", origin.clone())
        self.register_buffer("unit", unit.clone())

    def transform(self, tensor: Tensor) -> Tensor:
        return torch.addcmul(self.origin, self.unit, tensor.exp() if self.positive else tensor)

    def inverse_transform(self, transformed_tensor: Tensor) -> Tensor:
        relative = (transformed_tensor - self.origin) / self.unit
        return relative.log() if self.positive else relative

    def __repr__(self) -> str:
        return f"InUnits(positive={self.positive})"


class NoisePrior(NormalPrior):
    """A prior on the log variance, tilted so that the estimate divides its sum of squares by `rows - lost`.

    The other hyperparameters are fitted to the same rows. Without the tilt the noise comes out too small, and bands too
    narrow. It fades out on few rows, where it would make a function without noise pass for noise.
    """

    def __init__(self, data: Data) -> None:
        super().__init__(0.0, _NOISE_SPREAD, validate_args=False)
        self.follow(data)

    def follow(self, data: Data) -> None:
        rows = data.num_rows / max(1, sum(group.inputs.numel() for group in data.groups))
        self.lost = _LOST_ROWS * min(max((rows - _FEW_ROWS) / (_ENOUGH_ROWS - _FEW_ROWS), 0), 1)

    def tilt(self, x: Tensor) -> Tensor:
        return self.lost / 2 * x

    def log_prob(self, x: Tensor) -> Tensor:
        return super().log_prob(x) + self.tilt(x)


def noise_units(data: Data) -> InUnits:
    variance = data.scale.square().expand(data.batch_shape).unsqueeze(-1)
    return InUnits(_LEAST_NOISE * variance, _FIRST_NOISE * variance, positive=True)


def mean_units(data: Data) -> InUnits:
    return InUnits(data.offset.expand(data.batch_shape), data.scale.expand(data.batch_shape), positive=False)


def default_likelihood(data: Data) -> gpytorch.likelihoods.GaussianLikelihood:
    likelihood = gpytorch.likelihoods.GaussianLikelihood(
        noise_constraint=noise_units(data), batch_shape=data.batch_shape
    )
    add_prior(likelihood.noise_covar, "raw_noise", NoisePrior(data))
    return likelihood


def fixed_likelihood(noise: Tensor) -> gpytorch.likelihoods.FixedNoiseGaussianLikelihood:
    """Without GPyTorch's floor, which is in raw units."""
    with gpytorch.settings.min_fixed_noise(0.0, 0.0, 0.0):
        return gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise)


def default_mean(data: Data) -> gpytorch.means.ConstantMean:
    return gpytorch.means.ConstantMean(constant_constraint=mean_units(data), batch_shape=data.batch_shape)


def add_prior(module: gpytorch.Module, name: str, prior: NormalPrior) -> None:
    """On a raw parameter. Unlike GPyTorch's shortcut for that, it can be pickled."""
    module.register_prior(f"{name}_prior", prior, functools.partial(_get, name), functools.partial(_set, name))


def _get(name: str, module: gpytorch.Module) -> Tensor:
    return getattr(module, name)


def _set(name: str, module: gpytorch.Module, value: Tensor) -> None:
    module.initialize(**{name: value})
