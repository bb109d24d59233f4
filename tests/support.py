"""Models for the tests, and answers computed without the package."""

import itertools

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.kernels import MaternKernel, RBFKernel, ScaleKernel

from gpytorch_constraints import ChanceConstrainedGP

F64 = torch.float64


def grid(count, lower=0.0, upper=1.0):
    return torch.linspace(lower, upper, count, dtype=F64)


def normal(*shape, seed=0):
    return torch.randn(shape, dtype=F64, generator=torch.Generator().manual_seed(seed))


def uniform(*shape, seed=0):
    return torch.rand(shape, dtype=F64, generator=torch.Generator().manual_seed(seed))


def paper_function(x):
    return 1 / (1 + (10 * x) ** 4) + 0.5 * torch.exp(-100 * (x - 0.5) ** 2)


PAPER_X = torch.tensor([0, 0.2, 0.4, 0.5, 0.6, 0.8, 1], dtype=F64)


def base_kernel(name, **options):
    return RBFKernel(**options) if name == "rbf" else MaternKernel(nu=name, **options)


class Prior:
    def forward(self, x):
        mean, covariance = self.mean_module(x), self.covar_module(x)
        multitask = isinstance(self.mean_module, gpytorch.means.MultitaskMean)
        return (MultitaskMultivariateNormal if multitask else MultivariateNormal)(mean, covariance)


class PlainGP(Prior, gpytorch.models.ExactGP):
    pass


class ConstrainedGP(Prior, ChanceConstrainedGP):
    pass


def make_gp(x, y, chance=None, *, kernel="rbf", mean=None, likelihood=None, batch=(), **values):
    """An exact GP, constrained if `chance` is given. `values` may set lengthscale, outputscale, noise and constant."""
    batch = torch.Size(batch)
    likelihood = likelihood or gpytorch.likelihoods.GaussianLikelihood(batch_shape=batch)
    model = PlainGP(x, y, likelihood) if chance is None else ConstrainedGP(x, y, likelihood, chance)
    inputs = model.train_inputs[0]
    if not isinstance(kernel, gpytorch.kernels.Kernel):
        kernel = ScaleKernel(base_kernel(kernel, ard_num_dims=inputs.shape[-1], batch_shape=batch), batch_shape=batch)
    model.mean_module = mean or gpytorch.means.ConstantMean(batch_shape=batch)
    model.covar_module = kernel
    model.to(inputs.dtype)
    owners = {"noise": likelihood, "outputscale": kernel, "constant": model.mean_module}
    for name, value in values.items():
        setattr(owners.get(name) or kernel.base_kernel, name, torch.as_tensor(value, dtype=inputs.dtype))
    return model


def paper_gp(dtype=F64):
    """The fit of the paper's function by marginal likelihood, with a known noise of standard deviation 0.01."""
    x = PAPER_X.to(dtype)
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(torch.full_like(x, 1e-4))
    mean = gpytorch.means.ZeroMean()
    return make_gp(x, paper_function(x), likelihood=likelihood, mean=mean, lengthscale=0.111, outputscale=0.448**2)


class VariationalGP(Prior, gpytorch.models.ApproximateGP):
    def __init__(self, inducing, kernel="rbf"):
        distribution = gpytorch.variational.CholeskyVariationalDistribution(len(inducing))
        super().__init__(gpytorch.variational.VariationalStrategy(self, inducing, distribution, False))
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = ScaleKernel(base_kernel(kernel))
        self.to(inducing.dtype)


class DeepGP(gpytorch.models.ExactGP):
    def __init__(self, x, y, rescale=False):
        super().__init__(x, y, gpytorch.likelihoods.GaussianLikelihood())
        layers = [torch.nn.Linear(1, 6), torch.nn.Tanh(), torch.nn.Linear(6, 2)]
        self.network = torch.nn.Sequential(*layers, *[gpytorch.utils.grid.ScaleToBounds(-1.0, 1.0)] * rescale)
        self.mean_module = gpytorch.means.ConstantMean()
        self.covar_module = ScaleKernel(RBFKernel())
        self.to(x.dtype)

    def forward(self, x):
        return Prior.forward(self, self.network(x))


def multitask_gp(x, y, chance=None):
    return make_gp(
        x,
        y,
        chance,
        kernel=gpytorch.kernels.MultitaskKernel(RBFKernel(), y.shape[-1]),
        mean=gpytorch.means.MultitaskMean(gpytorch.means.ConstantMean(), y.shape[-1]),
        likelihood=gpytorch.likelihoods.MultitaskGaussianLikelihood(y.shape[-1]),
    )


def exact_mll(model):
    return gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model)


@torch.no_grad()
def ordinary_posterior(model, x):
    """Mean and covariance from GPyTorch's or BoTorch's own prediction path, with tasks side by side."""
    training = model.training
    x = x.unsqueeze(-1) if x.ndim == 1 else x
    with gpytorch.settings.max_cholesky_size(10**6), gpytorch.settings.debug(False):
        posterior = model.posterior(x).distribution if hasattr(model, "posterior") else model.eval()(x)
        mean, covariance = posterior.mean, posterior.covariance_matrix
    model.train(training)
    if isinstance(posterior, MultitaskMultivariateNormal):
        if not posterior._interleaved:
            order = torch.arange(mean.shape[-2:].numel()).view(mean.shape[-1], -1).T.flatten()
            covariance = covariance[..., order, :][..., order]
        mean = mean.flatten(-2)
    return mean.double(), covariance.double()


def share_of_draws(mean, covariance, holds, count=200_000, seed=1):
    """Plain Monte Carlo: `holds` maps `draws x q` to a boolean per draw and row."""
    values, vectors = torch.linalg.eigh(covariance)
    # Eigenvalues as small as the negative ones are rounding, which differences would amplify.
    real = values > max(-3 * float(values[0]), 1e-15 * float(values[-1]))
    root = (vectors[:, real] * values[real].sqrt()).T
    generator = torch.Generator().manual_seed(seed)
    hits = 0
    for _ in range(count // 1000):
        draws = torch.randn(1000, len(root), generator=generator, dtype=torch.float32).double()
        hits += int(holds(torch.addmm(mean, draws, root)).flatten(1).all(-1).sum())
    return hits / count


def true_probability(model, x, holds, count=200_000):
    return share_of_draws(*ordinary_posterior(model, x), holds, count)


def drawn_probability(model, x, holds, count=100_000):
    """The share of plain draws from `model(x)` that hold."""
    posterior = model(x)
    return share_of_draws(posterior.loc.double(), posterior.covariance_matrix.double(), holds, count)


def rising(draws):
    return draws.diff(dim=-1) >= 0


def both(*checks):
    return lambda draws: torch.cat([check(draws) for check in checks], -1)


def box_points(box, count, seed=0):
    """Random points in a box, half of them on faces and edges, and its corners."""
    box = torch.as_tensor(box, dtype=F64)
    unit = uniform(count, box.shape[1], seed=seed)
    unit[::2] = (2 * unit[::2] - 0.5).clamp(0, 1)
    corners = torch.tensor(list(itertools.product([0, 1], repeat=box.shape[1])), dtype=F64)
    return (box[0] + torch.cat([unit, corners]) * (box[1] - box[0])).unique(dim=0)
