"""A group's mailbox on this rank's device: its registration, its launches and their order, and its end."""

from __future__ import annotations

import atexit
import os
import time
import weakref
from ctypes import addressof, byref, c_size_t, c_void_p
from typing import Any

import torch
from torch import Tensor

from syncbn_core import SyncError

from ...._native import extension
from ...._sync.agreement import send_agreed
from ...._sync.group import Envelope, Group
from ...._sync.transports.mailbox_memory import MailboxMemory
from ...common.compat import cuda_getters
from .compiler import check
from .kernels import Exchange, HeaderWords, common_module, driver
from .watch import keep_watch

_PORTABLE_AND_MAPPED = 3  # flags of cuMemHostRegister
_LONGEST_PATIENCE = 1e9  # seconds, whose nanoseconds fit in 63 bits
_PATIENCE_AT_THE_END = 30  # seconds; the stream may be stuck behind somebody else's collective

_registered: list[Mailbox] = []


class Mailbox:
    """Make it with `device` current. Raises RuntimeError if the driver refuses the memory."""

    name = "mailbox"

    def __init__(self, group: Group, memory: MailboxMemory, device: torch.device) -> None:
        self._group, self._memory, self._device, self._pid = weakref.ref(group), memory, device, os.getpid()
        self.index, self._module, self._launch = device.index, common_module(device.index), driver().cuLaunchKernel
        self._current_device, self._current_stream, self._is_capturing = cuda_getters()
        self._timeout = group.settings.timeout
        self._latest_streams: dict[bool, Any] = {}  # by whether it was being captured
        self._is_in_use = self._is_leaving = False
        self._progress = torch.zeros(2, dtype=torch.int64, device=device)  # which makes the context current too
        on_host, on_device, length = c_void_p(memory.address), c_void_p(), c_size_t(memory.nbytes)
        check(driver().cuMemHostRegister_v2(on_host, length, _PORTABLE_AND_MAPPED), "cuMemHostRegister")
        _registered.append(self)
        check(driver().cuMemHostGetDevicePointer_v2(byref(on_device), on_host, 0), "cuMemHostGetDevicePointer")
        self._fields = on_device.value, self._progress.data_ptr(), memory.index

    def put_to_use(self) -> None:
        self._is_in_use = True
        keep_watch(self.look)

    def gather(self, envelope: Envelope, message: Tensor, room: Tensor | None = None) -> Tensor:
        """Every rank's contiguous 1-D `message`, one a row or as the flat `room`. After a fault all bits are set."""
        if message.device != self._device:  # the order of a rank's exchanges is kept on one device
            return self.gather(envelope, message.to(self._device)).to(message.device)
        if self._current_device() != self.index:
            with torch.cuda.device(self.index):
                return self.gather(envelope, message, room)
        rows = message.new_empty((self._memory.size, len(message))) if room is None else room
        call, stream = self._exchange_of(envelope, message, rows), self._current_stream(self.index)
        arguments = *self._module.kernel("gather", 1), c_void_p(stream), byref(c_void_p(addressof(call))), None
        self.launch_agreed(envelope, call, arguments, stream, self._is_capturing())
        return rows

    def try_out(self, envelope: Envelope, message: Tensor, seconds: float) -> Tensor:
        """For a set-up, whose hosts keep in step by themselves."""
        rows = message.new_zeros((self._memory.size, len(message)))
        call = self._exchange_of(envelope, message, rows)
        call.fault, call.progress, call.rank, call.patience = *self._fields, int(1e9 * seconds)
        self._module.launch(self._module.kernel("gather", 1), call)
        return rows

    def _exchange_of(self, envelope: Envelope, message: Tensor, rows: Tensor) -> Any:
        header, size = HeaderWords.from_buffer_copy(envelope.prefix), self._memory.size
        return Exchange(
            ranks=size, message=message.data_ptr(), rows=rows.data_ptr(), bytes=message.nbytes, header=header
        )

    def launch_agreed(
        self, envelope: Envelope, call: Any, arguments: tuple[Any, ...], stream: int, is_captured: bool
    ) -> None:
        """A kernel that runs the exchange in `call`, with the `arguments` of cuLaunchKernel, once the hosts agree."""
        group = envelope.group
        if self._memory.has_failed[0]:
            self.look()
            raise group.late_fault()
        latest = self._latest_streams.get(is_captured)
        if latest is None or latest.cuda_stream != stream:
            self._take_turn(is_captured)
        call.fault, call.progress, call.rank = self._fields
        call.patience = int(1e9 * min(group.settings.timeout, _LONGEST_PATIENCE))

        def launch(*_: object) -> None:
            if status := self._launch(*arguments):
                self._module.launch_again(status, arguments)

        if is_captured:  # ranks may capture at different times, and no host takes part in a replay
            return envelope.send(launch, self._progress)
        try:
            if group.shortcut is None or not extension.agree(group.shortcut, envelope.in_float32):
                send_agreed(envelope, launch, self._progress)  # which has the clock, and names a fault
            elif status := self._launch(*arguments):
                self._module.launch_again(status, arguments)
        except SyncError:
            raise
        except BaseException:
            envelope.cut_short()
            raise

    def _take_turn(self, is_captured: bool) -> None:
        """On another stream, an exchange waits for the one before. A capture cannot wait for work outside it."""
        latest = self._latest_streams.get(is_captured)
        if latest is None or latest.cuda_stream != self._current_stream(self.index):
            current = self._latest_streams[is_captured] = torch.cuda.current_stream()
            if latest is not None and _is_capturing(latest) == is_captured:
                current.wait_stream(latest)

    def look(self) -> bool:
        """Whether there is any use in looking again."""
        group = self._group()
        if group is None or not self._is_in_use:
            return False
        if (fault := self._memory.look(group)) is not None:
            group.note_late_fault(fault)
        return fault is None

    def leave(self) -> None:
        if self._is_leaving or os.getpid() != self._pid:
            return
        self._is_leaving = True
        try:
            with torch.cuda.device(self._device):
                if not torch.cuda.is_current_stream_capturing():
                    self._take_turn(False)
                    return self._module.launch(self._module.kernel("leave", 1), Exchange(*self._fields))
        except RuntimeError:
            pass  # the program's own calls will report what has broken the device
        self._memory.leave_at_once()

    def finish(self) -> None:
        """A runtime's shutdown knows nothing of our kernels, and a rank that exits takes those in its queue along."""
        if os.getpid() != self._pid or not self._is_in_use:
            return
        self.leave()
        deadline = time.monotonic() + min(self._timeout, _PATIENCE_AT_THE_END)
        while self.look() and not self._memory.has_left and time.monotonic() < deadline:
            time.sleep(0.001)
        self._timeout = 0  # once is enough

    def _release_if_done(self) -> None:
        group = self._group()
        is_in_graphs = True in self._latest_streams  # which hold its address for as long as they live
        if is_in_graphs or (self._is_in_use and group is not None and not group.is_closed):
            return
        with torch.cuda.device(self._device):
            torch.cuda.synchronize()
            check(driver().cuMemHostUnregister(c_void_p(self._memory.address)), "cuMemHostUnregister")
        self._is_in_use = False
        _registered.remove(self)
        if group is not None and group.mailbox is self:
            group.mailbox = None


def _is_capturing(stream: Any) -> bool:
    with torch.cuda.stream(stream):
        return torch.cuda.is_current_stream_capturing()


def release_old_mailboxes() -> None:
    """It waits for the device, which a set-up does anyway, and a shutdown after a fault may not."""
    for mailbox in list(_registered):
        mailbox._release_if_done()


@atexit.register
def _finish_all() -> None:
    for mailbox in _registered:
        mailbox.finish()
