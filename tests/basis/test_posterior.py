"""Draws, and the summaries that come from them."""

import gpytorch
import numpy as np
import pytest
import scipy.stats
import torch
from basis_support import (
    cardinal_features,
    dense_posterior,
    fitted,
    fixed_model,
    kernel,
    knot_grid,
    line,
    mixed_directions,
    prior_covariance,
    random_model,
    sum_that_must_be_positive,
    uniform,
    unit_box,
    worst_violation,
)
from torch.testing import assert_close

from gpytorch_constraints import BasisGP, Bounded, Convex, Decreasing, HatBasis, Increasing, LinearInequality


def one_input():
    model = fixed_model(
        line(5), [0.0, 0.5, 0.4, 0.6, 1.0], HatBasis.uniform((0, 1), 8), [Increasing(), Bounded(upper=1.1)], noise=0.03
    )
    return model, lambda f: (np.diff(f) >= 0).all(-1) & (f <= 1.1).all(-1)


def two_inputs():
    x = uniform(8, 2)
    model = fixed_model(x, 2 * x.prod(-1), HatBasis.uniform(unit_box(2), 3), Increasing(), lengthscale=1.0, noise=0.03)
    return model, lambda f: np.all([(np.diff(f.reshape(-1, 3, 3), axis=i) >= 0).all((1, 2)) for i in (1, 2)], 0)


def bounded_sum():
    x, basis = uniform(12, 3), HatBasis.uniform(unit_box(3), 3, blocks=[[0], [1], [2]])
    model = fixed_model(x, x.sum(-1) / 3, basis, Bounded(-0.1, 1.1), noise=0.03)
    return model, lambda f: ((f >= -0.1) & (f <= 1.1)).all(-1)


@pytest.mark.parametrize("case", [one_input, two_inputs, bounded_sum])
@torch.no_grad()
def test_summaries_match_rejection_sampling(case):
    model, accepts = case()
    (mean, root), x = dense_posterior(model), uniform(6, len(model.basis.knots))
    values = mean + np.random.default_rng(0).normal(size=(600_000, len(mean))) @ root.T
    kept = values[accepts(values @ cardinal_features(model.basis, knot_grid(model.basis)).T)]
    exact, posterior = torch.from_numpy(kept @ cardinal_features(model.basis, x).T), model(x)
    assert 3000 < len(kept) < 200_000
    sd, levels, fresh = exact.std(0), torch.tensor([0.025, 0.5, 0.975]).double(), posterior.sample((4000,))
    for own_mean, own_sd in ((posterior.mean, posterior.stddev), (fresh.mean(0), fresh.std(0))):
        assert ((own_mean - exact.mean(0)) / sd).abs().max() < 0.09
        assert (own_sd / sd - 1).abs().max() < 0.07
    assert ((posterior.quantile(levels) - exact.quantile(levels, 0)) / sd).abs().max() < 0.25
    noisy, exact = model(x, observation_noise=True), exact + 0.03**0.5 * torch.randn_like(exact)
    assert_close(noisy.variance, posterior.variance + 0.03)
    assert ((noisy.quantile(levels) - exact.quantile(levels, 0)) / exact.std(0)).abs().max() < 0.2
    assert (noisy.sample(4000).std(0) / exact.std(0) - 1).abs().max() < 0.07


def worst_in_draws(model, shape):
    def draws(x):
        torch.manual_seed(1)
        return model(x).sample((20,))

    return worst_violation(draws, shape, model.basis.domain)


@pytest.mark.parametrize("seed", range(12))
@torch.no_grad()
def test_every_draw_of_a_random_model_has_the_shapes(seed):
    model, scale = random_model(seed)
    assert all(worst_in_draws(model, shape) < 1e-8 * scale for shape in model.shape_constraints)


@torch.no_grad()
def test_draws_rise_and_fall_where_asked():
    model = mixed_directions()
    assert max(worst_in_draws(model, shape) for shape in (Increasing(0), Increasing(4), Decreasing(2))) < 1e-8


@torch.no_grad()
def test_draws_of_a_sum_of_thirty_inputs_are_non_negative_at_their_lowest_corners():
    points = (line(5).view(5, 1, 1) * torch.eye(30)).flatten(0, 1)  # each knot of each input, with the others at 0
    draws = sum_that_must_be_positive()(points).sample((200,)).view(200, 5, 30)
    lowest = draws[:, 0, 0] + (draws - draws[:, :1]).amin(1).sum(-1)
    assert lowest.min() > -1e-8 and lowest.std() > 1e-4


def test_shares_with_exact_zeros_and_ones():
    x = line(25, 9, 18)
    shares = (torch.sigmoid(1.6 * (x - 13)) * 50).round() / 50
    posterior = fitted(BasisGP(x, shares, HatBasis.uniform((9, 18), 25), [Bounded(0, 1), Increasing()]))(
        line(300, 9, 18)
    )
    quantiles = posterior.quantile([1e-4, 0.025, 0.3, 0.5, 0.975, 1 - 1e-4])
    assert (
        quantiles.min() >= 0
        and quantiles.max() <= 1
        and quantiles.diff().min() > -1e-8
        and quantiles.diff(dim=0).min() >= 0
    )


@torch.no_grad()
def test_bands_cover_functions_drawn_from_the_constrained_prior():
    basis, x, grid = HatBasis.uniform((0, 1), 12), uniform(10, 1), line(23)
    root = np.linalg.cholesky(prior_covariance(fixed_model(x, x, basis)))
    values = np.random.default_rng(0).normal(size=(40_000, 12)) @ root.T
    values = values[(np.diff(values) >= 0).all(-1)][:400]
    y = torch.from_numpy(values @ cardinal_features(basis, x).T) + 0.1 * torch.randn(400, 10)
    lower, upper = fixed_model(x, y, basis, Increasing(), num_draws=500)(grid).confidence_region()
    truth = torch.from_numpy(values @ cardinal_features(basis, grid).T)
    assert 0.93 < ((lower < truth) & (truth < upper)).double().mean() < 0.97


@torch.no_grad()
def test_default_bands_cover_a_sigmoid():
    x, grid = uniform(30, 30, 1), line(51)
    y, truth = torch.sigmoid(20 * (x[..., 0] - 0.5)) + 0.05 * torch.randn(30, 30), torch.sigmoid(20 * (grid - 0.5))
    model = fitted(BasisGP(x, y, HatBasis.uniform((0, 1), 30), Increasing(), num_draws=500))
    lower, upper = model(grid).confidence_region()
    assert ((lower < truth) & (truth < upper)).double().mean() > 0.85


@torch.no_grad()
def test_default_bands_on_many_knots_do_not_bend_away_from_a_straight_line():
    x, grid = uniform(30, 30, 1), line(51)
    model = BasisGP(x, x[..., 0] + 0.05 * torch.randn(30, 30), HatBasis.uniform((0, 1), 60), Convex(), num_draws=300)
    lower, upper = fitted(model, num_restarts=1)(grid).confidence_region()
    assert ((lower < grid) & (grid < upper)).double().mean() > 0.75


def test_summaries_depend_on_the_seed_alone_and_samples_on_the_global_generator():
    x = line(7)
    first, second = one_input()[0], one_input()[0]
    state = torch.get_rng_state()
    mean = first(x).mean
    assert torch.equal(state, torch.get_rng_state())
    draws = second(x).sample((3, 2))
    assert torch.equal(second(x).mean, mean) and draws.shape == (3, 2, 7)
    assert_close(first(x[2:4]).mean, mean[2:4])
    torch.set_rng_state(state)
    assert torch.equal(first(x).sample((3, 2)), draws) and not torch.equal(first(x).sample((3, 2)), draws)


def test_the_mode_never_samples(monkeypatch):
    monkeypatch.setattr("gpytorch_constraints.basis.solution.TruncatedNormal", None)
    assert fitted(BasisGP(line(9), line(9) ** 2, HatBasis.uniform((0, 1), 9), Convex()))(line(5)).mode.shape == (5,)


def test_summaries_and_draws_are_differentiable_in_x():
    model = one_input()[0]

    def outputs(x):
        torch.manual_seed(0)
        posterior = model(x)
        return posterior.mean, posterior.stddev, posterior.quantile(0.3), posterior.rsample((2,))

    assert torch.autograd.gradcheck(
        outputs, torch.tensor([0.1, 0.5], dtype=torch.float64, requires_grad=True), eps=1e-8, atol=1e-5
    )


def test_without_shapes_the_summaries_are_the_gaussians():
    x, model = line(6), fixed_model(line(5), line(5) ** 2, HatBasis.uniform((0, 1), 8))
    posterior, gaussian = model(x), model.unconstrained_posterior(x)
    assert_close(
        (posterior.mode, posterior.mean, posterior.variance), (gaussian.mean, gaussian.mean, gaussian.variance)
    )
    assert_close(
        posterior.confidence_region()[1],
        gaussian.mean + scipy.stats.norm.ppf(0.975) * gaussian.stddev,
        atol=1e-7,
        rtol=0,
    )
    assert_close(posterior.sample((20_000,)).T.cov(), gaussian.covariance_matrix, atol=1e-3, rtol=0.05)


@torch.no_grad()
def test_draws_keep_an_equality():
    x = line(9)
    model = fixed_model(x, x, HatBasis.uniform((0, 1), 12), [Increasing(), LinearInequality([0.33], [1], 0.3, 0.3)])
    draws = model([0.33, 0.8]).sample((200,))
    assert (draws[:, 0] - 0.3).abs().max() < 1e-8 and draws[:, 1].std() > 0.02


@torch.no_grad()
def test_shapes_of_batches_and_float32():
    x = torch.rand(9)
    model = BasisGP(
        x,
        torch.stack([x, 1000 * x**2]),
        HatBasis.uniform((0, 1), 6),
        Increasing(),
        covar_module=kernel(),
        mean_module=gpytorch.means.ConstantMean(),
    ).eval()
    posterior = model(torch.rand(3, 1, 4, 1), observation_noise=True)
    parts = (
        posterior.mode,
        posterior.mean,
        posterior.variance,
        posterior.quantile(0.1),
        posterior.sample(),
        *posterior.confidence_region(),
    )
    assert all(part.shape == (3, 2, 4) and part.dtype == torch.float32 for part in parts)
    assert posterior.quantile([[0.1, 0.2]]).shape == (1, 2, 3, 2, 4) and posterior.sample((0,)).shape == (0, 3, 2, 4)
    with pytest.raises(ValueError, match="between 0 and 1"):
        posterior.quantile(95)
