"""Modes, means and likelihoods that lineqGPR 0.3.0 gave, each recomputed independently."""

import json
from pathlib import Path

import gpytorch
import pytest
import torch
from basis_support import log_likelihood
from torch.testing import assert_close

from gpytorch_constraints import BasisGP, Bounded, Convex, Decreasing, HatBasis, Increasing

CASES = sorted(Path(__file__).parent.glob("reference/*.json"))


def model_of(case, **options):
    kernels = []
    for block, outputscale in zip(case["blocks"], case["outputscale"], strict=True):
        nu = {"matern32": 1.5, "matern52": 2.5}[case["kernel"]]
        parts = [gpytorch.kernels.MaternKernel(nu, active_dims=[i]).double() for i in range(len(block))]
        for part, number in zip(parts, block, strict=True):
            part.lengthscale = torch.tensor(case["lengthscale"][number], dtype=torch.float64)
        kernels.append(gpytorch.kernels.ScaleKernel(gpytorch.kernels.ProductKernel(*parts)).double())
        kernels[-1].outputscale = torch.tensor(outputscale, dtype=torch.float64)
    kinds = {"increasing": Increasing, "decreasing": Decreasing, "convex": Convex}
    shapes = [
        Bounded(item["lower"], item["upper"]) if item["type"] == "bounds" else kinds[item["type"]](item["dim"])
        for item in case["constraints"]
    ]
    likelihood = gpytorch.likelihoods.GaussianLikelihood().double()
    likelihood.noise = torch.tensor(case["noise"], dtype=torch.float64)
    basis, mean = HatBasis(case["knots"], blocks=case["blocks"]), gpytorch.means.ZeroMean()
    return BasisGP(
        case["x"], case["y"], basis, shapes, likelihood=likelihood, mean_module=mean, covar_module=kernels, **options
    )


@pytest.mark.parametrize("solver", ["auto", "torch", "qpth"])
@pytest.mark.parametrize("path", CASES, ids=lambda path: path.stem)
def test_mode_mean_and_likelihood(path, solver):
    case = json.loads(path.read_text())
    model = model_of(case, solver=solver)
    tolerance = 1e-4 if "block_additive" in path.stem else 1e-6
    assert -log_likelihood(model).item() == pytest.approx(case["neg_log_likelihood"], abs=tolerance)
    model.eval()
    mode, mean = model(case["x_test"]).mode, model.unconstrained_posterior(case["x_test"]).mean
    assert_close(mode, torch.tensor(case["mode_test"], dtype=torch.float64), atol=1e-6, rtol=0)
    assert_close(mean, torch.tensor(case["mean_test"], dtype=torch.float64), atol=1e-6, rtol=0)
