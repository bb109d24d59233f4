"""A chance constraint's state as plain tensors, so that a `state_dict` loads with `weights_only=True`."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from .. import shapes
from .plan import Plan
from .requirement import Layout, Rows
from .specification import Specification

FORMAT_VERSION = 1

_FUNCTION = "function"
_PLAN_TENSORS = ("family", "points", "steps", "basis", "exponent", "signature")


def check_version(version: Tensor) -> None:
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"This state_dict has format version {int(version)}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade gpytorch_constraints."
        )


def save_specification(specification: Specification) -> Tensor:
    """JSON, as bytes. A limit that is a function is saved as a mark, to be supplied again."""

    def encode(item: Any) -> Any:
        if isinstance(item, Tensor):
            return {"values": item.tolist(), "dtype": _dtype_name(item.dtype)}
        if isinstance(item, shapes.Shape | Specification):
            return {"type": type(item).__name__, **{f.name: getattr(item, f.name) for f in dataclasses.fields(item)}}
        return _FUNCTION

    return torch.frombuffer(bytearray(json.dumps(specification, default=encode).encode()), dtype=torch.uint8)


def load_specification(saved: Tensor, current: Specification) -> Specification:
    """Limits that are functions come from the shape at the same position in `current`."""

    def decode(item: dict[str, Any]) -> Any:
        return torch.tensor(item["values"], dtype=getattr(torch, item["dtype"])) if "dtype" in item else item

    fields = json.loads(bytes(saved.tolist()), object_hook=decode)
    del fields["type"]
    loaded = []
    for position, options in enumerate(fields.pop("shapes")):
        kind = getattr(shapes, options.pop("type"))
        own = current.shapes[position] if position < len(current.shapes) else None
        for side in ("lower", "upper"):
            if isinstance(options.get(side), str):
                options[side] = getattr(own, side, None)
                if not callable(options[side]):
                    raise ValueError(
                        f"Saved shape {position}, a {kind.__name__}, has a function as its {side} limit, and functions "
                        "are not saved. Build the constraint with that shape at that position, then load."
                    )
        loaded.append(kind(**options))
    return Specification.checked(loaded, **fields)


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


def take_entries(
    state_dict: dict[str, Tensor], prefix: str, names: Mapping[str, Tensor], missing_keys: list[str]
) -> dict[str, Tensor] | None:
    """Remove a module's own entries from the `state_dict` that torch hands it. None if any is missing."""
    entries = {name: state_dict.pop(prefix + name) for name in names if prefix + name in state_dict}
    missing_keys += [prefix + name for name in names if name not in entries]
    if "format_version" in entries:
        check_version(entries["format_version"])
    return entries if len(entries) == len(names) else None


def _dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
