import io

import numpy as np
import pytest
import torch
from basis_support import line, uniform, unit_box, worst_violation
from scipy.stats import qmc

from gpytorch_constraints import (
    BasisGP,
    Bounded,
    BSplineBasis,
    Decreasing,
    HatBasis,
    Increasing,
    InfeasibleConstraintError,
    LinearInequality,
    Slope,
    maxmod,
)
from gpytorch_constraints.basis.features import spline_values
from gpytorch_constraints.basis.maxmod.distance import Spline, mean_square_difference
from gpytorch_constraints.basis.maxmod.search import Search


def search(x, y, shapes=(), **options):
    return maxmod(x, y, shapes, domain=unit_box(x.shape[-1]), progress=False, **options)


def q2(model, function):
    x = uniform(2000, len(model.basis.knots))
    return float(1 - (model(x).mode.detach() - function(x)).square().mean() / function(x).var())


def six_inputs(x):
    return 2 * x[:, 0] * x[:, 2] + torch.sin(x[:, 1] * x[:, 3]) + torch.atan(3 * x[:, 4] + 5 * x[:, 5])


def test_it_finds_six_inputs_among_twenty_six_from_forty_two_rows():
    designs = [torch.from_numpy(qmc.LatinHypercube(26, seed=seed).random(42)) for seed in range(10)]
    models = [search(x, six_inputs(x), Increasing()).model for x in designs]
    assert sum(model.basis.blocks == [[0, 2], [1, 3], [4, 5]] for model in models) >= 9
    assert np.median([q2(model, six_inputs) for model in models]) > 0.998


def test_noise_a_block_of_three_and_a_decreasing_input():
    def function(x):
        return 3 * x[:, 0] * x[:, 3] * x[:, 5] + torch.exp(-3 * x[:, 1]) + torch.sin(2 * x[:, 2] + x[:, 7])

    x, shapes = uniform(120, 12), [Increasing(0), Decreasing(1), Bounded(lower=0.6)]
    model = search(x, function(x) + 0.05 * torch.randn(120), shapes).model
    assert model.basis.blocks == [[0, 3, 5], [1], [2, 7]] and not model.training
    with torch.no_grad():
        assert all(worst_violation(lambda x: model(x).mode, shape, model.basis.domain) < 1e-8 for shape in shapes)


@pytest.mark.parametrize("term", [lambda x: x - 0.5, lambda x: torch.cos(2 * torch.pi * x)])
def test_an_interaction_without_main_effects(term):
    x = uniform(120, 15)
    assert search(x, term(x[:, 1]) * term(x[:, 9])).model.basis.blocks == [[1, 9]]


@pytest.mark.parametrize("shapes", [(), [Increasing(), Bounded(0)]])
def test_pure_noise_gives_a_constant(shapes):
    x, y = uniform(60, 8), 3 + torch.randn(60, dtype=torch.float64)
    model = search(x, y, shapes).model
    assert model.basis.blocks == [] and model.block_modes(x).shape == (60, 0)
    assert (model(x).mode - y.mean()).abs().max() < 0.05 and 0.06 < model(x).stddev.mean() < 0.2


def test_an_effect_that_the_shape_forbids_is_left_out():
    x = uniform(50, 3)
    assert search(x, x[:, 0] - x[:, 1], Increasing()).model.basis.blocks == [[0]]


def test_additive_and_single_block_searches():
    x = uniform(80, 6)
    y = x[:, 0] * x[:, 2] + x[:, 4] ** 2
    assert search(x, y, Increasing(), max_block_size=1).model.basis.blocks == [[0], [2], [4]]
    assert search(x, y, Increasing(), single_block=True).model.basis.blocks == [[0, 2, 4]]


def test_a_knot_goes_to_the_kink_in_the_users_units():
    x = line(80, 100, 200)
    result = maxmod(x.float(), 1e-6 * (x - 137).clamp_min(0).float(), progress=False)
    assert min(abs(step.knot - 137) for step in result.history if step.knot) < 0.5
    assert result.model(x).mode.dtype == torch.float32


def test_the_shapes_can_call_for_structure():
    x = uniform(40, 4)
    shapes = [Slope(1, lower=0.1), Bounded(lower=lambda x: x[..., 2] * x[..., 3] - 2)]
    assert search(x, x[:, 0], shapes).model.basis.blocks == [[0], [1], [2, 3]]
    with pytest.raises(InfeasibleConstraintError):
        search(x, x[:, 0], [Bounded(0, 1), LinearInequality(x[:1], [1], lower=2)])


def test_binary_constant_and_repeated_columns():
    x = uniform(60, 4)
    x[:, 1], x[:, 2], x[:, 3] = x[:, 1].round(), 7.0, x[:, 0]
    model = maxmod(x, x[:, 0] + x[:, 1], Increasing(), progress=False).model
    assert model.basis.blocks in ([[0], [1]], [[1], [3]])


def test_the_history_is_a_table_and_the_model_reloads():
    x = uniform(60, 7)
    result, buffer = search(x, six_inputs(x), Increasing()), io.BytesIO()
    lines, last = str(result.history).splitlines(), result.history[-1]
    assert lines[0].split()[:3] == ["step", "move", "criterion"] and len(lines) == len(result.history) + 1
    assert last.basis == result.model.basis and last.num_functions == result.model.basis.num_functions
    torch.save(result.model.state_dict(), buffer)
    loaded = BasisGP.from_state_dict(torch.load(io.BytesIO(buffer.getvalue()), weights_only=True))
    assert torch.equal(loaded(x).mode, result.model(x).mode)


def test_an_interrupted_search_keeps_its_best_model(monkeypatch):
    def advance(self, advance=Search.advance):
        if len(self.history()) > 3:
            raise KeyboardInterrupt
        return advance(self)

    monkeypatch.setattr(Search, "advance", advance)
    x = uniform(60, 7)
    result = search(x, six_inputs(x), Increasing())
    assert result.interrupted and result.model.basis == result.history[-1].basis and q2(result.model, six_inputs) > 0.5


def test_l2mod_matches_quadrature():
    knots = [[0, 0.5, 2], [1, 1.5, 3], [-1, 0, 1], [0, 1]]
    bases = (
        HatBasis(knots, blocks=[[2, 0], [1]]),
        BSplineBasis([[0, 1, 2], [1, 3], [-1, 0.5, 1], [0, 1]], blocks=[[0, 1, 2], [3]]),
    )
    nodes, weights = map(torch.from_numpy, np.polynomial.legendre.leggauss(4))
    rules = []
    for start, end in bases[0].domain.T.tolist():
        edges = line(5, start, end)[:-1, None]
        rules.append(((edges + (nodes + 1) * (end - start) / 8).flatten(), weights.repeat(4) / 8))
    x, weights = (torch.cartesian_prod(*parts) for parts in zip(*rules, strict=True))
    splines = [(basis, torch.randn(basis.num_functions, dtype=torch.float64)) for basis in bases]
    first, second = (spline_values(basis._on(x.device), x, coefficients) for basis, coefficients in splines)
    expected = float((first - second).square() @ weights.prod(-1))
    assert mean_square_difference(*(Spline.of(*spline) for spline in splines)) == pytest.approx(expected, rel=1e-12)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"train_y": torch.zeros(2, 9)}, "call maxmod for each"),
        ({"domain": (0, 1)}, "expected 2 x 2"),
        ({"domain": [[0, 0], [0.1, 0.1]]}, "outside"),
        ({"max_block_size": 0}, "max_block_size"),
        ({"alpha": -1}, "alpha"),
        ({"shape_constraints": Increasing(2)}, "dim=2"),
    ],
)
def test_bad_input_is_named(change, message):
    with pytest.raises(ValueError, match=message):
        maxmod(**{"train_x": uniform(9, 2), "train_y": line(9), **change})


def test_many_rows_reveal_effects_that_a_subset_hides():
    def function(x):
        return torch.tanh(4 * x[:, 0]) + 0.06 * x[:, 3] + 0.25 * (x[:, 4] - 0.5) * (x[:, 6] - 0.5)

    x = uniform(60_000, 8)
    y, order = function(x) + 0.3 * torch.randn(60_000), torch.randperm(60_000)
    model, shuffled = search(x, y, Increasing(0)).model, search(x[order], y[order], Increasing(0)).model
    assert model.basis.blocks == [[0], [3], [4, 6]] and q2(model, function) > 0.998
    assert len(model.train_targets) == 60_000
    torch.testing.assert_close(shuffled(x[:50]).mode, model(x[:50]).mode, atol=1e-6, rtol=0)


def test_an_event_too_rare_for_the_first_subset_is_found():
    x = uniform(30_000, 3)
    x[:, 1] = torch.arange(30_000) < 4
    model = search(x, x[:, 1], Bounded(0)).model
    assert model.basis.blocks == [[1]]
    torch.testing.assert_close(model(x[:8]).mode, x[:8, 1], atol=1e-3, rtol=0)
