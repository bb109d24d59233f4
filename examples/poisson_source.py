"""Find the heat sources in a rod from a few thermometers, knowing only that no source cools.

The temperature solves the Poisson equation -u'' = f with u = 0 at both ends, so each reading is linear in the source f.
"""

import gpytorch
import matplotlib.pyplot as plt
import torch

from gpytorch_constraints import Bounded, ChanceConstraint, LinearInverseGP, correct_posterior

SIZE, NOISE = 199, 2e-5

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
rod = torch.linspace(0, 1, SIZE + 2)[1:-1]
truth = torch.exp(-(((rod - 0.3) / 0.06) ** 2)) + 0.6 * torch.exp(-(((rod - 0.68) / 0.08) ** 2))

neighbours = torch.ones(SIZE - 1).diag(1)
temperatures = torch.linalg.inv((2 * torch.eye(SIZE) - neighbours - neighbours.T) * (SIZE + 1) ** 2)
thermometers = torch.arange(9, SIZE, 15)
readings = temperatures[thermometers] @ truth + NOISE * torch.randn(len(thermometers))

# GPyTorch rounds tiny noise variances up, so the readings go in as multiples of their noise.
likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.ones(len(readings)))
model = LinearInverseGP(rod, temperatures[thermometers] / NOISE, readings / NOISE, likelihood)
mll = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
for _ in range(150):
    optimiser.zero_grad()
    (-mll(model(), model.train_targets)).backward()
    optimiser.step()

chance = ChanceConstraint(Bounded(lower=0), domain=(0, 1))
corrected = correct_posterior(model.eval(), chance)

figure, (left, *panels) = plt.subplots(1, 3, figsize=(12, 3.8), layout="constrained")
left.plot(rod, temperatures @ truth, "k--", linewidth=1, label="truth")
left.plot(rod[thermometers], readings, "ko", markersize=4, label="readings")
left.set(title="Temperature u", xlabel="x")
left.legend()
panels[1].sharey(panels[0])
for axes, name, gp in zip(panels, ("Source f", "Corrected"), (model, corrected), strict=True):
    posterior = gp(rod)
    error = (posterior.mean - truth).square().mean().sqrt()
    title = f"{name}: P(f >= 0) = {chance.verify(gp).value:.3f}, RMSE {error:.3f}"
    print(title)
    axes.fill_between(rod, *posterior.confidence_region(), alpha=0.25, label="two standard deviations")
    axes.plot(rod, posterior.mean, label="posterior mean")
    axes.plot(rod, truth, "k--", linewidth=1, label="truth")
    axes.axhline(0, color="C3", linewidth=1)
    axes.set_title(title, fontsize=11)
    axes.set_xlabel("x")
panels[1].legend(fontsize=9)
figure.savefig("poisson_source.png", dpi=110)
print("Wrote poisson_source.png")
