"""The time and quality of corrections in one input, each checked by plain draws on 2,000 points.

With a folder that holds menarche.csv and sp500_calls.csv, it also corrects fits to those data.
"""

import argparse
import csv
import functools
from pathlib import Path
from typing import Any

import gpytorch
import torch
from timing import median_seconds
from torch import Tensor
from training import GP

from gpytorch_constraints import (
    Bounded,
    ChanceConstraint,
    Convex,
    Decreasing,
    Increasing,
    correct_mean,
    correct_posterior,
    fit_mll,
)

CHECKS = {
    Bounded: lambda f, shape: (f >= shape.lower) & (f <= (shape.upper or torch.inf)),
    Increasing: lambda f, _: f.diff() >= 0,
    Decreasing: lambda f, _: f.diff() <= 0,
    Convex: lambda f, _: f.diff(n=2) >= 0,
}


def fitted(model: GP) -> GP:
    fit_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model), progress=False)
    return model


def report(name: str, correct: Any, model: GP, chance: ChanceConstraint, x: Tensor, y: Tensor) -> None:
    """The error is that of the corrected mean against `y` at `x`."""
    (seconds,), corrected = median_seconds(lambda: correct(model, chance), budget=1), correct(model, chance)
    posterior, shapes, hits = corrected(torch.linspace(*chance.domain[:, 0], 2000)), chance.shape_constraints, 0
    for _ in range(10):
        draws = posterior.sample(torch.Size([4000]))
        hits += int(torch.cat([CHECKS[type(shape)](draws, shape) for shape in shapes], -1).all(-1).sum())
    error = (corrected(x).mean - y).square().mean().sqrt()
    print(
        f"{name:<34}{correct.__name__:<19}{chance.level:>6}{seconds:9.2f}{hits / 40_000:9.4f}"
        f"{corrected.kl_divergence:11.4g}{error:9.4f}"
    )


def paper_example() -> None:
    x, fine = torch.tensor([0, 0.2, 0.4, 0.5, 0.6, 0.8, 1]), torch.linspace(0, 1, 1001)
    truth = 1 / (1 + (10 * fine) ** 4) + 0.5 * torch.exp(-100 * (fine - 0.5) ** 2)
    model = GP(x, truth[(1000 * x).round().long()], gpytorch.kernels.RBFKernel)
    model.likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full_like(x, 0.01**2))
    model.mean_module = gpytorch.means.ZeroMean()
    fitted(model)
    for correct, level in ((correct_mean, 0.7), (correct_mean, 0.95), (correct_posterior, 0.95)):
        chance = ChanceConstraint(Bounded(lower=-0.05), (0, 1), level=level)
        report("seven values, above -0.05, RBF", correct, model, chance, fine, truth)


def sigmoid() -> None:
    x = torch.rand(100)
    model = fitted(GP(x, torch.sigmoid(10 * x - 5) + 0.05 * torch.randn(100), gpytorch.kernels.MaternKernel))
    for correct in (correct_mean, correct_posterior):
        chance = ChanceConstraint(Increasing(), (0, 1))
        report("sigmoid, increasing, Matern 5/2", correct, model, chance, x, torch.sigmoid(10 * x - 5))


def rough() -> None:
    """The derivative that the shape limits is nowhere smooth, so the search runs until its rows give out."""
    x = torch.rand(40)
    for name, nu, shape, truth in (
        ("sigmoid, increasing, Matern 3/2", 1.5, Increasing(), torch.sigmoid(10 * x - 5)),
        ("parabola, convex, Matern 5/2", 2.5, Convex(), (x - 0.4).square()),
    ):
        model = GP(x, truth + 0.03 * torch.randn(40), functools.partial(gpytorch.kernels.MaternKernel, nu))
        report(name, correct_posterior, fitted(model), ChanceConstraint(shape, (0, 1)), x, truth)


def real_data(folder: Path) -> None:
    kernels = gpytorch.kernels
    for name, file, columns, kernel, shapes in (
        ("menarche, Matern 5/2", "menarche", ("age", "share"), kernels.MaternKernel, [Increasing(), Bounded(0, 1)]),
        ("option prices, RBF", "sp500_calls", ("strike", "mid"), kernels.RBFKernel, [Decreasing(), Convex()]),
    ):
        rows = csv.DictReader((folder / f"{file}.csv").read_text().splitlines())
        x, y = torch.tensor([[float(row[column]) for column in columns] for row in rows]).T
        report(name, correct_posterior, fitted(GP(x, y, kernel)), ChanceConstraint(shapes, (x.min(), x.max())), x, y)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, nargs="?")
    parser.add_argument("--rough", action="store_true", help="add kernels that are barely smooth enough")
    arguments = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    print(f"{'':<53}{'level':>6}{'seconds':>9}{'draws':>9}{'KL':>11}{'RMSE':>9}")
    paper_example()
    sigmoid()
    if arguments.folder is not None:
        real_data(arguments.folder)
    if arguments.rough:
        rough()
