"""Differentiable solves with the covariance of a model's data."""

import functools
from typing import Any

import torch
from linear_operator import LinearOperator
from linear_operator.operators import LowRankRootAddedDiagLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from linear_operator.utils.errors import NanError
from torch import Tensor

from ..errors import NonFiniteError
from .columns import on_columns

_MANY_ROWS = 1024


class Solver:
    """Solves by one Cholesky factor, or by Woodbury's identity if the covariance is large and of low rank."""

    def __init__(self, covariance: LinearOperator) -> None:
        # Only an evaluated kernel shows its rank. Woodbury's identity rounds more, so few rows go without it.
        covariance = covariance.evaluate_kernel() if covariance.shape[-1] > _MANY_ROWS else covariance
        self.batch_shape = covariance.batch_shape
        self.is_low_rank = isinstance(covariance, LowRankRootAddedDiagLinearOperator)
        if self.is_low_rank:  # the operator's own solve gives a wrong gradient
            self._root, self._diagonal = covariance._linear_op.root.to_dense(), covariance._diag_tensor.diagonal()
        else:
            self._matrix = covariance.to_dense()

    @property
    def can_halve(self) -> bool:
        """Whether `half_solve` may be used: it passes no gradient to the covariance."""
        return not self.is_low_rank and not (self._matrix.requires_grad and torch.is_grad_enabled())

    def solve(self, columns: Tensor) -> Tensor:
        if self.is_low_rank:
            return on_columns(self._woodbury, columns, self.batch_shape)
        return on_columns(functools.partial(_Solve.apply, self._matrix, self._factor), columns, self.batch_shape)

    def half_solve(self, columns: Tensor) -> Tensor:
        """The solve with the Cholesky factor alone."""
        solve = functools.partial(torch.linalg.solve_triangular, self._factor, upper=False)
        return on_columns(solve, columns, self.batch_shape)

    @functools.cached_property
    def _factor(self) -> Tensor:
        try:
            with torch.inference_mode(False), torch.no_grad():
                return psd_safe_cholesky(self._matrix)
        except NanError as error:
            raise NonFiniteError(
                "The model's covariance is NaN at its training inputs. Check its parameters and its kernel."
            ) from error

    def _woodbury(self, columns: Tensor) -> Tensor:
        root, diagonal = self._root, self._diagonal.unsqueeze(-1)
        scaled, identity = root / diagonal, torch.eye(root.shape[-1], dtype=root.dtype, device=root.device)
        factor = torch.linalg.cholesky(root.mT @ scaled + identity)
        return columns / diagonal - scaled @ torch.cholesky_solve(scaled.mT @ columns, factor)


class _Solve(torch.autograd.Function):
    """`matrix^-1 columns`. The backward pass is one more solve, where autograd's through the factor is cubic."""

    @staticmethod
    def forward(ctx: Any, matrix: Tensor, factor: Tensor, columns: Tensor) -> Tensor:
        half = torch.linalg.solve_triangular(factor, columns, upper=False)
        solution = torch.linalg.solve_triangular(factor.mT, half, upper=True)
        ctx.save_for_backward(matrix, factor, solution)
        return solution

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, None, Tensor]:
        matrix, factor, solution = ctx.saved_tensors
        by_columns = _Solve.apply(matrix, factor, upstream)
        return -by_columns @ solution.mT if ctx.needs_input_grad[0] else None, None, by_columns
