"""A mean or a limit, as a function of all inputs, split into one part for each block."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from ..numerics.sequences import sobol_points
from .bases import BSplineBasis
from .groups import joined

Function = Callable[[Tensor], Tensor]  # from q x d points to ... x q values

_PROBES = 32


def block_parts(function: Function, basis: BSplineBasis, points: Tensor, blocks: Sequence[int]) -> Tensor:
    """`... x g x m`: the parts of some blocks at their `g x m x k` points. Block 0 gets the constant."""
    anchor = basis.domain.nan_to_num(posinf=1.0, neginf=-1.0).mean(0).to(points.device)
    inputs = torch.tensor(
        [basis._blocks[block] if basis._blocks else () for block in blocks], dtype=torch.long, device=points.device
    )
    whole = anchor.expand(*points.shape[:2], -1).scatter(-1, inputs.unsqueeze(-2).expand_as(points), points)
    values = function(whole.flatten(0, 1)).unflatten(-1, points.shape[:2])
    if len(basis._blocks) <= 1:
        return values
    later = torch.tensor([block > 0 for block in blocks], device=points.device)
    return values - (function(anchor.unsqueeze(0)) * later).unsqueeze(-1)


@torch.no_grad()
def check_additive(
    function: Function, basis: BSplineBasis, name: str, dtype: torch.dtype, device: torch.device
) -> None:
    """Refuse a function that is not the sum of its parts. `dtype` is the precision in which it computes."""
    lower, upper = basis.domain.nan_to_num(posinf=1.0, neginf=-1.0).to(device)
    if len(basis._blocks) == 1 and len(basis._blocks[0]) == len(lower):
        return
    probes = lower + (upper - lower) * sobol_points(_PROBES, len(lower), 0).to(device)
    parts = torch.cat(
        [
            block_parts(function, basis, probes[:, group.inputs].transpose(0, 1), group.blocks)
            for group in basis._on(device)
        ],
        -2,
    )
    whole, total = function(probes), parts.sum(-2)
    size = whole.nan_to_num(0.0, 0.0, 0.0).abs().amax(-1, keepdim=True) + parts.abs().sum(-2)
    agree = (whole == total) | ((whole - total).abs() <= 50 * torch.finfo(dtype).eps * parts.shape[-2] * size)
    if not agree.all():
        raise ValueError(
            f"{name} is not additive over the blocks {basis.blocks}: it differs from the sum of its parts by up to "
            f"{float((whole - total).abs().max()):.3g}. Expected a sum of one function per block, which ignores "
            "inactive inputs. Put the inputs that it links in one block."
        )


def interpolant(function: Function, basis: BSplineBasis, device: torch.device) -> Tensor:
    """The `... x M` coefficients of the spline that equals an additive function at the Greville points."""
    return joined(
        [
            group.to_coefficients(block_parts(function, basis, group.points(), group.blocks).unsqueeze(-1)).flatten(-3)
            for group in basis._on(device)
        ]
    )
