import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.base import clone
from sklearn.model_selection import cross_val_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils.estimator_checks import parametrize_with_checks

from gpytorch_constraints import Bounded, Concave, Decreasing, Increasing, InfeasibleConstraintError, Slope
from gpytorch_constraints.sklearn import ShapeConstrainedRegressor


@parametrize_with_checks([ShapeConstrainedRegressor()])
def test_estimator_checks(estimator, check):
    check(estimator)


def table(rows, seed=0):
    """A skewed, a binary, a constant, a tied and an ordinary column."""
    rng = np.random.default_rng(seed)
    X = pd.DataFrame(
        {
            "age": rng.lognormal(3, 1.2, rows),
            "flag": rng.integers(2, size=rows),
            "same": 4,
            "grade": rng.integers(1, 5, rows),
            "load": rng.random(rows),
        }
    )
    truth = np.log(X.age) + X.flag - 2 * X.load**2 + 3
    return X, truth + 0.2 * rng.normal(size=rows), truth


@pytest.fixture(scope="module")
def regressor():
    return ShapeConstrainedRegressor([Increasing(["age", 1]), Decreasing("load"), Bounded(0, 10)]).fit(*table(100)[:2])


def test_a_table_as_people_bring_it(regressor):
    (X, y, truth), covered = table(1000, seed=9), []
    for fit in (regressor, *(clone(regressor).fit(*table(100, seed)[:2]) for seed in (1, 2))):
        assert (fit.predict(X) - truth)[X.age.between(*fit.domain_[:, 0])].std() < 0.15
        lower, upper = fit.predict_interval(X)
        covered.append(((lower <= y) & (y <= upper)).mean())
    assert 0.9 < np.mean(covered) < 0.99
    assert np.array_equal(pickle.loads(pickle.dumps(regressor)).predict(X), regressor.predict(X))


def test_the_shapes_hold_far_beyond_the_domain(regressor):
    X = table(1)[0].loc[[0] * 300].assign(age=np.geomspace(1e-3, 1e6, 300), load=np.linspace(3, -3, 300))
    state = torch.get_rng_state()
    (mode, sd), draws = regressor.predict(X, return_std=True), regressor.sample_y(X, 7, random_state=1)
    curves = np.c_[mode, draws]
    assert np.diff(curves, axis=0).min() > -1e-8 and curves.min() >= 0 and curves.max() <= 10
    assert draws.shape == (300, 7) and sd.min() > 0 and sd.max() < 1
    assert np.array_equal(draws, regressor.sample_y(X, 7, random_state=1)) and torch.equal(state, torch.get_rng_state())


def test_an_interaction_of_all_inputs_gets_one_block():
    X, test = np.random.default_rng(0).random((2, 100, 4))
    fit = ShapeConstrainedRegressor(Increasing(), domain=[[0] * 4, [1] * 4]).fit(X, np.sqrt((X + 0.2).prod(-1)))
    assert fit.model_.basis.blocks == [[0, 1, 2, 3]]
    assert abs(fit.predict(test) - np.sqrt((test + 0.2).prod(-1))).mean() < 0.002


def test_few_inputs_among_many_and_many_rows():
    X, test = np.random.default_rng(0).random((2, 1500, 25))
    fit = ShapeConstrainedRegressor().fit(X, 4 * X[:, 3] * X[:, 20] + np.sin(6 * X[:, 7]))
    assert abs(fit.predict(test) - 4 * test[:, 3] * test[:, 20] - np.sin(6 * test[:, 7])).mean() < 0.01


def test_curvature_and_slope_are_in_the_users_units_for_a_skewed_input():
    X, y, _ = table(80)
    fit = ShapeConstrainedRegressor([Concave(), Slope(lower=0, upper=0.1)]).fit(X[["age"]], y)
    ages = pd.DataFrame({"age": np.linspace(*fit.domain_[:, 0], 400)})
    slopes = np.diff(fit.predict(ages)) / np.diff(ages.age)
    assert np.diff(slopes).max() < 1e-9 and slopes.max() == pytest.approx(0.1)


def test_a_limit_that_varies_sharply_is_followed():
    def bump(x):
        return torch.exp(-(((x[..., 1] - 0.43) / 0.05) ** 2))

    X, test = np.random.default_rng(0).random((2, 200, 3))
    fit = ShapeConstrainedRegressor(Bounded(lower=bump), domain=[[0] * 3, [1] * 3]).fit(X, 0.3 * X[:, 0])
    assert (fit.predict(test) - bump(torch.from_numpy(test)).numpy()).min() > -2e-3


def test_the_default_domain_reaches_the_shapes_and_a_peak_gets_a_knot():
    x = np.linspace(0.2, 0.9, 30)[:, None]
    shapes = [Increasing(region=(0, 0.5)), Decreasing(region=(0.5, 1)), Bounded(0, 0, region=(0, 0))]
    with torch.inference_mode():
        fit = ShapeConstrainedRegressor(shapes).fit(x, np.sin(np.pi * x[:, 0]))
    assert fit.predict([[0], [0.5]]) == pytest.approx([0, 1], abs=1e-3) and 0.5 in fit.model_.basis.knots[0]


def test_intervals_cover_a_target_that_the_shapes_keep_the_model_from():
    X, test = np.random.default_rng(0).random((2, 60, 2))
    fit = ShapeConstrainedRegressor([Increasing(), Concave([0, 1])]).fit(X, X.prod(-1) ** 2)
    lower, upper = fit.predict_interval(test)
    assert ((lower <= test.prod(-1) ** 2) & (test.prod(-1) ** 2 <= upper)).mean() > 0.8


def test_pipelines_and_cross_validation():
    X, y, _ = table(90)
    pipeline = make_pipeline(StandardScaler(), ShapeConstrainedRegressor([Increasing(0), Decreasing(1)]))
    assert cross_val_score(pipeline, X[["age", "load"]], y - X.flag, cv=3).min() > 0.85


def test_bad_input_is_named():
    X, y, _ = table(20)
    with pytest.raises(ValueError, match="its columns are"):
        ShapeConstrainedRegressor(Increasing("years")).fit(X, y)
    with pytest.raises(ValueError, match="pass a DataFrame"):
        ShapeConstrainedRegressor(Increasing("age")).fit(X.to_numpy(), y)
    with pytest.raises(ValueError, match="from 0 to 4"):
        ShapeConstrainedRegressor(Increasing(5)).fit(X, y)
    with pytest.raises(ValueError, match="outside the domain"):
        ShapeConstrainedRegressor(domain=(0, 0.5)).fit(X[["load"]], y)
    with pytest.raises(InfeasibleConstraintError):
        ShapeConstrainedRegressor([Bounded(0, 1), Slope(lower=9)]).fit(X[["load"]], y)


def test_the_rows_that_choose_the_structure_do_not_depend_on_order_or_units():
    rng = np.random.default_rng(0)
    X, order = rng.random((700, 2)), rng.permutation(700)
    y = np.tanh(5 * X[:, 0] * X[:, 1]) + 0.1 * rng.standard_normal(700)
    first = ShapeConstrainedRegressor(Increasing()).fit(X, y).predict(X)
    second = ShapeConstrainedRegressor(Increasing()).fit(1e3 * X[order] - 7, 1e-3 * y[order]).predict(1e3 * X - 7)
    np.testing.assert_allclose(1e3 * second, first, atol=1e-5)


def test_results_are_float32_for_float32_inputs():
    X = np.linspace(0, 1, 20, dtype=np.float32)[:, None]
    regressor = ShapeConstrainedRegressor(Increasing()).fit(X, X[:, 0] ** 2)
    results = [*regressor.predict(X, return_std=True), *regressor.predict_interval(X), regressor.sample_y(X)]
    assert {part.dtype for part in results} == {np.dtype(np.float32)}
    np.testing.assert_allclose(results[0], regressor.predict(X.astype(np.float64)), atol=1e-7)
