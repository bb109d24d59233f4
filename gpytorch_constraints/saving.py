"""What models save besides their parameters, as plain tensors that load with `weights_only=True`."""

import dataclasses
import json
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

from . import shapes

FORMAT_VERSION = 1

_FUNCTION = "function"


def check_version(version: Tensor) -> None:
    if int(version) > FORMAT_VERSION:
        raise ValueError(
            f"This state_dict has format version {int(version)}, and this release reads up to {FORMAT_VERSION}. "
            "Upgrade gpytorch_constraints."
        )


def encode(value: Any) -> Tensor:
    """Containers, tensors and dataclasses as the bytes of JSON. A function is saved as a mark, to be supplied again."""

    def plain(item: Any) -> Any:
        if isinstance(item, Tensor):
            return {"values": item.tolist(), "dtype": str(item.dtype).removeprefix("torch.")}
        if dataclasses.is_dataclass(item) and not callable(item):
            return {"type": type(item).__name__, **{f.name: getattr(item, f.name) for f in dataclasses.fields(item)}}
        return _FUNCTION

    return torch.frombuffer(bytearray(json.dumps(value, default=plain).encode()), dtype=torch.uint8)


def decode(saved: Tensor) -> Any:
    """Undo `encode`. A dataclass comes back as a dictionary of its fields and its "type"."""

    def revive(item: dict[str, Any]) -> Any:
        return torch.tensor(item["values"], dtype=getattr(torch, item["dtype"])) if "dtype" in item else item

    return json.loads(bytes(saved.tolist()), object_hook=revive)


def load_shapes(decoded: Iterable[dict[str, Any]], current: Sequence[shapes.Shape]) -> list[shapes.Shape]:
    """Limits that are functions come from the shape at the same position in `current`."""
    loaded = []
    for position, options in enumerate(decoded):
        kind = getattr(shapes, options.pop("type"))
        own = current[position] if position < len(current) else None
        for side in ("lower", "upper"):
            if isinstance(options.get(side), str):
                options[side] = getattr(own, side, None)
                if not callable(options[side]):
                    raise ValueError(
                        f"Saved shape {position}, a {kind.__name__}, has a function as its {side} limit, and functions "
                        "are not saved. Give that shape again, at that position, then load."
                    )
        loaded.append(kind(**options))
    return loaded


def take_entries(
    state_dict: dict[str, Tensor], prefix: str, names: Iterable[str], missing_keys: list[str]
) -> dict[str, Tensor] | None:
    """Remove a module's own entries from the `state_dict` that torch hands it. None if any is missing."""
    names = list(names)
    entries = {name: state_dict.pop(prefix + name) for name in names if prefix + name in state_dict}
    missing_keys += [prefix + name for name in names if name not in entries]
    if "format_version" in entries:
        check_version(entries["format_version"])
    return entries if len(entries) == len(names) else None
