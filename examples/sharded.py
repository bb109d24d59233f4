"""Each rank holds some of the rows, and all end with the model of the whole table.

torchrun --standalone --nproc-per-node 2 examples/sharded.py
"""

import gpytorch
import torch
import torch.distributed as dist

from gpytorch_constraints import BasisGP, BSplineBasis, Increasing, fit_mll

dist.init_process_group("gloo")
torch.manual_seed(dist.get_rank())
x = torch.rand(100_000, dtype=torch.float64)  # this rank's shard
y = torch.sigmoid(12 * (x - 0.5)) + 0.3 * torch.randn_like(x)

# The ranks sum their statistics once. After that, training takes no communication.
model = BasisGP(x, y, BSplineBasis.uniform((0, 1), 20), Increasing(), sharded=True)
fit_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model))

grid = torch.linspace(0, 1, 200, dtype=torch.float64)
error = (model(grid).mode.detach() - torch.sigmoid(12 * (grid - 0.5))).abs().max()
print(f"rank {dist.get_rank()}: noise sd {model.likelihood.noise.sqrt().item():.4f}, largest error {error:.4f}")
dist.destroy_process_group()
