"""A prior for an inverse problem that takes its scale from the grid, the operator and the data."""

import torch
from gpytorch.constraints import Interval, Positive
from gpytorch.kernels import Kernel, MaternKernel, ScaleKernel
from gpytorch.means import ConstantMean, Mean
from torch import Tensor

from ..numerics.sequences import fixed_normals
from .forward import ForwardMap

_LENGTHSCALE = 0.2  # of the grid's width
_WAVES = 128
_MEAN_RANGE = 20  # standard deviations either way


@torch.no_grad()
def default_prior(grid: Tensor, operator: ForwardMap, y: Tensor, given_mean: Mean | None) -> tuple[Mean, Kernel]:
    """A constant mean and a Matern 5/2 kernel, under which the data have about the level and spread that they show.

    Their raw parameters have no units, so an optimiser's steps suit data of any scale.
    """
    batch_shape = torch.broadcast_shapes(grid.shape[:-2], operator.shape[:-2], y.shape[:-1])
    offset = grid - grid.amin(-2, keepdim=True)
    width = offset.amax(-2, keepdim=True)
    lengthscale = _LENGTHSCALE * width.where(width > 0, 1.0)

    # Random waves of that lengthscale show how much of a unit variance the operator passes on.
    phase = offset / lengthscale @ fixed_normals(grid.shape[-1], _WAVES, 0, grid.device).to(grid)
    images = operator(torch.cat([torch.ones_like(phase[..., :1]), phase.cos(), phase.sin()], -1)).double()
    response, gain = images[..., 0], images[..., 1:].square().mean(-2).sum(-1) / _WAVES
    if not images.isfinite().all() or not (gain > 0).all():
        raise ValueError("forward_operator gives NaN, infinite values or only zeros; expected a non-zero linear map.")
    # Differences do not see a constant, except through rounding.
    strength = response.square().mean(-1)
    constant = ((response * y).mean(-1) / strength).where(strength > 1e-8 * gain, 0.0)
    variance = (y - constant.unsqueeze(-1) * response).square().mean(-1) / gain
    if given_mean is not None:  # it may leave the level to the kernel
        variance = variance + constant.square()
    variance = variance.where(variance > 1e-28 * constant.square(), constant.square())  # data that a constant explains
    variance = variance.where(variance > 0, 1.0)

    matern = MaternKernel(2.5, ard_num_dims=grid.shape[-1], batch_shape=batch_shape, lengthscale_constraint=_in_logs())
    kernel = ScaleKernel(matern, batch_shape=batch_shape, outputscale_constraint=_in_logs()).to(grid)
    matern.raw_lengthscale.copy_(lengthscale.log())
    kernel.raw_outputscale.copy_(variance.log())
    mean = ConstantMean(batch_shape=batch_shape, constant_constraint=Interval(0, 1)).to(grid)
    bounds, reach = mean.raw_constant_constraint, _MEAN_RANGE * variance.sqrt()
    bounds.lower_bound, bounds.upper_bound = (constant - reach).to(grid), (constant + reach).to(grid)
    return mean, kernel


def _in_logs() -> Positive:
    return Positive(transform=torch.exp, inv_transform=torch.log)
