"""Plain Monte Carlo for a Gaussian vector below limits. It shares no code with the estimate that it checks."""

import numpy as np
import torch
from scipy.linalg.lapack import dpstrf
from torch import Tensor

_ENTRIES = 2**19


def full_root(correlation: Tensor) -> Tensor:
    """A root of one correlation matrix that leaves out nothing but rounding, by Cholesky with pivoting."""
    matrix = correlation.cpu().numpy()
    # A pivot as small as the matrix's own rounding would blow that rounding up, which shows as excess variance.
    for tolerance in 10.0 ** np.arange(-12, 0):
        factor, pivots, rank, _ = dpstrf(matrix, tol=tolerance, lower=True)
        root = np.tril(factor[:, :rank])[np.argsort(pivots)]
        if np.square(root).sum(-1).max() < 1 + max(1e-4, 30 * tolerance):
            break
    return torch.from_numpy(root).to(correlation.device)


def count_below(root: Tensor, limit: Tensor, num_samples: int, generator: torch.Generator) -> Tensor:
    """How many of `num_samples` draws have `root @ w <= limit` in every row."""
    root, limit = root.float().T.contiguous(), limit.float()
    size = max(512, _ENTRIES // len(limit)) * (1 if root.device.type == "cpu" else 64)
    count = limit.new_zeros((), dtype=torch.long)
    for done in range(0, num_samples, size):
        shape = (min(size, num_samples - done), len(root))
        draws = torch.randn(shape, generator=generator, dtype=root.dtype, device=root.device)
        count += ((draws @ root).sub_(limit).amax(-1) <= 0).sum()
    return count
