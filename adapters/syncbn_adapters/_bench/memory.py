"""Memory as torch's allocator counts it."""

from __future__ import annotations

import itertools
import json
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path

import torch
from torch.profiler import ProfilerActivity, profile


@contextmanager
def _without_stderr() -> Iterator[None]:
    """The profiler's C++ logs each start and stop there, on every rank."""
    with open(os.devnull, "w") as nowhere, open(os.dup(2), "w") as stderr:
        os.dup2(nowhere.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)


def peak_megabytes(step: Callable[[], object], device: torch.device | None = None) -> float:
    """The most that was allocated at once during `step`, beyond what was before. On CPU the profiler tells that."""
    if device is not None and device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        step()
        return round((torch.cuda.max_memory_allocated(device) - before) / 1e6, 2)
    with _without_stderr(), profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    with tempfile.NamedTemporaryFile("r", suffix=".json") as file:
        profiler.export_chrome_trace(file.name)
        events = json.loads(Path(file.name).read_text())["traceEvents"]
    changes = sorted((event["ts"], event["args"]["Bytes"]) for event in events if event["name"] == "[memory]")
    return round(float(max(itertools.accumulate(size for _, size in changes))) / 1e6, 2)
