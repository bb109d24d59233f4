"""The block-additive paper's table: D inputs in pairs, 6 x 6 hats a pair, 3 D rows, and Q2 on 1,000 test points.

"Separate design" takes the hyperparameters from other, larger data, as the paper's authors did. "Own rows" fits the
defaults on the 3 D rows alone.
"""

import argparse
import copy
import time

import numpy as np
import torch
from problems import arctangents, design, fitted, pair_model, q2, stock_mll

from gpytorch_constraints import TruncatedMLL, fit_mll

PUBLISHED = {10: 89.5, 20: 92.0, 40: 91.3, 80: 92.0, 120: 89.9}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=int, nargs="+", default=list(PUBLISHED))
    parser.add_argument("--replicates", type=int, default=10)
    parser.add_argument("--truncated", action="store_true", help="also refit each model with TruncatedMLL")
    arguments = parser.parse_args()
    for inputs in arguments.inputs:
        tuned, scores = fitted(pair_model(design(5 * inputs, inputs, 1000))), {}
        for seed in range(arguments.replicates):
            x, test_x = design(3 * inputs, inputs, seed), design(1000, inputs, 2000 + seed)
            separate, truth = copy.deepcopy(tuned), arctangents(test_x)
            separate.set_train_data(x, arctangents(x), strict=False)
            start = time.perf_counter()
            own = fitted(pair_model(x))
            found = {"fit (s)": time.perf_counter() - start}
            with torch.no_grad():
                found["separate design"] = 100 * q2(separate(test_x).mode, truth)
                found["own rows"] = 100 * q2(own(test_x).mode, truth)
                found["unconstrained"] = 100 * q2(own.unconstrained_posterior(test_x).mean, truth)
            if arguments.truncated:
                found["mean"] = 100 * q2(own(test_x).mean, truth)
                start = time.perf_counter()
                fit_mll(TruncatedMLL(stock_mll(own)), num_restarts=0, progress=False)
                found["truncated fit (s)"] = time.perf_counter() - start
                found["truncated, mode"] = 100 * q2(own(test_x).mode, truth)
                found["truncated, mean"] = 100 * q2(own(test_x).mean, truth)
            for name, value in found.items():
                scores.setdefault(name, []).append(value)
        cells = ", ".join(f"{name} {np.mean(values):.1f} +- {np.std(values):.1f}" for name, values in scores.items())
        print(f"D = {inputs}: published {PUBLISHED.get(inputs)}, {cells}", flush=True)
