"""The discrete choices behind an estimate. While they stay fixed, the estimate is smooth in the model."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

import torch
from torch import Tensor

from ..numerics.lanczos import lanczos_basis, root_in_basis
from ..numerics.pivoting import pivoted_basis
from ..numerics.sequences import fixed_normals
from ..numerics.srd import Estimate, box_probability
from .functionals import Functionals
from .margins import Margins, joint_margins
from .posterior import Posterior
from .requirement import Requirement, Rows

_ROOT_TOLERANCE = 1e-6
_FEW_ROWS, _HIGH_RANK = 320, 512


class Snapshot(NamedTuple):
    """The posterior of a plan's rows at one setting of the model."""

    margins: Margins
    correlation: Tensor

    def detach(self) -> "Snapshot":
        return Snapshot(self.margins.detach(), self.correlation.detach())

    def signature(self) -> Tensor:
        """Numbers of order one that change whenever the rows' distribution or limits do."""
        margins, correlation = self.detach()
        mixed = correlation @ fixed_normals(correlation.shape[-1], 1, 2, correlation.device)
        mixed = mixed.squeeze(-1) / torch.linalg.vector_norm(correlation, dim=-1)
        return torch.cat([(margins.distance / 3).asinh(), margins.sd.log(), mixed], -1)

    def basis(self, high_rank: int = _HIGH_RANK) -> Tensor:
        """The Lanczos basis of the margin-scaled covariance, so that rank is spent on the rows at risk.

        From `high_rank` on, Lanczos is slow and its order of the columns helps little, so pivoting takes over.
        """
        margins, correlation = self.detach()
        distance = margins.distance.clamp_min(2)
        weight = (distance.amin(-1, keepdim=True) / distance).square().clamp_min(1e-2).unsqueeze(-1)
        signal = correlation - torch.diag_embed(margins.rounding.clamp_max(0.5))  # rounding is white, and of full rank
        signal = weight * signal * weight.mT
        if signal.shape[-1] > max(_FEW_ROWS, high_rank):
            basis = pivoted_basis(signal, 10 * _ROOT_TOLERANCE)
            if basis.shape[-1] >= high_rank:
                return weight * basis
        return weight * lanczos_basis(signal, _ROOT_TOLERANCE)


@dataclass(frozen=True)
class Plan:
    """
    Attributes:
        requirement: The shapes.
        rows: The rows at which they are imposed.
        steps: Each family's finite-difference step.
        basis: `... x q x k`, the basis of the root; it has no columns for a pointwise constraint.
        exponent: The probability on the domain is that on `rows` to this power. Excursions are nearly a Poisson
            process, so the power is the ratio of all of them to those that the rows see.
        signature: The snapshot's signature when the plan was made.
    """

    requirement: Requirement
    rows: Rows
    steps: Tensor
    basis: Tensor
    exponent: Tensor
    signature: Tensor

    @functools.cached_property
    def functionals(self) -> Functionals:
        return self.requirement.functionals(self.rows, self.steps, linear=True).with_distinct_sites()

    @property
    def planned_sd(self) -> Tensor:
        return self.signature.chunk(3, -1)[1].exp()

    def snapshot(self, posterior: Posterior) -> Snapshot:
        limits = self.requirement.limits(self.rows, self.exponent.shape, linear=True)
        return Snapshot(*joint_margins(posterior, self.functionals, *limits))

    def drift(self, snapshot: Snapshot) -> Tensor:
        """How far each member has moved since the plan was made."""
        return (snapshot.signature() - self.signature).abs().amax(-1)

    def with_basis(self, basis: Tensor) -> "Plan":
        plan = replace(self, basis=basis)
        plan.__dict__["functionals"] = self.functionals
        return plan

    def joint_probability(self, snapshot: Snapshot, count: int | Tensor | None, seed: int) -> Estimate:
        margins, correlation = snapshot
        try:
            root = root_in_basis(correlation, self.basis)
        except torch.linalg.LinAlgError:  # the model has moved so far that the basis spans only rounding
            root = root_in_basis(correlation, snapshot.basis())
        # Each row gets back the variance that truncation took, which an optimiser would otherwise exploit.
        root = root * root.square().sum(-1, keepdim=True).clamp_min(1e-30).rsqrt()
        value, count = box_probability(torch.zeros_like(margins.sd), root, -margins.below, margins.above, count, seed)
        return Estimate(value**self.exponent, count)
