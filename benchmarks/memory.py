"""Memory as the allocator counts it, so that whatever a forward pass keeps is seen, by whichever means it is kept."""

from __future__ import annotations

import ctypes
import gc
from collections.abc import Callable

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
