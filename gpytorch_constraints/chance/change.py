"""A Gaussian change to a posterior, made at some rows and carried to all others by their covariance."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .functionals import Functionals, concatenate, concatenate_points
from .posterior import Moments, Posterior, WrappedPosterior


class Change(NamedTuple):
    """Conditioning on made-up observations, which is why the result is a Gaussian process too.

    With `C` the covariance of any rows with `known`, their mean gains `C @ shift`, and their covariance loses
    `(C @ loadings) @ (C @ loadings).mT`.

    Attributes:
        known: The `m` rows at which the change is made.
        shift: `... x m`.
        loadings: `... x m x r`, with no columns if only the mean changes.
        kl_divergence: Of the changed posterior from the original, one per batch member.
    """

    known: Functionals
    shift: Tensor
    loadings: Tensor
    kl_divergence: Tensor


class SmoothPosterior(WrappedPosterior):
    """Without a variational model's jitter or SGPR's diagonal correction, under which no draw has a slope."""

    def __init__(self, original: Posterior) -> None:
        super().__init__(original, original.batch_shape)
        self.has_white_noise = False

    def moments(self, rows: Functionals) -> Moments:
        moments = self.original.moments(rows)
        if rows.is_derivative.all():  # these have none
            return moments
        return moments._replace(covariance=self.cross_covariance(rows, rows).expand_as(moments.covariance))

    def cross_covariance(self, left: Functionals, right: Functionals) -> Tensor:
        return self.original.cross_covariance(left, right)

    def covariance_with(self, known: Functionals, weights: Tensor) -> Callable[[Functionals], Tensor]:
        return self.original.covariance_with(known, weights)


class ChangedPosterior(WrappedPosterior):
    def __init__(self, original: Posterior, change: Change) -> None:
        super().__init__(original, change.kl_divergence.shape)
        weights = torch.cat([change.shift.unsqueeze(-1), change.loadings], -1)
        self._change, self._features = change, original.covariance_with(change.known, weights)

    def moments(self, rows: Functionals) -> Moments:
        mean, covariance, *rounding = self.original.moments(rows)
        features = self._features(rows)
        mean, removed = mean + features[..., 0], features[..., 1:]
        return Moments(mean, covariance - removed @ removed.mT, *(part.expand_as(mean) for part in rounding))

    def cross_covariance(self, left: Functionals, right: Functionals) -> Tensor:
        if 2 * len(right) < min(len(left), self._change.loadings.shape[-1]):  # the many rows then need no features
            return self.covariance_with(right, torch.eye(len(right), dtype=torch.float64, device=self.device))(left)
        return self.original.cross_covariance(left, right) - self._removed(left) @ self._removed(right).mT

    def covariance_with(self, known: Functionals, weights: Tensor) -> Callable[[Functionals], Tensor]:
        # What the change removes is a covariance with its own rows, so one product with the original serves both.
        removed = self._change.loadings @ (self._removed(known).mT @ weights)
        both = concatenate([known, self._change.known]).with_distinct_sites()
        return self.original.covariance_with(both, concatenate_points([weights, -removed]))

    def _removed(self, rows: Functionals) -> Tensor:
        return self._features(rows)[..., 1:]
