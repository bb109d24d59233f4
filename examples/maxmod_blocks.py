"""MaxMod finds three blocks of two inputs among 26, from 42 rows.

This is the example of the block-additive paper: y = 2 x1 x3 + sin(x2 x4) + arctan(3 x5 + 5 x6), which increases in
every input. Names count from 1 as in that formula, while the package's indices count from 0.
"""

import argparse

import gpytorch
import matplotlib.pyplot as plt
import numpy as np
import torch
from scipy.stats import qmc
from torch import Tensor

from gpytorch_constraints import BasisGP, HatBasis, Increasing, fit_mll, maxmod
from gpytorch_constraints.plotting import plot_blocks, plot_maxmod

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--designs", type=int, default=5, help="how many Latin hypercubes to try; the paper has 10")
designs = parser.parse_args().designs

INPUTS, ROWS = 26, 42
NAMES = [f"x{number + 1}" for number in range(INPUTS)]
TERMS = {
    (0, 2): ("2 x1 x3", lambda a, b: 2 * a * b),
    (1, 3): ("sin(x2 x4)", lambda a, b: torch.sin(a * b)),
    (4, 5): ("arctan(3 x5 + 5 x6)", lambda a, b: torch.atan(3 * a + 5 * b)),
}
TEST = torch.from_numpy(np.random.default_rng(0).random((5000, INPUTS)))


def function(x: Tensor) -> Tensor:
    return torch.stack([term(*x[:, block].T) for block, (_, term) in TERMS.items()]).sum(0)


@torch.no_grad()
def unexplained(model: BasisGP) -> float:
    """1 - Q2, on new points."""
    return float((model(TEST).mode - function(TEST)).square().mean() / function(TEST).var())


def refitted(x: Tensor, basis: HatBasis) -> BasisGP:
    """A step's model, from its basis."""
    model = BasisGP(x, function(x), basis, Increasing())
    fit_mll(gpytorch.mlls.ExactMarginalLogLikelihood(model.likelihood, model), num_restarts=0, max_iterations=25)
    return model


results, curves = [], []
for seed in range(designs):
    x = torch.from_numpy(qmc.LatinHypercube(INPUTS, seed=seed).random(ROWS))
    result = maxmod(x, function(x), Increasing(), domain=[[0] * INPUTS, [1] * INPUTS], progress=False)
    results.append(result)
    curves.append([*(unexplained(refitted(x, step.basis)) for step in result.history[:-1]), unexplained(result.model)])
    found = [[NAMES[number] for number in block] for block in result.model.basis.blocks]
    print(f"Design {seed}: Q2 = {1 - curves[-1][-1]:.4f}, blocks {found}")
print(f"\nThe moves on design 0, with inputs counted from 0:\n{results[0].history}")

figure = plt.figure(figsize=(12, 10), layout="constrained")
top, bottom = figure.subfigures(2, 1, height_ratios=[2, 3])
moves, accuracy = top.subplots(1, 2, width_ratios=[3, 2])
plot_maxmod(results[0], ax=moves, names=NAMES).set_title("The moves on design 0")
for seed, curve in enumerate(curves):
    accuracy.semilogy(curve, ".-", label=f"design {seed}")
accuracy.set(xlabel="step", ylabel="Q2 on new points", title="Q2 by step")
accuracy.set_yticks([1, 0.1, 0.01, 0.001], ["0", "0.9", "0.99", "0.999"])
accuracy.xaxis.get_major_locator().set_params(integer=True)
accuracy.minorticks_off()
accuracy.invert_yaxis()
accuracy.legend(fontsize="small")

side = torch.linspace(0, 1, 201, dtype=torch.float64)
blocks = results[0].model.basis.blocks
for (true_ax, found_ax), (block, (formula, term)) in zip(bottom.subplots(2, 3).T, TERMS.items(), strict=True):
    values = term(*torch.meshgrid(side, side, indexing="xy"))
    levels = 14
    if list(block) in blocks:
        plot_blocks(results[0], ax=found_ax, blocks=blocks.index(list(block)), names=NAMES)
        found_ax.set_title(f"recovered: {found_ax.get_title()}")
        levels = found_ax.collections[0].levels  # the same colours for both
    bottom.colorbar(true_ax.contourf(side, side, values - values.mean(), levels, cmap="RdBu_r", extend="both"))
    true_ax.set(title=f"true, centred: {formula}", xlabel=NAMES[block[0]], ylabel=NAMES[block[1]])
figure.savefig("maxmod_blocks.png", dpi=90)
print("Wrote maxmod_blocks.png")
