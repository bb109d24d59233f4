"""The one operator that linear_operator lacks for describing a structured QP."""

from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import RootLinearOperator, SumLinearOperator
from torch import Tensor

from ...inputs import as_unchecked_tensor, broadcast_shape, common_dtype


class BlockDiagonal(LinearOperator):
    """A block-diagonal matrix whose blocks may be rectangular and of different sizes.

    Args:
        blocks: Matrices of shape `... x rows x columns`, whose batch dimensions broadcast. A block may have no rows.

    Example:
        >>> BlockDiagonal(torch.ones(1, 2), torch.eye(3)).shape
        torch.Size([4, 5])
    """

    def __init__(self, *blocks: Any) -> None:
        tensors = [as_unchecked_tensor(block, "A block") for block in blocks]
        if not tensors or any(block.ndim < 2 for block in tensors):
            raise ValueError(
                f"BlockDiagonal got blocks of shapes {[tuple(block.shape) for block in tensors]}; expected one or more "
                "matrices, each as an argument of its own."
            )
        batch_shapes = dict.fromkeys(block.shape[:-2] for block in tensors)
        batch_shape = broadcast_shape(**{f"batch {number}": shape for number, shape in enumerate(batch_shapes)})
        dtype = common_dtype(*tensors)
        self.blocks = [block.to(dtype).expand(*batch_shape, -1, -1) for block in tensors]
        self._shape = batch_shape + tuple(sum(block.shape[dim] for block in tensors) for dim in (-2, -1))
        super().__init__(*self.blocks)

    def __add__(self, other: Any) -> LinearOperator:
        if isinstance(other, RootLinearOperator):  # the inherited method would multiply the root out
            return SumLinearOperator(self, other)
        return super().__add__(other)

    def _size(self) -> torch.Size:
        return torch.Size(self._shape)

    def _transpose_nonbatch(self) -> "BlockDiagonal":
        return BlockDiagonal(*(block.mT for block in self.blocks))

    def _matmul(self, rhs: Tensor) -> Tensor:
        if rhs.ndim == 1:
            return self._matmul(rhs.unsqueeze(-1)).squeeze(-1)
        parts = rhs.split([block.shape[-1] for block in self.blocks], -2)
        return torch.cat([block @ part for block, part in zip(self.blocks, parts, strict=True)], -2)

    def _expand_batch(self, batch_shape: torch.Size) -> "BlockDiagonal":
        return BlockDiagonal(*(block.expand(*batch_shape, -1, -1) for block in self.blocks))

    def to_dense(self) -> Tensor:
        strips, start = [], 0
        for block in self.blocks:
            strips.append(torch.nn.functional.pad(block, (start, self.shape[-1] - start - block.shape[-1])))
            start += block.shape[-1]
        return torch.cat(strips, -2)
