"""A basis model's structure as one tensor, and what is needed to rebuild the model from it."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..saving import check_version, decode, encode, load_shapes
from ..shapes import Shape
from .bases import BSplineBasis, HatBasis


class Structure(NamedTuple):
    """`custom` names the modules that the user supplied, which only the user can rebuild."""

    basis: BSplineBasis
    shapes: Sequence[Shape]
    options: dict[str, Any]
    custom: list[str]

    def save(self) -> Tensor:
        basis = self.basis
        knots = [axis.knots or None for axis in basis._axes]
        return encode({**self._asdict(), "basis": {"knots": knots, "degree": basis.degrees, "blocks": basis.blocks}})

    @classmethod
    def load(cls, saved: Tensor, shapes: Sequence[Shape]) -> "Structure":
        """Limits that are functions come from `shapes`."""
        fields = decode(saved)
        knots, degree, blocks = (fields["basis"][name] for name in ("knots", "degree", "blocks"))
        basis = (
            HatBasis(knots, blocks=blocks) if max(degree) == 1 else BSplineBasis(knots, degree=degree, blocks=blocks)
        )
        return cls(basis, load_shapes(fields["shapes"], shapes), fields["options"], fields["custom"])


def constructor_arguments(
    state_dict: Mapping[str, Tensor], given: Sequence[Shape], arguments: dict[str, Any], is_strict: bool
) -> tuple[BSplineBasis, Sequence[Shape], dict[str, Any]]:
    """The saved basis, shapes and options, checked against what the user passes. Fixed noise is added to `arguments`.

    A subclass may build its own modules, so only with `is_strict` must the user pass them.
    """
    if "structure" not in state_dict:
        raise ValueError(f"This is not a BasisGP's state_dict: its keys are {list(state_dict)[:6]}.")
    check_version(state_dict["format_version"])
    basis, shapes, options, custom = Structure.load(state_dict["structure"], given)
    missing = [name for name in custom if arguments.get(name) is None]
    if "train_noise" in state_dict and arguments.get("likelihood") is None:
        arguments["noise"] = state_dict["train_noise"]
        if not any(key.startswith("likelihood.") for key in state_dict):
            missing = [name for name in missing if name != "likelihood"]
    if missing and is_strict:
        raise ValueError(
            f"The saved model was given its own {' and '.join(missing)}, and modules are not saved. Build the same "
            f"again and pass it: from_state_dict(state_dict, {', '.join(f'{name}=...' for name in missing)})."
        )
    if given and [encode(shape).tolist() for shape in given] != [encode(shape).tolist() for shape in shapes]:
        raise ValueError(
            f"shape_constraints is {list(given)}, but the saved model has {shapes}. Pass the same shapes, or none. To "
            "change them, build a new BasisGP from the loaded model's data and modules."
        )
    return basis, shapes, {name: arguments.get(name, value) for name, value in options.items()}
