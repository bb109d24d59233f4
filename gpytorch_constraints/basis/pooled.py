"""The default kernel, whose hyperparameters are shared across inputs until the data say otherwise."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import gpytorch
import torch
from torch import Tensor, nn

from ..inputs import as_tensor, broadcast_shape
from ..shapes import Concave, Convex, Shape, select
from .bases import BSplineBasis
from .data import Data
from .defaults import add_prior

_LENGTHSCALE = 0.4  # the prior median, as a share of the domain's width
_PIECES = 8  # of a warp
_ROUNDING = 0.6 / _PIECES  # the distance over which one piece's slope turns into the next
_WARP_CORRELATION = 0.37  # the distance over which a warp's log slope varies
# A factor is `(1 + r + a r^2 + b r^3) exp(-r)` at r = rate * distance, plus a straight line of some variance.
_USUAL = (math.sqrt(5), 1 / 3, 0.0, 0.0)  # rate, a, b and that variance: Matern 5/2
_CURVED = (math.sqrt(7), 2 / 5, 1 / 15, 2.0)  # Matern 7/2


class Spreads(NamedTuple):
    """The prior standard deviations of the logs: first of the shared values, then of each one's own departure."""

    lengthscale: float
    variance: float
    warp: float
    own_lengthscale: float
    own_variance: float
    own_warp: float

    @classmethod
    def default(cls, num_inputs: int) -> "Spreads":
        """One input can afford a strong warp. With more, the rows are spread thinly, and it would overfit."""
        return cls(min(1.3, 0.8 * num_inputs**0.3), 2.0, max(1.7, 3.4 / num_inputs**0.3), 0.4, 0.4, 0.4)


class PooledKernel(gpytorch.Module):
    """In each block, a variance times a product of Matern 5/2 kernels, each of one warped input.

    A warp is a smooth increasing map of the domain. Where it is flat, the function is expected to be flat, and that is
    what keeps truncation from tilting a plateau. All raw parameters are one tensor, with a standard normal prior.

    An input with a convex or concave shape gets Matern 7/2 plus a straight line. Truncation bends a straight stretch
    unless the prior can give it a slope without curvature, and that curvature is smooth.
    """

    lower: Tensor
    widths: Tensor
    variance: Tensor
    spreads: Tensor
    forms: Tensor

    def __init__(
        self, basis: BSplineBasis, data: Data, shapes: Sequence[Shape], spreads: Spreads | None = None
    ) -> None:
        super().__init__()
        self.batch_shape, like = data.batch_shape, data.offset
        lower, upper = basis.domain.nan_to_num(posinf=1.0, neginf=0.0).to(like)
        count = max(1, len(basis._blocks))
        spreads = spreads or Spreads.default(max(1, sum(map(len, basis._blocks))))
        self._sizes = [1, 1, _PIECES, len(lower), count, _PIECES * len(lower)]
        self.register_buffer("lower", lower)
        self.register_buffer("widths", (upper - lower).where(upper > lower, 1.0))
        self.register_buffer("variance", (data.scale.square() / count).expand(self.batch_shape).clone())
        self.register_buffer("spreads", like.new_tensor(spreads).repeat_interleave(like.new_tensor(self._sizes).long()))
        curved = {
            i for shape in shapes if isinstance(shape, Convex | Concave) for i in select(shape, "dim", len(lower))
        }
        self.register_buffer("forms", like.new_tensor([_CURVED if i in curved else _USUAL for i in range(len(lower))]))
        self.register_parameter("raw_scales", nn.Parameter(like.new_zeros(*self.batch_shape, sum(self._sizes))))
        add_prior(self, "raw_scales", gpytorch.priors.NormalPrior(0.0, 1.0, validate_args=False))

        centres = (torch.arange(_PIECES).to(like) + 0.5) / _PIECES
        correlation = (-(((centres - centres.unsqueeze(-1)) / _WARP_CORRELATION) ** 2) / 2).exp()
        self.register_buffer(
            "mixing", torch.linalg.cholesky(correlation + 1e-8 * torch.eye(_PIECES).to(like)).T.contiguous()
        )
        self.register_buffer("joints", torch.arange(1, _PIECES).to(like) / _PIECES)

    @property
    def lengthscale(self) -> Tensor:
        """`... x d`, in the inputs' units, before warping."""
        return self.widths * _PIECES / self.scales()[0].sum(-1)

    @lengthscale.setter
    def lengthscale(self, value: Any) -> None:
        self._rescale("lengthscale", value, 0, 3)

    @property
    def outputscale(self) -> Tensor:
        """`... x blocks`."""
        return self.scales()[1]

    @outputscale.setter
    def outputscale(self, value: Any) -> None:
        self._rescale("outputscale", value, 1, 4)

    @torch.no_grad()
    def _rescale(self, name: str, value: Any, shared: int, own: int) -> None:
        """The shared parameter takes the average change, and each one's own the rest."""
        wanted, current = as_tensor(value, name).to(self.raw_scales), getattr(self, name)
        if broadcast_shape(value=wanted.shape, current=current.shape) != current.shape or (wanted <= 0).any():
            raise ValueError(
                f"{name} is {value!r}; expected positive numbers that broadcast to {tuple(current.shape)}."
            )
        change = wanted.log() - current.log()
        raw, spreads = self.raw_scales.split(self._sizes, -1), self.spreads.split(self._sizes)
        raw[shared].add_(change.mean(-1, keepdim=True) / spreads[shared])
        raw[own].add_((change - change.mean(-1, keepdim=True)) / spreads[own])

    def scales(self) -> tuple[Tensor, Tensor]:
        """`... x d x pieces` slopes, in lengthscales per width of the domain, and `... x blocks` variances."""
        length, variance, warp, lengths, variances, warps = (self.raw_scales * self.spreads).split(self._sizes, -1)
        shares = ((warp.unsqueeze(-2) + warps.unflatten(-1, (-1, _PIECES))) @ self.mixing).log_softmax(-1)
        slopes = (shares - (length + lengths).unsqueeze(-1)).exp() * (_PIECES / _LENGTHSCALE)
        return slopes, self.variance.unsqueeze(-1) * (variance + variances).exp()

    def raw_start(self, lengthscale: float, variance: float = 1.0) -> Tensor:
        """The raw parameters for shared values, as shares of the width and of the targets' variance, and no warp."""
        raw = torch.zeros_like(self.raw_scales)
        raw[..., 0] = math.log(lengthscale / _LENGTHSCALE) / self.spreads[0]
        raw[..., 1] = math.log(variance) / self.spreads[1]
        return raw

    def raw_units(self) -> Tensor:
        """The steps that change the likelihood about equally. One input's own value matters less than a shared one."""
        own = math.sqrt(self._sizes[4])
        units = self.spreads.new_tensor([1.0, 1.0, 1.0, own, own, own])
        return units.repeat_interleave(units.new_tensor(self._sizes).long()).double()

    def _factor(self, values: Tensor, inputs: Tensor, slopes: Tensor) -> Tensor:
        """`... x g x m x m`, for `g x m` values of g inputs. Its variance is 1 on average over the domain."""
        unit = ((values - self.lower[inputs, None]) / self.widths[inputs, None]).unsqueeze(-1)
        beyond = nn.functional.softplus(unit - self.joints, beta=1 / _ROUNDING, threshold=40)
        warped = -torch.diff(beyond, prepend=unit, append=torch.zeros_like(unit)) @ slopes[..., inputs, :, None]
        *form, trend = self.forms[inputs, :, None, None].unbind(1)
        share, centred = 1 / (1 + trend / 12), unit - 0.5
        return torch.addcmul(share * trend * centred * centred.mT, share, matern(warped, form))

    def forward(self, coordinates: Sequence[Tensor], inputs: Tensor, blocks: Sequence[int]) -> list[Tensor]:
        """The `... x g x m x m` factors of some blocks, from `g x m` values of each of their `g x k` inputs."""
        slopes, variances = self.scales()
        factors = [self._factor(values, numbers, slopes) for values, numbers in zip(coordinates, inputs.T, strict=True)]
        variance = variances[..., list(blocks), None, None]
        return [variance * factors[0], *factors[1:]] if factors else [variance]


def matern(column: Tensor, form: Sequence[Tensor | float] = _USUAL[:3]) -> Tensor:
    """The correlations of `... x m x 1` values, given in lengthscales. The default is Matern 5/2."""
    rate, a, b = form
    column = rate * column
    r = (column - column.mT).abs()
    return (1 + r * (1 + r * (a + b * r))) * (-r).exp()
