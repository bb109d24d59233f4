"""`correct_mean` and `correct_posterior`: the level by plain draws, the optimum by closed forms and other solvers."""

import math

import gpytorch
import numpy as np
import pytest
import torch
from scipy import integrate, optimize, stats
from support import (
    F64,
    both,
    box_points,
    drawn_probability,
    grid,
    make_gp,
    normal,
    ordinary_posterior,
    paper_function,
    paper_gp,
    rising,
    uniform,
)
from torch.testing import assert_close

from gpytorch_constraints import (
    Bounded,
    ChanceConstraint,
    Convex,
    Decreasing,
    Increasing,
    InfeasibleConstraintError,
    LinearInequality,
    correct_mean,
    correct_posterior,
)
from gpytorch_constraints.chance import refinement

CORRECTIONS = pytest.mark.parametrize("correct", [correct_mean, correct_posterior])
X = uniform(30)
Y = torch.sigmoid(8 * X - 4) + 0.05 * normal(30, seed=1)


def sigmoid_gp(kernel="rbf", x=X, y=Y, **values):
    return make_gp(x, y, kernel=kernel, **{"noise": 0.0025, "lengthscale": 0.25, "outputscale": 0.2, **values})


def assert_at_level(probability, level):
    assert level - 0.005 <= probability <= level + 0.01


def divergence(mean, covariance, from_mean, from_covariance):
    normals = map(torch.distributions.MultivariateNormal, (mean, from_mean), (covariance, from_covariance))
    return float(torch.distributions.kl_divergence(*normals))


@pytest.mark.parametrize(
    ("correct", "level", "most_kl", "errors"),
    [
        (correct_mean, 0.7, 16.2, (0.15, 0.175)),
        (correct_mean, 0.95, 69.6, (0.32, 0.36)),
        (correct_posterior, 0.95, 4.2, (0, 0.05)),
    ],
)
def test_the_paper_s_example(correct, level, most_kl, errors):
    corrected = correct(paper_gp(), ChanceConstraint(Bounded(-0.05), (0, 1), level=level))
    assert_at_level(drawn_probability(corrected, grid(1000), lambda f: f >= -0.05), level)
    assert corrected.kl_divergence <= 1.05 * most_kl
    assert errors[0] < (corrected(grid(500)).mean - paper_function(grid(500))).square().mean().sqrt() <= errors[1]


CASES = {
    "from nothing": ("rbf", Bounded(0.1), lambda f: f >= 0.1, 0.95),
    "a low level": ("rbf", Increasing(), rising, 0.5),
    "a rough bound": (1.5, Bounded(0), lambda f: f >= 0, 0.9),
    "against the data": ("rbf", Decreasing(), lambda f: f.diff() <= 0, 0.95),
    "convex": ("rbf", Convex(), lambda f: f.diff(n=2) >= 0, 0.95),
    "shares": (2.5, [Increasing(), Bounded(0, 1)], both(rising, lambda f: (f >= 0) & (f <= 1)), 0.95),
    "a moving limit": (2.5, Bounded(upper=lambda x: x[..., 0]), lambda f: f <= grid(640), 0.99),
}


@pytest.mark.parametrize(
    ("correct", "name"),
    [(correct_posterior, name) for name in CASES] + [(correct_mean, name) for name in list(CASES)[:5]],
)
def test_plain_draws_reach_the_level(correct, name):
    kernel, shapes, holds, level = CASES[name]
    corrected = correct(sigmoid_gp(kernel), ChanceConstraint(shapes, (0, 1), level=level))
    assert_at_level(drawn_probability(corrected, grid(640), holds, 100_000 if level < 0.9 else 40_000), level)


def test_option_prices_stay_convex_although_their_curvature_is_below_the_model_s_rounding():
    strike = torch.cat([grid(18, 100, 950), grid(150, 1000, 1750), grid(6, 1800, 2050)])
    price = 40 * torch.nn.functional.softplus((1550 - strike) / 40) + 0.24 * normal(len(strike))
    model = make_gp(strike, price, lengthscale=160, outputscale=1.2e5, noise=0.056, constant=600)
    chance = ChanceConstraint([Decreasing(), Convex()], (100, 2050))
    corrected = correct_posterior(model, chance)
    draws = corrected(grid(1500, 100, 2050)).sample(torch.Size([20_000]))
    assert_at_level(((draws.diff() <= 0).all(-1) & (draws.diff(n=2) >= 0).all(-1)).double().mean(), 0.95)
    assert (corrected(strike).mean - price).std() < 0.35


def test_two_inputs():
    x = uniform(40, 2)
    model = sigmoid_gp(x=x, y=torch.sigmoid(8 * x.mean(-1) - 4) + 0.05 * normal(40), lengthscale=0.5)
    corrected = correct_posterior(model, ChanceConstraint(Bounded(0, 1), [[0, 0], [1, 1]]))
    points = box_points([[0, 0], [1, 1]], 1500)
    assert_at_level(drawn_probability(corrected, points, lambda f: (f >= 0) & (f <= 1), 40_000), 0.95)


@pytest.mark.parametrize("joint", [True, False])
@pytest.mark.parametrize(("level", "bound"), [(0.95, 0.2), (0.7, 3.0), (0.999, -0.1), (0.2, 0.8)])
def test_one_point_matches_the_closed_forms(level, bound, joint):
    model, point = paper_gp(), grid(1, 0.9)
    chance = ChanceConstraint(Bounded(bound), points=point, level=level, joint=joint)
    mean, variance = (float(part) for part in ordinary_posterior(model, point))
    gap, z = (bound - mean) / math.sqrt(variance), stats.norm.ppf(level)
    # Minimise (gap + z s)^2 + s^2 - 2 log s, where s is the new standard deviation over the old.
    narrowed = (math.sqrt((gap * z) ** 2 + 4 * (1 + z**2)) - gap * z) / (2 * (1 + z**2))
    for correct, s in ((correct_mean, 1.0), (correct_posterior, min(1.0, narrowed))):  # the band never widens
        corrected = correct(model, chance)
        assert corrected(point).stddev.item() == pytest.approx(s * math.sqrt(variance), rel=3e-3)
        assert corrected(point).mean.item() == pytest.approx(bound + z * s * math.sqrt(variance), abs=5e-4)
        expected = ((gap + z * s) ** 2 + s**2 - 1) / 2 - math.log(s)
        assert corrected.kl_divergence.item() == pytest.approx(expected, rel=3e-3)


def both_above(mean, covariance, bound):
    sd = np.sqrt(np.diag(covariance))
    (first, second), rho = (mean - bound) / sd, covariance[0, 1] / sd.prod()
    given = stats.norm(scale=math.sqrt(1 - rho**2))
    nodes = np.linspace(-8, first, 2001)
    return integrate.simpson(stats.norm.pdf(nodes) * given.cdf(second - rho * nodes), x=nodes)


@CORRECTIONS
@pytest.mark.parametrize("points", [(0.1, 0.9), (0.7, 0.9), (0.86, 0.95), (0.28, 0.34)])
def test_two_points_match_a_general_optimiser(correct, points):
    model, points = paper_gp(), torch.tensor(points, dtype=F64)
    mean, covariance = ordinary_posterior(model, points)
    root = np.linalg.cholesky(covariance.numpy())

    def candidate(free):
        factor = root @ np.array([[math.exp(free[2]), 0], [free[3], math.exp(free[4])]]) if len(free) > 2 else root
        return mean.numpy() + root @ free[:2], factor @ factor.T

    best = optimize.minimize(
        lambda free: divergence(*map(torch.tensor, candidate(free)), mean, covariance),
        np.array([1.0, 1.0, 0, 0, 0][: 2 if correct is correct_mean else 5]),
        constraints={
            "type": "eq",
            "fun": lambda free: stats.norm.ppf(both_above(*candidate(free), 0.05)) - 1.6449,
        },
    )
    corrected = correct(model, ChanceConstraint(Bounded(0.05), points=points))
    found = corrected(points)
    assert best.success
    assert both_above(found.mean.numpy(), found.covariance_matrix.numpy(), 0.05) == pytest.approx(0.9507, abs=1.5e-3)
    assert corrected.kl_divergence.item() == pytest.approx(best.fun, rel=0.02)
    assert corrected.kl_divergence.item() == pytest.approx(
        divergence(found.mean, found.covariance_matrix, mean, covariance)
    )


def test_a_pointwise_shift_is_the_quadratic_program():
    model, points = sigmoid_gp(1.5), grid(25)
    mean, covariance = ordinary_posterior(model, points)
    needed = 0.05 + stats.norm.ppf(0.9) * covariance.diagonal().sqrt() - mean
    root = torch.linalg.cholesky(covariance)
    push = optimize.nnls(root.T.numpy(), torch.linalg.solve(root, needed).numpy())[0]
    corrected = correct_mean(model, ChanceConstraint(Bounded(0.05), points=points, level=0.9, joint=False))
    assert_close(corrected(points).mean, mean + covariance @ torch.tensor(push), atol=5e-4, rtol=0)


@CORRECTIONS
def test_pointwise_on_a_domain(correct):
    found = correct(paper_gp(), ChanceConstraint(Bounded(0), (0, 1), joint=False))(grid(3000))
    assert torch.special.ndtr(found.mean / found.stddev).min() == pytest.approx(0.95, abs=1e-3)


@pytest.mark.parametrize("rounds", [0, 9])
def test_a_pointwise_slope_holds_between_the_rows_however_few_they_are(rounds, monkeypatch):
    monkeypatch.setattr(refinement, "_ROUNDS", rounds)
    model = sigmoid_gp(2.5, lengthscale=0.15)
    found = correct_posterior(model, ChanceConstraint(Increasing(), (0, 1), joint=False))(grid(1500))
    sd = found.covariance_matrix.diff(dim=0).diff(dim=1).diagonal().sqrt()
    assert 0.945 <= torch.special.ndtr(found.mean.diff() / sd).min() <= 0.96


def test_a_linear_inequality_and_a_region():
    shapes = [LinearInequality([0.1, 0.9], [1.0, -1.0], upper=0.1), Bounded(0, region=(0.6, 1))]
    corrected = correct_posterior(paper_gp(), ChanceConstraint(shapes, (0, 1)))
    x = torch.cat([torch.tensor([0.1, 0.9], dtype=F64), grid(400, 0.6, 1)])
    holds = both(lambda f: f[:, :1] - f[:, 1:2] <= 0.1, lambda f: f[:, 2:] >= 0)
    assert_at_level(drawn_probability(corrected, x, holds, 40_000), 0.95)


def test_more_rows_than_walls(monkeypatch):
    monkeypatch.setattr(refinement, "_WALLS_AT_POINTS", 100)
    model, points = make_gp(grid(5), torch.zeros(5, dtype=F64), kernel=0.5, lengthscale=0.3, noise=0.1), grid(300)
    corrected = correct_posterior(model, ChanceConstraint(Bounded(0), points=points))
    assert_at_level(drawn_probability(corrected, points, lambda f: f >= 0, 30_000), 0.95)


def test_plain_draws_have_the_last_word_when_a_domain_runs_out_of_walls(monkeypatch):
    monkeypatch.setattr(refinement, "_WALLS_ON_A_LINE", 60)
    model = make_gp(grid(5), torch.zeros(5, dtype=F64), kernel=1.5, lengthscale=0.1, noise=0.1)
    corrected = correct_posterior(model, ChanceConstraint(Bounded(0), (0, 1)))
    assert_at_level(drawn_probability(corrected, grid(1000), lambda f: f >= 0, 30_000), 0.95)


@CORRECTIONS
def test_hundreds_of_independent_points_share_the_risk_equally(correct):
    model = make_gp(grid(1, 5), grid(1), kernel=0.5, lengthscale=1e-5, outputscale=1)
    found = correct(model, ChanceConstraint(Bounded(0), points=grid(600)))(grid(600))
    z = stats.norm.ppf(0.95 ** (1 / 600))
    sd = 1 if correct is correct_mean else 1 / math.sqrt(1 + z**2)
    assert_close((found.mean, found.stddev), (grid(600, z * sd, z * sd), grid(600, sd, sd)), rtol=0.04, atol=0)


@CORRECTIONS
@pytest.mark.parametrize("shape", [Bounded(-1.5), Bounded(-0.9), Increasing(region=(0.36, 0.46))])
def test_a_model_that_meets_the_level_is_unchanged(correct, shape):
    model = paper_gp()
    corrected = correct(model, ChanceConstraint(shape, (0, 1), level=0.8))
    found = corrected(grid(50, -0.3, 1.3))
    assert corrected.kl_divergence == 0
    assert_close(
        (found.mean, found.covariance_matrix), ordinary_posterior(model, grid(50, -0.3, 1.3)), atol=1e-12, rtol=0
    )


def test_a_correction_can_be_corrected_further():
    chance = ChanceConstraint(Bounded(-0.05), (0, 1))
    first = correct_posterior(paper_gp(), chance)
    assert correct_posterior(first, chance).kl_divergence == 0
    second = correct_posterior(first, ChanceConstraint([Bounded(-0.05), Bounded(upper=0.1, region=(0.7, 1))], (0, 1)))
    holds = both(lambda f: f >= -0.05, lambda f: f[:, 350:] <= 0.1)
    assert_at_level(drawn_probability(second, grid(501), holds, 40_000), 0.95)


@pytest.mark.parametrize("shape", [Bounded(0.1), Convex()])
def test_a_shift_leaves_the_covariance(shape):
    model, x = sigmoid_gp(), grid(40, -0.5, 1.5)
    corrected = correct_mean(model, ChanceConstraint(shape, (0, 1)))
    assert_close(corrected(x).covariance_matrix, ordinary_posterior(model, x)[1], atol=1e-12, rtol=0)


def test_a_band_too_narrow_for_any_shift():
    model, point = paper_gp(), grid(1, 0.9)
    chance = ChanceConstraint(Bounded(0.3, 0.7), points=point)
    with pytest.raises(InfeasibleConstraintError, match="correct_posterior") as caught:
        correct_mean(model, chance)
    best = 2 * stats.norm.cdf(0.2 / float(ordinary_posterior(model, point)[1].sqrt())) - 1
    assert caught.value.best_value.item() == pytest.approx(best, abs=2e-3)
    assert f"{caught.value.best_value:.4g}" in str(caught.value)
    found = correct_posterior(model, chance)(point)
    assert stats.norm(found.mean, found.stddev).cdf([0.3, 0.7]) @ [-1, 1] == pytest.approx(0.95, abs=1e-3)


@CORRECTIONS
@pytest.mark.parametrize("joint", [True, False])
@pytest.mark.parametrize("shapes", [[Increasing(), Decreasing()], [Bounded(1), Bounded(upper=0)], Bounded(0.5, 0.5)])
def test_contradictions_raise(correct, shapes, joint):
    with pytest.raises(InfeasibleConstraintError) as caught:
        correct(sigmoid_gp(), ChanceConstraint(shapes, (0, 1), joint=joint))
    assert caught.value.best_value < 0.9


def test_a_model_without_the_freedom_raises():
    model = make_gp(X, Y, kernel=gpytorch.kernels.LinearKernel(), mean=gpytorch.means.ZeroMean())
    with pytest.raises(InfeasibleConstraintError, match="freedom"):
        correct_posterior(model, ChanceConstraint(Bounded(0.1), (0, 1)))  # every function is 0 at 0


@CORRECTIONS
def test_a_batch_equals_its_members(correct):
    targets, bounds, points = torch.stack([Y, Y + 1, 2 * Y]), torch.tensor([0, 0, 0.2], dtype=F64), grid(30)
    together = correct(sigmoid_gp(y=targets, batch=(3,)), ChanceConstraint(Bounded(bounds), points=points))
    assert together.kl_divergence[1] == 0
    for member in range(3):
        alone = correct(sigmoid_gp(y=targets[member]), ChanceConstraint(Bounded(bounds[member]), points=points))
        assert_close(together.kl_divergence[member], alone.kl_divergence, rtol=0.02, atol=0)
        assert_close(together(X).mean[member], alone(X).mean, atol=3e-3, rtol=0)


@CORRECTIONS
@pytest.mark.parametrize("joint", [True, False])
def test_members_that_need_different_searches_do_not_affect_each_other(correct, joint):
    targets = X.square() + 0.4 * X + grid(6, -0.1, 0.4)[:, None] + 0.05 * normal(6, 30)
    chance = ChanceConstraint([Increasing(), Bounded(0)], points=grid(10), joint=joint)
    together = correct(sigmoid_gp(y=targets, batch=(6,), lengthscale=0.5), chance)
    apart = [correct(sigmoid_gp(y=y, lengthscale=0.5), chance) for y in targets]
    assert_close(together.kl_divergence, torch.stack([one.kl_divergence for one in apart]), rtol=1e-4, atol=0)
    assert_close(together(X).mean, torch.stack([one(X).mean for one in apart]), rtol=0, atol=1e-5)


def test_a_batch_on_a_domain_and_a_batch_of_points():
    chance = ChanceConstraint(Convex(), (0, 1))
    corrected = correct_posterior(sigmoid_gp(y=torch.stack([Y, X.square()]), batch=(2,)), chance)
    chance_at_points = ChanceConstraint(Bounded(0), points=torch.stack([grid(9, 0, 0.4), grid(9, 0.6, 1)])[..., None])
    at_points = correct_posterior(paper_gp(), chance_at_points)
    for probability in (*chance.verify(corrected).value, *chance_at_points.verify(at_points).value):
        assert_at_level(probability, 0.95)


def test_a_batch_names_the_members_that_fail():
    chance = ChanceConstraint(Bounded(0, torch.tensor([5.0, 0.1])), points=[0.9])
    with pytest.raises(InfeasibleConstraintError, match=r"members \[1\]"):
        correct_mean(sigmoid_gp(y=torch.stack([Y, Y]), batch=(2,), noise=0.5), chance)


@pytest.mark.parametrize(("x_scale", "x_shift", "y_scale", "y_shift"), [(2**20, 0, 2**-20, 0), (2**-20, 1, 2**20, 1e9)])
def test_units_only_rescale_the_answer(x_scale, x_shift, y_scale, y_shift):
    def answer(x_scale, x_shift, y_scale, y_shift):
        likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
        values = {"lengthscale": 0.25 * x_scale, "outputscale": 0.2 * y_scale**2, "noise": 0.0025 * y_scale**2}
        model = make_gp(X * x_scale + x_shift, Y * y_scale + y_shift, likelihood=likelihood, constant=y_shift, **values)
        chance = ChanceConstraint([Increasing(), Bounded(y_shift)], (x_shift, x_shift + x_scale))
        corrected = correct_posterior(model, chance)
        found = corrected(grid(20) * x_scale + x_shift)
        return (found.mean - y_shift) / y_scale, found.stddev / y_scale, corrected.kl_divergence / 100

    assert_close(answer(x_scale, x_shift, y_scale, y_shift), answer(1, 0, 1, 0), atol=1e-3, rtol=0)


def test_float32_gives_the_float64_answer_and_draws_that_keep_the_shape():
    chance = ChanceConstraint(Increasing(), (0, 1))
    single, double = (correct_posterior(sigmoid_gp(x=X.to(t), y=Y.to(t)), chance) for t in (torch.float32, F64))
    assert_close(single(X).mean, double(X).mean.float(), atol=1e-3, rtol=0)
    assert single.kl_divergence.dtype == single.likelihood(single(X)).variance.dtype == torch.float32
    assert_at_level(rising(single(grid(200)).sample(torch.Size([40_000]))).all(-1).double().mean(), 0.95)


def test_the_result_follows_the_seed_alone():
    state = torch.get_rng_state()
    first, again, other = (
        correct_posterior(paper_gp(), ChanceConstraint(Bounded(0), (0, 1), seed=seed)).kl_divergence
        for seed in (0, 0, 1)
    )
    assert first == again != other
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("model", "chance", "message"),
    [
        (lambda: "a model", ChanceConstraint(Bounded(0), (0, 1)), "expected a GPyTorch"),
        (paper_gp, Bounded(0), "expected a ChanceConstraint"),
        (paper_gp, ChanceConstraint(Bounded(0), [[0, 0], [1, 1]]), "2 input"),
        (
            lambda: sigmoid_gp(y=Y.expand(900, -1)),
            ChanceConstraint(Bounded(0), points=grid(9000)),
            "at most 3 at a time",
        ),
        (lambda: sigmoid_gp(1.5), ChanceConstraint(Convex(), (0, 1)), "smoother kernel"),
        (lambda: sigmoid_gp(y=Y / (X > 0.5) * 0), ChanceConstraint(Bounded(0), (0, 1)), "NaN"),
    ],
)
def test_bad_input(model, chance, message):
    with pytest.raises(ValueError, match=message):
        correct_posterior(model(), chance)
