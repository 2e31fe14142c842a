"""Ranks that have no data for a step, and must still answer the others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, Generic, TypeVar

import numpy as np

from syncbn_core import SyncError
from syncbn_core.collective import Runtime
from syncbn_core.errors import list_ranks

from ..call.replay import Absence, this_thread
from ..call.stand_in import NoWeight, StandIn
from .gather import share_numbers, whole_job

Batch = TypeVar("Batch")


@contextmanager
def absent() -> Iterator[None]:
    """In this block the rank takes part in every exchange, but its batch counts for nothing.

    Its layers give finite output and zero gradients, and their buffers move with the group's. It must still run the
    backward pass, in the block or after it.
    """
    with _during(Absence()):
        yield


@contextmanager
def _during(absence: Absence) -> Iterator[None]:
    absences = this_thread.absences
    absences.append(absence)
    try:
        yield
    finally:
        absences.remove(absence)
        absence.end()


@contextmanager
def outside_loops() -> Iterator[None]:
    """For work on batches of its own, within a step in which `until_all_done` may have made the rank absent."""
    absences = this_thread.absences
    this_thread.absences = [absence for absence in absences if not isinstance(absence, StandIn)]
    try:
        yield
    finally:
        this_thread.absences = absences


class UntilAllDone(Generic[Batch]):
    """Not itself a generator: a loop then holds the only one, which ends, and ends its `absent`, when the loop does."""

    def __init__(self, runtime: Runtime, batches: Iterable[Batch], caller: str = "until_all_done") -> None:
        self._runtime = runtime
        self._batches = batches
        self._caller = caller

    def __iter__(self) -> Iterator[tuple[Batch, float]]:
        own, end = iter(self._batches), object()
        job = whole_job(self._runtime, self._caller)
        batch: Any = end
        is_done = False
        while True:
            following = end if is_done else next(own, end)
            is_done = following is end
            have_data = share_numbers(job, self._caller, [not is_done])[:, 0]
            if batch is end and not have_data.all():
                raise SyncError(
                    f"{self._caller} got no batch at all on {list_ranks(np.flatnonzero(have_data == 0))}, and so has "
                    "none to repeat there. Give every rank at least one; an iterator may have been used up."
                )
            if not have_data.any():
                return
            if is_done:
                with _during(step := StandIn()):
                    yield batch, NoWeight(step)
            else:
                batch = following
                yield batch, float(len(have_data) / have_data.sum())
