"""Ranks that have no data for a step, and must still answer the others."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, Generic, TypeVar

import numpy as np

from syncbn_core import SyncError
from syncbn_core.collective import Runtime
from syncbn_core.errors import list_ranks

from ..call.modes import inside, this_thread
from ..call.stand_in import NoWeight, StandIn
from ..layer.module import SyncBatchNorm
from .gather import share_numbers, whole_job

Batch = TypeVar("Batch")


@contextmanager
def outside_loops() -> Iterator[None]:
    """For work on batches of its own, within a step in which `until_all_done` may have made the rank absent."""
    blocks = this_thread.blocks
    this_thread.blocks = [block for block in blocks if not isinstance(block, StandIn)]
    try:
        yield
    finally:
        this_thread.blocks = blocks


def until_all_done(adapter: type[SyncBatchNorm], batches: Iterable[Batch]) -> Iterable[tuple[Batch, float]]:
    """Each batch with a weight for its loss, until every rank of the job has run out. All ranks must loop over it.

    A rank that has run out gets its last batch again, inside `absent()`, with weight 0. The others get the job's
    size over the number of ranks that have data, so that averaged gradients are the average over those.
    Multiply every loss by the weight.
    """
    return UntilAllDone(adapter._runtime, batches, "until_all_done")


@dataclass
class UntilAllDone(Generic[Batch]):
    """Not itself a generator: a loop then holds the only one, which ends, and ends its `absent`, when the loop does."""

    _runtime: Runtime
    _batches: Iterable[Batch]
    _caller: str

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
                with inside(step := StandIn()):
                    yield batch, NoWeight(step)
            else:
                batch = following
                yield batch, float(len(have_data) / have_data.sum())
