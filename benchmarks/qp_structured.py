"""The mode of a monotone block-additive GP, as a structured QP: ours against daqp, quadprog and sparse piqp.

There are D inputs in pairs, 6 x 6 hat functions a pair, and 3 D observations. At D = 120 that is 2,160 variables and
3,600 rows. Each solver's matrices are built outside the timing, in the form that suits it. Ours is also timed
in the prior's whitened coordinates, where the features are dense.
"""

import argparse
import time
from collections.abc import Callable

import daqp
import gpytorch
import numpy as np
import piqp
import quadprog
import scipy.sparse as sparse
import torch
from linear_operator.operators import DiagLinearOperator, RootLinearOperator, SumLinearOperator
from timing import median_seconds
from torch import Tensor

from gpytorch_constraints import BlockDiagonal, QPLayer

KNOTS, NOISE_SD = 6, 0.01


def problem(inputs: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One block's prior precision and rows, and the features and targets divided by the noise's sd."""
    x, knots, identity = torch.rand(3 * inputs, inputs), torch.linspace(0, 1, KNOTS), torch.eye(KNOTS)
    weights = 5 * (1 - torch.arange(1, inputs // 2 + 1) / (inputs // 2 + 1))
    y = torch.atan(weights * (x[:, ::2] + 2 * x[:, 1::2])).sum(-1)
    hats = (1 - (x.unsqueeze(-1) - knots).abs() * (KNOTS - 1)).clamp_min(0)
    features = (hats[:, ::2, :, None] * hats[:, 1::2, None, :]).flatten(1)
    precision = gpytorch.kernels.MaternKernel()(knots).to_dense().detach().inverse().contiguous()
    precision, steps = (precision + precision.T) / 2, identity.diff(dim=0)
    rows = -torch.cat([torch.kron(steps, identity), torch.kron(identity, steps)])
    return torch.kron(precision, precision), rows, features / NOISE_SD, y / NOISE_SD


def solvers(inputs: int) -> dict[str, Callable[[], np.ndarray]]:
    precision, rows, features, y = problem(inputs)
    blocks, (count, size) = inputs // 2, features.shape
    Q, G = BlockDiagonal(*[precision] * blocks) + RootLinearOperator(features.T), BlockDiagonal(*[rows] * blocks)
    p, h = -features.T @ y, torch.zeros(G.shape[0])
    dense_Q, dense_G = Q.to_dense().numpy(), G.to_dense().numpy()

    root = torch.linalg.cholesky(precision.inverse())
    whitened = (features.view(count, blocks, -1) @ root).flatten(1).T
    white_Q = SumLinearOperator(DiagLinearOperator(torch.ones(size)), RootLinearOperator(whitened))
    white = white_Q, -whitened @ y, BlockDiagonal(*[rows @ root] * blocks), h

    # piqp keeps everything sparse by taking the residuals as variables.
    P = sparse.block_diag([precision.numpy()] * blocks + [sparse.identity(count)], format="csc")
    A = sparse.hstack([sparse.csc_matrix(features.numpy()), -sparse.identity(count)], format="csc")
    C = sparse.hstack([sparse.csc_matrix(dense_G), sparse.csc_matrix((len(h), count))], format="csc")

    def with_piqp() -> np.ndarray:
        solver = piqp.SparseSolver()
        solver.setup(P, np.zeros(size + count), A, y.numpy(), C, None, h.numpy())
        solver.solve()
        return solver.result.x[:size]

    return {
        "ours": lambda: QPLayer()(Q, p, G, h).numpy(),
        "ours, whitened": lambda: (QPLayer()(*white).view(blocks, -1) @ root.T).flatten().numpy(),
        "piqp, sparse": with_piqp,
        "daqp": lambda: daqp.solve(dense_Q, p.numpy(), dense_G, h.numpy(), primal_tol=1e-9)[0],
        "quadprog": lambda: quadprog.solve_qp(dense_Q, -p.numpy(), -dense_G.T, h.numpy())[0],
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, nargs="+", default=[10, 40, 120])
    torch.set_default_dtype(torch.float64)
    torch.manual_seed(0)
    for inputs in parser.parse_args().inputs:
        print(f"\nD = {inputs}")
        ours = None
        for name, solver in solvers(inputs).items():
            start, z = time.perf_counter(), solver()
            seconds = time.perf_counter() - start
            if seconds < 2:
                (seconds,) = median_seconds(solver)
            ours = ours or (seconds, z)
            print(
                f"  {name:<16}{seconds * 1e3:9.1f} ms {seconds / ours[0]:6.1f}x   off by {abs(z - ours[1]).max():.0e}"
            )
