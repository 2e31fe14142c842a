"""What a group needs of the way that its messages travel. The kinds are in `transports/`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Sized
from typing import Any, Protocol

import numpy as np

from syncbn_core.arrays import Array
from syncbn_core.collective import Collective, Wait
from syncbn_core.message import HEADER_WORDS, Header

ALLREDUCE_ABOVE = 64  # senders, of which a node is one; from `benchmarks.scale threshold`


def is_large(senders: Sized) -> bool:
    """It may not depend on the layer: ranks in different layers must meet in one kind of collective."""
    return len(senders) > ALLREDUCE_ABOVE


class Transport(ABC):
    """The kinds differ in how host vectors travel. A device's take the group's mailbox, or the runtime's `channel`."""

    name: str
    channel: Collective | None = None
    shortcut: Any = None  # with it the extension gathers by itself, and turns to Python only for a long wait or a fault
    warn_of_a_detour: Callable[[], None] | None = None  # for a message that would have used shared memory
    largest_in_step = 0  # the size of the largest group, where all groups' messages meet and so must be of one length
    _has_carried = _has_summed = False

    @abstractmethod
    def allgather(self, vector: Array, wait: Wait) -> Array:
        """Every rank's NumPy vector, one a row."""

    def exchange(self, header: Header, in_float64: bool, message: Array, wait: Wait) -> tuple[Array, Array | None]:
        """The bytes of the ranks' messages, or of fewer that merge them; and the ranks' headers, if any differ."""
        rows = self.allgather(message, wait)
        length = 8 * HEADER_WORDS // rows.itemsize
        heads = rows[:, :length].tobytes()
        agreed = heads == message[:length].tobytes() * len(rows)
        return rows, None if agreed else np.frombuffer(heads).reshape(len(rows), -1)

    def carries(self, tensor: Array, wait: Callable[[], Wait]) -> bool:
        return self.channel is not None and self.channel.carries(tensor, wait)

    def sums(self, tensor: Array, wait: Callable[[], Wait]) -> bool:
        return self.channel is not None and self.channel.carries(tensor, wait) and self.channel.can_sum(tensor, wait)

    def exchange_on_device(self, room: Array | None, summed: bool, tensor: Array, wait: Wait) -> Array:
        assert self.channel is not None
        self._has_carried = True
        if not summed:
            return self.channel.allgather_on_device(tensor, wait, room)
        self._has_summed = True
        return self.channel.allreduce(tensor, wait)

    def name_on_device(self, runtime_name: str) -> str | None:
        return runtime_name + " (allreduce)" * self._has_summed if self._has_carried else None


class DeviceRoute(Protocol):
    """What a group knows of its mailbox, through which the CUDA devices of one node exchange."""

    name: str

    def leave(self) -> None:
        """Tell the peers' devices that this one sends no more than has been launched."""

    def finish(self) -> None:
        """Wait until it has sent that."""
