"""Optimiser runs from several starts."""

import functools
from collections.abc import Callable, Iterable
from typing import NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..numerics.optimiser import Optimiser
from .objective import Objective

ROUGH, FINE = 1e-5, 1e-8  # tolerances on the loss per observation
SCOUTING_ITERATIONS = 80
_NEAR = 0.5  # in coordinates where 1 is a large step


class Outcome(NamedTuple):
    x: Tensor
    converged: Tensor


def run(optimiser: Optimiser, iterations: int, bar: tqdm, after_step: Callable[[], None] | None = None) -> None:
    for _ in range(iterations):
        if optimiser.finished.all():
            break
        optimiser.advance()
        if after_step is not None:
            after_step()
        bar.update()


def best_of(candidates: Iterable[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Member by member, the coordinates with the lowest merit, and that merit."""
    xs, merits = zip(*candidates, strict=True)
    merit, index = torch.stack(merits).nan_to_num(torch.inf, torch.inf).min(0)
    return torch.stack(xs)[index, torch.arange(len(index), device=index.device)], merit


def _stop_near(optimiser: Optimiser, x: Tensor, loss: Tensor) -> None:
    """A run that has come close to the best optimum so far, without beating it, would only find it again."""
    is_near = (optimiser.x - x).abs().amax(-1) < _NEAR
    optimiser.finished = optimiser.finished | (is_near & (optimiser.current.loss >= loss))


def fit_unconstrained(objective: Objective, starts: list[Tensor], max_iterations: int, bar: tqdm) -> Outcome:
    """Scout from every start, then finish the best."""
    candidates: list[tuple[Tensor, Tensor]] = []
    for number, start in enumerate(starts):
        bar.set_description(f"likelihood, start {number + 1}/{len(starts)}", refresh=False)
        optimiser = Optimiser(objective.evaluate, start, ROUGH)
        stop = functools.partial(_stop_near, optimiser, *best_of(candidates)) if candidates else None
        run(optimiser, min(SCOUTING_ITERATIONS, max_iterations), bar, stop)
        candidates.append((optimiser.x, optimiser.current.loss))
    x, loss = best_of(candidates)
    if not loss.isfinite().all():
        with objective.settled_at(starts[0]):  # raises the model's own error, if it has one
            raise ValueError("The marginal likelihood is not finite at any start. Check the model's mean and kernel.")
    optimiser = Optimiser(objective.evaluate, x, FINE)
    run(optimiser, max_iterations, bar)
    return Outcome(optimiser.x, optimiser.finished)
