"""How often `maxmod` finds exactly the true blocks, how well its model predicts, and how long it takes."""

import argparse
import time

import numpy as np
import torch
from problems import arctangents, design, q2, six_inputs, unit_box
from torch import Tensor

from gpytorch_constraints import Decreasing, Increasing, maxmod


def block_of_three(x: Tensor) -> Tensor:
    return 3 * x[:, 0] * x[:, 3] * x[:, 5] + torch.exp(-3 * x[:, 1]) + torch.sin(2 * x[:, 2] + x[:, 7])


def no_main_effects(x: Tensor) -> Tensor:
    return (x[:, 1] - 0.5) * (x[:, 4] - 0.5)


def wave(x: Tensor) -> Tensor:
    return torch.cos(2 * torch.pi * x[:, 0]) + 4 * no_main_effects(x) - x[:, 2]


def ten_pairs(x: Tensor) -> Tensor:
    return arctangents(x[:, :20])


def pure_noise(x: Tensor) -> Tensor:
    return torch.zeros(len(x))


PAIRS = [[0, 2], [1, 3], [4, 5]]
CASES = [  # function, true blocks, shapes, inputs, rows, noise sd, designs
    (six_inputs, PAIRS, Increasing(), 6, 42, 0, 20),
    (six_inputs, PAIRS, Increasing(), 26, 42, 0, 20),
    (six_inputs, PAIRS, Increasing(), 26, 100, 0.05, 20),
    (block_of_three, [[0, 3, 5], [1], [2, 7]], [Increasing([0, 3, 5]), Decreasing(1)], 12, 120, 0.05, 20),
    (no_main_effects, [[1, 4]], (), 20, 60, 0.02, 20),
    (wave, [[0], [1, 4], [2]], Decreasing(2), 10, 100, 0.1, 20),
    (pure_noise, [], (), 10, 50, 1, 20),
    (six_inputs, PAIRS, Increasing(), 100, 500, 0, 3),
    (ten_pairs, [[i, i + 1] for i in range(0, 20, 2)], Increasing(), 100, 500, 0.01, 2),
    (six_inputs, PAIRS, Increasing(), 26, 1_000_000, 0.3, 1),
]

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--first-seed", type=int, default=100)
    parser.add_argument("--cases", type=int, nargs="+", default=range(len(CASES)))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    for function, blocks, shapes, inputs, rows, sd, count in (CASES[number] for number in arguments.cases):
        found, test_x = [], design(2000, inputs, 0)
        for seed in range(arguments.first_seed, arguments.first_seed + count):
            x, start = design(rows, inputs, seed), time.perf_counter()
            model = maxmod(
                x, function(x) + sd * torch.randn(rows), shapes, domain=unit_box(inputs), progress=False
            ).model
            found.append(
                [model.basis.blocks == blocks, time.perf_counter() - start, q2(model(test_x).mode, function(test_x))]
            )
        exact, seconds, scores = np.transpose(found)
        print(
            f"{function.__name__}, D = {inputs}, n = {rows}, noise {sd}: {int(exact.sum())} of {count} exact, "
            f"median Q2 {np.median(scores):.4f}, {np.median(seconds):.1f} s",
            flush=True,
        )
