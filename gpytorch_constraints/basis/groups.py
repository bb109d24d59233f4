"""Blocks of one shape form a group, and are computed in one batch.

A vector of coefficients lists the groups in turn, within a group its blocks, and within a block the functions in
row-major order.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from . import splines
from .splines import Axis


class Group(NamedTuple):
    """g blocks, each with k inputs and m functions. The constant basis is one block without inputs."""

    blocks: tuple[int, ...]
    axes: tuple[tuple[Axis, ...], ...]  # by block
    inputs: Tensor  # g x k
    extended: tuple[Tensor, ...]  # by position in the block, g x knots
    abscissae: tuple[Tensor, ...]  # likewise, g x size: the Greville points
    interpolation: tuple[Tensor | None, ...]  # likewise, g x size x size; None for hats

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(axis.size for axis in self.axes[0])

    @property
    def width(self) -> int:
        return len(self.blocks) * math.prod(self.sizes)

    def points(self) -> Tensor:
        """`g x m x k`: the grid of each block's Greville points."""
        count, sizes = len(self.blocks), self.sizes
        grid = torch.empty(count, *sizes, len(sizes), dtype=torch.float64, device=self.inputs.device)
        for position, values in enumerate(self.abscissae):
            grid[..., position] = values.view(count, *(-1 if at == position else 1 for at in range(len(sizes))))
        return grid.view(count, math.prod(sizes), len(sizes))

    def to_coefficients(self, values: Tensor) -> Tensor:
        """Interpolate `... x g x m x columns` values at the Greville points."""
        return kronecker_times(
            [size if matrix is None else matrix for size, matrix in zip(self.sizes, self.interpolation, strict=True)],
            values,
        )


def group_blocks(axes: Sequence[Axis], blocks: Sequence[tuple[int, ...]], device: torch.device) -> tuple[Group, ...]:
    blocks = blocks or [()]
    members: dict[tuple[tuple[int, int], ...], list[int]] = {}
    for number, block in enumerate(blocks):
        members.setdefault(tuple((axes[i].size, axes[i].degree) for i in block), []).append(number)

    def stacked(arrays: list[np.ndarray]) -> Tensor:
        return torch.from_numpy(np.stack(arrays)).to(device)

    groups = []
    for numbers in members.values():
        own = tuple(tuple(axes[i] for i in blocks[number]) for number in numbers)
        columns = list(zip(*own, strict=True))
        groups.append(
            Group(
                tuple(numbers),
                own,
                torch.tensor([blocks[number] for number in numbers], dtype=torch.long, device=device),
                tuple(stacked([axis.extended() for axis in column]) for column in columns),
                tuple(stacked([splines.greville(axis) for axis in column]) for column in columns),
                tuple(
                    stacked([splines.interpolation(axis) for axis in column]) if column[0].degree > 1 else None
                    for column in columns
                ),
            )
        )
    return tuple(groups)


def by_group(groups: Sequence[Group], vector: Tensor, dim: int = -1) -> list[Tensor]:
    """Split a negative dimension of coefficients into a `g x m` pair of dimensions for each group."""
    parts = vector.split([group.width for group in groups], dim)
    return [part.unflatten(dim, (len(group.blocks), -1)) for group, part in zip(groups, parts, strict=True)]


def joined(parts: Sequence[Tensor], dim: int = -1) -> Tensor:
    """Concatenate along a negative dimension, broadcasting the dimensions before it."""
    if len(parts) == 1:
        return parts[0]
    batch_shape = np.broadcast_shapes(*(part.shape[:dim] for part in parts))
    return torch.cat([part.expand(*batch_shape, *part.shape[dim:]) for part in parts], dim)


def kronecker(factors: Sequence[Tensor]) -> Tensor:
    """The Kronecker product of batches of matrices."""
    product = factors[0]
    for factor in factors[1:]:
        product = (product[..., :, None, :, None] * factor[..., None, :, None, :]).flatten(-4, -3).flatten(-2)
    return product


def kronecker_times(factors: Sequence[Tensor | int], columns: Tensor) -> Tensor:
    """`kronecker(factors) @ columns`, one square factor at a time. An integer stands for an identity of that size."""
    shape, before = columns.shape[-2:], 1
    for factor in factors:
        size = factor if isinstance(factor, int) else factor.shape[-1]
        if not isinstance(factor, int):
            product = factor.unsqueeze(-3) @ columns.reshape(*columns.shape[:-2], before, size, -1)
            columns = product.reshape(product.shape[:-3] + shape)
        before *= size
    return columns
