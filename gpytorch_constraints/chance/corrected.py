"""A fitted model together with the correction that makes it meet a chance constraint."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from gpytorch.distributions import MultivariateNormal
from torch import Tensor

from .. import saving
from ..evaluation import exact_algebra
from ..shapes import Bounded, Shape, as_shapes
from .change import Change
from .constraint import ChanceConstraint
from .functionals import Functionals
from .modes import Modes
from .posterior import DerivedGP, Posterior, describe
from .prediction import constants, frozen_copy, frozen_posterior, predict
from .refinement import Correction, corrected_posterior
from .saving import load_specification
from .specification import Specification

_KNOWN = tuple(field.name for field in dataclasses.fields(Functionals))
_ENTRIES = (
    "format_version",
    "probability",
    "resolution",
    "fingerprint",
    *Change._fields[1:],
    *(f"known_{name}" for name in _KNOWN),
    *(f"modes_{name}" for name in Modes._fields),
)
_FINGERPRINT_ROWS = 16


class CorrectedGP(DerivedGP):
    """What `correct_mean` and `correct_posterior` return: a Gaussian process, defined at any x.

    `corrected(x)` takes `... x q x d` points and gives the latent function's `MultivariateNormal`, or a
    `MultitaskMultivariateNormal` for several outputs. It is in the user's units, also for a BoTorch model, and is
    differentiable in x. Its draws carry no jitter, so they keep the shape on fine grids.

    Attributes:
        model: A frozen copy of the model as it was corrected. Later changes to the original have no effect here.
        chance_constraint: A copy of the constraint that it meets.
    """

    def __init__(
        self, model: Any, specification: Specification, correction: Correction, original: Posterior | None = None
    ) -> None:
        super().__init__()
        self.model = frozen_copy(model)
        self.chance_constraint = ChanceConstraint._of(specification)
        self._adopt(correction, original)
        self.eval()

    def _adopt(self, correction: Correction, original: Posterior | None = None) -> None:
        # Plain attributes, since a buffer would follow `float()`, and these need float64.
        self._correction = correction
        self._posteriors: tuple[Posterior, Posterior] | None = None
        if original is not None:
            with constants(), exact_algebra():
                specification = self.chance_constraint._specification
                self._posteriors = original, corrected_posterior(original, specification, correction)

    def _both_posteriors(self) -> tuple[Posterior, Posterior]:
        if self._posteriors is None:
            self._adopt(self._correction, frozen_posterior(self.model))
        assert self._posteriors is not None
        return self._posteriors

    def _posterior(self) -> Posterior:
        return self._both_posteriors()[1]

    @property
    def kl_divergence(self) -> Tensor:
        """KL(corrected || original) in nats, one per batch member: how far the constraint has moved the posterior."""
        return self._correction.change.kl_divergence.to(self._posterior().dtype, copy=True)

    @property
    def probability(self) -> Tensor:
        """The probability of the shapes as the search estimated it. `chance_constraint.verify` checks it afresh."""
        return self._correction.probability.to(self._posterior().dtype, copy=True)

    @property
    def resolution(self) -> Tensor | None:
        """The spacing, in each input, of the finest points that the search examined; None for given points."""
        resolution = self._correction.resolution
        return None if resolution is None else resolution.to(self._posterior().dtype, copy=True)

    @property
    def batch_shape(self) -> torch.Size:
        return self._correction.probability.shape

    @property
    def num_outputs(self) -> int:
        return self._posterior().num_outputs

    @property
    def likelihood(self) -> Any:
        """The model's likelihood; None for a variational model that holds none."""
        return getattr(self.model, "likelihood", None)

    @property
    def train_inputs(self) -> tuple[Tensor, ...] | None:
        """The model's training inputs, before any input transform; None if it holds none."""
        if getattr(self.model, "train_inputs", None) is None:
            return None
        anchors, dtype = describe(self.model)
        return (anchors.to(dtype),)

    @property
    def train_targets(self) -> Tensor | None:
        """The targets as the model holds them, which for a BoTorch model is after its outcome transform."""
        return getattr(self.model, "train_targets", None)

    def forward(self, x: Any) -> MultivariateNormal:
        return predict(self._posterior(), x)

    def train(self, mode: bool = True) -> "CorrectedGP":
        """There is nothing to train, so it stays in eval mode."""
        return super().train(False)

    @classmethod
    def from_state_dict(
        cls, state_dict: Mapping[str, Tensor], model: Any, *, shape_constraints: Shape | Iterable[Shape] = ()
    ) -> "CorrectedGP":
        """Rebuild a saved `CorrectedGP`.

        Args:
            state_dict: What `corrected.state_dict()` gave.
            model: A model of the same structure and on the same data, fitted or not. Its copy takes the saved
                parameters, and it is left untouched.
            shape_constraints: The shapes again, if any has a function as a limit. Predictions do not need them.
        """
        if not isinstance(state_dict, Mapping):
            raise ValueError(
                f"state_dict is a {type(state_dict).__name__}; expected what CorrectedGP.state_dict() gave, followed "
                "by the model. For a file, pass torch.load(path, weights_only=True)."
            )
        if missing := [name for name in (*_ENTRIES, "chance_constraint.specification") if name not in state_dict]:
            raise ValueError(f"This state_dict has no {missing[0]!r}; expected one from CorrectedGP.state_dict().")
        saving.check_version(state_dict["format_version"])
        saved = state_dict["chance_constraint.specification"]
        shapes = as_shapes(shape_constraints) or [Bounded(_unsaved, _unsaved)] * len(saving.decode(saved)["shapes"])
        specification = load_specification(saved, shapes)
        corrected = cls(model, specification, _as_correction(state_dict, describe(model).anchors.device))
        try:
            corrected.load_state_dict(state_dict)
        except RuntimeError as error:
            raise ValueError(
                f"This model does not have the structure of the one that was corrected. {error}"
            ) from error
        return corrected

    def load_state_dict(self, state_dict: Mapping[str, Tensor], *args: Any, **kwargs: Any) -> Any:
        """Load, and check that the correction belongs to this model's data."""
        result = super().load_state_dict(state_dict, *args, **kwargs)
        self.eval()
        if "fingerprint" in state_dict:
            found = self._fingerprint()
            saved = state_dict["fingerprint"].to(found)
            if found.shape != saved.shape or not ((found - saved).abs() <= 1e-3 * saved[1] + 1e-6 * saved.abs()).all():
                raise ValueError(
                    "This model's posterior is not the one that was corrected, even with the saved parameters. Pass a "
                    "model with the same training data, noise, mean and kernel."
                )
        return result

    def _fingerprint(self) -> Tensor:
        """The original mean and standard deviation at some of the rows."""
        known = self._correction.change.known
        rows = known[torch.arange(0, len(known), 1 + len(known) // _FINGERPRINT_ROWS, device=known.row.device)]
        with constants(), exact_algebra():
            mean, covariance, _, rounding = self._both_posteriors()[0].moments(rows)
        return torch.stack([mean, (covariance.diagonal(dim1=-2, dim2=-1).abs() + 1e6 * rounding).sqrt()])

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        entries = {"format_version": torch.tensor(saving.FORMAT_VERSION), "fingerprint": self._fingerprint()}
        destination.update({prefix + name: entry for name, entry in (entries | _as_tensors(self._correction)).items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, strict: bool, *reports: Any) -> None:
        if saved := saving.take_entries(state_dict, prefix, _ENTRIES, reports[0]):
            self._adopt(_as_correction(saved, self._correction.probability.device))
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *reports)

    def _apply(self, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> "CorrectedGP":
        before, posteriors = describe(self.model), self._both_posteriors()
        if fn(before.anchors.to(before.dtype)).dtype.itemsize < before.dtype.itemsize:
            raise ValueError(
                "Rounding a corrected model's parameters and data would change the posterior that the correction "
                "belongs to. Convert the model first and then correct it, or convert the predictions."
            )
        super()._apply(fn, *args, **kwargs)
        after = describe(self.model)
        if (after.dtype, after.anchors.device) != (before.dtype, posteriors[0].device):
            self._adopt(_as_correction(_as_tensors(self._correction), after.anchors.device))
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_posteriors": None}


def _unsaved(x: Tensor) -> Tensor:
    raise ValueError("This limit was a function, and so was not saved. Pass shape_constraints to from_state_dict.")


def _as_tensors(correction: Correction) -> dict[str, Tensor]:
    """The keys are the same with or without modes, as strict loading needs."""
    change, modes, probability, resolution = correction
    return {
        "probability": probability,
        "resolution": probability.new_empty(0) if resolution is None else resolution,
        **{name: getattr(change, name) for name in Change._fields[1:]},
        **{f"known_{name}": getattr(change.known, name) for name in _KNOWN},
        **{
            f"modes_{name}": probability.new_empty(0) if modes is None else getattr(modes, name)
            for name in Modes._fields
        },
    }


def _as_correction(tensors: Mapping[str, Tensor], device: torch.device) -> Correction:
    def own(name: str) -> Tensor:
        return tensors[name].to(device, copy=True)

    known = Functionals(*(own(f"known_{name}") for name in _KNOWN))
    modes = Modes(*(own(f"modes_{name}") for name in Modes._fields))
    change, resolution = Change(known, *map(own, Change._fields[1:])), own("resolution")
    return Correction(
        change, modes if modes.nodes.numel() else None, own("probability"), resolution if resolution.numel() else None
    )
