"""A mode in which launches queue up on their streams, and run later on a thread for each. It also has CUDA graphs.

Our kernels and the stand-ins of batch_norm.py are queued. An ordinary operator needs its result at once, so it waits
for its stream, and cannot be captured.
"""

import contextlib
import ctypes
import queue
import threading
import time
import traceback

import torch

from tests.cuda_emulated.emulation.device import native

OPERATOR, RECORD, BLOCK, QUERY_EVENT, AWAIT_EVENT, QUERY_STREAM, AWAIT_STREAM, AWAIT_DEVICE = range(8)  # as in state.h
CYCLES_PER_SECOND = 1e9

_mode = None


class _Stream:
    def __init__(self, device, failures):
        self.capture = None  # the graph that its work goes to
        self._queue, self._failures = queue.Queue(), failures
        threading.Thread(target=self._serve, args=(device,), daemon=True).start()

    def put(self, work):
        self._queue.put(work)

    @property
    def is_idle(self):
        return not self._queue.unfinished_tasks

    def drain(self):
        self._queue.join()

    def _serve(self, device):
        native().exchange_device(device)
        native().exchange_inside_stand_in(True)
        while (work := self._queue.get()) is not None:
            try:
                with torch._C._AutoDispatchBelowADInplaceOrView():
                    work()
            except Exception:
                self._failures.append(traceback.format_exc())
            del work
            self._queue.task_done()


class _Mode:
    def __init__(self):
        self.failures, self.has_graphs = [], False
        self._streams, self._events = {}, {}

    def stream(self, device, number):
        if (device, number) not in self._streams:
            self._streams[device, number] = _Stream(device, self.failures)
        return self._streams[device, number]

    def drain(self):
        for stream in list(self._streams.values()):
            stream.drain()
        if not self.has_graphs and all(stream.is_idle for stream in list(self._streams.values())):
            native().free_what_was_held()

    def end_capture(self):
        for stream in self._streams.values():
            stream.capture = None

    def end(self):
        self.has_graphs = False
        self.drain()
        for stream in self._streams.values():
            stream.put(None)

    def serve(self, request, device, number, event):
        """For device.cc. False refuses the request, or answers a query with no."""
        if request in (QUERY_EVENT, AWAIT_EVENT):
            done, graph = self._events.get(event, (None, None))
            return not graph and (done is None or (done.is_set() if request == QUERY_EVENT else done.wait()))
        stream = self.stream(device, number)
        if request == RECORD:
            self._events[event] = done, _ = threading.Event(), stream.capture
            return stream.capture is not None or stream.put(done.set) is None
        if request == BLOCK:
            done, graph = self._events.get(event, (None, None))
            if graph is None and stream.capture is None:
                return done is None or stream.put(done.wait) is None
            stream.capture = stream.capture or (graph if graph.is_being_captured else None)
            return graph is not None and graph is stream.capture  # nothing waits across the edge of a capture
        if stream.capture is not None:
            return False
        if request == QUERY_STREAM:
            return stream.is_idle
        self.drain() if request == AWAIT_DEVICE else stream.drain()
        return not self.failures


@ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)
def _serve(*request):
    return _mode is None or _mode.serve(*request)


def _current():
    device = native().current_device()
    return _mode and _mode.stream(device, native().current_stream(device))


def submit(work):
    """To the current stream. Outside the mode it runs at once."""
    if (stream := _current()) is None:
        work()
    elif stream.capture is not None:
        stream.capture.work.append(work)
    else:
        stream.put(work)


def is_capturing():
    return _mode is not None and _current().capture is not None


def sleep(cycles):
    submit(lambda: time.sleep(cycles / CYCLES_PER_SECOND))


@contextlib.contextmanager
def queued():
    """Memory that is freed in this block stays valid until the device has been waited for."""
    global _mode
    mode = _mode = _Mode()
    native().serve_streams_by(ctypes.cast(_serve, ctypes.c_void_p).value)
    try:
        yield
    finally:
        mode.end()
        native().serve_streams_by(0)
        _mode = None
    assert not mode.failures, mode.failures[0]


@contextlib.contextmanager
def held():
    """Nothing runs on the current stream until this block ends, which a host that waited for it would never reach."""
    gate = threading.Event()
    assert _mode is not None
    submit(gate.wait)
    try:
        yield
    finally:
        gate.set()


class Graph:
    """A capture on several streams is replayed in the order of its launches."""

    def __init__(self):
        self.work, self.is_being_captured = [], False

    def replay(self):
        for work in self.work:
            submit(work)


@contextlib.contextmanager
def capture(graph, stream=None, capture_error_mode=None):
    assert _mode is not None, "the emulation captures only inside queued()"
    torch.cuda.synchronize()
    with torch.cuda.stream(stream or torch.cuda.Stream()):
        _mode.has_graphs, graph.is_being_captured, _current().capture = True, True, graph
        try:
            yield
        finally:
            graph.is_being_captured = False
            _mode.end_capture()
