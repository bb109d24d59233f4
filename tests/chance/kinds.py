"""One small model of every kind that a chance constraint takes."""

import gpytorch
import torch
from botorch.models import SingleTaskGP
from botorch.models.transforms import Normalize, Warp
from gpytorch import kernels, variational
from gpytorch.distributions import MultitaskMultivariateNormal
from linear_operator import to_linear_operator
from support import DeepGP, PlainGP, Prior, VariationalGP, grid, make_gp, multitask_gp, normal, uniform

X = uniform(20)
Y = torch.sin(4 * X) + 0.1 * normal(20)
TWO = torch.stack([Y, 30 * X + 100 + normal(20, seed=2)], -1)


class BatchAsTasks(PlainGP):
    def forward(self, x):
        return MultitaskMultivariateNormal.from_batch_mvn(super().forward(x))


class TasksInBlocks(PlainGP):
    def forward(self, x):
        prior = super().forward(x)
        covariance = to_linear_operator(torch.block_diag(*prior.covariance_matrix))
        return MultitaskMultivariateNormal(prior.mean.mT, covariance, interleaved=False)


class Coregionalised(Prior, gpytorch.models.ApproximateGP):
    def __init__(self):
        batch = torch.Size([3])
        distribution = variational.CholeskyVariationalDistribution(6, batch_shape=batch)
        latent = variational.VariationalStrategy(self, grid(6).expand(3, 6)[..., None], distribution, jitter_val=1e-9)
        super().__init__(variational.LMCVariationalStrategy(latent, num_tasks=2, num_latents=3))
        self.mean_module = gpytorch.means.ConstantMean(batch_shape=batch)
        self.covar_module = kernels.RBFKernel(batch_shape=batch)


def independent_tasks(kind):
    model = kind(X, TWO / TWO.std(0), gpytorch.likelihoods.MultitaskGaussianLikelihood(2))
    model.mean_module = gpytorch.means.ConstantMean(batch_shape=torch.Size([2]))
    model.covar_module = kernels.RBFKernel(batch_shape=torch.Size([2]))
    return model.double()


def sgpr():
    likelihood = gpytorch.likelihoods.GaussianLikelihood()
    return make_gp(
        X, Y, likelihood=likelihood, kernel=kernels.InducingPointKernel(kernels.RBFKernel(), grid(4), likelihood)
    )


def trained(model):
    model.double()(X)
    with torch.no_grad():
        for parameter in model.variational_parameters():
            parameter.mul_(0.3).add_(0.05 * normal(*parameter.shape))
    return model


def fixed_noise(x, y):
    likelihood = gpytorch.likelihoods.FixedNoiseGaussianLikelihood(0.01 + 0.2 * uniform(len(x), seed=3))
    return make_gp(x, y, likelihood=likelihood, lengthscale=0.2)


def botorch_model(y, **options):
    x = X[:, None].expand(*y.shape[:-1], 1)
    return SingleTaskGP(x, y, **{"input_transform": Normalize(1, batch_shape=y.shape[:-2]), **options})


MODELS = {
    "matern": lambda: make_gp(X, Y, kernel=2.5, noise=0.01, mean=gpytorch.means.LinearMean(1)),
    "sum": lambda: make_gp(X, Y, kernel=kernels.PeriodicKernel() * kernels.RQKernel() + kernels.LinearKernel()),
    "batch": lambda: make_gp(X, TWO.T, batch=(2,), noise=[[0.01], [0.5]]),
    "batch of targets": lambda: make_gp(X.expand(2, 20)[..., None], TWO.T),
    "fixed noise": lambda: fixed_noise(X, Y),
    "multitask": lambda: multitask_gp(X, TWO / TWO.std(0)),
    "independent tasks": lambda: independent_tasks(BatchAsTasks),
    "deep kernel": lambda: DeepGP(X, Y),
    "sgpr": sgpr,
    "kiss": lambda: make_gp(X, Y, kernel=kernels.GridInterpolationKernel(kernels.RBFKernel(), 40, 1, [(-0.2, 1.2)])),
    "variational": lambda: trained(VariationalGP(grid(7)[:, None])),
    "coregionalised": lambda: trained(Coregionalised()),
    "botorch": lambda: botorch_model(50 * Y[:, None] + 7),
    "botorch fixed noise": lambda: botorch_model(50 * Y[:, None], train_Yvar=20 + 50 * uniform(20, 1)),
    "botorch outputs": lambda: botorch_model(TWO),
    "botorch batch of outputs": lambda: botorch_model(torch.stack([TWO, -TWO, 3 * TWO]), input_transform=None),
    "botorch warp": lambda: botorch_model(Y[:, None], input_transform=Warp(1, [0], bounds=grid(2, -0.5, 1.5)[:, None])),
}
