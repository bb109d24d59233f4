"""Everything that follows from one prior, one set of data and one set of limits. Each part is computed once."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..errors import NonFiniteError
from ..evaluation import cacheable
from ..numerics.derivatives import first_order
from ..numerics.qp.layer import QPLayer
from ..numerics.truncated.sampler import TruncatedNormal
from ..numerics.truncated.walls import Walls
from .conditioning import Conditioned
from .data import Observations
from .mode import solve_mode
from .prior import Prior
from .rows import Rows

_TOLERANCE = 1e-10  # how far a draw may break a shape, as a share of the targets' spread


class Problem(NamedTuple):
    """The tensors are computed afresh or cached by the data, so nothing writes to them."""

    prior: Prior
    observations: Observations
    rows: Rows
    limits: Tensor

    def tensors(self) -> list[Tensor]:
        return [self.prior.mean, *self.observations[:3], self.limits, *self.prior.tensors()]

    def with_tensors(self, tensors: Sequence[Tensor]) -> "Problem":
        mean, features, targets, noise, limits, *factors = tensors
        prior = self.prior.with_tensors(factors)._replace(mean=mean)
        return Problem(prior, Observations(features, targets, noise), self.rows, limits)


class Solution:
    """It keeps a graph of its own, from copies of the problem's tensors to the mode. Each prediction is joined to that
    graph by `mode_for`, so one solve serves any number of backward passes.
    """

    def __init__(
        self,
        problem: Problem,
        scale: Tensor,
        earlier: Sequence["Solution"],
        *,
        solver: str,
        seed: int,
        num_draws: int | None,
    ) -> None:
        self._scale, self.seed, self._num_draws = scale, seed, num_draws
        self._leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in problem.tensors()]
        self.problem = prior, observations, rows, limits = problem.with_tensors(self._leaves)
        if not prior.mean.isfinite().all() or not (observations.noise > 0).all():
            raise NonFiniteError("The model's mean is not finite, or its noise is not positive. Check its parameters.")
        self._gaussian = Conditioned(prior, observations)
        self.mode = solve_mode(self._gaussian, rows, limits, QPLayer(solver=solver))
        # One without a graph gives way to one with a graph, but its draws still hold.
        self._draws: Tensor | None = next((other._draws for other in earlier if other._has_values_of(problem)), None)

    def _has_values_of(self, problem: Problem) -> bool:
        tensors = problem.tensors()
        is_alike = problem.rows is self.problem.rows and len(tensors) == len(self._leaves)
        return is_alike and all(map(_is_equal, self._leaves, tensors))

    def serves(self, problem: Problem) -> bool:
        pairs = zip(self._leaves, problem.tensors(), strict=True)
        return self._has_values_of(problem) and all(leaf.requires_grad or not own.requires_grad for leaf, own in pairs)

    def mode_for(self, problem: Problem) -> Tensor:
        """The mode's coefficients, differentiable in the tensors of a problem that this solution serves."""
        return _Join.apply(self, *problem.tensors())

    def conflict(self) -> Tensor:
        """How far the log density of the unconstrained posterior falls from its mean to the mode."""
        _, whitened, in_prior = self.mode
        return (self._gaussian.whiten(whitened) if in_prior else whitened).square().sum(-1) / 2

    def gradients(self, upstream: Tensor, wanted: Sequence[bool]) -> list[Tensor | None]:
        leaves = [leaf for leaf, needed in zip(self._leaves, wanted, strict=True) if needed]
        found = iter(
            torch.autograd.grad(self.mode.coefficients, leaves, upstream, retain_graph=True, allow_unused=True)
        )
        return [next(found) if needed else None for needed in wanted]

    @functools.cached_property
    def fixed_gaussian(self) -> Conditioned:
        """The unconstrained posterior, without a graph."""
        if not self.mode.coefficients.requires_grad:
            return self._gaussian
        with cacheable():
            return Conditioned(*self.problem.with_tensors([leaf.detach() for leaf in self._leaves])[:2])

    @functools.cached_property
    def _sampler(self) -> TruncatedNormal:
        gaussian, rows, (_, whitened, in_prior) = self.fixed_gaussian, self.problem.rows, self.mode
        matrix, limits = rows.in_coordinates(gaussian.mean, gaussian.root, self.problem.limits)
        walls = Walls(
            self._flat(matrix, 2),
            self._flat(limits, 1),
            self._flat(_TOLERANCE * self._scale.unsqueeze(-1), 1),
            rows.bound,
            rows.owner.clamp_min(0),
        )
        mode = self._flat(gaussian.whiten(whitened) if in_prior else whitened, 1)
        return TruncatedNormal(walls, self._flat(gaussian.root, 2), mode, seed=self.seed, num_draws=self._num_draws)

    def _flat(self, tensor: Tensor, ndim: int) -> Tensor:
        batch_shape, shape = self.mode.coefficients.shape[:-1], tensor.shape[-ndim:]
        return tensor.detach().expand(batch_shape + shape).reshape(batch_shape.numel(), *shape)

    def _coefficients(self, u: Tensor) -> Tensor:
        gaussian = self.fixed_gaussian
        return gaussian.mean.unsqueeze(-2) + u.view(self.mode.coefficients.shape[:-1] + u.shape[-2:]) @ gaussian.root.mT

    def draws(self) -> Tensor:
        """`... x N x M` coefficients, which depend on the seed alone."""
        if self._draws is None:
            with cacheable(), torch.no_grad():
                self._draws = self._coefficients(self._sampler.draws())
        return self._draws

    @functools.cached_property
    def root_of_draws(self) -> Tensor:
        """A root of their covariance, with at most M columns."""
        with cacheable():
            draws = self.draws()
            return torch.linalg.qr(draws - draws.mean(-2, keepdim=True), mode="r").R.mT / (draws.shape[-2] - 1) ** 0.5

    def sample(self, count: int) -> Tensor:
        """`... x count x M` fresh coefficients."""
        with cacheable(), torch.no_grad():
            if len(self.problem.rows):
                return self._coefficients(self._sampler.sample(count))
            mode = self.mode.coefficients
            return self._coefficients(mode.new_empty(mode.shape[:-1].numel(), count, mode.shape[-1]).normal_())


class _Join(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, solution: Solution, *tensors: Tensor) -> Tensor:
        ctx.solution = solution
        ctx.save_for_backward(*tensors)
        return solution.mode.coefficients.detach().clone()

    @staticmethod
    @first_order
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *ctx.solution.gradients(upstream, ctx.needs_input_grad[1:])


def _is_equal(first: Tensor, second: Tensor) -> bool:
    return first.shape == second.shape and (first.data_ptr() == second.data_ptr() or torch.equal(first, second))
