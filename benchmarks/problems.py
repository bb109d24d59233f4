"""Problems that several benchmarks share. The two test functions are from Deronzier et al.'s block-additive GP."""

import gpytorch
import torch
from scipy.stats import qmc
from torch import Tensor

from gpytorch_constraints import BasisGP, HatBasis, Increasing, fit_mll


def arctangents(x: Tensor) -> Tensor:
    """A sum over pairs of inputs. The weights are those behind the published table."""
    pairs = x.shape[-1] // 2
    weights = 5 * (1 - torch.arange(1, pairs + 1).to(x) / (pairs + 1))
    return torch.atan(weights * (x[..., ::2] + 2 * x[..., 1::2])).sum(-1)


def six_inputs(x: Tensor) -> Tensor:
    return 2 * x[:, 0] * x[:, 2] + torch.sin(x[:, 1] * x[:, 3]) + torch.atan(3 * x[:, 4] + 5 * x[:, 5])


def design(rows: int, inputs: int, seed: int) -> Tensor:
    """A Latin hypercube."""
    return torch.from_numpy(qmc.LatinHypercube(inputs, seed=seed).random(rows))


def unit_box(inputs: int) -> list[list[float]]:
    return [[0.0] * inputs, [1.0] * inputs]


def pair_basis(inputs: int) -> HatBasis:
    return HatBasis.uniform(unit_box(inputs), 6, blocks=[[i, i + 1] for i in range(0, inputs, 2)])


def pair_model(x: Tensor, **modules: object) -> BasisGP:
    return BasisGP(x, arctangents(x), pair_basis(x.shape[-1]), Increasing(), **modules)


def stock_mll(model: BasisGP) -> gpytorch.mlls.ExactMarginalLogLikelihood:
    return gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)


def fitted(model: BasisGP) -> BasisGP:
    fit_mll(stock_mll(model), progress=False)
    return model


def q2(prediction: Tensor, truth: Tensor) -> float:
    return float(1 - (prediction.detach() - truth).square().mean() / truth.var())


def random_qp(batch: int, size: int) -> list[Tensor]:
    """Q, p, G and h of strictly convex problems with twice as many inequalities as variables."""
    root, G = (torch.randn(batch, rows, size, dtype=torch.float64) / size**0.5 for rows in (size, 2 * size))
    h = (G @ torch.randn_like(G[:, :1].mT)).squeeze(-1) + torch.rand(batch, 2 * size)
    return [part.requires_grad_() for part in (root @ root.mT + 0.1 * torch.eye(size), torch.randn_like(G[:, 0]), G, h)]
