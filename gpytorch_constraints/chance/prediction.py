"""A posterior that outlives the call that made it, and its distribution at any points."""

import contextlib
import copy
import math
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

_FEW_ROWS, _BLOCK, _ENTRIES = 256, 32, 2**21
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
    # A copy, since the covariance may be computed after the caller has changed x.
    x = as_points(x, "x", posterior.num_inputs).to(posterior.device, torch.float64, copy=True)
    x = x.expand(*broadcast_shape(x_batch=x.shape[:-2], model_batch=posterior.batch_shape), -1, -1)
    outputs, rows = posterior.num_outputs, x.shape[-2] * posterior.num_outputs

    def whole_covariance() -> Tensor:
        if rows > (most := int(_MOST_ROWS / math.sqrt(x.shape[:-2].numel()))):
            raise ValueError(
                f"The joint covariance of {rows:,} values would not fit; for the batch shape {tuple(x.shape[:-2])} the "
                f"limit is {most:,}. Use fewer points for joint draws. Means and variances have no limit."
            )
        matrix = _moments(posterior, x)[1] if covariance is None else covariance
        return (matrix + matrix.mT).div_(2)

    if rows <= _FEW_ROWS and x.shape[:-2].numel() * rows**2 <= 32 * _ENTRIES:
        mean, covariance = _moments(posterior, x)
        variance = covariance.diagonal(dim1=-2, dim2=-1)
    else:
        (mean, variance), covariance = _marginals(posterior, x), None
    mean = mean.to(posterior.dtype)
    deferred = DeferredCovariance.of(variance.clamp_min(0).to(posterior.dtype), whole_covariance)
    if posterior.event_ndim == 1:
        return ExactNormal(mean, deferred)
    return ExactMultitaskNormal(mean.unflatten(-1, (-1, outputs)), deferred)


def _marginals(posterior: Posterior, x: Tensor) -> tuple[Tensor, Tensor]:
    """Means and variances, from a batch of small blocks, so that few covariances are computed in vain."""
    count, size = x.shape[-2], max(1, _BLOCK // posterior.num_outputs)
    order = torch.arange(-(-count // size) * size, device=x.device).clamp_max(count - 1).view(-1, size)
    at_once = max(1, _ENTRIES // (x.shape[:-2].numel() * _BLOCK * (posterior.anchors.shape[-2] + 512)))
    means, variances = [], []
    for part in order.split(at_once):
        mean, covariance = _moments(posterior, x[..., part, :].movedim(-3, 0))
        means.append(mean.movedim(0, -2).flatten(-2))
        variances.append(covariance.diagonal(dim1=-2, dim2=-1).movedim(0, -2).clone().flatten(-2))
    rows = count * posterior.num_outputs
    return torch.cat(means, -1)[..., :rows], torch.cat(variances, -1)[..., :rows]


@exact_algebra()
def _moments(posterior: Posterior, x: Tensor) -> tuple[Tensor, Tensor]:
    leading, outputs = x.shape[: x.ndim - 2 - len(posterior.batch_shape)], posterior.num_outputs
    if not leading or posterior.event_ndim == 1 or outputs_in_batch(posterior.model):
        return posterior.moments(values(x, outputs))[:2]
    # A multitask model may keep its tasks in a batch dimension, so the batches of x go in as more points.
    means, blocks, size = [], [], x.shape[-2] * outputs
    for part in x.flatten(0, len(leading) - 1).split(max(1, _FEW_ROWS // size)):
        mean, covariance, _, _ = posterior.moments(values(part.movedim(0, -3).flatten(-3, -2), outputs))
        means.append(mean.unflatten(-1, (-1, size)).movedim(-2, 0))
        covariance = covariance.unflatten(-1, (-1, size)).unflatten(-3, (-1, size))
        blocks.append(covariance.diagonal(dim1=-4, dim2=-2).movedim(-1, 0))
    return torch.cat(means).unflatten(0, leading), torch.cat(blocks).unflatten(0, leading)
