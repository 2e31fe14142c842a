"""The channel of a DeviceMesh of several dimensions that is only part of the job."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import numpy as np

from syncbn_core.arrays import Array, namespace
from syncbn_core.collective import Collective, Wait

from .torch_channel import Channel


class MeshChannel(Collective):
    """All ranks of a mesh, reached along one dimension after another through the groups that the mesh has.

    A new group would need the ranks outside it. `use_local_synchronization` is no way round: it hangs where the
    members have made different numbers of groups, and where NCCL splits its communicator.
    """

    def __init__(self, lines: Sequence[Channel], rank: int, wait: Wait) -> None:
        self._lines = lines
        senders = self._gather(np.array([rank], np.float64), lambda line, part: line.allgather(part, wait))
        self.detours_over_device = any(line.detours_over_device for line in lines)
        order = np.argsort(senders[:, 0]).tolist()
        self._order: list[int] | None = None if order == sorted(order) else order

    def _gather(self, vector: Array, along: Callable[[Channel, Array], Array]) -> Array:
        rows = vector
        for line in self._lines:
            rows = along(line, rows.reshape(-1))
        return rows.reshape(-1, len(vector))

    def allgather(self, vector: Array, wait: Wait) -> Array:
        rows = self._gather(vector, lambda line, part: line.allgather(part, wait))
        return rows if self._order is None else rows[self._order]

    def carries(self, tensor: Array, wait: Callable[[], Wait]) -> bool:
        return all(line.carries(tensor, wait) for line in self._lines)

    def allgather_on_device(self, vector: Array, wait: Wait, room: Array | None = None) -> Array:
        rows = self._gather(vector, lambda line, part: line.allgather_on_device(part, wait))
        if self._order is None:
            return rows
        return namespace(rows).stack([rows[row] for row in self._order])  # an index list would be sent from the host

    def can_sum(self, like: Array, wait: Callable[[], Wait]) -> bool:
        return all(line.can_sum(like, wait) for line in self._lines)

    def allreduce(self, vector: Array, wait: Wait) -> Array:
        for line in self._lines:
            vector = line.allreduce(vector, wait)
        return vector
