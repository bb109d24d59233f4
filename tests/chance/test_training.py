"""`ChanceConstrainedGP` and `ChanceConstrainedMLL` in a stock training loop."""

import copy
import io
import math
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.mlls import ExactMarginalLogLikelihood, LeaveOneOutPseudoLikelihood, VariationalELBO
from support import (
    PAPER_X,
    ConstrainedGP,
    VariationalGP,
    exact_mll,
    grid,
    make_gp,
    multitask_gp,
    normal,
    ordinary_posterior,
    paper_function,
    rising,
    true_probability,
    uniform,
)
from torch.testing import assert_close

from gpytorch_constraints import Bounded, ChanceConstrainedMLL, ChanceConstraint, Increasing, LinearInequality

X = uniform(30)
Y = torch.sigmoid(8 * X - 4) + 0.05 * normal(30, seed=1)
TWO = torch.stack([Y, -Y], -1)


def increasing(**options):
    return ChanceConstraint(Increasing(), (0, 1), **options)


def objective(mll, x=None, y=None):
    model = mll.model
    return mll(model(model.train_inputs[0] if x is None else x), model.train_targets if y is None else y)


def adam(mll, chance, steps=200, rate=0.1, data=()):
    optimiser = torch.optim.Adam(mll.parameters(), lr=rate)
    for _ in range(steps):
        optimiser.zero_grad()
        (-objective(mll, *data).sum()).backward()
        optimiser.step()
        chance.step(mll.model)


@pytest.mark.parametrize(
    ("start", "level", "dtype"),
    [({}, 0.95, torch.float32), ({}, 0.7, torch.float64), ({"lengthscale": 0.05, "noise": 1e-2}, 0.95, torch.float64)],
)
def test_adam_reaches_the_level_and_still_fits(start, level, dtype):
    model = make_gp(X.to(dtype), Y.to(dtype), increasing(level=level), **start)
    adam(exact_mll(model), model.chance_constraint, 300)
    assert level - 0.01 <= true_probability(model.double(), grid(640), rising, 50_000) <= level + 0.05
    assert (ordinary_posterior(model, X)[0] - Y).std() < 0.08


def test_adam_on_the_paper_s_function_with_known_noise():
    chance = ChanceConstraint(Bounded(-0.2), (0, 1))
    model = make_gp(PAPER_X, paper_function(PAPER_X), chance, mean=gpytorch.means.ZeroMean(), noise=1.01e-4)
    model.likelihood.requires_grad_(False)
    adam(exact_mll(model), chance, 250)
    assert true_probability(model, grid(640), lambda f: f >= -0.2, 50_000) >= 0.94


def test_adam_on_botorch_in_raw_units():
    model = SingleTaskGP(1000 * X[:, None] + 50, 500 * Y[:, None] + 20, input_transform=Normalize(1))
    chance = ChanceConstraint(Increasing(), (50, 1050))
    adam(ChanceConstrainedMLL(exact_mll(model), chance), chance)
    assert 0.94 <= true_probability(model, grid(640, 50, 1050), rising, 50_000) < 0.995


def test_adam_on_a_variational_model():
    model, chance = VariationalGP(grid(10)[:, None]), ChanceConstraint(Bounded(upper=1), (0, 1))
    elbo = VariationalELBO(gpytorch.likelihoods.GaussianLikelihood().double(), model, len(X))
    adam(ChanceConstrainedMLL(elbo, chance), chance, 250, 0.05, (X, Y))
    assert true_probability(model, grid(640), lambda f: f <= 1, 50_000) >= 0.94
    assert (ordinary_posterior(model, X)[0] - Y).std() < 0.1


def test_a_hopeless_loop_warns():
    model, chance = make_gp(X, Y), ChanceConstraint(Bounded(5), points=[0.5])
    with pytest.warns(RuntimeWarning, match="unlikely to reach"):
        for _ in range(300):
            chance.step(model)


@pytest.mark.parametrize("kind", [ExactMarginalLogLikelihood, LeaveOneOutPseudoLikelihood])
@pytest.mark.parametrize("batch", [(), (2,)])
def test_both_entry_points_subtract_the_same_penalty_once(kind, batch):
    y = TWO.T if batch else Y
    plain, own = make_gp(X, y, batch=batch), make_gp(X, y, increasing(), batch=batch)
    stock, penalty = kind(plain.likelihood, plain), increasing().penalty(plain)
    assert penalty.shape == batch and (penalty > 0).all()
    assert_close(objective(ChanceConstrainedMLL(stock, increasing())), objective(stock) - penalty)
    assert_close(objective(kind(own.likelihood, own)), objective(stock) - penalty)


def test_several_outputs_count_the_penalty_once():
    model = SingleTaskGP(X[:, None], TWO)
    wrapped = objective(ChanceConstrainedMLL(exact_mll(model), increasing()))
    assert_close(wrapped.sum(), objective(exact_mll(model)).sum() - increasing().penalty(model))

    plain, own = multitask_gp(X, TWO), multitask_gp(X, TWO, increasing())
    own.load_state_dict(plain.state_dict(), strict=False)
    assert_close(objective(exact_mll(own)), objective(exact_mll(plain)) - increasing().penalty(plain))


def test_the_elbo_is_penalised_on_the_same_scale():
    model = VariationalGP(grid(5)[:, None])
    elbo = VariationalELBO(gpytorch.likelihoods.GaussianLikelihood().double(), model, len(X))
    expected = objective(elbo, X, Y) - increasing().penalty(model)
    for y in (Y, Y[:, None], Y.numpy()):
        assert_close(objective(ChanceConstrainedMLL(elbo, increasing()), X, y), expected)


def test_large_models_are_exact_whatever_the_global_settings():
    x = uniform(900)
    plain, own = make_gp(x, x, lengthscale=0.05, noise=1e-3), make_gp(x, x, increasing(), lengthscale=0.05, noise=1e-3)
    wrapped = ChanceConstrainedMLL(exact_mll(plain), ChanceConstraint(Bounded(-9), points=[0.5]))
    with gpytorch.settings.fast_computations(False, False, False):
        value = objective(exact_mll(plain))
    with gpytorch.settings.max_cholesky_size(800), gpytorch.settings.fast_computations(True, True, True):
        assert_close(objective(wrapped), value)
        variance = own.eval()(grid(20)).variance
    assert_close(variance, ordinary_posterior(plain, grid(20))[1].diagonal(), rtol=1e-5, atol=0)


def test_float32_predictions_are_those_of_float64():
    single = make_gp(X.float(), Y.float(), increasing(), kernel=2.5, lengthscale=5, outputscale=3000, noise=4e-4).eval()
    double = copy.deepcopy(single).double()
    ours, exact = single(grid(8)), double(grid(8))
    assert_close((ours.mean, ours.variance), (exact.mean.float(), exact.variance.float()), rtol=1e-5, atol=0)


def test_a_float32_model_takes_fantasies():
    model = make_gp(X.float(), Y.float(), increasing()).eval()
    fantasy = model.get_fantasy_model(torch.tensor([[0.5]]), torch.tensor([3.0]))
    refit = make_gp(fantasy.train_inputs[0], fantasy.train_targets, increasing()).eval()
    assert_close(fantasy(grid(8)).mean, refit(grid(8)).mean)


def saved_and_loaded(state):
    file = io.BytesIO()
    torch.save(state, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def through_state_dict(model):
    other = make_gp(grid(3), grid(3), ChanceConstraint(Bounded(9), points=[0.5], level=0.5, joint=False))
    other.load_state_dict(saved_and_loaded(model.state_dict()))
    return other


@pytest.mark.parametrize(
    "duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_state_dict]
)
def test_a_model_in_mid_training_survives(duplicate):
    shapes = [
        Increasing(0),
        Bounded(upper=math.inf, lower=-0.1, region=(0, 0.5)),
        LinearInequality([0, 1], [-1, 1], [0.5]),
    ]
    model = make_gp(X, Y, ChanceConstraint(shapes, (0, 1), level=0.99, seed=3))
    adam(exact_mll(model), model.chance_constraint, 12)
    loss = objective(exact_mll(model))
    other = duplicate(model)
    assert other.chance_constraint.penalty(other) > 0
    assert_close(objective(exact_mll(other)), loss)
    assert other.chance_constraint.probability(other) == model.chance_constraint.probability(model)
    assert_close(ordinary_posterior(other, grid(7)), ordinary_posterior(model, grid(7)))

    for each in (other, model):  # they go on alike, and apart
        adam(exact_mll(each), each.chance_constraint, 12)
    assert_close(other.state_dict(), model.state_dict())


def test_the_wrapper_survives_too():
    def build():
        return ChanceConstrainedMLL(exact_mll(make_gp(X, Y)), increasing())

    mll, fresh = build(), build()
    adam(mll, mll.chance_constraint, 5)
    fresh.load_state_dict(saved_and_loaded(mll.state_dict()))
    for other in (fresh, copy.deepcopy(mll), pickle.loads(pickle.dumps(mll))):
        assert_close(objective(other), objective(mll))


def test_fixed_noise_is_saved_and_functions_are_passed_again():
    def build(noise, lower):
        likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise)
        return make_gp(X, Y, ChanceConstraint(Bounded(lower), (0, 1)), likelihood=likelihood)

    model, other = build(0.01 + uniform(30), lambda x: x - 1), build(torch.ones(30), lambda x: x - 1)
    state = saved_and_loaded(model.state_dict())
    other.load_state_dict(state)
    assert other.chance_constraint.probability(other) == model.chance_constraint.probability(model)
    with pytest.raises(ValueError, match="functions are not saved"):
        build(torch.ones(30), 0).load_state_dict(state)
    with pytest.raises(ValueError, match="format version 99"):
        other.load_state_dict({**state, "format_version": torch.tensor(99)})


def test_data_as_people_bring_it():
    x, y = [3, 0, 1, 1, 2], [9, 0, 1, 2, 4]

    def predict(x, y):
        model = ConstrainedGP(x, y, gpytorch.likelihoods.GaussianLikelihood(), ChanceConstraint(Increasing(), (0, 3)))
        model.mean_module, model.covar_module = gpytorch.means.LinearMean(1), gpytorch.kernels.RBFKernel()
        model.mean_module.initialize(weights=2.0, bias=0.0)
        return model.chance_constraint.probability(model), model.eval()([0.5, 2.5]).mean

    expected = predict(torch.tensor(x).double(), torch.tensor(y).double())
    for data in [
        (x, y),
        (np.array(x)[::-1], np.array(y)[::-1, None]),
        (pd.DataFrame({"x": x}), pd.Series(y, dtype="Int64")),
        (torch.tensor(x)[:, None], torch.tensor(y)),
    ]:
        assert_close(predict(*data), expected)


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: make_gp([0, math.nan], [0, 1], increasing()), "train_x has 1 NaN or infinite value.*index 1"),
        (lambda: make_gp([0, 1], pd.Series([0, None], dtype="Float64"), increasing()), "train_y has 1 NaN"),
        (lambda: make_gp(pd.Series(pd.date_range("2020", periods=2)), [0, 1], increasing()), "dates"),
        (lambda: make_gp(X, Y[:-1], increasing()), "there are 30 rows of inputs"),
        (lambda: make_gp(X, TWO, increasing()), "need a multitask likelihood"),
        (lambda: make_gp(TWO, Y, increasing()), "but the model has 2"),
        (lambda: make_gp(X, Y, Increasing()), "expected a ChanceConstraint"),
        (lambda: make_gp(X, Y, increasing()).set_train_data(targets=Y / 0), "NaN or infinite"),
        (lambda: ChanceConstrainedMLL(make_gp(X, Y).likelihood, increasing()), "expected a marginal likelihood"),
        (lambda: ChanceConstrainedMLL(exact_mll(make_gp(X, Y, increasing())), increasing()), "penalise twice"),
        (
            lambda: ChanceConstrainedMLL(
                VariationalELBO(make_gp(X, Y).likelihood, VariationalGP(X[:, None]), 30, combine_terms=False),
                increasing(),
            ),
            "combine_terms",
        ),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()
