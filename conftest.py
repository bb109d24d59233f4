"""Settings for the tests and for the examples in docstrings."""

import os

# Each of pytest-xdist's workers gets one core. This must come before torch is imported.
if "PYTEST_XDIST_WORKER" in os.environ:
    os.environ["OMP_NUM_THREADS"] = "1"

import pytest
import torch


@pytest.fixture(autouse=True)
def seeded() -> None:
    torch.manual_seed(0)
