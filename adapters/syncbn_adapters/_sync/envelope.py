"""A header in the forms that are sent and compared."""

from __future__ import annotations

from collections.abc import Hashable

import numpy as np

from syncbn_core.arrays import Array
from syncbn_core.message import Header


class Envelope:
    """For one kind of message of one layer. Made once, so that a step pays nothing for its header."""

    __slots__ = ("agreed", "header", "on_device", "prefix", "words")

    def __init__(self, header: Header, group_size: int) -> None:
        self.header = header
        self.words = header.encode()
        self.prefix: bytes = self.words.tobytes()
        self.agreed = self.prefix * group_size  # the gathered headers when all is well
        self.on_device: dict[Hashable, Array] = {}  # a framework's copies of `words`, and of their checksum

    def differing_headers(self, rows: Array) -> Array | None:
        """What stands in this header's place in each gathered row, of float64 or of bytes; None if all are this one."""
        heads = rows[:, : len(self.prefix) // rows.itemsize].tobytes()
        return None if heads == self.agreed else np.frombuffer(heads).reshape(len(rows), -1)
