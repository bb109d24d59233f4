"""Building a block-additive model and getting its mode at 1,000 points, against quadprog's solve alone.

quadprog gets the same problem, whitened by the prior, with its dense matrices built outside the timing.
"""

import argparse
import time

import quadprog
import torch
from problems import design, fitted, pair_model
from timing import median_seconds
from torch import Tensor
from torch.profiler import ProfilerActivity, profile

from gpytorch_constraints import BasisGP
from gpytorch_constraints.basis.conditioning import Conditioned
from gpytorch_constraints.basis.features import spline_values


@torch.no_grad()
def build_and_predict(x: Tensor, test_x: Tensor, like: BasisGP | None = None) -> Tensor:
    model = pair_model(x).eval()
    for parameter, value in zip(model.parameters(), (like or model).parameters(), strict=True):
        parameter.copy_(value)
    return model(test_x).mode


@torch.no_grad()
def with_quadprog(model: BasisGP, test_x: Tensor) -> tuple[float, Tensor]:
    prior, observations, rows, limits = model._problem()
    gaussian = Conditioned(prior, observations)
    (G, h), A = rows.in_coordinates(prior.mean, gaussian.prior_root, limits), gaussian.design
    arrays = [part.contiguous().numpy() for part in (A.T @ A + torch.eye(A.shape[1]), gaussian.residual @ A, -G.T, -h)]
    start = time.perf_counter()
    w = quadprog.solve_qp(*arrays)[0]
    seconds = time.perf_counter() - start
    return seconds, spline_values(prior.groups, test_x, gaussian.coefficients(torch.from_numpy(w))) + model._data.offset


def peak_megabytes(inputs: int) -> float:
    x = design(100, inputs, 0)
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as record:
        build_and_predict(x, x)
    events = sorted(
        (e for e in record.profiler.kineto_results.events() if e.name() == "[memory]"), key=lambda e: e.start_ns()
    )
    return float(torch.tensor([event.nbytes() for event in events]).cumsum(0).max()) / 1e6


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, nargs="+", default=[10, 40, 120])
    for inputs in parser.parse_args().inputs:
        x, test_x = design(3 * inputs, inputs, 0), design(1000, inputs, 1)
        for name, model in (("initial", pair_model(x).eval()), ("fitted", fitted(pair_model(x)))):
            (ours,) = median_seconds(lambda x=x, test_x=test_x, model=model: build_and_predict(x, test_x, model))
            theirs, mode = with_quadprog(model, test_x)
            print(
                f"D = {inputs}, {name} hyperparameters: ours {ours * 1e3:.1f} ms, quadprog {theirs * 1e3:.1f} ms "
                f"({theirs / ours:.1f}x), off by {(mode - build_and_predict(x, test_x, model)).abs().max():.0e}"
            )
    print(
        "peak tensor memory at 100 rows:",
        ", ".join(f"{d // 2} blocks {peak_megabytes(d):.0f} MB" for d in (100, 400, 1600)),
    )
