"""Interleaved timing."""

from __future__ import annotations

import platform
import random
import re
import statistics
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from .work import Run

Row = dict[str, Any]  # one race: "work", "rounds", and "results" by contender
Gather = Callable[[Tensor], Tensor]  # an allgather of the whole job

_NOTICE = 0.003  # seconds; long enough for every rank to learn when to start


def processor_name() -> str:
    listing = Path("/proc/cpuinfo")
    model = listing.exists() and re.search(r"model name\s*: (.*)", listing.read_text())
    return model.group(1) if model else platform.machine()


def race(
    work: str,
    contenders: Mapping[str, Run],
    rounds: int,
    gather: Gather,
    seconds: float = 0,
    settling_runs: int = 0,
    warm_up_rounds: int = 2,
    has_one_clock: bool = True,
) -> Row:
    """Each round runs every contender once, so that drift hits all alike. Rounds are added to fill `seconds`.

    The order changes from round to round, the same on all ranks, since each run leaves heap and cache to the next.
    Where a contender leaves more than that, `settling_runs` come before each timed one.
    """
    for _ in range(warm_up_rounds):
        for run in contenders.values():
            run()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, done = random.Random(0), 0
    while done < rounds or sum(map(sum, times.values())) < seconds:
        for name in order.sample(list(contenders), len(contenders)):
            for _ in range(settling_runs):
                contenders[name]()
            times[name].append(_time(contenders[name], gather, has_one_clock))
        done += 1
    results = {}
    for name, taken in times.items():
        low, median, high = (round(1000 * quartile, 4) for quartile in statistics.quantiles(taken, n=4))
        results[name] = {"median_ms": median, "quartiles_ms": [low, high]}
    return {"work": work, "rounds": done, "results": results}


def _time(run: Run, gather: Gather, has_one_clock: bool) -> float:
    """A run lasts until its slowest rank is done, as a step of a job does."""

    def latest(value: float) -> float:
        return float(gather(torch.tensor(value, dtype=torch.float64)).max())

    # Ranks leave a barrier up to a millisecond apart, which only a contender that synchronises would be charged for.
    # On one machine they can agree on a moment instead.
    agreed = latest(time.monotonic()) + _NOTICE
    while has_one_clock and time.monotonic() < agreed:
        pass
    start = time.perf_counter()
    run()
    return latest(time.perf_counter() - start)
