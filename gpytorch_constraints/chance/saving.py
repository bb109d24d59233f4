"""A chance constraint's specification and plan as plain tensors."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from ..saving import decode, load_shapes
from ..shapes import Shape
from .plan import Plan
from .requirement import Layout, Rows
from .specification import Specification

_PLAN_TENSORS = ("family", "points", "steps", "basis", "exponent", "signature")


def load_specification(saved: Tensor, current: Sequence[Shape]) -> Specification:
    """Limits that are functions come from the shape at the same position in `current`."""
    fields = decode(saved)
    del fields["type"]
    return Specification.checked(load_shapes(fields.pop("shapes"), current), **fields)


def save_plan(plan: Plan | None) -> dict[str, Tensor]:
    """The keys are the same with or without a plan, as strict loading needs."""
    if plan is None:
        return {f"plan_{name}": torch.empty(0) for name in ("layout", *_PLAN_TENSORS)}
    layout = plan.requirement.layout
    tensors = (*plan.rows, plan.steps, plan.basis, plan.exponent, plan.signature)
    return {
        "plan_layout": torch.tensor([layout.num_inputs, layout.num_outputs, layout.dtype.itemsize]),
        **{f"plan_{name}": tensor for name, tensor in zip(_PLAN_TENSORS, tensors, strict=True)},
    }


def load_plan(saved: Mapping[str, Tensor], specification: Specification) -> Plan | None:
    if not saved["plan_layout"].numel():
        return None
    num_inputs, num_outputs, itemsize = map(int, saved["plan_layout"])
    family, points, *rest = (saved[f"plan_{name}"].to(torch.float64, copy=True) for name in _PLAN_TENSORS)
    layout = Layout(num_inputs, num_outputs, torch.float64 if itemsize == 8 else torch.float32, points.device)
    return Plan(specification.requirement(layout), Rows(family.long(), points), *rest)
