"""Make a plan: add the points at which draws that pass on the current points still break the shape."""

from typing import NamedTuple

import torch
from torch import Tensor

from ..fitting.size import check_square
from ..inputs import broadcast_shape
from ..numerics.sequences import derived_seed
from ..numerics.walls import as_draws, as_walls, guarding_limits, largest_excess, wanted_excesses
from . import design
from .design import FirstPoints
from .functionals import Functionals
from .margins import Margins, joint_margins, rows_at_once, separate_margins
from .plan import Plan, Snapshot
from .posterior import Posterior
from .requirement import Requirement, Rows, union
from .smoothness import choose_steps

_REACH = 3.0  # rows this many standard deviations safer than the riskiest one add nothing measurable
_MANY_ROWS = 400
_MOST_CANDIDATES = 8192
_CERTAIN = 4.0  # standard deviations; beyond them a miss is too rare to count
_NOISE_DRAWS = 256


class Effort(NamedTuple):
    added_rows: int
    rounds: int
    draws: int
    missed_share: float  # of the draws that break the shape
    missed_probability: float = 0.0  # the exponent may account for this much, also where it is a larger share
    first: FirstPoints = design.ALL_FIRST_POINTS
    directions: int = 2048  # of the shortfall's estimate


class Known(NamedTuple):
    """Rows whose joint posterior is at hand, with the basis of its root."""

    rows: Functionals
    snapshot: Snapshot
    basis: Tensor


SKETCHING = Effort(added_rows=0, rounds=0, draws=0, missed_share=1, first=FirstPoints(32, 128), directions=512)
SCOUTING = Effort(added_rows=64, rounds=2, draws=1024, missed_share=0.1)
TRAINING = Effort(added_rows=256, rounds=4, draws=4096, missed_share=0.03, first=FirstPoints(32, 256))
FINISHING = TRAINING._replace(first=design.ALL_FIRST_POINTS)  # a fit's last few steps
REPORTING = Effort(added_rows=1024, rounds=10, draws=8192, missed_share=0.01, missed_probability=1e-3)


@torch.no_grad()
def make_plan(
    posterior: Posterior,
    requirement: Requirement,
    effort: Effort,
    *,
    joint: bool,
    seed: int,
    previous: Rows | None = None,
) -> Plan:
    """Choose rows, steps and basis for the model as it is. The riskiest of the `previous` rows are kept."""
    rows = design.coarse_rows(requirement, effort.first)
    batch_shape = batch_shape_of(posterior, requirement)
    orders = [family.order for family in requirement.families]
    sites = sum((1 + order) * count for order, count in zip(orders, rows.family.bincount().tolist(), strict=False))
    remedy = "A slope takes two values and a curvature three. Use fewer points, or split the batch."
    check_square(batch_shape.numel(), sites, "function values", remedy)
    steps = choose_steps(posterior, requirement, rows)
    most_rows = len(rows.family) + effort.added_rows

    def margins_of(some: Rows) -> tuple[Functionals, Margins]:
        functionals = requirement.functionals(some, steps, linear=False)
        return functionals, separate_margins(
            posterior, functionals, *requirement.limits(some, batch_shape, linear=False)
        )

    searches = requirement.is_continuous and effort.rounds > 0
    if previous is not None and searches:
        margins = margins_of(previous)[1]
        rows = union(rows, previous.take(margins.walls(_reach(margins), effort.added_rows // 2)[0]))

    for attempt in range(max(1, effort.rounds)):
        functionals = requirement.functionals(rows, steps, linear=True).with_distinct_sites()
        snapshot = Snapshot(*joint_margins(posterior, functionals, *requirement.limits(rows, batch_shape, linear=True)))
        basis = snapshot.basis() if joint else snapshot.correlation[..., :0]
        exponent = steps.new_ones(batch_shape)
        if not searches:
            break
        round_seed = derived_seed(seed, 1, attempt)
        candidates = design.fine_rows(requirement, posterior.anchors, rows, snapshot.margins, round_seed)
        candidate_functionals, margins = margins_of(candidates)

        least, where = margins.log_probability().min(-1)
        current = snapshot.margins.log_probability().amin(-1)
        # A joint constraint needs only the places that the rows overlook; a pointwise one needs the very lowest.
        additions = lowest = where[(least < current * (1.2 if joint else 1.002)) & (least < -1e-6)].flatten()
        if joint:
            known = Known(functionals, snapshot, basis)
            exponent, catchers = find_misses(posterior, known, candidate_functionals, margins, effort, round_seed)
            additions = torch.cat([additions, catchers[: max(32, len(rows.family) // 2)]])
        additions = additions[: max(0, most_rows - len(rows.family))]
        # Among many rows a round is costly, and a few more rows would barely lower the exponent.
        is_futile = len(rows.family) > _MANY_ROWS and 8 * len(additions) < len(rows.family) and not len(lowest)
        if not len(additions) or is_futile or attempt == effort.rounds - 1:
            break
        rows = union(rows, candidates.take(additions))
    return Plan(requirement, rows, steps, basis, exponent, snapshot.signature())


def find_misses(
    posterior: Posterior, known: Known, candidates: Functionals, margins: Margins, effort: Effort, seed: int
) -> tuple[Tensor, Tensor]:
    """The exponent that the candidates imply, and those that catch what the known rows miss, the best first."""
    row, sign, distance = margins.walls(_reach(known.snapshot.margins), _MOST_CANDIDATES)
    used, position = row.unique(return_inverse=True)
    root = _extend_root(posterior, candidates[used], margins.sd[..., used], known)
    walls = _Walls(root[..., position, :] * sign.unsqueeze(-1), distance, margins.rounding[..., row])
    exponent, catches = _missed(known.snapshot, known.basis, walls, effort, seed)
    return exponent, row[catches.topk(int((catches > 0).sum())).indices]


def batch_shape_of(posterior: Posterior, requirement: Requirement) -> torch.Size:
    if requirement.points is None:
        return posterior.batch_shape
    return broadcast_shape(model_batch=posterior.batch_shape, points_batch=requirement.points.shape[:-2])


def _reach(margins: Margins) -> Tensor:
    return margins.distance.amin(-1, keepdim=True).clamp(2, 4) + _REACH


def _extend_root(posterior: Posterior, new: Functionals, new_sd: Tensor, known: Known) -> Tensor:
    """The rows that the root would have for new functionals: their correlation with its coordinates."""
    used = known.basis.ne(0).any(-1).reshape(-1, len(known.rows)).any(0).nonzero().squeeze(-1)
    used = used if len(used) else used.new_zeros(1)
    to_coordinates = (known.basis / known.snapshot.margins.sd.unsqueeze(-1))[..., used, :]
    covariance = posterior.covariance_with(known.rows[used], to_coordinates)
    size = rows_at_once(posterior, new_sd.shape[:-1].numel(), (len(used) + 1) // 2)
    parts = torch.arange(len(new), device=used.device).split(size)
    return torch.cat([covariance(new[part]) for part in parts], -2) / new_sd.unsqueeze(-1)


class _Walls(NamedTuple):
    """The limits `normals @ w <= distance`, in the root's coordinates `w`."""

    normals: Tensor
    distance: Tensor
    rounding: Tensor

    def unexplained(self) -> Tensor:
        return (1 - self.normals.square().sum(-1) - 2 * self.rounding).clamp_min(0)

    def scaled(self, noise_variance: Tensor | float) -> Tensor:
        """The normals that give unit variance together with the noise."""
        length = self.normals.square().sum(-1).clamp_min(1e-30)
        normals = self.normals * ((1 - noise_variance) / length).sqrt().unsqueeze(-1)
        return normals.reshape(-1, *normals.shape[-2:])


def _missed(snapshot: Snapshot, basis: Tensor, candidates: _Walls, effort: Effort, seed: int) -> tuple[Tensor, Tensor]:
    """The plan's exponent, and for each candidate wall the number of missed draws that it catches best."""
    row, sign, distance = snapshot.margins.walls(_reach(snapshot.margins), _MOST_CANDIDATES)
    own = _Walls(
        (snapshot.correlation[..., row, :] @ basis) * sign.unsqueeze(-1), distance, snapshot.margins.rounding[..., row]
    )
    # What the rows leave open at a candidate, beyond the root's own truncation, is drawn independently there. That
    # errs on the safe side.
    riskiest = distance < distance.amin(-1, keepdim=True).clamp_min(2) + 1.5
    noise_variance = (candidates.unexplained() - (own.unexplained() * riskiest).amax(-1, keepdim=True)).clamp_min(0)

    generator = torch.Generator(basis.device).manual_seed(seed)
    draws, noise = (
        torch.randn(shape, generator=generator, dtype=torch.float32, device=basis.device)
        for shape in ((effort.draws, basis.shape[-1]), (noise_variance.shape[-1], _NOISE_DRAWS))
    )
    guards, normals, draws = own.scaled(0.0), candidates.scaled(noise_variance), as_draws(draws)
    seen = largest_excess(as_walls(guards, distance.reshape(len(guards), -1)), draws)
    # Move the limits until a tenth of the draws fail and a tenth pass, so that any probability gives enough of both.
    high, low = (seen.topk(effort.draws // 10, largest=side, sorted=False).values for side in (True, False))
    shift = high.amin(-1, keepdim=True).clamp_max(0) + low.amax(-1, keepdim=True).clamp_min(0)
    matters = (shift < 1) & (shift > -1.75)  # otherwise the probability is 0 or 1 on any points
    passes, limit = seen <= shift, candidates.distance.reshape(len(guards), -1) + shift
    # Only a draw that comes near one of the known walls can break a candidate like it.
    is_near = largest_excess(as_walls(guards, guarding_limits(guards, normals, limit, _CERTAIN)), draws) > 0
    noise_sd = noise_variance.sqrt().float().reshape(len(guards), -1, 1)
    catches = _catches(as_walls(normals, limit), draws, passes & is_near & matters, noise_sd, noise)

    share, shift = passes.double().mean(-1).clamp(0.05, 0.95), shift.squeeze(-1)
    excess = (share - catches.sum(-1) / effort.draws).clamp_min(1 / effort.draws).log() / share.log() - 1
    # Peaks narrow as they rise, so the share that falls between points grows with the squared distance.
    nearest = snapshot.margins.distance.amin(-1).clamp(1, 6).flatten()
    excess = excess.clamp_min(0) * (nearest / (nearest + shift.clamp_max(0)).clamp_min(1)).square().clamp_max(2)
    failing = (seen > 0).double().mean(-1)
    is_slight = (excess * failing < effort.missed_probability) & (excess < 10 * effort.missed_share)
    unsettled = (excess > effort.missed_share) & ~is_slight
    return 1 + excess.view(distance.shape[:-1]), (catches * unsettled.unsqueeze(-1)).sum(0)


def _catches(walls: Tensor, draws: Tensor, wanted: Tensor, noise_sd: Tensor, noise: Tensor) -> Tensor:
    """`members x walls`: how many of the wanted draws break each wall, and none by more."""
    catches = walls.new_zeros(walls.shape[:2], dtype=torch.float64)
    for members, numbers, excess in wanted_excesses(walls, draws, wanted, _NOISE_DRAWS):
        excess.addcmul_(noise_sd[members], noise[:, : numbers.shape[-1]])
        member, draw = ((excess.amax(1) > 0) & (numbers >= 0)).nonzero().unbind(-1)
        catches[members].index_put_((member, excess[member, :, draw].argmax(-1)), catches.new_ones(()), accumulate=True)
    return catches
