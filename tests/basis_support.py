"""Basis models for tests, and their answers by independent means: SciPy's splines, dense algebra and Clarabel."""

import functools
import itertools

import clarabel
import gpytorch
import numpy as np
import scipy.linalg
import scipy.sparse
import torch
from scipy.interpolate import BSpline

from gpytorch_constraints import (
    BasisGP,
    Bounded,
    BSplineBasis,
    Concave,
    Convex,
    Decreasing,
    HatBasis,
    Increasing,
    Slope,
    fit_mll,
)
from gpytorch_constraints.limits import derivative_limits


def unit_box(inputs):
    return [[0.0] * inputs, [1.0] * inputs]


def uniform(*shape):
    return torch.rand(*shape, dtype=torch.float64)


def line(count, start=0.0, end=1.0):
    return torch.linspace(start, end, count, dtype=torch.float64)


def kernel(lengthscale=0.3, outputscale=1.0, nu=2.5, **options):
    base = gpytorch.kernels.RBFKernel(**options) if nu is None else gpytorch.kernels.MaternKernel(nu, **options)
    scaled = gpytorch.kernels.ScaleKernel(base, batch_shape=base.batch_shape).double()
    base.lengthscale, scaled.outputscale = (torch.as_tensor(v, dtype=torch.float64) for v in (lengthscale, outputscale))
    return scaled


def fixed_model(x, y, basis, shapes=(), *, noise=0.01, lengthscale=0.4, nu=2.5, **options):
    """A model with zero mean, unit variance and known noise, in eval mode."""
    options.setdefault("mean_module", gpytorch.means.ZeroMean())
    options.setdefault("covar_module", [kernel(lengthscale, nu=nu) for _ in basis.blocks])
    return BasisGP(x, y, basis, shapes, noise=noise, **options).eval()


def mll_of(model):
    return gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)


def fitted(model, **options):
    fit_mll(mll_of(model), progress=False, **options)
    return model


def log_likelihood(model):
    model.train()
    return model.likelihood(model(*model.train_inputs)).log_prob(model.train_targets)


def _splines(basis, number):
    knots, degree = basis.knots[number].numpy(), basis.degrees[number]
    extended = np.r_[[knots[0]] * degree, knots, [knots[-1]] * degree]
    size = len(extended) - degree - 1
    points = np.array([extended[i + 1 : i + degree + 1].mean() for i in range(size)]).clip(knots[0], knots[-1])
    return BSpline(extended, np.eye(size), degree), points


def cardinal_features(basis, x):
    """The matrix from the values at each block's Greville points to the function at x."""
    x, parts = np.asarray(x).reshape(len(x), -1), []
    for block in basis.blocks:
        part = np.ones((len(x), 1))
        for number in block:
            splines, points = _splines(basis, number)
            own = splines(x[:, number]) @ np.linalg.inv(splines(points))
            part = (part[:, :, None] * own[:, None, :]).reshape(len(x), -1)
        parts.append(part)
    return np.hstack(parts)


def prior_covariance(model):
    """Of the values at the Greville points, for a model with a list of kernels."""
    parts = []
    for block, own in zip(model.basis.blocks, model.covar_module, strict=True):
        points = torch.tensor(list(itertools.product(*(_splines(model.basis, i)[1] for i in block))))
        matrix = own(points).to_dense().detach().numpy()
        parts.append(matrix + 1e-10 * matrix.diagonal().mean() * np.eye(len(matrix)))
    return functools.reduce(scipy.linalg.block_diag, parts)


def dense_posterior(model):
    """The mean and a root of the values at the Greville points, for a zero prior mean."""
    features = cardinal_features(model.basis, model.train_inputs[0].detach())
    weights = model.likelihood.noise.detach().numpy() ** -0.5 * np.ones(len(features))
    root = np.linalg.cholesky(prior_covariance(model))
    design = features @ root * weights[:, None]
    factor = np.linalg.inv(np.linalg.cholesky(np.eye(len(root)) + design.T @ design)).T
    targets = model.train_targets.detach().numpy() * weights
    return root @ factor @ (factor.T @ design.T @ targets), root @ factor


def dense_mode(model, rows, limits, x):
    """The mode at x subject to `rows @ values <= limits`."""
    mean, root = dense_posterior(model)
    matrix, settings = rows @ root, clarabel.DefaultSettings()
    settings.verbose, settings.tol_gap_abs, settings.tol_gap_rel, settings.tol_feas = False, 1e-13, 1e-13, 1e-13
    size = np.linalg.norm(matrix, axis=1)
    solution = clarabel.DefaultSolver(
        scipy.sparse.identity(len(mean), format="csc"),
        np.zeros(len(mean)),
        scipy.sparse.csc_matrix(matrix / size[:, None]),
        (limits - rows @ mean) / size,
        [clarabel.NonnegativeConeT(len(rows))],
        settings,
    ).solve()
    return torch.from_numpy(cardinal_features(model.basis, x) @ (mean + root @ np.array(solution.x)))


def knot_grid(basis):
    return torch.cartesian_prod(*basis.knots).reshape(-1, len(basis.knots))


def worst_violation(function, shape, domain, count=500):
    """By finite differences of random length, in the units of f."""
    order, lower, upper = derivative_limits(shape)
    box = domain if shape.region is None else torch.tensor(shape.region, dtype=torch.float64).clamp(*domain)
    x = box[0] + (box[1] - box[0]) * (1.2 * uniform(count, box.shape[1]) - 0.1).clamp(0, 1)
    values, length = function(x), 1.0
    if order:
        other, middle = x.clone(), x.clone()
        other[:, shape.dim] = x[:, shape.dim] + uniform(count) ** 2 * (box[1, shape.dim] - x[:, shape.dim])
        middle, length = (x + other) / 2, (other - x)[:, shape.dim]
        values = function(other) - values if order == 1 else function(other) + values - 2 * function(middle)
    excesses = [sign * (values - limit * length) for sign, limit in ((-1, lower), (1, upper)) if limit is not None]
    return float(torch.stack(excesses).max())


def random_model(seed, **options):
    """Random knots, blocks, units and data, with shapes that a constant satisfies."""
    rng = np.random.default_rng(seed)
    inputs, degree = rng.integers(1, 7), int(rng.choice([1, 1, 2, 3]))
    start, width, scale = rng.normal(size=inputs) * 10, 10 ** rng.uniform(-2, 2, inputs), 10 ** rng.uniform(-3, 3)
    order, blocks = rng.permutation(inputs).tolist()[: max(1, inputs - rng.integers(2))], []
    while order:
        blocks.append([order.pop() for _ in range(min(len(order), rng.integers(1, 4 if degree == 1 else 3)))])
    counts = {i: rng.integers(2, (25, 7, 5)[len(block) - 1]) for block in blocks for i in block}
    steps = [np.r_[0, rng.uniform(0.1, 1, counts.get(i, 2) - 1).cumsum()] for i in range(inputs)]
    basis = BSplineBasis(
        [a + w * s / s[-1] for a, w, s in zip(start, width, steps, strict=True)], degree=degree, blocks=blocks
    )
    unit = rng.random((rng.integers(3, 120), inputs))
    y = scale * (5 + np.sin(unit @ rng.normal(size=inputs) * 4) + 0.2 * rng.normal(size=len(unit)))
    shapes = []
    for kind in rng.integers(7, size=rng.integers(1, 5)):
        dim = int(rng.integers(inputs))
        region = start + width * np.sort(rng.uniform(-0.3, 1.3, (2, inputs)).clip([[-1], [0.2]], [[0.8], [2]]), 0)
        region = region if rng.random() < 0.4 else None
        if kind < 4:
            shapes.append((Increasing, Decreasing, Convex, Concave)[kind](dim, region=region))
        elif kind == 4:
            shapes.append(Slope(dim, -scale / width[dim], 0.5 * scale / width[dim], region=region))
        else:
            shapes.append(Bounded(4.6 * scale, 5.3 * scale if kind == 5 else None, region=region))
    options.setdefault("noise", scale**2 * 10 ** rng.uniform(-8, -1))
    return BasisGP(start + width * unit, y, basis, shapes, **options).eval(), scale


def sum_that_must_be_positive():
    x, basis = uniform(100, 30), HatBasis.uniform(unit_box(30), 5, blocks=[[i] for i in range(30)])
    return fitted(BasisGP(x, (x[:, :10] - 0.5).sum(-1).clamp_min(0), basis, Bounded(lower=0)), num_restarts=0)


def mixed_directions():
    x, basis = uniform(80, 6), HatBasis.uniform(unit_box(6), 5, blocks=[[0], [1, 3], [2, 4], [5]])
    y = x[:, 0] ** 3 + torch.sin(5 * x[:, 1] * x[:, 3]) - x[:, 2] * (1 - x[:, 4]) + 0.2 * torch.randn(80)
    return fitted(BasisGP(x, y, basis, [Increasing([0, 4]), Decreasing(2)]), num_restarts=0)
