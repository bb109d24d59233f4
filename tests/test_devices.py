"""No tensor may be made on the default device: with that set to "meta", any such tensor is caught without a GPU."""

import contextlib

import pytest
import torch
from gpytorch.mlls import ExactMarginalLogLikelihood
from linear_operator.operators import RootLinearOperator
from support import grid, make_gp, normal
from torch.testing import assert_close
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from gpytorch_constraints import (
    BasisGP,
    BlockDiagonal,
    Bounded,
    BSplineBasis,
    ChanceConstraint,
    HatBasis,
    Increasing,
    LinearInequality,
    QPLayer,
    Slope,
    TruncatedMLL,
    fit_mll,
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
    torch.manual_seed(0)
    root, p, G, A = (torch.randn(2, *shape, dtype=torch.float64) for shape in ((8, 9), (8,), (12, 8), (1, 8)))
    Q, *rest = (part.to(device).requires_grad_() for part in (root @ root.mT, p, G, G[..., 0].abs(), A, 0 * A[..., 0]))
    structured = BlockDiagonal(Q[0, :3, :3], Q[0, 3:, 3:]) + RootLinearOperator(Q[0, :, :1])
    rows = BlockDiagonal(rest[1][0, :4, :3], rest[1][0, 4:, 3:])

    def run():
        layer = QPLayer(solver="torch")
        z = layer(Q, *rest) + layer(structured, rest[0], rows, rest[2].abs())
        return z, *torch.autograd.grad(z.sum(), rest)

    return run


def basis_model(device, rows, knots):
    torch.manual_seed(0)
    x = torch.rand(2, rows, 3, dtype=torch.float64).to(device)
    basis = BSplineBasis.uniform([[0] * 3, [1] * 3], knots, degree=2, blocks=[[2], [0, 1]])
    shapes = [
        Increasing(0),
        Slope(2, upper=lambda x: 2 + x[..., 1], region=[[0] * 3, [0.7] * 3]),
        LinearInequality(x[0, :2], [1, -1], upper=3),
        Bounded(0.4, 9),
    ]
    return BasisGP(x, x.sum(-1), basis, shapes, noise=0.02 + 0.01 * x[..., 0], solver="torch"), x


def basis_mode(device):
    models = [basis_model(device, rows, 3) for rows in (9, 60)]

    def run():
        results = []
        for model, x in models:
            loss = ExactMarginalLogLikelihood(model.likelihood, model.train())(model(x), model.train_targets).sum()
            mode, parameter = model.eval()(x).mode, model.covar_module.raw_scales
            results += [loss, mode, *torch.autograd.grad(loss + mode.sum(), parameter)]
            results += [model.block_modes(x), model.unconstrained_posterior(x).variance]
        return results

    return run


def basis_draws(device):
    model, x = basis_model(device, 60, 2)

    def run():
        posterior = model.eval()(x[:, :3], observation_noise=True)
        # Scaled so that the Monte Carlo error between devices is within the tolerance.
        return [
            part / 20
            for part in (posterior.mean, posterior.stddev, posterior.quantile(0.4), posterior.sample((500,)).mean(0))
        ]

    return run


def basis_fits(device):
    x = grid(12).view(-1, 1).to(device)
    model = BasisGP(
        x, x[:, 0] ** 2 + 0.05 * (40 * x[:, 0]).sin(), HatBasis.uniform((0, 1), 6), Increasing(), solver="torch"
    )
    stock = ExactMarginalLogLikelihood(model.likelihood, model)

    def run():
        loss = fit_mll(stock, num_restarts=1, progress=False).loss
        return loss, TruncatedMLL(stock)(model.train()(x), model.train_targets)

    return run


CASES = [probability, chance_constraint, quadratic_programs, basis_mode, basis_draws, basis_fits]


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
