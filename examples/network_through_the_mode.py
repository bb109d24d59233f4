"""Train a network through the mode, so that its predictions increase whatever its weights.

Each task is an increasing curve, seen at eight points through a sensor that is sometimes far off. A network reads
those values and says how much to trust each. A `BasisGP` takes that as its noise, and its mode is the prediction. The
loss is the mode's error, so the network's only gradient is the one that passes through the quadratic program.
"""

import matplotlib.pyplot as plt
import torch
from gpytorch.kernels import MaternKernel, ScaleKernel
from torch import Tensor, nn

from gpytorch_constraints import BasisGP, Bounded, HatBasis, Increasing

torch.manual_seed(0)
torch.set_default_dtype(torch.float64)
SITES, GRID = torch.linspace(0, 1, 8), torch.linspace(0, 1, 57)
BASIS, SHAPES = HatBasis.uniform((0, 1), 15), [Increasing(), Bounded(0, 1)]
STEPS, BATCH = 250, 32


def tasks(count: int) -> tuple[Tensor, Tensor]:
    """The readings at the sites, a fifth of them spoilt, and the true curves on the grid."""
    middle, steepness = 0.25 + 0.5 * torch.rand(count, 1), 6 + 8 * torch.rand(count, 1)
    clean, truth = (torch.sigmoid(steepness * (x - middle)) for x in (SITES, GRID))
    spread = torch.where(torch.rand_like(clean) < 0.2, 0.5, 0.02)
    return clean + spread * torch.randn_like(clean), truth


def prior_kernel() -> nn.Module:
    kernel = ScaleKernel(MaternKernel(nu=2.5))
    return kernel.initialize(**{"outputscale": 0.2, "base_kernel.lengthscale": 0.5}).requires_grad_(False)


def predict(readings: Tensor, noise: Tensor) -> Tensor:
    """One model for the whole batch of tasks."""
    return BasisGP(SITES, readings, BASIS, SHAPES, noise=noise, covar_module=prior_kernel()).eval()(GRID).mode


def error(prediction: Tensor, truth: Tensor) -> Tensor:
    return (prediction - truth).square().mean().sqrt()


network = nn.Sequential(nn.Linear(8, 64), nn.GELU(), nn.Linear(64, 64), nn.GELU(), nn.Linear(64, 8))


def learnt_noise(readings: Tensor) -> Tensor:
    return (5 * network(4 * (readings - SITES)).tanh() - 4).exp()


optimiser, losses = torch.optim.Adam(network.parameters(), lr=0.005), []
for _ in range(STEPS):
    readings, truth = tasks(BATCH)
    loss = error(predict(readings, learnt_noise(readings)), truth)
    optimiser.zero_grad()
    loss.backward()
    optimiser.step()
    losses.append(loss.item())

with torch.no_grad():
    readings, truth = tasks(300)
    noise = learnt_noise(readings)
    learnt = predict(readings, noise)
    # The comparison gets the best single noise level, chosen on the test tasks themselves.
    candidates = [predict(readings, level.expand_as(readings)) for level in torch.logspace(-3, -0.5, 6)]
    fixed = min(candidates, key=lambda prediction: float(error(prediction, truth)))
print(f"Error on {len(truth)} new tasks, with the best single noise level: {error(fixed, truth):.4f}")
print(f"Error with the network's noise levels: {error(learnt, truth):.4f}")
print(f"Largest decrease in any prediction: {(-learnt.diff()).max().clamp_min(0):.1e}")

figure, (left, *others) = plt.subplots(1, 3, figsize=(12, 3.6), layout="constrained")
left.plot(losses, lw=0.8, label="network, on each training batch")
left.axhline(float(error(fixed, truth)), color="C1", label="best single noise level")
left.set(xlabel="step", ylabel="error of the mode", title="Training")
left.set_ylim(bottom=0)
left.legend(fontsize="small", loc="lower left")
for task, ax in enumerate(others):
    ax.plot(GRID, truth[task], color="black", ls=":", label="truth")
    ax.plot(GRID, fixed[task], color="C1", label="single noise level")
    ax.plot(GRID, learnt[task], color="C0", label="network's noise levels")
    ax.errorbar(
        SITES, readings[task], noise[task].sqrt(), fmt="o", color="0.3", ms=4, lw=0.8, label="readings, learnt sd"
    )
    ax.set(xlabel="x", title=f"New task {task + 1}")
others[0].legend(fontsize="small")
figure.savefig("network_through_the_mode.png", dpi=110)
print("Wrote network_through_the_mode.png")
