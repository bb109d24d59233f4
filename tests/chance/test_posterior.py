"""Every kind of model: probabilities against its ordinary posterior, and gradients against finite differences."""

import copy
import warnings

import gpytorch
import pytest
import torch
from botorch.models import MultiTaskGP
from botorch.models.transforms import Log
from chance.kinds import MODELS, BatchAsTasks, TasksInBlocks, X, Y, botorch_model, fixed_noise, independent_tasks
from support import (
    VariationalGP,
    exact_mll,
    grid,
    make_gp,
    normal,
    ordinary_posterior,
    share_of_draws,
    uniform,
)

from gpytorch_constraints import Bounded, ChanceConstraint, Increasing, Slope


def shapes_near_the_posterior(model, points):
    """Limits on the last output, 1.5 sd from the posterior, and the same limits as a test on draws."""
    mean, covariance = ordinary_posterior(model, points)
    outputs = mean.shape[-1] // len(points)
    last = slice(outputs - 1, None, outputs)
    mean, covariance = mean[..., last], covariance[..., last, last]
    lower = mean - 1.5 * covariance.diagonal(dim1=-2, dim2=-1).sqrt()
    return Bounded(lambda x: lower, output=outputs - 1), mean, covariance, lower


@pytest.mark.parametrize("name", MODELS)
def test_bounds_match_the_ordinary_posterior_in_both_modes(name):
    model = MODELS[name]()
    shape, mean, covariance, lower = shapes_near_the_posterior(model, grid(9))
    members = zip(mean.reshape(-1, 9), covariance.reshape(-1, 9, 9), lower.reshape(-1, 9), strict=True)
    expected = [share_of_draws(m, c, lambda draws, low=low: draws >= low) for m, c, low in members]
    chance = ChanceConstraint(shape, points=grid(9))
    for training in (True, False):
        probability = chance.probability(model.train(training))
        assert probability.shape == mean.shape[:-1]
        assert probability.flatten().tolist() == pytest.approx(expected, abs=0.005)
    assert chance.verify(model).value.flatten().tolist() == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize("name", MODELS)
def test_a_slope_matches_differences_of_the_ordinary_posterior(name):
    model, step = MODELS[name](), 0.002
    # Off-diagonal entries only, since jitter and SGPR's correction put white noise on the diagonal.
    with gpytorch.settings.sgpr_diagonal_correction(name == "sgpr"):
        mean, covariance = ordinary_posterior(model, 0.4 + step * torch.tensor([-1, 1, -1.001, 1.001]).double())
    outputs = mean.shape[-1] // 4
    mean, covariance = mean[..., ::outputs], covariance[..., ::outputs, ::outputs]
    slope = (mean[..., 1] - mean[..., 0]) / (2 * step)
    sd = (covariance[..., :2, 2:].diff(dim=-1).diff(dim=-2)[..., 0, 0] / 1.001).sqrt() / (2 * step)
    chance = ChanceConstraint(Slope(lower=slope - sd, output=0), points=[0.4])
    assert chance.probability(model).flatten().tolist() == pytest.approx([0.8413] * slope.numel(), abs=0.002)


@pytest.mark.parametrize("name", MODELS)
def test_gradients_match_finite_differences(name):
    model = MODELS[name]()
    bound, mean, covariance, _ = shapes_near_the_posterior(model, grid(9))
    steep = 8 * (mean.diff(dim=-1).abs().amax(-1) + covariance.amax((-2, -1)).sqrt() / 2)
    chance = ChanceConstraint([bound, Slope(upper=steep, output=bound.output)], points=grid(9))
    parameters = list(model.parameters())
    gradients = torch.autograd.grad(chance.probability(model).sum(), parameters, materialize_grads=True)
    assert any(gradient.abs().max() > 1e-3 for gradient in gradients)
    for seed, (parameter, gradient) in enumerate(zip(parameters, gradients, strict=True)):
        direction, values = 1e-6 * normal(*parameter.shape, seed=seed), []
        for move in (direction, -2 * direction):
            parameter.data += move
            values.append(chance.probability(model).sum().item())
        parameter.data += direction
        assert (values[0] - values[1]) / 2 == pytest.approx((gradient * direction).sum().item(), rel=5e-3, abs=1e-9)


@pytest.mark.parametrize("name", MODELS)
def test_the_model_is_left_as_it_was(name):
    model = MODELS[name]()
    state, generator = copy.deepcopy(model.state_dict()), torch.get_rng_state()
    attributes = [dict(vars(module)) for module in model.modules()]
    terms = list(model.added_loss_terms())
    ChanceConstraint(Increasing(), (0, 1)).penalty(model)
    torch.testing.assert_close(model.state_dict(), state, rtol=0, atol=0)
    assert torch.equal(generator, torch.get_rng_state()) and terms == list(model.added_loss_terms())
    for module, before in zip(model.modules(), attributes, strict=True):
        assert vars(module).keys() == before.keys() and all(vars(module)[key] is before[key] for key in before)


def test_tasks_laid_out_in_blocks_equal_interleaved_ones():
    chance = ChanceConstraint([Bounded(-0.9, output=0), Increasing(output=1, region=(0, 0.5))], points=grid(5))
    expected = chance.probability(independent_tasks(BatchAsTasks)).item()
    assert 0.01 < expected < 0.99
    assert chance.probability(independent_tasks(TasksInBlocks)).item() == pytest.approx(expected, abs=1e-6)


def test_a_task_column_is_pinned_by_the_domain():
    x = torch.stack([X, (torch.arange(20) % 2).double()], -1)
    model = MultiTaskGP(x, Y[:, None], task_feature=1)
    points = torch.stack([grid(300), torch.ones(300)], -1)
    mean, covariance = ordinary_posterior(model, points)
    expected = share_of_draws(mean, covariance, lambda draws: draws <= 1.0)
    assert 0.1 < expected < 0.99
    probability = ChanceConstraint(Bounded(upper=1.0), [[0, 1], [1, 1]]).probability(model)
    assert probability.item() == pytest.approx(expected, abs=0.006)


@pytest.mark.parametrize("iterative", [True, False])
def test_a_thousand_rows_of_unequal_noise_match_dense_cholesky(iterative):
    x = uniform(1000)
    model = fixed_noise(x, torch.sin(6 * x) + 0.05 * normal(1000, seed=5))
    with torch.no_grad():
        prior = model.covar_module(torch.cat([x, grid(50)])).to_dense()
        factor = torch.linalg.cholesky(prior[:1000, :1000] + model.likelihood.noise.diag())
        weights = torch.cholesky_solve(prior[:1000, 1000:], factor).T
        mean, covariance = weights @ model.train_targets, prior[1000:, 1000:] - weights @ prior[:1000, 1000:]
    expected = share_of_draws(mean, covariance, lambda draws: draws.abs() <= 1.04, 10**6)
    assert 0.5 < expected < 0.995
    with gpytorch.settings.max_cholesky_size(800), gpytorch.settings.fast_computations(*[iterative] * 3):
        probability = ChanceConstraint(Bounded(-1.04, 1.04), points=grid(50)).probability(model)
    assert probability.item() == pytest.approx(expected, abs=0.003)


def test_a_variational_model_that_has_never_run_is_its_prior():
    model = VariationalGP(grid(5)[:, None])
    probability = ChanceConstraint(
        Bounded(upper=model.covar_module.outputscale.sqrt().item()), points=[0.3]
    ).probability(model)
    assert probability.item() == pytest.approx(0.8413, abs=0.002)
    assert not model.variational_strategy.variational_params_initialized


def test_unsupported_models_are_refused():
    chance = ChanceConstraint(Increasing(), (0, 1))
    with warnings.catch_warnings(), pytest.raises(ValueError, match="Log, is not one affine map"):
        warnings.simplefilter("ignore")
        chance.probability(botorch_model(Y[:, None].exp(), outcome_transform=Log()))
    with pytest.raises(ValueError, match="expected a GPyTorch ExactGP or ApproximateGP"):
        chance.probability(exact_mll(make_gp(X, Y)))
    with pytest.raises(ValueError, match="train_y has 1 NaN"):
        chance.probability(make_gp(X, Y.where(X[3] != X, torch.nan)))
    with pytest.raises(ValueError, match="train_y has shape"):
        chance.probability(make_gp(X, Y[:, None]))
