"""The switch that keeps a block of code off the network."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator
from contextlib import contextmanager

from ..common import compat


class Block:
    """When one `with unsynced():` ran, in autograd's terms. Recomputations need to know."""

    def __init__(self) -> None:
        self.backward = compat.current_backward()  # the pass during which it was entered
        self.end: float = math.inf  # the number of the first node made after it


class _Switch(threading.local):  # XLA replicas are threads
    def __init__(self) -> None:
        self.unsynced = False
        self.block: Block | None = None  # the innermost that is not part of a compiled graph


switch = _Switch()


@contextmanager
def unsynced() -> Iterator[None]:
    """No collective in this block, nor in its backward pass: each layer uses this rank's batch alone."""
    before = switch.unsynced
    switch.unsynced = True
    if not compat.is_compiling():
        outer, block = switch.block, Block()
        switch.block = block
    try:
        yield
    finally:
        switch.unsynced = before
        if not compat.is_compiling():
            switch.block, block.end = outer, compat.next_node_number()
