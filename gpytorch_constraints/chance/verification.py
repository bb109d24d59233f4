"""The independent check: fresh draws, finer points and an untruncated root."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..numerics.columns import packed, padded_cholesky, submatrix
from ..numerics.monte_carlo import count_below, count_below_together
from ..numerics.pivoting import pivoted_root
from ..numerics.sequences import derived_seed
from ..numerics.srd import NEGLIGIBLE_DISTANCE
from . import design
from .functionals import Functionals
from .margins import Margins, joint_margins, separate_margins
from .plan import Plan
from .posterior import Posterior
from .requirement import join

_FEW_ROWS = 128
_MOST_FRESH_ROWS = 3072
_MOST_SITES_AT_ONCE = 2048
_ENTRIES = 2**26


@dataclass(frozen=True)
class Verification:
    """The result of `ChanceConstraint.verify`.

    Attributes:
        value: The share of draws that have the shape, one per batch member.
        standard_error: Its Monte Carlo error.
        num_points: How many points were examined, counting each once per shape, input and output.
        resolution: Their spacing in each input, as if on an even grid; None for given points.
    """

    value: Tensor
    standard_error: Tensor
    num_points: int
    resolution: Tensor | None


@torch.no_grad()
def verify(posterior: Posterior, plan: Plan, *, joint: bool, num_samples: int, seed: int) -> Verification:
    requirement, rows, batch_shape = plan.requirement, plan.rows, plan.exponent.shape
    functionals, resolution = plan.functionals, None
    lower, upper = requirement.limits(rows, batch_shape, linear=True)
    margins = separate_margins(posterior, functionals, lower, upper)
    num_points = len(functionals)
    if requirement.is_continuous:
        fresh = design.fine_rows(requirement, posterior.anchors, rows, margins, derived_seed(seed, 2), times=2)
        num_points, resolution = num_points + len(fresh.family), design.resolution(requirement, fresh)
        fresh_margins = separate_margins(
            posterior,
            requirement.functionals(fresh, plan.steps, linear=False),
            *requirement.limits(fresh, batch_shape, linear=False),
        )
        rows = join([rows, fresh.take(_riskiest(fresh_margins, seed))])
        functionals = requirement.functionals(rows, plan.steps, linear=True).with_distinct_sites()
        lower, upper = requirement.limits(rows, batch_shape, linear=True)
        margins = separate_margins(posterior, functionals, lower, upper)

    if not joint:
        worst = margins.log_probability().argmin(-1, keepdim=True)
        margins = Margins(*(part.gather(-1, worst) for part in margins))
        correlation = torch.ones_like(margins.sd).unsqueeze(-1)
    elif len(functionals) > _FEW_ROWS:
        used = margins.walls(NEGLIGIBLE_DISTANCE, 2 * len(functionals))[0].unique()
        margins = margins.take(used)
        correlation = _correlation(posterior, functionals[used], lower[..., used], upper[..., used], margins.sd)
    else:
        correlation = joint_margins(posterior, functionals, lower, upper)[1]

    size = correlation.shape[-1]
    margins, correlation = Margins(*(part.reshape(-1, size) for part in margins)), correlation.reshape(-1, size, size)
    counter = _count_together if not joint or len(functionals) <= _FEW_ROWS else _count_in_turn
    count = counter(margins, correlation, num_samples, derived_seed(seed, 3)).view(batch_shape).double()
    # Half a count keeps the error positive when every draw agrees.
    centre = (count + 0.5) / (num_samples + 1)
    return Verification(
        (count / num_samples).to(posterior.dtype),
        (centre * (1 - centre) / num_samples).sqrt().to(posterior.dtype),
        num_points,
        None if resolution is None else resolution.to(posterior.dtype),
    )


def _count_together(margins: Margins, correlation: Tensor, num_samples: int, seed: int) -> Tensor:
    root = padded_cholesky(correlation, margins.rounding / 16 + 1e-12)[0]
    wall, _ = packed(margins.both_sides < NEGLIGIBLE_DISTANCE)
    normals, distance = submatrix(torch.cat([-root, root], -2), wall), margins.both_sides.gather(-1, wall)
    return count_below_together(normals, distance, num_samples, torch.Generator(root.device).manual_seed(seed))


def _count_in_turn(margins: Margins, correlation: Tensor, num_samples: int, seed: int) -> Tensor:
    """With many rows the draws take all the time, and each member's own low rank saves more than a batch would."""
    counts = []
    for member, matrix in enumerate(correlation):
        row, sign, distance = Margins(*(part[member] for part in margins)).walls(NEGLIGIBLE_DISTANCE, 2 * len(matrix))
        used, position = row.unique(return_inverse=True)
        root = pivoted_root(matrix[used][:, used], 1e-12)[0][position] * sign.unsqueeze(-1)
        counts.append(count_below(root, distance, num_samples, torch.Generator(root.device).manual_seed(seed)))
    return torch.stack(counts)


def _riskiest(margins: Margins, seed: int) -> Tensor:
    """The rows that could break. If they are too many, each member's worst and a sample that favours the risky."""
    distance = margins.distance.reshape(-1, margins.sd.shape[-1])
    worst = margins.log_probability().argmin(-1).flatten()
    most = min(_MOST_FRESH_ROWS, int((_ENTRIES / len(distance)) ** 0.5))
    at_risk = (distance.amin(0) < NEGLIGIBLE_DISTANCE).nonzero().squeeze(-1)
    if len(at_risk) > most:
        weight = (-distance[:, at_risk].clamp(0, 30).square() / 4).softmax(-1).sum(0).cpu()
        generator = torch.Generator().manual_seed(derived_seed(seed, 4))
        at_risk = at_risk[torch.multinomial(weight, most, generator=generator).to(at_risk.device)]
    return torch.cat([at_risk, worst]).unique()


def _correlation(posterior: Posterior, rows: Functionals, lower: Tensor, upper: Tensor, sd: Tensor) -> Tensor:
    """The correlation matrix, in strips, since a derivative's sites far outnumber its rows."""
    if rows.sites.shape[-2] <= _MOST_SITES_AT_ONCE:
        return joint_margins(posterior, rows, lower, upper)[1]
    correlation = sd.new_empty(*sd.shape, len(rows))
    everything = torch.arange(len(rows), device=sd.device)
    for start in range(0, len(rows), 512):
        own, earlier = slice(start, start + 512), slice(start)
        part = rows[everything[own]]
        correlation[..., own, own] = joint_margins(posterior, part, lower[..., own], upper[..., own])[1]
        if start:
            # The part goes second, because that side is solved against the data.
            strip = posterior.cross_covariance(rows[everything[earlier]], part).mT
            strip = strip / sd[..., own, None] / sd[..., None, earlier]
            correlation[..., own, earlier], correlation[..., earlier, own] = strip, strip.mT
    return correlation
