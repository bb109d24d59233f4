"""Expectation propagation (EP): a Gaussian that stands in for the truncated one.

Each wall is replaced by a site, `exp(shift * s - precision * s^2 / 2)` in its slack `s`. The cavity is the Gaussian
without that site, and the site is chosen so that it changes the cavity's mean and variance as the wall would.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from .centre import Centre, precision_root, solve, times

_TAIL = -30.0


class Sites(NamedTuple):
    precision: Tensor
    shift: Tensor


class Approximation(NamedTuple):
    """The Gaussian's mean and the root of its precision, and the mean and variance that it gives each slack."""

    sites: Sites
    point: Tensor
    root: Tensor
    slack: Tensor
    variance: Tensor


def positive_moments(z: Tensor) -> tuple[Tensor, Tensor]:
    """The mean and variance of `N(z, 1)`, given that it is positive."""
    hazard = math.sqrt(2 / math.pi) / torch.special.erfcx(-z.clamp(_TAIL, 25) / math.sqrt(2))
    mean = z + hazard
    # Far outside, those differences cancel, and the asymptotic series take over.
    x = z.clamp_max(_TAIL) ** -2
    tail_mean = x.sqrt() * (1 - x * (2 - x * (10 - 74 * x)))
    tail_variance = x * (1 - x * (6 - x * (50 - 518 * x)))
    return torch.where(z < _TAIL, tail_mean, mean), torch.where(z < _TAIL, tail_variance, 1 - hazard * mean)


def approximate(rows: Tensor, limits: Tensor, mean: Tensor, sites: Sites) -> Approximation:
    """`N(mean, I)` times the sites."""
    root = precision_root(rows * sites.precision.sqrt().unsqueeze(-1))
    point = solve(root, mean + times(rows.mT, sites.precision * limits - sites.shift))
    variance = torch.linalg.solve_triangular(root, rows.mT, upper=False).square().sum(-2)
    return Approximation(sites, point, root, limits - times(rows, point), variance.clamp_min(1e-100))


def matched_sites(fit: Approximation) -> Sites:
    precision, shift = fit.sites
    cavity = (1 - precision * fit.variance).clamp_min(1e-9) / fit.variance
    z = (cavity * fit.slack - shift + precision * fit.slack) * cavity.rsqrt()
    mean, variance = positive_moments(z)
    return Sites(cavity * (1 / variance - 1).clamp_min(0), cavity.sqrt() * (mean / variance - z))


def propagate(rows: Tensor, centre: Centre, mean: Tensor, steps: int, tolerance: float) -> Approximation:
    """Damped parallel EP from the barrier's own Gaussian. Points are measured from `centre.point`."""
    sites = Sites(centre.force / centre.slack, 2 * centre.force)
    fit = approximate(rows, centre.slack, mean - centre.point, sites)
    for _ in range(steps):
        sites = Sites(*(old.lerp(new, 0.6) for old, new in zip(sites, matched_sites(fit), strict=True)))
        last, fit = fit, approximate(rows, centre.slack, mean - centre.point, sites)
        change = (fit.slack - last.slack).abs() * fit.variance.rsqrt() + (fit.variance / last.variance).log().abs()
        if change.max() < tolerance:
            break
    return fit
