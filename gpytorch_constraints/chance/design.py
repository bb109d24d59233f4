"""Sets of points in a domain: a coarse one to start from, and fine ones to look for what it misses."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.sequences import derived_seed, sobol_points
from .margins import Margins
from .requirement import Requirement, Rows, join

_FINE_LINE_POINTS = 1024
_FINE_POINTS = 4096
_MOST_DATA_POINTS = 512


class FirstPoints(NamedTuple):
    on_line: int  # for each family
    in_box: int  # for all of them together


ALL_FIRST_POINTS = FirstPoints(64, 256)


def coarse_rows(requirement: Requirement, first: FirstPoints = ALL_FIRST_POINTS) -> Rows:
    """The user's points; or an even grid on a line; or corners, faces and interior of a box."""
    if not requirement.is_continuous:
        return requirement.given()
    parts = []
    for number, family in enumerate(requirement.families):
        free = _free_inputs(family.box)
        if free == 1:
            unit = torch.linspace(0, 1, first.on_line, dtype=torch.float64, device="cpu").unsqueeze(-1)
        else:
            corners = _corners(free)
            count = max(first.in_box // 8, first.in_box // len(requirement.families))
            unit = torch.cat([corners[:: 1 + 2 * (len(corners) // 128)], _scattered(count, free, 0)])
        parts.append(requirement.rows(number, _place(unit, family.box).unique(dim=0)))
    return join(parts)


def fine_rows(
    requirement: Requirement, anchors: Tensor, rows: Rows, margins: Margins, seed: int, times: int = 1
) -> Rows:
    """Fresh rows: all over each box, at the data, and around those of `rows` that are most at risk."""
    generator = torch.Generator().manual_seed(seed)
    data = anchors.reshape(-1, anchors.shape[-1])
    data = data[torch.randperm(len(data), generator=generator, device="cpu")[:_MOST_DATA_POINTS].to(data.device)]
    parts = []
    for number, family in enumerate(requirement.families):
        free = _free_inputs(family.box)
        if free == 1:
            unit = sobol_points(_FINE_LINE_POINTS * times, 1, derived_seed(seed, number))
        else:
            count = max(512, _FINE_POINTS // len(requirement.families)) * times if free else 0
            unit = torch.cat([_corners(free), _scattered(count, free, derived_seed(seed, number))])
        parts.append(requirement.rows(number, torch.cat([_place(unit, family.box), data.clamp(*family.box)])))
    on_line = all(_free_inputs(family.box) <= 1 for family in requirement.families)
    parts.append(_neighbours(requirement, rows, margins, (128 if on_line else _FINE_POINTS) * times, generator))
    return join(parts)


def resolution(requirement: Requirement, rows: Rows) -> Tensor:
    """The spacing in each input of an even grid with as many points as the coarsest family has."""
    counts = rows.family.bincount().tolist()
    spacings = [
        (family.box[1] - family.box[0]) / count ** (1 / max(1, _free_inputs(family.box)))
        for family, count in zip(requirement.families, counts, strict=True)
    ]
    return torch.stack(spacings).amax(0)


def _neighbours(requirement: Requirement, rows: Rows, margins: Margins, count: int, generator: torch.Generator) -> Rows:
    """Points near risky rows, at scales from a thousandth to a third of the box."""
    distance = margins.distance[..., : len(rows.family)].reshape(-1, len(rows.family)).clamp(-1e4, 30)
    risk = 3 * torch.special.log_ndtr(-distance).softmax(-1) + (-20 * distance).softmax(-1)
    centres = rows.take(torch.multinomial(risk.sum(0).cpu(), count, True, generator=generator).to(risk.device))
    lower, upper = torch.stack([family.box for family in requirement.families])[centres.family].unbind(-2)
    size, keep_face, move = torch.rand(3, *lower.shape, dtype=torch.float64, generator=generator, device="cpu").to(
        lower
    )
    shift = (upper - lower) * 10 ** (-0.5 - 2.5 * size[:, :1].square()) * (2 * move - 1)
    # Extremes favour faces and edges, so a point that lies on one mostly stays there.
    on_face = (centres.points == lower) | (centres.points == upper)
    shift = shift * ~(on_face & (keep_face < 0.7) & ~on_face.all(-1, keepdim=True))
    return Rows(centres.family, (centres.points + shift).clamp(lower, upper))


def _free_inputs(box: Tensor) -> int:
    return int((box[0] < box[1]).sum())


def _corners(dimension: int) -> Tensor:
    return (
        torch.arange(2**dimension, device="cpu").unsqueeze(-1) >> torch.arange(dimension, device="cpu") & 1
    ).double()


def _scattered(count: int, dimension: int, seed: int) -> Tensor:
    """Sobol points in the unit cube, pushed outwards by varied amounts so that many land on faces and edges."""
    if not dimension:
        return _corners(0)
    points = sobol_points(count, dimension + 1, seed)
    return (0.5 + (points[:, 1:] - 0.5) * (1 + 0.4 * dimension * points[:, :1] ** 3)).clamp(0, 1)


def _place(unit: Tensor, box: Tensor) -> Tensor:
    weight = box.new_zeros(len(unit), box.shape[-1])
    weight[:, box[0] < box[1]] = unit.to(box)
    return torch.lerp(box[0], box[1], weight)
