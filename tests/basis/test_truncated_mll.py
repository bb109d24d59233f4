import numpy as np
import pytest
import torch
from basis_support import (
    cardinal_features,
    dense_posterior,
    fixed_model,
    knot_grid,
    line,
    mll_of,
    prior_covariance,
    uniform,
    unit_box,
)
from torch.testing import assert_close

from gpytorch_constraints import BasisGP, Bounded, Convex, HatBasis, Increasing, LinearInequality, TruncatedMLL, fit_mll


def gain(model):
    """The two log-probabilities' difference."""
    arguments = model.train()(*model.train_inputs), model.train_targets
    return (TruncatedMLL(mll_of(model))(*arguments) - mll_of(model)(*arguments)) * model.train_targets.shape[-1]


def rises(values, *sizes):
    grid = values.reshape(-1, *sizes)
    return np.all([(np.diff(grid, axis=i + 1) >= 0).reshape(len(grid), -1).all(-1) for i in range(len(sizes))], 0)


CASES = {
    "increasing": (1, 20, 2.5, Increasing(), lambda f: rises(f, 20)),
    "bounded": (1, 50, None, Bounded(0, 1.2), lambda f: ((f >= 0) & (f <= 1.2)).all(-1)),
    "convex": (1, 8, 2.5, Convex(), lambda f: (np.diff(f, 2) >= 0).all(-1)),
    "grid": (2, 4, 2.5, Increasing(), lambda f: rises(f, 4, 4)),
}


@pytest.mark.parametrize("case", CASES)
def test_it_matches_plain_monte_carlo(case):
    inputs, knots, nu, shape, accepts = CASES[case]
    x, basis = uniform(7, inputs), HatBasis.uniform(unit_box(inputs), knots)
    model = fixed_model(x, x.mean(-1) ** 2, basis, shape, noise=0.02, lengthscale=0.5 * inputs**1.5, nu=nu)
    normals, features = (
        np.random.default_rng(0).normal(size=(200_000, knots**inputs)),
        cardinal_features(basis, knot_grid(basis)),
    )
    sides = dense_posterior(model), (0, np.linalg.cholesky(prior_covariance(model)))
    after, before = (accepts((mean + normals @ root.T) @ features.T).mean() for mean, root in sides)
    assert min(after, before) > 2e-3
    assert gain(model).item() == pytest.approx(np.log(after / before), abs=0.2)


def test_gradients_match_finite_differences_and_a_batch_its_members():
    x, basis = line(9), HatBasis.uniform((0, 1), 10)
    y = torch.stack([x**2, torch.sigmoid(9 * x - 4)])
    model = BasisGP(x, y, basis, Increasing())
    assert_close(gain(model)[1], gain(BasisGP(x, y[1], basis, Increasing())), atol=1e-5, rtol=0)
    for parameter in model.parameters():
        direction, values = torch.randn_like(parameter), []
        slope = (torch.autograd.grad(gain(model).sum(), parameter)[0] * direction).sum()
        for step in (1e-4, -2e-4):
            parameter.data += step * direction
            values.append(gain(model).sum())
        parameter.data += 1e-4 * direction
        assert_close((values[0] - values[1]) / 2e-4, slope, atol=1e-3, rtol=1e-3)


def test_fit_mll_climbs_it():
    x = line(12).float()
    model = BasisGP(x, torch.sigmoid(12 * x - 6) + 0.05 * torch.randn(12), HatBasis.uniform((0, 1), 12), Increasing())
    fit_mll(mll_of(model), progress=False)
    mll = TruncatedMLL(mll_of(model))
    before = mll(model.train()(x), model.train_targets)
    result = fit_mll(mll, num_restarts=0, progress=False)
    assert result.converged and -result.loss > before + 1e-3 and not model.training


def test_what_it_cannot_weigh_is_refused():
    x = uniform(9, 2)
    with pytest.raises(ValueError, match="sum of blocks"):
        TruncatedMLL(mll_of(BasisGP(x, x[:, 0], HatBasis.uniform(unit_box(2), 4, blocks=[[0], [1]]), Bounded(0))))
    with pytest.raises(ValueError, match="qualit"):
        gain(BasisGP(x, x[:, 0], HatBasis.uniform(unit_box(2), 3), LinearInequality(x[:1], [1], 0.5, 0.5)))
    with pytest.raises(ValueError, match="expected ExactMarginalLogLikelihood"):
        TruncatedMLL(BasisGP(x, x[:, 0], HatBasis.uniform(unit_box(2), 3)))
