"""The BoTorch adapter, against rejection sampling, closed forms and BoTorch's own models."""

import functools
import subprocess
import sys

import gpytorch
import numpy as np
import pytest
import torch
from basis_support import fixed_model, line
from botorch import acquisition as acq
from botorch.acquisition.objective import (
    ExpectationPosteriorTransform,
    GenericMCObjective,
    LinearMCObjective,
    ScalarizedPosteriorTransform,
)
from botorch.exceptions import UnsupportedError
from botorch.generation import MaxPosteriorSampling
from botorch.models import ModelList, SingleTaskGP
from botorch.optim import optimize_acqf
from botorch.sampling import IIDNormalSampler, SobolQMCNormalSampler
from support import multitask_gp
from torch.testing import assert_close

from gpytorch_constraints import (
    BasisGP,
    Bounded,
    ChanceConstraint,
    Concave,
    HatBasis,
    Increasing,
    correct_posterior,
)
from gpytorch_constraints.botorch import as_botorch_model

X = torch.tensor([[0.05], [0.3], [0.7], [0.95]], dtype=torch.float64)
Y = torch.tensor([0.2, 0.8, 0.9, 0.3], dtype=torch.float64)
BOUNDS = torch.tensor([[0.0], [1.0]], dtype=torch.float64)
BASIS = HatBasis.uniform((0, 1), 9)
GRID = line(41).view(-1, 1)


def sobol(count=256, seed=0):
    return SobolQMCNormalSampler(torch.Size([count]), seed=seed)


def points(*shape):
    return torch.rand(*shape, 1, dtype=torch.float64)


@functools.cache
def wrapped(kind):
    if kind == "corrected":
        chance = ChanceConstraint(Bounded(upper=1.0), domain=(0, 1))
        return as_botorch_model(correct_posterior(SingleTaskGP(X, Y[:, None]), chance))
    shapes = {"bounded": Bounded(upper=1.0), "concave": Concave(), "free": ()}[kind]
    return as_botorch_model(fixed_model(X, Y, BASIS, shapes))


def by_rejection(x, count=200_000):
    """Draws of the bounded model: those of the free one whose values at the knots are under the bound."""
    with torch.no_grad():
        free = wrapped("free").model.unconstrained_posterior(torch.cat([line(9).view(-1, 1), x]))
        draws = free.sample(torch.Size([count]))
    return draws[(draws[:, :9] <= 1).all(-1), 9:]


ACQUISITIONS = {
    "qLogEI": lambda model, **options: acq.qLogExpectedImprovement(model, best_f=0.9, **options),
    "qLogNEI": lambda model, **options: acq.qLogNoisyExpectedImprovement(model, X, **options),
    "qUCB": lambda model, **options: acq.qUpperConfidenceBound(model, beta=2.0, **options),
    "qSimpleRegret": acq.qSimpleRegret,
}
KINDS = pytest.mark.parametrize("kind", ["bounded", "corrected", "free"])


@KINDS
@pytest.mark.parametrize("name", ACQUISITIONS)
@pytest.mark.parametrize("explicit", [False, True])
def test_acquisitions_are_deterministic_and_differentiable(kind, name, explicit):
    function = ACQUISITIONS[name](wrapped(kind), sampler=sobol() if explicit else None, X_pending=points(1))
    x = points(3, 2).requires_grad_()
    values = function(x)
    assert values.shape == (3,)
    assert_close(function(x), values, rtol=0, atol=0)
    assert_close(torch.cat([function(part[None]) for part in x]), values)
    direction = torch.randn_like(x)
    slope = (torch.autograd.grad(values.sum(), x)[0] * direction).sum()
    difference = (function(x + 1e-7 * direction) - function(x - 1e-7 * direction)).sum() / 2e-7
    assert_close(slope, difference, rtol=1e-3, atol=1e-6)


@KINDS
@pytest.mark.filterwarnings("ignore:A not p.d.")
def test_a_repeated_point_moves_neither_the_baseline_nor_other_t_batches(kind):
    function, x = ACQUISITIONS["qLogNEI"](wrapped(kind), sampler=sobol()), points(3, 3)
    before = function(x)
    x[0] = function.X_baseline[0]
    assert_close(function(x)[1:], before[1:])
    assert_close(function.baseline_samples[:, 0], function.baseline_samples[:, 1])


def test_improvement_matches_rejection_sampling_where_the_gaussian_does_not():
    x = torch.tensor([[0.5], [0.62]], dtype=torch.float64)
    expected = (by_rejection(x).amax(-1) - 0.9).clamp_min(0).mean()
    found, free = (ACQUISITIONS["qLogEI"](wrapped(kind), sampler=sobol(4096))(x).exp() for kind in ("bounded", "free"))
    assert found.item() == pytest.approx(expected.item(), rel=0.08)
    assert free > 3 * expected


def test_moments_match_rejection_sampling():
    x = points(5)
    draws, model = by_rejection(x), wrapped("bounded")
    assert_close(acq.PosteriorMean(model)(x[:, None]), draws.mean(0), rtol=0, atol=0.015)
    assert_close(model.posterior(x).variance[:, 0], draws.var(0), rtol=0.12, atol=0)
    assert_close(acq.UpperConfidenceBound(model, 4.0)(x[:, None]), draws.mean(0) + 2 * draws.std(0), rtol=0, atol=0.04)


@pytest.mark.parametrize("kind", ["corrected", "free"])
def test_gaussian_posteriors_take_closed_forms(kind):
    x = line(5, 0.4, 0.6).view(-1, 1, 1)
    closed = acq.LogExpectedImprovement(wrapped(kind), best_f=0.7)(x)
    assert_close(acq.qLogExpectedImprovement(wrapped(kind), 0.7, sampler=sobol(4096))(x), closed, rtol=0, atol=0.03)


@pytest.mark.parametrize("sampler", [SobolQMCNormalSampler, IIDNormalSampler])
def test_a_draw_is_one_function_with_the_shape(sampler):
    sampler, model = sampler(torch.Size([8, 4]), seed=1), wrapped("concave")
    together = sampler(model.posterior(GRID))
    assert together.shape == (8, 4, 41, 1)
    assert_close(sampler(model.posterior(GRID[:, None])).squeeze(-1), together)
    assert together.diff(n=2, dim=-2).max() < 1e-9
    assert len(together[..., 20, 0].unique()) > 28


def test_base_samples_may_differ_between_t_batches():
    posterior, shape = wrapped("concave").posterior(GRID.expand(2, -1, -1)), torch.Size([6])
    normals = torch.randn(6, 2, 1, dtype=torch.float64)
    found = posterior.rsample_from_base_samples(shape, normals)
    for member in range(2):
        alone = wrapped("concave").posterior(GRID).rsample_from_base_samples(shape, normals[:, member])
        assert_close(found[:, member], alone)


@pytest.mark.parametrize("kind", ["concave", "corrected"])
@pytest.mark.parametrize("name", ["qLogEI", "qLogNEI"])
def test_optimize_acqf_beats_a_grid(kind, name):
    function = ACQUISITIONS[name](wrapped(kind))
    best, value = optimize_acqf(function, BOUNDS, q=1, num_restarts=3, raw_samples=32)
    assert value >= function(line(50).view(-1, 1, 1)).max() - 1e-3
    assert_close(function(best)[0], value)


def test_sequential_candidates_differ():
    function = ACQUISITIONS["qLogNEI"](wrapped("concave"), sampler=sobol())
    best, _ = optimize_acqf(function, BOUNDS, q=2, num_restarts=2, raw_samples=16, sequential=True)
    assert (best[0] - best[1]).abs() > 0.02


@pytest.mark.parametrize("name", ["LogExpectedImprovement", "ProbabilityOfImprovement"])
def test_gaussian_formulas_are_refused(name):
    with pytest.raises(UnsupportedError, match=f"{name} assumes a Gaussian.*qLogExpectedImprovement"):
        getattr(acq, name)(wrapped("bounded"), best_f=0.9)(points(2, 1))


def test_entropy_search_and_a_user_s_subclass_are_refused_too():
    class Improvement(acq.LogExpectedImprovement):
        def forward(self, x):
            return self._mean_and_sigma(x)[1]

    with pytest.raises(UnsupportedError, match="Improvement assumes a Gaussian"):
        Improvement(wrapped("bounded"), best_f=0.9)(points(2, 1))
    with pytest.raises(UnsupportedError, match="assumes a Gaussian"):
        acq.qLowerBoundMaxValueEntropy(wrapped("bounded"), GRID)


@KINDS
def test_noise_may_be_a_numpy_flag_or_a_vector(kind):
    model, x, noise = wrapped(kind), points(3), torch.tensor([0.1, 0.2, 0.3], dtype=torch.float64)
    assert_close(model.posterior(x, None, np.True_).variance, model.posterior(x, None, True).variance)
    assert_close(model.posterior(x, None, noise.tolist()).variance, model.posterior(x).variance + noise[:, None])


def test_looking_ahead_is_refused():
    with pytest.raises(UnsupportedError, match="no fantasies"):
        acq.qKnowledgeGradient(wrapped("bounded"), num_fantasies=2)(points(1, 3))


def test_a_model_list_takes_objectives_and_refuses_a_gaussian_sum():
    models, x = ModelList(wrapped("bounded"), wrapped("corrected")), points(3, 1)
    weights = torch.tensor([1.0, -2.0], dtype=torch.float64)
    found = acq.qSimpleRegret(models, objective=LinearMCObjective(weights))(x)
    assert_close(found, models.posterior(x).mean[:, 0] @ weights, rtol=0, atol=0.06)
    with pytest.raises(UnsupportedError, match="ScalarizedPosteriorTransform assumes"):
        acq.qSimpleRegret(models, posterior_transform=ScalarizedPosteriorTransform(weights))(x)


@KINDS
def test_a_transform_equals_the_same_objective(kind):
    model, x = wrapped(kind), points(3, 1)
    transform = ScalarizedPosteriorTransform(torch.tensor([-2.0], dtype=torch.float64), offset=1.0)
    objective = GenericMCObjective(lambda samples, X=None: 1 - 2 * samples[..., 0])
    by_transform = acq.qUpperConfidenceBound(model, 2.0, sampler=sobol(2048), posterior_transform=transform)(x)
    by_objective = acq.qUpperConfidenceBound(model, 2.0, sampler=sobol(2048), objective=objective)(x)
    assert_close(by_transform, by_objective, rtol=0, atol=0.01)
    assert_close(acq.PosteriorMean(model, transform)(x), 1 - 2 * acq.PosteriorMean(model)(x))
    plain, scaled = (model.posterior(x, None, True, given).variance for given in (None, transform))
    assert_close(scaled, 4 * plain)


def test_an_expectation_averages_neighbouring_points():
    model, x = wrapped("bounded"), points(3, 4)
    posterior = model.posterior(x, posterior_transform=ExpectationPosteriorTransform(n_w=2))
    expected = sobol()(model.posterior(x)).view(256, 3, 2, 2, 1).mean(-2)
    assert_close(sobol()(posterior), expected)
    assert posterior._extended_shape(torch.Size([256])) == expected.shape


@KINDS
@pytest.mark.parametrize("given", [False, True])
def test_observation_noise_is_independent_and_in_the_users_units(kind, given):
    model, x = wrapped(kind), torch.full((2, 1), 0.3, dtype=torch.float64)
    if given:
        expected = 0.04
    elif kind == "corrected":
        original = SingleTaskGP(X, Y[:, None])
        expected = (original.posterior(x, observation_noise=True).variance - original.posterior(x).variance)[0].item()
    else:
        expected = 0.01
    noisy = model.posterior(x, observation_noise=torch.full((2, 1), 0.04, dtype=x.dtype) if given else True)
    assert_close(noisy.variance - model.posterior(x).variance, torch.full_like(x, expected))
    for draws in (sobol(2048)(noisy), noisy.rsample(torch.Size([2048]))):
        assert draws.diff(dim=-2).var().item() == pytest.approx(2 * expected, rel=0.12)


@pytest.mark.parametrize("in_batch", [True, False])
def test_several_outputs_equal_the_original_when_nothing_needs_correcting(in_batch):
    targets, x = torch.stack([Y, 50 * Y.flip(0)], -1), points(3)
    original = (SingleTaskGP if in_batch else multitask_gp)(X, targets).eval()
    model = as_botorch_model(correct_posterior(original, ChanceConstraint(Bounded(lower=-1e4), domain=(0, 1))))
    expected = original.posterior(x, observation_noise=True) if in_batch else original.likelihood(original(x))
    noisy = model.posterior(x, observation_noise=True)
    assert_close((noisy.mean, noisy.variance), (expected.mean, expected.variance))
    assert_close(sobol(4096)(noisy).var(0), expected.variance, rtol=0.03, atol=0)
    assert_close(model.posterior(x, [1], True).variance, expected.variance[:, 1:])
    assert_close(sobol(4096)(model.posterior(x)).mean(0), expected.mean, rtol=0.01, atol=0.01)


def test_a_batch_of_models_keeps_each_members_draws():
    model = as_botorch_model(BasisGP(X, torch.stack([Y, Y + 10]), BASIS, Concave(), num_draws=256))
    x = points(5, 1, 3)
    draws = sobol()(model.posterior(x))
    assert draws.shape == (256, 5, 2, 3, 1)
    assert_close(draws.mean(0)[..., 0], model.model(x).mean)  # 256 Sobol points pick each of 256 draws once
    assert (draws[:, :, 1] - draws[:, :, 0]).min() > 5


def test_it_follows_the_model_and_leaves_no_gradient_on_it():
    model = BasisGP(X.float(), Y.float(), BASIS, Increasing(), num_draws=256)
    function, x = acq.qSimpleRegret(as_botorch_model(model), sobol()), points(3, 1).float().requires_grad_()
    before = function(x)
    before.sum().backward()
    assert before.dtype == torch.float32
    assert all(parameter.grad is None for parameter in model.parameters())
    model.set_train_data(targets=Y + 1)
    assert (function(x) - before).min() > 0.8


def test_thompson_sampling_stays_near_the_peak():
    chosen = MaxPosteriorSampling(wrapped("concave"))(GRID, num_samples=50)
    assert chosen.min() > 0.1 and chosen.max() < 0.9 and len(chosen.unique()) > 1


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"X": GRID + 1}, "outside the basis's domain"),
        ({"output_indices": [1]}, r"expected some of \[0\]"),
        ({"observation_noise": torch.ones(40)}, r"broadcasts to \(41, 1\)"),
        ({"observation_noise": -torch.ones(1)}, "at least 0"),
    ],
)
def test_bad_arguments_are_named(arguments, message):
    with pytest.raises(ValueError, match=message):
        wrapped("bounded").posterior(**{"X": GRID, **arguments})


def test_other_models_are_refused():
    with pytest.raises(ValueError, match="expected a BasisGP or a CorrectedGP"):
        as_botorch_model(gpytorch.kernels.RBFKernel())


def test_a_missing_extra_names_its_install_command():
    code = """
import importlib, sys
sys.modules["botorch"] = sys.modules["matplotlib"] = None
for name in "botorch", "plotting":
    try:
        importlib.import_module("gpytorch_constraints." + name)
    except ImportError as error:
        print(error)
"""
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert 'pip install "gpytorch_constraints[botorch]"' in printed
    assert 'pip install "gpytorch_constraints[plotting]"' in printed
