"""Timing shared by the benchmarks."""

import statistics
import time
from collections.abc import Callable


def median_seconds(*calls: Callable[[], object], budget: float = 2.0) -> list[float]:
    """The median time of each call. They take turns, after a warm-up, so that a drifting machine treats them alike."""
    for call in calls:
        call()
    times: list[list[float]] = [[] for _ in calls]
    while len(times[0]) < 3 or (sum(map(sum, times)) < budget and len(times[0]) < 300):
        for call, record in zip(calls, times, strict=True):
            start = time.perf_counter()
            call()
            record.append(time.perf_counter() - start)
    return [statistics.median(record) for record in times]
