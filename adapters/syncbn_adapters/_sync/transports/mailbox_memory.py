"""The memory through which the devices of one node exchange, as their hosts read it. The protocol is in mailbox.cu.

Nothing here calls CUDA, so a thread can keep watch while the main one is stuck behind a device.
"""

from __future__ import annotations

import enum
import fcntl
import mmap
import os
import weakref
from typing import NamedTuple

import numpy as np

from syncbn_core import SyncError
from syncbn_core.arrays import Array
from syncbn_core.collective import Wait
from syncbn_core.faults import find_fault
from syncbn_core.message import HEADER_WORDS, Header, message_length

from ..group import Group
from .segment import open_segment

LINE_BYTES = 128
ROW_BYTES = -(-8 * message_length(4096) // LINE_BYTES) * LINE_BYTES  # a longer message goes in pieces

_LINE = np.dtype(
    {"names": ["mark", "has_left", "header"], "formats": ["u8", "u8", ("f4", HEADER_WORDS)], "itemsize": LINE_BYTES}
)
_BOX = np.dtype([("report", _LINE), ("slots", [("line", _LINE), ("row", "u1", ROW_BYTES)], 2)])


class Cause(enum.IntEnum):
    LATE = 1
    OTHER_CALL = 2
    OVERLAP = 3
    GONE = 4


class _Fault(NamedTuple):
    """The group's fault word. `finder` and `peer` are places in the group."""

    round: int
    cause: Cause
    finder: int
    peer: int

    @classmethod
    def unpack(cls, word: int) -> _Fault:
        return cls(word >> 24, Cause(word >> 16 & 255), word >> 8 & 255, word & 255)

    def pack(self) -> int:
        return self.round << 24 | self.cause << 16 | self.finder << 8 | self.peer


def mailbox_bytes(size: int) -> int:
    return -(-(LINE_BYTES + size * _BOX.itemsize) // mmap.PAGESIZE) * mmap.PAGESIZE


class MailboxMemory:
    """Of member `index` among `size`. Like the hosts' members, it holds a lock that the system drops when it dies."""

    def __init__(self, name: str, index: int, size: int) -> None:
        self.index, self.size, self.nbytes = index, size, mailbox_bytes(size)
        self._file = open_segment(name, size, mailbox_bytes)
        weakref.finalize(self, os.close, self._file).atexit = False  # type: ignore[misc]
        fcntl.lockf(self._file, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, index)
        mapping = mmap.mmap(self._file, self.nbytes)
        self._fault = np.frombuffer(mapping, np.uint64, 1)
        self._boxes = np.frombuffer(mapping, _BOX, size, LINE_BYTES)
        self._reports, self._lines = self._boxes["report"], self._boxes["slots"]["line"]
        self.address: int = self._fault.ctypes.data
        self.has_failed = self._reports["mark"][index : index + 1].data  # quick to read in every call
        self._stuck: tuple[int, Wait] | None = None

    @property
    def has_left(self) -> bool:
        return bool(self._reports["has_left"][self.index])

    def leave_at_once(self) -> None:
        """For a device that cannot say so itself, after the rounds that it has yet to run."""
        self._stop(self._latest_round() + 1, Cause.GONE, self.index)
        self._reports["has_left"][self.index] = 1

    def look(self, group: Group) -> SyncError | None:
        """What this rank's device has failed at, if anything. If it waits in vain, that is logged or ended."""
        if self.has_failed[0]:
            return self._explain(group)
        latest = self._latest_round()
        if not self._missing(latest):
            return None
        dead = [peer for peer in self._missing(latest) if self._is_dead(peer)]
        missing = self._missing(latest)  # again, as a peer may post and then exit
        if lost := [peer for peer in dead if peer in missing]:
            self._stop(latest, Cause.GONE, lost[0])
        elif missing:
            if self._stuck is None or self._stuck[0] != latest:
                self._stuck = latest, _clock(group, self._lines["header"][self.index, latest % 2])
            try:
                self._stuck[1].check(missing)
            except SyncError:  # the kernel's own clock should have been first
                self._stop(latest, Cause.LATE, missing[0])
        return None

    def _latest_round(self) -> int:
        return int(self._lines["mark"][self.index].max())

    def _missing(self, round: int) -> list[int]:
        return [peer for peer, marks in enumerate(self._lines["mark"].tolist()) if max(marks) < round]

    def _is_dead(self, peer: int) -> bool:
        try:
            fcntl.lockf(self._file, fcntl.LOCK_SH | fcntl.LOCK_NB, 1, peer)
        except OSError:
            return False
        return True

    def _stop(self, round: int, cause: Cause, peer: int) -> None:
        if not self._fault[0]:
            self._fault[0] = _Fault(round, cause, self.index, peer).pack()

    def _explain(self, group: Group) -> SyncError:
        fault, wait = _Fault.unpack(int(self._fault[0])), _clock(group, self._reports["header"][self.index])
        finder, peer = group.ranks[fault.finder], group.ranks[fault.peer]
        if fault.cause is Cause.GONE and not self.has_left:
            return wait.lost([fault.peer])
        if fault.cause is Cause.GONE:
            cause = f"{group.broken or 'the process is exiting'}. A CUDA graph cannot be replayed after that."
        elif fault.cause is Cause.LATE:
            cause = (
                f"the device of rank {finder} has waited in vain for that of rank {peer}. Every rank must replay the "
                f"same CUDA graphs. If a device is only slow, raise SYNCBN_TIMEOUT (now {wait.timeout:g})."
            )
        elif fault.cause is Cause.OVERLAP:
            cause = (
                f"two exchanges of its group ran at once on rank {finder}. Replay a CUDA graph on the stream of the "
                "group's other layers, or make one stream wait for the other."
            )
        else:
            lines = self._lines[:, fault.round % 2]
            senders = np.flatnonzero(lines["mark"] == fault.round)
            headers = [Header.decode(words) for words in lines["header"][senders]]
            met = find_fault(headers, [group.ranks[sender] for sender in senders], group.advice)
            cause = met or f"the devices of ranks {finder} and {peer} read different headers."
        return SyncError(f"rank {group.rank} could not finish {wait.call}: {cause}")


def _clock(group: Group, words: Array) -> Wait:
    header = Header.decode(words.copy()) or "an exchange"
    return Wait(header, group.rank, group.ranks, group.settings.timeout, group.lost_error, group.advice)
