"""`BasisGP` as a GPyTorch model: likelihood, gradients, reuse, batches, input and saving."""

import copy
import io
import pickle

import gpytorch
import numpy as np
import pandas as pd
import pytest
import scipy.stats
import sklearn.gaussian_process
import torch
from basis_support import (
    cardinal_features,
    dense_posterior,
    fitted,
    fixed_model,
    kernel,
    line,
    log_likelihood,
    mll_of,
    prior_covariance,
    uniform,
    unit_box,
)
from gpytorch.distributions import MultivariateNormal
from support import make_gp
from torch.testing import assert_close

from gpytorch_constraints import BasisGP, Bounded, BSplineBasis, Convex, HatBasis, Increasing, QPLayer, Slope

LINE = HatBasis.uniform((0, 1), 12)
PAIR = HatBasis.uniform(unit_box(3), [4, 3, 5], blocks=[[2], [0, 1]])


def wavy(count=15):
    x = line(count)
    return x, x + 0.3 * torch.sin(12 * x) + 0.02 * torch.cos(90 * x)


@pytest.mark.parametrize("rows", [7, 60, 1000])
@pytest.mark.parametrize("per_row", [False, True])
@pytest.mark.parametrize("degree", [1, 2, 3])
def test_likelihood_and_posterior_match_dense_algebra(rows, per_row, degree):
    basis = BSplineBasis([[0, 0.2, 1], [0, 1], [0, 0.1, 0.5, 0.6, 1], None], degree=degree, blocks=[[2], [1, 0]])
    x, test_x, noise = uniform(rows, 4), uniform(9, 4), 0.01 + 0.1 * uniform(rows) * per_row
    options = {} if per_row else {"noise": None, "likelihood": gpytorch.likelihoods.GaussianLikelihood().double()}
    model = fixed_model(x, torch.sin(4 * x).sum(-1), basis, **{"noise": noise, **options})
    features, noise = cardinal_features(basis, x), model.likelihood.noise.detach().numpy() * np.ones(rows)
    covariance = features @ prior_covariance(model) @ features.T
    expected = scipy.stats.multivariate_normal(cov=covariance + np.diag(noise)).logpdf(model.train_targets)
    (mean, root), features = dense_posterior(model), cardinal_features(basis, test_x)
    posterior = model.unconstrained_posterior(test_x)
    assert_close(posterior.mean, torch.from_numpy(features @ mean))
    assert_close(posterior.covariance_matrix, torch.from_numpy(features @ root @ root.T @ features.T))
    assert log_likelihood(model).item() == pytest.approx(expected, rel=1e-9)
    assert_close(model(x).covariance_matrix, torch.from_numpy(covariance))
    other = torch.randn(2, rows, dtype=torch.float64)
    expected = scipy.stats.multivariate_normal(cov=covariance + np.diag(noise)).logpdf(other)
    assert_close(model.likelihood(model(x)).log_prob(other), torch.from_numpy(expected))


@pytest.mark.parametrize("kind", ["one level", "per row", "targets with gradients"])
@pytest.mark.parametrize(("knots", "blocks"), [(13, [[0, 3]]), ([6, 6, 6, 6, 40, 40], [[0, 1], [4], [2, 3], [5]])])
def test_large_structured_likelihoods_and_their_gradients_match_dense_algebra(kind, knots, blocks):
    basis, x = BSplineBasis.uniform(unit_box(6), knots, degree=2, blocks=blocks), 0.8 * uniform(300, 6)
    y = (torch.sin(4 * x).sum(-1) + 0.1 * torch.randn(2, 300)).requires_grad_(kind == "targets with gradients")
    model = BasisGP(x, y, basis, noise=0.01 + 0.1 * uniform(300) if kind == "per row" else None)
    model.covar_module.raw_scales.data.normal_(0, 0.3)
    marginal = model.likelihood(model(x))
    dense = torch.distributions.MultivariateNormal(marginal.mean, marginal.covariance_matrix)
    values, leaves = [marginal.log_prob(y), dense.log_prob(y)], [*model.parameters(), *[y] * y.requires_grad]
    assert_close(*values)
    assert_close(*(torch.autograd.grad(value.sum(), leaves, retain_graph=True) for value in values))


@pytest.mark.parametrize("knots", [3, 7])
def test_the_default_kernel_is_the_same_in_each_of_its_forms(knots):
    class OffGrid(BasisGP):
        def prior_at_knots(self, points, blocks):
            return super().prior_at_knots(points.clone().requires_grad_(), blocks)

    x, basis = uniform(20, 3), BSplineBasis.uniform(unit_box(3), knots, degree=[1, 2, 1])
    models = [kind(x, x.prod(-1), basis, Increasing()) for kind in (BasisGP, OffGrid)]
    assert_close(*map(log_likelihood, models), atol=1e-5, rtol=0)
    assert_close(*(model.eval()(x).mode for model in models), atol=1e-5, rtol=0)


def test_the_default_kernel_is_matern_with_a_line_for_curved_inputs():
    basis, x = HatBasis.uniform([[0, 2], [1, 6]], 4), torch.tensor([[0.0, 2], [1, 6]]).double()
    model, points = BasisGP(x, [-1.0, 1.0], basis, [Increasing(), Convex(1)]), torch.cartesian_prod(line(4), line(4))
    usual, curved = (
        sklearn.gaussian_process.kernels.Matern(0.4, nu=nu)(points[:, [i]].numpy()) for i, nu in enumerate((2.5, 3.5))
    )
    expected = usual * (curved + 2 * np.outer(points[:, 1] - 0.5, points[:, 1] - 0.5)) / (1 + 2 / 12)
    prior = model.prior_at_knots((x[0] + points * (x[1] - x[0]))[None], (0,))
    assert_close(prior.covariance_matrix[0], torch.from_numpy(expected))


def test_the_default_noise_errs_a_little_high_and_exact_data_stay_exact():
    x = uniform(300, 30, 1)
    noisy = fitted(BasisGP(x, torch.sigmoid(12 * x[..., 0] - 6) + 0.05 * torch.randn(300, 30), LINE), num_restarts=0)
    assert 1 < noisy.likelihood.noise.mean() / 0.05**2 < 1.15
    x = line(7)
    exact = fitted(BasisGP(x, (9 * x).sin(), HatBasis.uniform((0, 1), 40)))
    assert_close(exact(x).mode, (9 * x).sin(), atol=0.02, rtol=0)


def test_the_objective_follows_loaded_data():
    saved, other = BasisGP(*wavy(40), LINE), BasisGP(*wavy(5), LINE)
    other.load_state_dict(saved.state_dict())
    assert_close(*(mll_of(model)(model(*model.train_inputs), model.train_targets) for model in (saved, other)))


def test_other_objectives_and_optimisers_work():
    from botorch.fit import fit_gpytorch_mll

    x, y = wavy(30)
    best = fitted(BasisGP(x, y, LINE, Increasing())).train()
    with_botorch, with_adam = BasisGP(x, y, LINE, Increasing()), BasisGP(x, y, LINE, Increasing())
    fit_gpytorch_mll(mll_of(with_botorch))
    optimiser = torch.optim.Adam(with_adam.parameters(), 0.1)
    for _ in range(150):
        optimiser.zero_grad()
        (-mll_of(with_adam)(with_adam(x), y)).backward()
        optimiser.step()
    for model in (with_botorch.train(), with_adam):
        assert_close(mll_of(model)(model(x), y), mll_of(best)(best(x), y), atol=2e-3, rtol=0)
    assert gpytorch.mlls.LeaveOneOutPseudoLikelihood(best.likelihood, best)(best(x), y).isfinite()


@pytest.mark.parametrize("rows", [6, 30])
@pytest.mark.parametrize("blocks", [None, [[0], [1]]])
def test_gradients_match_finite_differences(rows, blocks):
    basis, x = BSplineBasis.uniform(unit_box(2), 3, degree=2, blocks=blocks), 0.1 + 0.8 * uniform(rows, 2)

    class Warped(BasisGP):
        def prior_at_knots(self, points, blocks):
            return super().prior_at_knots(points / self.length, blocks)

    def outputs(x, y, test_x, upper, noise, length):
        shapes = [Bounded(upper=upper), Increasing(0)]
        model = Warped(x, y, basis, shapes, noise=noise, covar_module=kernel(), mean_module=gpytorch.means.ZeroMean())
        model.length = length
        return log_likelihood(model), model.eval()(test_x).mode, model.unconstrained_posterior(test_x).variance

    inputs = (
        x,
        torch.sin(4 * x).sum(-1),
        x[:3] * 0.9,
        torch.tensor(1.2).double(),
        0.05 + uniform(rows) / 9,
        line(1, 1.3),
    )
    assert torch.autograd.gradcheck(outputs, [part.requires_grad_() for part in inputs], atol=1e-5, fast_mode=True)


def test_the_mode_is_solved_once_until_something_changes(monkeypatch):
    calls, forward = [], QPLayer.forward
    monkeypatch.setattr(QPLayer, "forward", lambda *arguments: calls.append(1) or forward(*arguments))
    (x, y), upper = wavy(), torch.tensor(0.9, dtype=torch.float64, requires_grad=True)
    model = fixed_model(x, y, LINE, [Increasing(), Bounded(upper=upper)])
    length = model.covar_module[0].base_kernel.raw_lengthscale
    gradients = [torch.autograd.grad(model(x).mode.sum(), [length, upper]) for _ in range(2)]
    with torch.inference_mode():
        before = model(x).mode
    assert len(calls) == 1
    assert_close(*gradients)
    changes = (
        lambda: length.data.add_(1),
        lambda: y.mul_(2),
        lambda: upper.data.add_(0.3),
        lambda: model.set_train_data(x**2),
    )
    for count, change in enumerate(changes, 2):
        change()
        before, old = model(x).mode, before
        assert len(calls) == count and (before - old).abs().max() > 1e-3


@pytest.mark.parametrize("rows", [8, 40])
def test_a_batch_equals_its_members(rows):
    x, test_x, lower = uniform(2, 1, rows, 3), uniform(5, 3), torch.tensor([0.0, 5.0, -9.0], dtype=torch.float64)
    y = torch.sin(4 * x).sum(-1) * torch.tensor([[1.0], [10.0], [0.1]]) + 0.05 * torch.randn(2, 3, rows)
    batch = fitted(BasisGP(x, y, PAIR, [Increasing(0), Bounded(lower)]), num_restarts=0)
    for i, j in ((0, 0), (1, 1), (0, 2)):
        member = fitted(BasisGP(x[i, 0], y[i, j], PAIR, [Increasing(0), Bounded(lower[j])]), num_restarts=0)
        assert_close(batch(test_x).mode[i, j], member(test_x).mode, atol=1e-4, rtol=1e-4)
        assert_close(batch.block_modes(test_x)[i, j], member.block_modes(test_x), atol=1e-4, rtol=1e-4)


def test_batches_of_kernels_and_of_points():
    x, test_x, basis = uniform(20, 2), uniform(4, 1, 5, 2), HatBasis.uniform(unit_box(2), 6, blocks=[[0], [1]])
    lengths = torch.tensor([0.1, 0.3, 0.9], dtype=torch.float64)
    shared = kernel(lengths.view(3, 1, 1), batch_shape=torch.Size([3]))
    mode = fixed_model(x, torch.sin(4 * x).sum(-1), basis, Increasing(), covar_module=shared)(test_x).mode
    for number, length in enumerate(lengths):
        member = fixed_model(x, torch.sin(4 * x).sum(-1), basis, Increasing(), lengthscale=length)
        assert_close(mode[:, number], member(test_x[:, 0]).mode)


def test_block_modes_are_centred_and_add_up():
    x = uniform(200, 3)
    model = fitted(BasisGP(x, x[:, 0] * x[:, 1] + x[:, 2] + 7, PAIR, Increasing()))
    expected = torch.stack([x[:, 2] - 0.5, x[:, 0] * x[:, 1] - 0.25], -1)
    assert_close(model.block_modes(x), expected, atol=1e-3, rtol=0)
    assert (model(x).mode - model.block_modes(x).sum(-1)).std() < 1e-12


def test_a_subclass_gives_the_prior_at_the_knots():
    class Brownian(BasisGP):
        def prior_at_knots(self, points, blocks):
            return MultivariateNormal(torch.zeros(points.shape[-2]).to(points), 1 + torch.minimum(points, points.mT))

    model = Brownian([0.0, 1.0], [1.0, 3.0], LINE, noise=1e-9).eval()
    posterior, knots = model.unconstrained_posterior(LINE.knots[0]), LINE.knots[0]
    assert_close(posterior.mean, 1 + 2 * knots)
    assert_close(posterior.variance, knots * (1 - knots), atol=1e-8, rtol=0)
    with pytest.raises(TypeError, match="prior_at_knots"):
        type("Habit", (BasisGP,), {"forward": lambda self, x: x})


@pytest.mark.parametrize(("x_unit", "y_unit", "shift"), [(1e-6, 1e6, 0), (1e6, 1e-6, 0), (1, 1e-20, 0), (1, 1, 1e8)])
def test_units_only_rescale_the_answer(x_unit, y_unit, shift):
    def mode(x_unit, y_unit, shift):
        (x, y), basis = wavy(), BSplineBasis.uniform((shift, shift + x_unit), 9)
        shapes = [Slope(lower=0, upper=2 * y_unit / x_unit), Bounded(upper=shift + 0.9 * y_unit)]
        return (
            fitted(BasisGP(x * x_unit + shift, y * y_unit + shift, basis, shapes))(x * x_unit + shift).mode - shift
        ) / y_unit

    assert_close(mode(x_unit, y_unit, shift), mode(1, 1, 0), atol=1e-4, rtol=0)


def test_tiny_variances_have_no_floor():
    x, y = wavy()
    small, plain = (BasisGP(x, unit * y, LINE).eval().unconstrained_posterior(x).variance for unit in (1e-6, 1))
    assert_close(1e12 * small, plain)


def test_data_in_any_form_give_one_answer():
    x, y = np.array([3, 0, 9, 3, 7, 5]), np.array([2, 0, 9, 4, 5, 6])
    basis, order = HatBasis([0, 2, 5, 9]), x.argsort()
    forms = [
        (x.tolist(), y.tolist()),
        (pd.DataFrame({"x": x}), pd.Series(y)),
        (x[order, None], y[order, None]),
        (torch.tensor(x), torch.tensor(y)),
    ]
    for form in forms:
        assert_close(
            BasisGP(*form, basis, Increasing()).eval()(x).mode,
            BasisGP(x / 1, y / 1, basis, Increasing()).eval()(x).mode,
        )


@pytest.mark.parametrize("own_kernel", [False, True])
def test_float32_gives_float32_and_the_same_answer(own_kernel):
    (x, y), basis = (part.float() for part in wavy()), HatBasis.uniform((0, 0.3), 60)
    single = BasisGP(0.3 * x, y, basis, Increasing(), covar_module=kernel(0.2, nu=None) if own_kernel else None)
    assert log_likelihood(fitted(single)).dtype == torch.float32
    double = copy.deepcopy(single).double()
    assert_close(single.eval()(0.3 * x).mode, double.eval()(0.3 * x).mode.float())
    assert single.unconstrained_posterior(0.3 * x).variance.dtype == torch.float32


@pytest.mark.parametrize("y", [[2.5], [2.5] * 6, [0.0] * 6])
def test_constant_targets(y):
    assert_close(fitted(BasisGP(line(len(y)), y, LINE, Increasing()))(line(5)).mode, torch.full((5,), y[0]).double())


def test_nearly_noise_free_data_are_interpolated():
    x = line(9)
    for model in (
        fitted(BasisGP(x, x**2, BSplineBasis.uniform((0, 1), 30), Convex())),
        fixed_model(x, x**2, HatBasis(x), Convex(), noise=0),
    ):
        assert_close(model(x).mode, x**2, atol=2e-4, rtol=0)


def test_a_fantasy_is_the_model_of_all_the_rows():
    (x, y), options = wavy(), {"noise": 1e-12, "covar_module": [kernel(outputscale=1e-8)]}
    fantasy = fixed_model(x[:9], 1e-4 * y[:9], LINE, Increasing(), **options).get_fantasy_model(
        x[9:], 1e-4 * y[9:], noise=1e-12
    )
    assert_close(1e4 * fantasy(x).mode, 1e4 * fixed_model(x, 1e-4 * y, LINE, Increasing(), **options)(x).mode)


@pytest.mark.parametrize(("unit", "shift"), [(1e6, 0), (1e-4, 0), (1, 1e4)])
def test_new_data_keep_the_hyperparameters_and_refit_like_a_new_model(unit, shift):
    (x, y), basis = wavy(25), BSplineBasis.uniform((0, 1), 12)
    model = BasisGP(x, y, basis)
    model.covar_module.lengthscale, model.covar_module.outputscale = 0.2, 3.0
    constant = model.mean_module.constant.item()
    model.set_train_data(targets=unit * y + shift)
    values = model.covar_module.lengthscale, model.covar_module.outputscale, model.mean_module.constant
    assert [value.item() for value in values] == pytest.approx([0.2, 3.0, constant])
    assert_close((fitted(model)(x).mode - shift) / unit, fitted(BasisGP(x, y, basis))(x).mode, atol=1e-4, rtol=0)


def test_limits_can_make_the_batch_and_a_posterior_keeps_its_points():
    (x, y), uppers = wavy(), [0.5, 0.8, 2.0]
    points = x.clone()
    posterior = fitted(BasisGP(x, y, LINE, Bounded(upper=np.array(uppers))))(points, observation_noise=None)
    points.add_(5)
    assert_close(posterior.mode[1], fitted(BasisGP(x, y, LINE, Bounded(upper=0.8)))(x).mode)
    assert posterior.stddev.shape == (3, 15)


def test_fitting_with_a_model_of_the_noise_and_in_inference_mode():
    x, y = wavy()
    logs = gpytorch.likelihoods.HeteroskedasticNoise(make_gp(x, 4 * x - 7).requires_grad_(False))
    model = BasisGP(x, y, LINE, Increasing(), likelihood=gpytorch.likelihoods._GaussianLikelihoodBase(logs))
    with torch.inference_mode():
        fitted(model)
    noise = model(x, observation_noise=True).variance - model(x).variance
    assert noise[-1] > 5 * noise[0] > 0


def reloaded(model):
    buffer = io.BytesIO()
    torch.save(model.state_dict(), buffer)
    return torch.load(io.BytesIO(buffer.getvalue()), weights_only=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("noise", [None, 0.01])
def test_saving_copying_and_pickling(dtype, noise):
    x = uniform(20, 3).to(dtype)
    model = fitted(
        BasisGP(
            x,
            torch.sin(4 * x).sum(-1),
            PAIR,
            [Increasing(0), Bounded(0.5, region=[[0] * 3, [0.5] * 3])],
            noise=noise,
            seed=3,
        )
    )
    expected = model(x).mode
    blank = BasisGP(x[:4], x[:4, 0], PAIR, noise=noise).eval()
    blank.load_state_dict(reloaded(model))
    for other in (
        BasisGP.from_state_dict(reloaded(model)),
        blank,
        copy.deepcopy(model),
        pickle.loads(pickle.dumps(model)),
    ):
        assert torch.equal(other(x).mode, expected) and other.basis == PAIR


def test_custom_parts_are_asked_for_on_loading():
    (x, y), shape = wavy(), Bounded(upper=lambda x: x[..., 0])
    model = fitted(BasisGP(x, y, LINE, shape, covar_module=kernel()))
    with pytest.raises(ValueError, match="function as its upper"):
        BasisGP.from_state_dict(reloaded(model), covar_module=kernel())
    with pytest.raises(ValueError, match=r"covar_module=\.\.\."):
        BasisGP.from_state_dict(reloaded(model), shape)
    with pytest.raises(ValueError, match="the saved model has"):
        BasisGP.from_state_dict(reloaded(model), [shape, Convex()], covar_module=kernel())
    assert BasisGP.from_state_dict(reloaded(model), shape, covar_module=kernel(), seed=5)(x)._solution.seed == 5
    assert torch.equal(BasisGP.from_state_dict(reloaded(model), shape, covar_module=kernel())(x).mode, model(x).mode)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: HatBasis([0, 0.5, 0.4, 1]), "out of order"),
        (lambda: HatBasis([0, 0.5, 0.5, 1]), "out of order"),
        (lambda: HatBasis([0, np.nan]), "NaN"),
        (lambda: HatBasis(10), "uniform"),
        (lambda: HatBasis([[0, 1], [0]]), "at least the two ends"),
        (lambda: HatBasis([[0, 1]] * 3, blocks=[[0, 1], [1, 2]]), "overlap"),
        (lambda: HatBasis([[0, 1]] * 3, blocks=[[3]]), "from 0 to 2"),
        (lambda: HatBasis([[0, 1]] * 3, blocks=[0, 1]), "list of lists"),
        (lambda: HatBasis.uniform(unit_box(12), 10), "smaller blocks"),
        (lambda: HatBasis.uniform((0, 1), 10**12), "fewer knots"),
        (lambda: HatBasis.uniform((1, 0), 5), "lower"),
        (lambda: BSplineBasis([0, 1], degree=0), "degree"),
        (lambda: BasisGP([0.0, 1.5], [0, 1], LINE), r"train_x has 1 point\(s\) outside"),
        (lambda: BasisGP([0.0, 1.0], [0, np.inf], LINE), "train_y has 1 NaN or infinite"),
        (lambda: BasisGP([0.0, 1.0], [0, 1, 2], LINE), "train_y has shape"),
        (lambda: BasisGP([0.0, 1.0], [0, 1], PAIR), "basis has 3"),
        (lambda: BasisGP([0.0, 1.0], [0, 1], LINE, Increasing(1)), "dim=1"),
        (lambda: BasisGP([0.0, 1.0], [0, 1], LINE, Increasing(output=1)), "output=1"),
        (lambda: BasisGP([0.0, 1.0], [0, 1], LINE, Increasing(region=(2, 3))), "outside"),
        (lambda: BasisGP([0.0, 1.0], [[0, 1]] * 2, LINE, Bounded(torch.zeros(3))), "do not broadcast"),
        (lambda: BasisGP([0.0, 1.0], [0, 1], LINE, noise=[1, 2, 3]), "noise has shape"),
        (lambda: BasisGP([0.0, 1.0], [0, 1], LINE, solver="best"), "solver"),
        (lambda: BasisGP([0.0, 1.0], [0, 1], LINE).eval()([1.001]), "1.001 in input 0"),
        (lambda: BasisGP(uniform(2, 3), [0, 1], PAIR, covar_module=kernel()), "differ in size"),
        (lambda: BasisGP(uniform(2, 3), [0, 1], PAIR, covar_module=[kernel()]), "2 block"),
        (lambda: BasisGP(uniform(2, 3), [0, 1], PAIR, covar_module=[kernel(ard_num_dims=3)] * 2), "sees only"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()
