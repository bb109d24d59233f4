"""B-splines of one input: the small fixed matrices that the tensor bases are built from.

The results are cached and shared, so callers must not write to them.
"""

import functools
from typing import NamedTuple

import numpy as np
from scipy.interpolate import BSpline

Interval = tuple[float, float]

_cached = functools.lru_cache(maxsize=1024)


class Axis(NamedTuple):
    """The splines of one degree on some knots, which include both ends."""

    knots: tuple[float, ...]
    degree: int

    @property
    def size(self) -> int:
        return len(self.knots) + self.degree - 1

    @property
    def span(self) -> Interval:
        return self.knots[0], self.knots[-1]

    def extended(self) -> np.ndarray:
        """The knots with each end repeated, as de Boor's recursion needs."""
        return np.array(self.knots[:1] * self.degree + self.knots + self.knots[-1:] * self.degree)

    def at(self, x: np.ndarray, order: int = 0) -> np.ndarray:
        """`len(x) x size`: each function's derivative of this order."""
        return BSpline.construct_fast(self.extended(), np.eye(self.size), self.degree)(x, nu=order)

    def within(self, interval: Interval) -> "Axis":
        start, end = interval
        return Axis((start, *(knot for knot in self.knots if start < knot < end), end), self.degree)


@_cached
def greville(axis: Axis) -> np.ndarray:
    """The points at which a spline interpolates. For hats they are the knots."""
    windows = np.lib.stride_tricks.sliding_window_view(axis.extended()[1:-1], axis.degree)
    return windows[:, 0] + (windows - windows[:, :1]).mean(-1)


@_cached
def interpolation(axis: Axis) -> np.ndarray:
    """The matrix from values at the Greville points to coefficients."""
    return np.linalg.inv(axis.at(greville(axis)))


def averages(axis: Axis) -> np.ndarray:
    """Each function's average over the axis."""
    extended, order = axis.extended(), axis.degree + 1
    return (extended[order:] - extended[:-order]) / (order * (extended[-1] - extended[0]))


@_cached
def gram(first: Axis, second: Axis) -> np.ndarray:
    """The average over the axis of each product of two functions. Gauss's rule is exact on the common cells."""
    knots = np.union1d(first.knots, second.knots)
    nodes, weights = np.polynomial.legendre.leggauss((first.degree + second.degree) // 2 + 1)
    widths = np.diff(knots)[:, None]
    x, weights = (knots[:-1, None] + widths * (nodes + 1) / 2).ravel(), (widths * weights / 2).ravel()
    return first.at(x).T * (weights / widths.sum()) @ second.at(x)


def snapped(axis: Axis, interval: Interval) -> Interval:
    """The interval cut to the axis. An end that misses a knot by rounding moves onto it, or a sliver would count."""
    knots = np.array(axis.knots)
    ends = np.clip(interval, *axis.span)
    nearest = knots[abs(knots - ends[:, None]).argmin(-1)]
    rounding = np.minimum(2.5e-7 * abs(knots).max(), 1e-4 * np.diff(knots).min())
    start, end = np.where(abs(nearest - ends) <= rounding, nearest, ends).tolist()
    return start, end


@_cached
def control_rows(axis: Axis, order: int, interval: Interval) -> np.ndarray:
    """The matrix from coefficients to the B-spline coefficients of a derivative, restricted to the interval.

    The derivative lies between the least and the greatest of these, and reaches both if its degree is at most 1. The
    second derivative of a hat spline is represented by the changes of slope at the knots.
    """
    rows, extended, (start, end), knots = np.eye(axis.size), axis.extended(), interval, np.array(axis.knots)
    for degree in range(axis.degree, axis.degree - order, -1):
        rows = np.diff(rows, axis=0)
        if degree:
            rows *= (degree / (extended[degree + 1 : -1] - extended[1 : -degree - 1]))[:, None]
            extended = extended[1:-1]
    derivative = Axis(axis.knots, axis.degree - order)
    if derivative.degree <= 0:
        left, right = (knots[:-1], knots[1:]) if derivative.degree == 0 else (knots[1:-1], knots[1:-1])
        return rows[(left < end) & (right > start) if start < end else (left <= end) & (right >= start)]
    if interval == axis.span:
        return rows
    if start == end:
        return derivative.at(np.array([start])) @ rows
    part = derivative.within(interval)
    restriction = interpolation(part) @ derivative.at(greville(part))
    return np.where(abs(restriction) > 1e-14, restriction, 0.0) @ rows


@_cached
def slope_and_value_rows(axis: Axis, interval: Interval) -> tuple[np.ndarray, np.ndarray]:
    """The Bernstein coefficients, cell by cell, of the slope and of the value, so that the two can be compared."""
    if interval[0] == interval[1]:
        slopes = control_rows(axis, 1, interval)
        return slopes, control_rows(axis, 0, interval).repeat(len(slopes), 0)
    knots, count = np.array(axis.within(interval).knots), axis.degree + 1
    nodes = (np.arange(count) + 0.5) / count
    x = (knots[:-1, None] + np.diff(knots)[:, None] * nodes).ravel()
    to_bernstein = np.linalg.inv(Axis((0.0, 1.0), axis.degree).at(nodes))
    slopes, values = (to_bernstein @ axis.at(x, order).reshape(-1, count, axis.size) for order in (1, 0))
    return slopes.reshape(len(x), -1), np.where(abs(values) > 1e-14, values, 0.0).reshape(len(x), -1)
