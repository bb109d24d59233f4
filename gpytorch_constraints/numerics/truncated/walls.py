"""The polytope: plain rows, and bounds on a sum of maxima."""

import math
from typing import NamedTuple

import torch
from torch import Tensor


class Walls(NamedTuple):
    """Limits on a standard normal vector `u`. Rows may be zero, repeated or dependent, and of any length.

    Attributes:
        rows: `members x q x dim`.
        limits: `members x q`; `inf` is no limit.
        tolerance: `members x 1`, positive: how far a draw may break a row or a bound, in the rows' units.
        bound: `q`. -1 marks a plain row, `rows @ u <= limits`. The rows with `bound == k` form the k-th bound on a sum.
        term: `q`. Such a bound is `sum over its terms of (max over the term's rows of rows @ u - limits) <= 0`.
    """

    rows: Tensor
    limits: Tensor
    tolerance: Tensor
    bound: Tensor
    term: Tensor

    def slack(self, points: Tensor) -> Tensor:
        """`members x count x q`, for `members x count x dim` points."""
        return self.limits.unsqueeze(1) - points @ self.rows.mT

    def select(self, chosen: Tensor) -> "Walls":
        return Walls(
            self.rows[:, chosen], self.limits[:, chosen], self.tolerance, self.bound[chosen], self.term[chosen]
        )


class Sums:
    """How rows form terms and terms form bounds, each numbered from 0. All the rows belong to some bound."""

    def __init__(self, bound: Tensor, term: Tensor) -> None:
        self.labels, bound = bound.unique(return_inverse=True)
        width = int(term.max() - term.min()) + 1 if len(term) else 1
        keys, self.term_of_row = (bound * width + term % width).unique(return_inverse=True)
        self.bound_of_term = keys // width
        self.num_terms, self.num_bounds = len(keys), len(self.labels)

    def least(self, values: Tensor) -> Tensor:
        """Each term's smallest value, from one value per row."""
        result = values.new_empty(*values.shape[:-1], self.num_terms)
        return result.scatter_reduce_(-1, self.term_of_row.expand_as(values), values, "amin", include_self=False)

    def total(self, values: Tensor) -> Tensor:
        """Each bound's sum, from one value per term."""
        return values.new_zeros(*values.shape[:-1], self.num_bounds).index_add_(-1, self.bound_of_term, values)

    def slack(self, row_slack: Tensor) -> Tensor:
        return self.total(self.least(row_slack))


class LeastSlack:
    """The smallest slack among the plain rows and the bounds. It is negative outside."""

    def __init__(self, walls: Walls) -> None:
        self._walls, self._summed = walls, (walls.bound >= 0).nonzero().squeeze(-1)
        self._sums = Sums(walls.bound[self._summed], walls.term[self._summed])

    def __call__(self, points: Tensor) -> Tensor:
        """`members x count`, for `members x count x dim` points."""
        slack = self._walls.slack(points)
        of_bounds = self._sums.slack(slack[..., self._summed])
        of_rows = slack.index_fill_(-1, self._summed, math.inf)
        return torch.cat([of_rows, of_bounds, points.new_full((*points.shape[:-1], 1), math.inf)], -1).amin(-1)


def unit_rows(rows: Tensor, slack: Tensor, reach: float) -> tuple[Tensor, Tensor]:
    """Rows of unit length, and their slack. One further away than `reach` becomes `0 <= reach`, which always holds."""
    length = torch.linalg.vector_norm(rows, dim=-1)
    near = (slack < reach * length) & (length > 0)
    scale = near / torch.where(near, length, 1.0)
    return rows * scale.unsqueeze(-1), torch.where(near, torch.where(near, slack, 0.0) * scale, reach)


def with_idle_row(rows: Tensor, limits: Tensor) -> tuple[Tensor, Tensor]:
    """One more row, `0 <= 0`, which spares the solvers their empty cases."""
    return torch.nn.functional.pad(rows, (0, 0, 0, 1)), torch.nn.functional.pad(limits, (0, 1))


def nearest(distance: Tensor, reach: float, *parts: Tensor) -> list[Tensor]:
    """From each `members x q x ...` part, the rows within `reach`, and as many more as it takes to fill a tensor."""
    count = max(1, int((distance < reach).sum(-1).max()))
    index = distance.topk(count, largest=False).indices.sort().values
    member = torch.arange(len(index), device=index.device).unsqueeze(-1)
    return [part[member, index] for part in parts]
