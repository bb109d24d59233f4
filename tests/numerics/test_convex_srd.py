"""`srd_convex_probability` against closed forms, the box estimator, plain draws and finite differences."""

import math

import pytest
import torch
from scipy import stats
from support import F64, normal
from torch.testing import assert_close

from gpytorch_constraints import srd_convex_probability, srd_probability
from gpytorch_constraints.numerics import convex_srd


def ball(radius):
    return lambda xi: xi.square().sum(-1) - radius**2


def leaves(*values):
    return [torch.as_tensor(value, dtype=F64).clone().requires_grad_() for value in values]


@pytest.mark.parametrize(
    ("size", "offset", "radius"), [(1, 0.5, 1), (1, 3, 1), (2, 1, 2), (5, 1, 3), (3, 2.5, 2), (20, 2, 5.5)]
)
def test_a_ball_is_the_non_central_chi_squared(size, offset, radius):
    direction = normal(size) / normal(size).norm()
    distance, reach = leaves(offset, radius)
    value = srd_convex_probability(ball(reach), distance * direction, torch.eye(size, dtype=F64))
    exact = stats.ncx2(size, offset**2)
    assert value.item() == pytest.approx(exact.cdf(radius**2), abs=2e-3 if size > 1 else 1e-9)
    by_distance, by_radius = torch.autograd.grad(value, [distance, reach])
    assert by_radius.item() == pytest.approx(2 * radius * exact.pdf(radius**2), rel=0.03)
    assert by_distance.item() == pytest.approx(-2 * offset * stats.ncx2.pdf(radius**2, size + 2, offset**2), rel=0.03)


BOXES = {
    "smooth sides": lambda xi, upper: torch.cat([xi - upper, -1.5 - xi], -1),
    "flat inside": lambda xi, upper: ((xi - upper).relu() + (-1.5 - xi).relu()).sum(-1),
}


@pytest.mark.parametrize("name", BOXES)
@pytest.mark.parametrize("first_mean", [0.2, 1.4])
def test_a_box_matches_the_box_estimator(name, first_mean):
    mean, root, upper = inputs = leaves([first_mean, 0, -0.3, 0.1], normal(4, 3) / 2, 1.0)
    found = srd_convex_probability(lambda xi: BOXES[name](xi, upper), mean, root, num_directions=3000, seed=4)
    expected = srd_probability(mean, root, -1.5, upper, num_directions=3000, seed=4)
    assert_close(found, expected, atol=1e-6, rtol=0)
    assert_close(torch.autograd.grad(found, inputs), torch.autograd.grad(expected, inputs), atol=1e-3, rtol=0)


def test_a_curved_set_matches_plain_draws():
    mean, root = normal(30) / 4, normal(30, 6, seed=1) / 3
    share = ((mean + normal(200_000, 6, seed=2) @ root.T).logsumexp(-1) <= 3.9).double().mean()
    assert_close(srd_convex_probability(lambda xi: xi.logsumexp(-1) - 3.9, mean, root), share, atol=4e-3, rtol=0)


@pytest.mark.parametrize("kept_entries", [0, 2**24])
def test_gradients_match_finite_differences(kept_entries, monkeypatch):
    monkeypatch.setattr(convex_srd, "_KEPT_ENTRIES", kept_entries)

    def probability(mean, root, weights):
        return srd_convex_probability(lambda xi: (weights * xi).cosh().sum(-1) - 6, mean, root, num_directions=64)

    assert torch.autograd.gradcheck(probability, leaves(normal(3) / 3, normal(3, 2), [1, 0.5, 2]), eps=1e-4, atol=1e-5)


def test_the_gradient_when_the_mean_lies_on_the_boundary():
    (mean,) = leaves([1.0, -1.0, 0.0])
    value = srd_convex_probability(lambda xi: xi.sum(-1), mean, torch.eye(3, dtype=F64))
    assert value.item() == pytest.approx(0.5, abs=1e-3)
    assert torch.autograd.grad(value, mean)[0].tolist() == pytest.approx([-1 / math.sqrt(6 * math.pi)] * 3, rel=0.03)


def test_sets_that_are_empty_everything_or_undefined_outside():
    mean, root = leaves([2.0, 2.0], torch.eye(2))
    for g, expected in ((lambda xi: xi.square().sum(-1) + 1, 0), (lambda xi: 0 * xi.sum(-1) - 1, 1)):
        value = srd_convex_probability(g, mean, root)
        assert value == expected and not torch.autograd.grad(value, mean)[0].any()
    assert srd_convex_probability(ball(3), mean, 0 * root) == 1
    value = srd_convex_probability(lambda xi: -xi[..., 0].clamp_min(0).log(), mean, root)
    assert value.item() == pytest.approx(stats.norm.cdf(1), abs=1e-3)
    assert torch.autograd.grad(value, mean)[0].tolist() == pytest.approx([stats.norm.pdf(1), 0], abs=2e-3)


def test_a_batch_of_mixed_rank_equals_its_members():
    mean, root, radius = normal(3, 4), normal(3, 4, 3), torch.tensor([2.0, 3.0, 4.0], dtype=F64)
    root[1, :, 2] = 0
    alone = [srd_convex_probability(ball(radius[i]), mean[i], root[i, :, : 2 if i == 1 else 3]) for i in range(3)]
    assert_close(srd_convex_probability(ball(radius), mean, root), torch.stack(alone))
    assert_close(srd_convex_probability(ball(radius), mean[0], root[0])[0], alone[0])


def test_units_dtypes_and_seeds():
    mean, root, state = normal(3), normal(3, 3), torch.get_rng_state()
    expected = srd_convex_probability(ball(3), mean.tolist(), root.numpy())
    for scale in (1e-6, 1e6):
        assert_close(srd_convex_probability(ball(3 * scale), mean * scale, root * scale), expected)
    matrix = torch.eye(3)
    assert_close(srd_convex_probability(lambda xi: ball(3)(xi @ matrix), mean.float(), root.float()), expected.float())
    assert srd_convex_probability(ball(3), mean, root, seed=1) != expected
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize(
    ("g", "options", "message"),
    [
        (1.0, {}, "expected a function"),
        (lambda xi: xi.square().sum() - 1, {}, "Reduce over the last dimension"),
        (lambda xi: xi.sum(-1) > 0, {}, "torch.bool"),
        (lambda xi: xi[..., 0].sqrt() - 1, {}, "NaN"),
        (lambda xi: 1 - xi.norm(dim=-1), {}, "not convex"),
        (ball(1), {"num_directions": 0}, "num_directions"),
    ],
)
def test_bad_input(g, options, message):
    with pytest.raises(ValueError, match=message):
        srd_convex_probability(g, torch.zeros(2), torch.eye(2), **options)


def test_an_empty_batch_is_refused():
    with pytest.raises(ValueError, match="at least one entry"):
        srd_convex_probability(lambda xi: xi.norm(dim=-1) - 1, torch.zeros(0, 2), torch.eye(2))
