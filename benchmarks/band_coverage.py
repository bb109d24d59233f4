"""How often the 95% band of a default fit covers functions that sit on their constraints.

There are 30 rows with noise of sd 0.05, and the share is over 101 points and 40 data sets. The figure in brackets
counts a miss of under 0.005, a tenth of the noise, as a hit.
"""

import gpytorch
import torch
from problems import fitted

from gpytorch_constraints import BasisGP, Bounded, Convex, HatBasis, Increasing

CASES = {
    "sigmoid, increasing": (lambda x: torch.sigmoid(20 * (x - 0.5)), [Increasing()]),
    "flat, then rising": (lambda x: (2 * x - 1).clamp_min(0) ** 2, [Increasing()]),
    "logarithm, increasing": (lambda x: torch.log1p(10 * x) / 2.4, [Increasing()]),
    "parabola, non-negative": (lambda x: 3 * (x - 0.4) ** 2, [Bounded(0)]),
    "exponential decay, convex": (lambda x: torch.exp(-6 * x), [Convex()]),
    "straight line, convex": (lambda x: x, [Convex()]),
    "hinge, convex": (lambda x: (2 * x - 1).clamp_min(0), [Convex()]),
    "bump on zero, non-negative": (lambda x: torch.exp(-50 * (x - 0.4) ** 2), [Bounded(0)]),
    "sigmoid, increasing in [0, 1]": (lambda x: torch.sigmoid(20 * (x - 0.5)), [Increasing(), Bounded(0, 1)]),
}
SETS = torch.Size([40])


def plain_matern() -> gpytorch.kernels.Kernel:
    return gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel(batch_shape=SETS), batch_shape=SETS)


if __name__ == "__main__":
    torch.set_default_dtype(torch.float64)
    grid = torch.linspace(0, 1, 101)
    for name, (function, shapes) in CASES.items():
        torch.manual_seed(7)
        x, cells = torch.rand(*SETS, 30, 1), []
        y = function(x[..., 0]) + 0.05 * torch.randn(*SETS, 30)
        for knots, kernel in ((10, None), (30, None), (100, None), (30, plain_matern())):
            model = fitted(BasisGP(x, y, HatBasis.uniform((0, 1), knots), shapes, covar_module=kernel, num_draws=500))
            lower, upper = model(grid).confidence_region()
            miss = torch.maximum(lower - function(grid), function(grid) - upper)
            label = f"{knots} knots" if kernel is None else "plain Matern 5/2"
            cells.append(f"{label} {(miss <= 0).double().mean():.0%} ({(miss < 0.005).double().mean():.0%})")
        print(f"{name}: {', '.join(cells)}", flush=True)
