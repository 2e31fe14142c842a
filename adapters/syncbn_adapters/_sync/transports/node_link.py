"""The upper level of an exchange: a runtime's channel, as one between nodes."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from syncbn_core.arrays import Array
from syncbn_core.collective import Collective, Wait


class NodeLink:
    """`speakers` has each node's members of the collective, by their places in it, and `place` is this rank's.

    Where the runtime can make a channel of the nodes' first ranks, those alone speak. Elsewhere all ranks must join
    every collective, so they share the sending: each takes an equal part of what its node has to say.
    """

    def __init__(self, collective: Collective, speakers: Sequence[Sequence[int]], place: int) -> None:
        self._collective = collective
        self._speakers = speakers
        self._size = sum(map(len, speakers))
        self._own = next(node for node in speakers if place in node)
        self._turn = self._own.index(place)

    def allgather(self, block: Array, lengths: Sequence[int], wait: Wait) -> Array:
        """All nodes' blocks of bytes, end to end. A node's speakers pass the same one."""
        part_lengths = [0] * self._size
        for node, length in zip(self._speakers, lengths):
            for turn, place in enumerate(node):
                part_lengths[place] = length * (turn + 1) // len(node) - length * turn // len(node)
        start = len(block) * self._turn // len(self._own)
        part = block[start : start + part_lengths[self._own[self._turn]]]
        parts = self._collective.allgather_parts(part, part_lengths, wait)
        return np.concatenate([parts[place] for node in self._speakers for place in node])

    def allreduce(self, vector: Array, wait: Wait) -> Array:
        """The sum over the nodes. A node's speakers pass the same vector, which may be overwritten."""
        return self._collective.allreduce(np.zeros_like(vector) if self._turn else vector, wait)
