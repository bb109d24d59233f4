"""What users saved with a release must load in every later one, to the same predictions.

Run this file to add the fixtures that are missing. Never rewrite one that exists.
"""

from pathlib import Path

import gpytorch
import pytest
import torch
from torch.testing import assert_close

import gpytorch_constraints as gc

FOLDER = Path(__file__).parent / "saved"
X = torch.linspace(0, 1, 12, dtype=torch.float64)
Y = torch.sigmoid(8 * X - 4) + 0.03 * torch.sin(40 * X)
TABLE = torch.stack([X, (7 * X) % 1, (3 * X) % 1], -1)
POINTS = torch.linspace(0.05, 0.95, 7, dtype=torch.float64)


def fit(model):
    gc.fit_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model), num_restarts=1, progress=False)
    return model


def loaded(model, state_dict):
    model.load_state_dict(state_dict)
    return model.eval()


def matern():
    return gpytorch.kernels.ScaleKernel(gpytorch.kernels.MaternKernel())


def gp(kind, *arguments):
    class Model(kind):
        def __init__(self):
            super().__init__(X, Y, gpytorch.likelihoods.GaussianLikelihood(), *arguments)
            self.mean_module, self.covar_module = gpytorch.means.ConstantMean(), matern()

        def forward(self, x):
            return gpytorch.distributions.MultivariateNormal(self.mean_module(x), self.covar_module(x))

    return Model().double()


def plain():
    model = gp(gpytorch.models.ExactGP).eval()
    model.likelihood.noise = 0.002
    return model


def chance(level=0.9):
    return gc.ChanceConstraint([gc.Increasing(), gc.Bounded(-0.2)], (0, 1), level=level)


def inverse(y):
    operator = torch.ones(12, 12, dtype=torch.float64).tril() / 12
    return gc.LinearInverseGP(X, operator, y, gpytorch.likelihoods.GaussianLikelihood())


def gaussian(model):
    return [model(POINTS).mean, model(POINTS).variance]


def spline(model):
    x = POINTS.view(-1, 1).expand(-1, len(model.basis.knots))
    return [model(x).mode, model.unconstrained_posterior(x).variance]


BLOCKS = [[0], [1, 2]]
CASES = {  # how to make it, how to load it, and what it predicts
    "chance_constrained_gp": (
        lambda: fit(gp(gc.ChanceConstrainedGP, chance())),
        lambda saved: loaded(gp(gc.ChanceConstrainedGP, chance(0.5)), saved),
        lambda model: [*gaussian(model), torch.tensor(model.chance_constraint.level)],
    ),
    "corrected_gp": (
        lambda: gc.correct_posterior(plain(), chance()),
        lambda saved: gc.CorrectedGP.from_state_dict(saved, plain()),
        gaussian,
    ),
    "linear_inverse_gp": (lambda: fit(inverse(Y.cumsum(0) / 12)), lambda saved: loaded(inverse(X), saved), gaussian),
    "basis_gp": (
        lambda: fit(gc.BasisGP(X, Y, gc.BSplineBasis.uniform((0, 1), 7), [gc.Increasing(), gc.Bounded(0.05, 0.9)])),
        lambda saved: gc.BasisGP.from_state_dict(saved),
        spline,
    ),
    "block_additive_gp": (
        lambda: fit(
            gc.BasisGP(
                TABLE,
                Y,
                gc.HatBasis([[0, 0.4, 1]] * 3, blocks=BLOCKS),
                gc.Concave(0),
                noise=0.01,
                covar_module=[matern(), matern()],
            )
        ),
        lambda saved: gc.BasisGP.from_state_dict(saved, covar_module=[matern(), matern()]),
        spline,
    ),
    "maxmod": (
        lambda: gc.maxmod(TABLE, Y, gc.Increasing(), domain=[[0] * 3, [1] * 3]).model,
        lambda saved: gc.BasisGP.from_state_dict(saved),
        spline,
    ),
}


@pytest.mark.parametrize("name", CASES)
@torch.no_grad()
def test_it_loads_to_the_same_predictions(name):
    _, load, predict = CASES[name]
    saved = torch.load(FOLDER / f"{name}.pt", weights_only=True)
    assert_close(predict(load(saved["state_dict"])), saved["predictions"], atol=1e-7, rtol=1e-6)


if __name__ == "__main__":
    FOLDER.mkdir(exist_ok=True)
    for name, (make, _, predict) in CASES.items():
        if not (FOLDER / f"{name}.pt").exists():
            model = make()
            predictions = [part.detach().clone() for part in predict(model)]
            torch.save({"state_dict": model.state_dict(), "predictions": predictions}, FOLDER / f"{name}.pt")
