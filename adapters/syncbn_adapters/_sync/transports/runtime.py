"""The runtime's own allgather."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import final

from syncbn_core.arrays import Array, namespace
from syncbn_core.collective import Collective, UnequalSizes, Wait

from ..transport import Transport


@final
class OverRuntime(Transport):
    channel: Collective

    def __init__(self, name: str, channel: Collective) -> None:
        self.name, self.channel = name, channel

    def allgather(self, vector: Array, wait: Wait) -> Array:
        return self.channel.allgather(vector, wait)


class SelectedRows(Collective):
    """A group's allgather on a runtime that can only gather from everyone."""

    def __init__(self, everyone: Collective, ranks: Sequence[int]) -> None:
        self._everyone = everyone
        self._rows = list(ranks)

    def allgather(self, vector: Array, wait: Wait) -> Array:
        try:
            return self._everyone.allgather(vector, wait)[self._rows]
        except UnequalSizes as error:
            error.senders = range(len(error.sizes))
            raise

    def carries(self, tensor: Array, wait: Callable[[], Wait]) -> bool:
        return self._everyone.carries(tensor, wait)

    def allgather_on_device(self, vector: Array, wait: Wait, room: Array | None = None) -> Array:
        rows = self._everyone.allgather_on_device(vector, wait)
        return namespace(rows).stack([rows[row] for row in self._rows])  # an index list would be sent from the host
