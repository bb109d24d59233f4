"""Every feature on the inputs' device: with "meta" as the default, on simulated CUDA, and on CUDA if there is one."""

import contextlib
import functools

import pytest
import torch
from device_cases import CASES, chance_fit, moved_and_loaded_basis_model, structure_search
from gpytorch.mlls import ExactMarginalLogLikelihood
from simulated_cuda import DEVICE, simulated_cuda
from support import grid, uniform
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpytorch_constraints import BasisGP, HatBasis, Increasing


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


@functools.cache
def on_the_cpu(case):
    torch.manual_seed(0)
    return [part.detach() for part in case("cpu")()]


def check_against_the_cpu(case, device, context):
    with context:
        result = case(device)()
        assert all(part.is_cuda for part in result)
        result = [part.cpu() for part in result]
    assert_close(result, on_the_cpu(case), atol=5e-3, rtol=0)


# These run GPyTorch's own constructors or predictions, which do use the default device.
IN_GPYTORCH = (chance_fit, moved_and_loaded_basis_model, structure_search)


@pytest.mark.parametrize("case", [case for case in CASES if case not in IN_GPYTORCH])
def test_no_tensor_is_made_on_the_default_device(case):
    run = case("cpu")
    with only_the_inputs_device():
        result = run()
    assert_close(list(result), on_the_cpu(case))


@pytest.mark.parametrize("case", CASES)
def test_a_simulated_gpu_agrees_with_the_cpu(case):
    check_against_the_cpu(case, DEVICE, simulated_cuda())


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
@pytest.mark.parametrize("case", CASES)
def test_cuda_agrees_with_the_cpu(case):
    check_against_the_cpu(case, "cuda", contextlib.nullcontext())


@pytest.mark.parametrize(
    "fault",
    [
        lambda x: x + torch.ones(3),
        lambda x: x[:2].numpy(),
        lambda x: x.long() @ x.long(),
        lambda x: torch.ones(3)[x > 0],
        lambda x: torch.empty_like(x).normal_(generator=torch.Generator()),
        lambda x: torch.cat([x, x.cpu()]),
    ],
)
def test_the_simulation_catches_planted_faults(fault):
    with simulated_cuda(), pytest.raises((RuntimeError, TypeError), match=r"CUDA|another device"):
        fault(torch.ones(3, device=DEVICE))


def basis_batch(x, y):
    model = BasisGP(x, y, HatBasis.uniform((0, 1), 8), Increasing(), num_draws=100)
    ExactMarginalLogLikelihood(model.likelihood, model)(model(x), y).sum().backward()
    return model.eval()(x).mean


def test_the_host_does_not_wait_for_each_member_of_a_basis_batch():
    counts = []
    for members in (2, 24):
        with simulated_cuda() as device:
            x = grid(10).view(-1, 1).to(DEVICE)
            basis_batch(x, x.T + 0.05 * uniform(2, 10).repeat(members // 2, 1).to(DEVICE))
        counts.append(sum(device.waits.values()))
    assert counts[1] - counts[0] < 22
