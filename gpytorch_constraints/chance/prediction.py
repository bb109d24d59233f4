"""A posterior that outlives the call that made it, and its distribution at any points."""

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..evaluation import exact_algebra, outputs_in_batch, scratch_state, seeded
from ..inputs import as_points, broadcast_shape
from ..numerics.normal import DeferredCovariance, ExactMultitaskNormal, ExactNormal
from .functionals import values
from .posterior import DerivedGP, Posterior, describe

_ROWS_AT_ONCE = 512
_MOST_ROWS = 30_000


class _CopyWithoutGraph(TorchFunctionMode):
    """`deepcopy` refuses tensors that have a graph, and a model that has been called keeps some in its caches."""

    def __torch_function__(self, function: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is Tensor.__deepcopy__ and not args[0].is_leaf:
            return args[0].detach().clone()
        return function(*args, **(kwargs or {}))


@contextlib.contextmanager
def constants() -> Iterator[None]:
    """What is made here has no graph, and may enter one later."""
    with torch.inference_mode(False), torch.no_grad():
        yield


def _copy(model: Any) -> Any:
    """A deep copy that passes over the modules' own `__deepcopy__`: SGPR's would share its likelihood."""
    memo = {id(module): object.__new__(type(module)) for module in model.modules()}
    with _CopyWithoutGraph():
        for module in model.modules():
            memo[id(module)].__setstate__(copy.deepcopy(module.__getstate__(), memo))
    return memo[id(model)]


def frozen_copy(model: Any) -> Any:
    """A copy in eval mode whose parameters take no gradient."""
    with constants():
        duplicate = _copy(model)
        duplicate.zero_grad()
        return duplicate.requires_grad_(False).eval()


def frozen_posterior(model: Any) -> Posterior:
    """The posterior of a private float64 copy of the model. Use it within `exact_algebra`."""
    if isinstance(model, DerivedGP):
        return model._posterior()
    with constants():
        description = describe(model)
        description = description._replace(anchors=description.anchors.clone())
        with scratch_state(model, training=False):
            private = _copy(model)
        with exact_algebra(), seeded(0, description.anchors.device):
            return Posterior(private, description)


def predict(posterior: Posterior, x: Any) -> MultivariateNormal:
    """The distribution at `... x q x d` points. Means and variances cost time and memory linear in q."""
    x = as_points(x, "x", posterior.num_inputs).to(posterior.device, torch.float64)
    x = x.expand(*broadcast_shape(x_batch=x.shape[:-2], model_batch=posterior.batch_shape), -1, -1)
    dtype = posterior.dtype
    outputs, size = posterior.num_outputs, max(1, _ROWS_AT_ONCE // posterior.num_outputs)

    def moments(points: Tensor) -> tuple[Tensor, Tensor]:
        with exact_algebra():
            mean, covariance = _moments(posterior, points)
        return mean, (covariance + covariance.mT) / 2

    def whole_covariance() -> Tensor:
        if x.shape[-2] * outputs > _MOST_ROWS:
            raise ValueError(
                f"The joint covariance of {x.shape[-2] * outputs:,} values would not fit; the limit is {_MOST_ROWS:,}. "
                "Use fewer points for joint draws. Means and variances have no limit."
            )
        return covariance if x.shape[-2] <= size else moments(x)[1]

    means, variances = [], []
    for part in x.split(size, -2):
        mean, covariance = moments(part)
        means.append(mean)
        variances.append(covariance.diagonal(dim1=-2, dim2=-1).clamp_min(0))
    mean, deferred = (
        torch.cat(means, -1).to(dtype),
        DeferredCovariance.of(torch.cat(variances, -1).to(dtype), whole_covariance),
    )
    if posterior.event_ndim == 1:
        return ExactNormal(mean, deferred)
    return ExactMultitaskNormal(mean.unflatten(-1, (-1, outputs)), deferred)


def _moments(posterior: Posterior, x: Tensor) -> tuple[Tensor, Tensor]:
    leading, outputs = x.shape[: x.ndim - 2 - len(posterior.batch_shape)], posterior.num_outputs
    if not leading or posterior.event_ndim == 1 or outputs_in_batch(posterior.model):
        return posterior.moments(values(x, outputs))[:2]
    # A multitask model may keep its tasks in a batch dimension, so the batches of x go in as more points.
    means, blocks, size = [], [], x.shape[-2] * outputs
    for part in x.flatten(0, len(leading) - 1).split(max(1, _ROWS_AT_ONCE // 2 // size)):
        mean, covariance, _, _ = posterior.moments(values(part.movedim(0, -3).flatten(-3, -2), outputs))
        means.append(mean.unflatten(-1, (-1, size)).movedim(-2, 0))
        covariance = covariance.unflatten(-1, (-1, size)).unflatten(-3, (-1, size))
        blocks.append(covariance.diagonal(dim1=-4, dim2=-2).movedim(-1, 0))
    return torch.cat(means).unflatten(0, leading), torch.cat(blocks).unflatten(0, leading)
