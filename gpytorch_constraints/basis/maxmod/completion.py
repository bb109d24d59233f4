"""The last refinement. Under pooled hyperparameters the search stops short. So every input gets spare knots while the
hyperparameters are freed, and unless the likelihood falls clearly, keeps those at which the mode bends.
"""

import math

import numpy as np
import torch
from tqdm import tqdm

from ...numerics.sequences import sobol_points
from ..model import BasisGP
from ..tuning import polish
from .distance import Spline
from .history import Step
from .layout import Layout, Move
from .search import Search

_KNOTS = (17, 9, 5, 4)  # for blocks of one input, two, and so on
_MANY_ROWS = 2000  # beyond which those grow, at the rate that is best for a piecewise linear fit
_MOST_FUNCTIONS = 1500
_FLATTERY = 12.0  # nats for each knot
_BEND = 0.01  # the least mean square effect of a spare knot, as a share of the posterior variance


def completed(search: Search, bar: tqdm) -> tuple[BasisGP, list[Step]]:
    """The best model with all its hyperparameters fitted, and the step that completes its knots, if there is one."""
    (_, _, least, _), fit = search.best.move, search.best.fit
    plain, layout = search.best_model(), _filled(least, search.unit_x.cpu().numpy(), search.num_rows)
    rich, value = search.model(layout, fit), polish(plain, bar)
    # The search placed its knots to suit the data, which flatters them: spare knots predict better even where
    # they score somewhat worse.
    value -= _FLATTERY * sum(len(knots) - 2 for knots in least.knots.values()) / search.num_rows
    if layout == least or polish(rich, bar) < value:
        return plain, []
    with torch.no_grad():
        lower, upper = rich.basis.domain
        probes = lower + (upper - lower) * sobol_points(128, len(lower), 0)
        variance = float(rich.unconstrained_posterior(probes).lazy_covariance_matrix.diagonal().mean())
        mode = Spline.of(rich.basis, rich._solve()[1])
        for own in (_thinned(layout, mode, least, _BEND * variance), layout):  # a shape may need a knot that is thinned
            model = search.model(own, fit)
            for parameter, fitted in zip(model.parameters(), rich.parameters(), strict=True):
                parameter.copy_(fitted)
            changed = tuple(sorted(number for number, knots in own.knots.items() if knots != least.knots[number]))
            state = search.solved(Move("refine", changed, own), fit._replace(evidence=math.nan), model)
            if state.mode:
                break
    return (model, [search.step(search.best, state)]) if changed else (plain, [])


def _filled(layout: Layout, x: np.ndarray, num_rows: int) -> Layout:
    """Halve the cells that hold the most distinct values of `x`, or are the widest."""
    blocks = []
    for block in layout.blocks:
        knots = {number: list(own) for number, own in block}
        values = {number: np.unique(x[:, number]) for number in knots}
        wanted = _KNOTS[min(len(block), len(_KNOTS)) - 1] * max(1, num_rows / _MANY_ROWS) ** (1 / (4 + len(block)))
        while short := [i for i in knots if len(knots[i]) < min(wanted, len(values[i]))]:
            own = knots[number := min(short, key=lambda i: len(knots[i]))]
            if math.prod(map(len, knots.values())) * (len(own) + 1) / len(own) > _MOST_FUNCTIONS / len(layout.blocks):
                break
            cell = int((np.diff(own) + np.histogram(values[number], own)[0] / len(values[number])).argmax())
            own.insert(cell + 1, (own[cell] + own[cell + 1]) / 2)
        blocks.append({number: tuple(own) for number, own in knots.items()})
    return Layout().replaced([], *blocks)


def _thinned(layout: Layout, mode: Spline, least: Layout, allowance: float) -> Layout:
    """Remove knots, other than those of `least`, while each removal's mean square effect is below the allowance."""
    blocks, all_knots, kept = [], layout.knots, least.knots
    for axes, values in mode.parts:
        knots = {}
        for position, number in enumerate(axes):
            own, rows = (
                np.array(all_knots[number]),
                np.moveaxis(values, position, 0).reshape(values.shape[position], -1),
            )
            while len(own) > 2:
                widths = own[2:] - own[:-2]
                bend = rows[1:-1] - rows[:-2] - (rows[2:] - rows[:-2]) * ((own[1:-1] - own[:-2]) / widths)[:, None]
                effects = np.where(np.isin(own[1:-1], kept.get(number, ())), np.inf, (bend**2).mean(-1) * widths / 3)
                if effects.min() > allowance:
                    break
                own, rows = (np.delete(part, effects.argmin() + 1, 0) for part in (own, rows))
            knots[number] = tuple(own.tolist())
        blocks.append(knots)
    return Layout().replaced([], *blocks)
