"""A very smooth posterior on an interval, written as a few polynomial modes so that rounding cannot roughen it.

A posterior covariance is a small difference of large numbers. A correction shrinks it further, and a second difference
amplifies what rounding is left, until nothing else remains. The modes hold all that float64 knows of the posterior,
and sums of them cancel nothing.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from .functionals import Functionals, values
from .posterior import Moments, Posterior, WrappedPosterior

_NODES, _MOST_TERMS = 192, 160
_MOST_OUTPUTS = 4
_CUTOFF = 500  # the least eigenvalue of a mode, in units of the rounding of one variance
_EDGE = 1 + 1e-5  # an end of the interval that was rounded to float32 is still inside
_ROUNDING = 1e-13  # of a sum of the series, relative to its size


class Modes(NamedTuple):
    """
    Attributes:
        nodes: `n x 1`, in increasing order, from one end of the interval to the other.
        basis: `... x (n * outputs) x k`. It turns the values at the nodes into the modes' standard normal weights.
        series: `... x terms x outputs x (1 + k)`, the Chebyshev coefficients of the mean and then of each mode.
        serves: The batch members for which the modes stand in.
    """

    nodes: Tensor
    basis: Tensor
    series: Tensor
    serves: Tensor


def find_modes(posterior: Posterior, rows: Functionals) -> Modes | None:
    """The modes on the interval that rows of one input span; None unless they leave out nothing but rounding."""
    (lower, upper), outputs = rows.sites.aminmax(), posterior.num_outputs
    if outputs > _MOST_OUTPUTS or posterior.has_white_noise or lower == upper:
        return None
    angle = torch.linspace(0, math.pi, _NODES, dtype=lower.dtype, device=lower.device)
    nodes = torch.lerp(lower, upper, (1 - angle.cos()) / 2).unsqueeze(-1)
    mean, covariance, mean_rounding, rounding = posterior.moments(values(nodes, outputs))
    scale = rounding.clamp_min(1e-300).rsqrt().unsqueeze(-1)
    spectrum, vectors = torch.linalg.eigh(covariance * scale * scale.mT)
    cutoff = (-10 * spectrum[..., :1]).clamp_min(_CUTOFF)
    rank, in_last_decades = (spectrum > cutoff).sum(-1), ((spectrum > cutoff) & (spectrum < 1e4 * cutoff)).sum(-1)
    size = spectrum.where(spectrum > cutoff, 0.0).sqrt().unsqueeze(-2)[..., -max(1, int(rank.max())) :]
    vectors = vectors[..., -size.shape[-1] :]

    at_nodes = torch.cat([mean.unsqueeze(-1), vectors * size / scale], -1).unflatten(-2, (_NODES, outputs))
    series = torch.linalg.solve(_chebyshev(nodes, nodes, _NODES), at_nodes.flatten(-2)).view_as(at_nodes)
    allowed = torch.stack([rounding + mean_rounding.square(), rounding], -1).unflatten(-2, (_NODES, outputs)).mean(-3)
    energy = torch.stack([series[..., 0].square(), series[..., 1:].square().sum(-1)], -1) / allowed.unsqueeze(-3)
    tail = energy.flatten(-2).amax(-1).flip(-1).cumsum(-1).flip(-1)
    terms = (tail > (10 * tail[..., _MOST_TERMS, None]).clamp_min(1e-4)).sum(-1, keepdim=True).clamp_min(1)
    # A spectrum that falls like a power, as a Matern kernel's does, leaves real roughness below the cutoff.
    serves = (rank > 0) & (in_last_decades <= 0.3 * rank + 2 * outputs) & (tail[..., _MOST_TERMS] < 0.1)
    if not serves.any():
        return None
    series = series * (torch.arange(_NODES, device=terms.device) < terms)[..., None, None]
    basis = scale * vectors * size.reciprocal().where(size > 0, 0.0)
    return Modes(nodes, basis, series[..., : int(terms[serves].max()), :, :].contiguous(), serves)


class ModalPosterior(WrappedPosterior):
    """Inside the interval the function is its modes. Outside, it also has the part that they leave open."""

    def __init__(self, original: Posterior, modes: Modes) -> None:
        super().__init__(original, modes.serves.shape)
        self._modes = modes
        self._outer_root = original.covariance_with(values(modes.nodes, original.num_outputs), modes.basis)

    def moments(self, rows: Functionals) -> Moments:
        inner, sizes = self._inner(rows)
        covariance, is_outside = inner[..., 1:] @ inner[..., 1:].mT, self._is_outside(rows)
        rounding = _ROUNDING * covariance.detach().diagonal(dim1=-2, dim2=-1) + (_ROUNDING * sizes[..., 1]).square()
        modal = Moments(inner[..., 0], covariance, _ROUNDING * sizes.sum(-1), rounding)
        if not is_outside.any():
            return modal
        masks = [is_outside[..., 0], is_outside | is_outside.mT, is_outside[..., 0], is_outside[..., 0]]
        return Moments(*map(torch.where, masks, self.original.moments(rows), modal))

    def cross_covariance(self, left: Functionals, right: Functionals) -> Tensor:
        modal = self._inner(left)[0][..., 1:] @ self._inner(right)[0][..., 1:].mT
        is_outside = self._is_outside(left) | self._is_outside(right).mT
        return self.original.cross_covariance(left, right).where(is_outside, modal) if is_outside.any() else modal

    def covariance_with(self, known: Functionals, weights: Tensor) -> Callable[[Functionals], Tensor]:
        is_outside = self._is_outside(known)
        by_mode = self._inner(known)[0][..., 1:].mT @ (weights * ~is_outside)
        if not is_outside.any():
            return lambda rows: self._root(rows) @ by_mode
        original = self.original.covariance_with(known, weights * is_outside)
        return lambda rows: self._root(rows) @ by_mode + original(rows)

    def _root(self, rows: Functionals) -> Tensor:
        root, is_outside = self._inner(rows)[0][..., 1:], self._is_outside(rows)
        return self._outer_root(rows).where(is_outside, root) if is_outside.any() else root

    def _inner(self, rows: Functionals) -> tuple[Tensor, Tensor]:
        """The rows of the mean and the modes; and the sizes of the mean and spread that cancel in them."""
        nodes, _, series, _ = self._modes
        at_sites = _chebyshev(rows.sites, nodes, series.shape[-3]) @ series.flatten(-2)
        at_sites, column = at_sites.unflatten(-1, series.shape[-2:]).flatten(-3, -2), rows.site * self.num_outputs
        sizes = torch.stack([at_sites[..., 0].abs(), torch.linalg.vector_norm(at_sites[..., 1:], dim=-1)], -1).detach()
        column = column + rows.output
        return rows.apply(rows.weight, column, at_sites), rows.apply(rows.weight.abs(), column, sizes)

    def _is_outside(self, rows: Functionals) -> Tensor:
        """`... x rows x 1`."""
        nodes = self._modes.nodes
        beyond = (_unit(rows.sites, nodes).abs() > _EDGE).to(nodes)
        return (rows.apply(rows.weight.abs(), rows.site, beyond) > 0) | ~self._modes.serves[..., None, None]


def _unit(points: Tensor, nodes: Tensor) -> Tensor:
    return 2 * (points - nodes[0]) / (nodes[-1] - nodes[0]) - 1


def _chebyshev(points: Tensor, nodes: Tensor, terms: int) -> Tensor:
    """`... x n x terms`, by doubling: `T[m + j] = 2 T[m] T[j] - T[m - j]`. Cosines have no gradient at the ends."""
    unit = _unit(points, nodes)
    table = torch.cat([torch.ones_like(unit), unit.where(unit.abs() <= _EDGE, 0.0)], -1)
    while table.shape[-1] < terms:
        table = torch.cat([table, 2 * table[..., -1:] * table[..., 1:] - table[..., :-1].flip(-1)], -1)
    return table[..., :terms]
