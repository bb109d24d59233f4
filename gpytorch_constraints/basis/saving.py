"""A basis model's structure as one tensor."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..saving import decode, encode, load_shapes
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
