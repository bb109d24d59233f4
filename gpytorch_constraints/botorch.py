"""Constrained models in BoTorch's acquisition functions. It needs the extra `[botorch]`."""

import inspect
from typing import Any

import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood, GaussianLikelihood, MultitaskGaussianLikelihood
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from .basis.features import spline_values
from .basis.model import BasisGP
from .basis.posterior import ConstrainedPosterior
from .chance.corrected import CorrectedGP
from .errors import needs_extra
from .evaluation import outcome_units, outputs_in_batch
from .inputs import as_points, as_tensor
from .numerics.normal import DeferredCovariance, ExactMultitaskNormal, ExactNormal, with_unit_variances

with needs_extra("botorch"):
    from botorch.acquisition.analytic import PosteriorStandardDeviation, UpperConfidenceBound
    from botorch.acquisition.objective import ExpectationPosteriorTransform, ScalarizedPosteriorTransform
    from botorch.exceptions import UnsupportedError
    from botorch.models.model import Model
    from botorch.posteriors import GPyTorchPosterior, Posterior
    from botorch.sampling import MCSampler, SobolQMCNormalSampler
    from botorch.sampling.get_sampler import GetSampler

__all__ = ["as_botorch_model"]


def as_botorch_model(model: BasisGP | CorrectedGP) -> Model:
    """A BoTorch `Model` with the same posterior, for Monte Carlo acquisition functions and `optimize_acqf`.

    It holds the model itself, as `.model`, so it follows later changes to the data and hyperparameters. Its
    `posterior` puts the model in eval mode, as BoTorch's own do, and is differentiable in X.

    A `BasisGP` with shapes is not Gaussian, so formulas that assume a Gaussian, such as `LogExpectedImprovement`,
    raise `UnsupportedError`. A `CorrectedGP` is Gaussian, and takes those too.

    Example:
        >>> from botorch.acquisition import qLogExpectedImprovement
        >>> from gpytorch_constraints import Concave, HatBasis
        >>> model = BasisGP([0.0, 0.4, 1.0], [0.0, 0.9, 0.2], HatBasis.uniform((0, 1), 11), Concave())
        >>> improvement = qLogExpectedImprovement(as_botorch_model(model), best_f=0.9)
        >>> improvement(torch.rand(7, 2, 1, dtype=torch.float64)).shape
        torch.Size([7])
    """
    if not isinstance(model, BasisGP | CorrectedGP):
        raise ValueError(
            f"model is a {type(model).__name__}; expected a BasisGP or a CorrectedGP. For the result of maxmod, pass "
            "its .model. For another GP, pass correct_posterior(model, chance_constraint)."
        )
    return ConstrainedModel(model)


class ConstrainedModel(Model):
    """What `as_botorch_model` returns. It is no `GPyTorchModel`, so BoTorch never asks it for a Cholesky factor."""

    def __init__(self, model: BasisGP | CorrectedGP) -> None:
        super().__init__()
        self.model = model

    @property
    def num_outputs(self) -> int:
        return 1 if isinstance(self.model, BasisGP) else self.model.num_outputs

    @property
    def batch_shape(self) -> torch.Size:
        return self.model.batch_shape

    def posterior(
        self,
        X: Tensor,
        output_indices: list[int] | None = None,
        observation_noise: bool | Tensor = False,
        posterior_transform: Any = None,
    ) -> Posterior:
        """The posterior at `... x q x d` points. A tensor `observation_noise` holds `... x q x outputs` variances."""
        model, every = self.model, list(range(self.num_outputs))
        outputs = every if output_indices is None else [int(index) for index in output_indices]
        if not outputs or not set(outputs) <= set(every):
            raise ValueError(f"output_indices is {output_indices}; expected some of {every}.")
        if model.training:
            model.eval()
        X = as_points(X, "X")
        noise = _noise_covariance(model, observation_noise, X, outputs)
        posterior: Posterior
        if isinstance(model, CorrectedGP):
            posterior = _gaussian(model(X), outputs, noise)
        elif not len(model._rows):
            posterior = _gaussian(model.unconstrained_posterior(X), outputs, noise)
        else:
            X = X.to(model.train_targets.device)
            with torch.no_grad():  # this only solves; the values at X, and their graph, are made on demand
                latent = model(X)
            variances = None if noise is None else noise[..., 0].to(model.train_targets)
            if isinstance(posterior_transform, ScalarizedPosteriorTransform | ExpectationPosteriorTransform):
                return TruncatedPosterior(latent, variances, posterior_transform)
            posterior = TruncatedPosterior(latent, variances)
        if posterior_transform is None:
            return posterior
        takes_x = "X" in inspect.signature(posterior_transform.forward).parameters  # not in BoTorch 0.16
        return posterior_transform(posterior=posterior, **({"X": X} if takes_x else {}))

    def fantasize(self, *arguments: Any, **options: Any) -> Model:
        raise UnsupportedError(
            "A constrained model has no fantasies, since each would need its shapes imposed afresh. Use an acquisition "
            "function that does not look ahead, such as qLogNoisyExpectedImprovement, with X_pending."
        )

    condition_on_observations = fantasize


class TruncatedPosterior(Posterior):
    """A `ConstrainedPosterior` as BoTorch sees it, with a last dimension for the one output.

    A sampler's first normal number picks one of the draws that the model keeps, and any others make the noise. So a
    sample is one function, whatever the points, and BoTorch's normal samplers serve as they are.

    Args:
        latent: The posterior without noise.
        noise: `... x q x 1` variances.
        transform: One of BoTorch's affine posterior transforms, whose own `forward` takes only a Gaussian.
    """

    def __init__(self, latent: ConstrainedPosterior, noise: Tensor | None, transform: Any = None) -> None:
        self.latent, self._noise, self._transform = latent, noise, transform

    @property
    def device(self) -> torch.device:
        return self.latent._x.device

    @property
    def dtype(self) -> torch.dtype:
        return self.latent._dtype

    @property
    def batch_shape(self) -> torch.Size:
        return self.latent.batch_shape

    @property
    def batch_range(self) -> tuple[int, int]:
        return 0, -1

    @property
    def base_sample_shape(self) -> torch.Size:
        return torch.Size([*self.batch_shape, 1 if self._noise is None else 1 + self.latent.event_shape[0]])

    def _extended_shape(self, sample_shape: torch.Size = torch.Size()) -> torch.Size:  # noqa: B008
        points = self.latent.event_shape[0] // getattr(self._transform, "n_w", 1)
        return torch.Size([*sample_shape, *self.batch_shape, points, 1])

    @property
    def mean(self) -> Tensor:
        return self._transformed(self.latent.mean.unsqueeze(-1))

    @property
    def variance(self) -> Tensor:
        _refuse_gaussian_formulas()
        if self._transform is None:
            return self.latent.variance.unsqueeze(-1) + (0 if self._noise is None else self._noise)
        variance = self._transformed(self._values(self.latent._solution.draws())).var(0)
        if self._noise is None:
            return variance
        unit = torch.eye(self._noise.shape[-2], dtype=self.dtype, device=self.device).unsqueeze(-1)
        weights = (self._transformed(unit) - self._transformed(0 * unit)).squeeze(-1)
        return variance + weights.square().T @ self._noise

    def rsample(self, sample_shape: torch.Size | None = None) -> Tensor:
        """Fresh draws, which follow `torch.manual_seed`."""
        values = self.latent.rsample((1,) if sample_shape is None else sample_shape).unsqueeze(-1)
        if self._noise is not None:
            values = values + self._noise.sqrt() * torch.randn_like(values)
        return self._transformed(values)

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        expected = sample_shape + self.base_sample_shape
        if base_samples.shape != expected:
            raise ValueError(f"base_samples has shape {tuple(base_samples.shape)}; expected {tuple(expected)}.")
        draws = self.latent._solution.draws()
        normals = base_samples[..., 0].reshape(-1, *self.batch_shape)
        shared = normals.reshape(len(normals), -1)[:, 0]
        if (normals == shared.view(-1, *[1] * len(self.batch_shape))).all():
            values = self._values(draws[..., _picks(shared, draws), :])
        else:  # a sampler with `batch_range_override` gives each t-batch its own
            rows = _picks(normals, draws)[..., None, None]
            picked = draws[(None,) * (rows.ndim - draws.ndim)].take_along_dim(rows, -2).squeeze(-2)
            values = self.latent._in_units(spline_values(self.latent._groups, self.latent._x, picked)).to(self.dtype)
        values = values.reshape(*expected[:-1], -1, 1)
        if self._noise is not None:
            values = values + self._noise.sqrt() * base_samples[..., 1:, None]
        return self._transformed(values)

    def _values(self, draws: Tensor) -> Tensor:
        return self.latent._values(draws).unsqueeze(-1).to(self.dtype)

    def _transformed(self, values: Tensor) -> Tensor:
        if self._transform is None:
            return values
        return self._transform.to(values).evaluate(values.contiguous()).reshape(*values.shape[:-2], -1, 1)


@GetSampler.register(TruncatedPosterior)
def _default_sampler(posterior: TruncatedPosterior, sample_shape: torch.Size, *, seed: int | None = None) -> MCSampler:
    return SobolQMCNormalSampler(sample_shape, seed=seed)


def _picks(normals: Tensor, draws: Tensor) -> Tensor:
    """Each draw is equally likely, and evenly spread normals pick different ones."""
    count = draws.shape[-2]
    return (torch.special.ndtr(normals.double()) * count).long().clamp_max(count - 1)


def _refuse_gaussian_formulas() -> None:
    """BoTorch's closed forms take any posterior with a variance for a Gaussian, and never ask what it is.

    A variance is right in itself, so the only place to tell use from misuse is the code that reads it.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_globals.get("__name__", "").startswith((__name__, "botorch.posteriors")):
        frame = frame.f_back
    if frame is None or not frame.f_globals.get("__name__", "").startswith("botorch.acquisition"):
        return
    owner, function = frame.f_locals.get("self"), frame.f_code.co_name
    if function == "get_infeasible_cost" or isinstance(owner, UpperConfidenceBound | PosteriorStandardDeviation):
        return  # these are defined by the mean and variance alone
    raise UnsupportedError(
        f"{function if owner is None else type(owner).__name__} assumes a Gaussian posterior, but a BasisGP's is "
        "truncated to its shapes, so the answer would be wrong. Use a Monte Carlo acquisition function, such as "
        "qLogExpectedImprovement, and combine outputs with an objective, such as LinearMCObjective."
    )


class GaussianPosterior(GPyTorchPosterior):
    """A sampler's draws use a Cholesky factor, even where points coincide and the package's own root would not.

    An optimiser needs that: the draws then move continuously, and those at earlier points do not move at all.
    """

    def rsample_from_base_samples(self, sample_shape: torch.Size, base_samples: Tensor) -> Tensor:
        normal = self.distribution
        if not isinstance(normal.lazy_covariance_matrix, DeferredCovariance):
            return super().rsample_from_base_samples(sample_shape, base_samples)
        sd, scaled = with_unit_variances(normal.covariance_matrix)
        root = sd * psd_safe_cholesky(scaled, jitter=1e-12, max_tries=11)
        normals = base_samples.reshape(*sample_shape, *normal.loc.shape)
        values = normal.loc + torch.einsum("...ij,...j->...i", root.to(normal.loc), normals)
        return values.reshape(self._extended_shape(sample_shape))


def _gaussian(normal: MultivariateNormal, outputs: list[int], noise: Tensor | None) -> GaussianPosterior:
    """Keep some outputs, and add `... x q x outputs x outputs` noise."""
    count = normal.event_shape[1:].numel()
    if noise is None and outputs == list(range(count)):
        return GaussianPosterior(normal)
    points, device = normal.event_shape[0], normal.mean.device
    rows = (count * torch.arange(points, device=device)[:, None] + torch.tensor(outputs, device=device)).flatten()
    mean, variance = (part.reshape(*normal.batch_shape, -1)[..., rows] for part in (normal.mean, normal.variance))
    blocks = mean.new_zeros(points, len(outputs), len(outputs)) if noise is None else noise.to(mean)

    def covariance() -> Tensor:
        added = torch.einsum("...iab,ij->...iajb", blocks, torch.eye(points).to(blocks)).flatten(-4, -3).flatten(-2)
        return (normal.covariance_matrix[..., rows[:, None], rows] + added).double()

    deferred = DeferredCovariance.of(variance + blocks.diagonal(dim1=-2, dim2=-1).flatten(-2), covariance)
    if len(outputs) == 1:
        return GaussianPosterior(ExactNormal(mean, deferred))
    return GaussianPosterior(ExactMultitaskNormal(mean.unflatten(-1, (points, -1)), deferred))


def _noise_covariance(model: BasisGP | CorrectedGP, noise: Any, X: Tensor, outputs: list[int]) -> Tensor | None:
    """`... x q x outputs x outputs`, in the user's units."""
    shape = (*torch.broadcast_shapes(X.shape[:-2], model.batch_shape), X.shape[-2], len(outputs))
    if isinstance(noise, bool | np.bool_):
        return _learnt_noise(model, X)[..., outputs, :][..., outputs].expand(*shape, -1) if noise else None
    variances = as_tensor(noise, "observation_noise")
    if len(outputs) == 1 and variances.shape == X.shape[-2:-1]:
        variances = variances.unsqueeze(-1)
    if (variances < 0).any():
        raise ValueError(f"observation_noise has a variance of {float(variances.min()):g}; expected at least 0.")
    try:
        return variances.expand(shape).diag_embed()
    except RuntimeError:
        raise ValueError(
            f"observation_noise has shape {tuple(variances.shape)}; expected one that broadcasts to {shape}, with a "
            "variance for each point and output."
        ) from None


@torch.no_grad()
def _learnt_noise(model: BasisGP | CorrectedGP, X: Tensor) -> Tensor:
    """`... x (1 or q) x outputs x outputs`. Fixed noise gives its average, as in BoTorch."""
    if isinstance(model, BasisGP):
        return torch.as_tensor(model._prediction_noise(True, X))[..., None, None]
    likelihood = model.likelihood
    if isinstance(likelihood, MultitaskGaussianLikelihood):
        covariance = likelihood._shaped_noise_covar(torch.Size([1, model.num_outputs])).to_dense()
    elif isinstance(likelihood, GaussianLikelihood | FixedNoiseGaussianLikelihood):
        variance = likelihood.noise.mean(-1)
        covariance = (variance if outputs_in_batch(model.model) else variance.unsqueeze(-1)).diag_embed()
    else:
        raise ValueError(
            f"observation_noise=True needs a Gaussian likelihood with one noise level per output, but the model's is "
            f"{type(likelihood).__name__}. Pass the variances as a tensor."
        )
    if (units := outcome_units(model.model)) is not None:
        covariance = covariance * units[1].unsqueeze(-1) * units[1].unsqueeze(-2)
    return covariance.unsqueeze(-3)
