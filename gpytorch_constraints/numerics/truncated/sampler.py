"""Draws of a standard normal vector inside walls, by exact Hamiltonian Monte Carlo."""

import functools
import math
from typing import NamedTuple

import torch
from torch import Tensor

from ...errors import ConvergenceError
from ..sequences import derived_seed
from .frame import Frame, find_frame
from .mixing import correlation, is_drifting
from .trajectory import Billiard
from .walls import LeastSlack, Walls

_NEARLY_INDEPENDENT = 0.2  # the autocorrelation that thinning aims for
_TRUSTED = 0.4  # at this autocorrelation, the effective sample size is 3/7 of the draws
_MOST_THINNING = 128
_MOST_WATCHED = 512
_FRAME, _WARM_UP, _DRAWS = range(3)


class _Chain:
    """One Markov step, in the frame's coordinates."""

    def __init__(self, frame: Frame) -> None:
        self.frame, self.billiard = frame, Billiard(frame.walls)
        self._near, self._distant = LeastSlack(frame.walls), LeastSlack(frame.distant)

    def step(self, position: Tensor, generator: torch.Generator) -> Tensor:
        """Given a noisy look at `tether @ z`, the Gaussian is round again, and its trajectories are known exactly."""
        frame = self.frame
        look = position @ frame.tether.mT
        look += torch.empty_like(look, dtype=torch.float32).normal_(generator=generator)
        velocity = torch.empty_like(position, dtype=torch.float32).normal_(generator=generator).to(position)
        end, arrived = self.billiard.travel(position, velocity, frame.pull.unsqueeze(1) + look @ frame.tether)
        accepted = arrived & (self._near(end) > 0) & (self._distant(end) > 0)
        if not arrived.any(-1).all():
            raise ConvergenceError(
                f"No trajectory of the sampler ended within {self.billiard.most_passes:,} bounces. "
                "Use fewer knots, or allow more noise."
            )
        return torch.where(accepted.unsqueeze(-1), end, position)

    def run(self, position: Tensor, count: int, thinning: int, generator: torch.Generator) -> Tensor:
        """`members x count x chains x dim`."""
        history = []
        for _ in range(count):
            for _ in range(thinning):
                position = self.step(position, generator)
            history.append(position)
        return torch.stack(history, 1)


class _Warm(NamedTuple):
    """Chains past their burn-in, and the steps that it takes them to forget the values `watched @ z`."""

    chain: _Chain
    position: Tensor
    thinning: int
    watched: Tensor


class TruncatedNormal:
    """The standard normal distribution, given that it lies inside `walls`. No gradients flow through it.

    Args:
        walls: The polytope, in float64.
        outputs: `members x m x dim`, the linear map on whose values the mixing is judged.
        mode: `members x dim`, the polytope's nearest point to the origin, up to rounding.
        seed: Decides `draws`.
        num_draws: By default 4,096, falling to 1,024 for large problems.
    """

    def __init__(self, walls: Walls, outputs: Tensor, mode: Tensor, *, seed: int, num_draws: int | None = None) -> None:
        self._walls = Walls(*(part.detach() for part in walls))
        self._outputs, self._mode, self._seed = outputs.detach(), mode.detach(), seed
        size = max(walls.rows.shape[1:])
        self._num_draws = (4096 if size <= 400 else 2048 if size <= 1000 else 1024) if num_draws is None else num_draws
        self._draws: Tensor | None = None

    def draws(self) -> Tensor:
        """`members x num_draws x dim`, the same at every call.

        Raises:
            ConvergenceError: If the chains mix too slowly to be trusted.
        """
        if self._draws is None:
            with torch.inference_mode():
                history = self._trusted_history()
            self._draws = self._checked(history, self._num_draws)
        return self._draws

    def sample(self, count: int) -> Tensor:
        """`members x count x dim` fresh and nearly independent draws, which follow `torch.manual_seed`."""
        if count == 0:
            return self._mode.new_empty(len(self._mode), 0, self._mode.shape[-1])
        generator = self._generator(int(torch.randint(2**62, (), device="cpu")))
        with torch.inference_mode():
            chain, position, thinning, _ = self._warm
            rounds = math.ceil(count / position.shape[1])
            order = torch.randperm(position.shape[1], generator=generator, device=position.device)
            history = chain.run(position[:, order[: math.ceil(count / rounds)]], rounds, thinning, generator)
        return self._checked(history, count)

    def _generator(self, *keys: int) -> torch.Generator:
        return torch.Generator(self._mode.device).manual_seed(derived_seed(*keys))

    @functools.cached_property
    def _warm(self) -> _Warm:
        """Lengthen the run until its second half is steady and holds several autocorrelation times."""
        frame = find_frame(self._walls, self._mode, self._generator(self._seed, _FRAME))
        chain, generator = _Chain(frame), self._generator(self._seed, _WARM_UP)
        members, dim = self._mode.shape
        watched = self._outputs[:, :: 1 + self._outputs.shape[1] // _MOST_WATCHED] @ frame.basis
        entries = 2**16 if self._mode.is_cpu else 2**22  # per temporary: within a core's cache, or enough for a GPU
        chains = min(max(entries // (members * max(len(frame.walls.bound), dim // 4)), 32), 512)
        position = self._mode.new_zeros(members, chains, dim)
        history, steps = _values(position.unsqueeze(1), watched), 0
        while steps < 4 * _MOST_THINNING:
            more = chain.run(position, max(6 - steps, 2, steps // 3), 1, generator)
            position, steps = more[:, -1].clone(), steps + more.shape[1]
            history = torch.cat([history, _values(more, watched)], 1)[:, -(steps // 2 + 1) :]
            if not is_drifting(history):
                for lag in sorted({round(1.3**power) for power in range(20)}):
                    if lag <= steps // 3 and correlation(history, lag) < _NEARLY_INDEPENDENT:
                        return _Warm(chain, position, lag, watched)
        raise _too_slow()

    def _trusted_history(self) -> Tensor:
        chain, position, thinning, watched = self._warm
        generator, rounds = self._generator(self._seed, _DRAWS), math.ceil(self._num_draws / position.shape[1])
        while thinning <= 2 * _MOST_THINNING:
            history = chain.run(position, rounds, thinning, generator)
            if correlation(_values(torch.cat([position.unsqueeze(1), history], 1), watched), 1) < _TRUSTED:
                return history
            position, thinning = history[:, -1], 2 * thinning
        raise _too_slow()

    def _checked(self, history: Tensor, count: int) -> Tensor:
        """The first `count` draws in the caller's coordinates, as tensors that may enter a graph."""
        frame = self._warm.chain.frame
        with torch.inference_mode(False), torch.no_grad():
            points = torch.baddbmm(frame.origin.unsqueeze(1), history.flatten(1, 2)[:, :count], frame.basis.mT)
            if not (LeastSlack(self._walls)(points) >= -self._walls.tolerance).all():
                raise ConvergenceError("Rounding took a draw outside the constraints by more than their tolerance.")
        return points


def _values(history: Tensor, watched: Tensor) -> Tensor:
    """The watched values, and the squared distance from the start, which is the last to settle."""
    values = (history.flatten(1, 2) @ watched.mT).unflatten(1, history.shape[1:3])
    return torch.cat([values, history.square().sum(-1, keepdim=True)], -1)


def _too_slow() -> ConvergenceError:
    return ConvergenceError(
        f"The sampler's chains are still correlated after {_MOST_THINNING} trajectories, so its draws cannot be "
        "trusted. Use fewer knots, or allow more noise."
    )
