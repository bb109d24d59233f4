"""The QP layer: it checks input, calls a forward solver, and differentiates the optimality conditions."""

import math
from typing import Any, NamedTuple

import torch
from linear_operator import LinearOperator, to_dense
from torch import Tensor, nn
from torch.autograd.function import once_differentiable

from ...errors import InfeasibleConstraintError
from ...inputs import as_tensor, as_unchecked_tensor, broadcast_shape, common_dtype, first_index
from .backends import require_qpth
from .dense import Dense
from .optimality import sensitivities
from .packing import Matrix, Packed, pack
from .solve import solve
from .system import Problem

_SOLVERS = ("auto", "torch", "qpth")
_FEW_VARIABLES = 200  # up to here, daqp on the dense form beats the structured one on a CPU
_MOST_ENTRIES = 2**30


class QPLayer(nn.Module):
    """Solves `argmin z'Qz / 2 + p'z` subject to `Gz <= h` and `Az = b`, for a batch, with gradients in all six.

    Every answer is checked against the optimality conditions. The work is done in float64.

    Args:
        solver: "torch" is a batched interior-point method on any device. On a CPU, "auto" first tries faster methods
            built on daqp, which need a definite Q. "qpth" needs the extra of that name.

    Example:
        >>> QPLayer()(torch.eye(2), torch.tensor([-2.0, 1.0]), torch.eye(2), torch.ones(2))
        tensor([ 1., -1.])
    """

    def __init__(self, *, solver: str = "auto") -> None:
        super().__init__()
        if solver not in _SOLVERS:
            raise ValueError(f"solver is {solver!r}; expected one of {_SOLVERS}.")
        if solver == "qpth":
            require_qpth()
        self.solver = solver

    def forward(self, Q: Any, p: Any, G: Any, h: Any, A: Any = None, b: Any = None) -> Tensor:
        """The minimiser, `... x n`. Batch dimensions broadcast.

        Args:
            Q: `... x n x n`, positive semidefinite; only its symmetric part counts. A LinearOperator that is block
                diagonal plus low rank is solved in that form.
            p: `... x n`.
            G: `... x m x n`, a tensor or LinearOperator. None or an empty tensor means no inequalities.
            h: `... x m`. An infinite entry is no limit.
            A: `... x k x n`. None or an empty tensor means no equalities.
            b: `... x k`.

        Raises:
            InfeasibleConstraintError: If a member is infeasible. This and the next two name its batch index.
            ValueError: If a member is unbounded or not convex, or the input is malformed.
            RuntimeError: If a member does not converge.
        """
        arguments = _checked(Q, p, G, h, A, b)
        return _Solve.apply(arguments, self.solver, *(tensor for item in arguments.items for tensor in _tensors(item)))

    def extra_repr(self) -> str:
        return f"solver={self.solver!r}"


class _Arguments(NamedTuple):
    """`items` is Q and p, then the matrix and limits of each kind of row that is present."""

    items: list[Matrix]
    num_equalities: int
    batch_shape: torch.Size
    dtype: torch.dtype


def _checked(*raw: Any) -> _Arguments:
    given = [item for item in raw if isinstance(item, Tensor | LinearOperator) and 0 not in item.shape]
    named: dict[str, Matrix] = {}
    for name, item in zip("QpGhAb", raw, strict=True):
        if item is not None and not (isinstance(item, LinearOperator) and name in "QGA"):
            item = as_unchecked_tensor(item, name)
            item = item.to(given[0].device) if given else item
        if item is not None and 0 not in item.shape:
            named[name] = item
    if "Q" not in named or "p" not in named:
        raise ValueError("Q or p is missing or empty; expected ... x n x n and ... x n. A Q of zeros is fine.")
    size = named["p"].shape[-1] if named["p"].ndim else 0
    for matrix, vector in ("Qp", "Gh", "Ab"):
        if (matrix in named) != (vector in named):
            raise ValueError(f"Only one of {matrix} and {vector} was given; expected both, or neither.")
        if matrix in named and (named[vector].ndim == 0 or named[matrix].shape[-2:] != (named[vector].shape[-1], size)):
            raise ValueError(
                f"{matrix} has shape {tuple(named[matrix].shape)} and {vector} has shape {tuple(named[vector].shape)}; "
                f"expected ... x rows x {size} and ... x rows."
            )
    batches = {name: item.shape[: -2 if name in "QGA" else -1] for name, item in named.items()}
    batch_shape = batches["Q"]
    if len(set(batches.values())) > 1:
        batch_shape = broadcast_shape(**{f"{name}'s batch": shape for name, shape in batches.items()})
    _check_size(batch_shape.numel() * size * 8)
    _check_values(named)
    floating = [item for item in given if item.dtype.is_floating_point]
    num_equalities = named["b"].shape[-1] if "b" in named else 0
    return _Arguments(list(named.values()), num_equalities, batch_shape, common_dtype(*(floating or named.values())))


def _check_values(named: dict[str, Matrix]) -> None:
    tensors = [(name, tensor.detach()) for name, item in named.items() for tensor in _tensors(item)]
    if math.isfinite(sum(tensor.sum().item() for _, tensor in tensors)):
        return
    for name, tensor in tensors:
        as_tensor(tensor, name, allow_infinite=name == "h")
    if "h" in named and (named["h"] == -math.inf).any():
        raise InfeasibleConstraintError(
            f"The QP is infeasible: h is -inf at index {first_index(named['h'] == -math.inf)}. For no limit, use +inf."
        )


def _check_size(entries: int) -> None:
    if entries > _MOST_ENTRIES:
        raise ValueError(
            f"This batch of QPs would not fit in memory: it needs {8 * entries / 1e9:,.0f} GB several times over. "
            "Split the batch, or pass Q as a BlockDiagonal plus a RootLinearOperator and G as a BlockDiagonal."
        )


def _tensors(item: Matrix) -> tuple[Tensor, ...]:
    return (item,) if isinstance(item, Tensor) else item.representation()


def _problem(arguments: _Arguments, solver: str) -> tuple[Problem, Packed | None]:
    (Q, p, *rest), num_equalities, batch_shape, _ = arguments
    members, size = batch_shape.numel(), p.shape[-1]
    # Without any row, one that always holds spares the solvers their empty cases.
    matrices, limits = rest[::2] or [p.new_zeros(1, size)], rest[1::2] or [p.new_full((1,), math.inf)]

    def joined(parts: list[Tensor], ndim: int) -> Tensor:
        parts = [part.detach().double() for part in parts]
        if len(parts) == 1 and parts[0].shape[:-ndim] == (members,) == batch_shape:
            return parts[0]
        parts = [part.expand(batch_shape + part.shape[-ndim:]) for part in parts]
        whole = parts[0] if len(parts) == 1 else torch.cat(parts, -ndim)
        return whole.reshape(members, *whole.shape[-ndim:])

    linear, limit = joined([p], 1), joined(limits, 1)
    equal = torch.arange(limit.shape[-1], 0, -1, device=limit.device) <= num_equalities

    def dense() -> Dense:
        _check_size(members * size * (size + limit.shape[-1]))
        square = joined([to_dense(Q)], 2)
        return Dense(square.lerp(square.mT, 0.5), joined([to_dense(matrix) for matrix in matrices], 2))

    if not isinstance(Q, Tensor) and solver == "auto" and size <= _FEW_VARIABLES and limit.is_cpu:
        small = dense()
        if small.well_conditioned():  # otherwise, adding up Q's terms may have lost the weaker one
            return Problem(small, linear, limit, equal), None
    packed = None if isinstance(Q, Tensor) or solver == "qpth" else pack(Q, matrices, batch_shape)
    if packed is None:
        return Problem(dense(), linear, limit, equal), None
    system, variables, rows = packed
    linear = linear.new_zeros(members, system.factor.shape[-2]).index_copy_(1, variables, linear)
    padding = torch.full_like(system.rows(linear), math.inf)
    equal = equal.new_zeros(padding.shape[-1]).index_copy_(0, rows, equal)
    return Problem(system, linear, padding.index_copy_(1, rows, limit), equal), packed


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: _Arguments, solver: str, *tensors: Tensor) -> Tensor:
        with torch.inference_mode():  # on small problems, autograd's bookkeeping is a large part of the time
            problem, ctx.packed = _problem(arguments, solver)
            eps = torch.finfo(arguments.items[0].dtype).eps
            ctx.point, ctx.factored = solve(problem, solver, eps, arguments.batch_shape)
        ctx.system, ctx.arguments = problem.system, arguments
        ctx.save_for_backward(*tensors)
        z = ctx.point.z if ctx.packed is None else ctx.point.z[:, ctx.packed.variables]
        return z.view(*arguments.batch_shape, -1).to(arguments.dtype, copy=True)

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """With `Q dz + C'dy = -upstream` and `C dz = 0` on the active rows, the gradients are `dz` in p, `-dy` in the
        limits, `(dz z' + z dz') / 2` in Q, and `dy z' + y dz'` in the rows.
        """
        _ = ctx.saved_tensors  # raises if an input was overwritten
        packed, z, (items, _, batch_shape, _) = ctx.packed, ctx.point.z, ctx.arguments
        force = -upstream.double().reshape(len(z), -1)
        if packed is not None:
            force = torch.zeros_like(z).index_copy_(1, packed.variables, force)
        with torch.inference_mode():
            dz, dy, y = sensitivities(ctx.system, ctx.factored, ctx.point, force)
        primal, dual = torch.stack([z, dz], -1), torch.stack([dy, y], -1)
        if packed is not None:
            primal, dual = primal[:, packed.variables], dual[:, packed.rows]
        primal, dual = primal.view(*batch_shape, -1, 2), dual.view(*batch_shape, -1, 2)

        gradients, start = [*_outer(items[0], primal.flip(-1) / 2, primal), primal[..., 1]], 0
        for matrix in items[2::2]:
            own, start = dual[..., start : start + matrix.shape[-2], :], start + matrix.shape[-2]
            gradients += [*_outer(matrix, own, primal), -own[..., 0]]
        return None, None, *gradients


def _outer(matrix: Matrix, left: Tensor, right: Tensor) -> list[Tensor | None]:
    """The gradient `left @ right.mT` in a matrix, passed on to the tensors that define it."""
    if not matrix.requires_grad:
        return [None] * len(_tensors(matrix))
    if not matrix.shape[:-2] and left.ndim > 2:  # a shared matrix gets the batch's sum, in one product
        left, right = (part.movedim(-2, 0).flatten(1) for part in (left, right))
    if isinstance(matrix, Tensor):
        return [left @ right.mT]
    leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in _tensors(matrix)]
    with torch.enable_grad():
        total = (left * matrix.representation_tree()(*leaves)._matmul(right.to(matrix.dtype))).sum()
    found = iter(torch.autograd.grad(total, [leaf for leaf in leaves if leaf.requires_grad], allow_unused=True))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]
