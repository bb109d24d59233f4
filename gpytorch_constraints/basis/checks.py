"""The checks on what a user gives a `BasisGP`."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, MultitaskGaussianLikelihood, _GaussianLikelihoodBase
from torch import Tensor

from ..evaluation import cacheable
from ..inputs import as_tensor, as_training_data, broadcast_shape
from . import defaults
from .bases import BSplineBasis
from .data import Data
from .features import check_domain
from .groups import Group

_MOST_ENTRIES = 2**28
_LEAST_KNOWN_NOISE = 1e-12  # as a share of the targets' variance


def checked_data(basis: BSplineBasis, train_x: Any, train_y: Any, sharded: bool) -> Data:
    if sharded and not torch.distributed.is_initialized():
        raise ValueError("sharded=True needs a process group. Call torch.distributed.init_process_group first.")
    with cacheable():
        x, y = (part.clone() if part.is_inference() else part for part in as_training_data(train_x, train_y))
        if x.shape[-1] != len(basis._axes):
            raise ValueError(
                f"train_x has shape {tuple(x.shape)}, which is {x.shape[-1]} input(s), but the basis has "
                f"{len(basis._axes)}. Give the basis knots for each column."
            )
        if sharded and x.shape[-2] < 2:
            raise ValueError("This rank's shard has one row; expected at least two. Spread the rows more evenly.")
        check_domain(basis._on(x.device), x, "train_x")
        return Data(basis._on(x.device), x, y, sharded=sharded)


def check_prior_size(groups: Sequence[Group], batch_shape: torch.Size) -> None:
    entries = batch_shape.numel() * sum(group.width**2 // len(group.blocks) for group in groups)
    if entries > _MOST_ENTRIES:
        raise ValueError(
            f"The prior of these blocks, in a batch of {batch_shape.numel():,}, would not fit in memory: it has "
            f"{entries:,} entries, and the limit is {_MOST_ENTRIES:,}. Use fewer knots, or split the batch."
        )


def as_variances(value: Any, name: str, count: int) -> Tensor:
    """Convert to `... x count`."""
    variances = as_tensor(value, name)
    variances = variances.squeeze(-1) if variances.shape[-2:] == (count, 1) else variances
    if (variances.ndim and variances.shape[-1] not in (1, count)) or (variances < 0).any():
        raise ValueError(
            f"{name} has shape {tuple(variances.shape)} and least value {float(variances.min()):g}; expected variances "
            f"that are not negative: one number, or one for each of the {count} rows."
        )
    return variances.expand(*variances.shape[:-1], count)


def known_noise(noise: Any, count: int, data: Data) -> Tensor:
    least = (_LEAST_KNOWN_NOISE * data.scale.square()).unsqueeze(-1)
    return as_variances(noise, "noise", count).to(least).maximum(least)


def checked_likelihood(likelihood: Any, noise: Any, data: Data) -> _GaussianLikelihoodBase:
    if noise is not None:
        if likelihood is not None:
            raise ValueError("Both noise and likelihood were given; expected at most one, since noise makes its own.")
        return defaults.fixed_likelihood(known_noise(noise, data.y.shape[-1], data))
    if likelihood is None:
        return defaults.default_likelihood(data)
    if not isinstance(likelihood, _GaussianLikelihoodBase) or isinstance(likelihood, MultitaskGaussianLikelihood):
        raise ValueError(
            f"likelihood is a {type(likelihood).__name__}; expected a Gaussian likelihood of one output. Independent "
            "outputs go in the batch."
        )
    check_noise(likelihood, data)
    return likelihood


def check_noise(likelihood: Any, data: Data) -> None:
    if isinstance(likelihood, FixedNoiseGaussianLikelihood):
        shape = as_tensor(likelihood.noise_covar.noise, "The likelihood's noise").shape
        if shape[-1:] != data.y.shape[-1:]:
            raise ValueError(
                f"The likelihood's noise has shape {tuple(shape)}; expected one variance for each of the "
                f"{data.y.shape[-1]} rows, in the last dimension."
            )


def checked_prior(prior: Any, points: Tensor) -> MultivariateNormal:
    """Give the mean and the covariance every dimension of the points, so that the first counts blocks."""
    count, size = len(points), points.shape[-2]
    if not isinstance(prior, MultivariateNormal) or prior.event_shape != (size,):
        raise ValueError(
            f"prior_at_knots returned {prior!r}; expected a MultivariateNormal over the {size} points of each block."
        )
    mean, covariance = prior.loc, prior.lazy_covariance_matrix
    if mean.shape[:1] == covariance.shape[:1] == (count,) and mean.ndim + 1 == covariance.ndim == points.ndim:
        return prior
    batch_shape = broadcast_shape(points=points.shape[:-2], prior=prior.batch_shape)
    return MultivariateNormal(mean.expand(*batch_shape, size), covariance.expand(*batch_shape, size, size))
