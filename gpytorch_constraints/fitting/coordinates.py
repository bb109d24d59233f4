"""A model's parameters as optimiser coordinates that do not depend on the data's units, and places to start from."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, cast

import torch
from torch import Tensor, nn

from ..numerics.sequences import derived_seed, fixed_normals, sobol_points

# The lengthscale as a share of the inputs' range, and the noise as a share of the targets' variance.
_STARTS = ((0.3, 0.1), (1.0, 0.7), (0.1, 0.003), (3.0, 0.03), (0.3, 3.0))
_LOG_RANGE = 80.0


@dataclass(frozen=True)
class DataScales:
    """The data's location and spread, in the model's own units, with one entry per batch member."""

    input_range: Tensor  # ... x 1 x d
    target_mean: Tensor
    target_variance: Tensor

    @classmethod
    def of(cls, x: Tensor, y: Tensor, event_ndim: int) -> "DataScales":
        spread = x.amax(-2, keepdim=True) - x.amin(-2, keepdim=True)
        variance, mean = torch.var_mean(y.flatten(-event_ndim), -1, correction=0)
        variance = variance.where(variance > 0, mean.square().where(mean != 0, 1.0))
        return cls(spread.where(spread > 0, 1.0), mean, variance)


@dataclass(frozen=True)
class _Block:
    """One parameter. A one-sided constraint makes its coordinate the log of the distance to the bound."""

    parameter: Tensor
    owner: nn.Module
    name: str
    constraint: Any
    unit: Tensor | float

    def _bounds(self) -> tuple[Tensor, Tensor]:
        return self.constraint.lower_bound.double(), self.constraint.upper_bound.double()

    def _is_free(self) -> bool:
        if self.constraint is None or hasattr(self.constraint, "raw_has_no_units"):
            return True
        sides = sum(bool(bound.isfinite().all()) for bound in self._bounds())
        return sides == 0 or (sides == 2 and self.constraint.enforced)  # a sigmoid's input is a good coordinate

    def of_raw(self, raw: Tensor) -> Tensor:
        return raw / self.unit if self._is_free() else self.of_value(self.constraint.transform(raw))

    def of_value(self, value: Tensor) -> Tensor:
        if self.constraint is None:
            return value / self.unit
        lower, upper = self._bounds()
        share = ((value - lower) / (upper - lower)).clamp(1e-4, 1 - 1e-4)
        if (upper - lower).isfinite().all():
            return (
                self.constraint.inverse_transform(lower + share * (upper - lower)) if self._is_free() else share.logit()
            )
        if self._is_free():
            return self.constraint.inverse_transform(value)
        bound, sign = (lower, 1) if lower.isfinite().all() else (upper, -1)
        return (sign * (value - bound)).maximum(1e-3 * bound.abs()).log().clamp_min(-_LOG_RANGE)

    def raw(self, coordinate: Tensor) -> Tensor:
        if self._is_free():
            return coordinate * self.unit
        lower, upper = self._bounds()
        if (upper - lower).isfinite().all():
            return lower + coordinate.sigmoid() * (upper - lower)
        bound, sign = (lower, 1) if lower.isfinite().all() else (upper, -1)
        distance = coordinate.clamp(-_LOG_RANGE, _LOG_RANGE).exp() + 1e-10 * bound.abs()
        return self.constraint.inverse_transform(bound + sign * distance)


class Coordinates:
    """Packs the trainable parameters into `members x size`."""

    def __init__(self, module: nn.Module, scales: DataScales, members: int) -> None:
        self.scales, self.members = scales, members
        blocks: dict[Tensor, _Block] = {}
        for owner in module.modules():
            for name, parameter in owner.named_parameters(recurse=False):
                if parameter.requires_grad:
                    constraint = getattr(owner, f"{name}_constraint", None)
                    unit = 1.0 if constraint is not None else self._unit(owner, name, parameter)
                    blocks.setdefault(parameter, _Block(parameter, owner, name, constraint, unit))
        self._blocks = list(blocks.values())
        self._has_constant = any(
            name.endswith(("raw_constant", "mean_module.bias")) for name, _ in module.named_parameters()
        )

    def _unit(self, owner: nn.Module, name: str, parameter: Tensor) -> Tensor | float:
        """The size of a large change in a parameter that has no bound."""
        sd = self.scales.target_variance.sqrt()
        if hasattr(owner, "raw_units"):  # a module of the package's own says so itself
            return cast(Any, owner).raw_units()
        if name == "inducing_points":
            return _to_shape(self.scales.input_range, parameter.shape) / 10
        if name in ("raw_constant", "covar_factor") or (name == "bias" and hasattr(owner, "weights")):
            return _per_member(sd, parameter.shape)
        if name == "weights":
            return _per_member(sd, parameter.shape) / _to_shape(self.scales.input_range.mT, parameter.shape)
        return 1.0

    def pack(self, parts: Sequence[Tensor]) -> Tensor:
        return torch.cat([part.reshape(self.members, -1) for part in parts], -1)

    def current(self) -> Tensor:
        return self.pack([block.of_raw(block.parameter.detach().double()) for block in self._blocks])

    def values(self, x: Tensor) -> dict[Tensor, Tensor]:
        """Each parameter's raw value at these coordinates."""
        parts = x.split([block.parameter.numel() // self.members for block in self._blocks], -1)
        return {
            b.parameter: b.raw(part.reshape(b.parameter.shape)) for b, part in zip(self._blocks, parts, strict=True)
        }

    def start(self, number: int, seed: int) -> Tensor:
        """A start on the data's scale. Parameters of unknown meaning keep their values, or move a little if bounded."""
        if number < len(_STARTS):
            length, noise = _STARTS[number]
        else:
            first, second = sobol_points(1, 2, seed, number)[0].tolist()
            length, noise = 0.03 * 100**first, 1e-3**second
        mean, variance = self.scales.target_mean, self.scales.target_variance
        signal = (variance if self._has_constant else variance + mean.square()) * max(1.0, length)
        by_member = {
            "raw_outputscale": signal,
            "raw_var": signal,
            "raw_noise": noise * variance,
            "raw_task_noises": noise * variance,
            "raw_constant": mean,
        }
        parts = []
        for position, block in enumerate(self._blocks):
            shape, part = block.parameter.shape, block.of_raw(block.parameter.detach().double())
            if block.name == "raw_lengthscale":
                active, spread = getattr(block.owner, "active_dims", None), self.scales.input_range
                spread = spread if active is None or int(active.max()) >= spread.shape[-1] else spread[..., active]
                part = block.of_value(length * math.sqrt(spread.shape[-1]) * _to_shape(spread, shape))
            elif hasattr(block.owner, "raw_start"):
                part = block.of_raw(cast(Any, block.owner).raw_start(length).double())
            elif block.name in by_member:
                part = block.of_value(_per_member(by_member[block.name], shape))
            elif block.constraint is not None:
                size = part.numel() // self.members
                part = (
                    part.reshape(self.members, -1)
                    + fixed_normals(size, 1, derived_seed(seed, number, position), part.device).T / 2
                )
            parts.append(part)
        return self.pack(parts)


def _to_shape(value: Tensor, shape: torch.Size) -> Tensor:
    """Broadcast to `shape`, averaging over the dimensions that do not fit."""
    while value.ndim > len(shape):
        value = value.mean(0)
    for dim in range(-value.ndim, 0):
        if value.shape[dim] != shape[dim]:
            value = value.mean(dim, keepdim=True)
    return value.expand(shape)


def _per_member(value: Tensor, shape: torch.Size) -> Tensor:
    """Like `_to_shape`, for a value whose dimensions are the leading ones."""
    return _to_shape(value.reshape(value.shape + (1,) * (len(shape) - value.ndim)), shape)
