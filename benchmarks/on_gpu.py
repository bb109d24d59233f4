"""Every CUDA test and benchmark. It needs pytest, but neither qpth nor daqp; `--qpth` adds that comparison."""

import argparse
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

import torch
from problems import random_qp
from timing import median_seconds
from torch import Tensor

from gpytorch_constraints import QPLayer

HERE = Path(__file__).parent


def qp_seconds(layer: Callable[..., Tensor], data: list[Tensor]) -> float:
    """Forward plus backward. Reading a gradient waits for the device."""
    return median_seconds(lambda: torch.autograd.grad(layer(*data).sum(), data)[1].cpu())[0]


def compare_qps(device: str, members: int, with_qpth: bool) -> None:
    for batch, size in ((members, 50), (members // 8, 200)):
        data = random_qp(batch, size)
        on_device = [part.detach().to(device).requires_grad_() for part in data]
        ours, cpu = qp_seconds(QPLayer(solver="torch"), on_device), qp_seconds(QPLayer(solver="torch"), data)
        line = f"QP, {batch} x {size}: {ours * 1e3:.1f} ms; on the CPU {cpu / ours:.1f}x"
        if with_qpth:
            from qpth.qp import QPFunction

            none = on_device[0].new_empty(0)
            peer = qp_seconds(
                lambda *parts, none=none: QPFunction(verbose=-1, check_Q_spd=False)(*parts, none, none), on_device
            )
            line += f"; qpth {peer / ours:.1f}x"
        print(line, flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--batch", type=int, default=1024)
    parser.add_argument("--qpth", action="store_true")
    arguments = parser.parse_args()
    if arguments.device != "cpu" and not torch.cuda.is_available():
        sys.exit("No CUDA device is available. To try the command itself, pass --device cpu --batch 16.")
    torch.manual_seed(0)
    tests = [str(path) for path in HERE.parent.glob("tests/**/test_*.py") if "cuda" in path.read_text()]
    device, batch = ["--device", arguments.device], str(arguments.batch)
    commands = [
        ["-m", "pytest", "-q", "-k", "cuda", *tests],
        [HERE / "basis_batches.py", *device, "--batch", batch, "--solver", "torch"],
        [HERE / "chance_batches.py", *device, "--members", batch],
    ]
    failures = [subprocess.run([sys.executable, *command], cwd=HERE.parent).returncode for command in commands]
    compare_qps(arguments.device, arguments.batch, arguments.qpth)
    sys.exit(any(failures))
