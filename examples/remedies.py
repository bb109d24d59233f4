"""Seven ways to model a positive function from seven values, when it must stay above -0.05.

Each is judged by its own draws: the error of their mean, the average width of their 95% band, and the share that stay
above the bound everywhere.
"""

import math

import gpytorch
import matplotlib.pyplot as plt
import torch
from torch import Tensor

from gpytorch_constraints import (
    Bounded,
    ChanceConstrainedMLL,
    ChanceConstraint,
    correct_mean,
    correct_posterior,
    fit_mll,
    lanczos_root,
)

BOUND, NOISE, DRAWS = -0.05, 0.01, 20_000


def truth(x: Tensor) -> Tensor:
    return 1 / (1 + (10 * x) ** 4) + torch.exp(-100 * (x - 0.5) ** 2) / 2


class GP(gpytorch.models.ExactGP):
    def __init__(self, y: Tensor, noise: Tensor, mean: float) -> None:
        super().__init__(train_x, y, gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise.square()))
        self.prior_mean, self.kernel = mean, gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())

    def forward(self, x: Tensor) -> gpytorch.distributions.MultivariateNormal:
        return gpytorch.distributions.MultivariateNormal(torch.full_like(x[..., 0], self.prior_mean), self.kernel(x))


def fitted(y: Tensor, noise: Tensor, mean: float = 0.0, chance: ChanceConstraint | None = None) -> GP:
    model = GP(y, noise, mean)
    mll = gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)
    fit_mll(mll if chance is None else ChanceConstrainedMLL(mll, chance), progress=False)
    return model


@torch.no_grad()
def draws(model: torch.nn.Module) -> Tensor:
    posterior = model(test_x)
    root = lanczos_root(posterior.covariance_matrix, tol=1e-10)
    return posterior.mean + torch.randn(DRAWS, root.shape[-1]) @ root.T


def above_bound(joint: bool = True) -> ChanceConstraint:
    return ChanceConstraint(Bounded(lower=BOUND), domain=(0, 1), level=0.95, joint=joint)


torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
train_x, test_x = torch.tensor([0, 0.2, 0.4, 0.5, 0.6, 0.8, 1]), torch.linspace(0, 1, 300)
train_y, noise = truth(train_x), torch.full_like(train_x, NOISE)

plain = fitted(train_y, noise)
# The logarithm stretches the noise by its slope, and takes the prior mean of 0 with it.
warped = fitted((train_y - BOUND).log(), noise / (train_y - BOUND), math.log(-BOUND))
remedies = {
    "Plain GP": draws(plain),
    "Warping by log(f + 0.05)": BOUND + draws(warped).exp(),
    "Truncated Gaussian": torch.cat([some[(some >= BOUND).all(-1)] for some in map(draws, [plain] * 10)]),
    "Hyperparameters, pointwise": draws(fitted(train_y, noise, chance=above_bound(joint=False))),
    "Hyperparameters, joint": draws(fitted(train_y, noise, chance=above_bound())),
    "correct_mean": draws(correct_mean(plain, above_bound())),
    "correct_posterior": draws(correct_posterior(plain, above_bound())),
}

figure, panels = plt.subplots(2, 4, figsize=(13, 6), sharex=True, sharey=True, layout="constrained")
print(f"{'':<28}{'RMSE':>7}{'band':>7}{'probability':>13}")
for axes, (name, sample) in zip(panels.flat, remedies.items(), strict=False):
    mean, tail = sample.mean(0), len(sample) // 40
    lower, upper = sample.kthvalue(tail, 0).values, sample.kthvalue(len(sample) - tail, 0).values
    error, width = (mean - truth(test_x)).square().mean().sqrt(), (upper - lower).mean()
    probability = (sample >= BOUND).all(-1).double().mean()
    print(f"{name:<28}{error:7.3f}{width:7.3f}{probability:13.3f}")
    axes.fill_between(test_x, lower, upper, alpha=0.25, label="95% band")
    axes.plot(test_x, mean, label="mean")
    axes.plot(test_x, truth(test_x), "k--", linewidth=1, label="truth")
    axes.plot(train_x, train_y, "ko", markersize=4, label="data")
    axes.axhline(BOUND, color="C3", linewidth=1, label="lower bound")
    axes.set_title(f"{name}\nRMSE {error:.3f}, band {width:.2f}, probability {probability:.2f}", fontsize=10)
panels[0, 0].set_ylim(-0.6, 1.7)
panels[0, 3].tick_params(labelbottom=True)
panels[1, 3].axis("off")
panels[1, 3].legend(*panels[0, 0].get_legend_handles_labels(), loc="center")
figure.supxlabel("x")
figure.supylabel("f(x)")
figure.savefig("remedies.png", dpi=110)
print("Wrote remedies.png")
