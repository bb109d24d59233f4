"""Plain Monte Carlo for a Gaussian vector below limits. It shares no code with the estimate that it checks."""

import torch
from torch import Tensor

_ENTRIES = 2**19
_SCREEN = 16
_SHARED_DRAWS = 1024
_CERTAIN = 6.0  # standard deviations that a normal exceeds with probability 1e-9


def count_below(root: Tensor, limit: Tensor, num_samples: int, generator: torch.Generator) -> Tensor:
    """How many of `num_samples` draws have `root @ w <= limit` in every row. The root's rows have unit length.

    The first columns settle most draws, so the later entries of `w` are drawn only where they could change the verdict.
    """
    remaining = torch.nn.functional.pad(root.square().flip(-1).cumsum(-1).flip(-1).sqrt(), (0, 1))
    widths = sorted({int((remaining.amax(0) > sd).sum()) for sd in (0.1, 0.01, 0.0)} - {0})
    # A few columns fix a few rows exactly, and those alone reject most draws when the probability is small.
    screen = min(_SCREEN, widths[0])
    fixed = remaining[:, screen] == 0
    root = root.float().T.contiguous()
    size = max(256, _ENTRIES // len(limit)) * (1 if root.device.type == "cpu" else 64)
    count = limit.new_zeros((), dtype=torch.long)

    def normals(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, dtype=root.dtype, device=root.device)

    for done in range(0, num_samples, 64 * size):
        draws = normals(min(64 * size, num_samples - done), screen)
        draws = draws[(draws @ root[:screen, fixed] <= limit[fixed]).all(-1)]
        for width in widths:
            draws = torch.cat([draws, normals(len(draws), width - draws.shape[1])], -1)
            doubt = _CERTAIN * remaining[:, width]
            offset = (doubt - limit).float()
            excess = torch.cat([torch.addmm(offset, part, root[:width]).amax(-1) for part in draws.split(size)])
            count += (excess <= 0).sum()
            draws = draws[(excess > 0) & (excess <= 2 * doubt.max())]
    return count


def count_below_together(root: Tensor, limit: Tensor, num_samples: int, generator: torch.Generator) -> Tensor:
    """`count_below` for a `members x rows x k` batch of small roots. All members see the same draws."""
    members, rows, rank = root.shape
    walls = torch.cat([root, -limit.clamp(-1e30, 1e30).unsqueeze(-1)], -1).float()
    group = max(1, (_ENTRIES // 4 if root.is_cpu else 256 * _ENTRIES) // (rows * _SHARED_DRAWS))
    count = limit.new_zeros(members, dtype=torch.long)
    for done in range(0, num_samples, _SHARED_DRAWS):
        size = min(_SHARED_DRAWS, num_samples - done)
        draws = torch.randn(rank + 1, size, generator=generator, dtype=walls.dtype, device=walls.device)
        draws[-1] = 1
        excess = [(part.flatten(0, 1) @ draws).view(-1, rows, size).amax(1) for part in walls.split(group)]
        count += torch.cat(excess).le_(0).sum(-1).long()
    return count
