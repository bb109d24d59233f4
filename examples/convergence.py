"""As knots are added, the mode approaches the constrained spline.

That spline is the increasing function f that minimises `|f|^2 + sum((y - f(x))^2) / noise`, in the norm of the kernel's
Hilbert space. The reference below computes it without the package and without a basis: from the kernel and its
derivatives, with the slope held non-negative at 2,001 points.
"""

import gpytorch
import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.optimize import nnls

from gpytorch_constraints import BasisGP, BSplineBasis, HatBasis, Increasing

X = np.array([0.04, 0.17, 0.31, 0.46, 0.58, 0.73, 0.92])
Y = np.array([-0.9, -0.5, -0.65, -0.1, 0.75, 0.6, 0.9])
LENGTHSCALE, NOISE = 0.3, 0.01
GRID = np.linspace(0, 1, 1000)


def matern(first: np.ndarray, second: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Under a Matern 5/2 kernel, the covariances of value with value, value with slope, and slope with slope."""
    rate = np.sqrt(5) / LENGTHSCALE
    gap = rate * (first[:, None] - second)
    r, decay = np.abs(gap), np.exp(-np.abs(gap))
    return (1 + r + r**2 / 3) * decay, rate / 3 * gap * (1 + r) * decay, rate**2 / 3 * (1 + r - r**2) * decay


def constrained_spline(count: int) -> np.ndarray:
    """The dual problem has one multiplier per point, and is a non-negative least squares."""
    sites = np.linspace(0, 1, count)
    noisy, with_slopes = matern(X, X)[0] + NOISE * np.eye(len(X)), matern(X, sites)[1]
    gain = np.linalg.solve(noisy, with_slopes)
    root = np.linalg.cholesky(matern(sites, sites)[2] - with_slopes.T @ gain)
    multipliers, _ = nnls(root.T, -np.linalg.solve(root, gain.T @ Y), maxiter=100 * count)
    weights = np.linalg.solve(noisy, Y) - gain @ multipliers
    return matern(GRID, X)[0] @ weights + matern(GRID, sites)[1] @ multipliers


def mode(basis: BSplineBasis) -> np.ndarray:
    kernel = gpytorch.kernels.MaternKernel(nu=2.5).double().initialize(lengthscale=torch.tensor(LENGTHSCALE).double())
    model = BasisGP(X, Y, basis, Increasing(), noise=NOISE, mean_module=gpytorch.means.ZeroMean(), covar_module=kernel)
    with torch.no_grad():
        return model.eval()(GRID).mode.numpy()


reference = constrained_spline(2001)
print(f"The reference moves by {np.abs(reference - constrained_spline(1001)).max():.1e} with half as many points.")

sizes = [6, 9, 13, 19, 28, 42, 63, 94, 141, 211]
modes = {
    "hats": [mode(HatBasis.uniform((0, 1), size)) for size in sizes],
    "cubic splines": [mode(BSplineBasis.uniform((0, 1), size - 2)) for size in sizes],
}
errors = {name: np.abs(np.array(curves) - reference).max(-1) for name, curves in modes.items()}
print("Largest error of the mode\nfunctions      hats  cubic splines")
for size, hats, cubic in zip(sizes, *errors.values(), strict=True):
    print(f"{size:>9}  {hats:>8.1e}  {cubic:>13.1e}")

figure, (left, right) = plt.subplots(1, 2, figsize=(10, 3.8), layout="constrained")
for size, curve, color in zip(sizes[:6:2], modes["hats"][:6:2], ("C1", "C2", "C0"), strict=True):
    left.plot(GRID, curve, color=color, lw=1.2, label=f"{size} hats")
left.plot(GRID, reference, color="black", ls=":", label="constrained spline")
left.scatter(X, Y, s=20, color="0.1", label="data", zorder=3)
left.set(xlabel="x", ylabel="mode")
left.legend()
for name, error in errors.items():
    order = -np.polyfit(np.log(sizes), np.log(error), 1)[0]
    print(f"With m {name}, the error falls as m^-{order:.1f}.")
    right.loglog(sizes, error, "o-", label=f"{name}: order {order:.1f}")
right.set(xlabel="basis functions", ylabel="largest error of the mode")
right.legend()
figure.savefig("convergence.png", dpi=110)
print("Wrote convergence.png")
