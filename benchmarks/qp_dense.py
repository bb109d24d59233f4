"""Forward plus backward through dense QP layers: ours, qpth, proxsuite and moreau.

The problems are random and strictly convex, with twice as many inequalities as variables, and each member has its own
matrices. Gradients are taken in Q, p, G and h. Errors are against quadprog, on the first four members.
"""

import os
import warnings
from collections.abc import Callable

import moreau
import quadprog
import torch
from moreau.torch import Solver
from problems import random_qp
from proxsuite.torch.qplayer import QPFunction as ProxFunction
from qpth.qp import QPFunction
from timing import median_seconds
from torch import Tensor

from gpytorch_constraints import QPLayer

Layer = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def moreau_layer(batch: int, size: int, method: str) -> Layer:
    """Its set-up, which can be reused from call to call, is not timed."""
    pattern = [
        part for rows in (size, 2 * size) for part in (torch.arange(rows + 1) * size, torch.arange(size).repeat(rows))
    ]
    settings = moreau.Settings(solver=method, device="cpu", batch_size=batch, enable_grad=True)
    solver = Solver(size, 2 * size, *pattern, cones=moreau.Cones(num_nonneg_cones=2 * size), settings=settings)
    return lambda Q, p, G, h: solver.solve(Q.flatten(1), G.flatten(1), p, h).x.view(batch, size)


def layers(batch: int, size: int) -> dict[str, Layer]:
    none = torch.empty(0)
    return {
        "ours, auto": QPLayer(),
        "ours, torch": QPLayer(solver="torch"),
        "qpth": lambda *data: QPFunction(verbose=-1, check_Q_spd=False)(*data, none, none),
        "proxsuite": lambda Q, p, G, h: ProxFunction(omp_parallel=True)(
            Q, p, none, none, G, torch.full_like(h, -1e20), h
        )[0],
        "moreau, interior point": moreau_layer(batch, size, "ipm"),
        "moreau, active set": moreau_layer(batch, size, "active_set"),
    }


if __name__ == "__main__":
    # proxsuite takes half of the cores that it sees, and sets that count for torch too.
    cores = torch.get_num_threads()
    os.cpu_count = lambda: 2 * cores
    warnings.simplefilter("ignore")
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    for batch, size in ((1, 50), (256, 50), (32, 200)):
        data, weights = random_qp(batch, size), torch.randn(batch, size)
        members = zip(*(part.detach().numpy()[:4] for part in data), strict=True)
        exact = torch.stack([torch.tensor(quadprog.solve_qp(Q, -p, -G.T, -h)[0]) for Q, p, G, h in members])
        print(f"\n{batch} x {size}")
        ours = None
        for name, layer in layers(batch, size).items():

            def call(layer: Layer = layer, data: list[Tensor] = data, weights: Tensor = weights) -> tuple[Tensor, ...]:
                return torch.autograd.grad(layer(*data), data, weights)

            (seconds,) = median_seconds(call, budget=1)
            ours, error, gradient = ours or (seconds, call()[1]), (layer(*data)[:4] - exact).abs().max(), call()[1]
            print(
                f"  {name:<24}{seconds * 1e3:9.2f} ms {seconds / ours[0]:6.1f}x   error {error:.0e}   "
                f"gradient in p differs by {(gradient - ours[1]).abs().max():.0e}"
            )
