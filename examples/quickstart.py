"""Engel's household budgets: spending on food rises with income, and the posterior should know it.

Fit an ordinary GP, then correct it. The data are from Engel (1857), as used by Koenker and Bassett (1982) and shipped
with statsmodels.
"""

import gpytorch
import matplotlib.pyplot as plt
import torch
from statsmodels.datasets import engel

from gpytorch_constraints import ChanceConstraint, Increasing, correct_posterior, fit_mll

data = engel.load_pandas().data
income, food = torch.tensor(data.income.to_numpy()), torch.tensor(data.foodexp.to_numpy())


class GP(gpytorch.models.ExactGP):
    def __init__(self) -> None:
        noise = (0.08 * income).square()  # richer households vary more
        super().__init__(income, food, gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise))
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(nu=2.5))

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))


model = GP().double()
fit_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))

chance = ChanceConstraint(Increasing(), domain=(income.min(), income.max()), level=0.95)
corrected = correct_posterior(model, chance)

figure, panels = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
incomes = torch.linspace(income.min(), income.max(), 200, dtype=torch.float64)
for axes, name, gp in zip(panels, ("As fitted", "Corrected"), (model, corrected), strict=True):
    title = f"{name}: increasing with probability {chance.verify(gp).value:.3f}"
    print(title)
    with torch.no_grad():
        posterior = gp(incomes)  # a MultivariateNormal, in both cases
        axes.plot(incomes, posterior.mean, label="posterior mean")
        axes.fill_between(incomes, *posterior.confidence_region(), alpha=0.25, label="two standard deviations")
    axes.scatter(income, food, s=8, color="0.4", label="households")
    axes.set(title=title, xlabel="income (francs)")
panels[0].set_ylabel("spending on food (francs)")
panels[1].legend(loc="lower right")
figure.savefig("quickstart.png", dpi=120)
print(f"The correction cost {corrected.kl_divergence:.1f} nats. Wrote quickstart.png")
