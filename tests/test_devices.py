"""No tensor may be made on the default device: with that set to "meta", any such tensor is caught without a GPU."""

import contextlib

import pytest
import torch
from linear_operator.operators import RootLinearOperator
from qp_problems import random_qp
from support import grid, make_gp, normal
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpytorch_constraints import (
    BlockDiagonal,
    Bounded,
    ChanceConstraint,
    Increasing,
    QPLayer,
    lanczos_root,
    srd_probability,
)


class NoMeta(TorchDispatchMode):
    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        result = function(*arguments, **(options or {}))
        assert not any(isinstance(item, torch.Tensor) and item.is_meta for item in tree_leaves(result)), function
        return result


@contextlib.contextmanager
def only_the_inputs_device():
    torch.set_default_device("meta")
    try:
        with NoMeta():
            yield
    finally:
        torch.set_default_device(None)


def probability(device):
    factor, mean = normal(70, 5).to(device).requires_grad_(), normal(70).to(device)
    return lambda: torch.autograd.grad(srd_probability(mean, lanczos_root(factor @ factor.T), -9, 6, seed=41), factor)


def chance_constraint(device):
    model = make_gp(grid(12), grid(12), noise=0.02).to(device)
    chance = ChanceConstraint([Increasing(), Bounded(-0.2)], (0, 1))

    def run():
        chance.step(model)
        return chance.probability(model), chance.penalty(model), chance.verify(model).value

    return run


def quadratic_programs(device):
    Q, *rest = (part.to(device).requires_grad_() for part in random_qp(8, 12, 1, batch=(2,)))
    structured = BlockDiagonal(Q[0, :3, :3], Q[0, 3:, 3:]) + RootLinearOperator(Q[0, :, :1])
    rows = BlockDiagonal(rest[1][0, :4, :3], rest[1][0, 4:, 3:])

    def run():
        layer = QPLayer(solver="torch")
        z = layer(Q, *rest) + layer(structured, rest[0], rows, rest[2].abs())
        return z, *torch.autograd.grad(z.sum(), rest)

    return run


CASES = [probability, chance_constraint, quadratic_programs]


@pytest.mark.parametrize("case", CASES)
def test_work_stays_on_the_inputs_device(case):
    run = case("cpu")
    with only_the_inputs_device():
        result = run()
    assert_close(result, case("cpu")())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("case", CASES)
def test_cuda_agrees_with_the_cpu(case):
    result = case("cuda")()
    assert all(part.is_cuda for part in result)
    assert_close([part.cpu() for part in result], list(case("cpu")()), atol=5e-3, rtol=0)
