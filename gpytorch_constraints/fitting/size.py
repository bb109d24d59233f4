"""Refuse, before it is formed, a covariance that direct solves could not hold."""

import math

import torch
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator
from linear_operator.operators import LowRankRootAddedDiagLinearOperator, LowRankRootLinearOperator

_MOST_ENTRIES = 2**30  # 8 GiB, and a gradient takes several such matrices
_PROBE_ENTRIES = 2**22


def check_square(members: int, size: int, what: str, remedy: str) -> None:
    if members * size**2 > _MOST_ENTRIES:
        batch = f" in each of {members:,} batch members" if members > 1 else ""
        raise ValueError(
            f"{size:,} {what}{batch} make a covariance of {8 * members * size**2 / 2**30:,.0f} GiB; the limit is "
            f"{8 * _MOST_ENTRIES // 2**30} GiB. {remedy}"
        )


@torch.no_grad()
def check_training_size(covariance: LinearOperator) -> None:
    """For a kernel that is yet to be evaluated. One of low rank, as SGPR's is, may have any size."""
    if not isinstance(covariance, LazyEvaluatedKernelTensor) or covariance.shape.numel() <= _MOST_ENTRIES:
        return
    members, size = covariance.batch_shape.numel(), covariance.shape[-1]
    tasks = size // covariance.x1.shape[-2]
    corner = slice(tasks * max(2, math.isqrt(_PROBE_ENTRIES // members) // tasks))
    probe = covariance[..., corner, corner].evaluate_kernel()
    if not isinstance(probe, LowRankRootLinearOperator | LowRankRootAddedDiagLinearOperator):
        remedy = "Use fewer rows or members, an InducingPointKernel, a variational model, or BasisGP."
        check_square(members, size, "observations", remedy)
