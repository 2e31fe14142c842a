"""Memory as the allocator counts it, so that whatever a forward pass keeps is seen, by whichever means it is kept."""

from __future__ import annotations

import ctypes
import gc
import itertools
import json
import tempfile
from collections.abc import Callable
from pathlib import Path

from torch.profiler import ProfilerActivity, profile

_FIELDS = "arena", "ordblks", "smblks", "hblks", "hblkhd", "usmblks", "fsmblks", "uordblks", "fordblks", "keepcost"


class _Mallinfo2(ctypes.Structure):
    _fields_ = [(name, ctypes.c_size_t) for name in _FIELDS]


def _allocated_bytes() -> int:
    """In glibc's heaps and in blocks mapped by themselves. torch takes CPU tensors from there."""
    gc.collect()
    mallinfo2 = ctypes.CDLL(None).mallinfo2
    mallinfo2.restype = _Mallinfo2
    info = mallinfo2()
    return int(info.uordblks + info.hblkhd)


def held_megabytes(forward: Callable[[], object]) -> float:
    """What stays allocated while the result of `forward` lives. Warm it up first."""
    before = _allocated_bytes()
    result = forward()
    held = _allocated_bytes() - before
    del result
    return round(held / 1e6, 2)


def peak_megabytes(step: Callable[[], object]) -> float:
    """The most that torch had allocated at once during `step`, beyond what it had before, as its profiler tells."""
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    changes = sorted((event["ts"], event["args"]["Bytes"]) for event in events if event["name"] == "[memory]")
    return round(float(max(itertools.accumulate(size for _, size in changes))) / 1e6, 2)
