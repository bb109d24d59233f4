"""A Gaussian process in a spline basis, whose shape holds everywhere."""

import contextlib
import functools
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import gpytorch
import numpy as np
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.likelihoods import FixedNoiseGaussianLikelihood
from linear_operator.operators import RootLinearOperator
from torch import Tensor, nn

from .. import saving
from ..evaluation import cacheable, scratch_state
from ..inputs import as_integer, as_points, broadcast_shape
from ..limits import limit_batch_shapes
from ..numerics.normal import ExactNormal
from ..numerics.qp.layer import QPLayer
from ..shapes import Shape, as_shapes
from . import checks, defaults, kernels
from .bases import BSplineBasis
from .conditioning import Conditioned
from .data import Data
from .features import check_domain, features, spline_values
from .holder import DataHolder
from .marginal import PriorCovariance, SplinePrior
from .pooled import PooledKernel
from .posterior import ConstrainedPosterior, centred_blocks
from .prior import Prior
from .rebasing import rebase
from .rows import Rows, Units
from .saving import Structure, constructor_arguments
from .solution import Problem, Solution

_MODULES = ("likelihood", "mean_module", "covar_module")


class BasisGP(DataHolder):
    """A GP that is a spline, conditioned on its data and on having the shapes everywhere in the basis's domain.

    Train it with `fit_mll`, or with the stock MLL and any torch optimiser. In eval mode, calling it gives a
    `ConstrainedPosterior`. It has one output; put independent outputs in the batch. To change the prior beyond its mean
    and kernel, subclass it and override `prior_at_knots`. For a Gaussian posterior, use a `ChanceConstraint`.

    Args:
        train_x: `... x n x d`, or a vector for one input. The modules take its dtype and device.
        train_y: `... x n`.
        basis: A `HatBasis` or `BSplineBasis`. With several blocks, the model is their sum.
        shape_constraints: One shape or several. They apply to the whole function, mean included.
        likelihood: A Gaussian likelihood. The default learns one noise level, down to 1e-8 of the targets' variance.
        mean_module: A mean of all d inputs, additive over the blocks. The default is a constant.
        covar_module: A list with one kernel per block, or one kernel shared by blocks of equal size. A kernel sees only
            its block's columns. The default is a product of Matern kernels with pooled hyperparameters.
        noise: Known noise variances, one number or `... x n`, in place of a likelihood. They may be very small.
        solver: As for `QPLayer`.
        seed: Fixes the draws behind the posterior's mean, variance and quantiles.
        num_draws: How many of those to keep. The default is about 4,000, or 1,000 for the largest models.
        sharded: Whether each rank of torch.distributed holds some of the rows. All must then make the same calls.

    Example:
        >>> from gpytorch_constraints import HatBasis, Increasing
        >>> model = BasisGP([0.0, 0.3, 0.6, 1.0], [0.0, 0.6, 0.4, 1.0], HatBasis.uniform((0, 1), 11), Increasing())
        >>> mode = model.eval()(torch.linspace(0, 1, 50)).mode
        >>> bool((mode.diff() > -1e-12).all())
        True
    """

    def __init__(
        self,
        train_x: Any,
        train_y: Any,
        basis: BSplineBasis,
        shape_constraints: Shape | Iterable[Shape] = (),
        *,
        likelihood: Any = None,
        mean_module: nn.Module | None = None,
        covar_module: Any = None,
        noise: Any = None,
        solver: str = "auto",
        seed: int = 0,
        num_draws: int | None = None,
        sharded: bool = False,
    ) -> None:
        if not isinstance(basis, BSplineBasis):
            raise ValueError(f"basis is a {type(basis).__name__}; expected a HatBasis or a BSplineBasis.")
        data, shapes = checks.checked_data(basis, train_x, train_y, sharded), as_shapes(shape_constraints)
        given = dict(zip(_MODULES, (likelihood, mean_module, covar_module), strict=True))
        super().__init__(basis, data, checks.checked_likelihood(likelihood, noise, data))
        self._custom = [name for name, module in given.items() if module is not None]
        self.mean_module = defaults.default_mean(data) if mean_module is None else mean_module
        self.covar_module = kernels.checked_kernels(
            PooledKernel(basis, data, shapes) if covar_module is None else covar_module, basis
        )
        self._set_structure(basis, shapes, solver=solver, seed=seed, num_draws=num_draws)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "forward" in vars(cls):
            raise TypeError(
                f"{cls.__name__} defines forward, which predictions would ignore. Override prior_at_knots instead."
            )

    def _set_structure(
        self, basis: BSplineBasis, shapes: Sequence[Shape], *, solver: str, seed: int, num_draws: int | None
    ) -> None:
        num_draws = None if num_draws is None else as_integer(num_draws, "num_draws", 2)
        options: dict[str, Any] = {
            "solver": QPLayer(solver=solver).solver,
            "seed": as_integer(seed, "seed"),
            "num_draws": num_draws,
        }
        checks.check_prior_size(self._data.groups, self._prior_batch_shape())
        with torch.inference_mode(False):
            rows = Rows(basis, shapes, self._data.x.device)
        with torch.no_grad():
            rows.limits(self._units(shapes))  # raises now if a limit does not suit the model
        self._basis, self._shapes, self._rows, self._options = basis, tuple(shapes), rows, options
        self._solutions: list[Solution] = []

    @property
    def shape_constraints(self) -> tuple[Shape, ...]:
        return self._shapes

    @property
    def batch_shape(self) -> torch.Size:
        """That of the data, the modules and the limits together."""
        return self._units(self._shapes).batch_shape

    def _prior_batch_shape(self) -> torch.Size:
        shapes = {self._data.batch_shape, *(getattr(m, "batch_shape", ()) for m in self.modules() if m is not self)}
        noise = getattr(self.likelihood.noise_covar, "noise", None)
        shapes.add(() if noise is None else noise.shape[:-1])
        return broadcast_shape(**{f"batch {number}": shape for number, shape in enumerate(shapes)})

    def _apply(self, fn: Callable[[Tensor], Tensor]) -> "BasisGP":
        old = self._data
        x, y = fn(old.x), fn(old.y)
        nn.Module._apply(self, fn)
        if x is not old.x:
            self._data = Data(self.basis._on(x.device), x, y, sharded=old.sharded)
            self._set_structure(self.basis, self._shapes, **self._options)
        return self

    def _shared_with_copies(self) -> tuple[object, ...]:
        return *super()._shared_with_copies(), self._rows, self._shapes

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_solutions": []}

    def prior_at_knots(self, points: Tensor, blocks: tuple[int, ...]) -> MultivariateNormal:
        """The prior of some blocks at their knots: the one method to override. Blocks are independent, and they add.

        It is called once for each group of equally shaped blocks, with the model's parameters in float64.

        Args:
            points: `g x m x k`: for each of g blocks, its grid of m knots (Greville points, for B-splines) in its own k
                inputs. In a batched model, dimensions of size 1 after the first stand for the batch.
            blocks: The positions of those blocks in `basis.blocks`.

        Returns:
            A distribution over m values with batch shape `g`, or `g x ...` in a batched model.
        """
        group = next(group for group in self._data.groups if group.blocks == blocks)
        mean = kernels.block_means(self.mean_module, self.basis, points, blocks)
        return MultivariateNormal(mean, kernels.block_covariances(self.covar_module, group, points))

    def forward(self, x: Any) -> MultivariateNormal:
        """The prior at `x`."""
        data = self._fresh_data()
        x = data.x if x is data.x else self._points(x)
        dtype = torch.promote_types(x.dtype, next((p.dtype for p in self.parameters()), x.dtype))
        with self._in_float64():
            prior, constant = self._prior()
        if constant is not None:  # then nothing here depends on the number of rows
            shape = np.broadcast_shapes((*constant.shape, 1), x.shape[:-1])
            mean = constant.to(dtype).unsqueeze(-1).expand(shape)
        else:
            mean = (spline_values(prior.groups, x, prior.mean) + data.offset.unsqueeze(-1)).to(dtype)
        source, zero = (prior, data if x is data.x else None, mean), torch.zeros(1, dtype=dtype, device=x.device)
        return SplinePrior(mean, PriorCovariance(zero, x, *prior.tensors(), source=source, is_noisy=False))

    def __call__(self, x: Any, *, observation_noise: Any = False) -> Any:
        """In training mode the prior, for a marginal likelihood. In eval mode a `ConstrainedPosterior`.

        Args:
            x: `... x q x d`, inside the basis's domain.
            observation_noise: True adds the likelihood's noise, or the average of fixed noise. Variances that
                broadcast to `... x q` add those.
        """
        held = self._data.x
        if self.training:
            if x is not held and not torch.equal(as_points(x, "x").to(held), held):
                raise RuntimeError("You must train on the training inputs! To predict, call model.eval() first.")
            return gpytorch.Module.__call__(self, held)
        if gpytorch.settings.prior_mode.on():
            return gpytorch.Module.__call__(self, x)
        with torch.enable_grad():  # the posterior reads x later, perhaps with gradients
            x = self._points(x).clone()
        solution, mode = self._solve()
        noise = self._prediction_noise(observation_noise, x)
        return ConstrainedPosterior(solution, mode, x, self._data, noise, self._shapes)

    def unconstrained_posterior(self, x: Any) -> MultivariateNormal:
        """The posterior given the data alone. It is differentiable in everything."""
        x, problem, data = self._points(x), self._problem(), self._data
        gaussian, dtype = Conditioned(problem.prior, problem.observations), data.x.dtype
        mean = spline_values(data.groups, x, gaussian.mean) + data.offset.unsqueeze(-1)
        root = gaussian.root_of(features(data.groups, x).dense())
        return ExactNormal(mean.to(dtype), RootLinearOperator(root.to(dtype).expand(*mean.shape, -1)))

    def block_modes(self, x: Any) -> Tensor:
        """`... x q x blocks`: each block's part of the mode, less its average over the domain."""
        x = self._points(x)
        return centred_blocks(self._data.groups, x, self._solve()[1])[..., : len(self.basis._blocks)].to(self._data.x)

    def _points(self, x: Any) -> Tensor:
        x = as_points(x, "x", len(self.basis._axes)).to(self._data.x.device)
        broadcast_shape(x_batch=x.shape[:-2], model_batch=self.batch_shape)
        check_domain(self._data.groups, x, "x")
        return x

    def _in_float64(self) -> contextlib.AbstractContextManager[None]:
        if all(parameter.dtype == torch.float64 for parameter in self.parameters()):
            return contextlib.nullcontext()
        return scratch_state(self, training=self.training, skip=self.likelihood.modules())  # its noise may be long

    def _prior(self) -> tuple[Prior, Tensor | None]:
        """The prior, and its mean if that is a constant. Call it in float64."""
        groups, ones, parts = self._data.groups, (None,) * len(self._prior_batch_shape()), []
        for group in groups:
            points = group.points()[(slice(None), *ones)]
            parts.append(checks.checked_prior(self.prior_at_knots(points, group.blocks), points))
        is_flat = all(part.loc.stride(-1) == 0 for part in parts)
        constant = functools.reduce(torch.add, (part.loc[..., 0].sum(0) for part in parts)) if is_flat else None
        return Prior.of(groups, parts, self._data.offset), constant

    def _units(self, shapes: Sequence[Shape]) -> Units:
        limits = {f"limit {number}": shape for number, shape in enumerate(limit_batch_shapes(shapes))}
        return Units(broadcast_shape(model=self._prior_batch_shape(), **limits), self._data.x.dtype, self._data.offset)

    def _problem(self) -> Problem:
        data = self._fresh_data()
        with self._in_float64():
            prior = self._prior()[0]
        return Problem(
            prior, data.observations(self._training_noise()), self._rows, self._rows.limits(self._units(self._shapes))
        )

    def _solve(self) -> tuple[Solution, Tensor]:
        """The solution, reused while nothing that determines it has changed, and the mode's coefficients."""
        with cacheable():
            problem = self._problem()
            if not self._solutions or not self._solutions[0].serves(problem):
                self._solutions[:] = [Solution(problem, self._data.scale, self._solutions, **self._options)]
            return self._solutions[0], self._solutions[0].mode_for(problem)

    def _entries(self) -> dict[str, Tensor]:
        structure = Structure(self.basis, self._shapes, self._options, self._custom)
        entries = {"structure": structure.save(), "train_x": self._data.x, "train_y": self._data.y}
        if isinstance(self.likelihood, FixedNoiseGaussianLikelihood):  # data too, which GPyTorch does not save
            entries["train_noise"] = self.likelihood.noise_covar.noise
        return {"format_version": torch.tensor(saving.FORMAT_VERSION, device="cpu"), **entries}

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        destination.update({prefix + name: entry.detach() for name, entry in self._entries().items()})

    def _load_from_state_dict(self, state_dict: Any, prefix: str, metadata: Any, strict: bool, *reports: Any) -> None:
        if saved := saving.take_entries(state_dict, prefix, self._entries(), reports[0]):
            basis, shapes, options, _ = Structure.load(saved["structure"], self._shapes)
            if (basis.blocks, len(basis._axes)) != (self.basis.blocks, len(self.basis._axes)):
                raise ValueError(
                    f"The saved model has {basis}, and this one has {self.basis}. Use BasisGP.from_state_dict."
                )
            x, y = (saved[name].to(self._data.x, copy=True) for name in ("train_x", "train_y"))
            self._data = checks.checked_data(basis, x, y, self._data.sharded)
            rebase(self, self._data)
            if "train_noise" in saved:
                self.likelihood.noise_covar.noise = saved["train_noise"].to(y, copy=True)
            self._set_structure(basis, shapes, **options)
        super()._load_from_state_dict(state_dict, prefix, metadata, strict, *reports)

    @classmethod
    def from_state_dict(
        cls, state_dict: Mapping[str, Tensor], shape_constraints: Shape | Iterable[Shape] = (), **arguments: Any
    ) -> "BasisGP":
        """Rebuild a saved model, with its data, basis and shapes, in eval mode.

        Args:
            state_dict: From `model.state_dict()`.
            shape_constraints: Needed only if a limit was a function: the shapes again, in their order.
            arguments: Each of `likelihood`, `mean_module` and `covar_module` that the saved model was given, built the
                same way; their values are loaded. Any other option of the constructor, or of a subclass, also applies.
        """
        basis, shapes, options = constructor_arguments(
            state_dict, as_shapes(shape_constraints), arguments, cls is BasisGP
        )
        model = cls(state_dict["train_x"], state_dict["train_y"], basis, shapes, **arguments)
        model.load_state_dict(state_dict)
        model._set_structure(basis, shapes, **options)
        return model.eval()
