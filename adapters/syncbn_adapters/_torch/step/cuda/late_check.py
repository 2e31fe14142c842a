"""The header check and the clock for CUDA collectives, neither of which may stall the host.

After each collective the device copies the headers to pinned memory, where the host sees them arrive by plain reads.
That needs no CUDA call, so a background thread can keep watch while the main one is stuck behind a hung collective.
"""

from __future__ import annotations

import functools
import threading
import weakref
from collections import deque
from typing import ClassVar, NamedTuple

import numpy as np
import torch
from torch import Tensor

from syncbn_core import SyncError
from syncbn_core.arrays import Array
from syncbn_core.collective import Wait
from syncbn_core.message import HEADER_WORDS
from syncbn_core.summed import checksum_of

from ...._sync.agreement import send_agreed
from ...._sync.group import Envelope, Group
from .watch import keep_watch

_NOT_YET = -123456.789  # no header word, and too odd to be anyone else's data
_SLOTS_AT_ONCE = 32
_FIRST_ASK, _ASK_EVERY = 4, 20  # in looks of the watcher; a thousand waiting ranks must not swamp the store


class _Slot(NamedTuple):
    pinned: Tensor
    headers: Array  # the same memory
    summed: bool  # then it has one row, for the checksum


class LateCheck:
    _all: ClassVar[weakref.WeakKeyDictionary[Group, LateCheck]] = weakref.WeakKeyDictionary()

    @classmethod
    def of(cls, group: Group) -> LateCheck:
        check = cls._all.get(group)
        if check is None:
            check = cls._all[group] = cls(group)
            keep_watch(check._watch)
        return check

    def __init__(self, group: Group) -> None:
        self._group = weakref.ref(group)
        self._lock = threading.Lock()
        self._free: dict[bool, list[_Slot]] = {False: [], True: []}  # by `summed`
        self._pending: deque[tuple[_Slot, Envelope, Wait]] = deque()
        # Kept for good: the device may write to a slot long after a fault has ended its group.
        self._blocks: list[Tensor] = []
        self._awaited: Wait | None = None  # the oldest at the watcher's last look,
        self._looks = 0  # and at so many before

    def exchange(self, envelope: Envelope, message: Tensor, room: Tensor | None, summed: bool) -> tuple[Tensor, Tensor]:
        """The rows, and the pinned memory to which the caller must have the device copy their headers."""
        group = envelope.group
        with self._lock:
            self._look(group)
            slot = self._take_slot(1 if summed else len(group.ranks), summed)
        try:
            return send_agreed(envelope, functools.partial(self._launch, envelope, slot, room), message), slot.pinned
        except BaseException:
            with self._lock:
                self._pending = deque(call for call in self._pending if call[0] is not slot)
                self._free[summed].append(slot)
            raise

    def _launch(self, envelope: Envelope, slot: _Slot, room: Tensor | None, message: Tensor, wait: Wait) -> Tensor:
        assert envelope.group.transport is not None
        with self._lock:
            self._pending.append((slot, envelope, envelope.wait()))
        rows: Tensor = envelope.group.transport.exchange_on_device(room, slot.summed, message, wait)
        return rows

    def _take_slot(self, rows: int, summed: bool) -> _Slot:
        free = self._free[summed]
        if not free:
            with torch.inference_mode(False):
                block = torch.empty(_SLOTS_AT_ONCE, rows, HEADER_WORDS, dtype=torch.float64, device="cpu").pin_memory()
                self._blocks.append(block)
                free += [_Slot(pinned, pinned.numpy(), summed) for pinned in block]
        slot = free.pop()
        slot.headers.fill(_NOT_YET)
        return slot

    def _look(self, group: Group) -> None:
        """Check the headers that have arrived, and the clock of the first that have not."""
        try:
            while self._pending:
                slot, envelope, wait = self._pending[0]
                seen = slot.headers.tobytes()
                expected = (len(group.ranks) * checksum_of(envelope.prefix)).tobytes() if slot.summed else None
                if seen != (expected or envelope.prefix * len(group.ranks)):
                    headers = np.frombuffer(seen).reshape(slot.headers.shape)
                    if _NOT_YET in headers:
                        wait.check()
                        return
                    if slot.summed:
                        group.check_summed_headers(envelope, headers[0])
                    else:
                        group.check_headers(headers)
                self._pending.popleft()
                self._free[slot.summed].append(slot)
        except SyncError as error:
            self._pending.clear()
            group.note_late_fault(error)

    def _watch(self) -> bool:
        group = self._group()
        if group is None:
            return False
        with self._lock:
            self._look(group)
            oldest = self._pending[0][2] if self._pending else None
        self._awaited, self._looks = oldest, self._looks + 1 if oldest is self._awaited else 0
        # A node whose hosts disagree stays out of the collective, and says why through the store.
        is_time_to_ask = self._looks % _ASK_EVERY == _FIRST_ASK
        if oldest and is_time_to_ask and group.reports and (failure := group.reports.first_failure()):
            group.note_late_fault(oldest.ended_by(failure))
        return True
