"""Exact roots and densities, against dense algebra."""

import pytest
import torch
from support import grid, normal
from torch.testing import assert_close

from gpytorch_constraints.numerics.normal import DeferredCovariance, ExactNormal, exact_root


def test_a_singular_member_leaves_the_others_their_cholesky_factor():
    factors = normal(2, 6, 8)
    factors[1, 2] = factors[1, 3] = factors[1, 4] = 0 * factors[1, 5]
    covariance = factors @ factors.mT
    root = exact_root(covariance)
    assert_close(root[0], torch.linalg.cholesky(covariance[0]))
    assert_close(root[1, :, :3], exact_root(covariance[1]))
    assert_close(root @ root.mT, covariance)


def test_a_singular_root_has_the_gradient_of_its_values():
    upstream = normal(9, 3, seed=1)

    def projection(factor):
        # Signs and pivots may follow ties, so compare what does not depend on them.
        return (upstream.T @ exact_root(factor @ factor.T)).square().sum()

    assert torch.autograd.gradcheck(projection, normal(9, 3).requires_grad_())


def test_rounding_in_a_smooth_covariance_does_not_roughen_its_root():
    x, noise = grid(600), 1e-11 * normal(600, 600)
    covariance = torch.exp(-(x[:, None] - x).square() / 0.08)
    root = exact_root(covariance + (noise + noise.T) / 2)
    assert_close(root @ root.T, covariance, atol=1e-7, rtol=0)
    white = 1e-11**0.5 * 70**0.5  # the fourth difference of noise of that variance
    assert root.diff(n=4, dim=0).norm(dim=-1).median() < white / 2


@pytest.mark.parametrize("shape", [(), (2,), (3, 1), (4, 3, 2)])
def test_densities_and_their_first_two_derivatives(shape):
    def density(mean, factor, value):
        covariance = factor @ factor.mT
        deferred = DeferredCovariance.of(covariance.diagonal(dim1=-2, dim2=-1), lambda: covariance)
        return ExactNormal(mean, deferred).log_prob(value)

    mean, factor, value = parts = [normal(*size).requires_grad_() for size in ((3,), (2, 3, 5), (*shape, 3))]
    assert_close(density(*parts), torch.distributions.MultivariateNormal(mean, factor @ factor.mT).log_prob(value))
    assert torch.autograd.gradcheck(density, parts, fast_mode=True)
    assert torch.autograd.gradgradcheck(density, parts, fast_mode=True)
