import dataclasses
import math

import numpy as np
import pytest
import torch

from gpytorch_constraints import Bounded, Concave, Convex, Decreasing, Increasing, LinearInequality, Slope


def test_shapes_are_frozen_values():
    shape = Slope(np.array([0, 2]), np.float32(-1), torch.tensor(3), region=np.array([[0, 0, 0], [1, 1, 1]]), output=1)
    same = Slope([0, 2], -1, 3, region=[[0, 0, 0], [1, 1, 1]], output=1)
    assert shape == same and hash(shape) == hash(same)
    assert Increasing(0) != Decreasing(0)
    with pytest.raises(dataclasses.FrozenInstanceError):
        shape.dim = 1


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: Bounded(), "no limit"),
        (lambda: Slope(0), "no limit"),
        (lambda: Bounded(1, 0), "lower = 1 above upper = 0"),
        (lambda: Bounded(math.nan), "NaN"),
        (lambda: Bounded(lower=math.inf), "wrong side"),
        (lambda: Bounded("low"), "real numbers"),
        (lambda: Increasing(-1), "dim is -1"),
        (lambda: Increasing(0.5), "dim is 0.5"),
        (lambda: Convex([]), "dim is empty"),
        (lambda: Concave(output=True), "output is True"),
        (lambda: Increasing(region=(1, 0)), "lower = 1 above upper = 0"),
        (lambda: Increasing(region=[[0, 1]] * 3), "expected 2 x d"),
        (lambda: LinearInequality([0, 1], [[1, 2, 3]], 0), "one column of the matrix per point"),
        (lambda: LinearInequality([0, 1], [[1, 2]], [0, 0]), "each of the matrix's 1 row"),
        (lambda: LinearInequality([0, 1], [[1, 2]], abs), "is a function"),
        (lambda: LinearInequality([0, math.inf], [[1, 2]], 0), "NaN or infinite"),
    ],
)
def test_bad_shapes(build, message):
    with pytest.raises(ValueError, match=message):
        build()
