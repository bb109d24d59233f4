"""Shift the posterior mean of a positive function until its draws stay above -0.05 with probability 0.7.

The band keeps its width, so the mean has to rise wherever the band is wide.
"""

import matplotlib.pyplot as plt
import torch
from botorch.models import SingleTaskGP
from gpytorch.kernels import RBFKernel, ScaleKernel
from gpytorch.means import ZeroMean
from gpytorch.mlls import ExactMarginalLogLikelihood

from gpytorch_constraints import Bounded, ChanceConstraint, correct_mean, fit_mll, lanczos_root

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
test_x, train_x = torch.linspace(0, 1, 301), torch.tensor([[0, 0.2, 0.4, 0.5, 0.6, 0.8, 1]]).T
truth, train_y = (1 / (1 + (10 * x) ** 4) + 0.5 * torch.exp(-100 * (x - 0.5) ** 2) for x in (test_x, train_x))

prior = {"mean_module": ZeroMean(), "covar_module": ScaleKernel(RBFKernel())}
model = SingleTaskGP(train_x, train_y, torch.full_like(train_y, 0.01**2), outcome_transform=None, **prior)
fit_mll(ExactMarginalLogLikelihood(model.likelihood, model))
chance = ChanceConstraint(Bounded(lower=-0.05), domain=(0, 1), level=0.7)
corrected = correct_mean(model, chance)

figure, panels = plt.subplots(1, 2, figsize=(9, 3.8), sharey=True, layout="constrained")
for axes, name, gp in zip(panels, ("As fitted", "Mean corrected"), (model, corrected), strict=True):
    with torch.no_grad():
        posterior = gp(test_x.unsqueeze(-1))
        root = lanczos_root(posterior.covariance_matrix)
        axes.plot(
            test_x,
            posterior.mean[:, None] + root @ torch.randn(root.shape[-1], 12),
            color="C0",
            alpha=0.35,
            linewidth=0.7,
        )
    error = (posterior.mean - truth).square().mean().sqrt()
    title = f"{name}: probability {chance.verify(gp).value:.3f}, RMSE {error:.3f}"
    print(title)
    axes.plot(test_x, posterior.mean, color="C0", linewidth=2, label="posterior mean, and 12 draws")
    axes.plot(test_x, truth, "k--", linewidth=1, label="truth")
    axes.plot(train_x, train_y, "ko", markersize=4, label="data")
    axes.axhline(-0.05, color="C3", linewidth=1, label="lower bound")
    axes.set(title=title, xlabel="x")
panels[0].set_ylabel("f(x)")
panels[0].legend(fontsize=9)
figure.savefig("mean_correction.png", dpi=120)
print(f"The shift cost {corrected.kl_divergence:.1f} nats. Wrote mean_correction.png")
