"""The linear map from a function's values on a grid to the data, whatever form the user has it in."""

from typing import Any

import numpy as np
import scipy.sparse
import scipy.sparse.linalg
import torch
from gpytorch.distributions import MultivariateNormal
from gpytorch.lazy import LazyEvaluatedKernelTensor
from linear_operator import LinearOperator
from linear_operator.operators import DenseLinearOperator
from torch import Tensor

from ..errors import NonFiniteError
from ..inputs import as_tensor
from ..numerics.columns import on_columns
from ..numerics.normal import DeferredCovariance, ExactNormal

_DENSE_SHARE = 0.05  # of non-zero entries, above which a dense product is the faster
_STRIP = 256
_COLUMNS = 512  # handed to a matrix-free operator at once, to bound the memory that it needs


class ForwardMap:
    """A constant `... x n x N` operator. It never changes, so copies of a model share it.

    Attributes:
        operator: A dense tensor, a coalesced sparse COO tensor, or a LinearOperator.
    """

    def __init__(self, operator: Any) -> None:
        name = "forward_operator"
        if scipy.sparse.issparse(operator):
            entries = operator.tocoo()
            indices = torch.from_numpy(np.stack([entries.row, entries.col]).astype(np.int64))
            operator = _sparse_matrix(indices, as_tensor(entries.data, name), entries.shape)
        elif isinstance(operator, scipy.sparse.linalg.LinearOperator):  # no gradient can pass through its products
            operator = operator @ np.eye(operator.shape[1])
        elif callable(operator) and not isinstance(operator, LinearOperator):
            raise ValueError(
                f"{name} must be an n x N matrix or a LinearOperator, but it is a {type(operator).__name__}. For a "
                "linear function of a vector, pass torch.func.jacfwd(function)(torch.zeros(N))."
            )
        if isinstance(operator, DenseLinearOperator):
            operator = operator.to_dense()
        if isinstance(operator, Tensor) and operator.layout != torch.strided:
            operator = operator.detach().to_sparse_coo().coalesce()
            operator = _sparse_matrix(operator.indices(), as_tensor(operator.values(), name).clone(), operator.shape)
            operator = operator if operator.ndim == 2 else operator.to_dense()
        elif not isinstance(operator, LinearOperator):
            operator = as_tensor(operator, name).detach().clone()
        if len(operator.shape) < 2 or 0 in operator.shape:
            raise ValueError(
                f"{name} has shape {tuple(operator.shape)}; expected n x N, with one row per observation and one "
                "column per grid point."
            )
        self.operator, self.shape = operator, operator.shape
        self._forms: dict[tuple[torch.device, torch.dtype], Tensor | LinearOperator] = {}

    def __call__(self, columns: Tensor) -> Tensor:
        """Map `... x N x k` to `... x n x k`, in the dtype and on the device of the columns."""
        key = columns.device, columns.dtype
        if key not in self._forms:
            with torch.inference_mode(False), torch.no_grad():
                self._forms[key] = self._form(*key)
        form = self._forms[key]
        if isinstance(form, Tensor):
            return on_columns(
                lambda part: form @ (part.contiguous() if form.is_sparse else part), columns, self.shape[:-2]
            )
        return on_columns(lambda part: _in_parts(form, part), columns, self.shape[:-2])

    def _form(self, device: torch.device, dtype: torch.dtype) -> Tensor | LinearOperator:
        operator = self.operator
        if isinstance(operator, LinearOperator):
            if (operator.device, operator.dtype) == (device, dtype):
                return operator
            # A user's operator may not know how to convert itself, and float32 products are too rough for float64 work.
            operator = _in_parts(operator, torch.eye(self.shape[-1], dtype=operator.dtype, device=operator.device))
        operator = operator.to(device, dtype)
        if operator.ndim > 2:
            return operator
        entries = len(operator.values()) if operator.is_sparse else int(operator.count_nonzero())
        return operator.to_dense() if entries > _DENSE_SHARE * self.shape.numel() else operator.to_sparse_coo()

    def image_of(self, prior: MultivariateNormal, dtype: torch.dtype = torch.float64) -> MultivariateNormal:
        """The distribution of the noiseless data in `dtype`, given that of the values on the grid in float64."""
        covariance, size = _evaluated(prior.lazy_covariance_matrix), self.shape[-1]
        if isinstance(covariance, Tensor):
            half = self(covariance).mT
        else:  # a structured covariance is only multiplied
            half = covariance @ self(torch.eye(size, dtype=prior.mean.dtype, device=prior.mean.device)).mT
        mean, image = self(prior.mean.unsqueeze(-1)).squeeze(-1), self(half)
        variance = image.diagonal(dim1=-2, dim2=-1)
        if not (mean.detach().sum() + variance.detach().sum()).isfinite():
            raise NonFiniteError(
                "The prior of the data is NaN or infinite. Check forward_operator, and the model's parameters."
            )
        return ExactNormal(mean.to(dtype), DeferredCovariance.of(variance.to(dtype), lambda: image))

    def entries(self) -> dict[str, Tensor]:
        """Dense tensors for a `state_dict`. A LinearOperator leaves only its shape."""
        operator, shape = self.operator, torch.tensor(self.shape, device="cpu")
        values, indices = shape[:0], shape[:0]
        if isinstance(operator, Tensor):
            values, indices = (operator.values(), operator.indices()) if operator.is_sparse else (operator, indices)
        return {"operator_shape": shape, "operator_values": values, "operator_indices": indices}

    def restored(self, saved: dict[str, Tensor]) -> "ForwardMap":
        """The map that `entries` came from; this one, if that was a LinearOperator."""
        shape, values, indices = (saved[name] for name in ("operator_shape", "operator_values", "operator_indices"))
        if values.is_floating_point():
            is_sparse = indices.ndim == 2
            return ForwardMap(_sparse_matrix(indices, values, shape.tolist()) if is_sparse else values)
        if tuple(shape.tolist()) != self.shape:
            raise ValueError(
                f"The saved model had a LinearOperator of shape {tuple(shape.tolist())}, which is not saved, and this "
                f"one's operator has shape {tuple(self.shape)}. Build the model with that operator, then load."
            )
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> "ForwardMap":
        return self

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_forms": {}}


def _evaluated(covariance: LinearOperator) -> Tensor | LinearOperator:
    """A dense kernel as a tensor, and a structured one as it is.

    A large one is evaluated below the diagonal only, in strips, which halves the work and what its graph holds.
    """
    size, corner = covariance.shape[-1], slice(_STRIP)
    is_large = isinstance(covariance, LazyEvaluatedKernelTensor) and size > 4 * _STRIP
    first = (covariance[..., corner, corner] if is_large else covariance).evaluate_kernel()
    if not isinstance(first, DenseLinearOperator):
        return covariance.evaluate_kernel()
    if not is_large:
        return first.to_dense()
    strips = []
    for start in range(0, size, _STRIP):
        own = slice(start, min(size, start + _STRIP))
        blocks = [covariance[..., own, :start].to_dense()] if start else []
        blocks.append(covariance[..., own, own].to_dense() / 2)
        strips.append(torch.nn.functional.pad(torch.cat(blocks, -1), (0, size - own.stop)))
    lower = torch.cat(strips, -2)
    return lower + lower.mT


def _sparse_matrix(indices: Tensor, values: Tensor, shape: Any) -> Tensor:
    return torch.sparse_coo_tensor(
        indices, values, tuple(shape), device=values.device, check_invariants=True
    ).coalesce()


def _in_parts(operator: LinearOperator, columns: Tensor) -> Tensor:
    return torch.cat([operator @ part.contiguous() for part in columns.split(_COLUMNS, -1)], -1)
