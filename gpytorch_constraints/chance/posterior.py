"""The differentiable posterior of constraint rows under any GPyTorch model, in the user's units.

GPyTorch's own prediction path cannot serve during training: it caches, and drops part of the gradient.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import gpytorch
import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from gpytorch.models import ApproximateGP, ExactGP
from linear_operator import LinearOperator, to_linear_operator
from linear_operator.operators import MatmulLinearOperator
from torch import Tensor

from ..errors import NonFiniteError
from ..evaluation import exact_algebra, outcome_units, outputs_in_batch, scratch_state, seeded
from ..fitting.size import check_training_size
from ..inputs import as_tensor, held_targets
from ..numerics.solving import Solver
from .functionals import Functionals, concatenate_points
from .requirement import Layout

_EPS = torch.finfo(torch.float64).eps


class Moments(NamedTuple):
    """The rows' mean and covariance, and how much of each may be rounding."""

    mean: Tensor
    covariance: Tensor
    mean_rounding: Tensor
    variance_rounding: Tensor


class Description(NamedTuple):
    """What is known of a model before it is called. `anchors` are its training inputs or inducing points."""

    anchors: Tensor
    dtype: torch.dtype


class DerivedGP(gpytorch.Module):
    """A model that is a fixed change to the posterior of another, `model`."""

    model: Any

    def _posterior(self) -> "Posterior":
        raise NotImplementedError


def describe(model: Any) -> Description:
    if isinstance(model, DerivedGP):
        return describe(model.model)
    if hasattr(model, "prior_at_knots") and model.shape_constraints:
        raise ValueError(
            f"model is a {type(model).__name__} with shapes of its own, so its posterior is not Gaussian; a chance "
            "constraint needs one that is. Add these shapes to the model's own, or build it without any."
        )
    if isinstance(model, ExactGP):
        if model.train_inputs is None or model.train_targets is None:
            raise ValueError("The model has no training data; call set_train_data before constraining it.")
        if len(model.train_inputs) != 1:
            raise ValueError(
                f"The model takes {len(model.train_inputs)} input tensors; a chance constraint needs one. Join them "
                "into the columns of one tensor, and pin a task column with a region."
            )
        transformed = getattr(model, "_has_transformed_inputs", False)
        anchors = model._original_train_inputs if transformed else model.train_inputs[0]
    elif isinstance(model, ApproximateGP):
        strategies = [module for module in model.modules() if hasattr(module, "inducing_points")]
        anchors = strategies[0].inducing_points
    else:
        raise ValueError(
            f"model is a {type(model).__name__}; expected a GPyTorch ExactGP or ApproximateGP. For a list of models or "
            "a wrapper, pass each GP inside it."
        )
    return Description(anchors.detach().double(), anchors.dtype)


@contextlib.contextmanager
def open_posterior(model: Any) -> Iterator["Posterior"]:
    """The model's posterior, usable inside the `with` block. The model is the same afterwards."""
    if isinstance(model, DerivedGP):
        with exact_algebra():
            yield model._posterior()
        return
    description = describe(model)
    # A variational model that has never run draws its initial state on the first call.
    with scratch_state(model, training=False), seeded(0, description.anchors.device):
        yield Posterior(model, description)


class Posterior:
    """Conditions once, then answers for any rows. Use `open_posterior`."""

    is_low_rank = False  # of the data's covariance, so that many rows of data cost little

    def __init__(self, model: Any, description: Description) -> None:
        self.model, (self.anchors, self.dtype) = model, description
        self.device, self.num_inputs = self.anchors.device, self.anchors.shape[-1]
        self._outputs_in_batch = outputs_in_batch(model)
        self._units = outcome_units(model)
        if self._units is None and getattr(model, "outcome_transform", None) is not None:
            raise ValueError(
                f"The model's outcome transform, {type(model.outcome_transform).__name__}, is not one affine map, so "
                "the posterior is not Gaussian in raw units. Use Standardize, or no transform."
            )
        self._exact = isinstance(model, ExactGP)
        self.has_white_noise = not self._exact or any(
            isinstance(module, gpytorch.kernels.InducingPointKernel) for module in model.modules()
        )
        if self._exact:
            self._train_x = self.anchors
            if hasattr(model, "input_transform"):
                self._train_x = model.input_transform.preprocess_transform(self.anchors)
            prior = model.forward(self._train_x)
            batch_shape = self._condition(prior)
        else:
            prior = model(self.anchors.reshape(-1, self.num_inputs)[:2])
            batch_shape = prior.batch_shape
        self._tasks = prior.event_shape[1:].numel()
        self.event_ndim = 2 if self._outputs_in_batch else len(prior.event_shape)
        self.batch_shape = batch_shape[:-1] if self._outputs_in_batch else batch_shape
        self.num_outputs = batch_shape[-1] if self._outputs_in_batch else self._tasks
        self.layout = Layout(self.num_inputs, self.num_outputs, self.dtype, self.device)

    def _condition(self, prior: MultivariateNormal) -> torch.Size:
        as_tensor(self._train_x, "The model's train_x")
        check_training_size(prior.lazy_covariance_matrix)
        # The data of an inverse problem are a linear map of the function's values, and have no inputs of their own.
        self._operator, self._num_latent = getattr(self.model, "_observation_map", None), prior.event_shape.numel()
        inputs = (self._train_x,) if self._operator is None else ()
        prior = prior if self._operator is None else self._operator.image_of(prior)
        targets = held_targets(self.model, prior.event_shape)
        mean, noisy = _flatten(self.model.likelihood(prior, *inputs))
        self._residual = (targets.flatten(-len(prior.event_shape)) - mean).unsqueeze(-1)
        self._solver = Solver(noisy)
        self.is_low_rank = self._solver.is_low_rank
        return torch.broadcast_shapes(self._residual.shape[:-2], noisy.batch_shape)

    def moments(self, rows: Functionals) -> Moments:
        mean, covariance, magnitude, spread = self._evaluate(rows, None)
        if self.has_white_noise and rows.is_derivative.any():
            # Jitter and SGPR's diagonal correction are part of the values, but have no derivative.
            smooth = rows.is_derivative | rows.is_derivative.unsqueeze(-1)
            covariance = torch.where(smooth, self.cross_covariance(rows, rows), covariance)
        if not (mean.detach().sum() + covariance.detach().sum()).isfinite():
            raise NonFiniteError(
                "The model's posterior is NaN or infinite at the constraint points. Check its parameters, and that "
                "its mean and kernel are defined throughout the domain."
            )
        shape = torch.broadcast_shapes(mean.shape, covariance.shape[:-1])
        return Moments(
            mean.expand(shape),
            covariance.expand(*shape, -1),
            1e3 * _EPS * (magnitude + spread).expand(shape),
            2 * _EPS * spread.square().expand(shape),
        )

    def cross_covariance(self, left: Functionals, right: Functionals) -> Tensor:
        """The covariance of two sets of rows, taking their white noise as independent."""
        with gpytorch.settings.sgpr_diagonal_correction(False):
            return self._evaluate(left, right)[1]

    def covariance_with(self, known: Functionals, weights: Tensor) -> Callable[[Functionals], Tensor]:
        """The function `rows -> cross_covariance(rows, known) @ weights`, with all the work on `known` done once."""
        rank = max(len(self.batch_shape) + 2, weights.ndim, known.sites.ndim)
        weight, column = self._entries(known)
        terms = weight.unsqueeze(-1) * (weights.unsqueeze(-3) if self._outputs_in_batch else weights)[..., known.row, :]
        by_site = terms.new_zeros(*terms.shape[:-2], known.sites.shape[-2] * self._tasks, terms.shape[-1])
        by_site.index_add_(-2, column, terms)
        if self._exact:
            with gpytorch.settings.sgpr_diagonal_correction(False):
                _, _, prior, start = self._joint(known.sites)
                from_data = self._observed(prior[..., start:, :start].to_dense()).mT @ by_site
            by_datum = -self._solver.solve(from_data)

        def covariance(rows: Functionals) -> Tensor:
            # Further batches of sites go in as more sites, or the known ones would be copied for each.
            sites, leading = rows.sites, rows.sites.shape[: max(0, rows.sites.ndim - rank)]
            if leading:
                sites = sites.flatten(0, len(leading) - 1).movedim(0, -3).flatten(-3, -2)
            with gpytorch.settings.sgpr_diagonal_correction(False):
                _, _, joint, start = self._joint(concatenate_points([known.sites, sites]))
                end = start + by_site.shape[-2]
                block = joint[..., end:, start if self.is_low_rank else 0 : end].to_dense()
                through_data = joint[..., end:, :start].evaluate_kernel() @ by_datum if self.is_low_rank else None
            if not leading:
                block = rows.apply(*self._entries(rows), block)
            result = block[..., start - end :] @ by_site
            if through_data is not None:
                result = result + (through_data if leading else rows.apply(*self._entries(rows), through_data))
            elif self._exact:
                result = result + self._observed(block[..., :start]) @ by_datum
            if leading:
                result = result.unflatten(-2, (leading.numel(), -1)).movedim(-3, 0).unflatten(0, leading)
                result = rows.apply(*self._entries(rows), result)
            return result.sum(-3) if self._outputs_in_batch else result

        return covariance

    def _joint(self, sites: Tensor) -> tuple[Tensor, Tensor, LinearOperator, int]:
        """The sites as the model sees them; the mean and covariance before conditioning; where they start there."""
        if hasattr(self.model, "input_transform"):
            sites = self.model.input_transform(sites)
        if self._outputs_in_batch:
            sites = sites.unsqueeze(-3)
        joint = self.model.forward(concatenate_points([self._train_x, sites])) if self._exact else self.model(sites)
        return sites, *_flatten(joint), self._num_latent if self._exact else 0

    def _observed(self, covariance: Tensor) -> Tensor:
        """From `... x m x n` covariances with the values at the training inputs to those with the data."""
        return covariance if self._operator is None else self._operator(covariance.mT).mT

    def _with_data(
        self, rows: Functionals, entries: tuple[Tensor, Tensor], covariance: LinearOperator
    ) -> tuple[Tensor, Tensor | None]:
        """The rows' covariance with the data, from their sites'. If it has a low rank, its two factors."""
        if self.is_low_rank and isinstance(product := covariance.evaluate_kernel(), MatmulLinearOperator):
            return rows.apply(*entries, product.left_linear_op.to_dense()), product.right_linear_op.to_dense()
        return self._observed(rows.apply(*entries, covariance.to_dense())), None

    def _evaluate(self, left: Functionals, right: Functionals | None) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        """Mean and covariance of the rows, and the sizes of the prior mean and spread that cancel in them."""
        sites, site_mean, joint_covariance, start = self._joint(
            left.sites if right is None else concatenate_points([left.sites, right.sites])
        )
        end = start + left.sites.shape[-2] * self._tasks
        site_mean = site_mean[..., start:end, None]
        own, other = slice(start, end), slice(start if right is None else end, joint_covariance.shape[-1])

        left_map = self._entries(left)
        right_map, right = (left_map, left) if right is None else (self._entries(right), right)
        block = joint_covariance[..., own, other].to_dense()
        mean, covariance = left.apply(*left_map, site_mean), right.apply(*right_map, left.apply(*left_map, block).mT).mT
        if self._exact:
            # Differencing comes before conditioning: the solve is then smaller, and its rounding is not amplified.
            to_data, features = self._with_data(left, left_map, joint_covariance[..., own, :start])
            from_data = to_data
            if own != other:
                from_data = self._with_data(right, right_map, joint_covariance[..., other, :start])[0]
            columns = concatenate_points([self._residual.mT, from_data if features is None else features]).mT
            if features is not None:
                solved = features @ self._solver.solve(columns)
                solved = concatenate_points([solved[..., :1].mT, from_data @ solved[..., 1:]]).mT
            elif own == other and self._solver.can_halve:  # one triangular solve serves both sides
                solved = self._solver.half_solve(columns)
                to_data = solved[..., 1:].mT
            else:
                solved = self._solver.solve(columns)
            mean, covariance = mean + to_data @ solved[..., :1], covariance - to_data @ solved[..., 1:]

        with torch.no_grad():
            if own != other:
                prior_variance = torch.zeros_like(site_mean[..., 0])
            elif self._exact:
                prior_variance = block.diagonal(dim1=-2, dim2=-1)
            else:
                prior_variance = self.model(sites, prior=True).variance
                prior_variance = prior_variance.flatten(-self.event_ndim)
            sizes = torch.stack(torch.broadcast_tensors(site_mean[..., 0].abs(), prior_variance.abs().sqrt()), -1)
            sizes = left.apply(left_map[0].abs(), left_map[1], sizes)
        if self._outputs_in_batch:
            mean, covariance, sizes = mean.sum(-3), covariance.sum(-3), sizes.sum(-3)
        if self._units is not None:
            is_value = ~left.is_derivative[left.row]  # a constant has no derivative
            mean = mean + left.apply(left.weight * is_value, left.output, self._units[0].unsqueeze(-1))
        return mean.squeeze(-1), covariance, sizes[..., 0], sizes[..., 1]

    def _entries(self, rows: Functionals) -> tuple[Tensor, Tensor]:
        """The weight and the column of each entry, in the layout and units of the model's own output."""
        weight = rows.weight if self._units is None else rows.weight * self._units[1][..., rows.output]
        if self._outputs_in_batch:
            outputs = torch.arange(self.num_outputs, device=self.device).unsqueeze(-1)
            return weight.unsqueeze(-2) * (rows.output == outputs), rows.site
        return weight, rows.site * self._tasks + rows.output


class WrappedPosterior(Posterior):
    """A posterior that alters the answers of an `original`. A subclass overrides all three public methods."""

    def __init__(self, original: Posterior, batch_shape: torch.Size) -> None:
        self.original, self.batch_shape = original, batch_shape
        self.model, self.anchors, self.layout = original.model, original.anchors, original.layout
        self.num_inputs, self.num_outputs, self.dtype, self.device = original.layout
        self.event_ndim, self.has_white_noise = original.event_ndim, original.has_white_noise
        self.is_low_rank = original.is_low_rank


def _flatten(distribution: MultivariateNormal) -> tuple[Tensor, LinearOperator]:
    """Mean and covariance, with the tasks of one point side by side."""
    covariance = distribution.lazy_covariance_matrix
    if not isinstance(distribution, MultitaskMultivariateNormal):
        return distribution.mean, covariance
    if not distribution._interleaved:
        points, tasks = distribution.event_shape
        order = torch.arange(points * tasks, device=covariance.device).view(tasks, points).T.flatten()
        covariance = to_linear_operator(covariance.to_dense()[..., order, :][..., order])
    return distribution.mean.flatten(-2), covariance
