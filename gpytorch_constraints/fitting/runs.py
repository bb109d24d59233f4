"""Optimiser runs from several starts."""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from tqdm import tqdm

from ..evaluation import restored_on_failure
from ..numerics.optimiser import Optimiser
from .objective import Objective
from .result import FitResult

ROUGH, FINE = 1e-5, 1e-8  # tolerances on the loss per observation
SCOUTING_ITERATIONS = 80
_NEAR = 0.5  # in coordinates where 1 is a large step


@dataclass(frozen=True)
class Settings:
    """The checked options of `fit_mll`."""

    train_x: Any = None
    train_y: Any = None
    num_restarts: int = 5
    max_iterations: int = 500
    seed: int = 0
    progress_after: float | None = None  # seconds


class Fit(NamedTuple):
    objective: Objective
    starts: list[Tensor]
    max_iterations: int
    bar: tqdm


class Outcome(NamedTuple):
    x: Tensor
    converged: Tensor


@contextlib.contextmanager
def opened_fit(mll: Any, plain: Any, settings: Settings) -> Iterator[Fit]:
    """A fit of `plain`, which is `mll` or inside it. The block leaves `mll` in eval mode, or as it was on an error."""
    delay, seed = settings.progress_after, settings.seed
    with (
        torch.inference_mode(False),
        restored_on_failure(mll),
        torch.enable_grad(),
        tqdm(delay=delay or 0, disable=delay is None, leave=False, unit=" steps") as bar,
    ):
        mll.train()
        objective = Objective(plain, settings.train_x, settings.train_y, seed)
        restarts = (objective.coordinates.start(number, seed) for number in range(settings.num_restarts))
        yield Fit(objective, [objective.coordinates.current(), *restarts], settings.max_iterations, bar)
    mll.eval()


def run(optimiser: Optimiser, iterations: int, bar: tqdm, after_step: Callable[[], None] | None = None) -> None:
    for _ in range(iterations):
        if optimiser.finished.all():
            break
        optimiser.advance()
        if after_step is not None:
            after_step()
        bar.update()


def is_repeating(x: Tensor, merit: Tensor, ends: Sequence[tuple[Tensor, Tensor]]) -> Tensor:
    """Which members have come close to the end of an earlier run without beating it, and would only find it again."""
    repeating = torch.zeros_like(merit, dtype=torch.bool)
    for end, its_merit in ends:
        repeating |= ((x - end).abs().amax(-1) < _NEAR) & (merit >= its_merit)
    return repeating


def _stop_repeats(optimiser: Optimiser, ends: Sequence[tuple[Tensor, Tensor]]) -> None:
    optimiser.finished = optimiser.finished | is_repeating(optimiser.x, optimiser.current.loss, ends)


def _best_of(ends: Sequence[tuple[Tensor, Tensor]]) -> tuple[Tensor, Tensor]:
    """Member by member, the coordinates with the lowest loss, and that loss."""
    xs, losses = zip(*ends, strict=True)
    loss, index = torch.stack(losses).nan_to_num(torch.inf, torch.inf).min(0)
    return torch.stack(xs)[index, torch.arange(len(index), device=index.device)], loss


def fit_unconstrained(fit: Fit) -> Outcome:
    """Scout from every start, then finish the best."""
    objective, starts, max_iterations, bar = fit
    ends: list[tuple[Tensor, Tensor]] = []
    for number, start in enumerate(starts):
        bar.set_description(f"likelihood, start {number + 1}/{len(starts)}", refresh=False)
        optimiser = Optimiser(objective.evaluate, start, ROUGH)
        stop = functools.partial(_stop_repeats, optimiser, [_best_of(ends)] if ends else [])
        run(optimiser, min(SCOUTING_ITERATIONS, max_iterations), bar, stop)
        ends.append((optimiser.x, optimiser.current.loss))
    x, loss = _best_of(ends)
    if not loss.isfinite().all():
        with objective.settled_at(starts[0]):  # raises the model's own error, if it has one
            raise ValueError("The marginal likelihood is not finite at any start. Check the model's mean and kernel.")
    optimiser = Optimiser(objective.evaluate, x, FINE)
    run(optimiser, max_iterations, bar)
    return Outcome(optimiser.x, optimiser.finished)


def report(objective: Objective, outcome: Outcome) -> FitResult:
    error, dtype = objective.training_error(outcome.x), objective.dtype
    with objective.settled_at(outcome.x) as loss:
        return FitResult(loss.to(dtype), bool(outcome.converged.all()), None if error is None else error.to(dtype))
