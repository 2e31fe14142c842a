"""Sending a message that lies on an accelerator: through the group's mailbox, the runtime or the host."""

from __future__ import annotations

import functools
from typing import cast

import numpy as np
import torch
from torch import Tensor

from syncbn_core.message import Direction
from syncbn_core.summed import checksum_of

from ...._sync.agreement import send_agreed
from ...._sync.group import Envelope
from ...._sync.transports.mailbox_memory import ROW_BYTES
from ..cuda.late_check import LateCheck
from ..cuda.mailbox import Mailbox
from ..cuda.mailbox_set_up import first_ran_in_a_capture, set_up_mailbox

_in_graphs: dict[int, object] = {}  # the headers that a CUDA graph may read, when their envelope has long gone


def header_on_device(envelope: Envelope, device: torch.device, dtype: torch.dtype, summed: bool = False) -> Tensor:
    """Or, in a message that is to be `summed`, the checksum that takes its place."""
    words: Tensor | None = envelope.on_device.get((device, dtype, summed))
    if words is None:
        words = torch.from_numpy(checksum_of(envelope.prefix) if summed else envelope.words).to(dtype)
        if device.type != "cuda":
            words = words.to(device)
        elif torch.cuda.is_current_stream_capturing():
            raise first_ran_in_a_capture(envelope)
        else:
            words = words.pin_memory().to(device, non_blocking=True)
        envelope.on_device[device, dtype, summed] = words
    return words


def _mailbox_for(envelope: Envelope, message: Tensor) -> Mailbox | None:
    """The answer is the same on all ranks that are in one call, whatever steps they have chosen."""
    group = envelope.group
    if not message.is_cuda:
        return None
    if group.may_have_mailbox:
        set_up_mailbox(envelope, message)
    is_long = envelope.is_bulky or (envelope.header.direction is Direction.ALLGATHER and message.nbytes > ROW_BYTES)
    if is_long and group.mailbox is not None:  # one block would be slow at it
        if not torch.cuda.is_current_stream_capturing():  # the first answer may take a collective, which all must join
            send_agreed(envelope, lambda *_: envelope.carries(message), message, is_set_up=True)
        if envelope.is_bulky or envelope.carries(message):
            return None
    return cast("Mailbox | None", group.mailbox)


def start_exchange(
    envelope: Envelope, message: Tensor, room: Tensor | None, in_float64: bool, summed: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The rows, or their total. If that is to be checked late, also the pinned memory that waits for its headers."""
    is_captured = message.is_cuda and torch.cuda.is_current_stream_capturing()
    if is_captured:
        _in_graphs[id(envelope.on_device)] = envelope.on_device
    if not summed:
        if (mailbox := _mailbox_for(envelope, message)) is not None:
            return mailbox.gather(envelope, message, room), None
        if not envelope.carries(message):
            gathered = envelope.exchange(message.cpu().numpy().astype(np.float64), in_float64)
            return torch.from_numpy(gathered).to(message.dtype).to(message.device), None
    if message.is_cuda and not is_captured:
        return LateCheck.of(envelope.group).exchange(envelope, message, room, summed)
    return envelope.exchange_on_device(message, room, summed), None


def gather_on_device(envelope: Envelope, flat: Tensor) -> Tensor | None:
    """Every rank's tensor, which has no header. None if it has to go by way of the host."""
    if (mailbox := _mailbox_for(envelope, flat)) is not None:
        return mailbox.gather(envelope, flat)
    if not envelope.carries(flat):
        return None
    rows: Tensor
    if not flat.is_cuda or torch.cuda.is_current_stream_capturing():
        rows = envelope.exchange_on_device(flat)
    else:
        assert envelope.group.transport is not None
        rows = send_agreed(envelope, functools.partial(envelope.group.transport.exchange_on_device, None, False), flat)
    return rows
