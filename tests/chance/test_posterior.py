"""Every kind of model: probabilities against its ordinary posterior, and gradients against finite differences."""

import copy
import warnings

import gpytorch
import pytest
import torch
from botorch.models import MultiTaskGP, SingleTaskGP
from botorch.models.transforms import Log, Normalize, Warp
from gpytorch import kernels, variational
from gpytorch.distributions import MultitaskMultivariateNormal
from linear_operator import to_linear_operator
from support import (
    DeepGP,
    PlainGP,
    Prior,
    VariationalGP,
    exact_mll,
    grid,
    make_gp,
    multitask_gp,
    normal,
    ordinary_posterior,
    share_of_draws,
    uniform,
)

from gpytorch_constraints import Bounded, ChanceConstraint, Increasing, Slope

X = uniform(20)
Y = torch.sin(4 * X) + 0.1 * normal(20)
TWO = torch.stack([Y, 30 * X + 100 + normal(20, seed=2)], -1)


class BatchAsTasks(PlainGP):
    def forward(self, x):
        return MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))


class TasksInBlocks(PlainGP):
    def forward(self, x):
        prior = super().forward(x)
        covariance = to_linear_operator(torch.block_diag(*prior.covariance_matrix))
        return MultitaskMultivariateNormal(prior.mean.mT, covariance, interleaved=False)


class Coregionalised(Prior, gpytorch.models.ApproximateGP):
    def __init__(self):
        batch = torch.Size([3])
        distribution = variational.CholeskyVariationalDistribution(6, batch_shape=batch)
        latent = variational.VariationalStrategy(self, grid(6).expand(3, 6)[..., None], distribution, jitter_val=1e-9)
        super().__init__(variational.LMCVariationalStrategy(latent, num_tasks=2, num_latents=3))
        self.mean_module = gpytorch.means.ConstantMean(batch_shape=batch)
        self.covar_module = kernels.RBFKernel(batch_shape=batch)


def independent_tasks(kind):
    model = kind(X, TWO / TWO.std(0), gpytorch.likelihoods.MultitaskGaussianLikelihood(2))
    model.mean_module = gpytorch.means.ConstantMean(batch_shape=torch.Size([2]))
    model.covar_module = kernels.RBFKernel(batch_shape=torch.Size([2]))
    return model.double()


def sgpr():
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    return make_gp(
        X, Y, likelihood=likelihood, kernel=kernels.InducingPointKernel(kernels.RBFKernel(), grid(4), likelihood)
    )


def trained(model):
    model.double()(X)
    with torch.no_grad():
        for parameter in model.variational_parameters():
            parameter.mul_(0.3).add_(0.05 * normal(*parameter.shape))
    return model


def fixed_noise(x, y):
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(0.01 + 0.2 * uniform(len(x), seed=3))
    return make_gp(x, y, likelihood=likelihood, lengthscale=0.2)


def botorch_model(y, **options):
    x = X[:, None].expand(*y.shape[:-1], 1)
    return SingleTaskGP(x, y, **{"input_transform": Normalize(1, batch_shape=y.shape[:-2]), **options})


MODELS = {
    "matern": lambda: make_gp(X, Y, kernel=2.5, noise=0.01, mean=gpytorch.means.LinearMean(1)),
    "sum": lambda: make_gp(X, Y, kernel=kernels.PeriodicKernel() * kernels.RQKernel() + kernels.LinearKernel()),
    "batch": lambda: make_gp(X, TWO.T, batch=(2,), noise=[[0.01], [0.5]]),
    "batch of targets": lambda: make_gp(X.expand(2, 20)[..., None], TWO.T),
    "fixed noise": lambda: fixed_noise(X, Y),
    "multitask": lambda: multitask_gp(X, TWO / TWO.std(0)),
    "independent tasks": lambda: independent_tasks(BatchAsTasks),
    "deep kernel": lambda: DeepGP(X, Y),
    "sgpr": sgpr,
    "kiss": lambda: make_gp(X, Y, kernel=kernels.GridInterpolationKernel(kernels.RBFKernel(), 40, 1, [(-0.2, 1.2)])),
    "variational": lambda: trained(VariationalGP(grid(7)[:, None])),
    "coregionalised": lambda: trained(Coregionalised()),
    "botorch": lambda: botorch_model(50 * Y[:, None] + 7),
    "botorch fixed noise": lambda: botorch_model(50 * Y[:, None], train_Yvar=20 + 50 * uniform(20, 1)),
    "botorch outputs": lambda: botorch_model(TWO),
    "botorch batch of outputs": lambda: botorch_model(torch.stack([TWO, -TWO, 3 * TWO]), input_transform=None),
    "botorch warp": lambda: botorch_model(Y[:, None], input_transform=Warp(1, [0], bounds=grid(2, -0.5, 1.5)[:, None])),
}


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
