"""The sampler against rejection sampling and closed forms."""

import math

import pytest
import torch
from scipy import stats
from support import grid, normal
from test_devices import only_the_inputs_device
from torch.testing import assert_close

from gpytorch_constraints import QPLayer
from gpytorch_constraints.errors import ConvergenceError
from gpytorch_constraints.numerics.truncated import sampler as sampler_module
from gpytorch_constraints.numerics.truncated.mixing import correlation, is_drifting
from gpytorch_constraints.numerics.truncated.sampler import TruncatedNormal
from gpytorch_constraints.numerics.truncated.walls import Walls

TOLERANCE = 1e-10


def double(values):
    return torch.as_tensor(values, dtype=torch.float64)


def eye(size):
    return torch.eye(size, dtype=torch.float64)


def truncated(rows, limits, mode=None, bound=None, term=None, **options):
    rows, limits = double(rows), torch.atleast_2d(double(limits))
    members, (count, dim) = len(limits), rows.shape[-2:]
    if mode is None:
        mode = QPLayer()(eye(dim), rows.new_zeros(dim), rows, limits)
    plain = torch.full((count,), -1)
    tolerance = rows.new_full((members, 1), TOLERANCE)
    labels = (plain, plain) if bound is None else (bound, term)
    walls = Walls(rows.expand(members, -1, -1), limits, tolerance, *labels)
    outputs = eye(dim).expand(members, -1, -1)
    return TruncatedNormal(walls, outputs, double(mode).expand(members, -1), **{"seed": 0, **options})


def assert_same_distribution(draws, reference):
    """Means, variances and 10% and 90% quantiles, to 4.5 standard errors at an effective third of the draws."""
    error = 4.5 * math.sqrt(3 / len(draws) + 1 / len(reference))
    sd, mean = torch.std_mean(reference, 0)
    draws, reference = (draws - mean) / sd, (reference - mean) / sd
    assert draws.mean(0).abs().max() < error
    assert ((draws.square().mean(0) - 1).abs() < error * reference.square().std(0)).all()
    for level in (0.1, 0.9):
        assert ((draws < reference.quantile(level, 0)).double().mean(0) - level).abs().max() < 0.3 * error


@pytest.mark.parametrize(("lower", "upper"), [(0, math.inf), (-1, 0.5), (3, 3.001), (8, math.inf), (-math.inf, 4)])
def test_one_dimension_matches_the_closed_form(lower, upper):
    draws = truncated([[-2.0], [0.5]], [-2 * lower, upper / 2], num_draws=40_000).draws()[0]
    assert_same_distribution(draws, double(stats.truncnorm.rvs(lower, upper, size=(200_000, 1), random_state=0)))


@pytest.mark.parametrize("distance", [1e2, 1e4, 1e6])
def test_a_far_tail_is_exponential(distance):
    draws = truncated([[-0.6, -0.8]], [-distance], num_draws=20_000).draws()[0]
    values = torch.stack([(draws @ double([0.6, 0.8]) - distance) * distance, draws @ double([0.8, -0.6])], -1)
    reference = normal(100_000, 3)
    assert_same_distribution(values, torch.stack([reference[:, 1:].square().sum(-1) / 2, reference[:, 0]], -1))


def test_members_with_redundant_rows_match_rejection():
    rows, limits = normal(3, 7, 4), normal(3, 7, seed=1).abs() - 0.2
    rows = torch.cat([rows, 1e6 * rows[:, :2], rows[:, :1] + rows[:, 1:2], torch.zeros_like(rows[:, :1])], 1)
    limits = torch.cat([limits, 1e6 * limits[:, :2], limits[:, :2].sum(1, keepdim=True), 0 * limits[:, :1]], 1)
    limits[1, 2:5] = limits[2] = math.inf
    proposals = normal(1_000_000, 4, seed=2)
    sampler = truncated(rows, limits, num_draws=20_000)
    for own_rows, own_limits, *found in zip(rows, limits, sampler.draws(), sampler.sample(20_000), strict=True):
        for draws in found:
            assert (draws @ own_rows.T <= own_limits + TOLERANCE).all()
            assert_same_distribution(draws, proposals[(proposals @ own_rows.T <= own_limits).all(-1)])


def test_hundreds_of_nearly_parallel_rows_match_rejection():
    x = grid(200).view(-1, 1)
    root = torch.linalg.cholesky((-((x - x.T) ** 2) / 0.18).exp() + 1e-10 * eye(200))
    values = truncated(-root, 0 * x.T + 0.1, num_draws=10_000).draws()[0] @ root.T
    reference = normal(60_000, 200) @ root.T
    assert values.min() >= -0.1 - TOLERANCE
    assert_same_distribution(values[:, ::20], reference[reference.amin(-1) >= -0.1, ::20])


def test_long_ordered_vectors_are_sorted_normals():
    draws = truncated(-eye(200).diff(dim=0), torch.zeros(10, 199), torch.zeros(200)).sample(200).flatten(0, 1)
    assert draws.diff().min() >= -TOLERANCE
    assert_same_distribution(draws, normal(20_000, 200).sort().values)


@pytest.mark.parametrize("closing", [[[1, -1, 0, 0], [0, 1, -1, 0]], [[1, 0, -1, 0]]], ids=["explicit", "implicit"])
def test_equalities_condition_the_gaussian(closing):
    rows = torch.cat([-eye(4).diff(dim=0), -double(closing)])
    draws = truncated(rows, torch.zeros(len(rows)), torch.zeros(4), num_draws=20_000).draws()[0]
    assert draws[:, :3].diff().abs().max() <= 2 * TOLERANCE
    reference = normal(200_000, 2) * double([3**-0.5, 1])
    assert_same_distribution(draws[:, 2:], reference[reference[:, 0] <= reference[:, 1]])


def test_bounds_on_a_sum_match_rejection():
    root = eye(9) + 0.3 * normal(9, 9)
    upper, lower = double([1.5, 100, math.inf]), double([-3.5, -1, -2])
    rows, term = torch.cat([root, root[:1] - root[1:2], -root]), torch.arange(9) // 3
    limits = torch.cat([upper[:, None].expand(3, 9), 0 * upper[:1].expand(3, 1), -lower[:, None].expand(3, 9)], 1) / 3
    bound, term = torch.tensor([4] * 9 + [-1] + [0] * 9), torch.cat([term, term[:1], term])
    found = truncated(rows, limits, torch.zeros(9), bound, term, num_draws=12_000).draws() @ root.T
    proposals = normal(1_000_000, 9, seed=1) @ root.T

    def summaries(values):
        blocks = values.view(-1, 3, 3)
        extremes = blocks.amax(-1).sum(-1), blocks.amin(-1).sum(-1), values[:, 0] - values[:, 1]
        return torch.cat([torch.stack(extremes, -1), values], -1)

    reference = summaries(proposals)
    for values, most, least in zip(map(summaries, found), upper, lower, strict=True):
        sign, limit = double([1, -1, 1]), double([most, -least, 0])
        assert (values[:, :3] * sign <= limit + TOLERANCE).all()
        assert_same_distribution(values, reference[(reference[:, :3] * sign <= limit).all(-1)])


@pytest.mark.parametrize("limit", [-60.0, -3e5])
def test_a_bound_on_thirty_terms_matches_a_closed_form(limit):
    """Each term is `|u_t| + w_t`, so given `u`, the sum of the `w` is a truncated normal."""
    rows, term = torch.cat([torch.cat([sign * eye(30), eye(30)], 1) for sign in (1, -1)]), torch.arange(60) % 30
    mode = torch.cat([torch.zeros(30), double([limit / 30] * 30)])
    u, w = truncated(rows, [limit / 30] * 60, mode, 0 * term, term, num_draws=3000).draws()[0].chunk(2, -1)
    ceiling = (limit - u.abs().sum(-1)) / math.sqrt(30)
    level = (torch.special.log_ndtr(w.sum(-1) / math.sqrt(30)) - torch.special.log_ndtr(ceiling)).exp()
    assert_same_distribution(level.unsqueeze(-1), grid(10_000).view(-1, 1))


def test_no_rows_leave_the_standard_normal():
    draws = truncated(torch.zeros(0, 3), torch.zeros(0), torch.zeros(3)).draws()
    assert draws.shape == (1, 4096, 3)
    assert_same_distribution(draws[0], normal(100_000, 3))


def test_draws_follow_the_seed_and_samples_the_global_generator():
    first, second, third = (truncated(-eye(3), [0, 1, -1], seed=seed) for seed in (1, 1, 2))
    state = torch.get_rng_state()
    draws = first.draws()
    assert torch.equal(state, torch.get_rng_state())
    sample = second.sample(5)
    assert torch.equal(draws, second.draws()) and not torch.equal(draws, third.draws())
    assert not torch.equal(sample, second.sample(5))
    torch.set_rng_state(state)
    assert torch.equal(sample, first.sample(5))
    assert first.sample(0).shape == (1, 0, 3)


def test_single_samples_are_nearly_independent():
    sampler = truncated(-eye(2), [-3, 0])
    draws = torch.cat([sampler.sample(1)[0] for _ in range(600)])
    assert_same_distribution(draws, double(stats.truncnorm.rvs([3, 0], math.inf, size=(50_000, 2), random_state=0)))


def test_draws_can_enter_a_graph():
    sampler = truncated(-eye(2).requires_grad_(), [0, 0])
    with torch.inference_mode():
        sampler.draws()
    for draws in (sampler.draws(), sampler.sample(3)):
        weight = double(1.0).requires_grad_()
        assert not draws.requires_grad
        assert_close(torch.autograd.grad((weight * draws).sum(), weight)[0], draws.sum())


def test_work_stays_on_the_inputs_device():
    labels = torch.tensor([-1, 0, 0, 0]), torch.tensor([0, 0, 0, 1])
    first, second = (truncated(eye(4), [0] * 4, torch.zeros(4), *labels, num_draws=50) for _ in range(2))
    with only_the_inputs_device():
        draws, _ = first.draws(), first.sample(2)
    assert torch.equal(draws, second.draws())


@pytest.mark.parametrize(("rows", "limits"), [([[1], [-1]], [0, -1e-3]), ([[0]], [-1])])
def test_an_empty_polytope_raises(rows, limits):
    with pytest.raises(ConvergenceError, match="constraints"):
        truncated(rows, limits, [0]).draws()


def test_chains_that_do_not_mix_raise(monkeypatch):
    step = sampler_module._Chain.step
    monkeypatch.setattr(sampler_module._Chain, "step", lambda *given: given[1].lerp(step(*given), 1e-3))
    with pytest.raises(ConvergenceError, match="still correlated"):
        truncated(-eye(2), [0, 0]).draws()


def test_diagnostics_recover_a_known_correlation_and_drift():
    noise = normal(1, 21, 500, 3)
    history = noise[:, 1:] + noise[:, :-1]
    assert correlation(history, 1) == pytest.approx(0.5, abs=0.03)
    assert correlation(history, 2) == pytest.approx(0, abs=0.03)
    assert not is_drifting(history) and is_drifting(history + grid(20).view(-1, 1, 1))
