"""The most probable coefficients that have the shape: a quadratic program in whitened coordinates."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from linear_operator import LinearOperator
from linear_operator.operators import (
    CatLinearOperator,
    DenseLinearOperator,
    DiagLinearOperator,
    RootLinearOperator,
    SumLinearOperator,
)
from torch import Tensor
from torch.nn.functional import pad

from ..errors import ConvergenceError, InfeasibleConstraintError
from ..numerics.qp.layer import QPLayer
from ..numerics.qp.operators import BlockDiagonal
from .conditioning import Conditioned
from .groups import joined
from .prior import times_roots
from .rows import PLAIN, Rows

_FEW_FUNCTIONS = 250  # up to here the dense form is the quicker, whatever the blocks


class Mode(NamedTuple):
    coefficients: Tensor
    whitened: Tensor  # in the prior's coordinates w if `in_prior`, and otherwise in the posterior's u
    in_prior: bool


def solve_mode(gaussian: Conditioned, rows: Rows, limits: Tensor, layer: QPLayer) -> Mode:
    """Bounds on a sum need slack variables, which slow the solver. So each joins the problem once it is broken."""
    count, width = gaussian.design.shape[-2:]
    widest = max(block.shape[-1] for block in rows.blocks)
    is_structured = width > max(_FEW_FUNCTIONS, 4 * widest, 2 * (count + len(rows.coupling)))
    bounds: list[int] = []
    while True:
        used = torch.isin(rows.bound, rows.bound.new_tensor([PLAIN, *bounds]))
        if not used.any():
            mode = Mode(gaussian.mean, torch.zeros_like(gaussian.mean), False)
        else:
            try:
                mode = (_structured if is_structured else _dense)(gaussian, rows, limits, used, bounds, layer)
            except ConvergenceError:
                if not is_structured:
                    raise
                is_structured = False  # the dense form is slower, but no noise is too small for it
                continue
            except InfeasibleConstraintError as error:
                where = str(error).partition(" is infeasible")[0].removeprefix("The QP")
                raise InfeasibleConstraintError(
                    f"The shapes cannot all hold in this basis{where}. Look for limits that exclude each other, such "
                    "as a slope too steep for the bounds, or add knots.",
                    error.best_value,
                ) from None
        shape = torch.broadcast_shapes(mode.coefficients.shape, (*limits.shape[:-1], 1))
        mode = mode._replace(coefficients=mode.coefficients.expand(shape))
        broken = [bound for bound in _broken_bounds(rows, limits, mode.coefficients) if bound not in bounds]
        if not broken:
            return mode
        bounds += broken


@torch.no_grad()
def _broken_bounds(rows: Rows, limits: Tensor, coefficients: Tensor) -> list[int]:
    if not rows.num_bounds:
        return []
    summed = rows.bound != PLAIN
    excess = (rows.times(coefficients.unsqueeze(-1)).squeeze(-1) - limits)[..., summed]
    term = (rows.bound * len(rows.blocks) + rows.owner)[summed].expand_as(excess)
    largest = excess.new_zeros(*excess.shape[:-1], rows.num_bounds * len(rows.blocks))
    largest.scatter_reduce_(-1, term, excess, "amax", include_self=False)
    return (largest.view(-1, rows.num_bounds, len(rows.blocks)).sum(-1) > 0).any(0).nonzero().flatten().tolist()


def _slack_columns(rows: Rows, bounds: list[int], matrix: Tensor) -> tuple[Tensor, Tensor]:
    """`rows x bounds` entries for each row's own block's slacks; and `matrix`'s size, which is the slacks' unit."""
    unit = torch.linalg.vector_norm(matrix.detach(), dim=-1).mean(-1).clamp_min(1e-150)[..., None, None]
    return -(rows.bound.unsqueeze(-1) == rows.bound.new_tensor(bounds)).double(), unit


def _dense(gaussian: Conditioned, rows: Rows, limits: Tensor, used: Tensor, bounds: list[int], layer: QPLayer) -> Mode:
    """The point nearest the origin, in the posterior's own coordinates."""
    root, width = gaussian.root, gaussian.root.shape[-1]
    G, h = rows.in_coordinates(gaussian.mean, root, limits)
    curvature = root.new_ones(width)
    if bounds:
        slacks, unit = _slack_columns(rows, bounds, G)
        own = rows.owner.unsqueeze(-1) == torch.arange(len(rows.blocks), device=root.device)
        G = joined([G, (own.unsqueeze(-1) * slacks.unsqueeze(-2)).flatten(-2) * unit])[..., used, :]
        sums = torch.eye(len(bounds), dtype=root.dtype, device=root.device).repeat(1, len(rows.blocks))
        G, h = joined([G, pad(sums, (width, 0))], -2), pad(h[..., used], (0, len(bounds)))
        curvature = pad(curvature, (0, sums.shape[-1]))
    elif rows.num_bounds:
        G, h = G[..., used, :], h[..., used]
    u = layer(torch.diag(curvature), torch.zeros_like(curvature), G, h)[..., :width]
    return Mode(gaussian.mean + (root @ u.unsqueeze(-1)).squeeze(-1), u, False)


def _structured(
    gaussian: Conditioned, rows: Rows, limits: Tensor, used: Tensor, bounds: list[int], layer: QPLayer
) -> Mode:
    """In the prior's coordinates, where the Hessian is the identity plus a term of the data's rank."""
    roots = [block for root in gaussian.roots for block in root.unbind(-3)]
    counts, design = [len(own) for own in rows.blocks], gaussian.design
    h = (limits - rows.times(gaussian.prior.mean.unsqueeze(-1)).squeeze(-1))[..., used]
    keep = used[: sum(counts)].split(counts)
    blocks = [
        (own[mask] if rows.num_bounds else own) @ root for own, mask, root in zip(rows.blocks, keep, roots, strict=True)
    ]
    coupling = times_roots(gaussian.prior.groups, rows.coupling, gaussian.roots)
    curvature, p = design.new_ones(design.shape[-1]), -(gaussian.residual.unsqueeze(-2) @ design).squeeze(-2)
    place = torch.arange(len(curvature), device=design.device)
    if bounds:  # each block's slacks follow its own variables
        sizes = place.new_tensor([root.shape[-1] for root in roots])
        place = place + len(bounds) * torch.arange(len(roots), device=place.device).repeat_interleave(sizes)
        widen = _widener(place, len(place) + len(bounds) * len(roots))
        slacks, unit = _slack_columns(rows, bounds, roots[0])
        parts = zip(blocks, slacks[: sum(counts)].split(counts), keep, strict=True)
        blocks = [joined([block, own[mask] * unit]) for block, own, mask in parts]
        curvature, p, design = widen(curvature), widen(p), widen(design)
        sums = torch.eye(len(bounds), dtype=p.dtype, device=p.device).repeat(1, len(roots))
        sums = _widener((curvature == 0).nonzero().squeeze(-1), len(curvature))(sums)
        coupling, h = joined([widen(coupling), sums], -2), pad(h, (0, len(bounds)))
    G: LinearOperator = BlockDiagonal(*blocks)
    if coupling.shape[-2]:
        batch_shape = torch.broadcast_shapes(G.shape[:-2], coupling.shape[:-2])
        G = CatLinearOperator(
            G.expand(*batch_shape, -1, -1),
            DenseLinearOperator(coupling.expand(*batch_shape, -1, -1)),
            dim=-2,
            output_device=p.device,
        )
    Q = SumLinearOperator(DiagLinearOperator(curvature), RootLinearOperator(design.mT))
    w = layer(Q, p, G, h)[..., place]
    return Mode(gaussian.coefficients(w), w, True)


def _widener(place: Tensor, width: int) -> Callable[[Tensor], Tensor]:
    return lambda columns: columns.new_zeros(*columns.shape[:-1], width).index_copy(-1, place, columns)
