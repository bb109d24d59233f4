"""Effective draws per second from a truncated posterior: ours, BoTorch's elliptical slice sampler, and tmg-hmc.

Ours is timed from a new model through `sample`, with its start, burn-in and checks. The peers get the whitened problem
and one of our draws as a start, for free. Each effective size uses the average autocorrelation time of the
coefficients. The prior is either a stationary Matern 5/2 with given hyperparameters, or the fitted default.
"""

import argparse
import copy
import time
from collections.abc import Callable

import gpytorch
import numpy as np
import torch
from botorch.utils.probability.lin_ess import LinearEllipticalSliceSampler
from problems import design, fitted, pair_model
from tmg_hmc import TMGSampler
from torch import Tensor

from gpytorch_constraints import BasisGP, HatBasis, Increasing


def effective_size(chains: Tensor) -> float:
    """For `steps x chains x m` values, by Geyer's initial positive sequence, about the common mean."""
    steps, centred = len(chains), chains - chains.mean((0, 1))
    covariance = torch.fft.irfft(torch.fft.rfft(centred, 2 * steps, 0).abs().square().mean(1), 2 * steps, 0)[:steps]
    pairs = (covariance / covariance[0])[: steps // 2 * 2].unflatten(0, (-1, 2)).sum(1)
    return steps * chains.shape[1] / float((2 * (pairs * (pairs > 0).cumprod(0)).sum(0) - 1).clamp_min(1).mean())


def replicate_size(means: Tensor, variance: Tensor) -> float:
    """The effective size of one call, from the spread of the means of independent calls, over the coefficients."""
    return float(1 / (means.var(0) / variance).mean())


def ours(model: BasisGP, count: int, calls: int) -> tuple[float, float, Tensor]:
    """Seconds and effective size per call, and the last call's coefficients."""
    means, seconds = [], []
    for seed in range(calls):
        fresh, start = copy.deepcopy(model), time.perf_counter()
        fresh._options["seed"] = seed
        draws = fresh._solve()[0].sample(count)
        seconds.append(time.perf_counter() - start)
        means.append(draws.mean(0))
    return float(np.median(seconds)), min(count, replicate_size(torch.stack(means), draws.var(0))), draws


def stationary(lengthscale: float, inputs: int, noise: float) -> dict[str, object]:
    factors = [
        gpytorch.kernels.MaternKernel(active_dims=[i]).initialize(lengthscale=lengthscale) for i in range(inputs)
    ]
    return {"covar_module": gpytorch.kernels.ProductKernel(*factors), "noise": noise}


def compare(name: str, model: BasisGP, budget: float) -> None:
    seconds, size, draws = ours(model, 4000, 24)
    print(f"{name}: ours {size / seconds:,.0f} a second ({size:.0f} effective of 4,000 in {seconds:.2f} s)")
    solution = model._solve()[0]
    gaussian, (_, _, rows, limits) = solution.fixed_gaussian, solution.problem
    G, h = rows.in_coordinates(gaussian.mean, gaussian.root, limits)
    start = torch.linalg.solve(gaussian.root, draws[0] - gaussian.mean)

    def report(peer: str, sample: Callable[[], Tensor], burn_in: float) -> None:
        parts, began = [], time.perf_counter()
        while time.perf_counter() - began < budget:
            parts.append(sample())
        elapsed, values = time.perf_counter() - began, torch.cat(parts) @ gaussian.root.T + gaussian.mean
        values = values[int(burn_in * len(values)) :]
        rate = effective_size(values) / (elapsed * (1 - burn_in))
        gap = ((values.mean((0, 1)) - draws.mean(0)) / draws.std(0)).abs().max()
        print(f"  {peer}: {rate:,.1f} a second ({size / seconds / rate:,.0f}x); means within {gap:.2f} sd", flush=True)

    for chains in (1, 16, 256):
        sampler = LinearEllipticalSliceSampler((G, h[:, None]), interior_point=start[:, None], num_chains=chains)
        report(
            f"BoTorch, {chains} chains",
            lambda sampler=sampler, chains=chains: sampler.draw(50).view(50, chains, -1),
            0.2,
        )
    hmc = TMGSampler(mu=np.zeros((len(start), 1)), Sigma=np.eye(len(start)))
    for row, limit in zip(G.numpy(), h.tolist(), strict=True):
        hmc.add_constraint(f=-row[:, None], c=limit, sparse=False)
    hmc.sample(start.numpy()[:, None], n_samples=1, burn_in=0)
    report("tmg-hmc", lambda: torch.from_numpy(hmc.sample(n_samples=2, burn_in=0, cont=True)).view(2, 1, -1), 0.0)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seconds", type=float, default=3, help="for each peer")
    parser.add_argument("--largest", type=int, default=120, help="the D at which to time 1,000 draws")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    x = design(15, 1, 0)
    y = torch.sigmoid(15 * (x[:, 0] - 0.5)) + 0.05 * torch.randn(15)
    line, pairs = HatBasis.uniform((0, 1), 50), design(30, 10, 0)
    models = {
        "50 increasing knots, stationary": BasisGP(x, y, line, Increasing(), **stationary(0.25, 1, 0.05**2)),
        "50 increasing knots, fitted": fitted(BasisGP(x, y, line, Increasing())),
        "D = 10, stationary": pair_model(pairs, **stationary(0.7, 2, 1e-3)),
        "D = 10, fitted": fitted(pair_model(pairs)),
    }
    large = fitted(pair_model(design(3 * arguments.largest, arguments.largest, 0)))
    with torch.no_grad():
        for name, model in models.items():
            compare(name, model.eval(), arguments.seconds)
        began = time.perf_counter()
        large(design(100, arguments.largest, 1)).sample((1000,))
        print(f"1,000 draws at D = {arguments.largest}: {time.perf_counter() - began:.0f} s")
