"""A batch of small models under a chance constraint, against a loop over its members."""

import argparse
import time
from collections.abc import Callable
from typing import Any

import gpytorch
import torch
from torch import Tensor

from gpytorch_constraints import (
    Bounded,
    ChanceConstrainedMLL,
    ChanceConstraint,
    Increasing,
    correct_mean,
    correct_posterior,
    fit_mll,
)

LOOPED = 16  # members that are really run one by one; the loop's time is scaled up from them


class GP(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor) -> None:
        batch = {"batch_shape": y.shape[:-1]}
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood(**batch))
        self.kernel = gpytorch.kernels.RBFKernel(**batch)
        self.to(y)
        self.kernel.lengthscale, self.likelihood.noise = 0.6, 0.003

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.kernel(x))


def training_steps(model: GP, chance: ChanceConstraint) -> Tensor:
    for _ in range(10):
        penalty = chance.penalty(model)
        penalty.sum().backward()
        chance.step(model)
    return penalty


def fitted_loss(model: GP, chance: ChanceConstraint) -> Tensor:
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    return fit_mll(ChanceConstrainedMLL(mll, chance), progress=False).loss


CALLS: dict[str, Callable[[GP, ChanceConstraint], Tensor]] = {
    "probability": lambda model, chance: chance.probability(model),
    "10 x (penalty, step)": training_steps,
    "verify": lambda model, chance: chance.verify(model).value,
    "correct_mean": lambda model, chance: correct_mean(model, chance).kl_divergence,
    "correct_posterior": lambda model, chance: correct_posterior(model, chance).kl_divergence,
    "fit_mll": fitted_loss,  # last, because it changes the models
}


def timed(call: Callable[..., Tensor], models: list[GP], place: dict[str, Any]) -> tuple[float, Tensor]:
    start = time.perf_counter()
    results = [call(model, ChanceConstraint([Increasing(), Bounded(lower=0)], **place)) for model in models]
    results = torch.stack(results).detach().cpu().flatten()  # the copy waits for the device
    return time.perf_counter() - start, results


def main(members: int, device: str, on_domain: bool) -> None:
    x = torch.rand(members, 20, 1).to(device)
    y = 0.1 + x[..., 0].square() + 0.4 * x[..., 0] + 0.05 * torch.randn(members, 20).to(device)
    batch, singles = [GP(x, y)], [GP(*pair) for pair in zip(x[:LOOPED], y[:LOOPED], strict=True)]
    place = {"domain": (0, 1)} if on_domain else {"points": torch.linspace(0, 1, 10)}
    print(
        f"{members} models of 20 rows on {device}, increasing and non-negative",
        "on [0, 1]" if on_domain else "at 10 points",
    )
    for name, call in CALLS.items():
        timed(call, [GP(x[0], y[0])], place)
        (together, found), (apart, expected) = (timed(call, models, place) for models in (batch, singles))
        apart, gap = apart * members / len(singles), ((found[:LOOPED] - expected) / expected.clamp_min(1)).abs().max()
        print(
            f"  {name:<22}batch {together:6.2f} s   loop {apart:6.2f} s {apart / together:6.1f}x   differ by {gap:.0e}"
        )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--members", type=int, default=256)
    parser.add_argument("--domain", action="store_true", help="constrain the whole interval, not given points")
    arguments = parser.parse_args()
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    main(arguments.members, arguments.device, arguments.domain)
