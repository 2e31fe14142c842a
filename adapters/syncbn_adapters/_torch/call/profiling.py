"""Where a layer's time goes: for `timings()`, and as spans in torch.profiler."""

from __future__ import annotations

import collections
import functools
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, TypeVar, Union

import torch
from torch import Tensor
from torch.profiler import record_function

from syncbn_core.message import Identity

from ..._sync.group import Group
from ..common import compat
from ..common.ddp import ChangedMethod

_Result = TypeVar("_Result")
Caller = Union[Identity, str]

stopwatches: list[Stopwatch] = []  # for the whole process, since a device's backward pass has a thread of its own


def name_of(caller: Caller) -> str:
    return caller if isinstance(caller, str) else caller.name or caller.origin


class Stopwatch:
    """What it has measured while it was running. A device's times stay in its events until somebody asks."""

    def __init__(self, rank: int | None) -> None:
        self.rank = rank  # where ranks are threads, it hears only this one
        self.start = time.perf_counter()
        self.end: float | None = None
        self.spent: dict[Caller, float] = collections.defaultdict(float)  # on the host, without its waits
        self._waited: dict[tuple[Group | None, Caller], float] = collections.defaultdict(float)
        self._events: collections.deque[tuple[Group | None, Caller, Any, Any]] = collections.deque()

    @contextmanager
    def running(self) -> Iterator[None]:
        _ddp_broadcast.hold(self)
        stopwatches.append(self)
        try:
            yield
        finally:
            stopwatches.remove(self)
            _ddp_broadcast.release(self)
            self.end = time.perf_counter()

    def add_wait(self, group: Group | None, caller: Caller, seconds: float, events: tuple[Any, Any] | None) -> None:
        """Without a `group`, it is a wait outside the layers."""
        if group is not None:
            self.spent[caller] -= seconds
        self._waited[group, caller] += seconds if events is None else 0.0
        if events is not None:
            self._events.append((group, caller, *events))
            self._take_finished_events()

    def waited(self) -> dict[tuple[Group | None, Caller], float]:
        for *_, end in self._events:
            end.synchronize()
        return self.waited_so_far()

    def waited_so_far(self) -> dict[tuple[Group | None, Caller], float]:
        """Without the exchanges that a device has yet to finish."""
        if self._events and not torch.cuda.is_current_stream_capturing():
            self._take_finished_events()
        return dict(self._waited)

    def _take_finished_events(self) -> None:
        while self._events and self._events[0][-1].query():
            group, caller, start, end = self._events.popleft()
            self._waited[group, caller] += start.elapsed_time(end) / 1000


def profiled(function: Callable[..., _Result], group: Group, caller: Caller, phase: str) -> Callable[..., _Result]:
    """`function`, with its time and its waits for `group` put down to `caller`, if anybody is measuring."""
    if not stopwatches and not compat.is_profiling():
        return function
    listening = [stopwatch for stopwatch in stopwatches if group.alone or stopwatch.rank in (None, group.rank)]
    waiting = functools.partial(_waiting, listening, group, caller)

    def run(*arguments: Any) -> _Result:
        start = time.perf_counter()
        with _span(phase, caller), group.timed_by(waiting):
            result = function(*arguments)
        for stopwatch in listening:
            stopwatch.spent[caller] += time.perf_counter() - start
        return result

    return run


def _span(phase: str, caller: Caller) -> AbstractContextManager[object]:
    """A span takes as long as a small layer, even with the profiler off."""
    return record_function(f"syncbn {phase}: {name_of(caller)}") if compat.is_profiling() else nullcontext()


@contextmanager
def _waiting(listening: list[Stopwatch], group: Group | None, caller: Caller, message: object) -> Iterator[None]:
    # The host does not wait for a CUDA collective, so the stream has to say how long it did.
    on_stream = isinstance(message, Tensor) and message.is_cuda and not torch.cuda.is_current_stream_capturing()
    first = _event_after(message) if on_stream and listening else None
    start = time.perf_counter()
    with _span("wait", caller):
        yield
    seconds, events = time.perf_counter() - start, None if first is None else (first, _event_after(message))
    for stopwatch in listening:
        stopwatch.add_wait(group, caller, seconds, events)


def _waiting_in_ddp(buffer: Tensor) -> AbstractContextManager[object]:
    """Its broadcast of the buffers comes before the first layer, and so takes the wait for a late rank."""
    return _waiting(list(stopwatches), None, "DDP's buffers", buffer) if stopwatches else nullcontext()


_ddp_broadcast = ChangedMethod(functools.partial(compat.ddp_broadcasting_in, _waiting_in_ddp))


def _event_after(message: Any) -> Any:
    event = torch.cuda.Event(enable_timing=True)
    event.record(torch.cuda.current_stream(message.device))
    return event
