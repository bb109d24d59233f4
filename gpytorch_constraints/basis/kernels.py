"""A model's mean and kernels, checked and evaluated at the Greville points of a group of blocks."""

from collections.abc import Sequence
from typing import Any

import torch
from gpytorch.kernels import Kernel
from gpytorch.means import ConstantMean, ZeroMean
from linear_operator import LinearOperator, to_dense, to_linear_operator
from linear_operator.operators import KroneckerProductLinearOperator
from torch import Tensor, nn

from .bases import BSplineBasis
from .groups import Group
from .interpolation import block_parts, check_additive
from .pooled import PooledKernel


def checked_kernels(covar_module: Any, basis: BSplineBasis) -> nn.Module:
    """One kernel, or a module list with one for each block."""
    if isinstance(covar_module, PooledKernel):
        return covar_module
    is_list = isinstance(covar_module, list | tuple | nn.ModuleList)
    kernels, blocks = list(covar_module) if is_list else [covar_module] * len(basis._blocks), basis.blocks
    if not blocks or len(kernels) != len(blocks) or not all(isinstance(kernel, Kernel) for kernel in kernels):
        raise ValueError(
            f"covar_module is {[type(k).__name__ for k in kernels] if is_list else type(covar_module).__name__}, and "
            f"the basis has {len(blocks)} block(s); expected one GPyTorch kernel for each block, or one for them all."
        )
    if not is_list and len(set(map(len, blocks))) > 1:
        raise ValueError(
            f"covar_module is one kernel, but the blocks {blocks} differ in size. Pass a list with a kernel per block."
        )
    for kernel, block in zip(kernels, blocks, strict=True):
        parts = [part for part in kernel.modules() if isinstance(part, Kernel)]
        columns = [int(part.active_dims.max()) + 1 for part in parts if part.active_dims is not None]
        counts = [part.ard_num_dims for part in parts if part.ard_num_dims is not None and not columns]
        if max(columns, default=0) > len(block) or any(count != len(block) for count in counts):
            raise ValueError(
                f"The kernel of block {block} expects {max(columns or counts)} input(s), but it sees only that block's "
                f"{len(block)} column(s), numbered from 0. Change its ard_num_dims or active_dims."
            )
    return nn.ModuleList(kernels) if is_list else covar_module


def block_means(mean_module: nn.Module, basis: BSplineBasis, points: Tensor, blocks: Sequence[int]) -> Tensor:
    """`g x ... x m`, for `g x ... x m x k` points. A constant comes back expanded, which marks it as one."""
    if type(mean_module) in (ConstantMean, ZeroMean):
        value = mean_module(points.new_zeros(1, 1)) * points.new_tensor([block == 0 for block in blocks])
        return _leading(value.unsqueeze(-1), points.ndim - 1, 1).expand(*[-1] * (points.ndim - 2), points.shape[-2])
    if blocks[0] == 0:
        check_additive(mean_module, basis, "The mean", torch.float64, points.device)
    return _leading(block_parts(mean_module, basis, points.flatten(1, -2), blocks), points.ndim - 1, 1)


def block_covariances(covar_module: nn.Module, group: Group, points: Tensor) -> LinearOperator:
    """`g x ... x m x m`, for `g x ... x m x k` points."""
    if isinstance(covar_module, PooledKernel):
        flat = points.flatten(1, -2)
        on_grid = len(group.sizes) > 1 and not points.requires_grad and torch.equal(flat, group.points())
        factors = covar_module(group.abscissae if on_grid else flat.unbind(-1), group.inputs, group.blocks)
        factors = [_leading(factor, points.ndim, 2) for factor in factors]
        if on_grid:
            return KroneckerProductLinearOperator(*factors)
        return to_linear_operator(factors[0] if len(factors) == 1 else torch.stack(factors).prod(0))
    if isinstance(covar_module, nn.ModuleList) or len(group.blocks) == 1:
        kernels = [covar_module[b] for b in group.blocks] if isinstance(covar_module, nn.ModuleList) else [covar_module]
        own = [to_dense(kernel(block.flatten(0, -2))) for kernel, block in zip(kernels, points, strict=True)]
        return to_linear_operator(_leading(torch.stack(torch.broadcast_tensors(*own), -3), points.ndim, 2))
    return to_linear_operator(to_dense(covar_module(points)))


def _leading(value: Tensor, ndim: int, event_ndim: int) -> Tensor:
    """Move the dimension of blocks, which comes just before the event's, to the front of `ndim` dimensions."""
    return value[(None,) * (ndim - value.ndim)].movedim(-1 - event_ndim, 0)
