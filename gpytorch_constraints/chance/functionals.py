"""Sparse linear maps from a function's values at some sites to constraint rows."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor


@dataclass(frozen=True)
class Functionals:
    """Row `row[e]` gains `weight[e] * f(sites[site[e]])[output[e]]` from each entry `e`."""

    sites: Tensor  # ... x m x d
    row: Tensor
    site: Tensor
    output: Tensor
    weight: Tensor
    is_derivative: Tensor  # one per row

    def __len__(self) -> int:
        return len(self.is_derivative)

    def apply(self, weight: Tensor, column: Tensor, values: Tensor) -> Tensor:
        """Map `... x columns x n` to `... x rows x n`, given each entry's weight and column."""
        terms = weight.unsqueeze(-1) * values.index_select(-2, column)
        return terms.new_zeros(*terms.shape[:-2], len(self), terms.shape[-1]).index_add_(-2, self.row, terms)

    def __getitem__(self, rows: Tensor) -> "Functionals":
        """These distinct rows, with only the sites that they use."""
        position = self.row.new_full((len(self),), -1)
        position[rows] = torch.arange(len(rows), device=rows.device)
        kept = (position[self.row] >= 0).nonzero().squeeze(-1)
        used, site = self.site[kept].unique(return_inverse=True)
        return Functionals(
            self.sites[..., used, :],
            position[self.row[kept]],
            site,
            self.output[kept],
            self.weight[kept],
            self.is_derivative[rows],
        )

    def with_distinct_sites(self) -> "Functionals":
        sites, inverse = self.sites.unique(dim=self.sites.ndim - 2, return_inverse=True)
        return replace(self, sites=sites, site=inverse[self.site])


def concatenate_points(parts: Sequence[Tensor]) -> Tensor:
    """Join `... x n x d` tensors along n, broadcasting their batch dimensions."""
    batch_shape = torch.broadcast_shapes(*(part.shape[:-2] for part in parts))
    return torch.cat([part.expand(*batch_shape, -1, -1) for part in parts], -2)


def concatenate(parts: Sequence[Functionals]) -> Functionals:
    rows, sites, num_rows, num_sites = [], [], 0, 0
    for part in parts:
        rows.append(part.row + num_rows)
        sites.append(part.site + num_sites)
        num_rows, num_sites = num_rows + len(part), num_sites + part.sites.shape[-2]
    return Functionals(
        concatenate_points([part.sites for part in parts]),
        torch.cat(rows),
        torch.cat(sites),
        torch.cat([part.output for part in parts]),
        torch.cat([part.weight for part in parts]),
        torch.cat([part.is_derivative for part in parts]),
    )


def from_matrix(points: Tensor, matrix: Tensor, output: int) -> Functionals:
    """The rows `matrix @ f(points)`."""
    row, site = matrix.nonzero().unbind(-1)
    is_derivative = torch.zeros(len(matrix), dtype=torch.bool, device=matrix.device)
    return Functionals(points, row, site, torch.full_like(row, output), matrix[row, site], is_derivative)


def values(points: Tensor, num_outputs: int) -> Functionals:
    """Every output at `... x n x d` points, with the outputs of one point side by side."""
    row = torch.arange(points.shape[-2] * num_outputs, device=points.device)
    is_derivative = torch.zeros_like(row, dtype=torch.bool)
    return Functionals(points, row, row // num_outputs, row % num_outputs, points.new_ones(len(row)), is_derivative)


# Offsets in steps, and weights, by order of the derivative: central, then one-sided. All are accurate to second order.
_STENCILS = {
    0: (([0.0], [1.0]), ([0.0], [1.0])),
    1: (([-0.5, 0.5], [-1.0, 1.0]), ([0.0, 0.5, 1.0], [-3.0, 4.0, -1.0])),
    2: (([-1.0, 0.0, 1.0], [1.0, -2.0, 1.0]), ([0.0, 1.0, 2.0, 3.0], [2.0, -5.0, 4.0, -1.0])),
}


def derivatives(points: Tensor, order: int, axis: int, output: int, step: Tensor, extent: Tensor) -> Functionals:
    """Finite differences along `axis` at `... x n x d` points, with one step or a step per point.

    Autograd cannot stand in: its mixed second derivative of a Matern kernel at zero distance is wrong. Stencils turn
    one-sided at the ends of `extent`, because a model need not be defined beyond them; a negative step keeps them
    central.
    """
    count = points.shape[-2]
    step, position = step.expand(count), points[..., axis].reshape(-1, count)
    reach = step * order / 2  # negative for a negative step, so no point is near an end
    side = (position.amin(0) - reach < extent[0]).long() - (position.amax(0) + reach > extent[1]).long()
    sites, rows, weights = [], [], []
    for chosen, (offsets, factors) in zip((side == 0, side != 0), _STENCILS[order], strict=True):
        index = chosen.nonzero().squeeze(-1)
        signed_step = torch.where(side < 0, -step, step)[index].unsqueeze(-1)
        row = index.repeat_interleave(len(offsets))
        moved = points[..., row, :]
        moved[..., axis] += (signed_step * points.new_tensor(offsets)).flatten()
        sites.append(moved)
        rows.append(row)
        weights.append((points.new_tensor(factors) / signed_step**order).flatten())
    row = torch.cat(rows)
    return Functionals(
        torch.cat(sites, -2),
        row,
        torch.arange(len(row), device=row.device),
        torch.full_like(row, output),
        torch.cat(weights),
        torch.full((count,), order > 0, device=row.device),
    )
