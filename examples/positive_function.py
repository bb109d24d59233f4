"""Seven exact values of a positive function, fitted without a constraint and under three lower bounds.

The tighter the bound, the more likelihood it costs to meet it through the kernel's two parameters alone.
"""

import gpytorch
import matplotlib.pyplot as plt
import torch

from gpytorch_constraints import Bounded, ChanceConstrainedMLL, ChanceConstraint, fit_mll


def truth(x: torch.Tensor) -> torch.Tensor:
    return 1 / (1 + (10 * x) ** 4) + 0.5 * torch.exp(-100 * (x - 0.5) ** 2)


class GP(gpytorch.models.ExactGP):
    def __init__(self, x: torch.Tensor) -> None:
        noise = torch.full_like(x, 0.01**2)
        super().__init__(x, truth(x), gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise))
        self.covar_module = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x: torch.Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(torch.zeros_like(x[..., 0]), self.covar_module(x))


torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
train_x, test_x = torch.tensor([0, 0.2, 0.4, 0.5, 0.6, 0.8, 1]), torch.linspace(0, 1, 300)
figure, panels = plt.subplots(2, 2, figsize=(9, 6), sharex=True, sharey=True, layout="constrained")

for axes, bound in zip(panels.flat, (None, -0.2, -0.05, 0.0), strict=True):
    model = GP(train_x)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    if bound is None:
        fit_mll(mll)
        chance_of_positive = ChanceConstraint(Bounded(lower=0), domain=(0, 1)).probability(model)
        title = f"No constraint: P(f >= 0) = {chance_of_positive:.3f}"
    else:
        result = fit_mll(ChanceConstrainedMLL(mll, ChanceConstraint(Bounded(lower=bound), domain=(0, 1))))
        title = f"P(f >= {bound:g}) = {result.probability:.3f}, at {result.likelihood_cost:.0f} nats"
        axes.axhline(bound, color="C3", linewidth=1, label="lower bound")

    with torch.no_grad():
        posterior = model(test_x)
        axes.fill_between(test_x, *posterior.confidence_region(), alpha=0.25, label="two standard deviations")
    error = (posterior.mean - truth(test_x)).square().mean().sqrt()
    title += f", RMSE {error:.3f}"
    print(title)
    axes.plot(test_x, posterior.mean, label="posterior mean")
    axes.plot(test_x, truth(test_x), "k--", linewidth=1, label="truth")
    axes.plot(train_x, truth(train_x), "ko", markersize=4, label="data")
    axes.set_title(title, fontsize=10)

panels[1, 1].legend(fontsize=9)
figure.supxlabel("x")
figure.supylabel("f(x)")
figure.savefig("positive_function.png", dpi=120)
print("Wrote positive_function.png")
