"""The layer's input: checked, and then laid out as one flat batch of problems in float64."""

import math
from typing import Any, NamedTuple

import numpy as np
import scipy.sparse
import torch
from linear_operator import LinearOperator
from torch import Tensor

from ...errors import InfeasibleConstraintError
from ...inputs import as_tensor, as_unchecked_tensor, broadcast_shape, common_dtype, first_index
from .arrays import (
    WELL_POSED,
    Array,
    checked_cholesky,
    diagonal,
    namespace,
    once_if_shared,
    to_numpy,
    to_torch,
    transposed,
)
from .dense import Dense
from .packing import Matrix, Packed, pack
from .system import Problem, System

_FEW_VARIABLES = 200  # up to here, daqp on the dense form beats the structured one on a CPU
_FEW_ENTRIES, _NUMPY_VARIABLES = 40_000, 100  # up to here, NumPy beats torch on one problem, and starts no threads
_MOST_ENTRIES = 2**30


class Arguments(NamedTuple):
    """`named` is Q and p, then the matrix and limits of each kind of row that is present. `tensors` define them."""

    named: dict[str, Matrix]
    tensors: list[Tensor]
    batch_shape: torch.Size
    dtype: torch.dtype


def checked(*raw: Any) -> Arguments:
    """From Q, p, G, h, A and b as the user gave them."""
    named: dict[str, Matrix] = {}
    given, batches = [], {}
    for name, item in zip("QpGhAb", raw, strict=True):
        if item is not None:
            converted, ndim = _converted(item, name), 2 if name in "QGA" else 1
            if 0 not in converted.shape[-ndim:]:
                named[name], batches[name] = converted, converted.shape[:-ndim]
                if converted is item or (isinstance(item, Tensor) and item.is_floating_point()):
                    given.append(converted)
    if "Q" not in named or "p" not in named:
        raise ValueError("Q or p is missing or empty; expected ... x n x n and ... x n. A Q of zeros is fine.")
    size, num_rows = named["p"].shape[-1] if named["p"].ndim else 0, 0
    for matrix, vector in ("Qp", "Gh", "Ab"):
        if (matrix in named) != (vector in named):
            raise ValueError(f"Only one of {matrix} and {vector} was given; expected both, or neither.")
        if matrix not in named:
            continue
        matrix_shape, vector_shape = named[matrix].shape, named[vector].shape
        if not vector_shape or matrix_shape[-2:] != (vector_shape[-1], size):
            raise ValueError(
                f"{matrix} has shape {tuple(matrix_shape)} and {vector} has shape {tuple(vector_shape)}; expected "
                f"... x {'n x n and ... x n' if matrix == 'Q' else f'rows x {size} and ... x rows'}."
            )
        num_rows += vector_shape[-1]
    batch_shape = batches["Q"]
    if len(set(batches.values())) > 1:
        batch_shape = broadcast_shape(**{f"{name}'s batch": shape for name, shape in batches.items()})
    if not all(isinstance(item, Tensor) and item.is_cpu for item in named.values()):
        device = next(item.device for item in raw if isinstance(item, Tensor | LinearOperator) and 0 not in item.shape)
        named = {name: item.to(device) if isinstance(item, Tensor) else item for name, item in named.items()}
    tensors = [tensor for item in named.values() for tensor in defining_tensors(item)]
    _check_size(max(batch_shape.numel() * num_rows * 8, *map(Tensor.numel, tensors)))
    return Arguments(named, tensors, batch_shape, common_dtype(*(given or tensors)))


def defining_tensors(item: Matrix) -> tuple[Tensor, ...]:
    return (item,) if isinstance(item, Tensor) else item.representation()


def _converted(item: Any, name: str) -> Matrix:
    if isinstance(item, Tensor):
        if item.layout == torch.strided:
            return as_unchecked_tensor(item, name)
    elif isinstance(item, LinearOperator):
        return item if name in "QGA" else item.to_dense()
    elif not scipy.sparse.issparse(item):
        return as_unchecked_tensor(item, name)
    _check_size(math.prod(item.shape))
    return as_unchecked_tensor(item.to_dense() if isinstance(item, Tensor) else item.toarray(), name)


def _total(tensor: Tensor) -> float:
    if tensor.dtype is torch.float64 and tensor.is_cpu and tensor.numel() <= _FEW_ENTRIES:
        return np.add.reduce(to_numpy(tensor), None)
    return tensor.sum().item()


def _check_values(named: dict[str, Matrix]) -> None:
    for name, item in named.items():
        for tensor in defining_tensors(item):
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


def as_problem(arguments: Arguments, solver: str) -> tuple[Problem, Packed | None]:
    """The problem in the form that suits it, and the places of its variables and rows if that form is structured."""
    named, tensors, batch_shape, _ = arguments
    if not math.isfinite(sum(map(_total, tensors))):
        _check_values(named)
    (Q, p, *rest), num_equalities = named.values(), named["b"].shape[-1] if "b" in named else 0
    members, size = batch_shape.numel(), p.shape[-1]
    # Without any row, one that always holds spares the solvers their empty cases.
    matrices, limits = rest[::2] or [p.new_zeros(1, size)], rest[1::2] or [p.new_full((1,), math.inf)]
    num_rows, with_daqp = sum(limit.shape[-1] for limit in limits), solver == "auto" and p.is_cpu
    entries = members * size * (size + num_rows)

    def dense(in_numpy: bool) -> Problem:
        _check_size(entries)
        square = _joined([Q], 2, batch_shape, in_numpy)
        square = once_if_shared(lambda matrix: 0.5 * (matrix + transposed(matrix)), square)
        return Problem(Dense(square, _joined(matrices, 2, batch_shape, in_numpy)), *vectors(in_numpy))

    def vectors(in_numpy: bool) -> tuple[Array, Array, Array]:
        linear, limit = _joined([p], 1, batch_shape, in_numpy), _joined(limits, 1, batch_shape, in_numpy)
        equal = namespace(limit).zeros_like(limit[0], dtype=bool)
        equal[num_rows - num_equalities :] = True
        return linear, limit, equal

    small = with_daqp and members == 1 and size <= _NUMPY_VARIABLES and entries <= _FEW_ENTRIES
    if isinstance(Q, Tensor) or solver == "qpth":
        return dense(small), None
    if with_daqp and size <= _FEW_VARIABLES and entries <= _MOST_ENTRIES:
        problem = dense(small)
        if _is_well_conditioned(problem.system):  # otherwise, adding up Q's terms may have lost one
            return problem, None
    packed = pack(Q, matrices, batch_shape)
    if packed is None:
        return dense(small), None
    (system, variables, rows), (linear, limit, equal) = packed, vectors(False)
    linear = linear.new_zeros(members, system.factor.shape[-2]).index_copy_(1, variables, linear)
    padding = torch.full_like(system.rows(linear), math.inf)
    equal = equal.new_zeros(padding.shape[-1]).index_copy_(0, rows, equal)
    return Problem(system, linear, padding.index_copy_(1, rows, limit), equal), packed


def _joined(items: list[Matrix], ndim: int, batch_shape: torch.Size, in_numpy: bool) -> Array:
    """The items one after another, `members x ...`. What all members share is not copied for each."""
    parts = [(item if isinstance(item, Tensor) else item.to_dense()).double() for item in items]
    if in_numpy:
        arrays = [to_numpy(part).reshape(1, *part.shape[-ndim:]) for part in parts]
        return arrays[0] if len(arrays) == 1 else np.concatenate(arrays, 1)
    if len(parts) > 1:
        common = torch.broadcast_shapes(*(part.shape[:-ndim] for part in parts))
        parts = [torch.cat([part.expand(common + part.shape[-ndim:]) for part in parts], -ndim)]
    shape = parts[0].shape[-ndim:]
    return parts[0].expand(batch_shape + shape).reshape(-1, *shape)


def _is_well_conditioned(system: System) -> bool:
    assert isinstance(system, Dense)
    factor, pivot = checked_cholesky(Q := to_torch(system.Q))
    return bool(((pivot > 0) & (diagonal(factor).amin(-1).square() > WELL_POSED * diagonal(Q).amax(-1))).all())
