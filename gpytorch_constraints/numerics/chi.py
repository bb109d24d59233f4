"""The upper tail of the chi distribution, quickly."""

import torch
from torch import Tensor

_MOST_TERMS = 64


class ChiTail:
    """`gammaincc(half_dof, s)`, for `members x 1 x 1` halves of whole numbers and `s` up to 1e6.

    For those it is a finite sum, which is several times faster than the general function while it is short.
    """

    def __init__(self, half_dof: Tensor) -> None:
        self.half_dof, terms = half_dof, int(half_dof.max())
        self._odd, self._coefficients = 2 * half_dof.frac(), None
        if 0 < terms <= _MOST_TERMS:
            power = torch.arange(terms, device=half_dof.device).view(-1, 1, 1, 1) + half_dof.frac()
            self._coefficients = ((power + 1).lgamma().neg().exp() * (power < half_dof)).flip(0).unbind()

    def __call__(self, s: Tensor) -> Tensor:
        if self._coefficients is None:
            return torch.special.gammaincc(self.half_dof, s)
        s = s.clamp_max(700)  # beyond, the exponential is subnormal, and slow
        total = self._coefficients[0].expand_as(s).clone()
        for coefficient in self._coefficients[1:]:
            torch.addcmul(coefficient, total, s, out=total)
        root = s.sqrt()
        even = s.neg_().exp_().mul_(total)
        return even.lerp_(torch.erfc(root, out=total).addcmul_(even, root), self._odd)
