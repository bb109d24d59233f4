"""One problem whose matrices are mostly zeros, on a CPU. SciPy multiplies and factors them."""

from typing import NamedTuple

import numpy as np
import scipy.sparse
import torch
from scipy.sparse import csr_matrix, diags
from scipy.sparse.linalg import splu
from torch import Tensor

from .arrays import to_numpy
from .dense import Dense
from .system import LAST_RESORT, ActiveSolver, Newton, Solve

_DENSITY = 0.03


def is_sparse(system: Dense, least_size: int) -> bool:
    """Whether there are at least that many variables, and every member's matrices are mostly zeros."""
    if system.Q.shape[-1] < least_size:
        return False
    members = zip(*map(to_numpy, system), strict=True)
    return all(np.count_nonzero(Q) + np.count_nonzero(C) < _DENSITY * (Q.size + C.size) for Q, C in members)


class Sparse(NamedTuple):
    Q: csr_matrix
    C: csr_matrix

    @classmethod
    def of(cls, system: Dense) -> "Sparse":
        return cls(*(csr_matrix(matrix[0].numpy()) for matrix in system))

    def hessian(self, z: Tensor) -> Tensor:
        return _tensor(self.Q @ _array(z))

    def rows(self, z: Tensor) -> Tensor:
        return _tensor(self.C @ _array(z))

    def rows_transposed(self, y: Tensor) -> Tensor:
        return _tensor(_array(y) @ self.C)

    def diagonal(self) -> Tensor:
        return _tensor(self.Q.diagonal())

    def map(self, function: Solve) -> "Sparse":
        return Sparse(*(csr_matrix((_array(function(_tensor(M.data))), M.indices, M.indptr), M.shape) for M in self))

    def scaled(self, columns: Tensor, rows: Tensor, objective: Tensor) -> "Sparse":
        across = diags(_array(columns))
        Q, C = float(objective) * across @ self.Q @ across, diags(_array(rows)) @ self.C @ across
        return Sparse(Q.tocsr(), C.tocsr())

    def whitened(self) -> tuple["Sparse", Solve, Solve]:
        return self, torch.clone, torch.clone  # any other coordinates would fill the matrices in

    def convexified(self, eps: float) -> tuple["Sparse", Tensor]:
        convex, sign = Dense(_tensor(self.Q.toarray()), _tensor(self.C[:0].toarray())).convexified(eps)
        return Sparse(csr_matrix(convex.Q[0].numpy()), self.C), sign

    def newton(self, weights: Tensor, ridge: Tensor, careful: bool) -> Newton:
        used, size = np.flatnonzero(_array(weights)), self.Q.shape[0]
        rows = self.C[used]
        matrix = scipy.sparse.bmat([[self.Q, rows.T], [rows, None]], format="csc")
        diagonal = np.concatenate([np.broadcast_to(_array(ridge), size), -1 / _array(weights)[used]])
        factors = None
        for shift in (0.0, LAST_RESORT):
            try:
                factors = splu(matrix + diags(diagonal + np.copysign(shift, diagonal), format="csc"))
                break
            except RuntimeError:  # a pivot was exactly zero
                continue

        def solve(force: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
            right, y = np.concatenate([_array(force), _array(gap)[used]]), np.zeros(gap.shape[-1])
            found = factors.solve(right) if factors else np.full_like(right, np.nan)
            y[used] = found[size:]
            return _tensor(found[:size]), _tensor(y)

        return solve

    def on_active(self, active: Tensor, precision: float) -> ActiveSolver:
        return Dense(*(_tensor(matrix.toarray()) for matrix in self)).on_active(active, precision)


def _array(vector: Tensor) -> np.ndarray:
    return vector.numpy()[0]


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array[None])
