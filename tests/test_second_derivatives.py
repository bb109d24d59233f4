"""A second derivative of each of these is right, or raises."""

import pytest
import torch
from basis_support import log_likelihood, mll_of, unit_box
from linear_operator.operators import RootLinearOperator
from support import grid, normal, uniform
from torch.autograd.functional import hessian
from torch.testing import assert_close

from gpytorch_constraints import (
    BasisGP,
    BSplineBasis,
    Concave,
    HatBasis,
    Increasing,
    TruncatedMLL,
    lanczos_root,
    srd_convex_probability,
    srd_probability,
)


@pytest.mark.parametrize(("rows", "knots"), [(10, 4), (40, 4), (200, 13)])
def test_the_likelihood_s_hessian_matches_dense_algebra(rows, knots):
    x = uniform(rows, 2)
    model = BasisGP(x, x.prod(-1) + 0.1 * normal(rows), HatBasis.uniform(unit_box(2), knots))
    marginal, parameters = model.likelihood(model(x)), list(model.parameters())
    dense = torch.distributions.MultivariateNormal(marginal.mean, marginal.covariance_matrix)

    def along_a_direction(value):
        gradients = torch.autograd.grad(value, parameters, create_graph=True)
        return torch.autograd.grad(sum((g * normal(g.numel())).sum() for g in gradients), parameters)

    assert_close(along_a_direction(log_likelihood(model)), along_a_direction(dense.log_prob(model.train_targets)))


def test_the_mode_s_curvature_in_x_matches_finite_differences():
    model = BasisGP(grid(9), (3 * grid(9)).sin(), BSplineBasis.uniform((0, 1), 4), Concave()).eval()
    expected = model(grid(3, 0.49, 0.51)).mode.diff(2)[0] / 0.01**2
    assert_close(hessian(lambda x: model(x).mode.sum(), grid(1, 0.5))[0, 0], expected)


def basis_model(scale):
    return BasisGP(grid(6), (5 * grid(6)).sin(), HatBasis.uniform((0, 1), 5), Increasing(), noise=0.1 * scale)


def truncated_likelihood(scale):
    model = basis_model(scale)
    return TruncatedMLL(mll_of(model))(model(*model.train_inputs), model.train_targets)


@pytest.mark.parametrize(
    "function",
    [
        lambda scale: srd_probability(0 * grid(4), scale.exp() * normal(4, 3), -3, 3),
        lambda scale: srd_convex_probability(lambda xi: xi.square().sum(-1) - scale.exp(), 0 * grid(4), normal(4, 3)),
        lambda scale: lanczos_root(scale.exp() * normal(90, 3) @ normal(90, 3).T).sum(),
        lambda scale: lanczos_root(RootLinearOperator(scale.exp() * normal(90, 3))).sum(),
        lambda scale: basis_model(scale).eval()(grid(3)).mode.sum(),
        truncated_likelihood,
    ],
)
def test_the_others_raise(function):
    with pytest.raises(RuntimeError, match="first derivatives only"):
        hessian(function, torch.tensor(1.0, dtype=torch.float64))
