"""Sending a message that lies on an accelerator."""

from __future__ import annotations

import numpy as np
import torch
from torch import Tensor

from syncbn_core.summed import checksum_of

from ...._sync.group import Envelope
from ..cuda.late_check import LateCheck

_in_graphs: dict[int, object] = {}  # the headers that a CUDA graph may read, when their envelope has long gone


def header_on_device(envelope: Envelope, device: torch.device, dtype: torch.dtype, summed: bool = False) -> Tensor:
    """Or, in a message that is to be `summed`, the checksum that takes its place."""
    words: Tensor | None = envelope.on_device.get((device, dtype, summed))
    if words is None:
        words = torch.from_numpy(checksum_of(envelope.prefix) if summed else envelope.words).to(dtype)
        if device.type != "cuda":
            words = words.to(device)
        elif torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"{envelope.header} first ran inside a CUDA graph capture; run one step before capturing"
            )
        else:
            words = words.pin_memory().to(device, non_blocking=True)
        envelope.on_device[device, dtype, summed] = words
    return words


def start_exchange(
    envelope: Envelope, message: Tensor, room: Tensor | None, in_float64: bool, summed: bool = False
) -> tuple[Tensor, Tensor | None]:
    """The rows, or their total. If that is to be checked late, also the pinned memory that waits for its headers."""
    if not summed and not envelope.carries(message):
        gathered = envelope.exchange(message.cpu().numpy().astype(np.float64), in_float64)
        return torch.from_numpy(gathered).to(message.dtype).to(message.device), None
    if message.is_cuda:
        if not torch.cuda.is_current_stream_capturing():
            return LateCheck.of(envelope.group).exchange(envelope, message, room, summed)
        _in_graphs[id(envelope.on_device)] = envelope.on_device
    return envelope.exchange_on_device(message, room, summed), None
