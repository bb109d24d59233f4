import pytest
import torch
from scipy.optimize import minimize, rosen
from support import F64

from gpytorch_constraints.numerics.optimiser import Evaluation, Optimiser


def rosenbrock_in_a_ball(radius, start, gradual=False):
    def evaluate(x):
        x = x.detach().requires_grad_()
        loss = (100 * (x[:, 1:] - x[:, :-1] ** 2) ** 2 + (1 - x[:, :-1]) ** 2).sum(-1)
        excess = x.square().sum(-1) - radius**2
        return Evaluation(loss.detach(), torch.autograd.grad(loss.sum(), x)[0], excess.detach(), 2 * x.detach())

    optimiser = Optimiser(evaluate, start, 1e-12, gradual=gradual)
    for _ in range(1000):
        if optimiser.finished.all():
            return optimiser
        optimiser.advance()
    raise AssertionError("The optimiser did not stop.")


@pytest.mark.parametrize("gradual", [False, True])
def test_a_batch_matches_slsqp_and_its_members(gradual):
    radius, start = torch.tensor([0.5, 1.0, 5.0], dtype=F64), torch.full((3, 3), 1.7, dtype=F64)
    batch = rosenbrock_in_a_ball(radius, start, gradual)
    for member in range(3):
        inside = {"type": "ineq", "fun": lambda x, r=float(radius[member]): r**2 - x @ x}
        expected = minimize(rosen, [0.1] * 3, method="SLSQP", constraints=inside, tol=1e-14).x
        assert batch.x[member].tolist() == pytest.approx(expected, abs=1e-4)
        alone = rosenbrock_in_a_ball(radius[member], start[:1], gradual)
        assert batch.x[member].tolist() == pytest.approx(alone.x[0].tolist(), abs=1e-7)
    assert (batch.multiplier > 0).tolist() == [True, True, False]


def test_it_backs_away_from_nan():
    def evaluate(x):
        return Evaluation((x - 0.01 * x.log()).sum(-1), 1 - 0.01 / x, -torch.ones(1, dtype=F64), torch.zeros_like(x))

    optimiser = Optimiser(evaluate, torch.full((1, 1), 0.5, dtype=F64), 1e-14)
    for _ in range(100):
        optimiser.advance()
    assert optimiser.finished.all() and optimiser.x.item() == pytest.approx(0.01, rel=1e-4)
