"""Seeded Sobol and normal sequences that leave the global generators alone.

A prefix of a sequence does not depend on how much of it is asked for. That is what lets a batch of mixed rank equal
its members run one by one. The cached tensors are shared, so callers must not write to them.
"""

import functools

import numpy as np
import torch
from torch import Tensor
from torch.quasirandom import SobolEngine

_CELLS = 2**SobolEngine.MAXBIT


def sobol_points(count: int, dimension: int, seed: int, start: int = 0) -> Tensor:
    """`count x dimension` Sobol points under a random digital shift, strictly inside the unit cube, on the CPU."""
    with torch.device("cpu"):
        engine = SobolEngine(dimension)
        if start:
            engine.fast_forward(start)
        cells = engine.draw(count, dtype=torch.float64).mul_(_CELLS).long()
    shift = torch.from_numpy(np.random.default_rng(seed).integers(_CELLS, size=dimension))
    return cells.bitwise_xor_(shift).double().add_(0.5).div_(_CELLS)


@functools.lru_cache(maxsize=32)
def normal_directions(count: int, dimension: int, seed: int, start: int, device: torch.device) -> Tensor:
    """`count x dimension` quasi-random normal vectors, for use as lines through the origin."""
    points = sobol_points(count, dimension, seed, start)
    # A line is its own mirror image, so half of the sphere covers them all, twice as densely.
    points[:, 0].add_(1).div_(2)
    return torch.special.ndtri(points).to(device)


@functools.lru_cache(maxsize=64)
def fixed_normals(size: int, count: int, stream: int, device: torch.device) -> Tensor:
    """`size x count` pseudo-random normals, the same at every call."""
    with torch.inference_mode(False):  # the cached tensor may enter a graph later
        return torch.from_numpy(np.random.default_rng(stream).standard_normal((count, size))).T.to(device)


def random_signs(count: int, seed: int) -> Tensor:
    return torch.from_numpy(np.random.default_rng(seed).choice([-1.0, 1.0], count))


def derived_seed(*keys: int) -> int:
    """A seed for the independent stream that the keys name."""
    return int(np.random.SeedSequence(keys).generate_state(1)[0])
