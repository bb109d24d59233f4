"""`LinearInverseGP` against an `ExactGP` and against dense algebra."""

import copy
import io
import pickle

import gpytorch
import pytest
import scipy.sparse
import scipy.sparse.linalg
import torch
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood
from linear_operator import LinearOperator
from support import F64, drawn_probability, exact_mll, grid, make_gp, normal, ordinary_posterior, uniform
from torch.testing import assert_close

from gpytorch_constraints import (
    Bounded,
    ChanceConstrainedMLL,
    ChanceConstraint,
    CorrectedGP,
    Increasing,
    LinearInverseGP,
    correct_posterior,
)


def source(x):
    return torch.exp(-(((x - 0.3) / 0.08) ** 2)) + 0.6 * torch.exp(-(((x - 0.7) / 0.1) ** 2))


def blur(size):
    """Cell centres, and a quadrature of a Gaussian blur at 20 places."""
    centres = (torch.arange(size, dtype=F64) + 0.5) / size
    return centres, torch.exp(-((grid(20)[:, None] - centres) / 0.06).square() / 2) / (0.15 * size)


GRID, BLUR = blur(40)
Y = BLUR @ source(GRID) + 0.02 * normal(20)


def known_noise(variance=4e-4):
    return FixedNoiseGaussianLikelihood(torch.full((20,), variance, dtype=F64))


def blurred(operator=BLUR, y=Y, points=GRID):
    return LinearInverseGP(points, operator, y, known_noise())


class RunningTotal(LinearOperator):
    """Cumulative sums, which exist only as a procedure."""

    def __init__(self, weights, backwards=False):
        super().__init__(weights, backwards=backwards)
        self.weights, self.backwards = weights, backwards

    def _matmul(self, columns):
        if self.backwards:
            return self.weights[:, None] * columns.flip(-2).cumsum(-2).flip(-2)
        return (self.weights[:, None] * columns).cumsum(-2)

    def _size(self):
        return torch.Size([len(self.weights)] * 2)

    def _transpose_nonbatch(self):
        return RunningTotal(self.weights, not self.backwards)

    def to_dense(self):
        raise AssertionError("A matrix-free operator must only be multiplied.")


def objective(model):
    value = exact_mll(model)(model.train()(*model.train_inputs), model.train_targets)
    return value, torch.autograd.grad(value.sum(), list(model.parameters()))


def moments(model, x):
    posterior = model.eval()(x)
    return posterior.mean, posterior.covariance_matrix


@pytest.mark.parametrize("inputs", [1, 2])
def test_point_evaluation_is_an_exact_gp(inputs):
    points, x = uniform(30, inputs), uniform(7, inputs, seed=1)
    exact = make_gp(points[::2], normal(15), kernel=2.5, lengthscale=0.3, noise=0.05, constant=0.4)
    modules = {"mean_module": exact.mean_module, "covar_module": exact.covar_module}
    model = LinearInverseGP(points, torch.eye(30)[::2], normal(15), exact.likelihood, **modules)
    assert_close(objective(model), objective(exact))
    assert_close(moments(model, x), ordinary_posterior(exact, x))
    chance = ChanceConstraint(Bounded(-1), points=x)
    assert_close(chance.probability(model), chance.probability(exact))
    assert_close(correct_posterior(model, chance)(x).mean, correct_posterior(exact, chance)(x).mean)


TOTALS = torch.ones(20, 20, dtype=F64).tril() / 16
FORMS = {
    "dense": lambda: TOTALS,
    "array": TOTALS.numpy,
    "coo": TOTALS.to_sparse,
    "csr": TOTALS.to_sparse_csr,
    "scipy": lambda: scipy.sparse.csr_array(TOTALS.numpy()),
    "matrix-free": lambda: RunningTotal(TOTALS[-1]),
    "matrix-free float32": lambda: RunningTotal(TOTALS[-1].float()),
}


@pytest.mark.filterwarnings("ignore:Sparse CSR")
@pytest.mark.parametrize("form", FORMS)
def test_every_form_of_operator_matches_dense_algebra(form):
    model, x = blurred(FORMS[form](), points=grid(20)), uniform(2, 5, 1)
    kernel, constant = model.covar_module, model.mean_module.constant
    noisy = TOTALS @ kernel(grid(20)).to_dense() @ TOTALS.T + 4e-4 * torch.eye(20, dtype=F64)
    log_density = torch.distributions.MultivariateNormal(TOTALS.sum(-1) * constant, noisy).log_prob(Y) / 20
    cross = kernel(x, grid(20)).to_dense() @ TOTALS.T
    mean = constant + cross @ torch.linalg.solve(noisy, Y - TOTALS.sum(-1) * constant)
    assert_close(moments(model, x), (mean, kernel(x).to_dense() - cross @ noisy.inverse() @ cross.mT))
    assert_close(objective(model), (log_density, torch.autograd.grad(log_density, list(model.parameters()))))
    assert_close(model.observe(Y), TOTALS @ Y)


def test_a_large_sparse_problem_is_exact_whatever_the_global_settings():
    points, y = uniform(850), normal(850)
    exact = make_gp(points, y, lengthscale=0.1, noise=0.01)
    modules = {"mean_module": exact.mean_module, "covar_module": exact.covar_module}
    model = LinearInverseGP(points, torch.eye(850).to_sparse(), y, exact.likelihood, **modules)
    with gpytorch.settings.max_cholesky_size(1000):
        expected = objective(exact)
    with gpytorch.settings.max_cholesky_size(10), gpytorch.settings.fast_computations(True, True, True):
        assert_close(objective(model), expected)
        assert_close(moments(model, grid(5)), ordinary_posterior(exact, grid(5)))


def test_the_probability_s_gradient_matches_finite_differences():
    model, chance = blurred(), ChanceConstraint(Bounded(-0.1), points=grid(9))
    raw = model.covar_module.base_kernel.raw_lengthscale
    (gradient,) = torch.autograd.grad(chance.probability(model), raw)
    values = []
    for step in (1e-5, -2e-5):
        raw.data += step
        values.append(chance.probability(model).item())
    assert gradient.item() == pytest.approx((values[0] - values[1]) / 2e-5, rel=1e-3)


@pytest.mark.parametrize("constrained", [False, True])
def test_the_stock_loop_trains_it(constrained):
    model, chance = blurred(), ChanceConstraint(Bounded(-0.2), (0, 1))
    mll = ChanceConstrainedMLL(exact_mll(model), chance) if constrained else exact_mll(model)
    optimiser, start = torch.optim.Adam(model.parameters(), lr=0.1), objective(model)[0]
    for _ in range(150):
        optimiser.zero_grad()
        (-mll(model(GRID), Y)).backward()
        optimiser.step()
        if constrained:
            chance.step(model)
    assert constrained or objective(model)[0] > start
    assert (model.eval()().mean - source(GRID)).square().mean().sqrt() < 0.07
    assert (drawn_probability(model, grid(400), lambda f: f >= -0.2, 20_000) > 0.94) == constrained


def test_refining_the_grid_barely_moves_the_corrected_answer():
    chance, found = ChanceConstraint(Bounded(0), (0, 1)), []
    for size in (40, 160):
        points, operator = blur(size)
        corrected = correct_posterior(blurred(operator, points=points), chance)
        found.append((corrected(grid(50)).mean, corrected(grid(50)).stddev, corrected.kl_divergence / 100))
    assert_close(*found, atol=5e-3, rtol=0)
    assert 0.945 <= drawn_probability(corrected, grid(800), lambda f: f >= 0, 40_000) <= 0.96


@pytest.mark.parametrize(
    ("x_scale", "y_scale", "shift", "gain"), [(1e6, 1e-6, 0, 1), (1e-6, 1e6, 1e9, 1), (1, 1, 3, 1e-5)]
)
def test_the_default_prior_follows_the_units(x_scale, y_scale, shift, gain):
    y = gain * (y_scale * Y + shift * BLUR.sum(-1))
    model = LinearInverseGP((GRID + 5) * x_scale, gain * BLUR, y, known_noise(1.0))
    model.likelihood.noise_covar.noise = torch.full_like(Y, 4e-4 * (gain * y_scale) ** 2)
    found, expected = model.eval()((grid(9) + 5) * x_scale), blurred().eval()(grid(9))
    assert_close(((found.mean - shift) / y_scale, found.stddev / y_scale), (expected.mean, expected.stddev))
    assert_close(objective(model)[1], objective(blurred())[1], atol=1e-6, rtol=0)


def test_a_batch_of_data_and_operators_equals_its_members():
    operators, targets = torch.stack([BLUR, 2 * BLUR.flip(0)]), torch.stack([Y, 3 * Y])
    together, chance = blurred(operators, targets), ChanceConstraint(Increasing(), points=[0.2, 0.6])
    for member in range(2):
        alone = blurred(operators[member], targets[member])
        assert_close([part[member] for part in moments(together, grid(5))], list(moments(alone, grid(5))))
        assert_close(objective(together)[0][member], objective(alone)[0])
        assert_close(chance.probability(together)[member], chance.probability(alone), atol=3e-3, rtol=0)


def test_predictions_follow_the_parameters_the_data_and_the_dtype():
    model = blurred().eval()
    before = model().mean
    model.covar_module.outputscale = 1e-12
    assert model().mean.std() < 1e-6 < before.std()
    model = blurred().eval()
    model()
    model.set_train_data(targets=Y + BLUR.sum(-1))
    assert (model().mean - before).mean() == pytest.approx(1, abs=0.05)
    single = LinearInverseGP(GRID.float(), BLUR, Y.float(), known_noise().float())
    assert_close(single.eval()().mean, before.float(), atol=1e-4, rtol=0)
    assert objective(single)[0].dtype == torch.float32


@pytest.mark.parametrize("form", ["dense", "coo", "matrix-free"])
def test_saving(form):
    model, file = blurred(FORMS[form](), points=grid(20)), io.BytesIO()
    expected = moments(model, grid(5))
    corrected = correct_posterior(model, ChanceConstraint(Bounded(0), points=grid(5)))
    torch.save([model.state_dict(), corrected.state_dict()], file)
    file.seek(0)
    state, corrected_state = torch.load(file, weights_only=True)
    loaded = blurred(
        FORMS[form]() if form == "matrix-free" else BLUR[:, :7], normal(20), grid(20 if form == "matrix-free" else 7)
    )
    loaded.load_state_dict(state)
    for duplicate in (
        loaded,
        copy.deepcopy(model),
        *[pickle.loads(pickle.dumps(model)) for _ in range(form == "dense")],
    ):
        assert_close(moments(duplicate, grid(5)), expected)
    assert_close(moments(CorrectedGP.from_state_dict(corrected_state, loaded), GRID), moments(corrected, GRID))
    assert state["format_version"] == 1


def test_a_scipy_operator_equals_its_matrix():
    assert_close(objective(blurred(scipy.sparse.linalg.aslinearoperator(BLUR.numpy()))), objective(blurred()))


def test_a_batch_of_grids_equals_its_members():
    grids, x = torch.stack([GRID, 3 * GRID.square()]).unsqueeze(-1), grid(5)
    together, apart = blurred(points=grids), [blurred(points=points) for points in grids]
    assert_close(objective(together)[0], torch.stack([objective(model)[0] for model in apart]))
    assert_close(together.eval()(x).mean, torch.stack([model.eval()(x).mean for model in apart]))


def test_float32_keeps_a_small_noise_beside_a_large_prior():
    def result(dtype):
        kernel = gpytorch.kernels.ScaleKernel(gpytorch.kernels.RBFKernel())
        kernel.outputscale = 1e4
        points, operator, y = (part.float().to(dtype) for part in (GRID, BLUR, 10 * BLUR @ GRID))
        options = {"mean_module": gpytorch.means.ZeroMean(), "covar_module": kernel}
        return objective(LinearInverseGP(points, operator, y, known_noise().to(dtype), **options))

    single = result(torch.float32)
    assert single[0].dtype == torch.float32
    assert_close(single, result(F64), rtol=1e-4, atol=1e-6, check_dtype=False)


def test_the_likelihood_of_a_large_grid_matches_dense_algebra():
    points, operator = blur(1100)
    model = blurred(operator, points=points)
    covariance = operator @ model.covar_module(points).to_dense() @ operator.T + 4e-4 * torch.eye(20, dtype=F64)
    data = torch.distributions.MultivariateNormal(operator @ model.mean_module(points[:, None]), covariance)
    value = data.log_prob(Y) / 20
    assert_close(objective(model), (value, torch.autograd.grad(value, list(model.parameters()))))


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: blurred(BLUR.T), "one column of the operator per grid point"),
        (lambda: blurred(y=Y[:7]), "one observation per row"),
        (lambda: blurred(BLUR[0]), "expected n x N"),
        (lambda: blurred(BLUR / 0), "NaN or infinite"),
        (lambda: blurred((BLUR / 0).to_sparse()), "NaN or infinite"),
        (lambda: blurred(BLUR * 0), "only zeros"),
        (lambda: blurred(lambda f: f), "forward_operator must be"),
        (lambda: blurred(y=Y.log() - 9), "train_y has"),
        (lambda: blurred(BLUR[:7], Y[:7]), "20 noise variances"),
        (lambda: blurred(BLUR.expand(2, -1, -1), Y.expand(3, -1)), "do not broadcast"),
        (lambda: LinearInverseGP(GRID, BLUR, Y, gpytorch.likelihoods.BernoulliLikelihood()), "Gaussian likelihood"),
        (lambda: blurred(torch.ones(1, 1).expand(10**6, 10**6)), "Coarsen"),
        (lambda: blurred(scipy.sparse.eye(20, 5000), Y.expand(500, -1), grid(5000)), "split the batch"),
        (lambda: LinearInverseGP(GRID, BLUR, Y, known_noise(torch.nan)), "noise has 20 NaN"),
        (lambda: LinearInverseGP(GRID, BLUR, Y, known_noise(), covar_module=gpytorch.kernels.RBFKernel), "a GPyTorch"),
        (lambda: blurred()(grid(5)), r"call eval\(\)"),
        (lambda: LinearInverseGP(grid(10**5), RunningTotal(grid(10**5)), grid(10**5), GaussianLikelihood()), "Coarsen"),
    ],
)
def test_bad_input(build, message):
    with pytest.raises(ValueError, match=message):
        build()
