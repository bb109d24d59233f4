"""Linear algebra on a batch of tensors, or on NumPy arrays that hold a batch of one.

On one small problem, torch's cost per call is several times the arithmetic. So the path that such a problem takes is
written in what the two libraries have in common, and in these functions where they differ.
"""

from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np
import torch
from scipy.linalg.blas import dtrsm, dtrsv
from scipy.linalg.lapack import dpotrf
from torch import Tensor

Array: TypeAlias = Any  # a Tensor or an ndarray

DEFINITE = 1e-14  # the least relative pivot that is curvature and not rounding
WELL_POSED = 1e-8  # the least at which plain Cholesky factors need no refinement
_ONE_THREAD = 1000  # entries in a solve; for more, OpenBLAS starts threads, which then spin and compete with torch's


def namespace(array: Array) -> Any:
    return np if type(array) is np.ndarray else torch


def to_torch(array: Array) -> Tensor:
    return torch.from_numpy(array) if type(array) is np.ndarray else array


def to_numpy(array: Array) -> np.ndarray:
    return array if type(array) is np.ndarray else array.numpy()


def like(model: Array, array: Array) -> Array:
    """`array` in the library of `model`."""
    return to_numpy(array) if type(model) is np.ndarray else to_torch(array)


def transposed(matrix: Array) -> Array:
    return matrix.swapaxes(-1, -2)


def diagonal(matrix: Array) -> Array:
    return matrix.diagonal(0, -2, -1)


def largest(values: Array) -> Array:
    """The largest magnitude in each member, as a column."""
    if type(values) is np.ndarray:
        return np.maximum.reduce(abs(values), -1, keepdims=True)
    return values.abs().amax(-1, keepdim=True)


def dot(first: Array, second: Array) -> Array:
    """Each member's inner product, as a column."""
    return first.dot(second.T) if type(first) is np.ndarray else (first * second).sum(-1, keepdim=True)


def is_shared(matrix: Array) -> bool:
    """Whether all members are views of one matrix."""
    return matrix.ndim == 3 and matrix.shape[0] > 1 and matrix.stride(0) == 0


def once_if_shared(function: Callable[[Array], Array], matrix: Array) -> Array:
    return function(matrix[:1]).expand(len(matrix), -1, -1) if is_shared(matrix) else function(matrix)


def times(matrix: Array, vector: Array) -> Array:
    if type(matrix) is np.ndarray:
        return vector.dot(matrix[0].T)
    if is_shared(matrix):
        return vector @ matrix[0].T
    # With the vector on the left, batched products take BLAS's fast path in either layout.
    product = torch.bmm if matrix.ndim == 3 else torch.matmul
    return product(vector.unsqueeze(-2), matrix.mT).squeeze(-2)


def checked_cholesky(matrix: Array) -> tuple[Array, Array]:
    """The lower factor, and each member's least pivot relative to its diagonal entry: 0 if it has no factor."""
    if type(matrix) is np.ndarray:
        factor, failed = dpotrf(matrix[0].T, lower=True)
        pivots = factor.diagonal() ** 2 / matrix[0].diagonal()
        return factor[None], np.array([0.0 if failed else pivots.min(initial=1.0)])
    distinct = matrix[:1] if is_shared(matrix) else matrix
    factor, failed = torch.linalg.cholesky_ex(distinct)
    pivot = torch.nn.functional.pad(diagonal(factor).square() / diagonal(distinct), (0, 1), value=1.0).amin(-1)
    return factor.expand_as(matrix), pivot.masked_fill_(failed > 0, 0.0).expand(matrix.shape[:-2])


def solve_lower(factor: Array, vectors: Array, *, transpose: bool = False) -> Array:
    """`factor^-1 v`, or `factor^-T v`, for each member's one vector or for each of its rows."""
    if not vectors.shape[-1]:
        return vectors
    if type(factor) is np.ndarray:
        if vectors.ndim == 2:
            return dtrsv(factor[0], vectors[0], lower=True, trans=transpose)[None]
        found, step = vectors[0].copy(), _ONE_THREAD // vectors.shape[-1]
        for start in range(0, len(found), step):
            part = found[start : start + step].T
            part[...] = dtrsm(1.0, factor[0], part, lower=True, trans_a=transpose, overwrite_b=True)
        return found[None]

    def solve(rows: Tensor) -> Tensor:
        lower = factor[0] if is_shared(factor) else factor
        if lower.ndim == 2:
            columns = rows.reshape(-1, rows.shape[-1]).mT
        else:
            columns = rows.mT if rows.ndim == lower.ndim else rows.unsqueeze(-1)
        found = torch.linalg.solve_triangular(lower.mT if transpose else lower, columns, upper=transpose)
        return found.mT.reshape(rows.shape)

    return once_if_shared(solve, vectors) if is_shared(factor) else solve(vectors)


def cholesky_solve(factor: Array, vector: Array) -> Array:
    return solve_lower(factor, solve_lower(factor, vector), transpose=True)


def sturdy_cholesky(matrix: Tensor) -> Tensor:
    """The factor of a matrix that is positive definite but for rounding. Only members that need jitter get it."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    for jitter in (1e-14, 1e-12, 1e-9, 1e-6):
        if not failed.any():
            break
        matrix = matrix + torch.diag_embed(jitter * (failed > 0).unsqueeze(-1) * diagonal(matrix))
        factor, failed = torch.linalg.cholesky_ex(matrix)
    return factor
