"""Solve problems of the Maros-Meszaros set, and compare with their known optima.

The folder holds the `.mat` files of qpsolvers/maros_meszaros_qpbenchmark, and `optima.json`, which maps each name to
its optimum without the constant term.
"""

import argparse
import json
import time
from pathlib import Path

import scipy.io
import scipy.sparse
import torch
from torch import Tensor

from gpytorch_constraints import QPLayer


def load(path: Path) -> list[Tensor]:
    """Q, p, G, h, A and b, from the file's `l <= Ax <= u`."""
    data = scipy.io.loadmat(path)
    Q, rows = (torch.tensor(scipy.sparse.csr_array(data[name]).toarray(), dtype=torch.float64) for name in "PA")
    p, lower, upper = (torch.tensor(data[name].astype(float)).flatten() for name in "qlu")
    equal = lower == upper
    G, h = torch.cat([rows[~equal], -rows[~equal]]), torch.cat([upper[~equal], -lower[~equal]])
    return [Q, p, G[h < 1e19], h[h < 1e19], rows[equal], upper[equal]]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--solvers", nargs="+", default=["auto", "torch"])
    options = parser.parse_args()
    for solver in options.solvers:
        errors = []
        for name, optimum in json.loads((options.folder / "optima.json").read_text()).items():
            Q, p, G, h, A, b = problem = load(options.folder / f"{name}.mat")
            start = time.perf_counter()
            z = QPLayer(solver=solver)(*problem)
            seconds = time.perf_counter() - start
            gap = abs(z @ Q @ z / 2 + p @ z - optimum) / max(1, abs(optimum))
            excess = torch.cat([(G @ z - h) / h.abs().clamp_min(1), (A @ z - b).abs() / b.abs().clamp_min(1)]).max()
            errors.append(max(gap, excess))
            print(f"{solver:<6}{name:<10}{seconds * 1e3:8.1f} ms   objective {gap:.0e}   violation {excess:.0e}")
        print(
            f"{solver}: {sum(error < 1e-6 for error in errors)} of {len(errors)} within 1e-6; worst {max(errors):.0e}"
        )
