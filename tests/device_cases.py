"""Each feature on a given device. A case builds its inputs, and returns a function that gives some results.

Results that rest on draws are scaled down, so that the Monte Carlo error between devices is within the tolerance.
"""

import copy

import gpytorch
import torch
from gpytorch.mlls import ExactMarginalLogLikelihood, VariationalELBO
from linear_operator.operators import RootLinearOperator
from support import VariationalGP, grid, make_gp, multitask_gp, normal, uniform

from gpytorch_constraints import (
    BasisGP,
    BlockDiagonal,
    Bounded,
    BSplineBasis,
    ChanceConstrainedMLL,
    ChanceConstraint,
    Convex,
    CorrectedGP,
    HatBasis,
    Increasing,
    LinearInequality,
    LinearInverseGP,
    QPLayer,
    Slope,
    TruncatedMLL,
    correct_mean,
    correct_posterior,
    fit_mll,
    lanczos_root,
    maxmod,
    srd_convex_probability,
    srd_probability,
)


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


def convex_probability(device):
    root, mean = normal(4, 3).to(device), normal(4).to(device).requires_grad_()

    def run():
        value = srd_convex_probability(lambda xi: xi.square().sum(-1) - 16, mean, root)
        return value, *torch.autograd.grad(value, mean)

    return run


def chance_batch_in_two_inputs(device):
    x = uniform(2, 15, 2)
    model = make_gp(x, x.sum(-1), batch=(2,), noise=0.01, lengthscale=3.0).to(device)
    chance = ChanceConstraint([Increasing(0), Bounded(lambda x: x[..., 0] - 0.4)], [[0, 0], [1, 1]])
    return lambda: (chance.probability(model) / 4, chance.verify(model, num_samples=20_000).value / 4)


def chance_of_two_outputs(device):
    model = multitask_gp(grid(9), torch.stack([grid(9), grid(9) ** 2], -1)).to(device)
    shapes = [Increasing(output=0), LinearInequality([0.2, 0.9], [1, -1], upper=0, output=1)]
    constraints = [ChanceConstraint(shapes, points=grid(5), joint=joint) for joint in (True, False)]
    return lambda: [chance.probability(model) for chance in constraints]


def chance_fit(device):
    chance = ChanceConstraint(Increasing(), points=grid(8))
    model = make_gp(grid(10), grid(10) + 0.1 * (9 * grid(10)).sin(), chance).to(device)
    mll = ExactMarginalLogLikelihood(model.likelihood, model)
    return lambda: [(fit_mll(mll, num_restarts=1, progress=False).probability > 0.945).double()]


def variational_training(device):
    model, x = VariationalGP(grid(5)[:, None]).double().to(device), grid(20).to(device)
    model.variational_strategy.variational_params_initialized.fill_(1)
    elbo = VariationalELBO(gpytorch.likelihoods.GaussianLikelihood().to(x), model, 20)
    mll = ChanceConstrainedMLL(elbo, ChanceConstraint(Bounded(-1), (0, 1)))

    def run():
        value = mll(model(x), x)
        mll.chance_constraint.step(model)
        return [part / 20 for part in (value, *torch.autograd.grad(value, model.mean_module.parameters()))]

    return run


def corrections(device):
    y = torch.stack([grid(8), grid(8) ** 2]) + 0.05 * normal(8)
    model, x = make_gp(grid(8), y, batch=(2,), noise=0.005, lengthscale=0.4).to(device), grid(7).to(device)
    positive, rising = ChanceConstraint(Bounded(0), points=grid(9)), ChanceConstraint(Increasing(), (0, 1))
    loaded = CorrectedGP.from_state_dict(correct_posterior(model, positive).state_dict(), model)

    def run():
        shifted, noisy = correct_mean(model, positive), model.likelihood(correct_posterior(model, rising)(x))
        return [part / 4 for part in (shifted(x).mean, noisy.mean, noisy.stddev, loaded(x).sample((2000,)).mean(0))]

    return run


def inverse_problem(device):
    points = grid(30).to(device)
    blur = torch.softmax(-((points[::3, None] - points) ** 2) / 0.005, -1)
    y, noise = blur @ (9 * points).sin().clamp_min(0), torch.full_like(points[::3], 4e-4)
    models = [
        LinearInverseGP(points, operator, y, gpytorch.likelihoods.FixedNoiseGaussianLikelihood(noise))
        for operator in (blur, blur.to_sparse())
    ]

    def run():
        losses = [ExactMarginalLogLikelihood(model.likelihood, model.train())(model(points), y) for model in models]
        corrected = correct_posterior(models[0], ChanceConstraint(Bounded(0), points=points))
        return *losses, corrected(points).mean / 4

    return run


def large_basis(device):
    """Woodbury's likelihood, and the structured QP."""
    x = uniform(400, 30).to(device)
    basis = HatBasis.uniform([[0] * 30, [1] * 30], 10, blocks=[[number] for number in range(30)])
    tall, wide = (BasisGP(x[:rows], x[:rows].sin().sum(-1), basis, Increasing(), solver="torch") for rows in (400, 40))
    mll = ExactMarginalLogLikelihood(tall.likelihood, tall)

    def run():
        loss = mll(tall(x), tall.train_targets)
        return *torch.autograd.grad(loss, tall.covar_module.raw_scales), wide.eval()(x[:5]).mode

    return run


def moved_and_loaded_basis_model(device):
    x = grid(12).float()
    kernel = gpytorch.kernels.MaternKernel()
    model = BasisGP(x, x**2, BSplineBasis.uniform((0, 1), 6), Convex(), covar_module=kernel, solver="torch").eval()
    state, _ = model.state_dict(), model(x).mode  # a solution is now cached on the host
    model, x = model.to(device), x.to(device)

    def run():
        loaded = copy.deepcopy(model)
        loaded.load_state_dict(state)
        rebuilt = BasisGP.from_state_dict(model.state_dict(), covar_module=copy.deepcopy(kernel))
        longer = model.get_fantasy_model(x[:2], x[:2])
        return [own(x).mode for own in (model, loaded, rebuilt, longer)]

    return run


def structure_search(device):
    x = uniform(2100, 3).to(device)
    y = x[:, 0] * x[:, 2] + 0.05 * normal(2100).to(device)
    return lambda: [maxmod(x, y, Increasing(), solver="torch", progress=False).model(x[:5]).mode]


def acquisitions(device):
    from botorch.acquisition import qLogExpectedImprovement
    from botorch.sampling import SobolQMCNormalSampler

    from gpytorch_constraints.botorch import as_botorch_model

    x = grid(8).to(device)
    basis = BasisGP(x, x**2, HatBasis.uniform((0, 1), 6), Increasing(), solver="torch").eval()
    corrected = correct_posterior(make_gp(x, x**2, noise=0.01).to(device), ChanceConstraint(Increasing(), (0, 1)))

    improvements = [
        qLogExpectedImprovement(as_botorch_model(model), x[4], SobolQMCNormalSampler(torch.Size([256]), seed=0))
        for model in (basis, corrected)
    ]
    for improvement in improvements:  # BoTorch makes its base samples on the default device
        improvement(x[:1].view(1, 1, 1))

    def run():
        values = []
        for improvement in improvements:
            candidates = x[-2:].view(2, 1, 1).clone().requires_grad_()
            value = improvement(candidates).exp()
            values += [value / 20, torch.autograd.grad(value.sum(), candidates)[0] / 100]
        return values

    return run


CASES = [
    probability,
    convex_probability,
    chance_constraint,
    chance_batch_in_two_inputs,
    chance_of_two_outputs,
    chance_fit,
    variational_training,
    corrections,
    inverse_problem,
    quadratic_programs,
    basis_mode,
    basis_draws,
    basis_fits,
    large_basis,
    moved_and_loaded_basis_model,
    structure_search,
    acquisitions,
]
