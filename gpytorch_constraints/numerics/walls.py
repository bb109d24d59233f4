"""How far draws pass a set of walls `normals @ w <= limit`, for a batch, in single precision.

Both carry one more column, so that a product gives the excess: `walls` end in minus their limit, and `draws` in one.
"""

from collections.abc import Iterator

import torch
from torch import Tensor

from .chunks import entries_at_once

_LEAST_DRAWS = 256  # in one product; fewer would not repay reading the walls


def as_walls(normals: Tensor, limit: Tensor) -> Tensor:
    """From `members x walls x k` and `members x walls`."""
    return torch.cat([normals.float(), -limit.clamp(-1e30, 1e30).float().unsqueeze(-1)], -1)


def as_draws(normals: Tensor) -> Tensor:
    """From `draws x k`."""
    return torch.nn.functional.pad(normals, (0, 1), value=1.0)


def largest_excess(walls: Tensor, draws: Tensor) -> Tensor:
    """`members x draws`: it is positive where a draw breaks some wall."""
    count, entries = walls.shape[1], entries_at_once(walls) // 2
    # A product with few rows is slow, so several members go together.
    size = min(len(draws), max(_LEAST_DRAWS, 2 ** (entries // (count * min(2 * len(walls), 16))).bit_length()))
    excess = walls.new_empty(len(walls), len(draws))
    group = max(1, entries // (count * size))
    groups = walls.flatten(0, 1).split(group * count)
    for part, columns in zip(draws.split(size), excess.split(size, 1), strict=True):
        part = part.T.contiguous()
        for own, largest in zip(groups, columns.split(group), strict=True):
            torch.amax((own @ part).view(len(largest), count, -1), 1, out=largest)
    return excess


def wanted_excesses(
    walls: Tensor, draws: Tensor, wanted: Tensor, most_draws: int | None = None
) -> Iterator[tuple[slice, Tensor, Tensor]]:
    """Every wall's excess at each member's own `wanted` draws, in pieces.

    Yields some members, `members x n` numbers of draws, and the `members x walls x n` excesses. A member that wants
    fewer draws than the others has -1 for their numbers.
    """
    count, entries = walls.shape[1], entries_at_once(walls)
    place = wanted.cumsum(-1)
    totals = place[:, -1].tolist()
    numbers = place.new_full((len(walls), max(totals) + 1), -1)
    numbers.scatter_(-1, place * wanted, torch.arange(len(draws), device=place.device).expand_as(place))
    size = max(_LEAST_DRAWS, min(most_draws or max(totals), entries // count))
    group = max(1, entries // (count * size))
    for start in range(0, len(walls), group):
        members = slice(start, start + group)
        if most := max(totals[members]):
            for part in numbers[members, 1 : most + 1].split(size, 1):
                yield members, part, walls[members] @ draws[part].mT


def guarding_limits(guards: Tensor, normals: Tensor, limit: Tensor, certainty: float) -> Tensor:
    """Limits for a few `guards` such that a draw inside all of them is surely inside all the walls.

    Each wall, a row of unit variance, differs from the guard most like it by a normal variable. That is taken to stay
    within `certainty` standard deviations. The walls may have further, independent parts that `normals` leave out.
    """
    guards, half_square = guards.float(), guards.square().sum(-1).float().unsqueeze(-2) / 2
    size = max(1, entries_at_once(guards) // guards.shape[:2].numel())
    found = [(part.float() @ guards.mT).sub_(half_square).max(-1) for part in normals.split(max(64, size), 1)]
    likeness, guard = (torch.cat(part, -1) for part in zip(*found, strict=True))
    lowered = limit - certainty * (1 - 2 * likeness).clamp_min(1e-6).sqrt()
    return limit.new_full(guards.shape[:2], torch.inf).scatter_reduce_(-1, guard, lowered, "amin")
