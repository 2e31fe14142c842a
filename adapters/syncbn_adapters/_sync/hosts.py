"""The ranks that one group has on one node. Their hosts compare headers before their devices send a message."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from syncbn_core import SyncError
from syncbn_core.arrays import Array
from syncbn_core.collective import UnequalSizes, Wait
from syncbn_core.message import CHECKED_WORDS
from syncbn_core.scope import Ranks

from .fault_reports import FaultReports


class Memory(Protocol):
    """`transports/shared_memory.py` has it."""

    def allgather(self, vector: Array, wait: Wait | NodeWait) -> Array: ...
    def close(self) -> None: ...
    @property
    def has_left(self) -> bool: ...


class NodeWait(NamedTuple):
    """The group's clock, for shared memory, which counts a node's members from 0."""

    wait: Wait
    members: Sequence[int]
    reports: FaultReports | None
    names_the_late: bool = True  # not while the first rank is away at the upper level, where it waits for others

    def check(self, missing: Sequence[int]) -> None:
        self.wait.check([self.members[index] for index in missing] if self.names_the_late else ())

    def lost(self, members: Sequence[int]) -> SyncError:
        failure = None if self.reports is None else self.reports.first_failure()
        if failure is not None:
            return self.wait.ended_by(failure)
        return self.wait.lost([self.members[index] for index in members])


class NodeHosts:
    def __init__(self, memory: Memory, ranks: Ranks, group: Ranks, reports: FaultReports | None) -> None:
        self.memory, self.ranks, self.are_the_group = memory, ranks, ranks == group
        self._members, self._reports = [group.index(rank) for rank in ranks], reports

    def agree(self, header: Array, wait: Wait) -> Array | None:
        """The headers, if only their labels differ. Raises `UnequalSizes` if the ranks are in different calls.

        `header` is in float32, which makes it shorter than any message. So it never passes for one of a host tensor.
        """
        clock = wait if self.are_the_group else NodeWait(wait, self._members, self._reports)
        try:
            headers = self.memory.allgather(header, clock)
            if headers.tobytes() == header.tobytes() * len(headers):
                return None
            if (headers[:, :CHECKED_WORDS] != header[:CHECKED_WORDS]).any():
                raise UnequalSizes([header.nbytes] * len(headers), [row.tobytes() for row in headers])
        except UnequalSizes as error:
            error.senders = self.ranks
            raise
        return headers
