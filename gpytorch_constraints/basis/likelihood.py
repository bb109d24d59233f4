"""The exact likelihood of observations under the prior, in whichever of two forms is cheaper."""

import functools
import math

import torch
from torch import Tensor
from torch.linalg import solve_triangular

from ..numerics.density import density_terms
from .data import Observations
from .groups import by_group, kronecker
from .prior import Prior, cholesky, factors_times, times_blocks

_WIDE_BLOCK = 48  # functions per input, above which a product kernel is cheaper applied input by input
_FEW_FUNCTIONS = 150  # up to here, the number of operations matters more than their size


def log_likelihood(prior: Prior, observations: Observations) -> Tensor:
    features, targets, noise, remainder, *_ = observations
    residual = targets - _times(features, prior.mean)
    width = features.shape[-1]
    per_product = max(sum(factor.shape[-1] for factor in factors) for factors in prior.factors)
    if observations.gram is not None and width > max(_FEW_FUNCTIONS, 4 * per_product):
        deviance = _woodbury_deviance(prior, features, observations.gram, residual, noise)
    else:
        covariance = _plus_diagonal(_covariance(prior, observations), noise)
        squares, log_determinant = density_terms(covariance, residual.unsqueeze(-1), cholesky(covariance.detach()))
        deviance = (squares + log_determinant)[..., 0, 0]
    return remainder - (deviance + residual.shape[-1] * math.log(2 * math.pi)) / 2


def _covariance(prior: Prior, observations: Observations) -> Tensor:
    """`... x r x r`, without the noise."""
    terms, data = [], observations.data
    parts = zip(prior.groups, prior.covariances(), by_group(prior.groups, observations.features), strict=True)
    for group, factors, own in parts:
        if data is not None and len(factors) > 1 and own.shape[-1] > _WIDE_BLOCK * len(factors):
            axes = (data.axis_features(group, position) for position in range(len(factors)))
            products = (axis @ factor @ axis.mT for axis, factor in zip(axes, factors, strict=True))
            terms.append(functools.reduce(torch.mul, products).sum(-3))
        else:
            terms.append(times_blocks(own, kronecker(factors)) @ own.flatten(-2).mT)
    return functools.reduce(torch.add, terms)


def _woodbury_deviance(prior: Prior, features: Tensor, gram: Tensor, residual: Tensor, noise: Tensor) -> Tensor:
    """With the prior's root L, from `B = L' gram L + noise I`. Only its factorisation costs the cube of M.

    The quadratic form is the least value of `|residual - features L w|^2 / noise + |w|^2`. It is taken at a fixed w
    near the best, less the fall that remains from there. Written so, nothing cancels at small noise.
    """
    groups, roots = prior.groups, prior.root_factors()
    transposed = [[factor.mT for factor in factors] for factors in roots]
    precision = _plus_diagonal(factors_times(groups, transposed, factors_times(groups, transposed, gram).mT), noise)
    with torch.no_grad():
        factor = cholesky(precision)
        pull = factors_times(groups, transposed, features.mT @ residual.unsqueeze(-1))
        w = solve_triangular(factor.mT, solve_triangular(factor, pull, upper=False), upper=True)
    error = residual.unsqueeze(-1) - features @ factors_times(groups, roots, w)
    variance, extra = noise.unsqueeze(-1), features.shape[-2] - features.shape[-1]
    slope = factors_times(groups, transposed, features.mT @ error) - variance * w
    fall, log_determinant = density_terms(precision, slope, factor)
    quadratic = (error.mT @ error - fall) / variance + w.mT @ w
    return (quadratic + log_determinant + extra * variance.log())[..., 0, 0]


def _times(matrix: Tensor, vector: Tensor) -> Tensor:
    return (matrix @ vector.unsqueeze(-1)).squeeze(-1)


def _plus_diagonal(matrix: Tensor, diagonal: Tensor) -> Tensor:
    return matrix + torch.diag_embed(diagonal.expand(*diagonal.shape[:-1], matrix.shape[-1]))
