"""The reducer for any accelerator: in tensor operations, with nothing read by the host.

The host cannot look at the gathered headers without stalling. So the device compares them itself and, if they differ,
turns the statistics to NaN, which spares the buffers; on CUDA, `late_check` then reports the cause.
"""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor

from syncbn_core import Moments, merge_moments
from syncbn_core.arrays import Array, cast
from syncbn_core.message import CHECKED_WORDS, HEADER_WORDS, WITH_MOMENTS, read_moments, write_message
from syncbn_core.moments import merge_remainders
from syncbn_core.summed import as_addends, from_total

from ...._sync.group import Envelope
from .core import Reducer
from .device_exchange import header_on_device, start_exchange


class DeviceReducer(Reducer):
    def _array(self, tensor: Tensor) -> Array:
        return tensor.detach()

    def _tensor(self, array: Array) -> Tensor:
        tensor: Tensor = array
        return tensor

    def _own(self, count: Tensor | int, first: Tensor, second: Tensor) -> tuple[Array, Array, Array]:
        dtype = torch.float64 if first.is_cuda or first.dtype == torch.float64 else torch.float32
        first, second = cast(first, dtype), cast(second, dtype)
        return cast(count, dtype) if isinstance(count, Tensor) else torch.full_like(first[0], count), first, second

    def _merge(self, envelope: Envelope, moments: Moments, remainder: Callable[[], Tensor]) -> tuple[Moments, Array]:
        if moments.mean.dtype == torch.float64:
            return super()._merge(envelope, moments, remainder)
        if envelope.group.alone:
            return moments, remainder()
        rows, remainders = _exchange_in_float32(envelope, *moments, remainder())
        parts = read_moments(rows, len(moments.mean))
        merged = merge_moments(parts)
        return merged, merge_remainders(parts, remainders, merged)

    def _exchange(self, envelope: Envelope, count: Array, first: Array, second: Array) -> Array:
        if first.dtype == torch.float32:  # with a remainder of zero, since all messages of a layer have one size
            return _exchange_in_float32(envelope, count, first, second, torch.zeros_like(first))[0]
        if envelope.sums(first, self._in_float64):
            return _add_up(envelope, count, first, second)[None]
        return _gather(envelope, count, first, second, self._in_float64)


def _gather(envelope: Envelope, count: Tensor, first: Tensor, second: Tensor, in_float64: bool) -> Tensor:
    header = header_on_device(envelope, first.device, first.dtype)
    message = write_message(header, count.reshape(1), first, second)
    rows, pinned = start_exchange(envelope, message, None, in_float64)
    if pinned is not None:
        pinned.copy_(rows[:, :HEADER_WORDS], non_blocking=True)
    return torch.where((rows[:, :CHECKED_WORDS] == rows[:1, :CHECKED_WORDS]).all(), rows, math.nan)


def _exchange_in_float32(
    envelope: Envelope, count: Tensor, first: Tensor, second: Tensor, remainder: Tensor
) -> tuple[Tensor, Tensor]:
    """The rows, and the remainder of each one's `first`. The two travel as one number wherever there is float64."""
    width, device, sums = len(first), first.device, envelope.sums(first, False)
    if not sums and envelope.carries(first):
        rows = _gather(envelope, count, first, torch.cat([second, remainder]), False)
        return rows[:, :-width], rows[:, -width:]
    parts = torch.stack([count.expand_as(first), first, second, remainder])
    counts, first, second, remainder = (parts if sums else parts.cpu()).double()
    if sums:
        rows = _add_up(envelope, counts[0], first + remainder, second)[None]
    else:
        message = write_message(torch.from_numpy(envelope.words), counts[:1], first + remainder, second)
        rows = torch.from_numpy(envelope.exchange(message.numpy(), False))
    both = torch.cat([rows, read_moments(rows - rows.float(), width).mean], 1).float().to(device)
    return both[:, :-width], both[:, -width:]


def _add_up(envelope: Envelope, count: Tensor, first: Tensor, second: Tensor) -> Tensor:
    """The one message that merges the group's."""
    addends, has_moments = len(envelope.group.ranks), envelope.header.direction in WITH_MOMENTS
    checksum = header_on_device(envelope, first.device, torch.float64, summed=True)
    if has_moments:
        count, first, second = as_addends(Moments(count, first, second))
    addend = write_message(checksum, count.reshape(1), first, second)
    total, pinned = start_exchange(envelope, addend, None, in_float64=False, summed=True)
    if pinned is not None:
        pinned.copy_(total[None, :HEADER_WORDS], non_blocking=True)
    agreed = (total[:CHECKED_WORDS] == addends * checksum[:CHECKED_WORDS]).all()
    if has_moments:
        count, means, m2 = from_total(read_moments(total[None], len(first)), addends)
        total = write_message(checksum, count, means[0], m2[0])
    return torch.where(agreed, total, math.nan)
