"""Interleaved timing, and its table."""

from __future__ import annotations

import random
import statistics
import time
from collections.abc import Callable, Mapping, Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from .figures import Row, markdown, milliseconds, ratio
from .work import Run

__all__ = ["Row", "over_gloo", "race", "table"]

Gather = Callable[[Tensor], Tensor]  # an allgather of the whole job

_WARM_UP_ROUNDS = 2
_NOTICE = 0.003  # seconds; long enough for every rank to learn when to start


def over_gloo(tensor: Tensor) -> Tensor:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.stack(parts)


def race(
    work: str,
    contenders: Mapping[str, Run],
    rounds: int,
    gather: Gather = over_gloo,
    seconds: float = 0,
    settling_runs: int = 0,
) -> Row:
    """Each round runs every contender once, so that drift hits all alike. Rounds are added to fill `seconds`.

    The order changes from round to round, the same on all ranks, since each run leaves heap and cache to the next.
    Where a contender leaves more than that, `settling_runs` come before each timed one.
    """
    for _ in range(_WARM_UP_ROUNDS):
        for run in contenders.values():
            run()
    times: dict[str, list[float]] = {name: [] for name in contenders}
    order, done = random.Random(0), 0
    while done < rounds or sum(map(sum, times.values())) < seconds:
        for name in order.sample(list(contenders), len(contenders)):
            for _ in range(settling_runs):
                contenders[name]()
            times[name].append(_time(contenders[name], gather))
        done += 1
    results = {}
    for name, taken in times.items():
        low, median, high = (round(1000 * quartile, 4) for quartile in statistics.quantiles(taken, n=4))
        results[name] = {"median_ms": median, "quartiles_ms": [low, high]}
    return {"work": work, "rounds": done, "results": results}


def _time(run: Run, gather: Gather) -> float:
    """A run lasts until its slowest rank is done, as a step of a job does."""

    def latest(value: float) -> float:
        return float(gather(torch.tensor(value, dtype=torch.float64)).max())

    # Ranks leave a barrier up to a millisecond apart, which only a contender that synchronises would be charged for.
    # They share a machine, and so a clock.
    agreed = latest(time.monotonic()) + _NOTICE
    while time.monotonic() < agreed:
        pass
    start = time.perf_counter()
    run()
    return latest(time.perf_counter() - start)


def table(rows: Sequence[Row]) -> str:
    """One line for each contender of each row."""
    lines = [
        [row["work"] if index == 0 else "", name, milliseconds(row, name), f"{ratio(row, name):.2f}"]
        for row in rows
        for index, name in enumerate(row["results"])
    ]
    return markdown(["Work", "Contender", "Median (quartiles), ms", "Ratio"], lines)
