"""`ShapeConstrainedRegressor` with default settings on real tables, against the recorded errors of three peers.

FOLDER holds the CSV files and `datasets.json`, which gives each set's shapes, bounds, credit and peer errors. For each
seed, the rows are permuted; the first min(n / 2, 100) train and the next 2,000 at most test. The error is the test RMSE
over the standard deviation of the whole target.
"""

import argparse
import json
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from gpytorch_constraints import Bounded, Concave, Convex, Decreasing, Increasing
from gpytorch_constraints.sklearn import ShapeConstrainedRegressor

KINDS = {
    "increasing": (Increasing, 1, 1),
    "decreasing": (Decreasing, 1, -1),
    "convex": (Convex, 2, 1),
    "concave": (Concave, 2, -1),
}


def worst_violation(regressor: ShapeConstrainedRegressor, spec: dict[str, Any], starts: pd.DataFrame) -> float:
    """Along lines through some rows, from one end of the domain to the other."""
    lower, upper = (np.inf * sign if v is None else v for sign, v in zip((-1, 1), spec["target_bounds"], strict=True))
    worst = 0.0
    for number, name in enumerate(spec["inputs"]):
        lines = starts.loc[starts.index.repeat(60)].copy()
        lines[name] = np.tile(np.linspace(*regressor.domain_[:, number], 60), len(starts))
        values = regressor.predict(lines).reshape(len(starts), 60)
        worst = max(worst, lower - values.min(), values.max() - upper)
        for _, order, sign in map(KINDS.get, spec["constraints"][name]):
            worst = max(worst, -(sign * np.diff(values, order)).min())
    return worst


def split(count: int, seed: int) -> tuple[np.ndarray, np.ndarray]:
    train, test = np.split(np.random.default_rng(seed).permutation(count), [min(count // 2, 100)])
    return train, test[:2000]


def splits(folder: Path, spec: dict[str, Any], seeds: int, intervals: bool) -> Iterator[list[float]]:
    table = pd.read_csv(folder / spec["file"])[[*spec["inputs"], spec["target"]]].dropna().astype(float)
    X, y = table[spec["inputs"]], table[spec["target"]]
    shapes = [KINDS[kind][0](name) for name, kinds in spec["constraints"].items() for kind in kinds]
    regressor = ShapeConstrainedRegressor([*shapes, Bounded(*spec["target_bounds"])], domain=[X.min(), X.max()])
    for seed in range(seeds):
        train, test = split(len(y), seed)
        test_X, test_y, start = X.iloc[test], y.iloc[test], time.perf_counter()
        regressor.fit(X.iloc[train], y.iloc[train])
        fitted = time.perf_counter()
        lower, upper = regressor.predict_interval(test_X) if intervals else (np.nan, np.nan)
        seconds = fitted - start, time.perf_counter() - fitted
        error = np.sqrt(np.mean((regressor.predict(test_X) - test_y) ** 2)) / y.std(ddof=0)
        broken = worst_violation(regressor, spec, test_X[:20]) > 1e-8 * y.std()
        yield [error, np.mean((lower <= test_y) & (test_y <= upper)), broken, *seconds]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--seeds", type=int, default=10)
    parser.add_argument("--no-intervals", action="store_true")
    arguments, ratios, coverages = parser.parse_args(), [], []
    print(f"{'':<18} error  best peer  ratio  coverage  splits that break a shape  fit (s)  intervals (s)")
    for spec in json.loads((arguments.folder / "datasets.json").read_text())["datasets"]:
        rows = np.array(list(splits(arguments.folder, spec, arguments.seeds, not arguments.no_intervals)))
        (error, coverage, _, fit, intervals), peer = rows.mean(0), min(spec["peer_error"].values())
        ratios.append(error / peer)
        coverages.append(coverage)
        print(
            f"{spec['name']:<18}{error:6.4f}  {peer:9.4f}  {error / peer:5.2f}  {coverage:8.1%}  "
            f"{int(rows[:, 2].sum()):25}  {fit:7.1f}  {intervals:13.1f}",
            flush=True,
        )
    print(f"geometric mean of the ratios {np.exp(np.log(ratios).mean()):.3f}; mean coverage {np.mean(coverages):.1%}")
