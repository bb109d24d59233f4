import math

import pytest
import torch
from scipy import integrate, stats
from support import F64, base_kernel, grid, share_of_draws

from gpytorch_constraints.numerics.monte_carlo import count_below
from gpytorch_constraints.numerics.pivoting import pivoted_root


@pytest.mark.parametrize("kernel", ["rbf", 1.5])
def test_screened_draws_match_plain_ones_and_each_member_s_own(kernel):
    module, x = base_kernel(kernel, batch_shape=torch.Size([3])).double(), grid(200)
    module.lengthscale = torch.tensor([0.1, 0.3, 1.0]).view(3, 1, 1)
    correlation = module(x).to_dense().detach()
    limit = torch.stack([2.5 + (9 * x).sin(), 0.3 + x, 3 + 0 * x])
    limit[2, 77], limit[1, :50] = 1.0, math.inf  # one wall stands out from its neighbours
    root = pivoted_root(correlation, 1e-10)[0]
    counts = count_below(root, limit, 100_000, 3)
    for member, count in enumerate(counts):
        expected = share_of_draws(-limit[member].clamp_max(99), correlation[member], lambda f: f <= 0, 100_000)
        assert count / 1e5 == pytest.approx(expected, abs=4 * math.sqrt(2 * expected * (1 - expected) / 1e5))
        own = slice(member, member + 1)
        assert abs(count_below(pivoted_root(correlation[own], 1e-10)[0], limit[own], 100_000, 3) - count) <= 2


def test_a_high_rank_matches_quadrature():
    size, limit = 400, 2.9
    root = torch.linalg.cholesky((torch.eye(size, dtype=F64) + 1) / 2)
    expected = integrate.quad(lambda t: stats.norm.pdf(t) * stats.norm.cdf(limit * math.sqrt(2) - t) ** size, -9, 9)[0]
    count = count_below(root[None], torch.full((1, size), limit, dtype=F64), 40_000, 0)
    assert count.item() / 40_000 == pytest.approx(expected, abs=0.006)
