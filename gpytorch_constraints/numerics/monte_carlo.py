"""Plain Monte Carlo for a batch of Gaussian vectors below limits. It shares no code with the SRD that it checks."""

import torch
from torch import Tensor

from .columns import submatrix
from .sequences import derived_seed
from .walls import as_draws, as_walls, guarding_limits, largest_excess, wanted_excesses

_DRAWS_AT_ONCE = 2**14
_GUARDS, _GUARD_COLUMNS = 64, 16
_FEW_WALLS = 128
_COMMON_COLUMNS = 256
_CERTAIN = 6.0  # standard deviations that a normal exceeds with probability 1e-9


def count_below(root: Tensor, limit: Tensor, num_samples: int, seed: int) -> Tensor:
    """How many of `num_samples` draws have `root @ w <= limit` in every row, for a `members x rows x k` root.

    The root's rows have unit length, and its first columns matter most. All members see the same draws, and up to
    256 columns they are the draws that each would see alone.
    """
    sieve = _Sieve(root, limit) if root.shape[1] > _FEW_WALLS else None
    walls, count = as_walls(root, limit), limit.new_zeros(len(root), dtype=torch.long)
    for done in range(0, num_samples, _DRAWS_AT_ONCE):
        generator = torch.Generator(root.device).manual_seed(derived_seed(seed, done))
        shape = (min(root.shape[-1], _COMMON_COLUMNS), _DRAWS_AT_ONCE)
        draws = _normals(shape, generator).T[: num_samples - done]
        if sieve is None:
            excess = largest_excess(walls, as_draws(_widened(draws, root.shape[-1], generator)))
            count += excess.le_(0).sum(-1).long()
        else:
            count += sieve.count(draws, generator)
    return count


class _Sieve:
    """A few rows settle most draws, and the first columns most of the rest. So few draws meet the whole root."""

    def __init__(self, root: Tensor, limit: Tensor) -> None:
        rank = root.shape[-1]
        beyond = torch.nn.functional.pad(root.float().square().flip(-1).cumsum(-1).flip(-1).sqrt(), (0, 1))
        widths = (beyond.amax((0, 1)) > root.new_tensor([[0.1], [0.01], [0.0]])).sum(-1).clamp_min(1).unique().tolist()
        doubts = [_CERTAIN * beyond[..., width] for width in widths]
        self._stages = [
            (as_walls(root[..., :width], limit - doubt), 2 * doubt.amax(-1, keepdim=True))
            for width, doubt in zip(widths, doubts, strict=True)
        ]
        # The guards are spread over the rows by their risk. The first columns fix a few more rows exactly.
        width, finite = min(rank, _GUARD_COLUMNS), limit.isfinite()
        places = torch.arange(_GUARDS, device=root.device) * finite.sum(-1, keepdim=True) // _GUARDS
        rows = limit.argsort(-1).gather(-1, places)
        if rank > width:
            rows = torch.cat([rows, beyond[..., width].where(finite, 2.0).topk(width, largest=False).indices], -1)
        guards = submatrix(root[..., :width], rows)
        self._inner = as_walls(guards, guarding_limits(guards, root[..., :width], limit, _CERTAIN))
        self._outer = as_walls(guards, (limit + _CERTAIN * beyond[..., width]).gather(-1, rows))

    def count(self, draws: Tensor, generator: torch.Generator) -> Tensor:
        first = as_draws(draws[:, : self._inner.shape[-1] - 1])
        is_open = largest_excess(self._inner, first) > 0
        count = (~is_open).sum(-1)
        is_open &= _excess_where(self._outer, first, is_open) <= 0
        for walls, doubt in self._stages:
            needed = is_open.any(0).nonzero().squeeze(-1)
            if not len(needed):
                break
            width = walls.shape[-1] - 1
            draws, is_open = _widened(draws[needed], width, generator), is_open[:, needed]
            excess = _excess_where(walls, as_draws(draws[:, :width]), is_open)
            count += (is_open & (excess <= 0)).sum(-1)
            is_open &= (excess > 0) & (excess <= doubt)
        return count


def _excess_where(walls: Tensor, draws: Tensor, wanted: Tensor) -> Tensor:
    largest = walls.new_zeros(len(walls), len(draws) + 1)
    for members, numbers, excess in wanted_excesses(walls, draws, wanted):
        largest[members].scatter_(-1, numbers + 1, excess.amax(1))
    return largest[:, 1:]


def _widened(draws: Tensor, width: int, generator: torch.Generator) -> Tensor:
    missing = width - draws.shape[-1]
    return torch.cat([draws, _normals((len(draws), missing), generator)], -1) if missing > 0 else draws


def _normals(shape: tuple[int, int], generator: torch.Generator) -> Tensor:
    return torch.randn(shape, generator=generator, dtype=torch.float32, device=generator.device)
