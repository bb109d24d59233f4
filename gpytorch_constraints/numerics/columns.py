"""Small pieces of batched linear algebra."""

from collections.abc import Callable

import torch
from torch import Tensor


def on_columns(linear_map: Callable[[Tensor], Tensor], columns: Tensor, batch_shape: torch.Size) -> Tensor:
    """Apply a map that has `batch_shape`, folding any further leading dimensions of `columns` into more columns.

    Broadcasting would copy the map's matrix once for each of them.
    """
    leading = columns.shape[: max(0, columns.ndim - 2 - len(batch_shape))]
    if not leading:
        return linear_map(columns)
    result = linear_map(columns.flatten(0, len(leading) - 1).movedim(0, -2).flatten(-2))
    return result.unflatten(-1, (leading.numel(), -1)).movedim(-2, 0).unflatten(0, leading)


def submatrix(matrix: Tensor, rows: Tensor, columns: Tensor | None = None) -> Tensor:
    """Each member's own `members x r` rows, and `members x c` columns, of a `members x m x n` matrix."""
    matrix = matrix[torch.arange(len(matrix), device=matrix.device).unsqueeze(-1), rows]
    return matrix if columns is None else matrix.gather(-1, columns.unsqueeze(-2).expand(-1, rows.shape[-1], -1))


def packed(mask: Tensor) -> tuple[Tensor, Tensor]:
    """The positions of each member's true entries, padded to one width with others, and which are not padding."""
    index = mask.argsort(dim=-1, descending=True, stable=True)[:, : max(1, int(mask.sum(-1).max()))]
    return index, mask.gather(-1, index)


def marked(mask: Tensor) -> Tensor | slice:
    """An index for the members that a mask marks, which copies nothing if that is all of them."""
    index = mask.nonzero().squeeze(-1)
    return slice(None) if len(index) == len(mask) else index


def replaced(tensor: Tensor, members: Tensor | slice, values: Tensor) -> Tensor:
    """A copy with new values for some members."""
    tensor = tensor.clone()
    tensor[members] = values
    return tensor


def padded_cholesky(matrix: Tensor, padding: Tensor) -> tuple[Tensor, Tensor]:
    """The Cholesky factor of `matrix + diag(padding)`, and that padding, which is raised for members that need it."""
    for _ in range(40):
        padded = matrix.clone()
        padded.diagonal(dim1=-2, dim2=-1).add_(padding)
        factor, failed = torch.linalg.cholesky_ex(padded)
        if not failed.any():
            return factor, padding
        padding = padding.where(failed.unsqueeze(-1) == 0, 4 * padding)
    raise torch.linalg.LinAlgError("A covariance is far from positive semidefinite. Check the model's kernel.")
