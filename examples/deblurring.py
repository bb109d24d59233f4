"""Recover a non-negative image from a blurred, noisy copy.

The plain posterior rings: it dips below zero around bright features. Its correction does not, and is nearer the truth.
"""

import gpytorch
import matplotlib.pyplot as plt
import torch
from linear_operator.operators import KroneckerProductLinearOperator

from gpytorch_constraints import Bounded, ChanceConstraint, LinearInverseGP, correct_posterior

SIZE, BLUR, NOISE = 32, 0.05, 0.02

torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
side = torch.linspace(0, 1, SIZE)
pixels = torch.cartesian_prod(side, side)
first, second, third = torch.cdist(torch.tensor([[0.25, 0.25], [0.72, 0.2], [0.55, 0.68]]), pixels)
truth = torch.exp(-((first / 0.09) ** 2)) + 0.8 * torch.exp(-((second / 0.06) ** 2))
truth += 0.7 * torch.exp(-(((third - 0.17) / 0.06) ** 2))

# The blur acts on rows and columns in turn, so its 1,024 x 1,024 matrix is never formed.
along_side = torch.softmax(-(((side[:, None] - side) / BLUR) ** 2) / 2, -1)
blur = KroneckerProductLinearOperator(along_side, along_side)
photograph = blur @ truth + NOISE * torch.randn(SIZE**2)

likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full((SIZE**2,), NOISE**2))
model = LinearInverseGP(pixels, blur, photograph, likelihood)
mll = gpytorch.mlls.ExactMarginalLogLikelihood(likelihood, model)
optimiser = torch.optim.Adam(model.parameters(), lr=0.1)
for _ in range(20):
    optimiser.zero_grad()
    (-mll(model(pixels), photograph)).backward()
    optimiser.step()

corrected = correct_posterior(model.eval(), ChanceConstraint(Bounded(lower=0), points=pixels))
images = {"Truth": truth, "Data": photograph, "Posterior mean": model(pixels).mean, "Corrected": corrected(pixels).mean}

figure, panels = plt.subplots(1, 4, figsize=(12, 3.4), layout="constrained")
colours = plt.get_cmap("gray").with_extremes(under="C3")
for axes, (name, image) in zip(panels, images.items(), strict=True):
    title = f"{name}\nRMSE {(image - truth).square().mean().sqrt():.4f}, least value {image.min():.3f}"
    print(title.replace("\n", ": "))
    shown = axes.imshow(image.view(SIZE, SIZE), cmap=colours, vmin=0, vmax=1)
    axes.set_title(title, fontsize=10)
    axes.axis("off")
figure.colorbar(shown, extend="min", label="brightness (red is negative)")
figure.savefig("deblurring.png", dpi=110)
print(f"All pixels are non-negative with probability {corrected.probability:.3f}. Wrote deblurring.png")
