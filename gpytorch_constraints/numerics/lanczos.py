"""A low-rank root of a covariance, by block Lanczos with full reorthogonalisation."""

import functools
from typing import Any, NamedTuple

import torch
from linear_operator import LinearOperator
from torch import Tensor

from ..inputs import as_fraction, as_integer, as_unchecked_tensor, first_index
from .derivatives import to_first_order
from .sequences import fixed_normals

_BLOCK = 16
_PROBES = 4
_HIGH_RANK = 256
_MOST_ENTRIES = 2**28  # of the Krylov basis, of which the steps hold several
_ROW_SLACK = 100  # one row may lose this many times `tol` of its own variance


class _Ritz(NamedTuple):
    """Approximate eigenpairs in falling order. `kept` marks each member's columns of the root."""

    values: Tensor
    vectors: Tensor
    products: Tensor  # covariance @ vectors
    kept: Tensor
    projected: Tensor  # the covariance in the Krylov basis


def lanczos_root(covariance: Any, rank: int | None = None, *, tol: float = 1e-6) -> Tensor:
    """A matrix `root` with few columns and `root @ root.mT` close to `covariance`.

    The result is deterministic, scales with the covariance, and has its most important columns first. First
    derivatives flow to the covariance, or to the tensors inside an operator, and are those of the root itself.

    Args:
        covariance: `... x q x q`, symmetric and positive semidefinite. A LinearOperator is only multiplied.
        rank: The number of columns, up to q. By default there are as many as `tol` needs.
        tol: The share of the total variance that may be left out. No row loses more than `100 * tol` of its own
            variance, so rows of small scale survive beside large ones.

    Returns:
        `... x q x k`. Columns that a batch member does not need are zero.

    Example:
        >>> factor = torch.tensor([[1.0, 0.0], [1.0, 1.0], [0.0, 2.0]])
        >>> lanczos_root(factor @ factor.T).shape
        torch.Size([3, 2])
    """
    if not isinstance(covariance, LinearOperator):
        covariance = as_unchecked_tensor(covariance, "covariance")
    shape, dtype = covariance.shape, covariance.dtype
    if len(shape) < 2 or shape[-1] != shape[-2] or shape.numel() == 0:
        raise ValueError(f"covariance has shape {tuple(shape)}; expected a square matrix or a batch, ... x q x q.")
    if rank is not None:
        rank = min(as_integer(rank, "rank", 1), shape[-1])
    if isinstance(covariance, Tensor):
        covariance = covariance.double()

    with torch.no_grad():
        ritz = _lanczos(covariance, rank, as_fraction(tol, "tol", 1e-6), torch.finfo(dtype).eps)
        _check_covariance(ritz, 1e-3 if dtype == torch.float64 else 1e-2)
        basis, root = _whitened(ritz)
    if torch.is_grad_enabled() and covariance.requires_grad:
        root = root + _first_order_change(covariance, basis, root, ritz)
    root = root @ _canonical_rotation(root, ritz.kept)
    return torch.nn.functional.pad(root, (0, (rank or root.shape[-1]) - root.shape[-1])).to(dtype)


def lanczos_basis(covariance: Tensor, tol: float) -> Tensor:
    """The `... x q x k` basis for which `root_in_basis` is the Lanczos root of this float64 covariance."""
    with torch.no_grad():
        ritz = _lanczos(covariance, None, tol, torch.finfo(covariance.dtype).eps)
        basis, root = _whitened(ritz)
        return basis @ _canonical_rotation(root, ritz.kept)


def root_in_basis(covariance: Tensor, basis: Tensor) -> Tensor:
    """The root `S W chol(W'S W)^-T`. With the basis `W` held fixed it is smooth in `S`, as a line search needs.

    Raises `torch.linalg.LinAlgError` if the covariance is no longer positive on the basis.
    """
    products = covariance @ basis
    gram = basis.mT @ products
    unused = basis.abs().amax(-2) == 0
    jitter = 1e-10 * gram.diagonal(dim1=-2, dim2=-1).detach() + unused
    factor = torch.linalg.cholesky((gram + gram.mT) / 2 + torch.diag_embed(jitter))
    return torch.linalg.solve_triangular(factor.mT, products, upper=True, left=False)


def _multiply(covariance: Tensor | LinearOperator, vectors: Tensor) -> Tensor:
    if isinstance(covariance, Tensor):  # BLAS is up to twice as fast with the thin factor on the left
        return (vectors.mT.contiguous() @ covariance.mT).mT
    return (covariance @ vectors.to(covariance.dtype)).double()


def _lanczos(covariance: Tensor | LinearOperator, rank: int | None, tol: float, eps: float) -> _Ritz:
    size = covariance.shape[-1]
    if size <= 3 * _BLOCK:  # the Krylov space would be the whole space
        basis = torch.eye(size, dtype=torch.float64, device=covariance.device).expand(covariance.shape)
        products = _finite(_multiply(covariance, basis))
    else:
        limit = size if rank is None else min(size, 4 * rank + 64)
        _check_size(covariance, 0 if rank is None else limit)
        basis, products = _krylov_space(covariance, limit, tol, eps)
    projected = basis.mT @ products
    values, rotation = torch.linalg.eigh(projected + projected.mT)
    values, rotation = values.flip(-1) / 2, rotation.flip(-1)
    vectors, products = basis @ rotation, products @ rotation

    # Negative Ritz values show how much rounding the matrix carries; positive ones of that size are rounding too.
    real = values > torch.maximum(4 * eps * values[..., :1], -2 * values[..., -1:])
    variance = (products * torch.where(real, values.rsqrt(), 0.0).unsqueeze(-2)).square()
    left_out = variance.flip(-1).cumsum(-1).flip(-1)  # by row, if the root ended before this column
    total = left_out.sum(-2)  # the rest of the tolerance is spent outside the Krylov space
    row_allowance = _ROW_SLACK * tol * left_out[..., :1] + 4 * eps * values[..., :1, None] / size
    kept = real & ((total > 2 / 3 * tol * total[..., :1]) | ((left_out - row_allowance).amax(-2) > 0))
    width = max(1, min(int(kept.sum(-1).max()), rank or size))
    return _Ritz(values, vectors, products, kept[..., :width], projected)


def _krylov_space(covariance: Tensor | LinearOperator, limit: int, tol: float, eps: float) -> tuple[Tensor, Tensor]:
    """An orthonormal basis that holds nearly all the variance, and the covariance times it."""
    size, device = covariance.shape[-1], covariance.device
    start = _start(size, device).expand(*covariance.shape[:-1], -1)
    basis, probes = start.split([_BLOCK, _PROBES], -1)
    products, probe_products = _finite(_multiply(covariance, start)).split([_BLOCK, _PROBES], -1)
    scale = probe_products.abs().amax((-2, -1), keepdim=True).clamp_min(1e-300)
    newest, running = products, torch.ones_like(scale, dtype=torch.bool)
    while basis.shape[-1] < limit:
        _check_size(covariance, basis.shape[-1])
        if isinstance(covariance, Tensor) and limit == size and basis.shape[-1] >= max(_HIGH_RANK, size // 4):
            # The rank is so high that the whole space is cheaper than further steps.
            identity, missing = torch.eye(size, dtype=basis.dtype, device=device), (0, size - basis.shape[-1])
            basis, products = (torch.nn.functional.pad(part, missing) for part in (basis, products))
            return identity.where(running, basis), covariance.where(running, products)
        width = min(_BLOCK, size - basis.shape[-1])
        # The faint random part takes over where the recurrence breaks down, as it does on repeated eigenvalues.
        block = newest[..., :width] / scale + 1e-13 * fixed_normals(size, width, basis.shape[-1], device)
        for _ in range(2):
            block = torch.linalg.qr(block - basis @ (basis.mT @ block)).Q
        block = block * running  # a member that has converged gains nothing more, just as if it ran alone
        newest = _multiply(covariance, block)
        basis, products = torch.cat([basis, block], -1), torch.cat([products, newest], -1)

        # Hutchinson's estimate of the trace outside the basis needs no further product.
        overlap = basis.mT @ probes
        outside = ((probes - basis @ overlap) * (probe_products - products @ overlap)).sum((-2, -1)) / _PROBES
        diagonal = (basis * products).sum(-1)
        trace = diagonal.sum(-1)
        allowed = tol / 4 * torch.minimum(trace, _ROW_SLACK * size * diagonal.amin(-1))
        running = running & (outside > torch.maximum(allowed, 4 * eps * trace.abs()))[..., None, None]
        if not running.any():
            break
    return basis, products


def _check_size(covariance: Tensor | LinearOperator, width: int) -> None:
    """A tensor is at least as large as its basis, but an operator may stand for a matrix of any size."""
    if isinstance(covariance, LinearOperator) and covariance.shape[:-1].numel() * width > _MOST_ENTRIES:
        raise ValueError(
            f"The root of this {tuple(covariance.shape)} covariance needs a basis of {width:,} columns or more, which "
            f"passes the limit of {_MOST_ENTRIES:,} entries. Ask for a lower rank, or a larger tol."
        )


@functools.lru_cache(maxsize=8)
def _start(size: int, device: torch.device) -> Tensor:
    """The first block, orthonormal, and then the probes."""
    block, probes = fixed_normals(size, _BLOCK + _PROBES, 0, device).split([_BLOCK, _PROBES], -1)
    return torch.cat([torch.linalg.qr(block).Q, probes], -1)


def _finite(products: Tensor) -> Tensor:
    if not products.sum().isfinite():
        raise ValueError("covariance has NaN or infinite entries; expected numbers. Check the kernel and its inputs.")
    return products


def _check_covariance(ritz: _Ritz, tolerance: float) -> None:
    allowed = tolerance * ritz.values.abs().amax(-1)
    faults = {
        "is not symmetric": (ritz.projected - ritz.projected.mT).abs().amax((-2, -1)) > allowed,
        "has a negative eigenvalue": ritz.values[..., -1] < -allowed,
    }
    for fault, found in faults.items():
        if found.any():
            where = f" at batch index {first_index(found)}" if found.ndim else ""
            raise ValueError(
                f"covariance{where} {fault}, by more than {tolerance:g} of its norm; expected a symmetric positive "
                "semidefinite matrix. If rounding is the cause, compute it in float64."
            )


def _whitened(ritz: _Ritz) -> tuple[Tensor, Tensor]:
    """The basis `W` with `W'S W = I`, and the root `S W`."""
    width = ritz.kept.shape[-1]
    weight = torch.where(ritz.kept, ritz.values[..., :width].rsqrt(), 0.0).unsqueeze(-2)
    return ritz.vectors[..., :width] * weight, ritz.products[..., :width] * weight


class _ChangeInProduct(torch.autograd.Function):
    """`(S - S.detach()) @ W`, without the pass over `S` that would only find it to be zero."""

    @staticmethod
    def forward(ctx: Any, covariance: Tensor, basis: Tensor) -> Tensor:
        ctx.save_for_backward(basis)
        return torch.zeros_like(basis)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        # The symmetric part, as torch's own factorisations give, for a caller who varies one entry at a time.
        (basis,) = ctx.saved_tensors
        return torch.cat([upstream, basis], -1) @ (torch.cat([basis, upstream], -1).mT / 2), None


def _first_order_change(covariance: Tensor | LinearOperator, basis: Tensor, root: Tensor, ritz: _Ritz) -> Tensor:
    """Zero, with the derivative of a root of the truncated covariance."""
    if isinstance(covariance, Tensor):
        change = to_first_order(_ChangeInProduct.apply(covariance, basis))
    else:  # an operator's backward pass cuts the graph, so the guard goes on its tensors
        parts = (to_first_order(part) if part.requires_grad else part for part in covariance.representation())
        covariance = covariance.representation_tree()(*parts)
        change = (products := _multiply(covariance, basis)) - products.detach()
    # Kept eigenvectors also turn towards the dropped ones, unless the cut falls within a repeated eigenvalue.
    width = ritz.kept.shape[-1]
    own, other = ritz.values[..., None, :width], ritz.values.unsqueeze(-1)
    dropped = ~torch.nn.functional.pad(ritz.kept, (0, ritz.values.shape[-1] - width)).unsqueeze(-1)
    turn = torch.where(dropped & (own - other > 1e-6 * own.abs()), other / (own - other), 0.0)
    return change - root @ (basis.mT @ change) / 2 + ritz.vectors @ (turn * (ritz.vectors.mT @ change))


def _canonical_rotation(root: Tensor, kept: Tensor) -> Tensor:
    """The rotation to the one root that `root @ root.mT` determines.

    Eigenvectors would not do: their signs are arbitrary and they jump at repeated eigenvalues. Two steps of orthogonal
    iteration from a fixed start are smooth there, and close to the eigenvectors elsewhere.
    """
    size, width = root.shape[-2:]
    unit = root / root.detach().abs().amax((-2, -1), keepdim=True).clamp_min(1e-300)
    unused = torch.diag_embed((~kept).to(root))
    target = fixed_normals(size, width, 1, root.device) * kept.unsqueeze(-2)
    rotation = _orthogonal_factor(unit.mT @ target + unused)
    return _orthogonal_factor(unit.mT @ (unit @ rotation) + unused)


def _orthogonal_factor(matrix: Tensor) -> Tensor:
    orthogonal, triangular = torch.linalg.qr(matrix)
    return orthogonal * triangular.detach().diagonal(dim1=-2, dim2=-1).sign().unsqueeze(-2)
