"""A hat basis on the unit cube as a value, and the moves that change it."""

import itertools
import math
from collections.abc import Iterable
from typing import NamedTuple, TypeAlias

import numpy as np

from ..bases import HatBasis

Knots: TypeAlias = tuple[float, ...]
Block: TypeAlias = tuple[tuple[int, Knots], ...]  # each input, in order, with its knots

# The prior cost of structure in nats, beyond that of naming an input. Chance alone rarely gains as much.
_INPUT_COST, _LINK_COST, _KNOT_COST = 2.7, 2.0, 1.5


class Layout(NamedTuple):
    blocks: tuple[Block, ...] = ()

    @property
    def knots(self) -> dict[int, Knots]:
        return {number: knots for block in self.blocks for number, knots in block}

    @property
    def num_functions(self) -> int:
        return sum(map(size_of, self.blocks))

    def block_of(self, number: int) -> Block:
        """Empty for an inactive input."""
        return next((block for block in self.blocks if number in dict(block)), ())

    def replaced(self, old: Iterable[Block], *new: dict[int, Knots]) -> "Layout":
        kept = set(self.blocks) - set(old)
        return Layout(tuple(sorted(kept | {tuple(sorted(block.items())) for block in new if block})))

    def cost(self, num_inputs: int) -> float:
        """Minus the log of the layout's prior probability, up to a constant."""
        knots = self.knots
        active, links = len(knots), len(knots) - len(self.blocks)
        return (
            math.log(math.comb(num_inputs, active))
            + _INPUT_COST * active
            + links * (_LINK_COST + math.log(max(1, active - 1)))
            + _KNOT_COST * sum(len(own) - 2 for own in knots.values())
        )

    def basis(self, domain: np.ndarray) -> HatBasis:
        knots = self.knots
        scaled = [
            sorted({lower, upper, *(lower + (upper - lower) * knot for knot in knots.get(number, ())[1:-1])})
            for number, (lower, upper) in enumerate(domain.T.tolist())
        ]
        return HatBasis(scaled, blocks=[list(dict(block)) for block in self.blocks])


class Move(NamedTuple):
    """`kind` is "activate", "refine" or "merge", or one that undoes them: "drop", "split" or "transfer"."""

    kind: str
    inputs: tuple[int, ...]
    layout: Layout
    knot: float | None = None


def size_of(block: Block) -> int:
    return math.prod(len(knots) for _, knots in block)


def refined(layout: Layout, number: int, knot: float) -> Move:
    block = layout.block_of(number)
    knots = tuple(sorted({*dict(block)[number], knot}))
    return Move("refine", (number,), layout.replaced([block], {**dict(block), number: knots}), knot)


def linked(layout: Layout, wanted: dict[int, Knots], *, single_block: bool) -> Move:
    """Put some inputs, and all that share a block with them, in one block. None gets fewer knots than given."""
    old = layout.blocks if single_block else [layout.block_of(number) for number in wanted]
    block = {number: knots for part in old for number, knots in part}
    fresh = tuple(number for number in wanted if number not in block)
    block.update({number: knots for number, knots in wanted.items() if len(knots) > len(block.get(number, ()))})
    if len(fresh) == len(wanted) or single_block:
        return Move("activate", fresh, layout.replaced(old, block))
    return Move("merge", tuple(sorted(block)), layout.replaced(old, block))


def undoing(layout: Layout, *, single_block: bool) -> list[Move]:
    """Each way to drop an input or a block, or to split one or two inputs off their block."""
    moves = []
    for block in layout.blocks:
        inputs = tuple(dict(block))
        parts: list[tuple[int, ...]] = [(number,) for number in inputs]
        for part in parts + ([inputs] if len(inputs) > 1 else []):
            rest = {number: knots for number, knots in block if number not in part}
            moves.append(Move("drop", part, layout.replaced([block], rest)))
        parts += [(inputs[0], number) for number in inputs[1:] if len(inputs) > 3]
        for part in [] if single_block or len(inputs) == 1 else parts:
            halves = ({number: knots for number, knots in block if (number in part) == side} for side in (True, False))
            moves.append(Move("split", part, layout.replaced([block], *halves)))
    return list({move.layout: move for move in moves}.values())


def transfers(layout: Layout, max_block_size: int) -> list[Move]:
    """Each way to move an input to another block. It mends a wrong merge, which a split alone often cannot."""
    return [
        Move(
            "transfer",
            (number,),
            layout.replaced([source, target], dict(set(source) - {(number, knots)}), {**dict(target), number: knots}),
        )
        for source, target in itertools.permutations(layout.blocks, 2)
        for number, knots in source
        if len(source) > 1 and len(target) < max_block_size
    ]
