"""Keeps a plan in step with a changing model."""

import torch
from torch import Tensor

from . import search
from .plan import Plan, Snapshot
from .posterior import Posterior
from .shortfall import shortfall
from .specification import Specification


class Tracker:
    def __init__(self, specification: Specification, effort: search.Effort) -> None:
        self.specification, self.effort = specification, effort
        self.plan: Plan | None = None

    def usable_plan(self, posterior: Posterior) -> Plan | None:
        """The current plan, if it was made for a model of this layout and batch shape."""
        plan = self.plan
        if plan is None or plan.requirement.layout != posterior.layout:
            return None
        return plan if plan.exponent.shape == search.batch_shape_of(posterior, plan.requirement) else None

    def replan(self, posterior: Posterior, seed: int, *, afresh: bool = False) -> Plan:
        """Make a plan for the model as it is. Unless `afresh`, the search starts from the current rows."""
        previous = None if afresh else self.usable_plan(posterior)
        self.plan = search.make_plan(
            posterior,
            self.specification.requirement(posterior.layout),
            self.effort,
            joint=self.specification.joint,
            seed=seed,
            previous=None if previous is None else previous.rows,
        )
        return self.plan

    def shortfall(self, posterior: Posterior, idle: Tensor | None = None) -> tuple[Tensor, Snapshot]:
        """The differentiable shortfall under the current plan, with what it was computed from.

        Nobody will read the values of the `idle` members, so they get a token estimate.
        """
        specification = self.specification
        plan = self.usable_plan(posterior) or self.replan(posterior, specification.seed)
        snapshot = plan.snapshot(posterior)
        directions = self.effort.directions if idle is None else torch.where(idle, 1, self.effort.directions)
        return shortfall(plan, snapshot, specification, directions), snapshot
