"""Batched limited-memory BFGS with at most one inequality per member, by sequential quadratic programming.

Each member has its own curvature, line search and stopping test, and one evaluation serves a trial step of them all.
So a member follows the path that it would follow alone.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

_MEMORY = 40
_LONGEST_STEP = 1.5
_PATIENCE = 10
_FIRST_CAP, _LAST_CAP = 0.1, 1e5


class Evaluation(NamedTuple):
    """Minimise `loss` subject to `excess <= 0`. Values are `members`; gradients are `members x size`."""

    loss: Tensor
    loss_gradient: Tensor
    excess: Tensor
    excess_gradient: Tensor

    def is_finite(self) -> Tensor:
        return (self.loss + self.excess + (self.loss_gradient + self.excess_gradient).sum(-1)).isfinite()


def choose(mask: Tensor, chosen: Tensor, other: Tensor) -> Tensor:
    """Member by member, `chosen` where the mask is true."""
    return torch.where(mask.view(-1, *[1] * (chosen.ndim - 1)), chosen, other)


class Optimiser:
    """Call `advance` until `finished` is true for all members.

    By default it makes straight for the nearest points that meet the inequality. If `gradual`, the multiplier is let up
    slowly, so that the loss steers at first. The two often end in different optima.

    Attributes:
        x: The `members x size` iterates, in coordinates where 1 is a large step.
        current: The evaluation there.
        multiplier: The inequality's Lagrange multiplier.
        finished: Which members have stopped, at an optimum or at a point from which the inequality is out of reach.
    """

    def __init__(
        self, evaluate: Callable[[Tensor], Evaluation], x: Tensor, tolerance: float, *, gradual: bool = False
    ) -> None:
        self._evaluate, self.x, self._tolerance = evaluate, x, tolerance
        self._steps = self._changes = x.new_zeros(len(x), 0, x.shape[-1])
        self._scale = x.new_ones(len(x))
        self._weight = x.new_zeros(len(x))
        self._cap = x.new_full((len(x),), _FIRST_CAP if gradual else _LAST_CAP)
        self._length = x.new_ones(len(x))
        self.finished = torch.zeros(len(x), dtype=torch.bool, device=x.device)
        self._slow = torch.zeros_like(self.finished, dtype=torch.long)
        self.restart(~self.finished)

    def restart(self, members: Tensor) -> None:
        """Evaluate again, because the function has changed, and set these members going. Curvature is kept."""
        self.current = self._evaluate(self.x)
        self.finished = (self.finished & ~members) | ~self.current.is_finite()
        self._slow = self._slow * ~members
        self._find_direction()

    def advance(self) -> None:
        """Try one step for each unfinished member."""
        step = choose(self.finished, torch.zeros_like(self.x), self._length.unsqueeze(-1) * self._direction)
        trial = self._evaluate(self.x + step)
        change, expected = self._merit(trial) - self._merit(self.current), self._length * self._slope
        accepted = (change <= 1e-4 * expected) & trial.is_finite() & ~self.finished
        self._learn_curvature(accepted, step, trial)
        self.x = choose(accepted, self.x + step, self.x)
        self.current = Evaluation(*(choose(accepted, new, old) for new, old in zip(trial, self.current, strict=True)))

        # The minimum of the parabola through the two values and the slope.
        shorter = self._length * (expected / (2 * (expected - change))).nan_to_num(0.0).clamp(0.1, 0.5)
        stalled = ~accepted & (-shorter * self._slope < self._tolerance / 10)
        self._slow = torch.where(accepted, (self._slow + 1) * (-change < 10 * self._tolerance), self._slow)
        stopped = (stalled | (self._slow >= _PATIENCE)) & ~self.finished
        held_back = (self.multiplier >= self._cap) & (self._cap < _LAST_CAP)
        self._cap = self._cap * torch.where(held_back & stopped, 10.0, torch.where(held_back & accepted, 1.3, 1.0))
        self.finished = self.finished | (stopped & ~held_back)
        self._find_direction(keep=~accepted & ~stopped, length=shorter)

    def _merit(self, evaluation: Evaluation) -> Tensor:
        return evaluation.loss + self._weight * evaluation.excess.clamp_min(0)

    def _find_direction(self, keep: Tensor | None = None, length: Tensor | None = None) -> None:
        """Solve the quadratic model under the linearised inequality. Members in `keep` go on with their line search."""
        _, gradient, excess, normal = (part.nan_to_num(0.0, 0.0, 0.0) for part in self.current)
        downhill, inward = (-self._inverse_hessian(torch.stack([gradient, normal], -1))).unbind(-1)
        unmet, reach = excess + _dot(normal, downhill), -_dot(normal, inward)
        self.multiplier = (unmet / reach.clamp_min(1e-300)).clamp_min(0).minimum(self._cap)
        self._direction = downhill + self.multiplier.unsqueeze(-1) * inward
        weight = (1.5 * self.multiplier).maximum((self._weight + self.multiplier) / 2).minimum(self._cap)
        self._length = (_LONGEST_STEP / self._direction.abs().amax(-1)).clamp_max(1)
        if keep is not None and length is not None:
            weight, self._length = choose(keep, self._weight, weight), choose(keep, length, self._length)
        self._weight = weight
        relief = (excess + _dot(normal, self._direction)).clamp_min(0) - excess.clamp_min(0)
        self._slope = _dot(gradient, self._direction) + weight * relief
        self.finished = self.finished | ((-self._slope < self._tolerance) & (excess < 1e-3))

    def _learn_curvature(self, accepted: Tensor, step: Tensor, trial: Evaluation) -> None:
        if not accepted.any():
            return
        before, after = (
            at.loss_gradient + self.multiplier.unsqueeze(-1) * at.excess_gradient for at in (self.current, trial)
        )
        change, predicted = after - before, -self._length.unsqueeze(-1) * before
        # Powell's damping keeps the model convex where the Lagrangian is not.
        curvature, expected = _dot(step, change), _dot(step, predicted)
        share = torch.where(curvature < 0.2 * expected, 0.8 * expected / (expected - curvature), 1.0)
        change = torch.lerp(predicted, change, share.unsqueeze(-1))
        accepted = accepted & (_dot(step, change) > 0)
        self._scale = choose(accepted, _dot(step, change) / _dot(change, change), self._scale)

        def remember(memory: Tensor, new: Tensor) -> Tensor:
            padded = torch.nn.functional.pad(memory, (0, 0, 1, 0))  # empty slots are zero, and come first
            return choose(accepted, torch.cat([memory, new.unsqueeze(1)], 1), padded)[:, -_MEMORY:]

        self._steps, self._changes = remember(self._steps, step), remember(self._changes, change)

    def _inverse_hessian(self, vectors: Tensor) -> Tensor:
        """The two-loop recursion, with each loop written as one triangular solve."""
        steps, changes = self._steps, self._changes
        products = steps @ changes.mT
        curvatures = products.diagonal(dim1=-2, dim2=-1)
        triangle = products.triu() + torch.diag_embed((curvatures == 0).to(products))
        first = torch.linalg.solve_triangular(triangle, steps @ vectors, upper=True)
        scaled = self._scale.view(-1, 1, 1) * (vectors - changes.mT @ first)
        second = torch.linalg.solve_triangular(
            triangle.mT, curvatures.unsqueeze(-1) * first - changes @ scaled, upper=False
        )
        return scaled + steps.mT @ second


def _dot(first: Tensor, second: Tensor) -> Tensor:
    return (first * second).sum(-1)
