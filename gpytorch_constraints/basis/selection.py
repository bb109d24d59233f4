"""Choose a basis from the data alone: additive, one block, or MaxMod's blocks, by marginal likelihood."""

import contextlib
import math
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

from ..limits import has_varying_limit
from ..shapes import Shape
from .bases import BSplineBasis
from .maxmod.interface import maxmod
from .model import BasisGP
from .pooled import PooledKernel, Spreads
from .subsets import spread_rows
from .tuning import polish

_SEARCH_ROWS = 300  # the structure is chosen on at most this many
_BLOCK_FUNCTIONS = 900
_QUICK_FUNCTIONS = 400  # up to here, fitting on all the rows is quick
_MOST_LINKED = 8
_MUCH_CONFLICT = 15.0  # nats
_SIZES = (26, 12, 7, 5, 4)  # the most functions per input, for blocks of one input, two, and so on
_ADDITIVE_SIZE = 10
# The columns of a table have little in common, so they share less than in the default kernel.
_SPREADS = Spreads(1.5, 2.0, 0.7, 0.9, 1.0, 0.9)
_ONE_INPUT_SPREADS = Spreads(1.2, 2.0, 2.0, 0.3, 0.3, 0.3)


class _Candidate(NamedTuple):
    evidence: float
    model: BasisGP


def select_model(x: Tensor, y: Tensor, shapes: Sequence[Shape], domain: Tensor, seed: int) -> BasisGP:
    """A fitted model in eval mode, for `n x d` inputs and n targets."""
    search = _Selection(x, y, shapes, domain, seed)
    is_whole = len(x) <= _SEARCH_ROWS or x.shape[-1] == 1 or any(map(has_varying_limit, shapes))
    small = search if is_whole else _Selection(*spread_rows(x, y, _SEARCH_ROWS), shapes, domain, seed)
    model = small.best()
    if small is not search:
        model = search.model(model.basis, model)
        if model.basis.num_functions <= _QUICK_FUNCTIONS:
            polish(model, search.bar)
    return model.eval()


class _Selection:
    def __init__(self, x: Tensor, y: Tensor, shapes: Sequence[Shape], domain: Tensor, seed: int) -> None:
        self._x, self._y, self._shapes, self._domain, self._seed = x, y, shapes, domain, seed
        self._values = [np.unique(column) for column in x.T.numpy()]
        self._inputs = [number for number, values in enumerate(self._values) if len(values) > 1]
        self.bar = tqdm(disable=True)

    def best(self) -> BasisGP:
        if any(map(has_varying_limit, self._shapes)):  # only MaxMod places knots to follow such a limit
            return self._searched()
        count, found = len(self._inputs), []
        sizes = dict.fromkeys(self._inputs, _SIZES[0] if count == 1 else _ADDITIVE_SIZE)
        additive = self._fit([[number] for number in self._inputs], sizes, starts=(0.7, 0.15))
        if count == 1 and additive:
            return additive.model
        if additive and count > 1:
            found.append(self._linked(additive.model))
        found.insert(0, additive)
        if count > 2 or not additive:
            # It also finds what the shapes call for, and raises if they cannot hold.
            searched = self._searched()
            blocks = searched.basis.blocks
            sizes = {number: min(_ADDITIVE_SIZE, _most(len(block))) for block in blocks for number in block}
            sparse = self._fit(blocks, sizes) or _Candidate(-math.inf, searched)
            # Having been picked from many, these blocks flatter themselves.
            links = len(sizes) - len(blocks)
            cost = math.log(math.comb(self._x.shape[-1], len(sizes))) + links * math.log(max(2, len(sizes))) + 2
            found.append(sparse._replace(evidence=sparse.evidence - cost))
            if count > _MOST_LINKED >= len(sizes) and len(blocks) > 1:
                linked = self._linked(None, list(sizes))
                found.append(linked and linked._replace(evidence=linked.evidence - cost))
        return max((candidate for candidate in found if candidate), key=lambda own: own.evidence).model

    def _searched(self) -> BasisGP:
        return maxmod(self._x, self._y, self._shapes, domain=self._domain, progress=False, seed=self._seed).model

    def _linked(self, additive: BasisGP | None, inputs: list[int] | None = None) -> _Candidate | None:
        """One block of the inputs that matter most. A first, coarse fit says which of them need more functions."""
        others: list[int] = []
        if additive is not None:
            with torch.no_grad():
                order = additive.eval().block_modes(self._x).std(0).argsort(descending=True, stable=True).tolist()
            ranked = [self._inputs[position] for position in order]
            inputs, others = ranked[:_MOST_LINKED], ranked[_MOST_LINKED:]
        assert inputs is not None
        blocks, rest = [sorted(inputs), *([number] for number in others)], dict.fromkeys(others, _ADDITIVE_SIZE)
        budget = min(_BLOCK_FUNCTIONS, 10 * len(self._y))
        coarse = self._fit(blocks, {**self._allocate(dict.fromkeys(inputs, 1.0), budget // 3), **rest})
        if coarse is None:
            return None
        kernel = cast(PooledKernel, coarse.model.covar_module)
        wiggles = (kernel.widths / kernel.lengthscale).tolist()
        sizes = self._allocate({number: wiggles[number] for number in inputs}, budget)
        fine = self._fit(blocks, {**sizes, **rest}, like=coarse.model)
        return fine if fine and fine.evidence > coarse.evidence - 1 else coarse

    def _allocate(self, wiggles: dict[int, float], budget: int) -> dict[int, int]:
        """Give functions one at a time to the input that is least resolved, per lengthscale."""
        sizes = dict.fromkeys(wiggles, 2)
        while room := [
            number
            for number, size in sizes.items()
            if size < min(len(self._values[number]), _most(len(sizes)) + 2)
            and math.prod(sizes.values()) // size * (size + 1) <= budget
        ]:
            sizes[max(room, key=lambda number: wiggles[number] ** 0.6 / (sizes[number] - 0.5))] += 1
        return sizes

    def _basis(self, blocks: list[list[int]], sizes: dict[int, int], smooth: bool) -> BSplineBasis:
        """Knots halfway between even spacing and the quantiles."""
        knots, degrees = [], []
        for number, (lower, upper) in enumerate(self._domain.T.tolist()):
            points = np.unique(np.r_[lower, self._values[number].clip(lower, upper), upper])
            size = min(sizes.get(number, 2), 2 * len(points) - 2)
            degrees.append(1 if size <= 3 or not smooth else 2 if size <= 6 else 3)
            share = (points - lower) / ((upper - lower) or 1.0) + np.linspace(0, 1, len(points))
            own = np.unique(np.interp(np.linspace(0, 2, max(2, size + 1 - degrees[-1])), share, points))
            knots.append(self._through_edges(own, number))
        return BSplineBasis(knots, degree=degrees, blocks=blocks)

    def _through_edges(self, knots: np.ndarray, number: int) -> np.ndarray:
        """Put a knot where a region ends, or its shape would spill over. It replaces one that is close."""
        regions = (shape.region for shape in self._shapes if shape.region and len(shape.region[0]) == len(self._values))
        edges = np.array([row[number] for region in regions for row in region if knots[0] < row[number] < knots[-1]])
        gaps = abs(knots[1:-1, None] - edges).min(-1, initial=np.inf)
        return np.unique(np.r_[knots[[0, -1]], edges, knots[1:-1][gaps > (knots[2:] - knots[:-2]) / 4]])

    def model(self, basis: BSplineBasis, like: BasisGP | None) -> BasisGP:
        model = BasisGP(self._x, self._y, basis, self._shapes, seed=self._seed)
        spreads = _ONE_INPUT_SPREADS if len(self._inputs) == 1 else _SPREADS
        model.covar_module = PooledKernel(basis, model._data, self._shapes, spreads)
        if like is not None:
            with torch.no_grad():
                for parameter, value in zip(model.parameters(), like.parameters(), strict=True):
                    parameter.copy_(value)
        return model

    def _fit(
        self,
        blocks: list[list[int]],
        sizes: dict[int, int],
        *,
        like: BasisGP | None = None,
        starts: Sequence[float] = (1.5,),
        smooth: bool = True,
    ) -> _Candidate | None:
        """None if the shapes do not suit this basis."""
        with contextlib.suppress(ValueError):
            candidates = []
            for start in starts:
                model = self.model(self._basis(blocks, sizes, smooth), like)
                if like is None:
                    kernel = cast(PooledKernel, model.covar_module)
                    kernel.initialize(raw_scales=kernel.raw_start(start))
                candidates.append(_Candidate(polish(model, self.bar) * len(self._y), model))
            best = max(candidates, key=lambda own: own.evidence)
            with torch.no_grad():
                conflict = float(best.model._solve()[0].conflict())
            # For smooth splines the rows are only sufficient, and may cost more than the shapes themselves do.
            if smooth and conflict > _MUCH_CONFLICT and max(best.model.basis.degrees) > 1:
                hats = self._fit(blocks, sizes, like=best.model, smooth=False)
                if hats and hats.evidence > best.evidence - conflict:
                    return hats
            return best._replace(evidence=best.evidence - conflict)
        return None


def _most(block_size: int) -> int:
    return _SIZES[min(block_size, len(_SIZES)) - 1]
