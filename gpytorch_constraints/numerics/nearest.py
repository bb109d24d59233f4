"""The Gaussian nearest to a given one in KL, among those that keep a budget for the risk of crossing some walls.

The walls are `x_i <= limit_i`, for `x` of zero mean and unit variances. `gram` is the part of its covariance that can
be changed. With `d_i` the distance to wall `i` in the new standard deviations `s_i`, the problem is

    minimise KL   subject to   sum_i weight_i * risk(d_i) <= budget,   risk = -log Phi.

At the optimum the mean is `-gram @ push`, and the precision has gained `diag(precision)`, where

    push_i = multiplier * weight_i * -risk'(d_i) / s_i,     precision_i = push_i * d_i / s_i.

So there is one unknown per wall, whatever the rank. Newton's method solves for it with one symmetric system a step.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import log_ndtr

from .columns import padded_cholesky

MOST_PUSH = 1e7  # in standard deviations; a problem that needs more is out of reach in float64
PIVOT = 2.0  # the distance about which a risk is sharpened

_ITERATIONS = 60
_REACH = 3.0  # walls this much safer than the nearest keep a trace of push, from which they can come back quickly
_LEAST_PRECISION = 1e-8


class Problem(NamedTuple):
    """Tensors have one leading dimension of members. A wall of weight zero is padding, with zeros in `gram`.

    The risk at distance `d` is that of `PIVOT + sharpness * (d - centre)`. A high sharpness makes it a hard limit.
    """

    gram: Tensor
    limit: Tensor
    weight: Tensor
    allowance: Tensor  # variance added to every wall's own
    budget: Tensor
    centre: Tensor
    sharpness: float
    shrink: bool  # whether the covariance may change


class Solution(NamedTuple):
    push: Tensor
    precision: Tensor
    multiplier: Tensor

    def is_out_of_reach(self) -> Tensor:
        return self.multiplier >= MOST_PUSH


def risk(distance: Tensor) -> Tensor:
    return -log_ndtr(distance)


def shrinkage_factor(gram: Tensor, precision: Tensor) -> Tensor:
    """The Cholesky factor of `I + sqrt(precision) gram sqrt(precision)`."""
    root = precision.sqrt()
    return padded_cholesky((gram * root.unsqueeze(-1)).mul_(root.unsqueeze(-2)), torch.ones_like(root))[0]


def nearest_gaussian(problem: Problem, distance: Tensor, sd: Tensor, multiplier: Tensor, tolerance: float) -> Solution:
    """Solve from a guess at the walls' distances and standard deviations, and at the multiplier.

    The multiplier is scaled to be the total of `push * sd`, so that it keeps its meaning when the walls change.
    """
    gram, limit, weight, allowance, budget, centre, sharpness, shrink = problem
    present, centre, budget = weight > 0, centre.unsqueeze(-1), budget.unsqueeze(-1)
    rigid = (1 - gram.diagonal(dim1=-2, dim2=-1)).clamp_min(1e-14) + allowance.unsqueeze(-1)
    # No wall starts riskier than the whole budget allows.
    nearest = -torch.special.ndtri(-torch.expm1(-budget).clamp_min(-1 + 1e-12))
    score = (PIVOT + sharpness * (distance - centre)).maximum(nearest).where(present, 1e3)
    scale = multiplier.unsqueeze(-1) / (weight * _link(score)[1]).sum(-1, keepdim=True)
    precision, overlap = torch.zeros_like(limit), None

    for _ in range(_ITERATIONS):
        near, hazard = _link(score)
        force, stiffness = (scale * weight * hazard).clamp_min(1e-200), near + hazard
        leverage = (centre + (near - PIVOT) / sharpness).clamp_min(0) * shrink
        previous = sd
        if shrink:
            precision = (force * leverage / sd.square()).clamp_min(_LEAST_PRECISION)
            overlap = _covariance(gram, precision)
            sd = (overlap.diagonal(dim1=-2, dim2=-1).clamp_min(0) + rigid).sqrt()
            overlap.square_()

        # Each wall's push is linearised in its score, each score in the pushes, and both in the multiplier.
        give = sd / (stiffness * sharpness)
        target = (centre + (score - PIVOT) / sharpness) * sd - limit + give
        system, rate = gram, leverage / sd
        if overlap is not None:
            target = target + rate * (overlap @ precision.unsqueeze(-1)).squeeze(-1) / 2
            system = overlap.mul_(rate.unsqueeze(-1)).mul_(rate.unsqueeze(-2) / 2).add_(gram)
        softness = give * sd / force
        factor = padded_cholesky(system, softness)[0]
        base, response = torch.cholesky_solve(torch.stack([target, give], -1) * present.unsqueeze(-1), factor).unbind(
            -1
        )
        step, step_response = (1 - base * sd / force) / stiffness, (1 - response * sd / force) / stiffness

        spent, slope = (weight * risk(score)).sum(-1, keepdim=True).clamp_min(1e-300), weight * hazard * (score == near)
        wanted = spent * (spent / budget).log() - (slope * step).sum(-1, keepdim=True)
        total = force.sum(-1, keepdim=True)
        growth = wanted / (slope * step_response).sum(-1, keepdim=True).clamp_min(1e-300)
        growth = growth.clamp(-0.7, 4).clamp(1e-9 / total - 1, 1.01 * MOST_PUSH / total - 1)
        push, step = base + growth * response, (step + growth * step_response) * present

        # A wall that comes closer is trusted for its push and one that recedes for its distance, as the link is convex.
        fall = (near - score - step).clamp_min(0)
        moved = torch.where(fall > 0, near - (stiffness * fall).log1p() / stiffness, score + step)
        change = (stiffness * (moved.minimum(near + 1) - near).abs()).maximum((sd / previous).log().abs())
        score, scale = moved, scale * (1 + growth)
        importance = (force / force.amax(-1, keepdim=True)).sqrt()
        if (change * importance).maximum(growth.abs()).maximum(fall / 10).max() < tolerance:
            break
    return Solution(push, precision * present, (total * (1 + growth)).squeeze(-1))


def _link(score: Tensor) -> tuple[Tensor, Tensor]:
    """The scores, cut off far from the nearest wall, and `-risk'` there."""
    near = score.clamp(-1e5, 20).minimum(score.amin(-1, keepdim=True).clamp_min(PIVOT) + _REACH)
    return near, math.sqrt(2 / math.pi) / torch.special.erfcx(-near / math.sqrt(2))


def _covariance(gram: Tensor, precision: Tensor) -> Tensor:
    """`(gram^-1 + diag(precision))^-1`, although `gram` may be singular."""
    complement = torch.cholesky_inverse(shrinkage_factor(gram, precision)).neg_()
    complement.diagonal(dim1=-2, dim2=-1).add_(1)
    inverse_root = precision.rsqrt()
    return complement.mul_(inverse_root.unsqueeze(-1)).mul_(inverse_root.unsqueeze(-2))
