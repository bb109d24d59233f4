"""Two gloo ranks on loopback, each with half of the rows, against one process with all of them."""

import os
import subprocess
import sys
from pathlib import Path

import gpytorch
import pytest
import torch
import torch.distributed as dist
from support import VariationalGP, grid, normal, uniform
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

from gpytorch_constraints import Bounded, ChanceConstrainedMLL, ChanceConstraint

X = uniform(40)
Y = torch.sigmoid(8 * X - 4) + 0.05 * normal(40, seed=1)


class Loss(torch.nn.Module):
    def __init__(self, mll):
        super().__init__()
        self.mll = mll

    def forward(self, x, y):
        return -self.mll(self.mll.model(x), y)


def train(rank, ranks):
    torch.manual_seed(rank)  # the ranks start apart, and the wrapper must bring them together
    model, chance = VariationalGP(grid(8)[:, None]), ChanceConstraint(Bounded(upper=0.5), (0, 1))
    elbo = gpytorch.mlls.VariationalELBO(gpytorch.likelihoods.GaussianLikelihood().double(), model, len(X))
    model(X)
    loss = Loss(ChanceConstrainedMLL(elbo, chance))
    shared = DistributedDataParallel(loss) if ranks > 1 else loss
    optimiser = torch.optim.Adam(loss.parameters(), lr=0.05)
    penalties = []
    for _ in range(30):
        optimiser.zero_grad()
        shared(X[rank::ranks], Y[rank::ranks]).backward()
        optimiser.step()
        chance.step(model)
        penalties.append(chance.penalty(model).detach())
    return [torch.stack(penalties), *(parameter.detach() for parameter in loss.parameters())]


@pytest.mark.skipif(not (dist.is_available() and dist.is_gloo_available()), reason="needs gloo")
def test_two_ranks_equal_one_process(tmp_path):
    path = os.pathsep.join([str(Path(__file__).parents[1]), *filter(None, [os.environ.get("PYTHONPATH")])])
    loopback = "lo0" if sys.platform == "darwin" else "lo"
    environment = os.environ | {"PYTHONPATH": path, "GLOO_SOCKET_IFNAME": loopback, "OMP_NUM_THREADS": "1"}
    ranks = [subprocess.Popen([sys.executable, __file__, str(rank), tmp_path], env=environment) for rank in range(2)]
    try:
        assert [rank.wait(timeout=300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    first, second = (torch.load(tmp_path / f"{rank}.pt", weights_only=True) for rank in range(2))
    assert first[0].max() > 0  # the constraint took part
    assert_close(first, second, atol=0, rtol=0)
    assert_close(first, train(0, 1), atol=1e-6, rtol=0)


if __name__ == "__main__":
    rank, folder = int(sys.argv[1]), Path(sys.argv[2])
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=2)
    torch.save(train(rank, 2), folder / f"{rank}.pt")
    dist.destroy_process_group()
