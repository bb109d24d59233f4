"""What a chance constraint asks for: the part of it that never changes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..inputs import as_box, as_fraction, as_integer, as_points
from ..shapes import LinearInequality, Shape, as_shapes
from .requirement import Layout, Requirement


@dataclass(frozen=True, eq=False)
class Specification:
    shapes: tuple[Shape, ...]
    domain: Tensor | None
    points: Tensor | None
    level: float
    joint: bool
    seed: int

    @classmethod
    def checked(cls, shapes: Any, domain: Any, points: Any, level: Any, joint: Any, seed: Any) -> "Specification":
        """Convert the user's arguments, and check all that can be checked before a model is known."""
        if domain is not None and points is not None:
            raise ValueError("ChanceConstraint got both a domain and points; expected one. Drop the other.")
        if not (shapes := as_shapes(shapes)):
            raise ValueError("shape_constraints is empty; expected at least one shape, such as Bounded(lower=0).")
        if joint not in (True, False):
            raise ValueError(f"joint is {joint!r}; expected True, or False for the level at each point alone.")
        specification = cls(
            shapes,
            None if domain is None else as_box(domain, "domain").clone(),
            None if points is None else as_points(points, "points").detach().clone(),
            as_fraction(level, "level", 0.95),
            bool(joint),
            as_integer(seed, "seed"),
        )
        specification.requirement(specification.implied_layout())
        return specification

    def requirement(self, layout: Layout) -> Requirement:
        return Requirement(self.shapes, self.domain, self.points, layout)

    def implied_layout(self) -> Layout:
        """The smallest model to which the shapes could apply."""
        places = [self.domain, self.points]
        for shape in self.shapes:
            places.append(shape.points if isinstance(shape, LinearInequality) else None)
            places.append(None if shape.region is None else as_box(shape.region, "region", allow_infinite=True))
        like = next((place for place in places if place is not None), torch.empty(1, device="cpu"))
        outputs = [torch.tensor(shape.output or 0, device="cpu").max() for shape in self.shapes]
        return Layout(like.shape[-1], int(max(outputs)) + 1, like.dtype, like.device)
