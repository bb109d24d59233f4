"""The Gaussian prior of the coefficients."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from gpytorch.distributions import MultivariateNormal
from linear_operator import to_dense
from linear_operator.operators import KroneckerProductLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from ..errors import NonFiniteError
from .groups import Group, by_group, joined, kronecker, kronecker_times

JITTER = 1e-10  # relative to a block's mean variance


class Prior(NamedTuple):
    """Independent blocks.

    Attributes:
        mean: `... x M` coefficients, less the data's offset.
        factors: For each group, the `... x g x m x m` covariance at the Greville points, or its Kronecker factors.
    """

    groups: Sequence[Group]
    mean: Tensor
    factors: Sequence[Sequence[Tensor]]

    @classmethod
    def of(cls, groups: Sequence[Group], parts: Sequence[MultivariateNormal], offset: Tensor) -> "Prior":
        """From each group's distribution at its Greville points, whose first dimension counts its blocks."""
        means, factors = [], []
        for group, part in zip(groups, parts, strict=True):
            mean, covariance = part.loc.movedim(0, -2), part.lazy_covariance_matrix
            if group.blocks[0] == 0:
                first = torch.arange(len(group.blocks), device=offset.device) == 0
                mean = mean - (offset.unsqueeze(-1) * first).unsqueeze(-1)
            means.append(group.to_coefficients(mean.unsqueeze(-1)).flatten(-3))
            own = covariance.linear_ops if isinstance(covariance, KroneckerProductLinearOperator) else ()
            own = own if own and tuple(factor.shape[-1] for factor in own) == group.sizes else (covariance,)
            factors.append([_with_jitter(to_dense(factor).double().movedim(0, -3)) for factor in own])
        return cls(groups, joined(means), factors)

    def tensors(self) -> list[Tensor]:
        return [factor for factors in self.factors for factor in factors]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Prior":
        remaining = iter(tensors)
        return self._replace(factors=[[next(remaining) for _ in factors] for factors in self.factors])

    def covariances(self) -> list[list[Tensor]]:
        """Like `factors`, for the coefficients."""
        return [
            _interpolated(group, [half.mT for half in _interpolated(group, factors)])
            for group, factors in zip(self.groups, self.factors, strict=True)
        ]

    def root_factors(self) -> list[list[Tensor]]:
        """A root of each of the `covariances`."""
        return [
            _interpolated(group, [cholesky(factor) for factor in factors])
            for group, factors in zip(self.groups, self.factors, strict=True)
        ]

    def roots(self) -> list[Tensor]:
        """For each group, `... x g x m x m` roots of the coefficients' covariance."""
        return [kronecker(factors) for factors in self.root_factors()]


def times_blocks(rows: Tensor, blocks: Tensor) -> Tensor:
    """`... x r x g x m` rows times a block-diagonal matrix given as `... x g x m x m`; the result is `... x r x gm`."""
    return (rows.transpose(-3, -2) @ blocks).transpose(-3, -2).flatten(-2)


def times_roots(groups: Sequence[Group], rows: Tensor, roots: Sequence[Tensor]) -> Tensor:
    """`... x r x M` rows times the block-diagonal matrix of all the roots."""
    return joined([times_blocks(own, root) for own, root in zip(by_group(groups, rows), roots, strict=True)])


def factors_times(groups: Sequence[Group], factors: Sequence[Sequence[Tensor]], columns: Tensor) -> Tensor:
    """A block-diagonal matrix, given by each group's Kronecker factors, times `... x M x c` columns."""
    parts = zip(factors, by_group(groups, columns, -2), strict=True)
    return joined([kronecker_times(own, part).flatten(-3, -2) for own, part in parts], -2)


def cholesky(matrix: Tensor) -> Tensor:
    """The factor of a covariance. Any further jitter is relative to each variance."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    if not failed.logical_or(factor[..., -1, -1].isinf()).any():
        return factor
    if not matrix.isfinite().all():
        raise NonFiniteError("The model's covariance has NaN or infinite values. Check its kernel and parameters.")
    size = matrix.diagonal(dim1=-2, dim2=-1).abs().sqrt().unsqueeze(-1)
    return size * psd_safe_cholesky(matrix / size / size.mT, jitter=1e-14, max_tries=9)


def _with_jitter(matrix: Tensor) -> Tensor:
    size = matrix.diagonal(dim1=-2, dim2=-1).mean(-1)[..., None, None]
    return torch.addcmul(matrix, size, torch.eye(matrix.shape[-1], dtype=size.dtype, device=size.device), value=JITTER)


def _interpolated(group: Group, factors: Sequence[Tensor]) -> list[Tensor]:
    """The factors with their rows taken from values to coefficients."""
    if len(factors) == 1:
        return [group.to_coefficients(factors[0])]
    return [f if matrix is None else matrix @ f for matrix, f in zip(group.interpolation, factors, strict=True)]
