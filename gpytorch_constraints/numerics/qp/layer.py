"""The QP layer: it calls a forward solver, and differentiates the optimality conditions."""

import contextlib
import math
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..derivatives import first_order
from .adjoint import adjoint
from .arguments import Arguments, as_problem, checked, defining_tensors
from .arrays import Array, like, namespace, to_torch, transposed
from .backends import require_qpth
from .packing import Matrix
from .solve import solve

_SOLVERS = ("auto", "torch", "qpth")


class QPLayer(nn.Module):
    """Solves `argmin z'Qz / 2 + p'z` subject to `Gz <= h` and `Az = b`, for a batch, with gradients in all six.

    Every answer is checked against the optimality conditions. The work is done in float64.

    Args:
        solver: "torch" is a batched interior-point method on any device. On a CPU, "auto" first tries faster methods
            built on daqp and on sparse factors. "qpth" needs the extra of that name.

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
        arguments = checked(Q, p, G, h, A, b)
        if 0 in arguments.batch_shape:
            empty = arguments.named["p"].expand(*arguments.batch_shape, -1)
            return sum((tensor.sum() for tensor in arguments.tensors), empty).to(arguments.dtype)
        return _Solve.apply(arguments, self.solver, *arguments.tensors)

    def extra_repr(self) -> str:
        return f"solver={self.solver!r}"


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, arguments: Arguments, solver: str, *tensors: Tensor) -> Tensor:
        with np.errstate(all="ignore"):  # NaN marks a failed attempt, and is checked for
            problem, ctx.packed = as_problem(arguments, solver)
            eps = torch.finfo(arguments.named["Q"].dtype).eps
            # On small tensors, autograd's bookkeeping is a large part of the time.
            with torch.inference_mode() if isinstance(problem.linear, Tensor) else contextlib.nullcontext():
                ctx.point, ctx.factored = solve(problem, solver, eps, arguments.batch_shape)
        ctx.system, ctx.arguments = problem.system, arguments
        ctx.save_for_backward(*tensors)
        z = ctx.point.z if ctx.packed is None else ctx.point.z[:, ctx.packed.variables]
        z = to_torch(z.reshape(*arguments.batch_shape, -1) + 0.0)  # a copy, which the user may overwrite
        if arguments.dtype != torch.float64 and (z := z.to(arguments.dtype)).isinf().any():
            raise ValueError(f"The solution is too large for {arguments.dtype}. Pass float64, or rescale the problem.")
        return z

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        _ = ctx.saved_tensors  # raises if an input was overwritten
        return None, None, *_gradients(ctx, upstream)


def _gradients(solved: Any, upstream: Tensor) -> list[Tensor | None]:
    """With `Q dz + C'dy = -upstream` and `C dz = 0` on the active rows, the gradients are `dz` in p, `-dy` in the
    limits, `(dz z' + z dz') / 2` in Q, and `dy z' + y dz'` in the rows.
    """
    packed, z, (named, _, batch_shape, _) = solved.packed, solved.point.z, solved.arguments
    force = -like(z, upstream.double()).reshape(len(z), -1)
    if packed is not None:
        force = torch.zeros_like(z).index_copy_(1, packed.variables, force)
    with np.errstate(all="ignore"):
        dz, dy, y = adjoint(solved.system, solved.factored, solved.point, force)
    if packed is not None:
        z, dz, dy, y = z[:, packed.variables], dz[:, packed.variables], dy[:, packed.rows], y[:, packed.rows]

    def pair(first: Array, second: Array) -> Array:
        return namespace(first).concatenate([first, second], -1).reshape(*batch_shape, 2, -1)

    primal, swapped, dual = pair(z, dz), pair(dz, z), pair(dy, y)
    gradients, start = [*_outer(named["Q"], 0.5 * swapped, primal), to_torch(swapped[..., 0, :])], 0
    for matrix in (named[name] for name in "GA" if name in named):
        own, start = dual[..., start : start + matrix.shape[-2]], start + matrix.shape[-2]
        gradients += [*_outer(matrix, own, primal), to_torch(-own[..., 0, :])]
    return gradients


def _outer(matrix: Matrix, left: Array, right: Array) -> list[Tensor | None]:
    """The gradient `left.mT @ right` in a matrix, passed on to the tensors that define it."""
    tensors = defining_tensors(matrix)
    if not matrix.requires_grad:
        return [None] * len(tensors)
    if math.prod(left.shape[:-2]) > 1 == matrix.shape[:-2].numel():
        # A shared matrix gets the batch's sum, in one product.
        left, right = (part.reshape(*matrix.shape[:-2], -1, part.shape[-1]) for part in (left, right))
    if isinstance(matrix, Tensor):
        return [to_torch(transposed(left) @ right)]
    leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in tensors]
    left, right = to_torch(left).mT, to_torch(right).mT.to(matrix.dtype)
    with torch.enable_grad():
        total = (left * matrix.representation_tree()(*leaves)._matmul(right)).sum()
    found = iter(torch.autograd.grad(total, [leaf for leaf in leaves if leaf.requires_grad], allow_unused=True))
    return [next(found) if leaf.requires_grad else None for leaf in leaves]
