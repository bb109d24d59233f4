"""A differentiable solve with a Cholesky factor that is computed once and has no graph of its own."""

from typing import Any

import torch
from torch import Tensor


def solve_with_factor(matrix: Tensor, factor: Tensor, columns: Tensor) -> Tensor:
    """`matrix^-1 columns`. The backward pass is one more solve, where autograd's through the factor is cubic."""
    return _Solve.apply(matrix, factor, columns)


class _Solve(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, matrix: Tensor, factor: Tensor, columns: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, columns, upper=False)
        solution = torch.linalg.solve_triangular(factor.mT, half, upper=True)
        ctx.save_for_backward(matrix, factor, solution)
        return solution

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, Tensor]:
        matrix, factor, solution = ctx.saved_tensors
        by_columns = solve_with_factor(matrix, factor, upstream)
        return -by_columns @ solution.mT if ctx.needs_input_grad[0] else None, None, by_columns
