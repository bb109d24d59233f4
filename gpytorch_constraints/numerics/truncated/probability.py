"""The log-probability of a polytope under the standard normal distribution, by fractional EP.

Plain EP counts a repeated wall twice, and a smooth kernel gives many walls that are nearly the same. Here each site
enters with a share, one over the number of walls that do its work. That is exact for repeats, and is plain EP for
uncorrelated walls.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ...errors import ConvergenceError, NonFiniteError
from ..derivatives import first_order
from .centre import analytic_centre, times
from .fixed_point import fixed_point
from .propagation import Approximation, Sites, approximate, barrier_sites, log_masses, matched_sites, propagate
from .walls import nearest, unit_rows, with_idle_row

_NO_LIMIT = 1e12
_FAR = 9.0
_TOLERANCE, _GRADIENT_TOLERANCE, _ACCEPTABLE = 1e-8, 1e-6, 1e-3


def log_probability(rows: Tensor, limits: Tensor, *, seed: int = 0) -> Tensor:
    """`log P(rows @ u <= limits)` for standard normal `u`, one per member. First derivatives flow to both arguments.

    Args:
        rows: `members x q x dim`, float64. They may be zero, repeated or dependent, and of any length.
        limits: `members x q`; `inf` is no limit.
        seed: Has no effect, as the method draws nothing.

    Raises:
        ValueError: If a polytope has no volume.
    """
    if not (rows.isfinite().all() and (limits > -torch.inf).all()):
        raise NonFiniteError("The constraints' rows or limits hold NaN or infinite values; only a limit may be +inf.")
    impossible = ((rows == 0).all(-1) & (limits < 0)).any()
    rows, limits = unit_rows(*with_idle_row(rows, limits), _NO_LIMIT)
    with torch.no_grad():
        centre = analytic_centre(rows, limits, torch.zeros_like(rows[:, 0]))
        rounding = torch.finfo(rows.dtype).eps * (1 + times(rows.abs(), centre.point.abs()))
        if impossible or not (centre.found.all() and (centre.slack > rounding).all()):
            raise ValueError(
                "The constraints leave no volume, so their probability is 0: they hold an equality (such as a lower "
                "bound equal to the upper, or both increasing and decreasing), or contradict each other. Data that "
                "miss them by millions of standard deviations look the same in float64; then allow more noise."
            )
    limits, mean = limits - times(rows, centre.point), -centre.point
    with torch.no_grad():
        fit, sites = propagate(rows, limits, mean, barrier_sites(centre))
        shares = _shares(fit)
    rows, limits, *start = nearest(fit.distance, _FAR, rows, limits, fit.slack, fit.variance.sqrt(), *sites, shares)
    return _LogProbability.apply(rows, limits, mean, *start)


def _correlations(fit: Approximation) -> Tensor:
    normals = fit.spread * fit.variance.rsqrt().unsqueeze(-2)
    return normals.mT @ normals


def _shares(fit: Approximation) -> Tensor:
    """One over each wall's multiplicity, from the correlations and distances of the slacks.

    EP matches two moments, so its error begins with the cube of a correlation. Another wall counts for less as the
    angle between them grows, sooner if they are distant, and for more if it is the nearer one. The three constants
    are fitted to Monte Carlo on bounded, monotone and convex Gaussian processes.
    """
    cosine, distance = _correlations(fit).relu(), fit.distance.clamp(1 / 2, 6)
    sine = (1 + 1e-8 - cosine.square()).sqrt() - 1e-4  # rounded off, to have a slope at repeated walls
    decay, nearness = 0.67 * distance - 0.42, (-5.74 * distance).exp()
    overlap = cosine**3 * (sine * (-decay.unsqueeze(-1) - decay.unsqueeze(-2))).exp()
    return nearness / times(overlap, nearness).maximum(nearness / 2)  # a row of zeros does not overlap itself


def _facing_excess(fit: Approximation, precision: Tensor) -> Tensor:
    """What EP adds to the log-probability for walls that face each other.

    Across a thin slab each of the two sites holds half of the precision, and EP is too high by 0.085.
    """
    held = precision * fit.variance
    return 2 * 0.085 * (held * times((-_correlations(fit)).relu() ** 3, held)).sum(-1)


class _Problem(NamedTuple):
    """The walls, and the rough mean and standard deviation of their slacks, which put the state in units of order 1.

    A state is each site's precision, its slope at that mean, and its share, side by side.
    """

    rows: Tensor
    limits: Tensor
    mean: Tensor
    slack: Tensor
    sd: Tensor

    def state(self, sites: Sites, shares: Tensor) -> Tensor:
        slope = sites.shift - sites.precision * self.slack
        return torch.cat([sites.precision * self.sd.square(), slope * self.sd, shares], -1)

    def fit(self, state: Tensor) -> tuple[Approximation, Sites, Tensor]:
        precision, slope, shares = state.chunk(3, -1)
        precision, shares = precision.clamp_min(0) / self.sd.square(), shares.clamp_min(0)
        sites = Sites(precision, slope / self.sd + precision * self.slack)
        return approximate(self.rows, self.limits, self.mean, Sites(*(shares * part for part in sites))), sites, shares

    def update(self, fit: Approximation, sites: Sites, _: Tensor) -> Tensor:
        return self.state(matched_sites(fit, sites), _shares(fit))

    def value(self, fit: Approximation, sites: Sites, shares: Tensor) -> Tensor:
        log_volume = -fit.root.diagonal(dim1=-2, dim2=-1).abs().log().sum(-1)
        of_walls = (shares * log_masses(fit, sites)).sum(-1) - _facing_excess(fit, shares * sites.precision)
        return log_volume - (fit.point - self.mean).square().sum(-1) / 2 + of_walls


class _LogProbability(torch.autograd.Function):
    """The value at EP's fixed point. The shares move with the walls, so the gradient goes through that point too."""

    @staticmethod
    def forward(ctx: Any, *parts: Tensor) -> Tensor:
        *walls, precision, shift, shares = parts
        with torch.inference_mode():
            problem = _Problem(*walls)
            start = problem.state(Sites(precision, shift), shares)
            state, residual = fixed_point(lambda x: problem.update(*problem.fit(x)), start, _TOLERANCE)
            _check(residual)
        state = state.clone()
        ctx.save_for_backward(state, *walls)
        return problem.value(*problem.fit(state))

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        """With `state = update(state)`, the adjoint solves `a = d value / d state + (d update / d state)' a`."""
        state, rows, limits = (part.detach().requires_grad_() for part in ctx.saved_tensors[:3])
        with torch.enable_grad():
            problem = _Problem(rows, limits, *ctx.saved_tensors[3:])
            fit = problem.fit(state)
            value, update = problem.value(*fit).sum(), problem.update(*fit)
        (direct,) = torch.autograd.grad(value, state, retain_graph=True)
        adjoint, residual = fixed_point(
            lambda a: direct + torch.autograd.grad(update, state, a, retain_graph=True)[0], direct, _GRADIENT_TOLERANCE
        )
        _check(residual)
        by_rows, by_limits = torch.autograd.grad([value, update], [rows, limits], [torch.ones_like(value), adjoint])
        return upstream[:, None, None] * by_rows, upstream[:, None] * by_limits, *[None] * 6


def _check(residual: Tensor) -> None:
    if not (residual < _ACCEPTABLE).all():
        raise ConvergenceError("Expectation propagation did not settle on the probability of the constraints.")
