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

_FEWEST_DRAWS, _MOST_DRAWS = 1024, 2**18
_FEW_ROWS = 512
_NEGLIGIBLE_SHARE = 1e-4  # of the riskiest row's chance of breaking, for all the rows that are left out together
_CPU_ENTRIES, _GPU_ENTRIES = 2**19, 2**26


class Measurement(NamedTuple):
    value: Tensor
    standard_error: Tensor


def crowding(correlation: Tensor, present: Tensor) -> Tensor:
    """About how many of the `present` rows break when each one does. Its inverse makes a sum over rows count places."""
    return (correlation.clamp_min(0).square_().square_() @ present.to(correlation).unsqueeze(-1))[..., 0].clamp_min(1)


class BoxSampler:
    """Estimates `P(-below <= x <= above)`.

    `correlation` is `members x q x q`. The limits are `members x q`, as is the share of each variance that may be
    `rounding`.
    """

    def __init__(self, correlation: Tensor, below: Tensor, above: Tensor, rounding: Tensor, seed: int) -> None:
        risk, order = (ndtr(-below) + ndtr(-above)).sort(-1)
        matters = risk.cumsum(-1) > _NEGLIGIBLE_SHARE * risk[:, -1:]
        rows, present = packed(torch.zeros_like(matters).scatter(-1, order, matters))
        correlation = submatrix(correlation, rows, rows)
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
        self._rows, self._blame = rows, rounding.new_zeros(len(rows), 2, rounding.shape[-1])
        self._generator = torch.Generator().manual_seed(seed)
        self._sums, self.count = below.new_zeros(3, len(below)), 0

    def measure(self, error: Tensor | float) -> Measurement:
        """Draw until each member's standard error is below `error`. A later call carries on from the same draws."""
        wanted = _FEWEST_DRAWS
        entries = _CPU_ENTRIES if self._root.is_cpu else _GPU_ENTRIES
        size = min(_FEWEST_DRAWS, max(256, 2 ** (entries // self._weight.numel()).bit_length() // 2))
        while True:
            while self.count < wanted:
                self._draw(size)
            estimate = self._estimate()
            needed = int(self.count * (estimate.standard_error / error).square().max())
            if needed <= self.count or self.count >= _MOST_DRAWS:
                return estimate
            wanted = min(needed, 4 * self.count, _MOST_DRAWS)

    def blame(self) -> Tensor:
        """`members x 2q`: the share of failures in which each lower, then upper, limit is the one most broken."""
        blame = self._blame.flatten(1)
        return blame / blame.sum(-1, keepdim=True)

    def _draw(self, size: int) -> None:
        members, width, device = *self._weight.shape[:2], self._root.device
        normals = torch.randn(size, self._root.shape[1], generator=self._generator, dtype=torch.float32, device="cpu")
        place, depth = torch.rand(2, size, generator=self._generator, dtype=torch.float64, device="cpu").to(device)
        draws = normals.to(device) @ self._root
        plain = (self._excess(draws).amax(-1) > 0).sum(-1)

        total = self._cumulative[:, -1:]
        place = (place + torch.arange(size, device=device)) / size
        wall = torch.searchsorted(self._cumulative, place * total).clamp_max(2 * width - 1)
        row, beyond = wall % width, ndtri((1 - depth) * self._risk.gather(-1, wall)).clamp(-40, 40).float()
        change = beyond.where(wall < width, -beyond).unsqueeze(-1) - draws.gather(-1, row.unsqueeze(-1))
        draws.addcmul_(submatrix(self._correlation, row), change)
        excess = self._excess(draws)
        worst = torch.from_numpy(excess.numpy().argmax(-1)) if excess.is_cpu else excess.argmax(-1)  # NumPy is faster
        is_above = draws.gather(-1, worst.unsqueeze(-1)) > self._upper.gather(-1, worst.unsqueeze(1)).mT
        broken = (excess.gt_(0) @ self._weight).squeeze(-1)
        ratio = total / broken.maximum(self._weight.view(members, width).gather(-1, row))
        self._sums += torch.stack([ratio.sum(-1), ratio.square().sum(-1), plain])
        culprit = self._rows.gather(-1, worst) + self._blame.shape[-1] * is_above.squeeze(-1)
        self._blame.view(members, -1).scatter_add_(-1, culprit, ratio)
        self.count += size

    def _excess(self, draws: Tensor) -> Tensor:
        """How far each entry is beyond its limits, or zero."""
        return draws.clamp(self._lower, self._upper).sub_(draws).abs_()

    def _estimate(self) -> Measurement:
        """The draws before conditioning give a plain estimate too, which is the better one at low probabilities."""
        weighted, square, plain = self._sums / self.count
        variance, plain_variance = (square - weighted.square()).clamp_min(0), plain * (1 - plain)
        use_plain = (plain > 0.3) & (plain_variance < variance)
        failure, variance = plain.where(use_plain, weighted), plain_variance.where(use_plain, variance)
        return Measurement((1 - failure).clamp(0, 1), (variance / self.count).sqrt())
