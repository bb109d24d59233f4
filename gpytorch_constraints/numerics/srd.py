"""The probability that a Gaussian vector lies in a box, by spherical-radial decomposition (SRD).

Write the vector as `mean + r * root @ v`, with `v` uniform on the sphere and `r` chi-distributed. Each limit is a wall
`a'(r v) <= margin`. Along one ray the walls leave an interval of `r`, whose mass is known in closed form, so only `v`
is sampled. With `t = a'v / margin`, a ray meets the wall at `r = 1 / t`: it leaves there if the mean is inside that
wall, and enters there if the mean is outside.
"""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..inputs import as_integer, as_tensor, broadcast_shape, check_ordered, common_dtype
from .chi import ChiTail
from .sequences import normal_directions

# A wall this many standard deviations away is crossed with probability 4e-11.
NEGLIGIBLE_DISTANCE = 6.5
# A mean this near to a wall takes its gradient from both sides, this far away; both in standard deviations.
GRAZING_DISTANCE, GRAZING_SHIFT = 1e-3, 0.08

FIRST_COUNT = 2048
MAX_COUNT = 2**18
_ERROR_BLOCKS = 16
_CPU_ENTRIES, _GPU_ENTRIES = 2**18, 2**25  # per temporary: small enough for a core's cache, or large enough for a GPU


class Estimate(NamedTuple):
    value: Tensor
    num_directions: Tensor


def srd_probability(
    mean: Any, root: Any, lower: Any = None, upper: Any = None, *, num_directions: int | None = None, seed: int = 0
) -> Tensor:
    """`P(lower <= mean + root @ w <= upper)` for standard normal `w`, in every row at once.

    First derivatives flow to `mean`, `root`, `lower` and `upper`. The mean may lie outside the limits. The estimate
    converges fastest when the root has few columns, in falling order of importance, as `lanczos_root` gives them.

    Args:
        mean: `... x q`.
        root: `... x q x k`, with `root @ root.mT` the covariance. Rows and columns of zeros are fine.
        lower: A number or `... x q`. None and `-inf` mean no limit.
        upper: Likewise, with `inf`.
        num_directions: How many lines to sample; each is two rays. By default the count doubles from 2,048 until the
            standard error is below 0.0007, or 0.0014 for probabilities under 0.88.
        seed: The same seed gives the same directions.

    Returns:
        The probabilities, with the broadcast batch shape.

    Example:
        >>> round(srd_probability(torch.zeros(2), torch.eye(2), upper=1.0).item(), 2)  # Phi(1) squared
        0.71
    """
    mean, root, dtype = as_gaussian(mean, root)
    limits = {
        name: as_tensor(limit, name, allow_infinite=True).to(mean)
        for name, limit in (("lower", lower), ("upper", upper))
        if limit is not None
    }
    shape = broadcast_shape(mean=mean.shape, root_rows=root.shape[:-1], **{k: v.shape for k, v in limits.items()})
    if shape[-1] != mean.shape[-1]:
        raise ValueError(f"The limits have {shape[-1]} entries but the mean has 1; expected one limit per entry.")
    if len(limits) == 2:
        check_ordered(limits["lower"], limits["upper"], "srd_probability")
    if num_directions is not None:
        num_directions = as_integer(num_directions, "num_directions", 1)
    estimate = box_probability(
        mean.expand(shape), root, limits.get("lower"), limits.get("upper"), num_directions, as_integer(seed, "seed")
    )
    return estimate.value.to(dtype)


def as_gaussian(mean: Any, root: Any) -> tuple[Tensor, Tensor, torch.dtype]:
    """A checked mean and root in float64 on one device, and the dtype that results take."""
    given = [item for item in (mean, root) if isinstance(item, Tensor) and item.is_floating_point()]
    mean, root = torch.atleast_1d(as_tensor(mean, "mean")), as_tensor(root, "root")
    if root.ndim < 2 or root.shape[-2] != mean.shape[-1]:
        raise ValueError(
            f"mean has shape {tuple(mean.shape)} and root has shape {tuple(root.shape)}; expected ... x q and "
            "... x q x k, with one row of the root per entry of the mean."
        )
    given = given or [mean, root]
    dtype, device = common_dtype(*given), given[0].device
    return mean.to(device, torch.float64), root.to(device, torch.float64), dtype


def box_probability(
    mean: Tensor, root: Tensor, lower: Tensor | None, upper: Tensor | None, count: int | Tensor | None, seed: int
) -> Estimate:
    """`srd_probability` for checked float64 input. `mean` has the full batch shape, and `count` may have it too."""
    batch_shape, members = mean.shape[:-1], mean.shape[:-1].numel()
    if root.numel() == 0:  # a row or column of zeros changes nothing, and spares the code below its empty cases
        root = torch.nn.functional.pad(root, (0, 1))
        if mean.numel() == 0:
            return Estimate(mean.sum(-1) + 1, mean.new_zeros(batch_shape, dtype=torch.long))
    root = root.expand(*mean.shape, -1).reshape(members, *root.shape[-2:])
    if lower is not None and upper is not None:
        normals, margin = torch.cat([-root, root], -2), torch.cat([mean - lower, upper - mean], -1)
    elif lower is not None:
        normals, margin = -root, mean - lower
    else:
        normals, margin = root, (math.inf if upper is None else upper) - mean
    if isinstance(count, Tensor):
        count = count.reshape(members)
    value, counts = _WallProbability.apply(normals, margin.reshape(members, -1), count, seed)
    return Estimate(value.view(batch_shape), counts.view(batch_shape))


class _WallProbability(torch.autograd.Function):
    """`P(normals @ w <= margin)`. The gradient is summed beside the value, so memory does not grow with the rays."""

    @staticmethod
    def forward(ctx: Any, normals: Tensor, margin: Tensor, count: int | Tensor | None, seed: int) -> tuple[Tensor, ...]:
        wants_gradient = any(ctx.needs_input_grad)
        sd = torch.linalg.vector_norm(normals, dim=-1)
        value, counts, gradients = _integrate(normals, margin, sd, count, seed, wants_gradient)
        if wants_gradient:
            # When the mean lies on a wall, moving the wall changes only the rays that graze it, and a finite sample
            # has none. The gradient is continuous, so take it from both sides.
            grazed = margin.abs() < GRAZING_DISTANCE * sd
            if (some := grazed.any(-1) & (value > 0)).any():
                shift, more = (
                    (GRAZING_SHIFT * sd * grazed)[some],
                    counts[some].clamp_min(2**15) if count is None else counts[some],
                )
                sides = [
                    _integrate(normals[some], margin[some] + s, sd[some], more, seed, True)[2] for s in (shift, -shift)
                ]
                for own, first, second in zip(gradients, *sides, strict=True):
                    own[some] = (first + second) / 2
            ctx.save_for_backward(*gradients)
        ctx.mark_non_differentiable(counts)
        return value, counts

    @staticmethod
    @once_differentiable
    def backward(ctx: Any, upstream: Tensor, _: Tensor) -> tuple[Tensor | None, ...]:
        by_normals, by_margin = ctx.saved_tensors
        return upstream[:, None, None] * by_normals, upstream[:, None] * by_margin, None, None


def _integrate(
    normals: Tensor, margin: Tensor, sd: Tensor, count: int | Tensor | None, seed: int, wants_gradient: bool
) -> tuple[Tensor, Tensor, tuple[Tensor, ...]]:
    members = len(normals)
    possible = (margin >= -38 * sd).all(-1)  # beyond that, or without variance, a missed limit is certain
    near = (margin < NEGLIGIBLE_DISTANCE * sd) & possible.unsqueeze(-1)
    inverse_margin = torch.where(near, 1 / torch.where(margin.abs() > 1e-12 * sd, margin, 1e-12 * sd), 0.0)
    scaled = normals * inverse_margin.unsqueeze(-1)
    # Columns of zeros, as in a batch of mixed rank, are no dimensions of the sphere.
    live = (normals.abs().amax(-2) > 0).to(normals)
    counts = torch.as_tensor(FIRST_COUNT if count is None else count, device=margin.device).expand(members).clone()
    by_scaled = torch.zeros_like(scaled) if wants_gradient else None
    mass = margin.new_zeros(members, 0)
    # In stages, so that members that have had their directions cost nothing more.
    while len(running := (counts > (done := mass.shape[-1])).nonzero().squeeze(-1)):
        lines, own = range(done, int(counts[running].min())), slice(None) if len(running) == members else running
        found, gradient = _sweep(scaled[own], inverse_margin[own], live[own], lines, seed, wants_gradient)
        mass = torch.nn.functional.pad(mass, (0, len(lines)))
        mass[own, done:] = found
        if by_scaled is not None:
            by_scaled[own] += gradient
        if count is None and lines.stop < MAX_COUNT:
            counts[own] *= 1 + is_imprecise(mass[own])

    value = mass.sum(-1) / counts * possible
    if by_scaled is None:
        return value, counts, ()
    by_normals = by_scaled * (inverse_margin / (2 * counts.unsqueeze(-1))).unsqueeze(-1)
    return value, counts, (by_normals, -(by_normals * scaled).sum(-1))


def _sweep(
    scaled: Tensor, inverse_margin: Tensor, live: Tensor, lines: range, seed: int, wants_gradient: bool
) -> tuple[Tensor, Tensor]:
    """Each member's mass on these lines, and if wanted the gradient of twice its total in the scaled normals."""
    members, _, rank = scaled.shape
    tail = ChiTail(live.sum(-1).clamp_min(1).view(-1, 1, 1) / 2)
    exits, entries = _Walls(scaled, inverse_margin > 0), _Walls(scaled, inverse_margin < 0)
    entries_at_once = _CPU_ENTRIES // 2 if scaled.is_cpu else _GPU_ENTRIES
    chunk = 2 ** max(5, (entries_at_once // (members * rank)).bit_length())
    pieces, done, gradient = [], lines.start, scaled.new_zeros(scaled.shape if wants_gradient else 0)
    while done < lines.stop:
        offset = done % FIRST_COUNT
        size = min(chunk, lines.stop - done, FIRST_COUNT - offset)
        directions = normal_directions(FIRST_COUNT, rank, seed, done - offset, scaled.device)[offset : offset + size]
        half_square_length = (live @ directions.square().T).unsqueeze(1) / 2
        leaving = exits.cross(directions, half_square_length, tail, first=True)
        entering = entries.cross(directions, half_square_length, tail, first=False)
        mass = (entering.mass_beyond - leaving.mass_beyond).expand(members, 2, size)
        counted = mass > 0
        pieces.append((mass * counted).mean(1))
        if wants_gradient:
            leaving.add_gradient(gradient, -1.0 * counted, directions)
            entering.add_gradient(gradient, counted, directions)
        done += size
    return torch.cat(pieces, -1), gradient


def is_imprecise(mass: Tensor) -> Tensor:
    """Judge the error from consecutive blocks. The whole Sobol sequence is more even, so this errs on the safe side."""
    spread, value = torch.std_mean(mass.view(len(mass), _ERROR_BLOCKS, -1).mean(-1), -1)
    allowed = torch.where(value < 0.88, 1.4e-3, (0.05 * (1 - value)).clamp(2e-5, 7e-4))
    return spread > allowed * math.sqrt(_ERROR_BLOCKS)


class _Crossing(NamedTuple):
    """Where the rays cross the walls that decide them. Tensors are `members x 2 x lines`: forward, then backward."""

    mass_beyond: Tensor
    wall: Tensor | None = None
    geometry: tuple[Tensor, ...] = ()

    def add_gradient(self, total: Tensor, weight: Tensor, directions: Tensor) -> None:
        """Add the derivative of `(weight * mass_beyond).sum()` in the scaled normals to `total`."""
        if self.wall is not None:
            t, s, half_dof, hit = self.geometry
            # With s = r^2 / 2 and a = dof / 2:  d mass / d t = 2 s^a exp(-s) / (Gamma(a) t).
            exponent = (half_dof * s.log() - s - half_dof.lgamma()).clamp_min(-600)  # subnormal results are slow
            rate = torch.where(hit, 2 * exponent.exp() / t, 0.0) * weight
            terms = rate.unsqueeze(-1) * directions
            total.view(-1, total.shape[-1]).index_add_(0, self.wall.view(-1), terms.view(-1, terms.shape[-1]))


class _Walls:
    """Each member's chosen walls, packed to the front. A member with fewer repeats its first."""

    def __init__(self, scaled: Tensor, chosen: Tensor) -> None:
        members, rows, rank = scaled.shape
        number = chosen.sum(-1, keepdim=True)
        self.width = int(number.max())
        self.present = (number > 0).unsqueeze(-1)
        if self.width:
            order = chosen.argsort(dim=-1, descending=True, stable=True)[:, : self.width]
            order = torch.where(chosen.gather(-1, order), order, order[:, :1])
            self.index = order + rows * torch.arange(members, device=order.device).unsqueeze(-1)
            self.scaled = scaled.reshape(-1, rank)
            self.single = self.scaled[self.index].float().mT.contiguous().squeeze(0)

    def cross(self, directions: Tensor, half_square_length: Tensor, tail: ChiTail, *, first: bool) -> _Crossing:
        """The first wall on each ray (where it leaves), or the last (where it has entered them all)."""
        without_walls = 0.0 if first else 1.0
        if not self.width:
            return _Crossing(tail.half_dof.new_full((1, 1, 1), without_walls))
        extremes = self._extremes(directions.float())
        wall = self.index.gather(-1, (extremes if first else extremes.flip(1)).flatten(1)).view_as(extremes)
        t = (self.scaled.index_select(0, wall.view(-1)).view(*wall.shape, -1) * directions).sum(-1)
        hit = torch.stack([t[:, 0] > 0, t[:, 1] < 0], 1) & self.present
        s = (half_square_length / t.square()).clamp(1e-300, 1e6)
        mass = torch.where(self.present, tail(s) * hit, without_walls)
        return _Crossing(mass, wall, (t, s, tail.half_dof, hit))

    def _extremes(self, directions: Tensor) -> Tensor:
        """The walls with the largest and the smallest `t` on each line. Single precision is enough to find them."""
        on_cpu = directions.device.type == "cpu"
        entries = _CPU_ENTRIES if on_cpu else _GPU_ENTRIES
        found = []
        for part in directions.split(max(32, entries // self.index.numel())):
            t = (part @ self.single).view(-1, len(part), self.width)
            if on_cpu:  # NumPy's search is vectorised, and several times faster
                pair = [torch.from_numpy(t.numpy().argmax(-1)), torch.from_numpy(t.numpy().argmin(-1))]
            else:
                pair = [t.argmax(-1), t.argmin(-1)]
            found.append(torch.stack(pair, 1))
        return torch.cat(found, -1)
