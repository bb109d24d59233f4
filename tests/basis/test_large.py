"""Many rows, in one process and in two."""

import os
import re
import subprocess
import sys
import tracemalloc
from pathlib import Path

import pytest
import torch
from basis_support import fitted, fixed_model, line, log_likelihood, mll_of, uniform, unit_box
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpytorch_constraints import BasisGP, Bounded, BSplineBasis, HatBasis, Increasing

ROOT = Path(__file__).parents[2]


class LargestTensor(TorchDispatchMode):
    """The most numbers that any operation, other than a view, reads or writes."""

    size = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        if not function.is_view:
            leaves = tree_leaves((arguments, result))
            self.size = max([self.size, *(item.numel() for item in leaves if isinstance(item, torch.Tensor))])
        return result


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
@pytest.mark.parametrize("per_row", [False, True])
def test_after_one_pass_a_training_step_never_touches_the_rows(dtype, per_row):
    x = uniform(50_000).to(dtype)
    model = BasisGP(x, x + torch.randn_like(x), HatBasis.uniform((0, 1), 20), noise=0.5 + x if per_row else None)
    mll, (x,), y = mll_of(model), model.train_inputs, model.train_targets
    mll(model(x), y).backward()
    with LargestTensor() as largest:
        mll(model(x), y).backward()
    assert largest.size < 5000


@pytest.mark.parametrize("knots", [4, 30])
def test_chunks_do_not_change_the_answer(monkeypatch, knots):
    x, basis = uniform(500, 2), HatBasis.uniform(unit_box(2), knots, blocks=[[0], [1]])

    def results():
        model = fixed_model(x, torch.sin(5 * x).sum(-1), basis, Increasing(), noise=0.01 + x[:, 0])
        return model(x).mode, model.block_modes(x), log_likelihood(model)

    whole = results()
    monkeypatch.setattr("gpytorch_constraints.basis.features._CHUNK_ENTRIES", 300)
    assert_close(results(), whole)


@pytest.mark.parametrize(
    ("inputs", "knots", "blocks", "targets", "shapes"),
    [
        (40, 100, [[i, i + 1] for i in range(0, 40, 2)], (5000,), ()),
        (4, 10, None, (9,), Increasing()),
        (2, 100, None, (9,), [Increasing(), Bounded(0, 1)]),
        (1, 1000, None, (5000, 9), ()),
    ],
)
def test_sizes_that_cannot_fit_are_refused_before_allocation(inputs, knots, blocks, targets, shapes):
    basis, x, y = (
        HatBasis.uniform(unit_box(inputs), knots, blocks=blocks),
        uniform(targets[-1], inputs),
        uniform(*targets),
    )
    tracemalloc.start()  # it sees NumPy's arrays
    try:
        with LargestTensor() as largest, pytest.raises(ValueError, match="Use fewer knots"):
            BasisGP(x, y, basis, shapes)
        assert largest.size < 1e6 and tracemalloc.get_traced_memory()[1] < 1e8
    finally:
        tracemalloc.stop()


def shard_results(rows, per_row, sharded):
    torch.manual_seed(0)
    x = uniform(300)
    y, noise = x + 0.3 * torch.sin(9 * x) + 0.1 * torch.randn(300), (0.01 + 0.02 * x)[rows] if per_row else None
    model = BasisGP(x[rows], y[rows], BSplineBasis.uniform((0, 1), 12), Increasing(), noise=noise, sharded=sharded)
    start = mll_of(model)(model(x[rows]), y[rows])
    posterior = fitted(model)(line(9), observation_noise=True)
    return [
        part.detach()
        for part in (start, posterior.mode, model.unconstrained_posterior(line(9)).variance, posterior._noise.mean())
    ]


def torchrun(script, *arguments):
    command = [
        sys.executable,
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr",
        "127.0.0.1",
        "--nproc-per-node",
        "2",
    ]
    done = subprocess.run(
        [*command, script, *arguments],
        capture_output=True,
        text=True,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "GLOO_SOCKET_IFNAME": "lo"},
        timeout=200,
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_two_ranks_equal_one_process(tmp_path):
    torchrun(__file__, tmp_path)
    expected = [shard_results(slice(None), per_row, sharded=False) for per_row in (False, True)]
    for rank in range(2):
        assert_close(torch.load(tmp_path / f"{rank}.pt"), expected, atol=1e-5, rtol=1e-4)


def test_the_torchrun_example():
    errors = re.findall(r"largest error (\d\.\d{4})", torchrun(ROOT / "examples/sharded.py"))
    assert len(errors) == 2 and errors[0] == errors[1] and float(errors[0]) < 0.02


if __name__ == "__main__":
    torch.distributed.init_process_group("gloo")
    rank = torch.distributed.get_rank()
    own = slice(5, None) if rank else slice(5)
    torch.save([shard_results(own, per_row, sharded=True) for per_row in (False, True)], f"{sys.argv[1]}/{rank}.pt")
    torch.distributed.destroy_process_group()
