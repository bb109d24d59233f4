"""Whether a model has the derivatives that the shapes need, and the finite-difference step that finds them."""

import contextlib
import math

import torch
from gpytorch.kernels import Kernel, MaternKernel, PiecewisePolynomialKernel
from torch import Tensor, nn

from ..errors import InfeasibleConstraintError, NonFiniteError
from .margins import separate_margins
from .posterior import Posterior
from .requirement import Family, Requirement, Rows

_PROBES = 8
_RUNGS_AT_ONCE = 10
_RUNGS = 40
_TOLERANCE = 1e-3


def choose_steps(posterior: Posterior, requirement: Requirement, rows: Rows) -> Tensor:
    """For each family, the longest step at which the derivative's posterior has converged.

    No fixed step serves: one too long blurs a short lengthscale, and one too short drowns a long one in rounding.
    """
    steps = rows.points.new_ones(len(requirement.families))
    for number, family in enumerate(requirement.families):
        if family.order:
            _check_kernels(posterior.model, family)
            own = (rows.family == number).nonzero().squeeze(-1)
            probes = own[torch.linspace(0, len(own) - 1, _PROBES, device=own.device).round().long().unique()]
            step, error = _converged_step(posterior, requirement, number, rows.take(probes), 1)
            if error > _TOLERANCE and family.order == 2 and not requirement.is_continuous:
                # One-sided differences inflate the curvature of a barely smooth function. Central ones do better, if
                # the model is defined just beyond the outermost points.
                with contextlib.suppress(NonFiniteError, RuntimeError):
                    central, central_error = _converged_step(posterior, requirement, number, rows.take(probes), -1)
                    step = central if central_error < 2 * error else step
            steps[number] = step
    return steps


def _converged_step(
    posterior: Posterior, requirement: Requirement, number: int, probes: Rows, sign: int
) -> tuple[Tensor, Tensor]:
    """The step and its error. With a negative sign, the stencils stay central at the ends."""
    family, count = requirement.families[number], len(probes.family)
    extent, data = requirement.extent(family), posterior.anchors[..., family.axis]
    width = float(extent[1] - extent[0]) or float(data.max() - data.min()) or 1.0
    # Powers of two keep the stencil's sites and weights exact.
    ladder = sign * 2.0 ** (
        math.floor(math.log2(width / 8)) - torch.arange(_RUNGS, dtype=data.dtype, device=data.device)
    )
    repeated = probes.take(torch.arange(count, device=data.device).repeat(_RUNGS_AT_ONCE))
    limits = requirement.limits(repeated, posterior.batch_shape, linear=False)
    found = []
    for rungs in ladder.split(_RUNGS_AT_ONCE):
        steps = [rungs.repeat_interleave(count)] * len(requirement.families)
        margins = separate_margins(posterior, requirement.functionals(repeated, steps, linear=False), *limits)
        signal = (1 - margins.rounding).clamp_min(0.25).sqrt()  # the share of the spread that is not an allowance
        found.append(
            torch.stack([(margins.distance / signal / 3).asinh(), (margins.sd * signal).log(), margins.rounding])
        )
        distance, log_sd, rounding = torch.cat(found, -1).view(3, -1, len(found) * _RUNGS_AT_ONCE, count)
        # A row that holds for certain even at the longest step, as a line's curvature does, needs no variance.
        uncertain = distance[:, :1] < 30
        growth, rounding = log_sd.diff(dim=1) * uncertain, rounding * uncertain
        change = torch.maximum(growth.abs(), distance.diff(dim=1).abs() * uncertain)
        # Rounding acts as white noise, whose effect on a maximum goes with its standard deviation, and grows
        # with the density of the points.
        noise = torch.maximum(rounding / 2, rounding.sqrt() / (5 if requirement.is_continuous else 15))
        error = torch.maximum(change, noise[:, :-1]).amax((0, 2))
        if (error < _TOLERANCE).any():
            first = (error < _TOLERANCE).int().argmax()
            return ladder[first], error[first]
        if rounding[:, -1].max() > 0.5:
            break
    # Halving the step multiplies the spread of a difference by 2^(order - nu) when the paths are too rough.
    trusted = rounding[:, 1:].amax((0, 2)) < 1e-2
    if trusted.sum() > 4 and growth[:, trusted].mean(-1).amin(-1).max() > 0.25:
        raise _too_rough(family, "the variance of that derivative grows without limit")
    return ladder[error.argmin()], error.min()


def _check_kernels(module: nn.Module, family: Family, axis: int | None = -1) -> None:
    """Refuse the rough kernels that GPyTorch ships, unless `active_dims` keeps them off the family's axis."""
    axis = family.axis if axis == -1 else axis
    active = getattr(module, "active_dims", None) if isinstance(module, Kernel) else None
    if active is not None and axis is not None:
        if axis not in active.tolist():
            return
        axis = None  # columns are renumbered below this kernel
    if isinstance(module, MaternKernel) and module.nu <= family.order:
        raise _too_rough(family, f"its Matern kernel has nu={module.nu}")
    if isinstance(module, PiecewisePolynomialKernel) and module.q < family.order:
        raise _too_rough(family, f"its PiecewisePolynomialKernel has q={module.q}")
    for name, child in module.named_children():
        if name != "likelihood":
            _check_kernels(child, family, axis)


def _too_rough(family: Family, reason: str) -> InfeasibleConstraintError:
    return InfeasibleConstraintError(
        f"{type(family.shape).__name__} limits derivative {family.order} along input {family.axis}, which this model's "
        f"functions do not have ({reason}), so the probability is 0. Use a smoother kernel: RBFKernel, or "
        f"MaternKernel(nu=2.5).",
        torch.zeros((), dtype=family.box.dtype, device=family.box.device),
    )
