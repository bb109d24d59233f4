"""Every kind of model behind one interface: one function, at `q x d` float64 points on the CPU."""

import abc
import contextlib
import importlib
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import torch
from gpytorch.models import ApproximateGP, ExactGP
from torch import Tensor

from ..basis.maxmod.history import MaxModResult
from ..basis.model import BasisGP
from ..chance.corrected import CorrectedGP
from ..chance.inverse import LinearInverseGP
from ..chance.prediction import frozen_posterior, predict
from ..evaluation import exact_algebra, outcome_units, outputs_in_batch, seeded
from ..inputs import as_integer, as_tensor
from ..limits import limit_at
from ..numerics.sequences import sobol_points
from ..shapes import Limit, Shape, select
from .panels import listed


class Subject(abc.ABC):
    """What there is to draw of a model.

    Attributes:
        x: The `n x d` training inputs, or whatever else shows where the model lives.
        y: The function's noisy values at `x`, if it has any.
        domain: The `2 x d` box to show.
        scope: The box in which the shapes are promised, if that is not everywhere.
        blocks: The groups of inputs whose functions add up, for a model that has them.
        knots: For each input, where a curve may have a corner.
    """

    x: Tensor
    y: Tensor | None
    domain: Tensor
    scope: Tensor | None = None
    shapes: Sequence[Shape] = ()
    blocks: list[list[int]] | None = None
    knots: list[Tensor] | None = None
    names: Sequence[str] = ()
    centre_name = "mode"
    dtype, device = torch.float64, torch.device("cpu")
    batch_shape, member = torch.Size(), tuple[int, ...]()
    num_outputs, output = 1, 0

    @abc.abstractmethod
    def centre(self, x: Tensor) -> Tensor: ...

    @abc.abstractmethod
    def band(self, x: Tensor, coverage: float) -> Tensor:
        """`2 x q`."""

    @abc.abstractmethod
    def draws(self, x: Tensor, count: int) -> Tensor:
        """`count x q`."""

    @property
    def active(self) -> list[int]:
        """The inputs on which the function can depend."""
        inputs = range(self.x.shape[-1]) if self.blocks is None else sorted(i for block in self.blocks for i in block)
        return [number for number in inputs if self.domain[0, number] < self.domain[1, number]]

    def own_shapes(self) -> list[Shape]:
        return [shape for shape in self.shapes if self.output in select(shape, "output", self.num_outputs)]

    def limit(self, limit: Limit, x: Tensor) -> Tensor:
        return _plain(limit_at(limit, "A limit", x.to(self.device), self.dtype, self.batch_shape)[self.member])

    def block_mode(self, x: Tensor, block: list[int]) -> Tensor:
        """A block's function, less its average. The points may differ only in that block's inputs."""
        spread = x[:1].repeat(4096, 1)
        spread[:, block] = self.domain[0, block].lerp(self.domain[1, block], sobol_points(4096, len(block), 0))
        return self.centre(x) - self.centre(spread).mean()

    def _choose(self, batch_shape: torch.Size, member: Any) -> None:
        index = () if member is None else tuple(as_integer(number, "member") for number in listed(member))
        if member is None and batch_shape.numel() == 1:
            index = (0,) * len(batch_shape)
        if len(index) != len(batch_shape) or any(i >= size for i, size in zip(index, batch_shape, strict=True)):
            raise ValueError(
                f"member is {member!r}, and the model has batch shape {tuple(batch_shape)}. A plot shows one member: "
                + (f"pass its index, such as member={(0,) * len(batch_shape)}." if batch_shape else "leave it out.")
            )
        self.batch_shape, self.member = batch_shape, index

    def _own(self, tensor: Tensor, event_ndim: int = 1) -> Tensor:
        """The chosen member's part."""
        return _plain(tensor.expand(self.batch_shape + tensor.shape[-event_ndim:])[self.member])


class BasisSubject(Subject):
    def __init__(self, model: BasisGP, member: Any, centre: str | None) -> None:
        self._model, self.centre_name = model, centre or "mode"
        self._choose(model.batch_shape, member)
        self.dtype, self.device = model.train_targets.dtype, model.train_targets.device
        self.x, self.y = self._own(model.train_inputs[0], 2), self._own(model.train_targets)
        self.shapes, self.blocks, self.knots = model.shape_constraints, model.basis.blocks, model.basis.knots
        self.domain = model.basis.domain.where(model.basis.domain.isfinite(), _range(self.x))

    def centre(self, x: Tensor) -> Tensor:
        return self._own(getattr(self._model(x), self.centre_name))

    def band(self, x: Tensor, coverage: float) -> Tensor:
        return torch.stack([self._own(side) for side in self._model(x).confidence_region(coverage)])

    def draws(self, x: Tensor, count: int) -> Tensor:
        return self._own(self._model(x).sample((count,)).movedim(0, -2), 2)

    def block_mode(self, x: Tensor, block: list[int]) -> Tensor:
        return self._own(self._model.block_modes(x)[..., self._model.basis.blocks.index(block)])


class GaussianSubject(Subject):
    """It predicts from an exact float64 copy, in the user's units."""

    centre_name = "mean"

    def __init__(self, model: Any, member: Any, output: int) -> None:
        self._posterior = posterior = frozen_posterior(model)
        self._choose(posterior.batch_shape, member)
        self.dtype, self.device = posterior.dtype, posterior.device
        self.num_outputs, self.output = posterior.num_outputs, output
        original, anchors = posterior.model, posterior.anchors
        if outputs_in_batch(original):
            anchors = anchors.select(-3, 0)
        exact = isinstance(original, ExactGP)
        self.x = self._own(anchors, 2) if exact else _plain(anchors.flatten(0, -2))
        self.y, self.domain = None, _range(self.x)
        if exact and not isinstance(original, LinearInverseGP) and output < self.num_outputs:
            self.y = self._own(self._targets(original)[..., output])
        if (chance := getattr(model, "chance_constraint", None)) is not None:
            self.shapes = chance.shape_constraints
            if chance.domain is not None:
                self.domain = self.scope = _plain(chance.domain)
            else:
                self.scope = _range(_plain(chance.points).flatten(0, -2))
                self.domain = _range(torch.cat([self.domain, self.scope]))

    @property
    def active(self) -> list[int]:
        """A BoTorch `MultiTaskGP` has a column that names the task, and nothing lies between its values."""
        return [number for number in super().active if number != getattr(self._posterior.model, "_task_feature", None)]

    def _targets(self, model: Any) -> Tensor:
        """`... x n x outputs`, in the user's units."""
        y = model.train_targets
        y = y.mT if outputs_in_batch(model) else y if self._posterior.event_ndim == 2 else y.unsqueeze(-1)
        units = outcome_units(model)
        return y if units is None else units[0].unsqueeze(-2) + units[1].unsqueeze(-2) * y

    def _part(self, values: Tensor) -> Tensor:
        return values[..., self.output] if self._posterior.event_ndim == 2 else values

    def centre(self, x: Tensor) -> Tensor:
        return self._own(self._part(predict(self._posterior, x).mean))

    def band(self, x: Tensor, coverage: float) -> Tensor:
        normal = predict(self._posterior, x)
        mean, variance = (self._own(self._part(moment)) for moment in (normal.mean, normal.variance))
        scores = torch.special.ndtri(mean.new_tensor([[1 - coverage], [1 + coverage]]) / 2)
        return mean + scores * variance.sqrt()

    def draws(self, x: Tensor, count: int) -> Tensor:
        return self._own(self._part(predict(self._posterior, x).sample(torch.Size([count]))).movedim(0, -2), 2)


class RegressorSubject(Subject):
    """Its model works in transformed inputs, so it is drawn through the estimator's own methods."""

    def __init__(self, regressor: Any, member: Any, centre: str | None) -> None:
        if not hasattr(regressor, "model_"):
            raise ValueError(f"This {type(regressor).__name__} is not fitted. Call fit(X, y) first.")
        if centre == "mean":
            raise ValueError("centre is 'mean', but a regressor predicts its mode. Leave centre out.")
        self._choose(torch.Size(), member)
        self._regressor, self.blocks = regressor, regressor.model_.basis.blocks
        self.x, self.y, self.domain = map(_plain, (regressor.X_train_, regressor.y_train_, regressor.domain_))
        self.names = self._columns = list(getattr(regressor, "feature_names_in_", ()))
        self.shapes = regressor.model_.shape_constraints  # it transforms no input that a region or limit refers to

    def _table(self, x: Tensor) -> Any:
        if not self._columns:
            return x.numpy()
        # An estimator that was fitted with names warns about a table without them.
        return importlib.import_module("pandas").DataFrame(x.numpy(), columns=self._columns)

    def centre(self, x: Tensor) -> Tensor:
        return _plain(self._regressor.predict(self._table(x)))

    def band(self, x: Tensor, coverage: float) -> Tensor:
        return _plain(np.asarray(self._regressor.predict_interval(self._table(x), coverage, noise=False)))

    def draws(self, x: Tensor, count: int) -> Tensor:
        seed = int(torch.randint(2**31 - 1, (), device="cpu"))  # without one, it would draw from NumPy's generator
        return _plain(self._regressor.sample_y(self._table(x), count, random_state=seed)).T


@contextlib.contextmanager
def opened(
    model: Any, *, member: Any = None, output: int = 0, centre: str | None = None, names: Any = None, seed: int = 0
) -> Iterator[Subject]:
    """The model's subject, usable inside the `with` block. The model and the generators are the same afterwards."""
    model, output = model.model if isinstance(model, MaxModResult) else model, as_integer(output, "output")
    if centre not in (None, "mode", "mean"):
        raise ValueError(f"centre is {centre!r}; expected 'mode' or 'mean'.")
    with contextlib.ExitStack() as stack:
        stack.enter_context(torch.no_grad())
        stack.enter_context(exact_algebra())
        subject: Subject
        if isinstance(model, BasisGP):
            for module in model.modules():
                stack.callback(setattr, module, "training", module.training)
                module.training = False
            subject = BasisSubject(model, member, centre)
        elif isinstance(model, ExactGP | ApproximateGP | CorrectedGP):
            subject = GaussianSubject(model, member, output)
        elif hasattr(model, "predict_interval"):
            subject = RegressorSubject(model, member, centre)
        else:
            raise ValueError(
                f"model is a {type(model).__name__}; expected a BasisGP, a CorrectedGP, an exact or variational GP, "
                "the result of maxmod, or a fitted ShapeConstrainedRegressor. For a wrapper, pass the model in it."
            )
        if output >= subject.num_outputs:
            raise ValueError(f"output is {output}; expected one from 0 to {subject.num_outputs - 1}.")
        subject.names = input_names((subject.names or None) if names is None else names, subject.x.shape[-1])
        stack.enter_context(seeded(as_integer(seed, "seed"), subject.device))
        yield subject


def input_names(names: Any, count: int) -> list[str]:
    if names is None:
        return ["x"] if count == 1 else [f"x{number}" for number in range(count)]
    names = [str(name) for name in listed(names)]
    if len(names) != count:
        raise ValueError(f"names has {len(names)} entries; expected one for each of {count} input(s).")
    return names


def _plain(values: Any) -> Tensor:
    return as_tensor(values, "A value to plot", allow_infinite=True).detach().to("cpu", torch.float64)


def _range(x: Tensor) -> Tensor:
    return torch.stack([x.amin(0), x.amax(0)])
