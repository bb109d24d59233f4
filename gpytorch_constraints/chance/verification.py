"""The independent check: fresh draws, finer points and an untruncated root."""

from dataclasses import dataclass

import torch
from torch import Tensor

from ..numerics.columns import packed, submatrix
from ..numerics.monte_carlo import count_below
from ..numerics.pivoting import pivoted_root, root_from_entries
from ..numerics.sequences import derived_seed
from ..numerics.srd import NEGLIGIBLE_DISTANCE
from . import design, search
from .functionals import Functionals
from .margins import Margins, joint_margins, rows_at_once, separate_margins
from .plan import Plan
from .posterior import Posterior
from .requirement import join
from .specification import Specification

_MOST_FRESH_ROWS = 3072
_ENTRIES = 2**26
_LEAST_VARIANCE = 1e-9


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


def verify_afresh(posterior: Posterior, specification: Specification, num_samples: int, seed: int) -> Verification:
    """`verify`, with rows that owe nothing to those that were trained on."""
    requirement, joint = specification.requirement(posterior.layout), specification.joint
    # Only the search for points needs the root's basis, which a pointwise plan goes without.
    plan = search.make_plan(
        posterior, requirement, search.TRAINING, joint=joint and requirement.is_continuous, seed=derived_seed(seed, 6)
    )
    return verify(posterior, plan, joint=joint, num_samples=num_samples, seed=seed)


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

    size = len(functionals)
    if not joint:
        worst = margins.log_probability().argmin(-1, keepdim=True)
        margins, size = Margins(*(part.gather(-1, worst) for part in margins)), 1
    flat = Margins(*(part.reshape(-1, size) for part in margins))
    if not joint:
        root = torch.ones_like(flat.sd).unsqueeze(-1)
    elif requirement.is_continuous:
        root = _root_from_columns(posterior, functionals, margins)
    else:
        correlation = joint_margins(posterior, functionals, lower, upper)[1].reshape(-1, size, size)
        correlation.diagonal(dim1=-2, dim2=-1).copy_(_signal(flat))
        root = pivoted_root(correlation, _tolerance(flat))[0]
    count = _count(flat, root, num_samples, derived_seed(seed, 3)).view(batch_shape).double()
    # Half a count keeps the error positive when every draw agrees.
    centre = (count + 0.5) / (num_samples + 1)
    return Verification(
        (count / num_samples).to(posterior.dtype),
        (centre * (1 - centre) / num_samples).sqrt().to(posterior.dtype),
        num_points,
        None if resolution is None else resolution.to(posterior.dtype),
    )


def _count(margins: Margins, root: Tensor, num_samples: int, seed: int) -> Tensor:
    size = root.shape[1]
    wall, present = packed(margins.both_sides < NEGLIGIBLE_DISTANCE)
    normals = torch.nn.functional.normalize(submatrix(root.float(), wall % size), dim=-1)
    normals *= torch.where(wall < size, -1, 1).mul_(present).unsqueeze(-1)
    return count_below(normals, margins.both_sides.gather(-1, wall).where(present, torch.inf), num_samples, seed)


def _signal(margins: Margins) -> Tensor:
    """Each row's variance without the allowance for rounding, which would act as white noise on dense points."""
    return (1 - margins.rounding).where(margins.rounding < 0.5, 1.0)


def _tolerance(margins: Margins) -> Tensor:
    """The variance that the root may leave in each row: its rounding, or all of it if the row cannot break."""
    return (_LEAST_VARIANCE + margins.rounding.clamp_max(0.01)).where(margins.distance < NEGLIGIBLE_DISTANCE, 2.0)


def _root_from_columns(posterior: Posterior, rows: Functionals, margins: Margins) -> Tensor:
    """Thousands of fine points often have a rank of a few dozen, so only the pivots' covariances are computed."""
    flat = Margins(*(part.reshape(-1, len(rows)) for part in margins))
    scale = torch.where(flat.rounding < 0.5, 1 / flat.sd, 0.0)
    variance = _signal(flat)

    def correlations(few: Tensor, many: Tensor) -> Tensor:
        pivots, parts = rows[few], many.split(rows_at_once(posterior, len(scale), (len(few) + 1) // 2))
        # The few go second, because that side is solved against the data.
        block = torch.cat([posterior.cross_covariance(rows[part], pivots) for part in parts], -2).mT
        block = block.expand(*margins.sd.shape[:-1], -1, -1).reshape(-1, len(few), len(many))
        return torch.where(
            few[:, None] == many, variance[:, None, many], block * scale[:, few, None] * scale[:, None, many]
        )

    return root_from_entries(correlations, variance, _tolerance(flat))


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
