"""Forward solvers from other packages. Neither is trusted: their answers are assessed like any other."""

from concurrent.futures import ThreadPoolExecutor

import daqp
import numpy as np
import torch
from torch import Tensor

from .dense import Dense
from .system import Point, Problem

_DAQP_EQUALITY = 5
_ENTRIES_PER_THREAD = 20_000


def solve_with_daqp(problem: Problem) -> tuple[Tensor, Tensor]:
    """The solutions and multipliers from daqp's dual active-set method; NaN where it fails, as on a singular Q."""
    assert isinstance(problem.system, Dense)
    # daqp would whiten the problem itself, but batched LAPACK does it several times faster.
    factor, failed = torch.linalg.cholesky_ex(problem.system.Q)
    stacked = torch.cat([problem.system.C, problem.linear.unsqueeze(-2)], -2)
    rows = np.ascontiguousarray(torch.linalg.solve_triangular(factor, stacked.mT, upper=False).mT.numpy())
    C, linear, limit, identity = (
        rows[:, :-1],
        rows[:, -1],
        np.ascontiguousarray(problem.limit.numpy()),
        np.eye(rows.shape[-1]),
    )
    equal = problem.equal.numpy()
    upper, lower, sense = np.minimum(limit, 1e30), np.where(equal, limit, -1e30), equal * np.intc(_DAQP_EQUALITY)
    z, multipliers = np.full_like(linear, np.nan), np.zeros_like(limit)

    def solve(members: np.ndarray) -> None:
        for i in members:
            data = identity, linear[i], C[i], upper[i], lower[i], sense.copy()
            found, _, status, info = daqp.solve(*data, primal_tol=1e-12, eps_prox=0)
            if status > 0:
                z[i], multipliers[i] = found, info["lam"]

    definite = np.flatnonzero(failed.numpy() == 0)
    workers = min(torch.get_num_threads(), len(z), C.size // _ENTRIES_PER_THREAD)
    if workers > 1:  # daqp releases the interpreter lock
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(solve, np.array_split(definite, workers)))
    else:
        solve(definite)
    solution = torch.linalg.solve_triangular(factor.mT, torch.from_numpy(z).unsqueeze(-1), upper=True)
    return solution.squeeze(-1), torch.from_numpy(multipliers)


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
    ridge = 1e-7 * ~problem.system.definite_factor(1e-8)[1].unsqueeze(-1)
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
