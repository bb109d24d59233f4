"""The probability that standard normals all stay within their limits, by drawing only the vectors that do not.

Pick a limit `i` with probability proportional to `c_i P_i`, where `P_i` is its own chance of breaking, and draw the
vector given that it breaks. Then `sum(c P) / sum(c_j over the broken limits)` has the chance of any break as its mean.
The relative error does not grow with the dimension or with the level, so near level 0.95 this needs about a twentieth
of the draws of plain Monte Carlo. It has no gradient.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.special import ndtr, ndtri

from .columns import packed, padded_cholesky, submatrix
from .pivoting import pivoted_root
from .sequences import derived_seed

_BLOCK, _MOST_DRAWS = 1024, 2**18
_FEW_ROWS = 512
_NEGLIGIBLE_SHARE = 1e-4  # of the riskiest row's chance of breaking, for all the rows that are left out together
_CPU_ENTRIES, _GPU_ENTRIES = 2**18, 2**26


class Measurement(NamedTuple):
    value: Tensor
    standard_error: Tensor


def crowding(correlation: Tensor, present: Tensor) -> Tensor:
    """About how many of the `present` rows break when each one does. Its inverse makes a sum over rows count places."""
    return (correlation.clamp_min(0).square_().square_() @ present.to(correlation).unsqueeze(-1))[..., 0].clamp_min(1)


class BoxSampler:
    """Estimates `P(-below <= x <= above)`.

    `correlation` is `members x q x q`. The limits are `members x q`, as is the share of each variance that may be
    `rounding`. A member's draws do not depend on the others in its batch.

    Attributes:
        count: How many draws each member has had.
    """

    def __init__(self, correlation: Tensor, below: Tensor, above: Tensor, rounding: Tensor, seed: int) -> None:
        risk, order = (ndtr(-below) + ndtr(-above)).sort(-1)
        matters = risk.cumsum(-1) > _NEGLIGIBLE_SHARE * risk[:, -1:]
        rows, present = packed(torch.zeros_like(matters).scatter(-1, order, matters))
        correlation = submatrix(correlation, rows, rows).mul_(present.unsqueeze(-1) & present.unsqueeze(-2))
        if len(rows) == 1 and rows.shape[-1] > _FEW_ROWS:  # the rank may be far lower
            self._root = pivoted_root(correlation[0], 1e-6)[0].float().T.unsqueeze(0)
        else:
            self._root = padded_cholesky(correlation, rounding.gather(-1, rows) / 16 + 1e-9)[0].float().mT
        self._correlation = correlation.float()
        self._weight = (1 / crowding(self._correlation, present)).unsqueeze(-1)
        below, above = (side.gather(-1, rows).where(present, 1e3) for side in (below, above))
        self._lower, self._upper = -below.float().unsqueeze(1), above.float().unsqueeze(1)
        self._risk = ndtr(-torch.cat([below, above], -1)).clamp_min(1e-300)
        self._cumulative = (self._risk * self._weight[..., 0].repeat(1, 2)).cumsum(-1)
        self._rows, self._blame = rows, rounding.new_zeros(len(rows), 2 * rounding.shape[-1])
        self._sums, self.count, self._seed = below.new_zeros(len(rows), 3), torch.zeros_like(rows[:, 0]), seed

    def measure(self, error: Tensor | float) -> Measurement:
        """Draw until each member's standard error is below `error`. A later call carries on from the same draws."""
        while True:
            needed = self.count * (self._estimate().standard_error / error).square()
            wanted = needed.nan_to_num(0.0).minimum(4 * self.count).clamp(_BLOCK, _MOST_DRAWS).long()
            if not (is_short := self.count < wanted).any():
                return self._estimate()
            for start in range(int(self.count[is_short].min()), int(wanted[is_short].max()), _BLOCK):
                self._draw(start, (self.count == start) & (start < wanted))

    def blame(self) -> Tensor:
        """`members x 2q`: the share of failures in which each lower, then upper, limit is the one most broken."""
        return self._blame / self._blame.sum(-1, keepdim=True)

    def _draw(self, start: int, is_wanted: Tensor) -> None:
        """The block of draws from `start` on. The normals go by row, so a member with fewer rows sees a prefix."""
        generator, device = torch.Generator().manual_seed(derived_seed(self._seed, start)), self._root.device
        place, depth = torch.rand(2, _BLOCK, generator=generator, dtype=torch.float64, device="cpu").to(device)
        place = (place + torch.arange(_BLOCK, device=device)) / _BLOCK
        normals = torch.randn(self._root.shape[1], _BLOCK, generator=generator, dtype=torch.float32, device="cpu")
        normals, entries = normals.to(device).T, _CPU_ENTRIES if self._root.is_cpu else _GPU_ENTRIES
        groups = is_wanted.nonzero().squeeze(-1).split(max(1, entries // (_BLOCK * self._rows.shape[-1])))
        for members in groups if len(is_wanted) > 1 else [slice(None)]:
            self._score(members, normals, place, depth)
        self.count = self.count + _BLOCK * is_wanted

    def _score(self, members: Tensor | slice, normals: Tensor, place: Tensor, depth: Tensor) -> None:
        parts = self._lower, self._upper, self._weight, self._cumulative, self._risk, self._rows
        lower, upper, weight, cumulative, risk, rows = (part[members] for part in parts)
        draws, width, total = normals @ self._root[members], rows.shape[-1], cumulative[:, -1:]
        plain = (_excess(draws, lower, upper).amax(-1) > 0).sum(-1)

        wall = torch.searchsorted(cumulative, place * total).clamp_max(2 * width - 1)
        row, beyond = wall % width, ndtri((1 - depth) * risk.gather(-1, wall)).clamp(-40, 40).float()
        change = beyond.where(wall < width, -beyond).unsqueeze(-1) - draws.gather(-1, row.unsqueeze(-1))
        draws.addcmul_(submatrix(self._correlation[members], row), change)
        excess = _excess(draws, lower, upper)
        worst = torch.from_numpy(excess.numpy().argmax(-1)) if excess.is_cpu else excess.argmax(-1)  # NumPy is faster
        is_above = draws.gather(-1, worst.unsqueeze(-1)).squeeze(-1) > upper[:, 0].gather(-1, worst)
        broken = (excess.gt_(0) @ weight).squeeze(-1)
        ratio = total / broken.maximum(weight[..., 0].gather(-1, row))
        self._sums[members] += torch.stack([ratio.sum(-1), ratio.square().sum(-1), plain], -1)
        culprit = rows.gather(-1, worst) + self._blame.shape[-1] // 2 * is_above
        self._blame[members] = self._blame[members].scatter_add(-1, culprit, ratio)

    def _estimate(self) -> Measurement:
        """The draws before conditioning give a plain estimate too, which is the better one at low probabilities."""
        weighted, square, plain = self._sums.T / self.count
        variance, plain_variance = (square - weighted.square()).clamp_min(0), plain * (1 - plain)
        use_plain = (plain > 0.3) & (plain_variance < variance)
        failure, variance = plain.where(use_plain, weighted), plain_variance.where(use_plain, variance)
        return Measurement((1 - failure).clamp(0, 1), (variance / self.count).sqrt())


def _excess(draws: Tensor, lower: Tensor, upper: Tensor) -> Tensor:
    """How far each entry is beyond its limits, or zero."""
    return draws.clamp(lower, upper).sub_(draws).abs_()
