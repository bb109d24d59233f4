"""What a search reports."""

from dataclasses import dataclass

from ..bases import HatBasis
from ..model import BasisGP


@dataclass(frozen=True)
class Step:
    """One move, and the model that it led to.

    Attributes:
        move: "start", "activate", "refine", "merge", or one that undoes them: "drop", "split" or "transfer".
        inputs: The inputs that it concerns. For a merge, the whole new block.
        knot: A refinement's new knot, in the input's units.
        l2mod: The mean square change of the mode over the domain, as a share of the targets' variance.
        criterion: `l2mod / (growth ** alpha * error ** gamma)`, where `growth` is the number of functions gained, at
            least 1, and `error` is the mean square residual as a share of the targets' variance.
        training_error: The root mean square residual of the mode, in the targets' units.
        evidence: The log marginal likelihood, less a cost for the structure, relative to the start. It is NaN for
            the last refinement, which adds several knots under freed hyperparameters.
        basis: The basis after the move.
    """

    move: str
    inputs: tuple[int, ...]
    knot: float | None
    l2mod: float
    criterion: float
    training_error: float
    evidence: float
    basis: HatBasis

    @property
    def num_functions(self) -> int:
        return self.basis.num_functions

    @property
    def label(self) -> str:
        place = "" if self.knot is None else f" at {self.knot:.4g}"
        return f"{self.move} {', '.join(map(str, self.inputs))}{place}".strip()


class History(list[Step]):
    """The steps that led to the model, in order. It prints as a table."""

    def __repr__(self) -> str:
        width = max(len(label) for label in ("move", *(step.label for step in self)))
        lines = [f"step  {'move':<{width}}  criterion  training error  basis size  evidence"]
        lines += [
            f"{number:>4}  {step.label:<{width}}  {step.criterion:>9.3g}  "
            f"{step.training_error:>14.4g}  {step.num_functions:>10}  {step.evidence:>8.1f}"
            for number, step in enumerate(self)
        ]
        return "\n".join(lines)


@dataclass(frozen=True)
class MaxModResult:
    """The result of `maxmod`.

    Attributes:
        model: A `BasisGP` in eval mode. Its `basis` shows the blocks and the knots.
        history: The steps.
        interrupted: Whether a keyboard interrupt ended the search. The model is then the best found until then.
    """

    model: BasisGP
    history: History
    interrupted: bool
