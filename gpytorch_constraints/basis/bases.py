"""Sums of tensor-product B-spline bases. A basis is immutable, and holds no data."""

import itertools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..inputs import as_box, as_integer, as_tensor
from .groups import Group, group_blocks
from .splines import Axis

MOST_BLOCK_FUNCTIONS = 10_000


class BSplineBasis:
    """A sum over blocks of inputs, with a tensor product of B-splines in each block.

    Args:
        knots: One increasing sequence per input, from one end of its domain to the other. One input needs no outer
            list. An inactive input may have None.
        degree: The splines' degree, or one per input. An input with k knots has `k + degree - 1` functions.
        blocks: Disjoint lists of inputs. Inputs interact within a block, and blocks add. None is one block of all
            inputs. An input in no block is inactive: its values are ignored. With no block, the basis is a constant.

    Example:
        >>> BSplineBasis([[0, 0.2, 1], [0, 5, 10], [0, 1]], blocks=[[0, 1], [2]]).num_functions
        29
    """

    def __init__(self, knots: Any, *, degree: int | Sequence[int] = 3, blocks: Any = None) -> None:
        sequences = [_checked_knots(sequence, number) for number, sequence in enumerate(_per_input(knots))]
        degrees = _integers(degree, "degree", 1, len(sequences))
        self._blocks = _checked_blocks(blocks, len(sequences))
        self._axes = tuple(map(Axis, sequences, degrees))
        for block in self._blocks:
            for number in block:
                if len(sequences[number]) < 2:
                    raise ValueError(
                        f"Input {number} has {len(sequences[number])} knot(s); expected at least the two ends of its "
                        "domain. To ignore an input, leave it out of blocks."
                    )
            _check_size(block, [self._axes[number].size for number in block])
        self._groups: dict[torch.device, tuple[Group, ...]] = {}

    @classmethod
    def uniform(cls, domain: Any, num_knots: int | Sequence[int], **options: Any) -> "BSplineBasis":
        """Evenly spaced knots.

        Args:
            domain: `2 x d`: the lower row, then the upper row. A pair serves for one input.
            num_knots: The number of knots, ends included, or one per input.
            options: `blocks` and, for B-splines, `degree`.
        """
        lower, upper = as_box(domain, "domain").tolist()
        counts = _integers(num_knots, "num_knots", 2, len(lower))
        for number, count in enumerate(counts):
            _check_size((number,), [count])
        knots = [np.linspace(a, b, count if a < b else 1) for a, b, count in zip(lower, upper, counts, strict=True)]
        return cls(knots, **options)

    @property
    def knots(self) -> list[Tensor]:
        """Each input's knots, in float64 on the CPU."""
        return [torch.tensor(axis.knots, dtype=torch.float64, device="cpu") for axis in self._axes]

    @property
    def blocks(self) -> list[list[int]]:
        return [list(block) for block in self._blocks]

    @property
    def degrees(self) -> list[int]:
        return [axis.degree for axis in self._axes]

    @property
    def domain(self) -> Tensor:
        """`2 x d`, in float64 on the CPU. It is infinite in an input without knots."""
        spans = [axis.span if axis.knots else (-math.inf, math.inf) for axis in self._axes]
        return torch.tensor(list(zip(*spans, strict=True)), dtype=torch.float64, device="cpu")

    @property
    def num_functions(self) -> int:
        return max(1, sum(math.prod(self._axes[number].size for number in block) for block in self._blocks))

    def _on(self, device: torch.device) -> tuple[Group, ...]:
        if device not in self._groups:
            with torch.inference_mode(False):  # the cached tensors may enter a graph later
                self._groups[device] = group_blocks(self._axes, self._blocks, device)
        return self._groups[device]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_groups": {}}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, BSplineBasis) and (self._axes, self._blocks) == (other._axes, other._blocks)

    def __hash__(self) -> int:
        return hash((self._axes, self._blocks))

    def __repr__(self) -> str:
        counts = [len(axis.knots) for axis in self._axes]
        return f"{type(self).__name__}(num_knots={counts}, blocks={self.blocks}, num_functions={self.num_functions})"


class HatBasis(BSplineBasis):
    """B-splines of degree 1. The coefficients are the values at the knots, and every shape is imposed exactly.

    Choose `BSplineBasis` for a smooth prediction, or to reach the same accuracy with fewer functions.

    Example:
        >>> HatBasis.uniform([[0, 0, 0], [1, 1, 1]], 6, blocks=[[0, 1], [2]]).num_functions
        42
    """

    def __init__(self, knots: Any, *, blocks: Any = None) -> None:
        super().__init__(knots, degree=1, blocks=blocks)


def _is_sequence(value: Any) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str) and getattr(value, "ndim", 1) > 0


def _per_input(knots: Any) -> list[Any]:
    items = list(knots) if _is_sequence(knots) else []
    if not items:
        raise ValueError(
            f"knots is {knots!r}; expected one increasing sequence per input. For a number of evenly spaced knots, "
            "use .uniform(domain, num_knots)."
        )
    return items if any(item is None or _is_sequence(item) for item in items) else [knots]


def _checked_knots(sequence: Any, number: int) -> tuple[float, ...]:
    if sequence is None:
        return ()
    tensor = as_tensor(sequence, f"knots[{number}]")
    if tensor.ndim != 1:
        raise ValueError(f"knots[{number}] has shape {tuple(tensor.shape)}; expected one sequence per input.")
    knots = tuple(tensor.tolist())
    for position, (first, second) in enumerate(itertools.pairwise(knots)):
        if first >= second:
            raise ValueError(
                f"The knots of input {number} are out of order: {first:g} at position {position} is followed by "
                f"{second:g}. Expected strictly increasing knots, so sort them and drop repeats."
            )
    return knots


def _integers(value: Any, name: str, minimum: int, count: int) -> list[int]:
    values = [as_integer(item, name, minimum) for item in (value if _is_sequence(value) else [value] * count)]
    if len(values) != count:
        raise ValueError(f"{name} has {len(values)} entries; expected one number, or one for each of {count} input(s).")
    return values


def _checked_blocks(blocks: Any, num_inputs: int) -> tuple[tuple[int, ...], ...]:
    if blocks is None:
        return (tuple(range(num_inputs)),)
    items: list[Any] = list(blocks) if _is_sequence(blocks) else [None]
    if not all(map(_is_sequence, items)):
        raise ValueError(f"blocks is {blocks!r}; expected a list of lists of inputs, such as [[0, 1], [2]].")
    checked = tuple(tuple(as_integer(number, "An input in blocks") for number in block) for block in items)
    if not all(checked):
        raise ValueError(f"blocks is {blocks!r}, which has an empty block. Drop it.")
    seen: set[int] = set()
    for number in itertools.chain(*checked):
        if number >= num_inputs:
            raise ValueError(
                f"blocks names input {number}, but with {num_inputs} input(s) it must be from 0 to {num_inputs - 1}."
            )
        if number in seen:
            raise ValueError(f"blocks overlap: input {number} appears twice. Expected each in at most one block.")
        seen.add(number)
    return checked


def _check_size(block: Sequence[int], sizes: Sequence[int]) -> None:
    if math.prod(sizes) > MOST_BLOCK_FUNCTIONS:
        raise ValueError(
            f"The block of inputs {list(block)} would have {math.prod(sizes):,} basis functions, which would not fit; "
            f"the limit is {MOST_BLOCK_FUNCTIONS:,}. Use fewer knots, split the inputs into smaller blocks with "
            "blocks=, or let maxmod find them."
        )
