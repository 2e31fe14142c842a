"""The result of `timings()`."""

from __future__ import annotations

import collections
from collections.abc import Iterator
from contextlib import contextmanager

from syncbn_core.collective import Runtime

from .._sync.group import Group
from .gather import share_numbers, whole_job
from .table import as_table
from .watch import Recorder, recorders

_CALLER = "slowest_rank"


class Timings:
    """It prints as a table. Reading it waits for the device."""

    def __init__(self, runtime: Runtime, recorder: Recorder) -> None:
        self._runtime = runtime
        self._recorder = recorder

    @property
    def waited(self) -> dict[str, float]:
        """The seconds that this rank has spent in exchanges, by the layer's name."""
        waited = dict.fromkeys(self._recorder.spent, 0.0)
        for (_, name), seconds in self._recorder.waited().items():
            waited[name] += seconds
        return waited

    def slowest_rank(self) -> int:
        """The rank that its peers have waited for most. Every rank of the job must call it."""
        by_group: dict[Group, float] = collections.defaultdict(float)
        for (group, _), seconds in self._recorder.waited().items():
            by_group[group] += seconds
        # Whoever comes last waits least. Waits are comparable only within a group.
        lateness = sum(share_numbers(group, _CALLER, [own]).max() - own for group, own in by_group.items())
        job = whole_job(self._runtime, _CALLER)
        return job.ranks[int(share_numbers(job, _CALLER, [lateness]).argmax())]

    def __repr__(self) -> str:
        times = [(name, waited, self._recorder.spent[name]) for name, waited in self.waited.items()]
        times.append(("total", sum(row[1] for row in times), sum(row[2] for row in times)))
        rows = [[name, f"{1000 * waited:.2f}", f"{1000 * spent:.2f}"] for name, waited, spent in times]
        return as_table([["layer", "waiting, ms", "computing on the host, ms"], *rows])


@contextmanager
def timings(runtime: Runtime) -> Iterator[Timings]:
    recorder = Recorder(runtime)
    recorders.append(recorder)
    try:
        yield Timings(runtime, recorder)
    finally:
        recorders.remove(recorder)
