"""Exact Hamiltonian trajectories that bounce off the walls, for all chains at once.

A particle circles its centre, so each row's slack is `s(t) = rest + offset cos(t) + rate sin(t)`. Only these numbers
are followed. A bounce changes the rates by a row of the walls' Gram matrix, and the position is rebuilt at the end
from the impulses.
"""

import math

import torch
from torch import Tensor

from .walls import Sums, Walls

_TINY = 1e-18
_PASSES_PER_CHECK = 4
_ABANDONED = 0.01


class Billiard:
    """Walls whose plain rows come first and have unit length."""

    def __init__(self, walls: Walls) -> None:
        self.walls = walls
        self.num_plain = int((walls.bound < 0).sum())
        self.sums = Sums(walls.bound[self.num_plain :], walls.term[self.num_plain :])
        # Plain slacks are all of order 1, so single precision finds their bounces. A sum's terms may cancel.
        self.dtype = torch.float64 if self.sums.num_bounds else torch.float32
        gram = (walls.rows[:, : self.num_plain] @ walls.rows.mT).flatten(0, 1)
        self.gram = gram.masked_fill_(gram.abs() < _TINY, 0).to(self.dtype)  # subnormal numbers are slow
        self.most_passes = 2000 + 20 * len(walls.bound)

    def travel(self, position: Tensor, velocity: Tensor, centre: Tensor) -> tuple[Tensor, Tensor]:
        """Where each particle is after a quarter of a period, and whether it arrived. All are `members x chains x dim`.

        The last few particles are abandoned. That keeps the chain reversible, as the way back has as many bounces.
        """
        flight = (_FlightWithSums if self.sums.num_bounds else _Flight)(self, position, velocity, centre)
        members, chains = position.shape[:2]
        impulse, arrived = torch.zeros_like(flight.offset), torch.zeros_like(flight.index, dtype=torch.bool)
        for _ in range(self.most_passes // _PASSES_PER_CHECK):
            for _ in range(_PASSES_PER_CHECK):
                flight.advance()
            moving = flight.half_time.squeeze(-1) > 0
            count = int(moving.sum())
            if count <= _ABANDONED * chains:
                break
            if count < 0.75 * len(moving):
                impulse[flight.index], arrived[flight.index] = flight.impulse, ~moving
                flight.keep(moving.nonzero().squeeze(-1))
        impulse[flight.index], arrived[flight.index] = flight.impulse, ~moving
        end = centre + velocity + impulse.view(members, chains, -1).to(centre) @ self.walls.rows
        return end, arrived.view(members, chains)


class _Flight:
    """The particles still under way. Each tensor attribute has one row per particle."""

    def __init__(self, billiard: Billiard, position: Tensor, velocity: Tensor, centre: Tensor) -> None:
        self.billiard, walls = billiard, billiard.walls
        parts = walls.slack(centre), (centre - position) @ walls.rows.mT, -velocity @ walls.rows.mT
        self.rest, self.offset, self.rate = (part.flatten(0, 1).to(billiard.dtype) for part in parts)
        self.impulse = torch.zeros_like(self.rest)
        self.index = torch.arange(len(self.rest), device=centre.device)
        self.member = self.index // centre.shape[1]
        self.first_row = self.member * billiard.num_plain
        self.half_time = torch.full_like(self.rest[:, :1], math.pi / 4)

    def keep(self, index: Tensor) -> None:
        vars(self).update({name: item[index] for name, item in vars(self).items() if isinstance(item, Tensor)})

    def advance(self) -> None:
        """Take each particle to its next event."""
        wall, hit = self._move(self.rest, self.offset, self.rate)
        self._bounce(wall, hit)

    def _move(self, rest: Tensor, offset: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
        """Move until the first of these slacks vanishes or time is up. Returns which, and whether it did.

        With `r = cot(t / 2)`, a slack vanishes where `slack r^2 + 2 rate r = excess`, and the largest root is the
        first. It is written so that nothing cancels just after a bounce. Where there is no root the formula still
        gives a time, at which the particle merely pauses.
        """
        slack, excess, speed = (offset + rest).clamp_min_(_TINY), offset - rest, rate.abs()
        root = (slack * excess).addcmul_(rate, rate).clamp_min_(_TINY**2).sqrt_()
        cotangent = excess.div_(root + speed).addcdiv_(speed.sub_(rate), slack)
        if cotangent.is_cpu:  # NumPy's search is vectorised, and several times faster
            wall = torch.from_numpy(cotangent.numpy().argmax(-1, keepdims=True))
        else:
            wall = cotangent.argmax(-1, keepdim=True)
        half_step = cotangent.gather(-1, wall).clamp_min_(_TINY).reciprocal_().atan_()
        hit = (half_step < self.half_time) & (root.gather(-1, wall) > 2 * _TINY)
        half_step = torch.minimum(half_step, self.half_time)
        self.half_time -= half_step
        # A rotation is three shears, which need no temporary.
        tangent, sine = half_step.tan(), (half_step + half_step).sin_()
        self.offset.addcmul_(self.rate, tangent)
        self.rate.addcmul_(self.offset, sine, value=-1)
        self.offset.addcmul_(self.rate, tangent)
        return wall, hit

    def _bounce(self, wall: Tensor, hit: Tensor) -> None:
        kick = self.rate.gather(-1, wall).clamp_max_(0).mul_(hit)
        self.rate.addcmul_(self.billiard.gram.index_select(0, self.first_row + wall.view(-1)), kick, value=-2)
        self.impulse.scatter_add_(-1, wall, self._displacement(kick, self.half_time))

    @staticmethod
    def _displacement(kick: Tensor, half_time: Tensor) -> Tensor:
        """How far along a normal the end point moves when `2 * kick` times that normal joins the velocity."""
        return (half_time + half_time).sin_().mul_(kick + kick)


class _FlightWithSums(_Flight):
    """Each term has a leader, its row of least slack, and a bound is the wall that its leaders add up to.

    A row that overtakes its leader is an event too, but without a bounce.
    """

    def __init__(self, billiard: Billiard, position: Tensor, velocity: Tensor, centre: Tensor) -> None:
        super().__init__(billiard, position, velocity, centre)
        sums, slack = billiard.sums, (self.rest + self.offset)[:, billiard.num_plain :]
        rows = torch.arange(billiard.num_plain, self.rest.shape[-1], device=slack.device)
        self.leader = sums.least(torch.where(slack == sums.least(slack)[:, sums.term_of_row], rows, rows[-1]))

    def advance(self) -> None:
        sums, plain, count = self.billiard.sums, self.billiard.num_plain, self.rest.shape[-1]
        event, hit = self._move(self._events(self.rest), self._events(self.offset), self._events(self.rate))
        self._bounce(event.clamp_max(plain - 1), hit & (event < plain))
        term = sums.term_of_row[event.clamp(plain, count - 1) - plain]
        overtakes = hit & (event >= plain) & (event < count)
        self.leader.scatter_(-1, term, torch.where(overtakes, event, self.leader.gather(-1, term)))
        which = (hit & (event >= count)).squeeze(-1).nonzero().squeeze(-1)
        if len(which):
            self._bounce_off_sum(which, sums.bound_of_term == event[which] - count)

    def _events(self, values: Tensor) -> Tensor:
        """From values per row: those of the plain rows, of the other rows against their leaders, and of the bounds."""
        sums, leading = self.billiard.sums, values.gather(-1, self.leader)
        result = torch.cat([values, sums.total(leading)], -1)
        behind = result[:, self.billiard.num_plain : values.shape[-1]]
        behind -= leading.gather(-1, sums.term_of_row.expand_as(behind))
        return result

    def _bounce_off_sum(self, which: Tensor, in_bound: Tensor) -> None:
        rows, member, leader = self.billiard.walls.rows, self.member[which], self.leader[which]
        weights = torch.zeros_like(self.rate[which]).scatter_(-1, leader, in_bound.to(rows))
        normal = (rows[member.unsqueeze(-1), leader] * in_bound.unsqueeze(-1)).sum(-2)
        approach = (self.rate[which] * weights).sum(-1, keepdim=True).clamp_max(0)
        kick = approach / normal.square().sum(-1, keepdim=True).clamp_min(1e-300)
        # Particles are sorted by member, so each one's rank within its member packs the normals for one product.
        rank = torch.arange(len(which), device=which.device) - torch.searchsorted(member, member)
        packed = normal.new_zeros(len(rows), int(rank.max()) + 1, rows.shape[-1]).index_put_((member, rank), normal)
        self.rate.index_add_(0, which, (packed @ rows.mT)[member, rank] * kick, alpha=-2)
        self.impulse.index_add_(0, which, weights * self._displacement(kick, self.half_time[which]))
