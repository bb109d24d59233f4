"""The importance sampler and the pivoted root, against quadrature and dense algebra."""

import math

import pytest
import torch
from support import F64, grid, normal
from torch.special import ndtr
from torch.testing import assert_close

from gpytorch_constraints.numerics.importance import BoxSampler
from gpytorch_constraints.numerics.pivoting import pivoted_basis


@pytest.mark.parametrize(
    ("size", "rho", "limit"), [(1, 0, 1.0), (40, 0, 3.0), (40, 0.9, 2.2), (600, 0.5, 4.5), (40, 0.3, 1.2)]
)
def test_equicorrelated_rows_match_quadrature(size, rho, limit):
    common, own = grid(4001, -9, 9), math.sqrt(1 - rho)
    inside = ndtr((limit - math.sqrt(rho) * common) / own) - ndtr((-limit - 1 - math.sqrt(rho) * common) / own)
    exact = float(torch.trapezoid(inside**size * torch.exp(-common.square() / 2), common)) / math.sqrt(2 * math.pi)
    correlation = torch.full((1, size, size), rho, dtype=F64) + (1 - rho) * torch.eye(size, dtype=F64)
    above, wanted = torch.full((1, size), limit, dtype=F64), min(2e-3, 0.02 * (1 - exact))
    value, error = BoxSampler(correlation, above + 1, above, 0 * above, seed=0).measure(wanted)
    assert error <= wanted and abs(value - exact) <= 4 * error + 1e-6


def test_blame_goes_to_the_limits_that_break():
    below, above = torch.tensor([[3.0, 9.0]], dtype=F64), torch.tensor([[9.0, 2.5]], dtype=F64)
    sampler = BoxSampler(torch.eye(2, dtype=F64)[None], below, above, 0 * above, seed=0)
    sampler.measure(math.inf)
    risks = ndtr(-torch.cat([below, above], -1))
    assert_close(sampler.blame(), risks / risks.sum(), atol=0.01, rtol=0)


def test_a_pivoted_basis_whitens_a_batch_of_mixed_rank():
    factors = normal(2, 30, 8) * torch.tensor([[1.0] * 8, [1.0] * 3 + [0.0] * 5]).unsqueeze(1)
    factors = factors / factors.norm(dim=-1, keepdim=True)
    correlation = factors @ factors.mT
    root = correlation @ pivoted_basis(correlation, 1e-10)
    assert root.shape == (2, 30, 8) and not root[1, :, 3:].any()
    assert_close(root @ root.mT, correlation)
