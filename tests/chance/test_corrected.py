"""`CorrectedGP` as a Gaussian process, on every kind of model."""

import copy
import functools
import io
import pickle

import gpytorch
import pytest
import torch
from chance.kinds import MODELS, X, Y
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from support import F64, exact_mll, grid, make_gp, normal, ordinary_posterior, paper_gp, share_of_draws, uniform
from test_devices import only_the_inputs_device
from torch.testing import assert_close

from gpytorch_constraints import (
    Bounded,
    ChanceConstraint,
    Concave,
    CorrectedGP,
    Increasing,
    LinearInverseGP,
    correct_mean,
    correct_posterior,
    srd_convex_probability,
)
from gpytorch_constraints.chance.functionals import values as values_at
from gpytorch_constraints.chance.posterior import open_posterior


def sine_gp(**values):
    return make_gp(X, Y, **{"lengthscale": 0.3, "noise": 0.01, **values})


@functools.cache
def example(name):
    """Bounds change the posterior as it is; curvature changes it through its modes."""
    return correct_posterior(sine_gp(), ChanceConstraint(Bounded(upper=0.9) if name == "bound" else Concave(), (0, 1)))


EXAMPLES = pytest.mark.parametrize("name", ["bound", "curvature"])


def reloaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    file.seek(0)
    return torch.load(file, weights_only=True)


def moments(model, x):
    posterior = model(x)
    return posterior.mean, posterior.covariance_matrix


@pytest.mark.parametrize("name", MODELS)
def test_every_kind_of_model(name):
    model, points = MODELS[name](), grid(9)
    mean, covariance = ordinary_posterior(model, points)
    outputs = mean.shape[-1] // len(points)
    last = slice(outputs - 1, None, outputs)
    lower = (mean - 0.5 * covariance.diagonal(dim1=-2, dim2=-1).sqrt())[..., last]
    chance = ChanceConstraint(Bounded(lambda x: lower, output=outputs - 1), points=points)
    before = copy.deepcopy(model.state_dict()), model.training

    corrected = correct_posterior(model, chance)
    found = corrected(points)
    assert isinstance(found, MultitaskMultivariateNormal if outputs > 1 else MultivariateNormal)
    size = 9 * outputs
    members = zip(
        found.loc.view(-1, size), found.covariance_matrix.view(-1, size, size), lower.view(-1, 9), strict=True
    )
    drawn = [share_of_draws(m, c, lambda draws, low=low: draws[:, last] >= low, 50_000) for m, c, low in members]
    assert drawn == pytest.approx([0.951] * len(drawn), abs=0.005)
    assert chance.probability(corrected).flatten().tolist() == pytest.approx(drawn, abs=0.005)
    assert_close(model.state_dict(), before[0], atol=0, rtol=0)
    assert model.training == before[1] and all(parameter.requires_grad for parameter in model.parameters())

    x = uniform(4, *[1] * len(corrected.batch_shape), 3, 1)
    assert_close(moments(corrected, x)[1][2], moments(corrected, x[2])[1])
    loaded = CorrectedGP.from_state_dict(
        reloaded(corrected.state_dict()), model, shape_constraints=chance.shape_constraints
    )
    assert_close(moments(loaded, x), moments(corrected, x))


@pytest.mark.parametrize("name", ["multitask", "deep kernel", "sgpr", "variational", "botorch outputs"])
def test_a_slope_on_a_domain_for_other_kinds_of_model(name):
    chance = ChanceConstraint(Increasing(output=0), (0.1, 0.7))
    assert 0.945 <= chance.verify(correct_posterior(MODELS[name](), chance), num_samples=40_000).value <= 0.96


@pytest.mark.parametrize("name", ["sgpr", "variational"])
def test_white_noise_does_not_break_the_slope_of_draws(name):
    model, x = MODELS[name](), grid(400)
    corrected = correct_posterior(model, ChanceConstraint([Increasing(), Bounded(-0.5)], (0, 1)))
    draws = corrected(x).sample(torch.Size([20_000]))
    assert 0.945 <= ((draws.diff() >= 0).all(-1) & (draws >= -0.5).all(-1)).double().mean() <= 0.96
    loaded = CorrectedGP.from_state_dict(reloaded(corrected.state_dict()), model)
    assert_close(moments(loaded, x), moments(corrected, x), atol=1e-12, rtol=0)


def test_other_points_follow_by_conditioning_and_the_divergence_is_that_of_the_process():
    model, points, others = sine_gp(kernel=1.5), grid(8), uniform(6) * 2 - 0.5
    corrected = correct_posterior(model, ChanceConstraint(Bounded(upper=0.7), points=points))
    mean, covariance = ordinary_posterior(model, torch.cat([points, others]))
    new_mean, new_covariance = moments(corrected, points)
    gain = torch.linalg.solve(covariance[:8, :8], covariance[:8]).T
    expected = mean + gain @ (new_mean - mean[:8]), covariance + gain @ (new_covariance - covariance[:8, :8]) @ gain.T
    assert_close(moments(corrected, torch.cat([points, others])), expected)
    pair = (torch.distributions.MultivariateNormal(*part) for part in (expected, (mean, covariance)))
    assert_close(corrected.kl_divergence, torch.distributions.kl_divergence(*pair))


@EXAMPLES
def test_it_is_one_process_inside_and_outside_the_domain(name):
    corrected, x = example(name), grid(700, -1, 2)
    posterior = corrected(x)
    assert_close(moments(corrected, x[::50]), (posterior.mean[::50], posterior.covariance_matrix[::50, ::50]))
    assert_close(posterior.variance, posterior.covariance_matrix.diagonal())
    assert torch.linalg.eigvalsh(posterior.covariance_matrix)[0] > -1e-11
    across_the_end = corrected(torch.tensor([1 - 1e-4, 1, 1 + 1e-4], dtype=F64))
    assert across_the_end.mean.diff(n=2).abs() < 1e-5 and across_the_end.variance.diff(n=2).abs() < 1e-7
    assert_close(moments(corrected, grid(3, 20, 30)), ordinary_posterior(sine_gp(), grid(3, 20, 30)))


@EXAMPLES
def test_gradients_in_x_match_finite_differences(name):
    base = normal(5, 2, 3)
    x = torch.tensor([[0.0, 0.31, 1.2], [0.5, 0.8, -0.1]], dtype=F64).unsqueeze(-1).requires_grad_()

    def outputs(x):
        posterior = example(name)(x)
        return posterior.mean, posterior.variance, posterior.rsample(base_samples=base)

    assert torch.autograd.gradcheck(outputs, x, atol=1e-5, fast_mode=True)


def test_covariances_of_many_rows_with_few_are_those_of_the_process():
    corrected, x = correct_posterior(paper_gp(), ChanceConstraint(Bounded(0), points=grid(40))), grid(30)[:, None]
    with open_posterior(corrected) as posterior:
        found = posterior.cross_covariance(values_at(x, 1), values_at(x[4:6], 1))
    assert_close(found, corrected(x).covariance_matrix[:, 4:6], atol=1e-12, rtol=0)


def test_the_likelihood_adds_its_noise():
    corrected, x = example("bound"), grid(900)
    latent, y = corrected(x), normal(900) / 10
    noisy = corrected.likelihood(latent)
    assert_close(noisy.variance, latent.variance + 0.01)
    dense = torch.distributions.MultivariateNormal(
        latent.mean, latent.covariance_matrix + 0.01 * torch.eye(900, dtype=F64)
    )
    with gpytorch.settings.max_cholesky_size(10):
        assert_close(noisy.log_prob(latent.mean + y), dense.log_prob(latent.mean + y))
    assert_close(sine_gp().likelihood(latent[:5]).covariance_matrix, dense.covariance_matrix[:5, :5])


def test_draws_follow_the_global_seed_and_have_the_covariance():
    posterior = example("bound")(grid(1200))
    torch.manual_seed(3)
    first = posterior.sample(torch.Size([2, 2000]))
    torch.manual_seed(3)
    assert torch.equal(first, posterior.sample(torch.Size([2, 2000])))
    assert_close(
        first.flatten(0, 1).T.cov(), posterior.covariance_matrix, atol=0.1 * float(posterior.variance.max()), rtol=0
    )
    root = posterior.lazy_covariance_matrix.root_decomposition().root.to_dense()
    assert_close(root @ root.T, posterior.covariance_matrix, atol=1e-12, rtol=1e-9)


def test_many_points_need_no_joint_covariance():
    posterior = example("bound")(grid(40_001))
    assert_close(example("bound").likelihood(posterior).variance[::10_000], example("bound")(grid(5)).variance + 0.01)
    with pytest.raises(ValueError, match="fewer points"):
        posterior.sample()


@pytest.mark.parametrize("name", ["batch", "multitask", "botorch batch of outputs"])
def test_many_points_have_the_moments_of_the_model(name):
    model, x = MODELS[name](), grid(301)
    found = correct_posterior(model, ChanceConstraint(Bounded(-1e6), points=[0.5]))(x)
    mean, covariance = ordinary_posterior(model, x)
    assert_close((found.loc, found.variance.reshape(mean.shape)), (mean, covariance.diagonal(dim1=-2, dim2=-1)))


def test_a_distribution_pickles_and_outlives_a_change_to_its_points():
    x = grid(300)
    found, expected = example("bound")(x), example("bound")(x).covariance_matrix
    x += 1
    assert_close(pickle.loads(pickle.dumps(found)).covariance_matrix, expected)


def test_loading_names_the_order_of_its_arguments():
    with pytest.raises(ValueError, match="followed by the model"):
        CorrectedGP.from_state_dict(sine_gp(), example("bound").state_dict())


def test_it_keeps_a_copy_of_a_model_in_mid_training():
    model = make_gp(X, Y.clone(), ChanceConstraint(Bounded(upper=0.9), (0, 1)), noise=0.01)
    exact_mll(model)(model(X), Y).backward()
    corrected = correct_mean(model, model.chance_constraint)
    before = moments(corrected, grid(5))
    model.likelihood.noise = 1.0
    model.train_targets.add_(1)
    assert not corrected.train().training and model.training
    for duplicate in (corrected, copy.deepcopy(corrected), pickle.loads(pickle.dumps(corrected))):
        assert_close(moments(duplicate, grid(5).tolist()), before)
    assert_close((corrected.train_inputs[0][:, 0], corrected.train_targets), (X, Y))


@EXAMPLES
def test_loading_needs_only_the_structure_and_the_data(name):
    unfitted, state = make_gp(X, Y), reloaded(example(name).state_dict())
    loaded = CorrectedGP.from_state_dict(state, unfitted)
    assert_close(moments(loaded, grid(9, -1, 2)), moments(example(name), grid(9, -1, 2)))
    assert_close((loaded.kl_divergence, loaded.resolution), (example(name).kl_divergence, example(name).resolution))
    assert loaded.chance_constraint.shape_constraints == example(name).chance_constraint.shape_constraints
    assert unfitted.likelihood.raw_noise == 0 and state["format_version"] == 1


@pytest.mark.parametrize(
    ("edit", "model", "message"),
    [
        ({}, lambda: make_gp(X, Y + 0.1), "same training data"),
        ({}, lambda: make_gp(X, Y, kernel=2.5), "same training data"),
        ({}, paper_gp, "structure"),
        ({"format_version": torch.tensor(99)}, sine_gp, "version 99"),
        (None, sine_gp, "CorrectedGP.state_dict"),
    ],
)
def test_loading_refuses_what_does_not_belong(edit, model, message):
    state = sine_gp().state_dict() if edit is None else example("bound").state_dict() | edit
    with pytest.raises(ValueError, match=message):
        CorrectedGP.from_state_dict(state, model())


def test_a_function_as_a_limit_is_needed_only_by_the_constraint():
    with torch.inference_mode():
        corrected = correct_mean(sine_gp(), ChanceConstraint(Bounded(lambda x: x[..., 0]), points=grid(5)))
    loaded, x = CorrectedGP.from_state_dict(corrected.state_dict(), sine_gp()), grid(3).requires_grad_()
    assert_close(*(torch.autograd.grad(model(x).mean.sum(), x) for model in (loaded, corrected)))
    with pytest.raises(ValueError, match="Pass shape_constraints"):
        loaded.chance_constraint.probability(loaded)


def test_dtypes_and_bad_points():
    single = correct_mean(make_gp(X.float(), Y.float(), noise=0.01), ChanceConstraint(Bounded(0), points=grid(5)))
    before = single(X).mean
    assert_close(single.double()(X).mean, before.double(), atol=1e-6, rtol=0)
    with pytest.raises(ValueError, match="Convert the model first"):
        single.float()
    with pytest.raises(ValueError, match="2 input"):
        single(uniform(3, 2))


def everything(device):
    model, operator = sine_gp().to(device), uniform(5, 20).to(device).to_sparse()
    inverse = LinearInverseGP(X.to(device), operator, Y[:5].to(device), gpytorch.likelihoods.GaussianLikelihood()).to(
        device
    )
    chances = [ChanceConstraint(Concave(), (0, 1)), ChanceConstraint(Bounded(0), points=grid(9), joint=False)]
    x, mean, root = grid(4, -1, 1).to(device), normal(3).to(device).requires_grad_(), normal(3, 2).to(device)

    def run():
        results = [correct_posterior(model, chances[0])(x).mean, correct_mean(inverse, chances[1])(x).variance]
        inside = srd_convex_probability(lambda xi: xi.norm(dim=-1) - 2, mean, root)
        return *results, inverse.train()().variance, inside, *torch.autograd.grad(inside, mean)

    return run


def test_work_stays_on_the_inputs_device():
    run = everything("cpu")
    with only_the_inputs_device():
        result = run()
    assert_close(result, everything("cpu")())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_cuda_agrees_with_the_cpu():
    result = everything("cuda")()
    assert all(part.is_cuda for part in result)
    assert_close([part.cpu() for part in result], list(everything("cpu")()), atol=1e-2, rtol=0)
