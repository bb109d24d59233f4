"""The Gaussian mass that walls leave on lines through the mean: the inner loop of the SRD.

With `t = a'v / margin`, a ray along `v` meets the wall `a'(r v) <= margin` at `r = 1 / t`. It leaves there if the mean
is inside that wall, and enters there if the mean is outside. Tensors about rays are `members x 2 x lines`: forward,
then backward.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .chi import ChiTail
from .chunks import entries_at_once
from .columns import packed
from .sequences import normal_directions

FIRST_COUNT = 2048
_FEW_WALLS = 128  # a power of two


def sweep(
    scaled: Tensor, inverse_margin: Tensor, live: Tensor, lines: range, seed: int, wants_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Each member's mass on these lines, and if wanted the gradient of twice its total in the scaled normals.

    Args:
        scaled: `members x walls x k`, the normals divided by their margins.
        inverse_margin: Zero for a wall to ignore. Either all members have a negative entry, or none has.
        live: `members x k`, one for each column that counts as a dimension of the sphere.
    """
    members, _, rank = scaled.shape
    tail = ChiTail(live.sum(-1).clamp_min(1).view(-1, 1, 1) / 2)
    exits = _Walls(scaled, inverse_margin > 0, tail, first=True)
    entries = _Walls(scaled, outside, tail, first=False) if (outside := inverse_margin < 0).any() else None
    chunk = 2 ** max(5, (entries_at_once(scaled) // (2 * members * rank)).bit_length())
    pieces, done, gradient = [], lines.start, scaled.new_zeros(scaled.shape if wants_gradient else 0)
    while done < lines.stop:
        offset = done % FIRST_COUNT
        size = min(chunk, lines.stop - done, FIRST_COUNT - offset)
        directions = normal_directions(FIRST_COUNT, rank, seed, done - offset, scaled.device)[offset : offset + size]
        half_square_length = (live @ directions.square().T).unsqueeze(1).div_(2).clamp_min_(1e-300)
        leaving = exits.cross(directions, half_square_length)
        if entries is None:
            mass = 1 - leaving.mass_beyond
        else:
            entering = entries.cross(directions, half_square_length)
            mass = (entering.mass_beyond - leaving.mass_beyond).clamp_min_(0)
        pieces.append((mass[:, 0] + mass[:, 1]).div_(2))
        if wants_gradient:
            counted = mass.sign_()
            exits.add_gradient(gradient, leaving, counted, directions)
            if entries is not None:
                entries.add_gradient(gradient, entering, counted, directions)
        done += size
    return torch.cat(pieces, -1), gradient


class _Crossing(NamedTuple):
    """Where the rays cross the walls that decide them."""

    mass_beyond: Tensor
    wall: Tensor  # numbered through all the members
    t: Tensor
    half_square_radius: Tensor
    hit: Tensor


class _Walls:
    """Each member's chosen walls, packed to the front. A member with fewer repeats its first.

    A ray is decided by the `first` wall that it leaves by, or else by the last that it enters by.
    """

    def __init__(self, scaled: Tensor, chosen: Tensor, tail: ChiTail, *, first: bool) -> None:
        members, width, rank = scaled.shape
        index, present = packed(chosen)
        first_row = width * torch.arange(members, device=index.device).unsqueeze(-1)
        self._index = index.where(present, index[:, :1]) + first_row
        self._scaled, self._tail, self._first = scaled.reshape(-1, rank), tail, first
        self._single = self._scaled[self._index].float()
        # Which sign of `t` meets a wall on each ray. A member without walls meets none.
        self._sense = torch.stack([present[:, :1].to(scaled), -present[:, :1].to(scaled)], 1)

    def cross(self, directions: Tensor, half_square_length: Tensor) -> _Crossing:
        """Single precision is enough to find the deciding walls, and only they are recomputed."""
        extremes = _extremes(self._single, directions.float())
        wall = self._index.gather(-1, torch.cat(extremes if self._first else extremes[::-1], -1).long()).view(-1)
        terms = self._scaled.index_select(0, wall).view(-1, 2, *directions.shape).mul_(directions)
        t = terms @ terms.new_ones(terms.shape[-1])  # faster than a short sum
        hit = (t * self._sense).clamp_min_(0).sign_()
        s = (half_square_length / t.square()).clamp_(1e-300, 1e6)
        return _Crossing(self._tail(s).mul_(hit), wall, t, s, hit)

    def add_gradient(self, total: Tensor, crossing: _Crossing, weight: Tensor, directions: Tensor) -> None:
        """Add the derivative of the weighted mass in the scaled normals of these walls to `total`."""
        _, wall, t, s, hit = crossing
        # With s = r^2 / 2 and a = dof / 2:  d mass_beyond / d t = 2 s^a exp(-s) / (Gamma(a) t).
        half_dof, rank = self._tail.half_dof, total.shape[-1]
        exponent = s.log().mul_(half_dof).sub_(s).sub_(half_dof.lgamma()).clamp_min_(-600)  # subnormals are slow
        rate = exponent.exp_().mul_(hit).mul_(weight).div_(t).nan_to_num_(0.0).mul_(-2 if self._first else 2)
        total.view(-1, rank).index_add_(0, wall, (rate.unsqueeze(-1) * directions).view(-1, rank))


def _extremes(walls: Tensor, directions: Tensor) -> list[Tensor]:
    """The `members x lines` walls with the largest `t`, and those with the smallest."""
    members, width, _ = walls.shape
    entries, largest, smallest = entries_at_once(walls), [], []
    if width <= _FEW_WALLS:
        # A plain maximum is many times faster than a search, so each wall's number rides in the last bits of its value.
        number = torch.arange(width, dtype=torch.int32, device=walls.device).unsqueeze(-1)
        for part in walls.split(max(1, entries // (width * len(directions)))):
            t = (part.flatten(0, 1) @ directions.T).view(len(part), width, -1)
            t.view(torch.int32).bitwise_and_(-_FEW_WALLS).bitwise_or_(number)
            largest.append(t.amax(1))
            smallest.append(t.amin(1))
        return [torch.cat(found).view(torch.int32) & (_FEW_WALLS - 1) for found in (largest, smallest)]
    for part in directions.split(max(32, entries // (members * width))):
        t = (part @ walls.flatten(0, 1).T).view(-1, members, width)
        searched = t.numpy() if t.is_cpu else t  # NumPy's search is vectorised, and several times faster
        largest.append(torch.as_tensor(searched.argmax(-1), device=t.device))
        smallest.append(torch.as_tensor(searched.argmin(-1), device=t.device))
    return [torch.cat(found).T for found in (largest, smallest)]
