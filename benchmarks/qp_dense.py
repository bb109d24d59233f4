"""Forward plus backward through dense QP layers: ours, qpth, proxsuite and moreau.

The problems are random and strictly convex, and each member has its own matrices. Gradients are taken in all the data.
Errors are against quadprog, on the first four members.
"""

import argparse
import functools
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

Layer = Callable[..., Tensor]
NONE = torch.empty(0, dtype=torch.float64)

# Members, variables, inequalities and equalities.
USUAL = [(1, 50, 100, 0), (256, 50, 100, 0), (32, 200, 400, 0)]
UNUSUAL = [(10_000, 3, 6, 0), (1, 1000, 2000, 0), (8, 20, 2000, 0), (256, 50, 100, 20)]


def problem(batch: int, size: int, inequalities: int, equalities: int) -> list[Tensor]:
    data = random_qp(batch, size)
    if (inequalities, equalities) == (2 * size, 0):
        return data
    rows = torch.randn(batch, inequalities + equalities, size) / size**0.5
    limits = (rows @ torch.randn(batch, size, 1)).squeeze(-1)
    (G, A), (h, b) = (part.tensor_split([inequalities], 1) for part in (rows, limits))
    return data[:2] + [part.contiguous().requires_grad_() for part in (G, h + torch.rand_like(h), A, b) if part.numel()]


def moreau_layer(batch: int, size: int, inequalities: int, equalities: int, method: str) -> Layer:
    """Its set-up, which can be reused from call to call, is not timed."""
    count = inequalities + equalities
    pattern = [
        part for rows in (size, count) for part in (torch.arange(rows + 1) * size, torch.arange(size).repeat(rows))
    ]
    settings = moreau.Settings(solver=method, device="cpu", batch_size=batch, enable_grad=True)
    cones = moreau.Cones(num_zero_cones=equalities, num_nonneg_cones=inequalities)
    solver = Solver(size, count, *pattern, cones=cones, settings=settings)

    def layer(Q: Tensor, p: Tensor, G: Tensor, h: Tensor, A: Tensor = NONE, b: Tensor = NONE) -> Tensor:
        if equalities:
            G, h = torch.cat([A, G], 1), torch.cat([b, h], 1)
        return solver.solve(Q.flatten(1), G.flatten(1), p, h).x.view(batch, size)

    return layer


def qpth_layer(Q: Tensor, p: Tensor, G: Tensor, h: Tensor, A: Tensor = NONE, b: Tensor = NONE) -> Tensor:
    return QPFunction(verbose=-1, check_Q_spd=False)(Q, p, G, h, A, b)


def proxsuite_layer(Q: Tensor, p: Tensor, G: Tensor, h: Tensor, A: Tensor = NONE, b: Tensor = NONE) -> Tensor:
    return ProxFunction(omp_parallel=True)(Q, p, A, b, G, torch.full_like(h, -1e20), h)[0]


def with_quadprog(Q: Tensor, p: Tensor, G: Tensor, h: Tensor, A: Tensor = NONE, b: Tensor = NONE) -> Tensor:
    arrays = (part.detach().numpy() for part in (Q, -p, -torch.cat([A, G]).T, -torch.cat([b, h])))
    return torch.from_numpy(quadprog.solve_qp(*arrays, len(b))[0])


LAYERS: dict[str, Callable[..., Layer]] = {
    "auto": lambda *shape: QPLayer(),
    "torch": lambda *shape: QPLayer(solver="torch"),
    "qpth": lambda *shape: qpth_layer,
    "proxsuite": lambda *shape: proxsuite_layer,
    "moreau-ipm": functools.partial(moreau_layer, method="ipm"),
    "moreau-active-set": functools.partial(moreau_layer, method="active_set"),
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--unusual", action="store_true", help="tiny, large and tall problems, and equalities")
    parser.add_argument("--layers", nargs="+", choices=LAYERS, default=list(LAYERS))
    options = parser.parse_args()
    # proxsuite takes half of the cores that it sees, and sets that count for torch too.
    cores = torch.get_num_threads()
    os.cpu_count = lambda: 2 * cores
    warnings.simplefilter("ignore")
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    for shape in UNUSUAL if options.unusual else USUAL:
        data, weights = problem(*shape), torch.randn(shape[:2])
        exact = torch.stack([with_quadprog(*member) for member in zip(*(part[:4] for part in data), strict=True)])
        print("\n{} x {}, with {} inequalities and {} equalities".format(*shape))
        first = None
        for name in options.layers:
            layer = LAYERS[name](*shape)

            def call(layer: Layer = layer, data: list[Tensor] = data, weights: Tensor = weights) -> tuple[Tensor, ...]:
                return torch.autograd.grad(layer(*data), data, weights)

            (seconds,) = median_seconds(call, budget=1)
            error, gradient = (layer(*data)[:4] - exact).abs().max(), call()[1]
            first = first or (seconds, gradient)
            print(
                f"  {name:<20}{seconds * 1e3:9.2f} ms {seconds / first[0]:6.1f}x   error {error:.0e}   "
                f"gradient in p differs by {(gradient - first[1]).abs().max():.0e}",
                flush=True,
            )
