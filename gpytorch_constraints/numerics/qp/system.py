"""What the solvers need of a quadratic program's matrices, whatever their form."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

Solve = Callable[[Tensor], Tensor]
Newton = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


class ActiveSolver(Protocol):
    """The optimality conditions with the active rows `C` as equalities."""

    def solve(self, force: Tensor, gap: Tensor) -> tuple[Tensor, Tensor]:
        """The `z` and `y` with `Q z + C'y = force` and `C z = gap`."""

    def shortest(self, multipliers: Tensor, units: Tensor) -> Tensor:
        """The multipliers with the same `C'y` for which `units * y` has the least norm."""


class System(Protocol):
    """The Hessian `Q` and the constraint rows `C`, for a batch. Vectors are `members x n` or `members x rows`."""

    def hessian(self, z: Tensor) -> Tensor: ...

    def rows(self, z: Tensor) -> Tensor: ...

    def rows_transposed(self, y: Tensor) -> Tensor: ...

    def diagonal(self) -> Tensor: ...

    def map(self, function: Solve) -> "System":
        """The same form, with `function` applied to each stored tensor."""

    def scaled(self, columns: Tensor, rows: Tensor, objective: Tensor) -> "System":
        """`objective * D Q D` and `R C D`, for the diagonal matrices `D` of `columns` and `R` of `rows`."""

    def whitened(self) -> tuple["System", Solve, Solve]:
        """The system in coordinates `u`, with `z = T u`, that undo Q's ill-conditioning; then `T` and `T'`."""

    def convexified(self, eps: float) -> tuple["System", Tensor]:
        """The system without negative curvature of the size of rounding, and which members have more than that."""

    def newton(self, weights: Tensor, ridge: Tensor, careful: bool) -> Newton:
        """From `force` and `gap` to the `z` and `y` with `(Q + ridge I) z + C'y = force` and `y = weights (C z - gap)`.

        If `careful`, it is slower and bears wider weights.
        """

    def on_active(self, active: Tensor, precision: float) -> ActiveSolver:
        """A solver that copes with a singular Q, and with rows dependent to `precision`. Equilibrate first."""


class Problem(NamedTuple):
    """Minimise `z'Qz / 2 + linear'z` with `C z <= limit`, and `C z = limit` in the rows marked `equal`."""

    system: System
    linear: Tensor
    limit: Tensor
    equal: Tensor

    def take(self, members: Tensor) -> "Problem":
        if len(members) == len(self.linear):
            return self
        return Problem(
            self.system.map(lambda part: part[members]), self.linear[members], self.limit[members], self.equal
        )


class Point(NamedTuple):
    z: Tensor
    multipliers: Tensor
    active: Tensor


def times(matrix: Tensor, vector: Tensor) -> Tensor:
    # With the vector on the left, batched products take BLAS's fast path in either layout.
    product = torch.bmm if matrix.ndim == 3 else torch.matmul
    return product(vector.unsqueeze(-2), matrix.mT).squeeze(-2)


def largest(values: Tensor) -> Tensor:
    """The largest magnitude in each member, as a column."""
    return torch.linalg.vector_norm(values, torch.inf, dim=-1, keepdim=True)


def sturdy_cholesky(matrix: Tensor) -> Tensor:
    """The factor of a matrix that is positive definite but for rounding. Only members that need jitter get it."""
    factor, failed = torch.linalg.cholesky_ex(matrix)
    for jitter in (1e-14, 1e-12, 1e-9, 1e-6):
        if not failed.any():
            break
        matrix = matrix + torch.diag_embed(jitter * (failed > 0).unsqueeze(-1) * matrix.diagonal(dim1=-2, dim2=-1))
        factor, failed = torch.linalg.cholesky_ex(matrix)
    return factor


def cholesky_solve(factor: Tensor, vector: Tensor) -> Tensor:
    half = torch.linalg.solve_triangular(factor, vector.unsqueeze(-1), upper=False)
    return torch.linalg.solve_triangular(factor.mT, half, upper=True).squeeze(-1)
