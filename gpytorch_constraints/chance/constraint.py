"""The chance constraint that users hold."""

from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..inputs import as_box, as_fraction, as_integer, as_points
from ..numerics.sequences import derived_seed, fixed_normals
from ..shapes import LinearInequality, Shape, as_shapes
from . import design, multiplier, search, verification
from .plan import Plan, Snapshot
from .posterior import Posterior, open_posterior
from .requirement import Requirement, Rows
from .shortfall import shortfall
from .verification import Verification

_REUSE_DRIFT = 0.1
_REPLAN_DRIFT = 0.7
_REPLAN_AFTER = (10, 100)  # steps: at the soonest, and at the latest


@dataclass
class _Progress:
    """All that changes as a constraint is used."""

    weight: Tensor | None = None
    steps: int = 0
    planned_at: int = 0
    training: Plan | None = None
    reporting: Plan | None = None
    num_directions: Tensor | None = None
    rows: Rows | None = None


class ChanceConstraint(nn.Module):
    """The demand that a model's posterior has some shapes with probability at least `level`.

    Train under it with `ChanceConstrainedGP` or `ChanceConstrainedMLL`. It carries the state of that training, so
    give each model its own.

    Args:
        shape_constraints: One shape or several.
        domain: The box on which they must hold: `2 x d`, lower row then upper row, or a pair for one input. The
            points are chosen and refined automatically. It suits up to about six inputs.
        points: Instead of a domain, the `... x q x d` points at which the values and derivatives must hold.
        level: The probability to reach.
        joint: If true, all the shapes must hold at all points at once. If false, each shape must reach the level at
            each point alone, and the probability is the lowest of these.
        seed: Fixes every estimate. The global generator is left alone.

    Example:
        >>> from gpytorch_constraints import Bounded, Increasing
        >>> chance = ChanceConstraint([Bounded(lower=0), Increasing()], domain=(0, 1), level=0.9)
    """

    def __init__(
        self,
        shape_constraints: Shape | Iterable[Shape],
        domain: Any = None,
        *,
        points: Any = None,
        level: float = 0.95,
        joint: bool = True,
        seed: int = 0,
    ) -> None:
        super().__init__()
        self._configure(shape_constraints, domain, points, level, joint, seed)

    def _configure(self, shapes: Any, domain: Any, points: Any, level: float, joint: bool, seed: int) -> None:
        if domain is not None and points is not None:
            raise ValueError("ChanceConstraint got both a domain and points; expected one. Drop the other.")
        self.shape_constraints = as_shapes(shapes)
        if not self.shape_constraints:
            raise ValueError("shape_constraints is empty; expected at least one shape, such as Bounded(lower=0).")
        self.domain = None if domain is None else as_box(domain, "domain").clone()
        self._given_points = None if points is None else as_points(points, "points").detach().clone()
        self.level = as_fraction(level, "level", 0.95)
        self.joint = bool(joint)
        self.seed = as_integer(seed, "seed")
        self._progress = _Progress()
        self._requirement_without_model()

    @property
    def points(self) -> Tensor:
        """The given points, or the `q x d` points most recently chosen in the domain."""
        if self._given_points is not None:
            return self._given_points
        plan = self._progress.training or self._progress.reporting
        requirement = self._requirement_without_model() if plan is None else plan.requirement
        rows = self._progress.rows or design.coarse_rows(requirement)
        linear = [shape.points.to(rows.points) for shape in self.shape_constraints if isinstance(shape, LinearInequality)]
        return torch.cat([rows.points, *linear]).to(requirement.dtype).unique(dim=0)

    def probability(self, model: Any) -> Tensor:
        """The SRD estimate of the probability that the model's posterior has the shapes, one per batch member.

        Gradients flow to the model's parameters and targets, and to the limits. The model may be in either mode.
        """
        with open_posterior(model) as posterior:
            plan, snapshot = self._reporting_plan(posterior)
        if not self.joint:
            return snapshot.margins.log_probability().amin(-1).exp().to(posterior.dtype)
        value, self._progress.num_directions = plan.joint_probability(snapshot, self._progress.num_directions, self.seed)
        return value.to(posterior.dtype)

    def penalty(self, model: Any) -> Tensor:
        """The term to add to a loss per observation, one per batch member. It is zero well above the level.

        Between calls to `step` it is a fixed, smooth function of the model's parameters.
        """
        with open_posterior(model) as posterior:
            missing, _ = self._shortfall(posterior)
        return multiplier.penalty(missing, self._weight(missing)).to(posterior.dtype)

    @torch.no_grad()
    def step(self, model: Any) -> None:
        """Adapt the penalty's weight, root basis and points to the model. Call it after each optimiser step."""
        progress = self._progress
        with open_posterior(model) as posterior:
            missing, snapshot = self._shortfall(posterior)
            progress.weight = multiplier.updated(self._weight(missing), missing)
            progress.steps += 1
            assert progress.training is not None
            age = progress.steps - progress.planned_at
            if age >= _REPLAN_AFTER[1] or (age >= _REPLAN_AFTER[0] and progress.training.drift(snapshot) > _REPLAN_DRIFT):
                self._replan(posterior)
            elif self.joint:
                # Mirroring columns of the root makes the directions new, so the optimiser cannot overfit them.
                basis = snapshot.basis()
                signs = fixed_normals(basis.shape[-1], 1, derived_seed(self.seed, 5, progress.steps), basis.device).sign()
                progress.training = progress.training.with_basis(basis * signs.T)

    def verify(self, model: Any, *, num_samples: int = 100_000, seed: int | None = None) -> Verification:
        """Check the probability by plain Monte Carlo: fresh draws, no truncation and, on a domain, finer points.

        Args:
            model: The model to check. Nothing changes in it or in the constraint.
            num_samples: The number of draws.
            seed: Chooses other draws and points. By default they follow from the constraint's seed.

        Returns:
            `.value` and `.standard_error`, one per batch member, with `.num_points` and `.resolution`.
        """
        num_samples = as_integer(num_samples, "num_samples", 1)
        seed = self.seed if seed is None else as_integer(seed, "seed")
        with open_posterior(model) as posterior:
            plan, _ = search.make_plan(posterior, self._requirement(posterior), search.REPORTING, joint=self.joint, seed=seed)
            return verification.verify(posterior, plan, joint=self.joint, num_samples=num_samples, seed=seed)

    def extra_repr(self) -> str:
        return f"{list(self.shape_constraints)}, level={self.level}, joint={self.joint}"

    def _requirement(self, posterior: Posterior) -> Requirement:
        like = posterior.anchors.new_empty(0, dtype=posterior.dtype)
        return Requirement(
            self.shape_constraints, self.domain, self._given_points, posterior.num_inputs, posterior.num_outputs, like
        )

    def _requirement_without_model(self) -> Requirement:
        """Checks all that can be checked before a model is known."""
        places = [self.domain, self._given_points]
        for shape in self.shape_constraints:
            places += [getattr(shape, "points", None), shape.region and as_box(shape.region, "region", allow_infinite=True)]
        like = next((place for place in places if place is not None), torch.empty(1))
        named = [torch.tensor(shape.output or 0, device="cpu").max() for shape in self.shape_constraints]
        return Requirement(self.shape_constraints, self.domain, self._given_points, like.shape[-1], int(max(named)) + 1, like)

    def _fits(self, plan: Plan | None, posterior: Posterior) -> bool:
        return (
            plan is not None
            and plan.requirement.layout == (posterior.num_inputs, posterior.num_outputs, posterior.dtype, posterior.device)
            and plan.exponent.shape == search.batch_shape_of(posterior, plan.requirement)
        )

    def _reporting_plan(self, posterior: Posterior) -> tuple[Plan, Snapshot]:
        """A plan made for this model, or for one so close that the estimate stays smooth between them."""
        progress, plan = self._progress, self._progress.reporting
        if plan is not None and self._fits(plan, posterior):
            snapshot = plan.snapshot(posterior)
            if plan.drift(snapshot) < _REUSE_DRIFT:
                return plan, snapshot
        plan, _ = search.make_plan(posterior, self._requirement(posterior), search.REPORTING, joint=self.joint, seed=self.seed)
        progress.reporting, progress.rows, progress.num_directions = plan, plan.rows, None
        return plan, plan.snapshot(posterior)

    def _replan(self, posterior: Posterior) -> Plan:
        progress, plan = self._progress, self._progress.training
        previous = plan.rows if plan is not None and self._fits(plan, posterior) else None
        seed = derived_seed(self.seed, 6, progress.steps)
        plan, _ = search.make_plan(
            posterior, self._requirement(posterior), search.TRAINING, joint=self.joint, seed=seed, previous=previous
        )
        progress.training, progress.rows, progress.planned_at = plan, plan.rows, progress.steps
        return plan

    def _shortfall(self, posterior: Posterior) -> tuple[Tensor, Snapshot]:
        plan = self._progress.training
        if plan is None or not self._fits(plan, posterior):
            plan = self._replan(posterior)
        snapshot = plan.snapshot(posterior)
        return shortfall(plan, snapshot, self.level, joint=self.joint, seed=self.seed), snapshot

    def _weight(self, like: Tensor) -> Tensor:
        weight = self._progress.weight
        return torch.full_like(like, multiplier.INITIAL_WEIGHT) if weight is None or weight.shape != like.shape else weight.to(like)


def check_constraint(chance_constraint: Any, num_inputs: int) -> None:
    """Refuse, when a model is built, a constraint that cannot apply to it."""
    if not isinstance(chance_constraint, ChanceConstraint):
        raise ValueError(
            f"chance_constraint is a {type(chance_constraint).__name__}; expected a ChanceConstraint, such as "
            "ChanceConstraint(Bounded(lower=0), domain=(0, 1))."
        )
    if (own := chance_constraint._requirement_without_model().layout[0]) != num_inputs:
        raise ValueError(
            f"The constraint's domain or points have {own} input(s), but the model has {num_inputs}. A domain is "
            f"2 x {num_inputs}, lower row then upper row, and points are q x {num_inputs}."
        )
