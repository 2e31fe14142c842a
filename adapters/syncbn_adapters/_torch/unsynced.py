"""The switch that keeps a block of code off the network."""

from __future__ import annotations

import threading
from collections.abc import Iterator
from contextlib import contextmanager


class _State(threading.local):  # XLA replicas are threads
    def __init__(self) -> None:
        self.unsynced = False


state = _State()


@contextmanager
def unsynced() -> Iterator[None]:
    """No collective in this block, nor in its backward pass: each layer uses this rank's batch alone."""
    before = state.unsynced
    state.unsynced = True
    try:
        yield
    finally:
        state.unsynced = before
