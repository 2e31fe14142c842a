"""The result of `timings()`."""

from __future__ import annotations

import collections
import time
from collections.abc import Iterator
from contextlib import contextmanager

from syncbn_core.collective import Runtime

from ..._sync.group import Group
from ..call.profiling import Stopwatch, name_of
from ..layer.module import SyncBatchNorm
from .gather import share_numbers, whole_job
from .table import as_table

_CALLER = "slowest_rank"
_LEAST_SECONDS, _LEAST_SHARE = 0.05, 0.1  # of the block; ranks that do equal work differ by less


class Timings:
    """It prints as a table. Reading it waits for the device."""

    def __init__(self, runtime: Runtime, stopwatch: Stopwatch) -> None:
        self._runtime = runtime
        self._stopwatch = stopwatch

    @property
    def waited(self) -> dict[str, float]:
        """The seconds that this rank has spent in exchanges, by the layer's name."""
        waited = dict.fromkeys(map(name_of, self._stopwatch.spent), 0.0)
        for (group, caller), seconds in self._stopwatch.waited().items():
            if group is not None:
                waited[name_of(caller)] += seconds
        return waited

    def slowest_rank(self) -> int | None:
        """The rank that its peers have waited for most, or None if none has held them up. Every rank must call it."""
        by_group: dict[Group | None, float] = collections.defaultdict(float)
        for (group, _), seconds in self._stopwatch.waited().items():
            by_group[group] += seconds
        elsewhere = by_group.pop(None, 0.0)
        # Whoever comes last waits least. Waits are comparable only within a group.
        waits = [(group, own + elsewhere) for group, own in by_group.items() if group is not None]
        lateness = sum(share_numbers(group, _CALLER, [own]).max() - own for group, own in waits)
        length = (self._stopwatch.end or time.perf_counter()) - self._stopwatch.start
        job = whole_job(self._runtime, _CALLER)
        latenesses, lengths = share_numbers(job, _CALLER, [lateness, length]).T
        is_noise = latenesses.max() < max(_LEAST_SECONDS, _LEAST_SHARE * lengths.min())
        return None if is_noise else job.ranks[int(latenesses.argmax())]

    def __repr__(self) -> str:
        computed: dict[str, float] = collections.defaultdict(float)
        for caller, seconds in self._stopwatch.spent.items():
            computed[name_of(caller)] += seconds
        times = [(name, waited, computed[name]) for name, waited in self.waited.items()]
        times.append(("total", sum(row[1] for row in times), sum(row[2] for row in times)))
        rows = [[name, f"{1000 * waited:.2f}", f"{1000 * spent:.2f}"] for name, waited, spent in times]
        return as_table([["layer", "waiting, ms", "computing on the host, ms"], *rows])


@contextmanager
def timings(adapter: type[SyncBatchNorm]) -> Iterator[Timings]:
    """Measure each layer's waiting and computing in a block: `with timings() as timed`, then `print(timed)`."""
    world = adapter._runtime.world()
    stopwatch = Stopwatch(None if world is None else world.rank)
    with stopwatch.running():
        yield Timings(adapter._runtime, stopwatch)
