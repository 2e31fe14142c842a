"""The reducer for CUDA: what `device` does in some fifty launches, in two each way and with one buffer."""

from __future__ import annotations

import torch
from torch import Tensor

from syncbn_core import GradientSums
from syncbn_core.backward import GradientFactors
from syncbn_core.message import VECTORS, message_length

from ...._sync.group import Envelope
from ...common.inputs import STATISTICS_ROWS, Inputs, Statistics
from ...common.layout import DTYPE_CODES, dtype_code, working_dtype
from ..cuda.nvrtc import Launch
from ..passes.portable import PortablePasses
from .core import Reduced
from .device import DeviceReducer
from .device_exchange import header_on_device, start_exchange

_WORD = 8  # bytes
_DOUBLE = DTYPE_CODES[torch.float64]
_MOST_WORDS_KEPT = 8192  # the statistics last until backward, and so does a buffer that they share
_NO_VECTOR = (0, 0)


class CudaReducer(DeviceReducer):
    """For input like `x`, and parameters and buffers that are plain vectors. The kernels are in channels.cu."""

    def __init__(self, x: Tensor, launch: Launch) -> None:
        super().__init__(x.dtype)
        self._launch = launch
        self._width = x.shape[1]
        self._length = message_length(self._width)
        self._device = x.device
        self._dtype = working_dtype(x)
        self._code = DTYPE_CODES[self._dtype]

    def reduce_moments(self, envelope: Envelope, passes: PortablePasses, inputs: Inputs) -> Tensor:
        x, weight, _, _, mask, _, running, eps, _ = inputs
        width, kernel = self._width, passes.moments_kernel
        own_words, partial_words = STATISTICS_ROWS * width, 0 if kernel is None else kernel.partial_words
        sizes = (own_words, self._length, self._room_words(envelope, x), partial_words)
        buffer = x.new_empty(sum(sizes), dtype=torch.float64)
        _, message, room, partials = buffer.split_with_sizes(sizes)
        if sum(sizes) <= _MOST_WORDS_KEPT:
            statistics = buffer.view(self._dtype).as_strided((STATISTICS_ROWS, width), (width, 1))
        else:
            statistics = x.new_empty((STATISTICS_ROWS, width), dtype=self._dtype)

        if kernel is not None:
            first = message.data_ptr() + _WORD * VECTORS
            kernel.start(x, first, partials.data_ptr())
            local = (kernel.count, 0, first, _DOUBLE, first + _WORD * width, _DOUBLE)
        else:
            count, mean, m2 = passes.moments(x, mask)
            counted = (0, count.data_ptr()) if isinstance(count, Tensor) else (count, 0)
            local = (*counted, mean.data_ptr(), dtype_code(mean), m2.data_ptr(), dtype_code(m2))
        rows, gathered = self._send(envelope, message, room, "pack", local)

        scaling = _NO_VECTOR if weight is None else (weight.data_ptr(), DTYPE_CODES[weight.dtype])
        buffers: tuple[float, ...] = (*_NO_VECTOR, *_NO_VECTOR, 0, 0.0, False)
        if running is not None:
            mean, var, counter, momentum = running
            buffers = (
                *(mean.data_ptr(), DTYPE_CODES[mean.dtype], var.data_ptr(), DTYPE_CODES[var.dtype]),
                0 if counter is None else counter.data_ptr(),
                *(momentum or 0.0, momentum is None and counter is not None),
            )
        self._launch("reduce_moments", 1, *gathered, statistics.data_ptr(), self._code, *scaling, *buffers, eps)
        del rows  # only now may its memory be used again
        return statistics

    def reduce_gradients(
        self,
        envelope: Envelope | None,
        local: GradientSums,
        statistics: Statistics,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Reduced:
        width, (sum_dy, sum_centred) = self._width, local
        sizes = (2 * width, self._length, self._room_words(envelope, sum_dy))
        buffer = sum_dy.new_empty(sum(sizes), dtype=torch.float64)
        _, message, room = buffer.split_with_sizes(sizes)

        # Each gradient takes the place of its sum, if their dtypes allow.
        gradients: list[Tensor | None] = []
        outputs: tuple[int, ...] = ()
        for parameter, sums in ((weight, sum_centred), (bias, sum_dy)):
            gradient = None
            if parameter is not None:
                gradient = sums if parameter.dtype is sums.dtype else torch.empty_like(sums, dtype=parameter.dtype)
            gradients.append(gradient)
            outputs += _NO_VECTOR if gradient is None else (gradient.data_ptr(), DTYPE_CODES[gradient.dtype])
        kept = DTYPE_CODES[statistics.invstd.dtype]
        invstd = (statistics.invstd.data_ptr(), kept)
        summed = (sum_dy.data_ptr(), self._code, sum_centred.data_ptr(), self._code)
        fields = (0.0, 0, *summed, *outputs, *invstd, statistics.mean_remainder.data_ptr(), kept)
        rows, gathered = self._send(envelope, message, room, "pack_sums", fields)
        if envelope is None:
            return None, gradients[0], gradients[1]

        count = (statistics.counts.data_ptr(), kept)
        self._launch("reduce_gradients", 1, *gathered, buffer.data_ptr(), self._code, *count, *invstd)
        del rows
        mean_dy, slope = buffer.view(self._dtype).as_strided((2, width), (width, 1)).unbind()
        return GradientFactors(statistics.scale, mean_dy, slope), gradients[0], gradients[1]

    def _room_words(self, envelope: Envelope | None, like: Tensor) -> int:
        """For the gathered rows. A sum needs none, as it takes the message's place."""
        if envelope is None or envelope.group.alone or envelope.sums(like, self._in_float64):
            return 0
        return len(envelope.group.ranks) * self._length

    def _send(
        self, envelope: Envelope | None, message: Tensor, room: Tensor, packer: str, fields: tuple[float, ...]
    ) -> tuple[Tensor, tuple[int, ...]]:
        """Pack and send. Returns the rows, and the fields that describe them to a kernel."""
        header, rows, pinned, addends = 0, message, None, 0
        if envelope is not None and not envelope.group.alone:
            addends = 0 if room.numel() else len(envelope.group.ranks)
            header = header_on_device(envelope, self._device, torch.float64, bool(addends)).data_ptr()
        self._launch(packer, 1, message.data_ptr(), header, self._width, addends, *fields)
        if envelope is not None and header:
            rows, pinned = start_exchange(envelope, message, room, self._in_float64, bool(addends))
            rows = rows.contiguous()
        ranks, address = rows.numel() // self._length, 0 if pinned is None else pinned.data_ptr()
        return rows, (rows.data_ptr(), ranks, self._width, address, addends, header)
