"""The chance constraint that users hold."""

import warnings
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from ..evaluation import cacheable
from ..inputs import as_integer
from ..numerics.sequences import derived_seed, random_signs
from ..saving import FORMAT_VERSION, encode, take_entries
from ..shapes import LinearInequality, Shape
from . import design, saving, search, verification
from .multiplier import Multiplier
from .plan import Plan, Snapshot
from .posterior import open_posterior
from .specification import Specification
from .tracker import Tracker
from .verification import Verification

_REUSE_DRIFT = 0.1
_REPLAN_DRIFT = 0.7
_REBASE_EVERY = 3
_REPLAN_AFTER = (10, 100)  # steps: at the soonest, and at the latest


@dataclass
class Progress:
    """All that changes as a constraint is used. It is one object so that it outlives a model's scratch state."""

    training: Tracker
    reporting: Tracker
    multiplier: Multiplier | None = None
    steps: int = 0
    planned_at: int = 0
    num_directions: Tensor | None = None  # of the reporting plan
    # The model's id and what `penalty` last saw of it, which spares `step` a posterior of its own.
    latest: tuple[int, Tensor, Snapshot] | None = None

    def multiplier_for(self, shortfall: Tensor) -> Multiplier:
        if self.multiplier is None or self.multiplier.weight.shape != shortfall.shape:
            return Multiplier.initial(shortfall)
        return Multiplier(*(part.to(shortfall) for part in self.multiplier))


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
        self._reset(Specification.checked(shape_constraints, domain, points, level, joint, seed))

    @classmethod
    def _of(cls, specification: Specification) -> "ChanceConstraint":
        shapes, domain, points = specification.shapes, specification.domain, specification.points
        return cls(
            shapes, domain, points=points, level=specification.level, joint=specification.joint, seed=specification.seed
        )

    def _reset(self, specification: Specification) -> None:
        self._specification = specification
        self._progress = Progress(Tracker(specification, search.TRAINING), Tracker(specification, search.REPORTING))

    @property
    def shape_constraints(self) -> tuple[Shape, ...]:
        return self._specification.shapes

    @property
    def domain(self) -> Tensor | None:
        return self._specification.domain

    @property
    def level(self) -> float:
        return self._specification.level

    @property
    def joint(self) -> bool:
        return self._specification.joint

    @property
    def seed(self) -> int:
        return self._specification.seed

    @property
    def points(self) -> Tensor:
        """The given points; or, on a domain, the `q x d` points that training uses, or else that `probability` did."""
        specification, plan = self._specification, self._progress.training.plan or self._progress.reporting.plan
        if specification.points is not None:
            return specification.points
        requirement = specification.requirement(specification.implied_layout()) if plan is None else plan.requirement
        points = (design.coarse_rows(requirement) if plan is None else plan.rows).points
        linear = [shape.points.to(points) for shape in specification.shapes if isinstance(shape, LinearInequality)]
        return torch.cat([points, *linear]).to(requirement.dtype).unique(dim=0)

    @cacheable()
    def probability(self, model: Any) -> Tensor:
        """The SRD estimate of the probability that the model's posterior has the shapes, one per batch member.

        Gradients flow to the model's parameters and targets, and to the limits. The model may be in either mode.
        """
        progress = self._progress
        with open_posterior(model) as posterior:
            # Points, basis and directions are kept for a model that has barely moved, which makes the estimate smooth.
            plan = progress.reporting.usable_plan(posterior)
            if plan is None or plan.drift(snapshot := plan.snapshot(posterior)).max() > _REUSE_DRIFT:
                plan, progress.num_directions = progress.reporting.replan(posterior, self.seed, afresh=True), None
                snapshot = plan.snapshot(posterior)
        if not self.joint:
            return snapshot.margins.log_probability().amin(-1).exp().to(posterior.dtype)
        value, progress.num_directions = plan.joint_probability(snapshot, progress.num_directions, self.seed)
        return value.to(posterior.dtype)

    @cacheable()
    def penalty(self, model: Any) -> Tensor:
        """The term to add to a loss per observation, one per batch member. It is zero well above the level.

        Between calls to `step` it is a fixed, smooth function of the model's parameters.
        """
        with open_posterior(model) as posterior:
            shortfall, snapshot = self._progress.training.shortfall(posterior)
        self._progress.latest = (id(model), shortfall.detach(), snapshot.detach())
        return self._progress.multiplier_for(shortfall).penalty(shortfall).to(posterior.dtype)

    @cacheable()
    @torch.no_grad()
    def step(self, model: Any) -> None:
        """Adapt the penalty's weight, root basis and points to the model. Call it after each optimiser step.

        It also clamps parameters whose bounds GPyTorch leaves to the optimiser, as BoTorch's noise and lengthscale are.
        """
        progress = self._progress
        if progress.latest is None or progress.latest[0] != id(model):
            self.penalty(model)
        assert progress.latest is not None and progress.training.plan is not None
        (_, shortfall, snapshot), plan, progress.latest = progress.latest, progress.training.plan, None
        for _, parameter, bounds in model.named_parameters_and_constraints():
            if bounds is not None and not bounds.enforced:
                parameter.clamp_(bounds.lower_bound.to(parameter), bounds.upper_bound.to(parameter))

        before = progress.multiplier_for(shortfall)
        progress.multiplier = before.updated(shortfall)
        if (progress.multiplier.is_hopeless & ~before.is_hopeless).any():
            warnings.warn(
                f"The probability is still below the level {self.level} at the penalty's largest weight, so this loop "
                "is unlikely to reach it. Use fit_mll, which restarts, and raises if the level is out of reach.",
                RuntimeWarning,
                stacklevel=3,
            )

        progress.steps += 1
        age, seed = progress.steps - progress.planned_at, derived_seed(self.seed, 5, progress.steps)
        if age >= _REPLAN_AFTER[1] or (age >= _REPLAN_AFTER[0] and plan.drift(snapshot).max() > _REPLAN_DRIFT):
            with open_posterior(model) as posterior:
                progress.training.replan(posterior, seed)
            progress.planned_at = progress.steps
        elif self.joint:
            # Mirroring columns of the root makes the directions new, so the optimiser cannot overfit them.
            basis = snapshot.basis() if age % _REBASE_EVERY == 0 else plan.basis
            progress.training.plan = plan.with_basis(basis * random_signs(basis.shape[-1], seed).to(basis))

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
            return verification.verify_afresh(posterior, self._specification, num_samples, seed)

    def extra_repr(self) -> str:
        return f"{list(self.shape_constraints)}, level={self.level}, joint={self.joint}"

    def _resume_from(self, plan: Plan | None, multiplier: Multiplier | None) -> None:
        """Carry on from the end of a fit, or from a saved state."""
        self._progress.training.plan, self._progress.multiplier, self._progress.latest = plan, multiplier, None

    def _entries(self) -> dict[str, Tensor]:
        progress = self._progress
        return {
            "format_version": torch.tensor(FORMAT_VERSION),
            "specification": encode(self._specification),
            "multiplier": torch.empty(0) if progress.multiplier is None else torch.stack(progress.multiplier),
            "steps": torch.tensor([progress.steps, progress.planned_at]),
            **saving.save_plan(progress.training.plan),
        }

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        destination.update({prefix + name: entry for name, entry in self._entries().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, strict: bool, *reports: Any) -> None:
        if saved := take_entries(state_dict, prefix, self._entries(), reports[0]):
            self._reset(saving.load_specification(saved["specification"], self.shape_constraints))
            multiplier = Multiplier(*saved["multiplier"].clone()) if saved["multiplier"].numel() else None
            self._resume_from(saving.load_plan(saved, self._specification), multiplier)
            self._progress.steps, self._progress.planned_at = map(int, saved["steps"])
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *reports)


def check_constraint(chance_constraint: Any, num_inputs: int) -> None:
    """Refuse, when a model is built, a constraint that cannot apply to it."""
    if not isinstance(chance_constraint, ChanceConstraint):
        raise ValueError(
            f"chance_constraint is a {type(chance_constraint).__name__}; expected a ChanceConstraint, such as "
            "ChanceConstraint(Bounded(lower=0), domain=(0, 1))."
        )
    if (own := chance_constraint._specification.implied_layout().num_inputs) != num_inputs:
        raise ValueError(
            f"The constraint's domain or points have {own} input(s), but the model has {num_inputs}. A domain is "
            f"2 x {num_inputs}, lower row then upper row, and points are q x {num_inputs}."
        )
