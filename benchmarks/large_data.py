"""Fitting and predicting on many rows with 200 basis functions: time, and peak memory beyond the data.

Each case runs in a process of its own, since the peak is the process's.
"""

import argparse
import resource
import subprocess
import sys
import time

import torch
from problems import fitted, stock_mll, unit_box
from timing import median_seconds

from gpytorch_constraints import BasisGP, BSplineBasis, HatBasis, Increasing

BASES = {
    "one-input": HatBasis.uniform((0, 1), 200),
    "cubic-tensor": BSplineBasis.uniform(unit_box(2), [8, 18]),
    "additive": HatBasis.uniform(unit_box(10), 20, blocks=[[i] for i in range(10)]),
}


def measure(name: str, rows: int) -> None:
    basis = BASES[name]
    torch.manual_seed(0)
    x = torch.rand(rows, len(basis.knots), dtype=torch.float64)
    y = 0.3 * torch.randn(rows, dtype=torch.float64)
    for column in x.T:
        y += torch.sigmoid(10 * column - 5)
    before, start = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss, time.perf_counter()
    model = fitted(BasisGP(x, y, basis, Increasing()))
    with torch.no_grad():
        error = (model(x).mode - y).std()
    seconds, peak = time.perf_counter() - start, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before
    mll = stock_mll(model.train())
    (step,) = median_seconds(lambda: mll(model(x), y).backward())
    print(f"{name}, {rows:,} rows: {seconds:.1f} s, {peak / 1e3:.0f} MB, step {step * 1e3:.1f} ms, error {error:.3f}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--botorch", action="store_true", help="import BoTorch first, which changes GPyTorch's settings"
    )
    parser.add_argument("--case", nargs=2, help="a basis and a number of rows")
    arguments = parser.parse_args()
    if arguments.botorch:
        import botorch  # noqa: F401
    if arguments.case:
        measure(arguments.case[0], int(arguments.case[1]))
    else:
        for name in BASES:
            for rows in (10**5, 10**6, 4 * 10**6):
                subprocess.run([sys.executable, *sys.argv, "--case", name, str(rows)], check=True)
