"""Gaussian processes that are positive, bounded, monotone or convex, for GPyTorch."""

from .basis.bases import BSplineBasis, HatBasis
from .basis.maxmod.interface import maxmod
from .basis.model import BasisGP
from .basis.posterior import ConstrainedPosterior
from .basis.truncated_mll import TruncatedMLL
from .chance.constraint import ChanceConstraint
from .chance.corrected import CorrectedGP
from .chance.corrections import correct_mean, correct_posterior
from .chance.inverse import LinearInverseGP
from .chance.mll import ChanceConstrainedMLL
from .chance.model import ChanceConstrainedGP
from .errors import InfeasibleConstraintError
from .fit import fit_mll
from .numerics.convex_srd import srd_convex_probability
from .numerics.lanczos import lanczos_root
from .numerics.qp.layer import QPLayer
from .numerics.qp.operators import BlockDiagonal
from .numerics.srd import srd_probability
from .shapes import Bounded, Concave, Convex, Decreasing, Increasing, LinearInequality, Slope

__all__ = [
    "BSplineBasis",
    "BasisGP",
    "BlockDiagonal",
    "Bounded",
    "ChanceConstrainedGP",
    "ChanceConstrainedMLL",
    "ChanceConstraint",
    "Concave",
    "ConstrainedPosterior",
    "Convex",
    "CorrectedGP",
    "Decreasing",
    "HatBasis",
    "Increasing",
    "InfeasibleConstraintError",
    "LinearInequality",
    "LinearInverseGP",
    "QPLayer",
    "Slope",
    "TruncatedMLL",
    "correct_mean",
    "correct_posterior",
    "fit_mll",
    "lanczos_root",
    "maxmod",
    "srd_convex_probability",
    "srd_probability",
]
