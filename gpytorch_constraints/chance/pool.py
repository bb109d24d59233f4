"""A finite set of rows with their dense posterior, on which a correction is plain linear algebra.

Tensors have one leading dimension of members. Rows are in units of their original standard deviation. Of `q` rows, wall
`i < q` is the lower limit of row `i`, and wall `q + i` its upper limit.
"""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.columns import packed, padded_cholesky, submatrix
from ..numerics.nearest import Solution, shrinkage_factor
from . import functionals
from .change import Change
from .margins import Margins, joint_margins
from .plan import Snapshot
from .posterior import Posterior
from .requirement import Requirement, Rows

_HELPERS = 256
CLEAN = 1e-8  # a share of rounding that no correction can notice


class Walls(NamedTuple):
    """Some of each member's walls, padded to one width, and turned so that each is an upper limit.

    Attributes:
        number: Their numbers.
        present: Which are not padding.
        gram: The part of their covariance that a correction can change.
        cross: That of all rows with them.
        carriers: `members x known x walls`; that part of a wall, as a combination of the pool's known rows. None if it
            is the wall itself.
    """

    number: Tensor
    present: Tensor
    row: Tensor
    sign: Tensor
    gram: Tensor
    cross: Tensor
    carriers: Tensor | None

    def of(self, members: Tensor | slice) -> "Walls":
        return Walls._make(None if part is None else part[members] for part in self)


def snapshot_of(snapshot: Snapshot, members: Tensor | slice) -> Snapshot:
    return Snapshot(Margins._make(part[members] for part in snapshot.margins), snapshot.correlation[members])


class Pool:
    """
    Attributes:
        rows: The rows, as linear maps.
        original: Their margins and correlation before any correction.
    """

    def __init__(
        self, posterior: Posterior, requirement: Requirement, rows: Rows, steps: Tensor, batch_shape: torch.Size
    ) -> None:
        self.batch_shape = batch_shape
        self.rows = self._known = requirement.functionals(rows, steps, linear=True).with_distinct_sites()
        self._limits = lower, upper = requirement.limits(rows, batch_shape, linear=True)
        self._size = size = len(self.rows)
        if self.rows.is_derivative.any():
            # A finite difference amplifies rounding, which a correction made through it would hand on to every
            # prediction. Values span much the same functions without that, so some join the known rows.
            count = min(len(rows.family), max(1, _HELPERS // posterior.num_outputs))
            spread = torch.linspace(0, len(rows.family) - 1, count, device=lower.device).round().long()
            helpers = functionals.values(rows.points[..., spread, :], posterior.num_outputs)
            self._known = functionals.concatenate([self.rows, helpers]).with_distinct_sites()
            lower, upper = (
                torch.nn.functional.pad(limit, (0, len(helpers)), value=none)
                for limit, none in ((lower, -math.inf), (upper, math.inf))
            )
        margins, correlation = self._flattened(Snapshot(*joint_margins(posterior, self._known, lower, upper)))
        own = Margins(*(part[:, :size] for part in margins))
        self.original = Snapshot(own._replace(sd=torch.ones_like(own.sd)), correlation[:, :size, :size])
        self._sd, self._factor = margins.sd, None

        is_live = margins.rounding < 0.5
        if posterior.has_white_noise:  # which is independent at every call, and so beyond any correction
            covariance = posterior.cross_covariance(self._known, self._known).expand(*batch_shape, -1, -1)
            scale = is_live / margins.sd
            self._signal = covariance.reshape(correlation.shape) * scale.unsqueeze(-1) * scale.unsqueeze(-2)
        else:
            self._signal = correlation.diagonal_scatter((1 - margins.rounding) * is_live, dim1=-2, dim2=-1)
        if posterior.has_white_noise or margins.rounding.max() > CLEAN:
            # Only what a regression on the known rows explains, with their rounding as its noise, may be changed.
            noise = padded_cholesky(self._signal, margins.rounding.clamp_min(1e-14))[1]
            self._factor = padded_cholesky(self._signal, 4 * noise)[0]

    def unflattened(self, snapshot: Snapshot) -> Snapshot:
        """A snapshot of the pool with the model's batch shape, and standard deviations in the user's units."""
        margins = snapshot.margins._replace(sd=snapshot.margins.sd * self._sd[:, : self._size])
        margins = Margins(*(part.reshape(*self.batch_shape, -1) for part in margins))
        return Snapshot(margins, snapshot.correlation.reshape(*self.batch_shape, self._size, -1))

    def _flattened(self, snapshot: Snapshot) -> Snapshot:
        size = snapshot.correlation.shape[-1]
        margins = Margins(*(part.expand(*self.batch_shape, size).reshape(-1, size) for part in snapshot.margins))
        return Snapshot(margins, snapshot.correlation.expand(*self.batch_shape, -1, -1).reshape(-1, size, size))

    def under(self, changed: Posterior) -> Snapshot:
        """The rows under a changed posterior, as `corrected` gives them."""
        margins, correlation = self._flattened(Snapshot(*joint_margins(changed, self.rows, *self._limits)))
        return Snapshot(margins._replace(sd=margins.sd / self._sd[:, : self._size]), correlation)

    def walls(self, chosen: Tensor) -> Walls:
        """The walls that a `members x 2q` mask marks."""
        index, present = packed(chosen)
        row, sign = index % self._size, torch.where(index < self._size, -1.0, 1.0).to(self._sd) * present
        columns = (submatrix(self._signal, row) * sign.unsqueeze(-1)).mT
        if self._factor is None:
            gram = submatrix(columns, row) * sign.unsqueeze(-1)
            return Walls(index, present, row, sign, gram, columns[:, : self._size], None)
        root = torch.linalg.solve_triangular(self._factor, columns, upper=False)
        carriers = torch.linalg.solve_triangular(self._factor.mT, root, upper=True)
        return Walls(index, present, row, sign, root.mT @ root, self._signal[:, : self._size] @ carriers, carriers)

    def corrected(self, walls: Walls, solution: Solution) -> Snapshot:
        """The rows' margins and correlation under a solution."""
        (below, above, _, rounding), correlation = self.original
        shift = -(walls.cross @ solution.push.unsqueeze(-1)).squeeze(-1)
        sd = torch.ones_like(shift)
        if solution.precision.any():
            factor, cross = shrinkage_factor(walls.gram, solution.precision), walls.cross
            removed = torch.linalg.solve_triangular(
                factor, (cross * solution.precision.sqrt()[:, None]).mT, upper=False
            )
            correlation = torch.baddbmm(correlation, removed.mT, removed, alpha=-1)
            sd = correlation.diagonal(dim1=-2, dim2=-1).maximum(rounding).clamp_min(1e-14).sqrt()
            correlation.div_(sd.unsqueeze(-1)).div_(sd.unsqueeze(-2)).diagonal(dim1=-2, dim2=-1).fill_(1)
        return Snapshot(Margins((below + shift) / sd, (above - shift) / sd, sd, rounding / sd.square()), correlation)

    def change(self, walls: Walls, solution: Solution) -> Change:
        """A solution as a change to the whole process."""
        push, precision, _ = solution
        divergence = (push * (walls.gram @ push.unsqueeze(-1)).squeeze(-1)).sum(-1) / 2
        weights = -push.unsqueeze(-1)
        if precision.any():
            factor = shrinkage_factor(walls.gram, precision)
            identity = torch.eye(push.shape[-1], dtype=push.dtype, device=push.device)
            inverse = torch.linalg.solve_triangular(factor.mT, identity, upper=True)
            log_determinant = 2 * factor.diagonal(dim1=-2, dim2=-1).log().sum(-1)
            divergence = divergence + ((inverse.square().sum(-1) - 1).sum(-1) + log_determinant) / 2
            weights = torch.cat([weights, precision.sqrt().unsqueeze(-1) * inverse], -1)
        if walls.carriers is None:
            signed, weights = weights * walls.sign.unsqueeze(-1), weights.new_zeros(*self._sd.shape, weights.shape[-1])
            weights.scatter_add_(-2, walls.row.unsqueeze(-1).expand_as(signed), signed)
        else:
            weights = walls.carriers @ weights
        weights = weights / self._sd.unsqueeze(-1)
        used = weights.ne(0).any(-1).any(0).nonzero().squeeze(-1) if weights.any() else walls.row[0, :1]
        weights = weights[:, used].view(*self.batch_shape, len(used), -1)
        return Change(
            self._known[used], weights[..., 0], weights[..., 1:], divergence.clamp_min(0).view(self.batch_shape)
        )
