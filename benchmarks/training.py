"""The cost of a penalised Adam step against a plain one, and the time of each call that users make."""

import time
from collections.abc import Callable
from typing import Any

import gpytorch
import torch
from timing import median_seconds
from torch import Tensor

from gpytorch_constraints import Bounded, ChanceConstrainedMLL, ChanceConstraint, Increasing, fit_mll


class GP(gpytorch.models.ExactGP):
    def __init__(self, x: Tensor, y: Tensor, kernel: Any) -> None:
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(kernel())

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


def exact_mll(rows: int, inputs: int = 1, kernel: Any = gpytorch.kernels.RBFKernel) -> Any:
    """Noisy data from a function that is positive and increasing, but only just."""
    torch.manual_seed(0)
    x = torch.rand(rows, inputs)
    model = GP(x, torch.sigmoid(8 * x.mean(-1) - 4) + 0.05 * torch.randn(rows), kernel)
    return gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)


def adam_steps(mll: Any, chance: ChanceConstraint | None) -> Callable[[], None]:
    model = mll.model
    objective = mll if chance is None else ChanceConstrainedMLL(mll, chance)
    optimiser = torch.optim.Adam(objective.parameters(), lr=0.1)

    def steps() -> None:
        for _ in range(50):
            optimiser.zero_grad()
            loss = -objective(model(*model.train_inputs), model.train_targets)
            loss.backward()
            optimiser.step()
            if chance is not None:
                chance.step(model)

    return steps


def step_costs() -> None:
    print("An Adam step on 800 rows, with chance.step, in runs of 50 steps")
    for name, kernel in (("RBF", gpytorch.kernels.RBFKernel), ("Matern 5/2", gpytorch.kernels.MaternKernel)):
        for shape in (Bounded(lower=0), Increasing()):
            for label, place in (("200 points", {"points": torch.linspace(0, 1, 200)}), ("domain", {"domain": (0, 1)})):
                plain, penalised = median_seconds(
                    adam_steps(exact_mll(800, kernel=kernel), None),
                    adam_steps(exact_mll(800, kernel=kernel), ChanceConstraint(shape, **place)),
                )
                print(
                    f"  {name:<12}{type(shape).__name__:<12}{label:<12}plain {plain * 20:5.1f} ms   "
                    f"penalised {penalised * 20:5.1f} ms   {penalised / plain:.2f}x"
                )


def call_times() -> None:
    print("\nSeconds for fit_mll, then for the first probability and for verify (RBF, increasing in the first input)")
    for rows, inputs in ((30, 1), (300, 1), (1000, 1), (100, 2), (100, 4), (100, 6)):
        mll, chance = exact_mll(rows, inputs), ChanceConstraint(Increasing(0), [[0] * inputs, [1] * inputs])
        clock = [time.perf_counter()]
        fitted = fit_mll(ChanceConstrainedMLL(mll, chance), progress=False).probability
        clock.append(time.perf_counter())
        estimate = chance.probability(mll.model)
        clock.append(time.perf_counter())
        checked = chance.verify(mll.model).value
        clock.append(time.perf_counter())
        seconds = torch.tensor(clock).diff()
        print(
            f"  {rows:>5} rows, {inputs} input(s)  {seconds[0]:6.1f} {seconds[1]:6.2f} {seconds[2]:6.2f}   "
            f"p = {fitted:.4f}, {estimate:.4f}, {checked:.4f}"
        )


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    step_costs()
    call_times()
