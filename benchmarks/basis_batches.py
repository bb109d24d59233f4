"""A batch of small basis models against a loop over them. On another device, also against the same batch on the CPU."""

import argparse
import time
from collections.abc import Callable

import torch
from problems import fitted, stock_mll
from torch import Tensor

from gpytorch_constraints import BasisGP, HatBasis, Increasing


def model_of(x: Tensor, y: Tensor) -> BasisGP:
    return BasisGP(x, y, HatBasis.uniform((0, 1), 20), Increasing(), num_draws=500, solver=arguments.solver)


def mode(x: Tensor, y: Tensor) -> Tensor:
    return model_of(x, y).eval()(x).mode


def adam_then_mode(x: Tensor, y: Tensor) -> Tensor:
    model = model_of(x, y)
    mll, optimiser = stock_mll(model), torch.optim.Adam(model.parameters(), 0.1)
    for _ in range(20):
        optimiser.zero_grad()
        (-mll(model(x), y).sum()).backward()
        optimiser.step()
    return model.eval()(x).mode


def fit_mll_then_mode(x: Tensor, y: Tensor) -> Tensor:
    return fitted(model_of(x, y))(x).mode


def posterior_mean(x: Tensor, y: Tensor) -> Tensor:
    return model_of(x, y).eval()(x).mean


def timed(task: Callable[[], Tensor]) -> tuple[float, Tensor]:
    start = time.perf_counter()
    result = task().detach().cpu()
    return time.perf_counter() - start, result


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--solver", default="auto")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--looped", type=int, default=32, help="how many members the loop runs; its time is scaled up")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    x = torch.rand(arguments.batch, 25, 1, dtype=torch.float64)
    y = torch.sigmoid(10 * x[..., 0] - 5) + 0.1 * torch.randn(arguments.batch, 25)
    on_device, few = (x.to(arguments.device), y.to(arguments.device)), min(arguments.looped, arguments.batch)
    for task in (mode, adam_then_mode, fit_mll_then_mode, posterior_mean):
        task(on_device[0][:2], on_device[1][:2])
        seconds, batch = timed(lambda task=task: task(*on_device))
        loop, members = timed(lambda task=task: torch.stack(list(map(task, x[:few], y[:few]))))
        loop *= arguments.batch / few
        line = f"{task.__name__}: batch {seconds:.3f} s, CPU loop {loop:.2f} s ({loop / seconds:.0f}x)"
        if arguments.device != "cpu":
            line += f", CPU batch {timed(lambda task=task: task(x, y))[0] / seconds:.1f}x"
        print(f"{line}, off by {(batch[:few] - members).abs().max():.0e}", flush=True)
