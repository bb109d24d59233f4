"""The Gaussian posterior of the coefficients, before any shape, in coordinates that make it standard."""

import functools

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from .data import Observations
from .groups import joined
from .prior import Prior, factors_times, times_roots

_MOST_ENTRIES = 2**28


class Conditioned:
    """With the prior's root L, the coefficients are `prior.mean + L w`, and w has the density of `|w|^2 + |A w - b|^2`.

    Attributes:
        roots: L, group by group.
        design: A, `... x r x M`.
        residual: b, `... x r`.
    """

    def __init__(self, prior: Prior, observations: Observations) -> None:
        self.prior, self.roots = prior, prior.roots()
        features, targets, noise, *_ = observations
        weights = noise.rsqrt()
        self.design = times_roots(prior.groups, features, self.roots) * weights.unsqueeze(-1)
        self.residual = (targets - (features @ prior.mean.unsqueeze(-1)).squeeze(-1)) * weights

    def coefficients(self, w: Tensor) -> Tensor:
        return self.prior.mean + self._roots_times(w.unsqueeze(-1)).squeeze(-1)

    def _roots_times(self, columns: Tensor) -> Tensor:
        return factors_times(self.prior.groups, [[root] for root in self.roots], columns)

    @functools.cached_property
    def _orthogonal(self) -> tuple[Tensor, Tensor]:
        """`A' C^-T` and `C^-T`, where `C C' = I + A A'`. QR finds them without squaring a large condition number."""
        rows, width = self.design.shape[-2:]
        basis, triangle = torch.linalg.qr(joined([self.design.mT, self._identity(rows)], -2))
        basis = basis * triangle.diagonal(dim1=-2, dim2=-1).detach().sign().unsqueeze(-2)
        return basis[..., :width, :], basis[..., width:, :]

    def _identity(self, size: int) -> Tensor:
        return torch.eye(size, dtype=torch.float64, device=self.design.device)

    def _centre(self) -> Tensor:
        gain, inverse = self._orthogonal
        return (gain @ (inverse.mT @ self.residual.unsqueeze(-1))).squeeze(-1)

    @functools.cached_property
    def mean(self) -> Tensor:
        """`... x M`."""
        return self.coefficients(self._centre())

    def whiten(self, w: Tensor) -> Tensor:
        """The u for which `mean + root @ u` is `coefficients(w)`."""
        update = self._updated(self._identity(w.shape[-1]))
        return torch.linalg.solve(update.expand(*w.shape, -1), (w - self._centre()).unsqueeze(-1)).squeeze(-1)

    def root_of(self, rows: Tensor) -> Tensor:
        """A root of the covariance of `rows @ coefficients`, by Andrews's low-rank update of the prior's."""
        if rows.shape[-2] > rows.shape[-1]:
            return rows @ self.root
        return self._updated(times_roots(self.prior.groups, rows, self.roots))

    def _updated(self, root: Tensor) -> Tensor:
        gain, inverse = self._orthogonal
        triangle = self._identity(inverse.shape[-1]) + inverse.mT
        return root - solve_triangular(triangle, root @ gain, upper=False, left=False) @ gain.mT

    @functools.cached_property
    def root(self) -> Tensor:
        """`... x M x M`: the coefficients are `mean + root @ u`, with u standard normal."""
        return self._updated(self.prior_root)

    @functools.cached_property
    def prior_root(self) -> Tensor:
        width = self.design.shape[-1]
        if self.design.shape[:-2].numel() * width**2 > _MOST_ENTRIES:
            raise ValueError(
                f"The posterior of {width:,} coefficients, in a batch of {self.design.shape[:-2].numel():,}, would not "
                "fit in memory. Use fewer knots, or split the batch."
            )
        if len(self.roots) == 1 and self.roots[0].shape[-3] == 1:
            return self.roots[0].squeeze(-3)
        return self._roots_times(self._identity(width))
