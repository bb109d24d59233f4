"""The one place where user input becomes checked tensors."""

import functools
import math
import numbers
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor


def as_tensor(value: Any, name: str, *, allow_infinite: bool = False) -> Tensor:
    """Convert a tensor, array, list, number or pandas object to a floating tensor without NaN.

    Floating tensors pass through with their graph. Integers and Python numbers become float64.
    """
    tensor = as_unchecked_tensor(value, name)
    # One reduction clears clean input; only a suspect tensor is searched.
    if not math.isfinite(tensor.detach().sum()):
        bad = tensor.isnan() if allow_infinite else ~tensor.isfinite()
        if bad.any():
            kind = "NaN" if allow_infinite else "NaN or infinite"
            where = f", the first at index {first_index(bad)}" if tensor.ndim else ""
            raise ValueError(
                f"{name} has {int(bad.sum())} {kind} value(s){where}; expected numbers. Drop or fill those entries."
            )
    return tensor


def as_unchecked_tensor(value: Any, name: str) -> Tensor:
    """Convert like `as_tensor`, for a caller that finds NaN more cheaply itself."""
    if not isinstance(value, Tensor):
        try:
            value = _convert(value)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ValueError(
                f"{name} must be a rectangular array of real numbers, but this {type(value).__name__} is not: {error}"
            ) from error
    if value.is_complex():
        raise ValueError(f"{name} is complex; expected real numbers.")
    return value if value.is_floating_point() else value.double()


def _convert(value: Any) -> Tensor:
    if isinstance(value, list | tuple) and any(isinstance(item, Tensor) for item in value):
        return torch.stack([as_unchecked_tensor(item, "an entry") for item in value])
    array = np.asarray(value)
    if array.dtype.kind in "mM":
        raise TypeError("it holds dates or durations; convert them to numbers in the unit you want")
    if array.dtype.kind == "c":
        raise TypeError("it is complex")
    # The copy also serves read-only arrays and negative strides, which torch refuses.
    return torch.from_numpy(np.array(array, dtype=np.float32 if array.dtype == np.float32 else np.float64, order="C"))


def first_index(mask: Tensor) -> int | tuple[int, ...]:
    """The position of the first true entry, for a message."""
    index = mask.nonzero()[0].tolist()
    return index[0] if len(index) == 1 else tuple(index)


def common_dtype(*tensors: Tensor) -> torch.dtype:
    return functools.reduce(torch.promote_types, (tensor.dtype for tensor in tensors))


def broadcast_shape(**shapes: Sequence[int]) -> torch.Size:
    """The shape to which all the named shapes broadcast."""
    try:
        return torch.Size(np.broadcast_shapes(*shapes.values()))
    except ValueError:
        listing = ", ".join(f"{name} {tuple(shape)}" for name, shape in shapes.items())
        raise ValueError(f"These shapes do not broadcast: {listing}. Each size must match or be 1.") from None


def as_points(value: Any, name: str, num_inputs: int | None = None) -> Tensor:
    """Convert to `... x n x d`. A vector is n points of one input."""
    points = as_tensor(value, name)
    if points.ndim < 2:
        points = points.reshape(-1, 1)
    if points.numel() == 0:
        raise ValueError(f"{name} is empty, with shape {tuple(points.shape)}; expected at least one point.")
    if num_inputs is not None and points.shape[-1] != num_inputs:
        raise ValueError(
            f"{name} has shape {tuple(points.shape)}, which is {points.shape[-1]} input(s), but the model has "
            f"{num_inputs}. Pass one row per point and one column per input."
        )
    return points


def as_targets(value: Any, name: str, num_rows: int, num_tasks: int | None = None) -> Tensor:
    """Convert to `... x n`, or to `... x n x num_tasks` for a multitask model."""
    targets = as_tensor(value, name)
    expected = (num_rows,) if num_tasks is None else (num_rows, num_tasks)
    if num_tasks is None and targets.shape[-2:] == (num_rows, 1):
        targets = targets.squeeze(-1)
    if targets.shape[-len(expected) :] != expected:
        raise ValueError(
            f"{name} has shape {tuple(targets.shape)}, but there are {num_rows} rows of inputs, so its shape must end "
            f"in {expected}. Batch dimensions go first, and several targets per row need a multitask likelihood."
        )
    return targets


def held_targets(model: Any, event_shape: torch.Size) -> Tensor:
    """The targets of a model that the user built, which can be checked but not reshaped."""
    targets = as_tensor(model.train_targets, "The model's train_y")
    if targets.shape[-len(event_shape) :] != event_shape:
        raise ValueError(
            f"The model's train_y has shape {tuple(targets.shape)}; expected it to end in {tuple(event_shape)}, the "
            "shape of the model's output. Drop any trailing dimension of size 1."
        )
    return targets


def as_training_data(train_x: Any, train_y: Any, num_tasks: int | None = None) -> tuple[Tensor, Tensor]:
    """Convert inputs and targets to one dtype and device."""
    x = as_points(train_x, "train_x")
    y = as_targets(train_y, "train_y", x.shape[-2], num_tasks)
    broadcast_shape(train_x_batch=x.shape[:-2], train_y_batch=y.shape[: -1 if num_tasks is None else -2])
    # An integer tensor says nothing about precision, so it follows its companion.
    floating = [t for t, raw in ((x, train_x), (y, train_y)) if not isinstance(raw, Tensor) or raw.is_floating_point()]
    dtype = common_dtype(*floating) if floating else torch.float64
    device = x.device if isinstance(train_x, Tensor) else y.device
    return x.to(device, dtype), y.to(device, dtype)


def as_box(value: Any, name: str, *, allow_infinite: bool = False) -> Tensor:
    """Convert to `2 x d`: the lower row, then the upper row. A pair is a box of one input."""
    box = as_tensor(value, name, allow_infinite=allow_infinite).detach()
    if box.shape == (2,):
        box = box.unsqueeze(-1)
    if box.ndim != 2 or box.shape[0] != 2 or box.shape[1] == 0:
        raise ValueError(
            f"{name} has shape {tuple(box.shape)}; expected 2 x d, with the lower limits in the first row and the "
            "upper limits in the second, or a pair such as (0, 1) for one input."
        )
    check_ordered(box[0], box[1], f"{name} (lower row, then upper row)")
    return box


def check_ordered(lower: Tensor, upper: Tensor, name: str) -> None:
    """Refuse limits with `lower > upper` anywhere."""
    broadcast_shape(lower=lower.shape, upper=upper.shape)
    lower, upper = torch.broadcast_tensors(lower.detach(), upper.detach().to(lower.device))
    crossed = lower > upper
    if crossed.any():
        where = f" at index {first_index(crossed)}" if crossed.numel() > 1 else ""
        raise ValueError(
            f"{name} has lower = {float(lower[crossed][0]):g} above upper = {float(upper[crossed][0]):g}{where}; "
            "expected lower <= upper. Swap or widen the limits."
        )


def as_integer(value: Any, name: str, minimum: int = 0) -> int:
    if isinstance(value, Tensor | np.ndarray) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < minimum:
        raise ValueError(f"{name} is {value!r}; expected an integer of at least {minimum}.")
    return int(value)


def as_fraction(value: Any, name: str, example: float) -> float:
    """Convert to a number strictly between 0 and 1."""
    number = as_tensor(value, name)
    if number.numel() != 1 or not 0 < float(number) < 1:
        raise ValueError(f"{name} is {value!r}; expected one number strictly between 0 and 1, such as {example}.")
    return float(number)
