"""What the solvers need of a quadratic program's matrices, whatever their form."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from torch import Tensor

from .arrays import Array, to_torch

LAST_RESORT = 1e-13  # on the diagonal of a normalised Newton system that came out exactly singular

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
        """The system without negative curvature of the size of rounding, and the sign of each member's least curvature.

        The sign is 0 unless it is beyond doubt.
        """

    def newton(self, weights: Tensor, ridge: Tensor, careful: bool) -> Newton:
        """From `force` and `gap` to the `z` and `y` with `Q z + ridge z + C'y = force` and `y = weights (C z - gap)`.

        If `careful`, it is slower and bears wider weights.
        """

    def on_active(self, active: Tensor, precision: float) -> ActiveSolver:
        """A solver that copes with a singular Q, and with rows dependent to `precision`. Equilibrate first."""


class Problem(NamedTuple):
    """Minimise `z'Qz / 2 + linear'z` with `C z <= limit`, and `C z = limit` in the rows marked `equal`."""

    system: System
    linear: Array
    limit: Array
    equal: Array

    def in_torch(self) -> "Problem":
        return Problem(self.system.map(to_torch), *map(to_torch, self[1:]))

    def take(self, members: Tensor) -> "Problem":
        if len(members) == len(self.linear):
            return self
        return Problem(
            self.system.map(lambda part: part[members]), self.linear[members], self.limit[members], self.equal
        )


class Point(NamedTuple):
    z: Array
    multipliers: Array
    active: Array

    def take(self, members: Tensor) -> "Point":
        return Point(*(part[members] for part in self))
