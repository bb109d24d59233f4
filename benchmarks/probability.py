"""Time to a probability and its gradients, root included, at a standard error of 1e-3 and p = 0.95.

Each method starts from a dense covariance and returns gradients in the mean and the covariance. The sampling methods
get the number of directions that their measured spread calls for, and draw those directions outside the timing.
"""

import argparse
import math
from collections.abc import Callable

import gpytorch
import torch
from botorch.utils.probability import MVNXPB
from linear_operator.operators import RootLinearOperator
from scipy.optimize import brentq
from timing import median_seconds
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from gpytorch_constraints import lanczos_root, srd_probability

TARGET_ERROR = 1e-3
KERNELS = {"RBF": gpytorch.kernels.RBFKernel, "Matern 5/2": gpytorch.kernels.MaternKernel}


def problem(kernel_name: str, size: int) -> tuple[Tensor, Tensor, float]:
    """A GP on [0, 1] with lengthscale 0.2 and a sine as its mean, and the upper limit that it keeps with p = 0.95."""
    x = torch.linspace(0, 1, size)
    kernel = KERNELS[kernel_name]()
    kernel.lengthscale = 0.2
    mean, covariance = 0.5 * torch.sin(6 * x), kernel(x).to_dense().detach()
    root = lanczos_root(covariance)
    upper = brentq(lambda limit: srd_probability(mean, root, upper=limit).item() - 0.95, 1, 5, xtol=1e-4)
    return mean.requires_grad_(), covariance.requires_grad_(), upper


def jittered(covariance: Tensor) -> Tensor:
    return covariance + 1e-8 * torch.eye(len(covariance))


def unit_vectors(count: int, size: int) -> Tensor:
    return torch.nn.functional.normalize(torch.randn(count, size), dim=-1)


def textbook_masses(mean: Tensor, covariance: Tensor, upper: float, directions: Tensor) -> Tensor:
    """The formula as published: a Cholesky root, random directions, the nearest limit on each ray."""
    scaled_root = torch.linalg.cholesky(jittered(covariance)) / (upper - mean).unsqueeze(-1)
    inverse_radius = (directions @ scaled_root.T).max(-1).values.clamp_min(1e-6)
    return torch.special.gammainc(torch.tensor(len(mean) / 2), inverse_radius**-2 / 2)


def mvnxpb(mean: Tensor, covariance: Tensor, upper: float) -> Tensor:
    bounds = torch.stack([torch.full_like(mean, -math.inf), upper - mean], -1)
    return MVNXPB(jittered(covariance), bounds).solve().exp()


def tuned(mean: Tensor, covariance: Tensor, upper: float) -> tuple[str, Callable[[], Tensor]]:
    """The fewest lines at which the error, truncation's bias included, meets the target with a root at `tol=1e-4`."""
    truth = srd_probability(mean, lanczos_root(covariance, tol=1e-9), upper=upper, num_directions=2**19)
    root = lanczos_root(covariance, tol=1e-4)
    for count in (256, 384, 512, 768, 1024, 1536, 2048, 3072, 4096, 6144, 8192):
        values = [srd_probability(mean, root, upper=upper, num_directions=count, seed=seed) for seed in range(200)]
        if (error := (torch.stack(values) - truth).square().mean().sqrt()) <= TARGET_ERROR:
            break
    name = f"ours, rank {root.shape[-1]}, {count} lines ({error:.1e})"
    return name, lambda: srd_probability(mean, lanczos_root(covariance, tol=1e-4), upper=upper, num_directions=count)


def compare(kernel_name: str, size: int) -> None:
    mean, covariance, upper = problem(kernel_name, size)
    with torch.no_grad():
        name, method = tuned(mean, covariance, upper)
        spread = textbook_masses(mean, covariance, upper, unit_vectors(20_000, size)).std().item()
    directions = unit_vectors(math.ceil((spread / TARGET_ERROR) ** 2), size)
    methods: dict[str, Callable[[], Tensor]] = {
        name: method,
        "ours, default settings": lambda: srd_probability(mean, lanczos_root(covariance), upper=upper),
        f"textbook SRD, {len(directions)} rays": lambda: textbook_masses(mean, covariance, upper, directions).mean(),
    }
    if size <= 200:
        methods["BoTorch MVNXPB"] = lambda: mvnxpb(mean, covariance, upper)
    print(f"\n{kernel_name}, {size} points")
    ours = None
    for name, method in methods.items():
        (seconds,) = median_seconds(lambda method=method: torch.autograd.grad(method(), (mean, covariance)))
        value, ours = method(), ours or seconds
        shift = torch.autograd.grad(value, mean)[0].sum()
        print(f"  {name:<38}{seconds * 1e3:9.1f} ms {seconds / ours:7.1f}x   p = {value:.4f}   dp/dshift = {shift:.4f}")


def peak_megabytes(call: Callable[[], object]) -> float:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        call()
    events = [event for event in profiler.profiler.kineto_results.events() if event.name() == "[memory]"]
    return torch.tensor([event.nbytes() for event in sorted(events, key=lambda e: e.start_ns())]).cumsum(0).max() / 1e6


def scaling() -> None:
    print("\nAn operator of rank 20, 2,048 lines")
    for size in (1_000, 10_000, 100_000):
        frequencies = torch.arange(20)
        factor = torch.cos(math.pi * torch.linspace(0, 1, size).unsqueeze(-1) * frequencies) / (1 + frequencies)
        factor.requires_grad_()

        def call(factor: Tensor = factor) -> None:
            root = lanczos_root(RootLinearOperator(factor))
            torch.autograd.grad(srd_probability(torch.zeros(len(root)), root, upper=3.0, num_directions=2048), factor)

        print(f"  {size:>7} points {median_seconds(call)[0] * 1e3:9.1f} ms {peak_megabytes(call):8.1f} MB at peak")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--sizes", type=int, nargs="+", default=[200, 2000])
    sizes = parser.parse_args().sizes
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    for kernel_name in KERNELS:
        for size in sizes:
            compare(kernel_name, size)
    scaling()
