"""Where a layer's time goes: for `timings()`, and as spans in torch.profiler."""

from __future__ import annotations

import collections
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch.profiler import record_function

from syncbn_core.collective import Runtime
from syncbn_core.message import Identity

from ..._sync.group import Group
from ..common import compat

_Result = TypeVar("_Result")

stopwatches: list[Stopwatch] = []  # for the whole process, since a device's backward pass has a thread of its own


class Stopwatch:
    """What one block has measured. A device's times stay in its events until somebody asks."""

    def __init__(self, runtime: Runtime) -> None:
        world = runtime.world()
        self.rank = None if world is None else world.rank
        self.start = time.perf_counter()
        self.end: float | None = None
        self.spent: dict[str, float] = collections.defaultdict(float)  # on the host, without its waits
        self._waited: dict[tuple[Group | None, str], float] = collections.defaultdict(float)
        self._events: collections.deque[tuple[Group | None, str, Any, Any]] = collections.deque()

    def add_wait(self, group: Group | None, name: str, seconds: float, events: tuple[Any, Any] | None) -> None:
        """Without a `group`, it is a wait outside the layers."""
        if group is not None:
            self.spent[name] -= seconds
        self._waited[group, name] += seconds if events is None else 0.0
        if events is not None:
            self._events.append((group, name, *events))
            while self._events and self._events[0][-1].query():
                self._take_event()

    def waited(self) -> dict[tuple[Group | None, str], float]:
        while self._events:
            self._events[0][-1].synchronize()
            self._take_event()
        return dict(self._waited)

    def _take_event(self) -> None:
        group, name, start, end = self._events.popleft()
        self._waited[group, name] += start.elapsed_time(end) / 1000


def profiled(
    function: Callable[..., _Result], group: Group, caller: Identity | str, phase: str
) -> Callable[..., _Result]:
    """`function`, with its time and its waits for `group` put down to `caller`, if anybody is measuring."""
    if not stopwatches and not compat.is_profiling():
        return function
    name = caller if isinstance(caller, str) else caller.name or caller.origin
    listening = [stopwatch for stopwatch in stopwatches if group.alone or stopwatch.rank in (None, group.rank)]

    waiting = functools.partial(_waiting, listening, group, name)

    def run(*arguments: Any) -> _Result:
        start = time.perf_counter()
        with record_function(f"syncbn {phase}: {name}"), group.timed_by(waiting):
            result = function(*arguments)
        for stopwatch in listening:
            stopwatch.spent[name] += time.perf_counter() - start
        return result

    return run


@contextmanager
def _waiting(listening: list[Stopwatch], group: Group | None, name: str, message: object) -> Iterator[None]:
    # The host does not wait for a CUDA collective, so the stream has to say how long it did.
    on_stream = isinstance(message, Tensor) and message.is_cuda and not torch.cuda.is_current_stream_capturing()
    first = _event_after(message) if on_stream and listening else None
    start = time.perf_counter()
    with record_function(f"syncbn wait: {name}"):
        yield
    seconds, events = time.perf_counter() - start, None if first is None else (first, _event_after(message))
    for stopwatch in listening:
        stopwatch.add_wait(group, name, seconds, events)


def waiting_in_ddp(buffer: Tensor) -> AbstractContextManager[object]:
    """Its broadcast of the buffers comes before the first layer, and so takes the wait for a late rank."""
    return _waiting(list(stopwatches), None, "DDP's buffers", buffer) if stopwatches else nullcontext()


def _event_after(message: Any) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(message.device))
    return event
