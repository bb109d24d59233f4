"""Does knowing the shape help Bayesian optimisation?

Each problem is a noisy concave function of two inputs with its peak somewhere inside the square. Three models start
from the same points, meet the same noise, and choose by the same acquisition function: a `BasisGP` that knows the
function is concave along each input, the same model without the shape, and BoTorch's `SingleTaskGP`. The regret is how
far the peak of the posterior mean falls short of the true one.

The default is a quick run, too short for a firm answer. Pass `--seeds 40` for that. There the shape halved the regret
of the `BasisGP` over the run, but did not clearly beat `SingleTaskGP`.
"""

import argparse
import warnings
from collections.abc import Callable

import gpytorch
import matplotlib.pyplot as plt
import numpy as np
import torch
from botorch.acquisition import qLogNoisyExpectedImprovement
from botorch.fit import fit_gpytorch_mll
from botorch.models import SingleTaskGP
from botorch.models.model import Model
from botorch.optim import optimize_acqf
from botorch.sampling import SobolQMCNormalSampler
from scipy import stats
from torch import Tensor

from gpytorch_constraints import BasisGP, BSplineBasis, Concave, fit_mll
from gpytorch_constraints.botorch import as_botorch_model

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--seeds", type=int, default=3, help="how many problems to try, at least 2")
seeds = max(2, parser.parse_args().seeds)

torch.set_default_dtype(torch.float64)
warnings.filterwarnings("ignore", module="botorch|linear_operator")  # notes on jitter and line searches
FIRST, STEPS, NOISE = 6, 8, 0.1
SQUARE = torch.tensor([[0.0, 0.0], [1.0, 1.0]])
GRID = torch.cartesian_prod(*[torch.linspace(0, 1, 51)] * 2)
BASIS = BSplineBasis.uniform(SQUARE, 3)


def basis_gp(x: Tensor, y: Tensor, shapes: list[Concave]) -> Model:
    model = BasisGP(x, y, BASIS, shapes, noise=NOISE**2, num_draws=512)
    fit_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model), num_restarts=0)
    return as_botorch_model(model)


def single_task_gp(x: Tensor, y: Tensor) -> Model:
    model = SingleTaskGP(x, y[:, None], torch.full_like(y[:, None], NOISE**2))
    fit_gpytorch_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
    return model


MODELS: dict[str, Callable[[Tensor, Tensor], Model]] = {
    "BasisGP, concave": lambda x, y: basis_gp(x, y, [Concave(dim=[0, 1])]),
    "BasisGP, no shape": lambda x, y: basis_gp(x, y, []),
    "SingleTaskGP": single_task_gp,
}


def regrets(fitted: Callable[[Tensor, Tensor], Model], seed: int) -> list[float]:
    torch.manual_seed(seed)
    peak, errors = 0.15 + 0.7 * torch.rand(2), NOISE * torch.randn(FIRST + STEPS)

    def function(x: Tensor) -> Tensor:
        """Its maximum is 0. It is lopsided and its inputs interact, so it is no parabola."""
        u, v = (x - peak).unbind(-1)
        return (1 + 2 * u - (2 * u).exp()) + (1 - 2 * v - (-2 * v).exp()) - (u - v).square()

    x, found = torch.quasirandom.SobolEngine(2, scramble=True, seed=seed).draw(FIRST), []
    while True:
        model = fitted(x, function(x) + errors[: len(x)])
        with torch.no_grad():
            found.append(-function(GRID[model.posterior(GRID[:, None]).mean.argmax()]).item())
        if len(found) > STEPS:
            return found
        improvement = qLogNoisyExpectedImprovement(model, x, sampler=SobolQMCNormalSampler(torch.Size([256])))
        candidate, _ = optimize_acqf(improvement, SQUARE, q=1, num_restarts=2, raw_samples=128, options={"maxiter": 15})
        x = torch.cat([x, candidate])


results = {name: np.array([regrets(fitted, seed) for seed in range(seeds)]) for name, fitted in MODELS.items()}
logs = {name: np.log(result) for name, result in results.items()}

figure, ax = plt.subplots(figsize=(6.5, 4), layout="constrained")
evaluations = FIRST + np.arange(STEPS + 1)
print(f"Geometric mean regret over {seeds} problems, after {FIRST} and {FIRST + STEPS} evaluations:")
for name, values in logs.items():
    mean, spread = values.mean(0), stats.sem(values)
    print(f"  {name:<18} {np.exp(mean[0]):.4f}  {np.exp(mean[-1]):.4f}")
    ax.semilogy(evaluations, np.exp(mean), "o-", ms=4, label=name)
    ax.fill_between(evaluations, np.exp(mean - spread), np.exp(mean + spread), alpha=0.15)
shaped, *others = logs
for name in others:
    for when, gaps in ("over the run", logs[shaped] - logs[name]), ("at the end", (logs[shaped] - logs[name])[:, -1:]):
        low, high = np.exp(stats.ttest_1samp(gaps.mean(1), 0).confidence_interval())
        verdict = "the shape helps" if high < 1 else "the shape hurts" if low > 1 else "no clear difference"
        verdict = verdict if seeds >= 20 else "too few problems to say"
        print(f"Ratio to {name}, {when}: {np.exp(gaps.mean()):.2f} (95%: {low:.2f} to {high:.2f}); {verdict}")
ax.set(xlabel="evaluations", ylabel="regret", title=f"Geometric mean over {seeds} problems, with one standard error")
ax.legend()
figure.savefig("bayesian_optimisation.png", dpi=110)
print("Wrote bayesian_optimisation.png")
