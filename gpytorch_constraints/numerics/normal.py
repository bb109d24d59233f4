"""Normal distributions whose draws, variances and densities are exact at any size and scale.

GPyTorch's own add jitter to a singular covariance, which roughens the draws until they lose their shape. Above a size
they turn to random iterative methods, and they round variances up to a fixed floor.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from gpytorch.distributions import MultitaskMultivariateNormal, MultivariateNormal
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator, DiagLinearOperator, RootLinearOperator
from linear_operator.utils.cholesky import psd_safe_cholesky
from torch import Tensor

from ..evaluation import exact_algebra
from .columns import on_columns
from .density import density_terms
from .pivoting import pivoted_basis

_CLEARANCE = 10  # a pivot nearer to the rounding than this would put white noise into the draws


def exact_root(covariance: Tensor) -> Tensor:
    """A differentiable root of a float64 covariance that adds nothing, and leaves out only rounding.

    A member that has a Cholesky factor gets that, whatever the others in its batch are.
    """
    with torch.no_grad():
        factor, failed = torch.linalg.cholesky_ex(covariance)
    if not failed.any():
        return torch.linalg.cholesky(covariance) if covariance.requires_grad else factor
    if failed.all():
        return _singular_root(covariance)
    root, is_singular = torch.zeros_like(factor), failed > 0
    root[~is_singular] = torch.linalg.cholesky(covariance[~is_singular])
    narrow = _singular_root(covariance[is_singular])
    root[is_singular] = torch.nn.functional.pad(narrow, (0, root.shape[-1] - narrow.shape[-1]))
    return root


def with_unit_variances(covariance: Tensor) -> tuple[Tensor, Tensor]:
    """`... x q x 1` scales, and the covariance in them, where the rounding of large rows cannot drown small ones."""
    variance = covariance.detach().diagonal(dim1=-2, dim2=-1).double()
    sd = variance.maximum(1e-6 * variance.amax(-1, keepdim=True)).clamp_min(1e-300).sqrt().unsqueeze(-1)
    return sd, (covariance / sd).div_(sd.mT)


def _singular_root(covariance: Tensor) -> Tensor:
    """Cholesky with pivoting, up to the column at which the variance that is left may be rounding."""
    sd, scaled = with_unit_variances(covariance)
    with torch.no_grad():
        basis = pivoted_basis(scaled, 1e-12)
        root = scaled @ basis
        # No variance can be overspent, so by how much one is shows the rounding.
        least, most = (scaled.diagonal(dim1=-2, dim2=-1).unsqueeze(-1) - root.square().cumsum(-1)).aminmax(dim=-2)
        is_kept = torch.nn.functional.pad(most > -_CLEARANCE * least, (1, -1), value=True).cummin(-1).values
        width = int(is_kept.sum(-1).max())
        basis, root = ((part * is_kept.unsqueeze(-2))[..., :width] for part in (basis, root))
    if scaled.requires_grad:  # zero, with the derivative of the factor for these pivots
        change = (scaled - scaled.detach()) @ basis
        inner = basis.mT @ change
        root = root + change - root @ (inner.triu() + inner.triu(1)) / 2
    return sd * root


class _Source:
    """Computes a float64 covariance, and its root, when they are first needed."""

    def __init__(self, compute: Callable[[], Tensor], dtype: torch.dtype) -> None:
        self._compute, self._dtype, self._records = compute, dtype, torch.is_grad_enabled()

    @functools.cached_property
    def matrix(self) -> Tensor:
        with torch.set_grad_enabled(self._records):
            return self._compute()

    @functools.cached_property
    def operator(self) -> LinearOperator:
        with torch.set_grad_enabled(self._records):
            return DenseLinearOperator(self.matrix.to(self._dtype))

    @functools.cached_property
    def root(self) -> Tensor:
        with torch.set_grad_enabled(self._records):
            return exact_root(self.matrix).to(self._dtype)

    def __reduce__(self) -> tuple[type, tuple[Any, ...]]:
        return _Source, (functools.partial(torch.as_tensor, self.matrix), self._dtype)


def _delegated(name: str) -> Callable[..., Any]:
    return lambda self, *arguments, **options: getattr(self._source.operator, name)(*arguments, **options)


class DeferredCovariance(LinearOperator):
    """A covariance of known diagonal. Its other entries are computed, all at once, only if they are used."""

    def __init__(self, variance: Tensor, *, source: _Source) -> None:
        super().__init__(variance, source=source)
        self._variance, self._source = variance, source

    @classmethod
    def of(cls, variance: Tensor, compute: Callable[[], Tensor]) -> "DeferredCovariance":
        """`compute` gives the whole matrix in float64, whatever the dtype of `variance`."""
        return cls(variance, source=_Source(compute, variance.dtype))

    def _size(self) -> torch.Size:
        return torch.Size([*self._variance.shape, self._variance.shape[-1]])

    def _diagonal(self) -> Tensor:
        return self._variance

    def _transpose_nonbatch(self) -> LinearOperator:
        return self

    def __add__(self, other: Any) -> LinearOperator:
        """Noise is added in float64 too."""
        if not isinstance(other, DiagLinearOperator):
            return super().__add__(other)
        noise = other.diagonal(dim1=-2, dim2=-1)
        variance = self._variance + noise

        def total() -> Tensor:
            matrix = self._source.matrix.expand(*variance.shape, -1).clone()
            matrix.diagonal(dim1=-2, dim2=-1).add_(noise)
            return matrix

        return self.of(variance, total)

    def root_decomposition(self, method: str | None = None) -> LinearOperator:
        """The root is square, as callers that bring their own normal draws expect."""
        root = self._source.root
        return RootLinearOperator(torch.nn.functional.pad(root, (0, root.shape[-2] - root.shape[-1])))

    def zero_mean_mvn_samples(self, num_samples: int) -> Tensor:
        root = self._source.root
        normals = torch.randn(*root.shape[:-2], num_samples, root.shape[-1], dtype=root.dtype, device=root.device)
        return (normals @ root.mT).movedim(-2, 0).contiguous()

    to_dense = _delegated("to_dense")
    to = _delegated("to")
    type = _delegated("type")
    clone = _delegated("clone")
    detach = _delegated("detach")
    evaluate_kernel = _delegated("evaluate_kernel")
    representation = _delegated("representation")
    representation_tree = _delegated("representation_tree")
    _matmul = _delegated("_matmul")
    _getitem = _delegated("_getitem")
    _get_indices = _delegated("_get_indices")
    _expand_batch = _delegated("_expand_batch")
    _permute_batch = _delegated("_permute_batch")
    _unsqueeze_batch = _delegated("_unsqueeze_batch")
    _sum_batch = _delegated("_sum_batch")
    _mul_constant = _delegated("_mul_constant")
    _bilinear_derivative = _delegated("_bilinear_derivative")


def _log_density(covariance: Tensor, columns: Tensor) -> Tensor:
    """`... x 1 x m`, for `m` centred columns."""
    squares, log_determinant = density_terms(covariance, columns, psd_safe_cholesky(covariance.detach()))
    return -(squares + log_determinant + covariance.shape[-1] * math.log(2 * math.pi)) / 2


class ExactNormal(MultivariateNormal):
    @property
    def variance(self) -> Tensor:
        return self.lazy_covariance_matrix.diagonal(dim1=-2, dim2=-1).clamp_min(0).expand(self.loc.shape)

    def rsample(self, sample_shape: Any = (), base_samples: Tensor | None = None) -> Tensor:
        """A tuple serves as the shape, as in torch's own distributions."""
        return super().rsample(torch.Size(sample_shape), base_samples)

    def log_prob(self, value: Tensor) -> Tensor:
        covariance = self.lazy_covariance_matrix
        with exact_algebra():
            if not isinstance(covariance, DeferredCovariance):
                return super().log_prob(value)
            matrix, residual = covariance._source.matrix, (value.double() - self.loc).unsqueeze(-1)
            density = on_columns(functools.partial(_log_density, matrix), residual, matrix.shape[:-2])
        return density[..., 0, 0].to(self.loc.dtype)


class ExactMultitaskNormal(MultitaskMultivariateNormal, ExactNormal):
    """Its `variance` and `log_prob` rearrange those of `ExactNormal`."""
