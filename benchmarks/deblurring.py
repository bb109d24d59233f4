"""Non-negative deblurring with as many observations as pixels, a matrix-free blur and a Matern 5/2 prior."""

import argparse
import contextlib
import resource
import time
from collections.abc import Iterator

import gpytorch
import torch
from linear_operator.operators import KroneckerProductLinearOperator

from gpytorch_constraints import Bounded, ChanceConstraint, LinearInverseGP, correct_posterior


@contextlib.contextmanager
def timed(name: str) -> Iterator[None]:
    start = time.perf_counter()
    yield
    gigabytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20
    print(f"{name:<44}{time.perf_counter() - start:6.1f} s   peak so far {gigabytes:.1f} GB", flush=True)


def main(size: int, on_domain: bool) -> None:
    side = torch.linspace(0, 1, size)
    pixels, along_side = torch.cartesian_prod(side, side), torch.softmax(-((side[:, None] - side) ** 2) / 0.0032, -1)
    spot, ring = ((pixels - centre).norm(dim=-1) for centre in (0.25, 0.62))
    truth = torch.exp(-((spot / 0.08) ** 2)) + 0.7 * torch.exp(-(((ring - 0.17) / 0.06) ** 2))
    blur = KroneckerProductLinearOperator(along_side, along_side)
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full_like(truth, 4e-4))
    model = LinearInverseGP(pixels, blur, blur @ truth + 0.02 * torch.randn_like(truth), likelihood)
    model.covar_module.base_kernel.lengthscale, model.covar_module.outputscale = 0.1, 0.04

    place = {"domain": [[0, 0], [1, 1]]} if on_domain else {"points": pixels}
    with timed(f"correct_posterior, on {'the square' if on_domain else 'every pixel'}"):
        corrected = correct_posterior(model, ChanceConstraint(Bounded(lower=0), **place))
    with timed("mean and variance of every pixel"):
        posterior = corrected(pixels)
    with timed("10,000 joint draws"):
        hits = sum(int((posterior.sample(torch.Size([1000])) >= 0).all(-1).sum()) for _ in range(10))
    error = (posterior.mean - truth).square().mean().sqrt()
    print(f"{hits / 10_000:.3f} of the draws are non-negative; KL {corrected.kl_divergence:.0f}, RMSE {error:.4f}")
    del corrected, posterior
    with timed("one marginal likelihood and its gradient"):
        gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)(model(), model.train_targets).backward()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=64, help="pixels along each side")
    parser.add_argument("--domain", action="store_true", help="constrain the space between the pixels too")
    arguments = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    main(arguments.size, arguments.domain)
