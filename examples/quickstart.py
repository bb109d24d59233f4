"""Engel's household budgets: spending on food rises with income, and the posterior should know it.

The data are from Engel (1857), as used by Koenker and Bassett (1982) and shipped with statsmodels.
"""

import gpytorch
import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import engel

from gpytorch_constraints import ChanceConstrainedGP, ChanceConstraint, Increasing, fit_mll

data = engel.load_pandas().data
domain = (data.income.min(), data.income.max())


class FoodGP(ChanceConstrainedGP):
    def __init__(self) -> None:
        chance = ChanceConstraint(Increasing(), domain, level=0.95)
        super().__init__(data.income, data.foodexp, gpytorch.likelihoods.GaussianLikelihood(), chance)
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(nu=2.5))

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


model = FoodGP()
result = fit_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
print(result)

incomes = torch.linspace(*domain, 200, dtype=torch.float64)
with torch.no_grad():
    posterior = model(incomes)  # an ordinary MultivariateNormal
    lower, upper = posterior.confidence_region()

figure, axes = plt.subplots(figsize=(6.5, 4), layout="constrained")
axes.scatter(data.income, data.foodexp, s=8, color="0.4", label="households")
axes.plot(incomes, posterior.mean, label="posterior mean")
axes.fill_between(incomes, lower, upper, alpha=0.25, label="two standard deviations")
axes.set(xlabel="income (francs)", ylabel="spending on food (francs)")
axes.set_title(f"Increasing everywhere with probability {result.probability:.3f}")
axes.legend(loc="upper left")
figure.savefig("quickstart.png", dpi=120)
print("Wrote quickstart.png")
