import pytest
import torch
from support import base_kernel, normal, uniform
from torch.testing import assert_close

from gpytorch_constraints.numerics.pivoting import pivoted_root, root_from_entries


def correlations(kernel, inputs, size=300):
    module = base_kernel(kernel, batch_shape=torch.Size([3])).double()
    module.lengthscale = torch.tensor([0.1, 0.4, 3.0]).view(3, 1, 1)
    return module(uniform(size, inputs)).to_dense().detach()


@pytest.mark.parametrize(("kernel", "inputs"), [("rbf", 1), (2.5, 1), ("rbf", 3), (1.5, 2)])
@pytest.mark.parametrize("tolerance", [1e-4, 1e-9])
def test_a_batch_of_mixed_rank_is_its_members_triangular_roots(kernel, inputs, tolerance):
    matrices = correlations(kernel, inputs)
    roots, pivots = pivoted_root(matrices, tolerance)
    assert_close(roots @ roots.mT, matrices, atol=2 * tolerance, rtol=0)
    for matrix, root, rows in zip(matrices, roots, pivots, strict=True):
        alone, own = pivoted_root(matrix, tolerance)
        assert rows[rows >= 0].equal(own) and len(own.unique()) == len(own) and not root[:, len(own) :].any()
        assert_close(root[:, : len(own)], alone, atol=1e-8, rtol=0)
        assert alone[own].triu(1).abs().max() < 1e-8
        assert len(own) <= (torch.linalg.eigvalsh(matrix) > tolerance / 30).sum() + 2


def test_rounding_is_not_blown_up():
    matrices, noise = correlations("rbf", 1), 1e-8 * normal(300, 300)
    roots = pivoted_root(matrices + noise + noise.T, 1e-14)[0]
    assert_close(roots @ roots.mT, matrices, atol=5e-5, rtol=0)


@pytest.mark.parametrize(("kernel", "inputs", "share"), [("rbf", 1, 0.25), (1.5, 2, 1.0)])
def test_a_root_from_entries_asks_for_few_rows(kernel, inputs, share):
    matrices, asked = correlations(kernel, inputs, 600), []

    def entries(rows, columns):
        asked.extend(rows.tolist())
        return matrices[:, rows][:, :, columns]

    ones = torch.ones_like(matrices[..., 0])
    roots = root_from_entries(entries, ones, 1e-9 * ones)
    assert_close(roots @ roots.mT, matrices, atol=2e-9, rtol=0)
    assert len(asked) == len(set(asked)) <= share * 600
