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
_TINY = 1e-60
_MOST_STEPS = 30


class Sites(NamedTuple):
    precision: Tensor
    shift: Tensor


class Approximation(NamedTuple):
    """A Gaussian's mean and the root of its precision. Its slacks have the covariance `spread' spread`."""

    point: Tensor
    root: Tensor
    slack: Tensor
    variance: Tensor
    spread: Tensor

    @property
    def distance(self) -> Tensor:
        """How many standard deviations the mean is inside each wall."""
        return self.slack * self.variance.rsqrt()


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
    root = precision_root(rows * sites.precision.clamp_min(_TINY).sqrt().unsqueeze(-1))
    point = solve(root, mean + times(rows.mT, sites.precision * limits - sites.shift))
    spread = torch.linalg.solve_triangular(root, rows.mT, upper=False)
    return Approximation(point, root, limits - times(rows, point), spread.square().sum(-2) + _TINY, spread)


def _cavity(fit: Approximation, sites: Sites) -> tuple[Tensor, Tensor, Tensor]:
    """Each cavity's precision, its mean in standard deviations, and the slope of the log site at the fit's mean."""
    precision = (1 - sites.precision * fit.variance).clamp_min(1e-9) / fit.variance
    force = sites.shift - sites.precision * fit.slack
    return precision, (precision * fit.slack - force) * precision.rsqrt(), force


def matched_sites(fit: Approximation, sites: Sites) -> Sites:
    precision, z, _ = _cavity(fit, sites)
    mean, variance = positive_moments(z)
    return Sites(precision * (1 / variance - 1).clamp_min(0), precision.sqrt() * (mean / variance - z))


def log_masses(fit: Approximation, sites: Sites) -> Tensor:
    """For each wall, the log of the fit's expectation of `(s > 0) site(mean of s) / site(s)`."""
    precision, z, force = _cavity(fit, sites)
    inside = force.square() / (2 * precision) + torch.special.log_ndtr(z.clamp(0, 25))
    # The same, without the two large terms that cancel when the cavity lies far outside.
    tail = (torch.special.erfcx(-z.clamp_max(0) / math.sqrt(2)) / 2).log()
    outside = (force - precision * fit.slack / 2) * fit.slack + tail
    return torch.where(z < 0, outside, inside) - (precision * fit.variance).log() / 2


def barrier_sites(centre: Centre) -> Sites:
    """The quadratic expansion of `log(slack)` at the centre."""
    return Sites(centre.force / centre.slack, 2 * centre.force)


def propagate(rows: Tensor, limits: Tensor, mean: Tensor, sites: Sites) -> tuple[Approximation, Sites]:
    """A rough fit, by damped updates of all sites at once."""
    fit = approximate(rows, limits, mean, sites)
    for _ in range(_MOST_STEPS):
        sites = Sites(*(old.lerp(new, 0.6) for old, new in zip(sites, matched_sites(fit, sites), strict=True)))
        last, fit = fit, approximate(rows, limits, mean, sites)
        change = (fit.slack - last.slack).abs() * fit.variance.rsqrt() + (fit.variance / last.variance).log().abs()
        if change.max() < 0.2:
            break
    return fit, sites
