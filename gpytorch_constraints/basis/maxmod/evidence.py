"""The marginal likelihood of many layouts at once, under hyperparameters pooled across blocks.

With the prior's root folded into the features, one eigendecomposition of a layout's Gram matrix gives the likelihood at
every ratio of signal to noise. The constant and the overall scale are profiled out.
"""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from ..pooled import matern
from ..prior import JITTER
from .layout import Block, Knots, Layout, size_of

_LOG_RATIOS = (-6.0, 21.0, 109)  # the grid of a block's prior variance over the noise's
_LENGTHSCALE_SPREAD = 1.2


class Fit(NamedTuple):
    """The variances are shares of the targets'. `evidence` is the log-likelihood, less the layout's cost."""

    evidence: float
    lengthscale: float
    variance: float
    noise: float


class Evidence:
    """Holds inputs on the unit cube and standardised targets, and each block's features for reuse."""

    def __init__(self, x: Tensor, y: Tensor) -> None:
        self.x, self.y = x, y
        self._ratios = torch.linspace(*_LOG_RATIOS, dtype=y.dtype, device=y.device).exp().unsqueeze(-1)
        held = max(32, 2**22 // len(y))
        self.hats = functools.lru_cache(held)(self._hats)
        self._whitened = functools.lru_cache(held)(self._whitened_hats)
        self._designs: dict[tuple[Block, float], Tensor] = {}

    def _hats(self, number: int, knots: Knots) -> Tensor:
        """`n x knots`."""
        at, values = self.y.new_tensor(knots), self.x[:, number, None]
        steps = ((values - at[:-1]) / at.diff()).clamp_(0, 1)
        return -pad(pad(steps, (1, 0), value=1.0), (0, 1)).diff()

    def _whitened_hats(self, number: int, knots: Knots, lengthscale: float) -> Tensor:
        covariance = matern(self.y.new_tensor(knots).unsqueeze(-1) / lengthscale)
        covariance.diagonal().add_(JITTER)
        return self.hats(number, knots) @ torch.linalg.cholesky(covariance)

    def _design(self, block: Block, lengthscale: float) -> Tensor:
        if (block, lengthscale) in self._designs:
            return self._designs[block, lengthscale]
        design = row_products([self._whitened(number, knots, lengthscale) for number, knots in block])
        return design - design.mean(0)

    def _joined(self, blocks: Sequence[Block], lengthscale: float) -> Tensor:
        return torch.cat([self.x[:, :0], *(self._design(block, lengthscale) for block in blocks)], -1)

    def compare(self, current: Layout, layouts: Sequence[Layout], lengthscale: float) -> list[Fit]:
        """Each layout's best fit at this lengthscale. Blocks that it shares with `current` are computed once."""
        self._designs = {(block, lengthscale): self._design(block, lengthscale) for block in current.blocks}
        shared = self._joined(current.blocks, lengthscale)
        owner = self.y.new_tensor([at for at, block in enumerate(current.blocks) for _ in range(size_of(block))]).long()
        is_tall = max(layout.num_functions for layout in layouts) < len(self.y)
        gram, moments = (shared.T @ shared, self.y @ shared) if is_tall else (shared @ shared.T, self.y)
        systems = []
        for layout in layouts:
            kept = owner.new_tensor([block in layout.blocks for block in current.blocks], dtype=torch.bool)[owner]
            new = self._joined([block for block in layout.blocks if block not in current.blocks], lengthscale)
            if is_tall:
                cross = (new.T @ shared)[:, kept]
                rows = torch.cat([gram[kept][:, kept], cross.T], -1), torch.cat([cross, new.T @ new], -1)
                systems.append((torch.cat(rows), torch.cat([moments[kept], self.y @ new])))
            else:
                gone = shared[:, ~kept]
                systems.append((gram.addmm(gone, gone.T, alpha=-1).addmm_(new, new.T), moments))
        return self._best(systems, is_tall, layouts, [lengthscale] * len(layouts))

    def refit(self, layout: Layout, lengthscales: Sequence[float]) -> Fit:
        """The layout's best fit among these lengthscales."""
        is_tall = layout.num_functions < len(self.y)
        designs = (self._joined(layout.blocks, lengthscale) for lengthscale in lengthscales)
        systems = [(A.T @ A, self.y @ A) if is_tall else (A @ A.T, self.y) for A in designs]
        return max(self._best(systems, is_tall, [layout] * len(systems), lengthscales))

    def _best(
        self,
        systems: list[tuple[Tensor, Tensor]],
        is_tall: bool,
        layouts: Sequence[Layout],
        lengthscales: Sequence[float],
    ) -> list[Fit]:
        size, freedom = max(1, *(len(vector) for _, vector in systems)), max(1, len(self.y) - 1)
        values, vectors = torch.linalg.eigh(torch.stack([pad(gram, (0, size - len(gram)) * 2) for gram, _ in systems]))
        moments = torch.stack([pad(vector, (0, size - len(vector))) for _, vector in systems])
        squares, inflation = (
            (moments.unsqueeze(-2) @ vectors).square(),
            1 + self._ratios * values.clamp_min(0).unsqueeze(-2),
        )
        misfit = (squares / inflation).sum(-1)
        if is_tall:
            misfit = self.y @ self.y - self._ratios.T * misfit
        noise = (misfit / freedom).clamp_min(1e-9)
        best, at = (-(freedom * noise.log() + misfit / noise + inflation.log().sum(-1)) / 2).max(-1)
        noise = noise.gather(-1, at.unsqueeze(-1))
        found = torch.cat([best.unsqueeze(-1), noise * self._ratios[at], noise], -1).tolist()
        return [
            Fit(
                value - layout.cost(self.x.shape[-1]) - (math.log(length) / _LENGTHSCALE_SPREAD) ** 2 / 2, length, *rest
            )
            for (value, *rest), layout, length in zip(found, layouts, lengthscales, strict=True)
        ]

    def residuals(self, layout: Layout, fit: Fit) -> Tensor:
        """Of the unconstrained mean."""
        design = self._joined(layout.blocks, fit.lengthscale) * math.sqrt(fit.variance / fit.noise)
        is_tall = design.shape[-1] < len(self.y)
        gram = design.T @ design if is_tall else design @ design.T
        gram.diagonal().add_(1)
        return (
            self.y - design @ torch.linalg.solve(gram, self.y @ design) if is_tall else torch.linalg.solve(gram, self.y)
        )


def row_products(factors: Sequence[Tensor]) -> Tensor:
    """The Kronecker product of each row of the factors."""
    return functools.reduce(lambda a, b: (a.unsqueeze(-1) * b.unsqueeze(-2)).flatten(-2), factors)
