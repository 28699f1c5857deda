"""Events to time on, and a stopwatch."""

import os
import time
from collections.abc import Callable
from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd
import torch

import kit
from kit.data.events import Events

SECONDS = float(os.environ.get("KIT_BENCHMARK_SECONDS", 2))  # for each timed repeat, roughly


@cache
def _pool() -> tuple[Events, np.ndarray]:
    pool = kit.simulate_events(20_000, seed=11)
    real = Path(os.environ.get("KIT_REFERENCE_DATA", "-")) / "batch1-statistics" / "events.parquet"
    if real.exists():
        return pool, np.sort(pd.read_parquet(real).pulses.to_numpy())
    print("KIT_REFERENCE_DATA has no batch statistics: event sizes are the simulator's own.")
    return pool, np.sort(pool.counts)


def sized_like_real(count: int) -> Events:
    """Simulated events whose pulse counts follow those of the competition's first batch."""
    pool, sizes = _pool()
    wanted = sizes[((np.arange(count) + 0.5) / count * len(sizes)).astype(int)]
    order, rng = np.argsort(pool.counts), np.random.default_rng(0)
    first, end = (np.searchsorted(pool.counts[order], wanted, side) for side in ("left", "right"))
    places = np.minimum(first + rng.random(count) * (end - first), len(pool) - 1).astype(int)
    return pool[rng.permutation(order[places])]


def seconds(call: Callable[[], object], repeats: int = 2) -> float:
    """The best of a few runs; the first also pays for any warming up."""
    times = []
    for _ in range(repeats):
        started = time.perf_counter()
        call()
        if torch.cuda.is_available():
            torch.cuda.synchronize()
        times.append(time.perf_counter() - started)
    return min(times)


def rate(work: Callable[[Events], object], least: int = 16, share: float = 1) -> float:
    """Events a second, on as many events as take about `share` of `SECONDS`."""
    count = least
    while True:
        events = sized_like_real(count)
        taken = seconds(lambda: work(events), 1)  # noqa: B023
        if taken > SECONDS * share * 0.6 or count >= 200_000:
            return count / min(taken, seconds(lambda: work(events), 1))  # noqa: B023
        count = min(int(count * min(8, max(1.5, SECONDS * share / taken))), 200_000)
