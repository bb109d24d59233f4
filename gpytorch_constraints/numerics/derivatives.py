"""Gradients that cannot be differentiated again, and say so."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import Tensor

_Backward = Callable[..., tuple[Tensor | None, ...]]


def first_order(backward: _Backward) -> _Backward:
    """For the `backward` of a function that saves its inputs. With `once_differentiable`, a Hessian would quietly lack
    this function's terms.
    """

    @functools.wraps(backward)
    def guarded(ctx: Any, *upstream: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.is_grad_enabled():
            return backward(ctx, *upstream)
        return _Tied.apply(functools.partial(backward, ctx, *upstream), *ctx.saved_tensors, *upstream)

    return guarded


def to_first_order(value: Tensor) -> Tensor:
    """The value, whose graph is right only for a first derivative."""
    return _Identity.apply(value)


class _Tied(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gradients: _Backward, *inputs: Tensor) -> tuple[Tensor | None, ...]:
        return gradients()

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor) -> NoReturn:
        raise RuntimeError(
            "Quadratic programs, probabilities and Lanczos roots give first derivatives only, and such a gradient was "
            "differentiated again. Use finite differences of the gradient."
        )


class _Identity(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, value: Tensor) -> Tensor:
        ctx.save_for_backward(value)
        return value.clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor]:
        return (upstream.clone(),)
