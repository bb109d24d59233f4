import copy
import math

import gpytorch
import pytest
import torch
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.mlls import LeaveOneOutPseudoLikelihood, VariationalELBO
from scipy import stats
from support import (
    PAPER_X,
    DeepGP,
    VariationalGP,
    both,
    box_points,
    exact_mll,
    grid,
    make_gp,
    multitask_gp,
    normal,
    ordinary_posterior,
    paper_function,
    rising,
    share_of_draws,
    true_probability,
    uniform,
)
from torch.testing import assert_close

from gpytorch_constraints import (
    BasisGP,
    Bounded,
    ChanceConstrainedMLL,
    ChanceConstraint,
    Convex,
    Decreasing,
    HatBasis,
    Increasing,
    InfeasibleConstraintError,
    LinearInverseGP,
    fit_mll,
)

X, NOISE = uniform(30), 0.05 * normal(30, seed=1)
SIGMOID, HUMPS = torch.sigmoid(8 * X - 4) + NOISE, torch.sin(6 * X) ** 2 + NOISE


def assert_binds(model, chance, holds, box=(0, 1)):
    """The promise, from the ordinary posterior on ten times as many points."""
    value = true_probability(model.double(), grid(10 * len(chance.points), *box), holds, 100_000)
    assert chance.level - 0.005 <= value <= chance.level + 0.01


def paper_model(lower):
    chance = ChanceConstraint(Bounded(lower), (0, 1))
    model = make_gp(PAPER_X, paper_function(PAPER_X), chance, mean=gpytorch.means.ZeroMean(), noise=1.0001e-4)
    model.likelihood.requires_grad_(False)
    return model


CASES = {
    "increasing": (SIGMOID, Increasing(), 0.95, "rbf", rising),
    "increasing, Matern": (SIGMOID, Increasing(), 0.9, 2.5, rising),
    "decreasing, low level": (-SIGMOID, Decreasing(), 0.6, "rbf", lambda f: rising(-f)),
    "positive, high level": (HUMPS, Bounded(0), 0.99, "rbf", lambda f: f >= 0),
    "convex": ((2 * X - 1).abs() + NOISE, Convex(), 0.95, "rbf", lambda f: rising(f.diff(dim=-1))),
    "together": (SIGMOID, [Bounded(0, 1), Increasing()], 0.95, "rbf", both(rising, lambda f: (f - 0.5).abs() <= 0.5)),
}


@pytest.mark.parametrize("name", CASES)
def test_the_level_is_met_from_a_start_at_probability_zero(name):
    y, shapes, level, kernel, holds = CASES[name]
    chance = ChanceConstraint(shapes, (0, 1), level=level)
    model = make_gp(X, y, chance, kernel=kernel, lengthscale=0.02, outputscale=5, noise=1e-3, constant=-1)
    assert true_probability(model, grid(100), holds, 10_000) == 0
    result = fit_mll(exact_mll(model))
    assert result.converged and not model.training and not model.likelihood.training
    assert level <= result.probability <= level + 0.01 and 0 < result.standard_error < 1.1e-3
    assert result.likelihood_cost > 0 and result.training_error < 0.15
    assert_binds(model, chance, holds)


def test_restarts_find_the_best_of_the_paper_s_optima():
    model = paper_model(-0.05)
    result = fit_mll(exact_mll(model))
    assert_binds(model, model.chance_constraint, lambda f: f >= -0.05)
    assert result.loss < 20  # the next optimum has 79
    assert model.likelihood.noise.item() == pytest.approx(1.0001e-4)


def test_the_report_matches_gpytorch_s_own_numbers():
    model, free = make_gp(X, SIGMOID), make_gp(X, SIGMOID)
    result = fit_mll(ChanceConstrainedMLL(exact_mll(model), ChanceConstraint(Increasing(), (0, 1))))
    fit_gpytorch_mll(
        exact_mll(
            SingleTaskGP(X[:, None], SIGMOID[:, None], None, free.likelihood, free.covar_module, free.mean_module, None)
        )
    )
    losses = [-exact_mll(each.train())(each(X), SIGMOID).detach() for each in (model, free)]
    errors = [(ordinary_posterior(each, X)[0] - SIGMOID).square().mean().sqrt() for each in (model, free)]
    assert_close([result.loss, result.unconstrained_loss], losses, atol=1e-5, rtol=0)
    assert_close([result.training_error, result.unconstrained_training_error], errors, atol=1e-4, rtol=0)
    assert_close(result.likelihood_cost, 30 * (losses[0] - losses[1]), atol=1e-3, rtol=0)
    assert f"{result.probability:.4g}" in str(result) and "cost in nats" in str(result)


needs_custom_fit = pytest.mark.skipif("custom_fit" not in fit_gpytorch_mll.__doc__, reason="this BoTorch has no hook")


@needs_custom_fit
def test_botorch_s_fit_meets_the_level_of_a_constrained_model():
    model = make_gp(X, HUMPS, ChanceConstraint(Bounded(0), points=grid(11)))
    mll = exact_mll(model)
    assert fit_gpytorch_mll(mll) is mll and not model.training
    assert 0.945 <= true_probability(model, grid(11), lambda f: f >= 0) <= 0.96


@needs_custom_fit
def test_botorch_s_fit_meets_the_level_of_a_wrapper_and_is_otherwise_unchanged():
    model, untouched = (SingleTaskGP(X[:, None], HUMPS[:, None]) for _ in range(2))
    wrapped = ChanceConstrainedMLL(exact_mll(model), ChanceConstraint(Bounded(0), points=grid(11)))
    for each in (model, untouched):
        fit_gpytorch_mll(exact_mll(each))
    assert_close(model.state_dict(), untouched.state_dict(), rtol=0, atol=0)
    fit_gpytorch_mll(wrapped, optimizer_kwargs={"options": {"maxiter": 3}})
    assert 0.945 <= true_probability(model, grid(11), lambda f: f >= 0) <= 0.96


def test_a_limit_that_binds_only_between_the_first_points():
    def wall(x):  # the narrow peak lies between the points of the scouting runs
        return 1.6 * torch.exp(-(((x[..., 0] - 0.5) / 0.003) ** 2)) - 1.5

    model = make_gp(X, HUMPS, ChanceConstraint(Bounded(wall), (0, 1)))
    fit_mll(exact_mll(model), num_restarts=2)
    points = grid(101, 0.49, 0.51)
    assert 0.945 <= true_probability(model, points, lambda f: f >= wall(points[:, None]), 100_000) <= 0.96


def test_a_slack_constraint_costs_nothing():
    result = fit_mll(exact_mll(make_gp(X, SIGMOID, ChanceConstraint(Bounded(-1), (0, 1)))))
    plain = fit_mll(exact_mll(make_gp(X, SIGMOID)))
    assert result.probability == 1 and abs(result.likelihood_cost) < 1e-4
    assert_close(result.loss, plain.loss)
    assert plain.converged and plain.probability is None


def test_pointwise():
    model = make_gp(X, HUMPS, ChanceConstraint(Bounded(0), (0, 1), joint=False))
    fit_mll(exact_mll(model))
    mean, covariance = ordinary_posterior(model, grid(1000))
    assert 0.945 <= stats.norm.cdf(mean / covariance.diagonal().sqrt()).min() <= 0.96


def test_given_points_float32_and_leave_one_out():
    model = make_gp(X.float(), HUMPS.float())
    mll = LeaveOneOutPseudoLikelihood(model.likelihood, model)
    result = fit_mll(ChanceConstrainedMLL(mll, ChanceConstraint(Bounded(0), points=grid(11))))
    assert {p.dtype for p in model.parameters()} == {result.loss.dtype, result.probability.dtype} == {torch.float32}
    assert result.resolution is None
    assert 0.945 <= true_probability(model.double(), grid(11), lambda f: f >= 0) <= 0.96


@pytest.mark.parametrize(("x_scale", "y_scale"), [(1e6, 1e-6), (1e-6, 1e6)])
def test_units_only_rescale_the_answer(x_scale, y_scale):
    def fitted(a, b):
        likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
        model = make_gp(
            a * (X + 50), b * (SIGMOID + 100), ChanceConstraint(Increasing(), (50 * a, 51 * a)), likelihood=likelihood
        )
        fit_mll(exact_mll(model))
        return ordinary_posterior(model, a * grid(9, 50, 51))[0] / b

    assert_close(fitted(x_scale, y_scale), fitted(1, 1), atol=2e-3, rtol=0)


def test_a_batch_equals_its_members():
    targets = torch.stack([SIGMOID, X + NOISE / 5, X**2 + 2 * NOISE])
    batch = fit_mll(exact_mll(make_gp(X, targets, ChanceConstraint(Increasing(), (0, 1)), batch=(3,))))
    for member, y in enumerate(targets):
        alone = fit_mll(exact_mll(make_gp(X, y, ChanceConstraint(Increasing(), (0, 1)))))
        assert_close(batch.loss[member], alone.loss, atol=3e-3, rtol=0)
        assert_close(batch.probability[member], alone.probability, atol=5e-3, rtol=0)


def test_a_batch_that_shares_its_parameters():
    model = make_gp(
        X.expand(2, 30)[..., None], torch.stack([SIGMOID, X + NOISE]), ChanceConstraint(Increasing(), (0, 1))
    )
    fit_mll(exact_mll(model))
    values = [
        share_of_draws(*member, rising, 100_000) for member in zip(*ordinary_posterior(model, grid(640)), strict=True)
    ]
    assert 0.945 <= min(values) <= 0.96


def test_two_outputs_keep_their_own_limits():
    y = torch.stack([0.5 + 0.485 * torch.sin(6 * X), 8 * (X - 0.5) ** 2 + 0.03], -1) + 0.03 * normal(30, 2)
    model = multitask_gp(X, y, ChanceConstraint([Bounded(0, 1, output=0), Bounded(0, output=1)], (0, 1)))
    fit_mll(exact_mll(model))
    holds = both(lambda f: f >= 0, lambda f: f[:, ::2] <= 1)
    assert 0.945 <= true_probability(model, grid(400), holds, 100_000) <= 0.96
    assert ordinary_posterior(model, grid(400))[0][1::2].max() > 1.2


def test_botorch_in_raw_units_with_fixed_noise():
    x, y = 1000 * X[:, None] + 50, 500 * HUMPS[:, None] + 20
    model = SingleTaskGP(x, y, 500 + 200 * uniform(30, 1), input_transform=Normalize(1))
    chance = ChanceConstraint(Bounded(-20), (50, 1050))
    result = fit_mll(ChanceConstrainedMLL(exact_mll(model), chance))
    assert_binds(model, chance, lambda f: f >= -20, (50, 1050))
    assert_close(result.training_error, (model.posterior(x).mean - y).square().mean().sqrt())


@pytest.mark.parametrize("rescale", [False, True])
def test_a_deep_kernel(rescale):
    model, chance = DeepGP(X, HUMPS, rescale), ChanceConstraint(Bounded(0), (X.min(), X.max()))
    fit_mll(ChanceConstrainedMLL(exact_mll(model), chance), num_restarts=1, max_iterations=150)
    assert true_probability(model, grid(10 * len(chance.points), X.min(), X.max()), lambda f: f >= 0, 100_000) >= 0.945


def test_a_variational_model():
    model, chance = VariationalGP(grid(10)[:, None]), ChanceConstraint(Bounded(0), (0, 1))
    mll = ChanceConstrainedMLL(VariationalELBO(gpytorch.likelihoods.GaussianLikelihood().double(), model, 30), chance)
    with pytest.raises(ValueError, match="holds no data"):
        fit_mll(mll)
    result = fit_mll(mll, train_x=X.numpy(), train_y=HUMPS[:, None], num_restarts=1)
    assert result.training_error < 0.07
    assert_binds(model, chance, lambda f: f >= 0)


def test_a_monotone_classifier():
    model, chance = VariationalGP(grid(6)[:, None]), ChanceConstraint(Increasing(), (0, 1))
    elbo = VariationalELBO(gpytorch.likelihoods.BernoulliLikelihood(), model, 30)
    result = fit_mll(ChanceConstrainedMLL(elbo, chance), train_x=X, train_y=X + 4 * NOISE > 0.5, num_restarts=1)
    assert result.training_error is None
    assert true_probability(model, grid(12), rising, 100_000) >= 0.945


def test_two_inputs():
    x, box = uniform(40, 2), [[0, 0], [1, 1]]
    model = make_gp(x, (x - 0.4).square().sum(-1) + 0.03 * normal(40), ChanceConstraint(Bounded(0), box))
    fit_mll(exact_mll(model))
    points = box_points(box, 10 * len(model.chance_constraint.points))
    assert 0.945 <= true_probability(model, points, lambda f: f >= 0, 100_000) <= 0.96


def test_the_fit_is_reproducible_and_leaves_the_generator_alone():
    def fit(global_seed):
        model = make_gp(X, SIGMOID, ChanceConstraint(Increasing(), points=grid(10)))
        before = torch.manual_seed(global_seed).get_state()
        result = fit_mll(exact_mll(model), num_restarts=1)
        assert torch.equal(before, torch.get_rng_state())
        return result

    assert fit(1) == fit(2)


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("shapes", [Bounded(5), [Bounded(0.6), Bounded(upper=0.4)]])
def test_a_level_out_of_reach_raises_and_restores_the_model(shapes, training):
    model = paper_model(0)
    model.chance_constraint = ChanceConstraint(shapes, (0, 1))
    state = copy.deepcopy(model.train(training).state_dict())
    with pytest.raises(InfeasibleConstraintError, match="out of reach: the best probability found was") as error:
        fit_mll(exact_mll(model), num_restarts=1)
    assert error.value.best_value < 0.5 and model.training == model.likelihood.training == training
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_opposite_shapes_are_not_met_by_rounding_but_a_linear_kernel_is_convex():
    with pytest.raises(InfeasibleConstraintError, match="out of reach"):
        fit_mll(exact_mll(make_gp(X, SIGMOID, ChanceConstraint([Increasing(), Decreasing()], points=grid(5)))))
    model = make_gp(X, SIGMOID, ChanceConstraint(Convex(), (0, 1)), kernel=gpytorch.kernels.LinearKernel())
    assert fit_mll(exact_mll(model)).probability == 1


def test_an_interrupted_fit_restores_the_model():
    calls = iter(range(30))

    def limit(x):
        if next(calls, None) is None:
            raise KeyboardInterrupt
        return 0

    model = make_gp(X, HUMPS, ChanceConstraint(Bounded(limit), (0, 1)))
    state = copy.deepcopy(model.state_dict())
    with pytest.raises(KeyboardInterrupt):
        fit_mll(exact_mll(model))
    assert_close(model.state_dict(), state, rtol=0, atol=0)


def test_long_fits_show_progress_and_short_ones_do_not(capsys, monkeypatch):
    fit_mll(exact_mll(make_gp(X, SIGMOID)), num_restarts=0, max_iterations=3)
    assert capsys.readouterr() == ("", "")
    monkeypatch.setattr("gpytorch_constraints.fit._QUIET_SECONDS", 0)
    result = fit_mll(exact_mll(make_gp(X, SIGMOID)), num_restarts=0, max_iterations=3)
    assert "steps" in capsys.readouterr().err and not result.converged


@pytest.mark.parametrize(
    ("build", "options", "message"),
    [
        (lambda: make_gp(X, SIGMOID), {}, "expected a marginal likelihood"),
        (lambda: exact_mll(make_gp(X, SIGMOID * math.inf)), {}, "train_y has 30 NaN or infinite"),
        (lambda: exact_mll(make_gp(X, SIGMOID[:, None])), {}, "train_y has shape"),
        (lambda: exact_mll(make_gp(X, SIGMOID)), {"train_x": X}, "holds its own data"),
        (lambda: exact_mll(make_gp(X, SIGMOID)), {"num_restarts": -1}, "num_restarts is -1"),
        (lambda: exact_mll(make_gp(X, SIGMOID).requires_grad_(False)), {}, "no trainable parameter"),
        (lambda: exact_mll(make_gp(X, SIGMOID, ChanceConstraint(Convex(), (0, 1)), kernel=1.5)), {}, "smoother kernel"),
    ],
)
def test_bad_input(build, options, message):
    with pytest.raises(ValueError, match=message):
        fit_mll(build(), **options)


@pytest.mark.parametrize("constrained", [False, True])
def test_an_inverse_problem_is_scored_on_its_observations(constrained):
    x = grid(20)
    operator = torch.ones(20, 20, dtype=x.dtype).tril()[1::2] / 20
    y = operator @ (1 + x) + 0.01 * torch.randn(10)
    model = LinearInverseGP(x, operator, y, gpytorch.likelihoods.GaussianLikelihood())
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    mll = ChanceConstrainedMLL(mll, ChanceConstraint(Bounded(0.9), points=x)) if constrained else mll
    result = fit_mll(mll, num_restarts=1, progress=False)
    assert result.training_error.item() == pytest.approx((operator @ model(x).mean - y).square().mean().sqrt().item())
    assert not constrained or result.probability >= 0.95


def test_a_basis_model_takes_a_chance_constraint_only_while_it_is_gaussian():
    basis, chance = HatBasis.uniform((0, 1), 8), ChanceConstraint(Bounded(0), points=[0.0])
    plain = BasisGP(X, SIGMOID, basis)
    posterior = plain.unconstrained_posterior([0.0])
    assert_close(chance.probability(plain), torch.special.ndtr(posterior.mean / posterior.stddev)[0], atol=1e-3, rtol=0)
    with pytest.raises(ValueError, match="shapes of its own"):
        chance.probability(BasisGP(X, SIGMOID, basis, Increasing()))
