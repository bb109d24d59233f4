"""A dose-response curve from ten noisy measurements, with and without knowing its shape.

The share that responds lies between 0 and 1, and rises with the dose. Every draw of the second model does too.
"""

import gpytorch
import matplotlib.pyplot as plt
import torch

from gpytorch_constraints import BasisGP, Bounded, BSplineBasis, Increasing, fit_mll
from gpytorch_constraints.plotting import plot_posterior


def response(dose: torch.Tensor) -> torch.Tensor:
    return torch.sigmoid(0.9 * (dose - 4.5))


torch.manual_seed(0)
dose = torch.tensor([1.2, 1.6, 2.8, 3.6, 4.2, 4.8, 5.4, 6.2, 7.4, 7.8], dtype=torch.float64)
share = response(dose) + 0.05 * torch.randn_like(dose)

basis = BSplineBasis.uniform((0, 10), 21)
shapes = [Increasing(), Bounded(0, 1)]
models = {
    "Without the shape": BasisGP(dose, share, basis, noise=0.05**2),
    "Increasing, and between 0 and 1": BasisGP(dose, share, basis, shapes, noise=0.05**2),
}

figure, axes = plt.subplots(1, 2, figsize=(10, 3.8), sharey=True, layout="constrained")
grid = torch.linspace(0, 10, 201, dtype=torch.float64)
for ax, color, (title, model) in zip(axes, ("C1", "C0"), models.items(), strict=True):
    fit_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))
    ax.plot(grid, response(grid), color="black", ls=":", lw=1.2, label="truth", zorder=4)
    plot_posterior(model, ax=ax, color=color, shape_constraints=shapes, num_draws=8)
    ax.set(title=title, xlabel="dose", ylabel="share that responds")
    ax.label_outer()

    with torch.no_grad():
        posterior = model(grid)
        lower, upper = posterior.confidence_region()
        error = (posterior.mode - response(grid)).square().mean().sqrt()
        rising = (posterior.sample((1000,)).diff() > -1e-9).all(-1).double().mean()
    print(f"{title}: error {error:.3f}, mean band width {(upper - lower).mean():.3f}, {rising:.0%} of draws increase")

figure.savefig("monotone_bands.png", dpi=130)
print("Wrote monotone_bands.png")
