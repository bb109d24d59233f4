"""The mode has the shapes everywhere, and is the best function that does."""

import itertools

import gpytorch
import numpy as np
import pytest
import torch
from basis_support import (
    cardinal_features,
    dense_mode,
    fitted,
    fixed_model,
    knot_grid,
    line,
    mixed_directions,
    random_model,
    sum_that_must_be_positive,
    uniform,
    unit_box,
    worst_violation,
)
from torch.testing import assert_close

from gpytorch_constraints import (
    BasisGP,
    Bounded,
    BSplineBasis,
    Concave,
    Convex,
    Decreasing,
    HatBasis,
    Increasing,
    InfeasibleConstraintError,
    LinearInequality,
    Slope,
)


@pytest.mark.parametrize("seed", range(80))
@torch.no_grad()
def test_random_models_have_their_shapes(seed):
    model, scale = random_model(seed)
    for shape in model.shape_constraints:
        assert worst_violation(lambda x: model(x).mode, shape, model.basis.domain) < 1e-8 * scale


@pytest.mark.parametrize("blocks", [[[0], [1], [2]], [[2], [0, 1]]])
@pytest.mark.parametrize("limits", [(-0.5, None), (None, 0.7), (-0.4, 0.6)])
def test_bounds_on_a_sum_match_a_qp_over_all_combinations_of_knots(blocks, limits):
    x, basis = uniform(30, 3), HatBasis([[0, 0.3, 0.5, 1], [0, 0.5, 0.8, 1], [0, 0.2, 0.4, 0.7, 1]], blocks=blocks)
    model, test_x = fixed_model(x, torch.sin(6 * x).sum(-1), basis, Bounded(*limits)), uniform(50, 3)
    values = cardinal_features(basis, knot_grid(basis))
    sides = [(sign * values, np.full(len(values), sign * v)) for sign, v in zip((-1, 1), limits, strict=True) if v]
    expected = dense_mode(model, *map(np.concatenate, zip(*sides, strict=True)), test_x)
    assert_close(model(test_x).mode, expected, atol=1e-6, rtol=0)
    assert (expected - model.unconstrained_posterior(test_x).mean).abs().max() > 0.3


def test_a_region_that_cuts_cells_is_exact_for_hats_on_a_sum():
    x, basis = uniform(30, 2), HatBasis.uniform(unit_box(2), 5, blocks=[[0], [1]])
    model = fixed_model(x, torch.sin(6 * x).sum(-1), basis, Bounded(upper=0.5, region=[[0.1, 0.3], [0.6, 0.45]]))
    corners = cardinal_features(basis, list(itertools.product([0.1, 0.25, 0.5, 0.6], [0.3, 0.45])))
    assert_close(model(x).mode, dense_mode(model, corners, np.full(8, 0.5), x), atol=1e-6, rtol=0)


def test_a_region_that_ends_on_a_knot_leaves_the_next_cell_free():
    x = line(41)
    region = torch.tensor([0.0, 0.3])  # in float32 it ends just beyond the knot
    model = fixed_model(x, -(x - 0.3).abs(), HatBasis.uniform((0, 1), 11), Increasing(region=region), noise=1e-6)
    assert_close(model(x).mode, -(x - 0.3).abs(), atol=1e-3, rtol=0)


def test_many_blocks_match_the_dense_answer():
    x, basis = uniform(40, 30), HatBasis.uniform(unit_box(30), 5, blocks=[[i, i + 1] for i in range(0, 30, 2)])
    points = uniform(2, 30)
    model = fixed_model(x, torch.sin(3 * x).sum(-1) - 20, basis, [Increasing(), LinearInequality(points, [1, -1], 2)])
    steps, identity = -np.diff(np.eye(5), axis=0), np.eye(5)
    rows = np.kron(np.eye(15), np.vstack([np.kron(steps, identity), np.kron(identity, steps)]))
    rows = np.vstack([rows, np.array([-1, 1]) @ cardinal_features(basis, points)])
    assert_close(model(x).mode, dense_mode(model, rows, np.r_[np.zeros(600), -2], x), atol=1e-6, rtol=0)


def test_a_batch_of_bounded_sums_has_one_mode_gradient_and_mean_in_both_forms(monkeypatch):
    x, basis = uniform(40, 30), HatBasis.uniform(unit_box(30), 10, blocks=[[i] for i in range(30)])
    y, weights = torch.sin(6 * x).sum(-1).expand(2, -1).clone().requires_grad_(), torch.randn(2, 40)
    upper = torch.tensor([9.0, torch.inf], dtype=torch.float64, requires_grad=True)

    def results():
        model = fixed_model(x, y, basis, [Bounded(-9, upper), Increasing(3)], noise=0.3, lengthscale=1.0, num_draws=200)
        posterior, parameter = model(x), model.covar_module[3].base_kernel.raw_lengthscale
        gradients = torch.autograd.grad((posterior.mode * weights).sum(), [y, upper, parameter])
        return posterior.mode, *gradients, posterior

    *structured, first = results()
    monkeypatch.setattr("gpytorch_constraints.basis.mode._FEW_FUNCTIONS", 1000)
    *dense, second = results()
    assert_close(structured, dense, atol=1e-6, rtol=0)
    assert dense[2][0] != 0 and dense[2][1] == 0
    assert ((first.mean - second.mean) / second.stddev).abs().max() < 0.5


@pytest.mark.parametrize("degree", [1, 3])
def test_shapes_include_the_mean(degree):
    mean = gpytorch.means.LinearMean(2).double()
    mean.weights.data, mean.bias.data = torch.tensor([[-30.0], [5.0]]).double(), torch.tensor([-9.0]).double()
    x, basis = uniform(5, 2), BSplineBasis.uniform(unit_box(2), 6, degree=degree, blocks=[[1], [0]])
    model = fixed_model(x, x.sum(-1), basis, [Increasing(0), Bounded(0)], mean_module=mean)
    with torch.no_grad():
        assert all(worst_violation(lambda x: model(x).mode, s, basis.domain) < 1e-8 for s in model.shape_constraints)
        assert_close(model.forward(x).mean, mean(x))


@pytest.mark.parametrize("degree", [1, 2, 3])
@pytest.mark.parametrize("blocks", [None, [[0], [1]]])
def test_limits_that_vary_with_x(degree, blocks):
    x, test_x = uniform(60, 2), uniform(2000, 2).requires_grad_()
    basis = BSplineBasis.uniform(unit_box(2), 5, degree=degree, blocks=blocks)

    def plane(x):
        return x[..., 0] - 2 * x[..., 1]

    mode = fixed_model(x, torch.sin(6 * x).sum(-1), basis, Bounded(upper=plane))(test_x).mode
    assert -0.05 < (mode - plane(test_x)).max() < 1e-8
    mode = fixed_model(x, torch.sin(6 * x).sum(-1), basis, Slope(1, lower=plane))(test_x).mode
    assert -1e-8 < (torch.autograd.grad(mode.sum(), test_x)[0][:, 1] - plane(test_x)).min() < 0.2


def test_a_curved_limit_stands_for_its_interpolant():
    knots = line(6)
    model = fixed_model(knots, -torch.ones(6), HatBasis(knots), Bounded(lambda x: x[..., 0] ** 2), noise=1e-6)
    assert_close(model(line(51)).mode.detach(), torch.from_numpy(np.interp(line(51), knots, knots**2)))


def test_functions_that_are_not_additive_are_refused():
    x, basis = uniform(9, 3), HatBasis.uniform(unit_box(3), 4, blocks=[[0], [1]])
    for limit in (lambda x: x[..., 0] * x[..., 1], lambda x: x[..., 2]):
        with pytest.raises(ValueError, match=r"Bounded's lower\(x\) is not additive"):
            BasisGP(x, x[:, 0], basis, Bounded(limit))
    with pytest.raises(ValueError, match="The mean is not additive"):
        BasisGP(x, x[:, 0], basis, mean_module=gpytorch.means.LinearMean(3))(x)


@pytest.mark.parametrize("degree", [1, 3])
def test_equalities(degree):
    x, basis = line(20), BSplineBasis.uniform((0, 1), 12, degree=degree)
    shapes = [Increasing(), LinearInequality([0.33], [1], 0.1, 0.1), Bounded(0.8, 0.8, region=(1, 1))]
    assert_close(fixed_model(x, x, basis, shapes)([0.33, 1.0]).mode, torch.tensor([0.1, 0.8], dtype=torch.float64))
    assert fixed_model(x, x, basis, [Increasing(), Decreasing()])(x).mode.std() < 1e-9
    assert fixed_model(x, x**2, basis, [Convex(), Concave()])(x).mode.diff(n=2).abs().max() < 1e-9


def test_shapes_that_cannot_hold_are_reported():
    x = uniform(9, 2)
    for blocks in (None, [[0], [1]]):
        model = BasisGP(x, x[:, 0], HatBasis.uniform(unit_box(2), 4, blocks=blocks), [Bounded(0, 1), Slope(0, 2)])
        with pytest.raises(InfeasibleConstraintError, match="cannot all hold") as caught:
            model.eval()(x)
        assert caught.value.best_value > 0
    with pytest.raises(InfeasibleConstraintError, match="in no block"):
        BasisGP(x, x[:, 0], HatBasis.uniform(unit_box(2), 4, blocks=[[0]]), Slope(1, lower=0.1))


def test_a_positive_function_that_touches_zero():
    x, test_x = line(25), line(400).requires_grad_()
    mode = fitted(
        BasisGP(x, torch.sin(9 * x).clamp_min(0) + 0.03 * torch.randn(25), HatBasis.uniform((0, 1), 40), Bounded(0))
    )(test_x).mode
    assert 0 <= mode.min() < 1e-12
    assert torch.autograd.grad(mode.sum(), test_x)[0].isfinite().all()


def test_a_sum_of_thirty_inputs_is_non_negative_at_its_lowest_corner():
    model = sum_that_must_be_positive()
    along = model.block_modes(line(5).unsqueeze(-1).expand(5, 30))
    centre = model(torch.zeros(1, 30)).mode - along[0].sum()
    assert abs(centre + along.amin(0).sum()) < 1e-8


@torch.no_grad()
def test_some_inputs_rise_one_falls_and_a_block_of_two_is_free():
    model = mixed_directions()
    worst = [
        worst_violation(lambda x: model(x).mode, s, model.basis.domain)
        for s in (Increasing(0), Increasing(4), Decreasing(2), Increasing(1))
    ]
    assert max(worst[:3]) < 1e-8 < 0.3 < worst[3]


def test_many_rows_that_dip():
    x = 1 + 199_999 * uniform(25_000)
    y = x / 2e4 + torch.sin(x / 8e3) + 0.1 * torch.randn(25_000)
    model = fitted(BasisGP(x, y, HatBasis.uniform((1, 200_000), 80), Increasing()))
    assert model(line(5000, 1, 200_000)).mode.diff().min() > -1e-8
    assert (model(x).mode - y).std() < 0.45


@pytest.mark.parametrize("degree", [1, 3])
def test_option_prices(degree):
    strikes = line(171, 100, 2000)
    prices = 60 * torch.nn.functional.softplus((1550 - strikes) / 60)
    basis, shapes = (
        BSplineBasis.uniform((100, 2000), 40, degree=degree),
        [Convex(), Slope(lower=-1, upper=0), Bounded(0)],
    )
    mode = fitted(BasisGP(strikes, prices + torch.randn(171), basis, shapes))(strikes).mode
    slopes = mode.diff() / strikes.diff()
    assert slopes.min() > -1 - 1e-8 and slopes.max() < 1e-8 and slopes.diff().min() > -1e-8
    assert (mode - prices).std() < 0.5


def test_the_shape_holds_where_there_are_no_data():
    x = line(15, 0, 3)
    mode = fitted(BasisGP(x, torch.exp(-x), HatBasis.uniform((0, 10), 41), [Decreasing(), Convex()]))(
        line(500, 0, 10)
    ).mode
    assert mode.diff().max() < 1e-9 and mode.diff(n=2).min() > -1e-9


@torch.no_grad()
def test_a_tensor_basis_that_increases_in_one_input():
    x = uniform(600, 2)
    truth = (x[:, 0] > 0.5) * x[:, 0] + torch.sin(6 * x[:, 1])
    model = fitted(BasisGP(x, truth + 0.3 * torch.randn(600), HatBasis.uniform(unit_box(2), 12), Increasing(0)))
    assert worst_violation(lambda x: model(x).mode, Increasing(0), model.basis.domain) < 1e-8
    assert (model(x).mode - truth).std() < 0.15
