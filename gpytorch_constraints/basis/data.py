"""The training data, and their reduction to at most about M equivalent observations.

With more rows than basis functions, the data enter only through the Gram matrix of `[features, targets]`. A root of it
is a set of M + 1 observations with the same likelihood, so everything downstream has one form, whose cost does not
depend on n.
"""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .features import axis_features, chunks, entries_per_row, features
from .groups import Group, joined

_MOST_ENTRIES = 2**28
_ROUNDING = 1e-14  # an eigenvalue of a scaled Gram matrix, relative to the largest, that stands for 0


class Observations(NamedTuple):
    """`targets = features @ coefficients + noise`. The data's log-likelihood is theirs plus `remainder`."""

    features: Tensor  # ... x r x M
    targets: Tensor  # ... x r
    noise: Tensor  # ... x r or ... x 1: the variances
    remainder: Tensor | float = 0.0
    data: "Data | None" = None  # the data, if these are their rows and not a reduction
    gram: Tensor | None = None  # `features' features`, if they are a reduction


class _Reduction(NamedTuple):
    features: Tensor
    targets: Tensor
    unexplained: Tensor  # the weighted sum of squares that no spline can fit
    log_weight: Tensor | float
    gram: Tensor


class Data:
    """Checked inputs and targets, with what has been computed from them.

    Attributes:
        offset: The targets' mean. Coefficients leave it out, so that a large shift costs no digits.
        scale: The targets' spread, or their size if they have none.
        num_rows: The number of rows, over all ranks if the data are `sharded` by torch.distributed.
    """

    def __init__(self, groups: Sequence[Group], x: Tensor, y: Tensor, *, sharded: bool = False) -> None:
        self.groups, self.x, self.y, self.sharded = groups, x, y, sharded
        self.batch_shape = torch.Size(np.broadcast_shapes(x.shape[:-2], y.shape[:-1]))
        self.width = sum(group.width for group in groups)
        self._versions = x._version, y._version
        targets = y.detach().double()
        self.num_rows = int(self._total(targets.new_tensor(y.shape[-1]))) if sharded else y.shape[-1]
        self.offset = self.average(targets)
        spread = self.average((targets - self.offset.unsqueeze(-1)).square()).sqrt()
        size = self.offset.abs()
        self.scale = spread.where(spread > 1e-15 * size, size.where(size > 0, 1.0))
        self._is_tall = sharded or self.num_rows > self.width
        self._check_size(self.width if self._is_tall else self.num_rows)
        self._cache: dict[object, Tensor] = {}
        self._reduction: _Reduction | None = None
        self._noise: tuple[Tensor, Tensor, int] | None = None  # the reduction's: a copy, the original and its version

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_cache": {}, "_versions": None if self.is_stale() else ()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        if state["_versions"] is not None:  # a copy counts its writes afresh
            self._versions = self.x._version, self.y._version

    def is_stale(self) -> bool:
        """Whether the user has written to the tensors."""
        return self._versions != (self.x._version, self.y._version)

    def _total(self, value: Tensor) -> Tensor:
        if self.sharded:
            value = value.contiguous()
            torch.distributed.all_reduce(value)
        return value

    def average(self, values: Tensor) -> Tensor:
        """Of `... x n` values, over the rows of all ranks."""
        return self._total(values.double().sum(-1)) / self.num_rows

    def ranges(self) -> Tensor:
        """`... x 1 x d`: each input's range, over the rows of all ranks."""
        least, greatest = self.x.detach().aminmax(dim=-2, keepdim=True)
        ends = torch.stack([-least, greatest]).double()
        if self.sharded:
            torch.distributed.all_reduce(ends, torch.distributed.ReduceOp.MAX)
        return ends.sum(0).where(ends.sum(0) > 0, 1.0)

    def _check_size(self, rows: int) -> None:
        if self.x.shape[:-2].numel() * rows * self.width > _MOST_ENTRIES:
            raise ValueError(
                f"{self.num_rows:,} rows and {self.width:,} basis functions would not fit in memory: they need a "
                f"{rows:,} x {self.width:,} matrix for each batch member. Use fewer knots or smaller blocks, or split "
                "the batch. Tall data are cheapest when neither they nor the noise of each row need gradients."
            )

    def _needs_graph(self, *tensors: Tensor) -> bool:
        return torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors)

    def dense_features(self) -> Tensor:
        if self._needs_graph(self.x):
            return features(self.groups, self.x).dense()
        if "dense" not in self._cache:
            self._cache["dense"] = features(self.groups, self.x.detach()).dense()
        return self._cache["dense"]

    def axis_features(self, group: Group, position: int) -> Tensor:
        """`... x g x n x size`."""
        key = group.blocks, position
        if self.x.requires_grad or key not in self._cache:
            self._cache[key] = axis_features(group, position, self.x).dense().transpose(-3, -2)
        return self._cache[key]

    def centred(self, rows: slice = slice(None)) -> Tensor:
        return self.y[..., rows].double() - self.offset.unsqueeze(-1)

    def observations(self, noise: Tensor) -> Observations:
        """`noise` holds the variances: `... x 1` for one level, or `... x n`."""
        if not self._is_tall:
            return Observations(self.dense_features(), self.centred(), noise.to(torch.float64, copy=True), 0.0, self)
        per_row = None if noise.shape[-1] == 1 else noise
        level = noise.to(torch.float64, copy=True) if per_row is None else self.offset.new_ones(1)
        if self._needs_graph(self.x, self.y, *([] if per_row is None else [per_row])):
            reduction = self._project(per_row)
        else:
            reduction = self._cached_reduction(per_row)
        lost, variance = self.num_rows - reduction.targets.shape[-1], level.squeeze(-1)
        remainder = reduction.log_weight - reduction.unexplained / variance - lost * (2 * math.pi * variance).log()
        return Observations(reduction.features, reduction.targets, level, remainder / 2, gram=reduction.gram)

    def _cached_reduction(self, noise: Tensor | None) -> _Reduction:
        if self._reduction is None or not self._is_reduced_with(noise):
            with torch.no_grad():
                self._reduction = self._reduce(noise)
            self._noise = None if noise is None else (noise.detach().clone(), noise, noise._version)
        return self._reduction

    def _is_reduced_with(self, noise: Tensor | None) -> bool:
        if noise is None or self._noise is None:
            return noise is self._noise
        values, source, version = self._noise
        return (noise is source and noise._version == version) or torch.equal(values, noise.to(values))

    def _reduce(self, noise: Tensor | None) -> _Reduction:
        gram, moments, square = map(self._total, self._statistics(noise))
        size = gram.diagonal(dim1=-2, dim2=-1).sqrt()
        inverse = torch.where(size > 0, 1 / size, 0.0)
        values, vectors = torch.linalg.eigh(gram * inverse.unsqueeze(-1) * inverse.unsqueeze(-2))
        # Blocks share the constant, and cells may be empty. Rounding must not pass for information there.
        known = values > _ROUNDING * values[..., -1:]
        roots = values.where(known, 1.0).sqrt()
        targets = ((moments * inverse).unsqueeze(-2) @ vectors).squeeze(-2) / roots * known
        unexplained = (square - targets.square().sum(-1)).clamp_min(0)
        log_weight = 0.0 if noise is None else -self._total(noise.double().log().sum(-1))
        reduced = (roots * known).unsqueeze(-1) * vectors.mT * size.unsqueeze(-2)
        return _Reduction(reduced, targets, unexplained, log_weight, gram)

    def _statistics(self, noise: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
        """The weighted sums of `features' features`, `features' targets` and `targets' targets`, in one pass."""
        width, entries = self.width, sum(map(entries_per_row, self.groups))
        gram_batch = np.broadcast_shapes(self.x.shape[:-2], () if noise is None else noise.shape[:-1])
        batch = np.broadcast_shapes(gram_batch, self.batch_shape)
        gram, moments, square = (self.offset.new_zeros(s) for s in ((*gram_batch, width**2), (*batch, width), batch))
        is_sparse = 64 * entries**2 < width**2  # scattering a product costs about as much as 64 in BLAS
        for rows, part in chunks(self.groups, self.x, math.prod(batch) * (entries**2 if is_sparse else width)):
            targets, values = self.centred(rows), part.values
            if noise is not None:
                weights = noise[..., rows].double().rsqrt()
                targets, values = targets * weights, values * weights.unsqueeze(-1)
            index = part.index.expand_as(values)
            if is_sparse:
                pairs = index.unsqueeze(-1) * width + index.unsqueeze(-2)
                gram.scatter_add_(-1, pairs.flatten(-3), (values.unsqueeze(-1) * values.unsqueeze(-2)).flatten(-3))
            else:
                dense = part._replace(index=index, values=values).dense()
                gram += (dense.mT @ dense).flatten(-2)
            products = values * targets.unsqueeze(-1)
            moments.scatter_add_(-1, index.expand_as(products).flatten(-2), products.flatten(-2))
            square += targets.square().sum(-1)
        return gram.unflatten(-1, (width, width)), moments, square

    def _project(self, noise: Tensor | None) -> _Reduction:
        """The reduction with gradients. What a fixed orthogonal projection drops is zero, and so is its derivative."""
        if self.sharded:
            raise ValueError(
                "Sharded data have no gradients in the inputs, the targets or the noise of each row. Detach them, and "
                "use one noise level or fixed noise per row."
            )
        self._check_size(self.num_rows)
        whole = joined([self.dense_features(), self.centred().unsqueeze(-1)])
        whole = whole if noise is None else whole * noise.double().rsqrt().unsqueeze(-1)
        reduced = torch.linalg.qr(whole.detach()).Q.mT @ whole
        log_weight = 0.0 if noise is None else -noise.double().log().sum(-1)
        rows, targets = reduced[..., :-1], reduced[..., -1]
        return _Reduction(rows, targets, whole.new_zeros(()), log_weight, rows.mT @ rows)
