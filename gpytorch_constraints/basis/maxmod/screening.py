"""A short list of moves, from how well the directions that each would add match the residuals.

The scores are half of a squared z statistic, so they are rough gains in nats. They only decide what is worth a closer
look, and they make a step's cost nearly independent of the number of inputs.
"""

import itertools
from collections.abc import Iterable

import numpy as np
import scipy.stats
import torch
from torch import Tensor

from .evidence import Evidence, row_products
from .layout import Knots, Layout, Move, linked, refined, size_of

_POSITIONS = 24
_LEAST_GAP = 1e-3
_COST_OF_A_TERM = 1.5
_CLEARLY = 2.0  # a z statistic
_MOST_BLOCK_FUNCTIONS, _MOST_REFINED = 1300, 600
_MOST_ENTRIES = 2**25  # in a block's features


class Screen:
    def __init__(self, evidence: Evidence, directions: list[int], max_block_size: int, single_block: bool) -> None:
        self._evidence, self._max_block_size, self._single_block = evidence, max_block_size, single_block
        self._directions = evidence.y.new_tensor(directions)
        x = evidence.x.cpu().numpy()
        self._most_functions = min(_MOST_BLOCK_FUNCTIONS, _MOST_ENTRIES // len(x))
        # Polynomials of the ranks serve skewed inputs as well as even ones. Ties may leave fewer than four.
        ranks = 2 * scipy.stats.rankdata(x, axis=0).T / len(x) - 1
        terms = np.zeros((*ranks.shape, 5))
        basis, triangle = np.linalg.qr(np.polynomial.legendre.legvander(ranks, 4))
        independent = (abs(triangle.diagonal(axis1=-2, axis2=-1)) > 1e-8).cumprod(-1)
        terms[..., : basis.shape[-1]] = basis * (independent * np.sign(triangle.diagonal(axis1=-2, axis2=-1)))[:, None]
        self._terms = torch.from_numpy(terms[..., 1:]).to(evidence.x)  # d x n x 4, orthonormal
        self._varies = self._terms[..., 0].any(-1)
        levels = (np.arange(_POSITIONS) + 0.5) / _POSITIONS
        self._positions = np.sort(np.c_[np.quantile(x, levels, axis=0).T, np.tile(levels[1::3], (len(ranks), 1))])
        self._quartiles = np.quantile(x, [0.25, 0.5, 0.75], axis=0).T

    def moves(self, layout: Layout, residuals: Tensor, count: int, barred: set[int], refine: bool) -> list[Move]:
        """Up to `count` moves of each kind, none of which activates a barred input."""
        residuals = residuals / residuals.square().mean().sqrt().clamp_min(1e-150)
        kinds = (
            self._activations(layout, residuals),
            self._links(layout, residuals),
            self._refinements(layout, residuals) if refine else (),
        )
        return [move for moves in kinds for move in itertools.islice(self._allowed(layout, moves, barred), count)]

    def _allowed(self, layout: Layout, moves: Iterable[Move], barred: set[int]) -> Iterable[Move]:
        seen, barred = {layout}, barred - layout.knots.keys()
        for move in (move for move in moves if barred.isdisjoint(move.inputs)):
            new = set(move.layout.blocks) - set(layout.blocks)
            narrow = self._single_block or move.kind == "refine" or all(len(b) <= self._max_block_size for b in new)
            if move.layout not in seen and narrow and all(size_of(block) <= self._most_functions for block in new):
                seen.add(move.layout)
                yield move

    def _knots(self, number: int, degree: int) -> Knots:
        """Enough knots to follow a polynomial of this degree."""
        knots = [0.0]
        for knot in self._quartiles[number, {1: [], 2: [1], 4: [0, 1, 2]}[degree]].tolist():
            if knots[-1] + _LEAST_GAP < knot < 1 - _LEAST_GAP:
                knots.append(knot)
        return (*knots, 1.0)

    def _activations(self, layout: Layout, residuals: Tensor) -> Iterable[Move]:
        scores = residuals @ self._terms
        gains = (scores.square() / 2 - _COST_OF_A_TERM).cumsum(-1)[:, [0, 1, 3]]
        # A trend against the shape would be flattened.
        allowed = (self._varies & (scores[:, 0] * self._directions >= 0)).tolist()
        active = layout.knots
        for flat in gains.flatten().argsort(descending=True, stable=True).tolist():
            number, choice = divmod(flat, 3)
            if number not in active and allowed[number]:
                yield linked(layout, {number: self._knots(number, 2**choice)}, single_block=self._single_block)

    def _links(self, layout: Layout, residuals: Tensor) -> Iterable[Move]:
        """Pairs of inputs, active or not, so an interaction is seen even if it has no main effects."""
        if self._max_block_size == 1 and not self._single_block:
            return
        terms = self._terms[..., :2].transpose(0, 1).flatten(1)
        count, squares = len(self._terms), terms.square()
        gains = (terms.T * residuals @ terms).square() / (2 * squares.T @ squares).clamp_min(1e-12)
        gains = gains.view(count, 2, count, 2).transpose(1, 2) - _COST_OF_A_TERM
        gains, choices = gains.cumsum(-1).cumsum(-2).flatten(-2).max(-1)
        room = [len(layout.block_of(number)) for number in range(count)]
        # There are far more pairs among the inactive inputs, so chance gives some of them a high score.
        fresh = gains.new_tensor([0.0 if size else np.log(count) for size in room])
        gains = gains - fresh - fresh.unsqueeze(-1)
        opposed = (residuals @ self._terms[..., 0].T * self._directions < -_CLEARLY) & (fresh > 0)
        usable = (self._varies & ~opposed).tolist()
        first, second = torch.triu_indices(count, count, 1, device=gains.device)
        order = gains[first, second].argsort(descending=True, stable=True)
        for i, j, choice in torch.stack([first, second, choices[first, second]], -1)[order].tolist():
            fits = self._single_block or max(1, room[i]) + max(1, room[j]) <= self._max_block_size
            if fits and usable[i] and usable[j] and j not in dict(layout.block_of(i)):
                wanted = {i: self._knots(i, 1 + choice // 2), j: self._knots(j, 1 + choice % 2)}
                yield linked(layout, wanted, single_block=self._single_block)

    def _refinements(self, layout: Layout, residuals: Tensor) -> Iterable[Move]:
        """Each input's best position. A new knot adds a tent on its cell, times each function of the block's others."""
        found, x = [], self._evidence.x
        for block in (block for block in layout.blocks if self._single_block or size_of(block) < _MOST_REFINED):
            for number, knots in block:
                positions, at = self._positions[number], np.array(knots)
                positions = positions[abs(positions[:, None] - at).min(-1) > _LEAST_GAP]
                if not len(positions):
                    continue
                cell = at.searchsorted(positions)
                left, peak, right = x.new_tensor(np.stack([at[cell - 1], positions, at[cell]])).unsqueeze(-1)
                tents = (
                    ((x[:, number] - left) / (peak - left))
                    .minimum((right - x[:, number]) / (right - peak))
                    .clamp_min(0)
                )
                own = self._evidence.hats(number, knots)
                tents = tents - (tents @ own) @ torch.linalg.pinv(own.T @ own, rtol=1e-10, hermitian=True) @ own.T
                others = row_products(
                    [x.new_ones(len(x), 1), *(self._evidence.hats(*o) for o in block if o[0] != number)]
                )
                gains = ((tents * residuals @ others).square() / (tents.square() @ others.square() + 1e-3)).sum(-1)
                gain, best = gains.max(0)
                if gain > 1e-9:
                    found.append((float(gain - others.shape[-1]), number, float(positions[int(best)])))
        return (refined(layout, number, knot) for _, number, knot in sorted(found, reverse=True))


def nearby(layout: Layout, move: Move, reach: float) -> list[Move]:
    """The same refinement at other positions, up to `reach` of the way to the ends of its cell."""
    (number,), knots = move.inputs, layout.knots[move.inputs[0]]
    assert move.knot is not None
    cell = int(np.searchsorted(knots, move.knot))
    ends = knots[cell - 1 : cell + 1]
    positions = [move.knot + share * (end - move.knot) for end in ends for share in (reach / 2, reach)]
    return [refined(layout, number, knot) for knot in positions if min(abs(knot - end) for end in ends) > _LEAST_GAP]
