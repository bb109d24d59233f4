"""The plots, read back from their Axes and compared with the models' own predictions."""

import functools
import io

import matplotlib
import matplotlib.pyplot as plt
import numpy as np
import pandas as pd
import pytest
import torch
from basis_support import fixed_model, line, unit_box
from botorch.models import MultiTaskGP, SingleTaskGP
from botorch.models.transforms import Normalize
from gpytorch.likelihoods import GaussianLikelihood
from numpy.testing import assert_allclose
from support import VariationalGP, make_gp, multitask_gp, uniform

from gpytorch_constraints import (
    BasisGP,
    Bounded,
    ChanceConstraint,
    Concave,
    HatBasis,
    Increasing,
    LinearInverseGP,
    correct_posterior,
    maxmod,
)
from gpytorch_constraints.plotting import plot_blocks, plot_maxmod, plot_posterior
from gpytorch_constraints.sklearn import ShapeConstrainedRegressor

matplotlib.use("Agg")
X = line(8, 0.05, 0.95).view(-1, 1)
Y = (6 * X[:, 0] - 3).sigmoid()
BASIS = HatBasis.uniform((0, 1), 8)


@pytest.fixture(autouse=True)
def figures(monkeypatch):
    monkeypatch.setattr(plt, "show", lambda *_, **__: pytest.fail("show() was called"))
    yield
    plt.close("all")


def marks(ax, label):
    return [artist for artist in ax.get_children() if artist.get_label() == label]


def curve(ax, label):
    (drawn,) = marks(ax, label)
    return torch.tensor(drawn.get_xydata()[:, :1]), drawn.get_xydata()[:, 1]


def band(collection):
    corners = pd.DataFrame(collection.get_paths()[0].vertices).groupby(0)[1]
    return corners.min().to_numpy(), corners.max().to_numpy()


def data(ax, label="data"):
    return np.asarray(marks(ax, label)[0].get_offsets())


def one_input(shapes=(), y=Y):
    return BasisGP(X, y, BASIS, shapes, num_draws=256)


def additive(terms, blocks, count=40, shapes=()):
    inputs = max(map(max, blocks)) + 1
    x, basis = uniform(count, inputs), HatBasis.uniform(unit_box(inputs), 3, blocks=blocks)
    return fixed_model(x, terms(x), basis, shapes, noise=1e-6, num_draws=256)


def assert_map_shows(ax, function):
    """Each filled contour's outline lies between its two levels, as `function` has them."""
    filled = ax.collections[0]
    spacing = filled.levels[1] - filled.levels[0]
    assert sum(len(path.vertices) > 0 for path in filled.get_paths()) > 4
    for lower, path in zip(filled.levels, filled.get_paths(), strict=False):
        assert (abs(function(*path.vertices.T) - lower - spacing / 2) < 0.6 * spacing).all()


@functools.cache
def search():
    x = uniform(40, 4)
    return maxmod(x, 2 * x[:, 0] * x[:, 2] + x[:, 3], Increasing(), domain=unit_box(4), progress=False)


@pytest.mark.parametrize("centre", [None, "mean"])
def test_a_curve_shows_the_posterior(centre):
    model = one_input([Increasing(), Bounded(0, 1)])
    ax = plot_posterior(model, centre=centre, coverage=0.8, num_draws=7)
    x, values = curve(ax, centre or "mode")
    with torch.no_grad():
        posterior = model.eval()(x)
        assert_allclose(values, posterior.mean if centre else posterior.mode)
        assert_allclose(band(marks(ax, "80% band")[0]), torch.stack(posterior.confidence_region(0.8)))
    assert_allclose(data(ax), np.c_[X, Y])
    assert np.isin(BASIS.knots[0], x).all()
    draws = np.array([drawn.get_ydata() for drawn in ax.lines if drawn.get_linewidth() < 1])
    assert len(np.unique(draws[:, 100])) == 7 and np.diff(draws).min() > -1e-9
    assert [set(limit.get_ydata()) for limit in marks(ax, "limit")] == [{0}, {1}]
    assert [text.get_text() for text in ax.get_legend().texts].count("limit") == 1


def test_limits_follow_their_functions_and_regions():
    shapes = [Bounded(upper=lambda x: 0.4 + x[:, 0], region=(-np.inf, 0.5)), Concave(region=(0.6, 1)), Bounded(-1e6)]
    ax = plot_posterior(one_input(shapes))
    x, limit = curve(ax, "limit")
    assert (x.min(), x.max()) == (0, 0.5)
    assert_allclose(limit, 0.4 + x[:, 0])
    (span,) = marks(ax, "concave")
    assert_allclose(span.get_bbox().intervalx, [0.6, 1])
    assert ax.get_ylim()[0] > -1


GAUSSIANS = {
    "exact": lambda: make_gp(X, Y),
    "chance": lambda: make_gp(X, Y, ChanceConstraint(Bounded(lower=0), domain=(0, 1))),
    "corrected": lambda: correct_posterior(make_gp(X, Y), ChanceConstraint(Bounded(lower=0), domain=(0, 1))),
    "variational": lambda: VariationalGP(X).double(),
    "inverse": lambda: LinearInverseGP(X, torch.ones(8, 8).tril(), Y.cumsum(0), GaussianLikelihood()),
}


@pytest.mark.parametrize("kind", GAUSSIANS)
def test_gaussian_models_show_their_mean_and_band(kind):
    model = GAUSSIANS[kind]()
    if kind == "variational":
        model(X)  # its first call draws its initial state
    ax = plot_posterior(model)
    x, mean = curve(ax, "mean")
    with torch.no_grad():
        normal = model.eval()(x)
        assert_allclose(mean, normal.mean, atol=1e-7)
        assert_allclose(band(marks(ax, "95% band")[0])[1], normal.mean + 1.959964 * normal.stddev, atol=1e-5)
    assert len(marks(ax, "limit")) == (kind in ("chance", "corrected"))
    assert len(marks(ax, "data")) == (kind not in ("variational", "inverse"))


def test_botorch_models_are_drawn_in_the_users_units():
    y = torch.stack([Y, 100 + 50 * Y], -1)
    model = SingleTaskGP(20 * X, y, input_transform=Normalize(1)).eval()
    ax = plot_posterior(model, output=1, shape_constraints=[Bounded(lower=100, output=1), Bounded(upper=120, output=0)])
    x, mean = curve(ax, "mean")
    assert_allclose(mean, model.posterior(x).mean[:, 1].detach())
    assert_allclose(data(ax), np.c_[20 * X, y[:, 1]])
    assert set(curve(ax, "limit")[1]) == {100}


def test_a_task_column_is_held_and_not_drawn():
    model = MultiTaskGP(torch.cat([X, torch.arange(8).view(-1, 1) % 2], -1), Y[:, None], task_feature=1)
    x, mean = curve(plot_posterior(model, at={1: 1}), "mean")
    assert_allclose(mean, model.posterior(x, output_indices=[1]).mean[:, 0].detach())


def test_one_task_and_one_member():
    model = multitask_gp(X, torch.stack([Y, -Y], -1))
    ax = plot_posterior(model, output=1)
    assert_allclose(data(ax)[:, 1], -Y)
    assert_allclose(curve(ax, "mean")[1], model.eval()(curve(ax, "mean")[0]).mean[:, 1].detach(), atol=1e-7)

    batch = one_input(Bounded(upper=torch.tensor([0.9, 1.5])), torch.stack([Y, 2 * Y]))
    ax = plot_posterior(batch, member=1)
    assert set(curve(ax, "limit")[1]) == {1.5}
    assert_allclose(curve(ax, "mode")[1], curve(plot_posterior(one_input(Bounded(upper=1.5), 2 * Y)), "mode")[1])
    with pytest.raises(ValueError, match=r"batch shape \(2,\).*member=\(0,\)"):
        plot_posterior(batch)


@pytest.mark.parametrize("make", [lambda: one_input(Increasing()), GAUSSIANS["chance"], GAUSSIANS["variational"]])
def test_it_leaves_no_trace_and_repeats_itself(make):
    model = make().train()
    next(model.children()).eval()
    modes, generator = [module.training for module in model.modules()], torch.get_rng_state()
    first = curve(plot_posterior(model), "draws")[1]
    assert [module.training for module in model.modules()] == modes
    assert torch.equal(torch.get_rng_state(), generator)
    assert_allclose(curve(plot_posterior(model), "draws")[1], first)
    assert not np.allclose(curve(plot_posterior(model, seed=1), "draws")[1], first)


def test_two_inputs_give_a_map_or_a_surface():
    model = additive(lambda x: x[:, 0] + 3 * x[:, 0] * x[:, 2], [[0, 2]], shapes=Bounded(upper=5))
    ax = plot_posterior(model)
    assert (ax.get_xlabel(), ax.get_ylabel()) == ("x0", "x2")
    assert_map_shows(ax, lambda a, b: a + 3 * a * b)
    assert_allclose(data(ax), model.train_inputs[0][:, [0, 2]])
    ax.figure.savefig(io.BytesIO())

    solid = plt.figure().add_subplot(projection="3d")
    assert plot_posterior(model, ax=solid) is solid
    assert {text.get_text() for text in solid.get_legend().texts} == {"mode", "95% band", "data", "limit"}


def test_a_map_marks_regions_and_where_a_limit_binds():
    shapes = [Bounded(lower=0), Increasing(0, region=[[0.5, 0], [1, 0.5]])]
    ax = plot_posterior(additive(lambda x: (2 * x[:, 0] - 1).relu() - 0.1, [[0, 1]], shapes=shapes))
    assert_allclose(marks(ax, "increasing in x0")[0].get_bbox().get_points(), [[0.5, 0], [1, 0.5]])
    (hatched,) = [mark for mark in ax.collections if getattr(mark, "hatches", None) == ["///"]]
    assert hatched.get_paths()[0].vertices[:, 0].max() == pytest.approx(0.5, abs=0.03)


def test_more_inputs_give_slices_with_the_data_moved_onto_them():
    model = additive(lambda x: x[:, 0] + 0.1 * x[:, 1] + 3 * x[:, 3], [[0], [1], [3]])
    axes = plot_posterior(model, at={"d": 0.5, 0: 0.0}, names=list("abcd"))
    assert [ax.get_xlabel() for ax in axes] == ["a", "b", "d"]
    for x, y in curve(axes[1], "mode"), data(axes[1], "data, moved to the slice").T:
        assert_allclose(y, 1.5 + 0.1 * np.ravel(x), atol=1e-3)
    assert plot_posterior(model, ax=plt.subplots()[1]).get_xlabel() == "x3"
    assert [ax.get_xlabel() for ax in plot_posterior(model, ax=plt.subplots(2)[1], dim=[1, 0])] == ["x1", "x0"]
    assert_map_shows(plot_posterior(model, dim=(3, 0), at=[0, 1, 0, 0]), lambda d, a: a + 0.1 + 3 * d)


def test_a_slice_shows_only_the_limits_that_it_passes_through():
    model = additive(lambda x: x.sum(-1), [[0, 1]], shapes=Bounded(upper=2.1, region=[[0, 0.5], [1, 1]]))
    assert [len(marks(plot_posterior(model, dim=0, at={1: value}), "limit")) for value in (0.2, 0.8)] == [0, 1]


def test_blocks_are_the_centred_terms():
    model = additive(lambda x: 2 * x[:, 0] * x[:, 2] + 3 * x[:, 1], [[0, 2], [1]], shapes=Increasing())
    pair, single = plot_blocks(model)
    assert (pair.get_title(), single.get_title()) == ("f(x0, x2)", "f(x1)")
    assert_map_shows(pair, lambda a, b: 2 * a * b - 0.5)
    x, values = single.lines[0].get_data()
    assert_allclose(values, 3 * x - 1.5, atol=1e-3)
    assert_allclose(band(single.collections[0]), [values, values], atol=5e-3)
    assert plot_blocks(model, ax=plt.subplots()[1]).get_title() == "f(x1)"
    assert plot_blocks(model, blocks=0).get_title() == "f(x0, x2)"


def test_a_large_block_is_a_slice():
    ax = plot_blocks(additive(lambda x: 4 * x.prod(-1), [[0, 1, 2]], count=200), at={2: 0.75})
    assert ax.get_title() == "f(x0, x1, x2 = 0.75)"
    assert_map_shows(ax, lambda a, b: 3 * a * b - 0.5)


def test_a_search():
    result = search()
    ax = plot_maxmod(result, names=list("abcd"))
    assert_allclose(ax.lines[0].get_ydata(), [step.training_error for step in result.history])
    assert [bar.get_height() for bar in ax.figure.axes[1].patches] == [step.num_functions for step in result.history]
    named = [step.label.split(" at ")[0].translate(str.maketrans("0123", "abcd")) for step in result.history]
    assert [label.get_text() for label in ax.get_xticklabels()] == named
    evidence = plot_maxmod(result.history, quantity="evidence").lines[0].get_ydata()
    assert_allclose(evidence, [step.evidence for step in result.history])
    assert (len(plot_posterior(result)), len(plot_blocks(result))) == (3, 2)


@pytest.mark.filterwarnings("error")
def test_a_regressor_is_drawn_in_its_own_inputs_and_names():
    table = pd.DataFrame({"area": (5 * uniform(30)).exp().numpy(), "flat": 1.0})
    regressor = ShapeConstrainedRegressor([Increasing("area"), Bounded(lower=0)]).fit(table, np.log(table.area))
    generator = np.random.get_state()[1:3]
    ax = plot_posterior(regressor)
    x, values = curve(ax, "mode")
    grid = pd.DataFrame({"area": x[:, 0].numpy(), "flat": 1.0})
    assert ax.get_xlabel() == "area (increasing)"
    assert_allclose(values, regressor.predict(grid))
    assert_allclose(band(marks(ax, "95% band")[0]), regressor.predict_interval(grid, noise=False))
    assert_allclose(plot_blocks(regressor).lines[0].get_ydata(), values - values.mean(), atol=0.02)
    np.testing.assert_equal(np.random.get_state()[1:3], generator)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dim": 1}, "dim names input 1"),
        ({"dim": "age"}, "dim names 'age'"),
        ({"dim": [0, 0]}, "several different ones"),
        ({"at": [0, 0]}, "at has 2 value"),
        ({"domain": (0, 2)}, "outside the basis's domain"),
        ({"domain": (1, 1)}, "takes only the value 1"),
        ({"coverage": 95}, "between 0 and 1"),
        ({"centre": "median"}, "expected 'mode' or 'mean'"),
        ({"output": 1}, "from 0 to 0"),
        ({"member": 0}, "leave it out"),
        ({"names": ["a", "b"]}, "names has 2 entries"),
        ({"ax": "left"}, "expected a matplotlib Axes"),
    ],
)
def test_bad_options_are_named_and_change_nothing(options, message):
    model = one_input()
    with pytest.raises(ValueError, match=message):
        plot_posterior(model, **options)
    assert model.training


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: plot_posterior("model"), "model is a str"),
        (lambda: plot_posterior(ShapeConstrainedRegressor()), "not fitted"),
        (lambda: plot_posterior(search(), dim=[0, 2, 3], ax=plt.subplots()[1]), "3 panels"),
        (lambda: plot_blocks(make_gp(X, Y)), "not a sum of blocks"),
        (lambda: plot_blocks(one_input(), blocks=[1]), "positions from 0 to 0"),
        (lambda: plot_maxmod(one_input()), "expected what maxmod returned"),
        (lambda: plot_maxmod(search(), quantity="q2"), "expected one of"),
    ],
)
def test_the_wrong_thing_to_draw_is_named(call, message):
    with pytest.raises(ValueError, match=message):
        call()


def test_many_rows_are_sampled_and_the_legend_says_so():
    x = uniform(5000)
    shown = data(plot_posterior(BasisGP(x, x.square(), BASIS), num_draws=0), "data (1,000 of 5,000)")
    assert len(np.unique(shown[:, 0])) == 1000 and abs(shown[:, 0].mean() - 0.5) < 0.03
    assert_allclose(shown[:, 1], shown[:, 0] ** 2)


def test_a_pandas_row_holds_the_inputs_by_name():
    model = additive(lambda x: x[:, 0] + 3 * x[:, 1], [[0], [1]])
    ax = plot_posterior(model, dim=torch.tensor(0), names=["a", "b"], at=pd.Series({"b": 0.9, "a": 0.1}))
    x, mode = curve(ax, "mode")
    assert_allclose(mode, x[:, 0] + 2.7, atol=1e-2)


def test_curves_beside_a_map_share_their_scale():
    model = additive(lambda x: x[:, 0] * x[:, 1] + x[:, 2], [[0, 1], [2], [3]])
    _, strong, inert = plot_blocks(model, blocks=np.arange(3))
    assert inert.get_ylim() == strong.get_ylim() and inert.get_ylim()[1] > 0.45
