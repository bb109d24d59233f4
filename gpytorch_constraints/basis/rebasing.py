"""Keep the default modules on the scale of the data when the data are replaced."""

import torch
from torch import nn

from .data import Data
from .defaults import InUnits, NoisePrior, mean_units, noise_units
from .pooled import PooledKernel

_FAR = 3.0


@torch.no_grad()
def rebase(model: nn.Module, data: Data) -> None:
    """Move the units, floors and priors that are far from these data. The hyperparameters keep their values."""
    for module in model.modules():
        if isinstance(module, PooledKernel) and module.batch_shape == data.batch_shape:
            variance = data.scale.square() / module.outputscale.shape[-1]
            if _is_far(module.variance, variance, _FAR**2):
                outputscale = module.outputscale
                module.variance.copy_(variance)
                module.outputscale = outputscale
        if isinstance(module, NoisePrior):
            module.follow(data)
        for name, parameter in module.named_parameters(recurse=False):
            old = getattr(module, f"{name}_constraint", None)
            if isinstance(old, InUnits):
                new = (noise_units if old.positive else mean_units)(data).to(old.unit)
                if new.unit.shape == old.unit.shape and (
                    _is_far(old.unit, new.unit, _FAR ** (1 + old.positive))
                    or ((old.origin - new.origin).abs() > _FAR * new.unit).any()
                ):
                    value = old.transform(parameter)
                    parameter.copy_(new.inverse_transform(value.maximum(2 * new.origin) if old.positive else value))
                    old.load_state_dict(new.state_dict())


def _is_far(first: torch.Tensor, second: torch.Tensor, factor: float) -> bool:
    return bool(((first > factor * second) | (second > factor * first)).any())
