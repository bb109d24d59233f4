"""A scikit-learn regressor whose predictions have a known shape."""

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import scipy.stats
import torch

from .basis.maxmod.start import search_domain
from .basis.posterior import ConstrainedPosterior, constant_bounds
from .basis.selection import select_model
from .errors import needs_extra
from .evaluation import seeded
from .inputs import as_fraction, as_integer
from .limits import has_varying_limit
from .shapes import Bounded, Decreasing, Increasing, Shape, as_shapes, select

with needs_extra("sklearn"):
    from sklearn.base import BaseEstimator, RegressorMixin
    from sklearn.utils import check_random_state
    from sklearn.utils.validation import check_is_fitted, validate_data

_SKEWED = 0.7
_STRETCHES = (1, 3, 10, 30, 100, 300, 1000)


class ShapeConstrainedRegressor(RegressorMixin, BaseEstimator):
    """A `BasisGP` whose basis and hyperparameters are chosen from the data.

    It compares an additive model, one block of the inputs that matter, and the blocks that `maxmod` finds, and keeps
    the one with the best marginal likelihood. Beyond the domain it keeps its value at the edge, so monotonicity and
    constant bounds hold there too.

    Args:
        shape_constraints: One shape or several. With a DataFrame, `dim` may be a column's name.
        domain: `2 x d`: the lower row, then the upper row. The default is the range of the training data, and of any
            points that the shapes name.
        random_state: Fixes the draws behind intervals and samples. With None, only `sample_y` is random.

    Attributes:
        model_: The fitted `BasisGP`. It sees a strongly skewed input on a log scale, unless a shape rules that out.
        domain_: The domain, as an array.

    Example:
        >>> from gpytorch_constraints import Increasing
        >>> regressor = ShapeConstrainedRegressor(Increasing()).fit([[0], [1], [2], [3]], [0.0, 2.0, 1.0, 3.0])
        >>> bool((np.diff(regressor.predict([[0], [1], [2], [3]])) >= 0).all())
        True
    """

    def __init__(
        self, shape_constraints: Shape | Iterable[Shape] = (), *, domain: Any = None, random_state: Any = None
    ) -> None:
        self.shape_constraints = shape_constraints
        self.domain = domain
        self.random_state = random_state

    @torch.inference_mode(False)
    def fit(self, X: Any, y: Any) -> "ShapeConstrainedRegressor":
        """Fit to `n x d` inputs and n targets."""
        X, y = validate_data(self, X, y, dtype=np.float64, y_numeric=True, copy=True)
        names = list(getattr(self, "feature_names_in_", ()))
        shapes = [_by_position(shape, names) for shape in as_shapes(self.shape_constraints)]
        self.domain_ = search_domain(torch.from_numpy(X), shapes, self.domain).double().cpu().numpy()
        _check_inside(X, self.domain_)
        self.X_train_, self.y_train_ = X, np.array(y, dtype=np.float64)
        self._stretches = _stretches(X, self.domain_, shapes)
        seed = 0 if self.random_state is None else int(check_random_state(self.random_state).randint(2**31 - 1))
        x, domain = self._inputs(X), self._inputs(self.domain_)
        self.model_ = select_model(x, torch.from_numpy(self.y_train_), shapes, domain, seed).requires_grad_(False)
        return self

    def predict(self, X: Any, return_std: bool = False) -> Any:
        """The posterior mode, and if asked, the standard deviation of the function, without noise."""
        posterior, dtype = self._posterior(X)
        mode = posterior.mode.numpy().astype(dtype)
        return (mode, posterior.stddev.numpy().astype(dtype)) if return_std else mode

    def predict_interval(self, X: Any, coverage: float = 0.95, *, noise: bool = True) -> tuple[np.ndarray, np.ndarray]:
        """The lower and upper ends for a new observation, clipped to the bounds.

        The posterior takes the fitted hyperparameters as known, which makes its own intervals too narrow on few rows.
        So they are widened, as in linear regression. Without `noise`, this gives the function's own quantiles.
        """
        tail = (1 - as_fraction(coverage, "coverage", 0.95)) / 2
        posterior, dtype = self._posterior(X, self._noise() if noise else False)
        lower, middle, upper = posterior.quantile([tail, 0.5, 1 - tail]).numpy()
        if noise:
            rows = len(self.y_train_)
            fitted = min(3 + 1.5 * sum(map(len, self.model_.basis.blocks)), rows / 2)  # hyperparameters, in effect
            factor = scipy.stats.t.ppf(tail, rows - fitted) / scipy.stats.norm.ppf(tail)
            factor *= math.sqrt((rows + fitted) / (rows - fitted))
            lower, upper = (middle + factor * (end - middle) for end in (lower, upper))
            lower, upper = np.minimum(lower, posterior.mode.numpy()), np.maximum(upper, posterior.mode.numpy())
        bounds = constant_bounds(self.model_.shape_constraints)
        return lower.clip(*bounds).astype(dtype), upper.clip(*bounds).astype(dtype)

    def sample_y(self, X: Any, n_samples: int = 1, random_state: Any = None) -> np.ndarray:
        """`n x n_samples` draws of the function, each with the shapes. `random_state` defaults to the estimator's."""
        (posterior, dtype), count = self._posterior(X), as_integer(n_samples, "n_samples", 1)
        generator = check_random_state(self.random_state if random_state is None else random_state)
        with seeded(int(generator.randint(2**31 - 1)), torch.device("cpu")):
            return posterior.sample((count,)).T.numpy().astype(dtype)

    def _noise(self) -> torch.Tensor:
        """The fitted noise ignores the shapes. Where they keep the model from the data, its residuals say more."""
        check_is_fitted(self, "model_")
        residuals = self.model_(*self.model_.train_inputs).mean - self.model_.train_targets
        return self.model_.likelihood.noise.maximum(residuals.square().mean())

    def _posterior(self, X: Any, noise: Any = False) -> tuple[ConstrainedPosterior, np.dtype]:
        """It is computed in float64. Results take the dtype of X, if that is float32."""
        check_is_fitted(self, "model_")
        X = validate_data(self, X, dtype=[np.float64, np.float32], reset=False)
        return self.model_(self._inputs(X.astype(np.float64)), observation_noise=noise), X.dtype

    def _inputs(self, X: np.ndarray) -> torch.Tensor:
        X = X.clip(*self.domain_)
        for number, stretch in self._stretches.items():
            X[:, number] = _stretched(X[:, number], self.domain_[:, number], stretch)
        return torch.from_numpy(X)


def _by_position(shape: Shape, names: list[str]) -> Shape:
    dim = getattr(shape, "dim", None)
    dims = dim if isinstance(dim, tuple) else (dim,)
    if not any(isinstance(item, str) for item in dims):
        return shape
    for item in dims:
        if isinstance(item, str) and item not in names:
            known = (
                f"its columns are {names}" if names else "it has no column names: pass a DataFrame, or use positions"
            )
            raise ValueError(f"{type(shape).__name__} has dim={item!r}, which is not in X; {known}.")
    positions: Any = {"dim": [names.index(item) if isinstance(item, str) else item for item in dims]}
    return dataclasses.replace(shape, **positions)


def _check_inside(X: np.ndarray, box: np.ndarray) -> None:
    rounding = 1e-6 * (box[1] - box[0]) + 1e-15 * abs(box).max(0)
    outside = (box[0] - rounding > X) | (box[1] + rounding < X)
    if outside.any():
        row, column = np.argwhere(outside)[0]
        raise ValueError(
            f"X has {X[row, column]:g} in row {row}, column {column}, outside the domain's {box[:, column].tolist()}. "
            "Widen the domain, or leave it out."
        )


def _stretched(values: np.ndarray, ends: np.ndarray, stretch: float) -> np.ndarray:
    """An increasing map that spreads the lower end out, or with a negative `stretch`, the upper end."""
    unit = (values - ends[0]) / (ends[1] - ends[0])
    return np.log1p(stretch * unit) if stretch > 0 else -np.log1p(stretch * (unit - 1))


def _stretches(X: np.ndarray, domain: np.ndarray, shapes: Sequence[Shape]) -> dict[int, float]:
    """For each skewed input, the stretch that evens it out. Only monotonicity and plain bounds survive one."""
    fixed: set[int] = set()
    for shape in shapes:
        if (
            has_varying_limit(shape)
            or shape.region is not None
            or not (hasattr(shape, "dim") or isinstance(shape, Bounded))
        ):
            return {}
        if not isinstance(shape, Bounded | Increasing | Decreasing):
            fixed.update(select(shape, "dim", X.shape[1]))
    stretches = {}
    for number, (column, ends) in enumerate(zip(X.T, domain.T, strict=True)):
        if number in fixed or len(np.unique(column)) < 4:
            continue
        skew = scipy.stats.skew((column - ends[0]) / (ends[1] - ends[0]))
        if abs(skew) > _SKEWED:
            options = np.copysign(_STRETCHES, skew)
            left = abs(scipy.stats.skew([_stretched(column, ends, option) for option in options], axis=1))
            stretches[number] = float(
                options[(left + 0.05 * np.log(_STRETCHES)).argmin()]
            )  # the mildest that does well
    return stretches
