import math

import gpytorch
import numpy as np
import pandas as pd
import pytest
import torch
from scipy import stats
from support import (
    F64,
    both,
    box_points,
    grid,
    make_gp,
    normal,
    ordinary_posterior,
    paper_function,
    rising,
    share_of_draws,
    true_probability,
    uniform,
)

from gpytorch_constraints import (
    Bounded,
    ChanceConstraint,
    Concave,
    Convex,
    Decreasing,
    Increasing,
    InfeasibleConstraintError,
    LinearInequality,
    Slope,
)

X = grid(15)
# Dense at the ends, where a difference would otherwise stand half a step inside the domain.
FINE = torch.cat([grid(2, 0, 0.001), grid(300, 0.002, 0.998), grid(2, 0.999, 1)])


def slopes(draws):
    return draws.diff(dim=-1) / FINE.diff()


def bends_up(draws):
    return slopes(draws).diff(dim=-1) >= 0


def bumpy(kernel="rbf", x=X):
    return make_gp(x, paper_function(x), kernel=kernel, lengthscale=0.15, outputscale=0.2, noise=3e-3)


def bowl(kernel="rbf", sign=1, noise=1e-2):
    return make_gp(
        X, sign * (X + X**2), kernel=kernel, lengthscale=0.5 if kernel == "rbf" else 1, outputscale=0.5, noise=noise
    )


def steep_bowl():
    return make_gp(X, 4 * X**2, lengthscale=1, outputscale=4, noise=1e-3)


CASES = {
    "bound": (bumpy, Bounded(-0.1), lambda f: f >= -0.1),
    "bound, Matern 5/2": (lambda: bumpy(2.5), Bounded(-0.13), lambda f: f >= -0.13),
    "band, Matern 3/2": (lambda: bumpy(1.5), Bounded(-0.18, 1.1), lambda f: (f >= -0.18) & (f <= 1.1)),
    "limit as a function": (bowl, Bounded(upper=lambda x: 0.13 + 2 * x[..., 0]), lambda f: f <= 0.13 + 2 * FINE),
    "increasing": (bowl, Increasing(), rising),
    "decreasing, Matern 5/2": (lambda: bowl(2.5, -1), Decreasing(), lambda f: rising(-f)),
    "slope": (
        bowl,
        Slope(lower=0.3, upper=lambda x: 2.5 + x),
        lambda f: (slopes(f) >= 0.3) & (slopes(f) <= 2.5 + FINE[1:]),
    ),
    "convex and bounded": (steep_bowl, [Convex(), Bounded(-0.04)], both(bends_up, lambda f: f >= -0.04)),
}


@pytest.mark.parametrize("name", CASES)
def test_probability_and_verify_on_a_line_match_plain_draws(name):
    build, shapes, holds = CASES[name]
    model, chance = build(), ChanceConstraint(shapes, (0, 1))
    expected = true_probability(model, FINE, holds, 400_000)
    assert 0.3 < expected < 0.99
    assert chance.probability(model).item() == pytest.approx(expected, abs=0.003 if expected > 0.9 else 0.006)
    check = chance.verify(model)
    assert check.value.item() == pytest.approx(expected, abs=4 * check.standard_error.item() + 0.001)
    assert check.standard_error.item() == pytest.approx(math.sqrt(expected * (1 - expected) / 1e5), rel=0.1)
    assert check.num_points > 5 * len(chance.points) and check.resolution < 1e-3


@pytest.mark.parametrize("lengthscale", [1e-3, 0.3, 30.0])
@pytest.mark.parametrize(
    ("kernel", "order", "variance"), [("rbf", 1, 1), ("rbf", 2, 3), (2.5, 1, 5 / 3), (1.5, 1, 3), (2.5, 2, 25)]
)
def test_derivatives_of_a_prior_match_closed_forms(kernel, order, variance, lengthscale):
    class Polynomial(gpytorch.means.Mean):
        def forward(self, x):
            return math.sqrt(variance) * (x[..., 0] / lengthscale) ** order / order  # its derivative is one sd

    far = grid(2, -60, -50) * lengthscale
    model = make_gp(
        far, Polynomial()(far[:, None]), kernel=kernel, mean=Polynomial(), lengthscale=lengthscale, outputscale=1
    )
    for shape, expected in [((Increasing, Convex), 0.8413), ((Decreasing, Concave), 0.1587)]:
        for joint, points in [(True, [0.0]), (False, grid(5) * lengthscale)]:
            chance = ChanceConstraint(shape[order - 1](), points=points, joint=joint)
            assert chance.probability(model).item() == pytest.approx(expected, abs=0.003)


@pytest.mark.parametrize("kernel", ["rbf", 2.5])
def test_all_orders_at_given_points_match_a_million_draws(kernel):
    model, points, step = (
        make_gp(X, 1 + X + 6 * X**2, kernel=kernel, lengthscale=3, outputscale=30, noise=1e-3),
        grid(6, 0.1, 0.9),
        4e-3,
    )
    mean, covariance = ordinary_posterior(model, torch.cat([points - step, points, points + step]))
    rows = torch.kron(torch.tensor([[0, 1, 0], [-1, 0, 1], [1, -2, 1.0]], dtype=F64), torch.eye(6, dtype=F64))
    lower = torch.tensor([1.145] * 6 + [0] * 12)
    expected = share_of_draws(rows @ mean, rows @ covariance @ rows.T, lambda draws: draws >= lower, 10**6)
    assert 0.3 < expected < 0.995
    chance = ChanceConstraint([Bounded(1.145), Increasing(), Convex()], points=points)
    assert chance.probability(model).item() == pytest.approx(expected, abs=0.003 if expected > 0.9 else 0.006)


@pytest.mark.parametrize(("lengthscale", "outputscale"), [(3.75, 8), (10, 3000), (2, 30)])
def test_convexity_of_a_barely_smooth_kernel_matches_its_exact_derivatives(lengthscale, outputscale):
    x, points, a = uniform(15, seed=45), grid(20), math.sqrt(5) / lengthscale
    model = make_gp(x, x + 2 * x**2, kernel=2.5, lengthscale=lengthscale, outputscale=outputscale, noise=1e-3)
    to_data, apart = a * (points[:, None] - x).abs(), a * (points[:, None] - points).abs()
    cross = -outputscale * a**2 / 3 * (1 + to_data - to_data**2) * torch.exp(-to_data)
    prior = outputscale * a**4 / 3 * (3 - 5 * apart + apart**2) * torch.exp(-apart)
    weights = torch.linalg.solve(model.covar_module(x).to_dense().detach() + 1e-3 * torch.eye(15), cross.T).T
    expected = share_of_draws(weights @ model.train_targets, prior - weights @ cross.T, lambda f: f >= 0, 10**6)
    assert ChanceConstraint(Convex(), points=points).probability(model).item() == pytest.approx(expected, abs=0.003)


def test_a_field_of_three_inputs_stays_in_a_band_over_a_sub_box():
    x, region = uniform(25, 3), [[0.2, 0.1, 0.5], [0.7, 0.6, 1.0]]
    model = make_gp(x, x.sum(-1).sin(), lengthscale=0.6, outputscale=1, noise=0.05)
    expected = true_probability(model, box_points(region, 1200), lambda f: (f >= 0.2) & (f <= 1.45))
    chance = ChanceConstraint(Bounded(0.2, 1.45, region=region), [[0] * 3, [1] * 3])
    assert 0.7 < expected < 0.99
    assert chance.probability(model).item() == pytest.approx(expected, abs=0.004)
    assert (
        (chance.points >= torch.tensor(region[0], dtype=F64)) & (chance.points <= torch.tensor(region[1], dtype=F64))
    ).all()


def test_six_inputs():
    x, box = uniform(40, 6), [[0] * 6, [1] * 6]
    model = make_gp(x, x.mean(-1), lengthscale=3, outputscale=1, noise=1e-3)
    expected = true_probability(model, box_points(box, 1200), lambda f: f >= -0.13)
    assert 0.7 < expected < 0.995
    assert ChanceConstraint(Bounded(-0.13), box).probability(model).item() == pytest.approx(expected, abs=0.003)


def test_monotone_in_one_of_two_inputs():
    x = uniform(30, 2)
    model = make_gp(x, x[:, 0] - x[:, 1] ** 2, lengthscale=1.2, outputscale=1, noise=0.02)
    points = torch.cartesian_prod(grid(14), FINE[[0, 1, *range(20, 290, 20), -2, -1]]).flip(-1)
    expected = true_probability(model, points, lambda f: rising(f.view(len(f), 14, -1)))
    assert 0.5 < expected < 0.99
    assert ChanceConstraint(Increasing(0), [[0, 0], [1, 1]]).probability(model).item() == pytest.approx(
        expected, abs=0.005
    )


def test_a_narrow_dip_between_the_first_points_is_found():
    x = torch.tensor([0.5], dtype=F64)
    model = make_gp(x, torch.tensor([-0.5], dtype=F64), lengthscale=1e-3, outputscale=0.01, noise=2e-4, constant=1)
    chance = ChanceConstraint(Bounded(0), (0, 1))
    assert (chance.points - x).abs().min() > 5e-3
    assert chance.probability(model) < 1e-6 and chance.verify(model).value == 0


def test_pointwise_is_the_lowest_single_probability():
    model = bumpy()
    mean, covariance = ordinary_posterior(model, grid(2000))
    sd = covariance.diagonal().sqrt()
    expected = (stats.norm.cdf((1.2 - mean) / sd) - stats.norm.cdf((-0.05 - mean) / sd)).min()
    chance = ChanceConstraint(Bounded(-0.05, 1.2), (0, 1), joint=False)
    assert chance.probability(model).item() == pytest.approx(expected, abs=5e-4)
    assert chance.verify(model).value.item() == pytest.approx(expected, abs=0.005)


def test_linear_inequalities_and_regions():
    model, points = bowl(), grid(3)
    mean, covariance = ordinary_posterior(model, points)
    rises = LinearInequality(points, [[-1, 1, 0], [0, -1, 1]], lower=[0.7, 1.1], upper=1.4)
    holds = both(lambda f: f.diff(dim=-1) >= torch.tensor([0.7, 1.1]), lambda f: f.diff(dim=-1) <= 1.4)
    assert ChanceConstraint(rises).probability(model).item() == pytest.approx(
        share_of_draws(mean, covariance, holds), abs=0.004
    )

    shapes = [LinearInequality(points, rises.matrix, [0.7, 9], region=(0, 0.5)), Bounded(1.9, region=(0.9, math.inf))]
    expected = share_of_draws(mean, covariance, lambda f: (f[:, 1:2] - f[:, :1] >= 0.7) & (f[:, 2:] >= 1.9))
    assert ChanceConstraint(shapes, points=points).probability(model).item() == pytest.approx(expected, abs=0.004)


def test_a_straight_line_is_both_convex_and_concave():
    model = make_gp(X, X, kernel=gpytorch.kernels.LinearKernel())
    chance = ChanceConstraint([Convex(), Concave()], (0, 1))
    assert chance.probability(model) == 1 and chance.verify(model, num_samples=100).value == 1


def test_batches_of_models_limits_and_points_equal_their_members():
    y, lengthscales, lower = torch.stack([X + X**2, 2 * X]), [0.5, 2.0], torch.tensor([-0.1, -0.05], dtype=F64)
    points = torch.stack([grid(12), grid(12, 0, 0.6)])[..., None]
    batch = make_gp(X, y, batch=(2,), lengthscale=[[[0.5]], [[2.0]]], noise=0.01)
    at_points = ChanceConstraint(Bounded(lower, region=(0, 0.5)), points=points).probability(batch)
    on_domain = ChanceConstraint([Bounded(lower), Increasing()], (0, 1)).probability(batch)
    for i in range(2):
        model = make_gp(X, y[i], lengthscale=lengthscales[i], noise=0.01)
        alone = ChanceConstraint(Bounded(lower[i], region=(0, 0.5)), points=points[i]).probability(model)
        assert at_points[i].item() == pytest.approx(alone.item(), abs=1e-3)
        alone = ChanceConstraint([Bounded(lower[i]), Increasing()], (0, 1)).probability(model)
        assert on_domain[i].item() == pytest.approx(alone.item(), abs=2e-3)


@pytest.mark.parametrize(
    ("x_scale", "x_shift", "y_scale", "y_shift"),
    [(1e-6, 0, 1e6, 0), (1e6, 0, 1e-6, 0), (1, 1e7, 1, 1e7), (3, -9, 1, -5)],
)
def test_units_do_not_matter(x_scale, x_shift, y_scale, y_shift):
    def probability(a, b, c, d):
        likelihood = gpytorch.likelihoods.GaussianLikelihood(noise_constraint=gpytorch.constraints.Positive())
        values = {"lengthscale": a, "outputscale": 4 * c**2, "noise": 1e-3 * c**2, "constant": d}
        model = make_gp(a * X + b, c * 4 * X**2 + d, likelihood=likelihood, **values)
        shapes = [Convex(), Bounded(-0.05 * c + d), Slope(upper=8.3 * c / a)]
        return ChanceConstraint(shapes, (b, a + b)).probability(model).item()

    assert probability(x_scale, x_shift, y_scale, y_shift) == pytest.approx(probability(1, 0, 1, 0), abs=0.003)


@pytest.mark.parametrize("joint", [True, False])
def test_verify_gives_each_member_of_a_batch_the_draws_that_it_gets_alone(joint):
    x, targets = grid(12), grid(12) + 0.1 * normal(5, 12)
    chance = ChanceConstraint([Increasing(), Bounded(0, 1.1)], points=grid(8), joint=joint)
    alone = torch.stack([chance.verify(make_gp(x, y, noise=0.01)).value for y in targets])
    together = chance.verify(make_gp(x, targets, batch=(5,), noise=0.01)).value
    assert together.tolist() == pytest.approx(alone.tolist(), abs=3e-5) and alone.std() > 0.01


def test_float32_gives_the_float64_answer_and_gradient():
    double, single = steep_bowl(), steep_bowl().float()
    values = [ChanceConstraint(Convex(), (0, 1)).probability(model) for model in (double, single)]
    sum(values).backward()
    assert values[1].dtype == torch.float32 and values[1].item() == pytest.approx(values[0].item(), abs=1e-4)
    assert single.likelihood.raw_noise.grad.item() == pytest.approx(double.likelihood.raw_noise.grad.item(), rel=1e-2)


def test_containers_give_the_same_result():
    model = bowl()
    values = {
        ChanceConstraint(Increasing(), points=points).probability(model).item()
        for points in (
            [0, 1],
            np.array([[0], [1]]),
            pd.Series([0, 1]),
            pd.DataFrame({"x": [0.0, 1.0]}),
            torch.arange(2),
        )
    }
    assert len(values) == 1
    assert ChanceConstraint(Increasing(), points=[1, 0, 1]).probability(model).item() == pytest.approx(
        *values, abs=5e-4
    )


def test_estimates_follow_the_model_and_the_seed_alone():
    model, chance = bumpy(), ChanceConstraint(Bounded(-0.1), (0, 1))
    before = torch.get_rng_state()
    first, check = chance.probability(model), chance.verify(model, num_samples=5000).value
    chance.step(model)
    assert torch.equal(before, torch.get_rng_state())
    torch.manual_seed(5)
    assert chance.probability(bowl()) != first
    assert chance.probability(model) == first and chance.verify(model, num_samples=5000).value == check
    assert ChanceConstraint(Bounded(-0.1), (0, 1), seed=1).probability(model) != first


def test_gradients_on_a_domain_match_finite_differences():
    model, lower = bowl(2.5), torch.tensor(-0.1, dtype=F64, requires_grad=True)
    model.train_targets.requires_grad_()
    chance = ChanceConstraint([Increasing(), Bounded(lower)], (0, 1), level=0.99)
    inputs = (lower, model.train_targets, *model.parameters())
    for function in (chance.probability, chance.penalty):
        assert function(model) > 0.01
        assert torch.autograd.gradcheck(lambda *_, f=function: f(model), inputs, eps=1e-5, atol=1e-4, rtol=1e-2)


@pytest.mark.parametrize("limits", [(30, None), (1e9, None), (1e9, 2e9)])
def test_the_penalty_is_zero_when_safe_and_has_a_gradient_when_hopeless(limits):
    model = bumpy()
    assert ChanceConstraint(Bounded(-1), (0, 1)).penalty(model) == 0
    chance = ChanceConstraint(Bounded(*limits), (0, 1))
    chance.penalty(model).backward()
    assert chance.probability(model) == 0 and model.mean_module.raw_constant.grad < 0


def test_a_learnt_limit_of_a_linear_inequality_is_followed():
    model, limit = bowl(), torch.tensor(1.8, dtype=F64, requires_grad=True)
    mean, covariance = ordinary_posterior(model, grid(2))
    rise = stats.norm(mean.diff().item(), covariance.diff(dim=0).diff(dim=1).sqrt().item())
    chance = ChanceConstraint(LinearInequality([0, 1], [-1, 1], lower=limit))
    for _ in range(2):
        value = chance.probability(model)
        assert value.item() == pytest.approx(rise.sf(limit.item()))
        assert torch.autograd.grad(value, limit)[0].item() == pytest.approx(-rise.pdf(limit.item()))
        limit.data += 0.002


def test_training_goes_on_after_inference_mode():
    model, used, fresh = bowl(), *(ChanceConstraint(Increasing(), (0, 1), level=0.99) for _ in range(2))
    with torch.inference_mode():
        used.probability(model), used.step(model)
    fresh.step(model)
    gradients = [
        torch.autograd.grad(chance.probability(model) + chance.penalty(model), model.likelihood.raw_noise)
        for chance in (used, fresh)
    ]
    torch.testing.assert_close(*gradients)


def test_a_nan_parameter_is_named_as_such():
    model = bowl()
    model.covar_module.raw_outputscale.data.fill_(math.nan)
    with pytest.raises(ValueError, match="NaN at its training inputs"):
        ChanceConstraint(Increasing(), (0, 1)).probability(model)


class OrnsteinUhlenbeck(gpytorch.kernels.Kernel):
    def forward(self, x1, x2, **params):
        return torch.exp(-(x1 - x2.mT).abs())


@pytest.mark.parametrize(
    ("kernel", "shape"),
    [(0.5, Increasing()), (1.5, Convex()), (0.5, Slope(upper=1)), (OrnsteinUhlenbeck(), Increasing())],
)
def test_a_kernel_too_rough_for_the_shape_is_refused(kernel, shape):
    with pytest.raises(InfeasibleConstraintError, match=r"Use a smoother kernel: RBFKernel"):
        ChanceConstraint(shape, (0, 1)).probability(make_gp(X, X, kernel=kernel))


def test_a_rough_kernel_on_another_input_is_fine():
    x = uniform(30, 2)
    kernel = gpytorch.kernels.RBFKernel(active_dims=[0]) + gpytorch.kernels.MaternKernel(0.5, active_dims=[1])
    model = make_gp(x, 3 * x[:, 0], kernel=kernel, noise=1e-3)
    assert ChanceConstraint(Increasing(0), [[0, 0], [1, 1]]).probability(model) > 0.9


@pytest.mark.parametrize(
    ("shapes", "options", "message"),
    [
        ([], {"domain": (0, 1)}, "is empty"),
        (Increasing, {"domain": (0, 1)}, r"Write Increasing\(...\)"),
        (Increasing(), {}, "a domain or points"),
        (Increasing(), {"domain": (0, 1), "points": [0.5]}, "both a domain and points"),
        (Increasing(), {"domain": (1, 0)}, "lower = 1 above upper = 0"),
        (Increasing(), {"domain": (0, math.inf)}, "NaN or infinite"),
        (Increasing(), {"domain": (0, 1), "level": 95}, "level is 95"),
        (Increasing(), {"domain": (0, 1), "joint": "no"}, "joint is 'no'"),
        (Increasing(), {"points": []}, "points is empty"),
        (Increasing(1), {"domain": (0, 1)}, "dim=1, but with 1 input"),
        (Increasing(output=1), {"domain": (0, 1)}, "output=1, but with 1 output"),
        (Convex(), {"domain": [[0, 0], [1, 1]]}, "has no dim, but there are 2 inputs"),
        (Increasing(), {"domain": [[0, 0], [1, 1]]}, r"domain covers 2 input\(s\), but there are 1"),
        (Increasing(), {"points": [[0, 0]]}, "the model has 1"),
        (Increasing(region=(2, 3)), {"domain": (0, 1)}, "outside the domain"),
        (Increasing(region=(2, 3)), {"points": [0.5]}, "holds none of the points"),
        (Bounded(lambda x: x, 0.5), {"domain": (0, 1)}, "above upper = 0.5"),
        (Bounded(lambda x: (x - 0.5).log()), {"domain": (0, 1)}, r"lower\(x\) has \d+ NaN"),
        (Bounded(lambda x: torch.zeros(3)), {"domain": (0, 1)}, r"lower\(x\) has shape \(3,\)"),
        (Bounded([0, 1]), {"domain": (0, 1)}, "one limit per batch member"),
        (Bounded(0), {"domain": [[0] * 30, [1] * 30]}, "30 free inputs"),
        (Bounded(0), {"points": normal(200_000)}, "200,000 rows"),
    ],
)
def test_bad_input(shapes, options, message):
    with pytest.raises(ValueError, match=message):
        ChanceConstraint(shapes, **options).probability(bowl())
