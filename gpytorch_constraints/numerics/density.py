"""The two terms of a normal log density, with closed-form gradients. Autograd's own cost five times as much."""

from typing import Any

import torch
from torch import Tensor
from torch.linalg import solve_triangular

_SMALL = 150  # up to this size, LAPACK's inverse is slow on a batch


def density_terms(covariance: Tensor, columns: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
    """`c' covariance^-1 c` for each column c, as `... x 1 x m`, and the log determinant, as `... x 1 x 1`.

    `factor` is the covariance's Cholesky factor, perhaps with jitter. Both terms are twice differentiable.
    """
    return _Terms.apply(covariance, columns, factor.detach())


class _Terms(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, covariance: Tensor, columns: Tensor, factor: Tensor) -> tuple[Tensor, Tensor]:
        ctx.save_for_backward(covariance, columns, factor)
        squares = solve_triangular(factor, columns, upper=False).square().sum(-2, keepdim=True)
        return squares, 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)[..., None, None]

    @staticmethod
    def backward(ctx: Any, by_squares: Tensor, by_determinant: Tensor) -> tuple[Tensor | None, Tensor, None]:
        covariance, columns, factor = ctx.saved_tensors
        if torch.is_grad_enabled():  # for a second derivative
            factor = torch.linalg.cholesky(factor @ factor.mT + (covariance - covariance.detach()))
        solved = solve_triangular(factor.mT, solve_triangular(factor, columns, upper=False), upper=True)
        weighted, by_covariance = solved * by_squares, None
        if ctx.needs_input_grad[0]:
            outer = (-weighted @ solved.mT).sum_to_size(factor.shape)
            by_covariance = outer.addcmul_(_inverse(factor), by_determinant)
        return by_covariance, 2 * weighted, None


def _inverse(factor: Tensor) -> Tensor:
    if factor.shape[-1] > _SMALL:
        return torch.cholesky_inverse(factor)
    half = solve_triangular(factor, torch.eye(factor.shape[-1], dtype=factor.dtype, device=factor.device), upper=False)
    return half.mT @ half
