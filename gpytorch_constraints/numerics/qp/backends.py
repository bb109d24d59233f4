"""qpth as a forward solver. It is not trusted: its answers are assessed like any other."""

import torch

from .arrays import WELL_POSED, checked_cholesky
from .dense import Dense
from .system import Point, Problem


def require_qpth() -> None:
    try:
        import qpth  # noqa: F401
    except ImportError as error:
        raise ImportError(
            'solver="qpth" needs qpth. In a clone of gpytorch_constraints, run: pip install ".[qpth]". It pins '
            'numpy<2; the default solver="auto" needs no extra.'
        ) from error


def solve_with_qpth(problem: Problem) -> Point:
    """qpth's forward pass on a normalised problem, recast as one that it accepts."""
    from qpth.qp import QPFunction

    assert isinstance(problem.system, Dense)
    (Q, C), (_, linear, limit, equal) = problem.system, problem
    # It needs a definite Q, finite limits, non-zero rows, an inequality, and equalities of full rank. So a spare
    # variable t, which stays at 0, is added, and each unusable row becomes t <= 1, as does one more row.
    pad = torch.nn.functional.pad
    used = limit.isfinite() & ~equal & C.any(-1)
    ridge = 1e-7 * (checked_cholesky(Q)[1] <= WELL_POSED).unsqueeze(-1)
    Q, linear = pad(Q, (0, 1, 0, 1)), pad(linear, (0, 1))
    Q.diagonal(dim1=-2, dim2=-1).add_(pad(ridge.expand_as(linear[:, 1:]), (0, 1), value=1.0))
    G = pad(torch.cat([C * used.unsqueeze(-1), ~used.unsqueeze(-1)], -1)[:, ~equal], (0, 0, 0, 1))
    G[:, -1, -1] = 1
    h = pad(limit.where(used, 1.0)[:, ~equal], (0, 1), value=1.0)
    left, values, right = torch.linalg.svd(C[:, equal], full_matrices=False)
    rank = int((values > 1e-11).sum(-1).min())
    mix = left[..., :rank] / values[:, None, :rank]
    A, b = pad(right[:, :rank], (0, 1)), (limit[:, None, equal] @ mix).squeeze(1)

    function = QPFunction(eps=1e-18, verbose=-1, maxIter=100, notImprovedLim=20, check_Q_spd=False)
    with torch.inference_mode(False), torch.enable_grad():  # it leaves the multipliers on its autograd node
        z = function(Q.clone(), linear.clone().requires_grad_(), G.clone(), h.clone(), A.clone(), b.clone())
    multipliers, slack = torch.zeros_like(limit), torch.zeros_like(limit)
    multipliers[:, ~equal], slack[:, ~equal] = z.grad_fn.lams[:, :-1], z.grad_fn.slacks[:, :-1]
    if rank:
        multipliers[:, equal] = (mix @ z.grad_fn.nus.unsqueeze(-1)).squeeze(-1)
    return Point(z.detach()[:, :-1], multipliers * (used | equal), equal | (used & (multipliers > slack)))
