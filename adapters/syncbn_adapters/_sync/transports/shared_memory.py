"""An allgather between the processes of one node. The protocol is in `_native/exchange/exchange.h`.

The members agree through their runtime: member 0 calls `create_segment`, all attach with `SharedMemory` and report,
and member 0 calls `unlink_segment`. From then on the segment has no name, and goes with the last process.
"""

from __future__ import annotations

import errno
import os
import threading
import weakref
from collections.abc import Sequence
from typing import Any, Protocol, final

import numpy as np
from numpy.typing import NDArray

from syncbn_core.collective import UnequalSizes

from ..._native import extension
from ..transport import Transport
from .segment import open_segment

# The number of the round before the first. It lies just short of the wrap, so that every job and test crosses it.
_LAST_ROUND = 2**32 - 16

# POSIX locks belong to a process, and closing any descriptor of a file drops them all. So a second member in one
# process must be refused before it opens the segment.
_members: weakref.WeakValueDictionary[tuple[int, str], SharedMemory] = weakref.WeakValueDictionary()
_attaching = threading.Lock()


class Clock(Protocol):
    """The part of a `Wait` that the extension calls."""

    def check(self, missing: Sequence[int], /) -> None: ...
    def lost(self, members: Sequence[int], /) -> BaseException: ...


@final
class SharedMemory(Transport):
    """Member `index` of the `size` processes that share a segment. Raises OSError if it cannot attach."""

    name = "shared memory"

    def __init__(self, name: str, index: int, size: int) -> None:
        self._size = size
        with _attaching:
            if (os.getpid(), name) in _members:
                raise OSError(errno.EBUSY, "a process can be only one member of a segment", name)
            descriptor = open_segment(name, size)
            try:
                self.member = self.shortcut = extension.attach(descriptor, index, size, _LAST_ROUND)
            except (OSError, TypeError, ValueError, OverflowError):
                os.close(descriptor)
                raise
            _members[os.getpid(), name] = self

    def allgather(self, vector: NDArray[Any], wait: Clock) -> NDArray[Any]:
        """Return every member's contiguous 1-D `vector`, as a fresh [size, len(vector)] array.

        `UnequalSizes` leaves the group usable. Any exception that ends a wait closes this member.
        """
        dtype = vector.dtype
        if vector.ndim != 1 or dtype.hasobject:
            raise ValueError(f"expected a 1-D array of plain data, not shape {vector.shape} and dtype {dtype}")
        gathered = np.empty((self._size, len(vector)), dtype)
        unequal = extension.allgather(self.member, vector, gathered, wait)
        if unequal:
            raise UnequalSizes(*unequal)
        return gathered

    def hand_out(self, data: NDArray[np.uint8], wait: Clock) -> None:
        """Overwrite every member's `data` with that of member 0."""
        for start in range(0, len(data), extension.SLOT_BYTES):  # so that the others' rows take little memory
            piece = data[start : start + extension.SLOT_BYTES]
            piece[:] = self.allgather(piece, wait)[0]

    @property
    def has_left(self) -> bool:
        return extension.has_left(self.member)

    def close(self) -> None:
        """Leave the group, as garbage collection also does. Peers that wait for this member get an error."""
        extension.detach(self.member)
