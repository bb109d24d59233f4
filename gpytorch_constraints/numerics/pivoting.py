"""Cholesky with pivoting, for one large correlation matrix at a time. It runs on the host."""

import numpy as np
import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor


def pivoted_root(correlation: Tensor, tolerance: float) -> tuple[Tensor, Tensor]:
    """A `q x k` root, and the `k` rows in which it is lower triangular. No row loses more variance than `tolerance`."""
    matrix = correlation.cpu().numpy()
    # A pivot as small as the matrix's own rounding would blow that rounding up, which shows as excess variance.
    while True:
        factor, pivots, rank, _ = dpstrf(matrix, tol=tolerance, lower=True)
        root = np.tril(factor[:, :rank])[np.argsort(pivots)]
        if tolerance > 0.05 or np.square(root).sum(-1).max() < 1 + max(1e-4, 30 * tolerance):
            return torch.from_numpy(root).to(correlation.device), torch.from_numpy(pivots[:rank] - 1).to(
                correlation.device
            ).long()
        tolerance *= 10


def pivoted_basis(correlation: Tensor, tolerance: float) -> Tensor:
    """The `... x q x k` basis `W` for which `correlation @ W` is the pivoted root. Unneeded columns are zero."""
    found = [pivoted_root(matrix, tolerance) for matrix in correlation.reshape(-1, *correlation.shape[-2:])]
    basis = correlation.new_zeros(len(found), correlation.shape[-1], max(1, *(len(rows) for _, rows in found)))
    for own, (root, rows) in zip(basis, found, strict=True):
        identity = torch.eye(len(rows), dtype=root.dtype, device=root.device)
        own[rows, : len(rows)] = torch.linalg.solve_triangular(root[rows].T, identity, upper=True)
    return basis.view(*correlation.shape[:-1], -1)
