"""The prior at some points as a GPyTorch distribution, whose `log_prob` is exact whatever GPyTorch's settings."""

import functools
from typing import Any

import numpy as np
import torch
from linear_operator import LinearOperator
from linear_operator.operators import ConstantDiagLinearOperator, DiagLinearOperator, RootLinearOperator
from torch import Tensor

from ..inputs import as_targets
from ..numerics.normal import ExactNormal
from .data import Data
from .features import features
from .likelihood import log_likelihood
from .prior import Prior, times_roots


class PriorCovariance(LinearOperator):
    """The spline's covariance at `x`, plus `noise` on the diagonal. Nothing is computed until it is used.

    Args:
        noise: `... x 1` or `... x n`. It sets the dtype.
        x: The points.
        tensors: The prior's, listed so that operations on the operator see them.
        source: The prior, the data if `x` are their inputs, and the mean at `x`.
        is_noisy: Whether noise has been added.
    """

    def __init__(
        self, noise: Tensor, x: Tensor, *tensors: Tensor, source: tuple[Prior, Data | None, Tensor], is_noisy: bool
    ) -> None:
        super().__init__(noise, x, *tensors, source=source, is_noisy=is_noisy)
        self.is_noisy = is_noisy
        self.noise, self.x, self.source, self.prior = noise, x, source, source[0].with_tensors(tensors)
        batch_shape = np.broadcast_shapes(noise.shape[:-1], x.shape[:-2], *(factor.shape[:-3] for factor in tensors))
        self._shape = torch.Size([*batch_shape, x.shape[-2], x.shape[-2]])

    def _with_noise(self, noise: Tensor, is_noisy: bool) -> "PriorCovariance":
        return PriorCovariance(noise, self.x, *self.prior.tensors(), source=self.source, is_noisy=is_noisy)

    def __add__(self, other: Any) -> LinearOperator:
        if not isinstance(other, DiagLinearOperator):
            return super().__add__(other)
        return self._with_noise(self.noise + variances_of(other) if self.is_noisy else variances_of(other), True)

    @functools.cached_property
    def _root(self) -> Tensor:
        groups = self.prior.groups
        return times_roots(groups, features(groups, self.x).dense(), self.prior.roots())

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.ndim == 1:
            return self._matmul(rhs.unsqueeze(-1)).squeeze(-1)
        return (self._root @ (self._root.mT @ rhs.double())).to(rhs) + self.noise.unsqueeze(-1) * rhs

    def to_dense(self) -> Tensor:
        return (self._root @ self._root.mT).to(self.noise) + torch.diag_embed(self.noise.expand(self._shape[:-1]))

    def _diagonal(self) -> Tensor:
        return self._root.square().sum(-1).to(self.noise) + self.noise

    def _size(self) -> torch.Size:
        return self._shape

    def _transpose_nonbatch(self) -> "PriorCovariance":
        return self

    def _expand_batch(self, batch_shape: torch.Size) -> "PriorCovariance":
        return self._with_noise(self.noise.expand(*batch_shape, -1), self.is_noisy)

    def _getitem(self, *indices: Any) -> LinearOperator:
        return self._plain()._getitem(*indices)

    def _permute_batch(self, *dims: int) -> LinearOperator:
        return self._plain()._permute_batch(*dims)

    def _unsqueeze_batch(self, dim: int) -> LinearOperator:
        return self._plain()._unsqueeze_batch(dim)

    def _plain(self) -> LinearOperator:
        """The same matrix as stock operators, which know how to rearrange their batch."""
        root = self._root.to(self.noise).expand(*self._shape[:-1], -1)
        return RootLinearOperator(root) + DiagLinearOperator(self.noise.expand(self._shape[:-1]))


class SplinePrior(ExactNormal):
    """A likelihood adds its noise to the covariance and rebuilds the distribution, which keeps this type."""

    def log_prob(self, value: Any) -> Tensor:
        covariance = self.lazy_covariance_matrix
        if not isinstance(value, Tensor) or value.shape[-2:] == (self.loc.shape[-1], 1):
            value = as_targets(value, "target", self.loc.shape[-1]).to(self.loc)
        if not isinstance(covariance, PriorCovariance) or not covariance.is_noisy:
            return super().log_prob(value)
        prior, (_, data, mean) = covariance.prior, covariance.source
        if data is None or self.loc is not mean or not _is_same(value, data.y):
            if data is not None and data.sharded:
                raise ValueError("A model of sharded data scores only its own targets. Pass model.train_targets.")
            residual = as_targets(value, "target", self.loc.shape[-1]).double() - self.loc.double()
            data = Data(prior.groups, covariance.x, residual)
            first = torch.arange(data.width, device=value.device) < prior.groups[0].width // len(prior.groups[0].blocks)
            prior = prior._replace(mean=-data.offset.unsqueeze(-1) * first)
        value = log_likelihood(prior, data.observations(covariance.noise))
        return value.to(self.loc.dtype, copy=True)  # the stock MLL goes on to write to it

    @property
    def event_shape(self) -> torch.Size:
        """With sharded data it counts the rows of all ranks, which is what a marginal likelihood divides by."""
        covariance = self.lazy_covariance_matrix
        data = covariance.source[1] if isinstance(covariance, PriorCovariance) else None
        return self._event_shape if data is None else torch.Size([data.num_rows])


def variances_of(noise: DiagLinearOperator) -> Tensor:
    """`... x 1` for one level, and otherwise `... x n`, uncopied."""
    return noise.diag_values if isinstance(noise, ConstantDiagLinearOperator) else noise._diag


def _is_same(given: Tensor, held: Tensor) -> bool:
    if given is held:
        return True
    return not given.requires_grad and given.shape == held.shape and torch.equal(given.to(held), held)
