"""Many rows, many members, and priors at the edge of float64."""

import math

import gpytorch
import pytest
import torch
from support import exact_mll, grid, make_gp, normal, rising, share_of_draws, uniform
from torch.utils._python_dispatch import TorchDispatchMode

from gpytorch_constraints import Bounded, ChanceConstraint, Convex, Increasing, fit_mll


def posterior_of_features(features, x, y, noise, points):
    """Mean and root at `points` of a linear model with standard normal weights, by QR."""
    design = features(x) / math.sqrt(noise)
    orthogonal, triangle = torch.linalg.qr(torch.cat([design, torch.eye(design.shape[-1], dtype=x.dtype)]))
    root = torch.linalg.solve_triangular(triangle, features(points), upper=True, left=False)
    return root @ (orthogonal[: len(x)].T @ y) / math.sqrt(noise), root


def test_sgpr_on_many_rows_matches_its_features_and_finite_differences():
    x, likelihood, inducing = uniform(40_000), gpytorch.likelihoods.GaussianLikelihood(), grid(7)
    base = gpytorch.kernels.RBFKernel().double()
    base.lengthscale = 0.5
    y, kernel = x**2 + 0.1 * x, gpytorch.kernels.InducingPointKernel(base, inducing, likelihood)
    model, chance = (
        make_gp(x, y, likelihood=likelihood, kernel=kernel, noise=0.3),
        ChanceConstraint(Increasing(), (0, 1)),
    )

    @torch.no_grad()
    def features(at):
        factor = torch.linalg.cholesky(base(inducing).to_dense())
        return torch.linalg.solve_triangular(factor, base(inducing, at).to_dense(), upper=False).T

    mean, root = posterior_of_features(features, x, y, 0.3, torch.cat([grid(2, 0, 1e-4), grid(100, 0.01, 1)]))
    expected = share_of_draws(mean, root @ root.T, rising, 100_000)
    assert 0.3 < expected < 0.97
    assert chance.probability(model).item() == pytest.approx(expected, abs=0.005)
    assert torch.autograd.gradcheck(
        lambda _: chance.probability(model), likelihood.raw_noise, eps=1e-3, atol=1e-4, rtol=1e-2
    )


def test_verify_is_not_misled_by_rounding_under_a_huge_smooth_prior():
    x, lengthscale, outputscale = uniform(300), 1.8, 5e6
    y = 0.5 + torch.sigmoid(5 * x - 2.5) + 0.05 * normal(300)
    model = make_gp(x, y, lengthscale=lengthscale, outputscale=outputscale, noise=2e-3)

    def features(at):  # the RBF kernel's Taylor series
        power, u = torch.arange(16, dtype=at.dtype), (at[:, None] - 0.5) / lengthscale
        return math.sqrt(outputscale) * u**power * (-u.square() / 2 - (power + 1).lgamma() / 2).exp()

    points = grid(200)
    mean, root = posterior_of_features(features, x, y, 2e-3, torch.cat([points + 1e-6, points]))
    slopes = (mean[:200] - mean[200:]) + normal(100_000, 16) @ (root[:200] - root[200:]).T
    expected = (slopes >= 0).all(-1).double().mean().item()
    assert 0.3 < expected < 0.97
    assert ChanceConstraint(Increasing(), (0, 1)).verify(model).value.item() == pytest.approx(expected, abs=0.007)


@pytest.mark.parametrize(("place", "tolerance"), [({"points": grid(150)}, 3e-5), ({"domain": (0, 1)}, 0.008)])
def test_verify_on_many_points_gives_a_batch_its_members_values(place, tolerance):
    x, targets = grid(12), grid(12) + 0.1 * normal(3, 12)
    chance = ChanceConstraint([Increasing(), Bounded(0, 1.1)], **place)
    alone = torch.stack([chance.verify(make_gp(x, y, noise=0.01)).value for y in targets])
    together = chance.verify(make_gp(x, targets, batch=(3,), noise=0.01)).value
    assert together.tolist() == pytest.approx(alone.tolist(), abs=tolerance) and alone.std() > 0.01


class CountWaits(TorchDispatchMode):
    """Counts the operations after which the host needs a device's answer."""

    count = 0

    def __torch_dispatch__(self, function, types, arguments=(), options=None):
        self.count += function.overloadpacket.__name__ in ("_local_scalar_dense", "nonzero", "equal")
        return function(*arguments, **(options or {}))


@pytest.mark.parametrize("call", ["probability", "step", "verify"])
def test_waits_for_the_device_do_not_grow_with_the_batch(call, monkeypatch):
    monkeypatch.setattr("gpytorch_constraints.numerics.chunks._CPU_ENTRIES", 2**26)  # as on a GPU

    def waits(members):
        model = make_gp(grid(12), grid(12).expand(members, 12), batch=(members,), noise=0.1)
        options = {"num_samples": 1000} if call == "verify" else {}
        with CountWaits() as mode:
            getattr(ChanceConstraint(Bounded(-0.3), points=grid(140)), call)(model, **options)
        return mode.count

    assert waits(12) == waits(2)


@pytest.mark.parametrize("constrained", [False, True])
def test_too_many_rows_are_refused(constrained):
    x = uniform(200_000)
    model = make_gp(x, x, ChanceConstraint(Increasing(), (0, 1)) if constrained else None)
    with pytest.raises(ValueError, match=r"200,000 observations.*InducingPointKernel"):
        fit_mll(exact_mll(model))
    with pytest.raises(ValueError, match="200,000 observations"):
        ChanceConstraint(Increasing(), (0, 1)).verify(model)


def test_too_many_points_for_the_batch_are_refused():
    model = make_gp(grid(5), normal(500, 5), batch=(500,))
    with pytest.raises(ValueError, match="6,000 function values in each of 500 batch members"):
        ChanceConstraint(Convex(), points=grid(2000)).probability(model)
