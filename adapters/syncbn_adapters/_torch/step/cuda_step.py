"""A step in our CUDA kernels: sum, merge and apply, as three launches each way with one argument."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from ctypes import addressof, byref, c_void_p
from typing import Any, NamedTuple

import torch
from torch import Tensor

from syncbn_core import GradientSums
from syncbn_core.backward import GradientFactors
from syncbn_core.message import message_length
from syncbn_core.moments import CentredSums
from syncbn_core.summed import checksum_of

from ..._sync.group import Envelope
from ..common import compat
from ..common.activation import Activation
from ..common.inputs import STATISTICS_ROWS, Gradients, Inputs, Statistics, replaced
from ..common.layout import DTYPE_CODES, Dense, Sizes, dense_mask, dtype_code, reshaped, working_dtype
from .base import Kept, Step
from .cuda.grid import THREADS, WIDEST_LOAD, partial_sums_bytes, share_out
from .cuda.kernels import ARRIVALS_BYTES, Call, HeaderWords, Kernel, Kind, Module, common_module, driver, scratches
from .reducers.core import Reduced
from .reducers.device_exchange import start_exchange

_MOST_MERGED_IN_ONE_BLOCK = 4096  # channels of all ranks; by estimate, a T4's float64 units take 35 us for so many
_SIZES_KEPT = 16  # grids; a head that a detector's levels share has five in a step

FindPasses = Callable[[int, Kind], "Module | None"]


class _Passes(NamedTuple):
    """Of one kind, on the grid for one size."""

    template: Any  # the fields of a `Call` that never change
    work_bytes: int
    sum_forward: Kernel
    apply_forward: Kernel
    sum_backward: Kernel
    apply_backward: Kernel


class _NoPasses(Exception):
    pass


class _Merge(NamedTuple):
    exchanging: Kernel  # as one block, which can use the mailbox
    spread: Kernel


class CudaStep(Step):
    """For inputs like these, whose parameters and buffers are plain vectors.

    Its statistics have one more row, with the bias. A call for which `find_passes` has no kernels takes torch's passes.
    """

    def __init__(self, inputs: Inputs, find_passes: FindPasses) -> None:
        x, weight, bias = inputs[:3]
        super().__init__(x.device, x.dtype)
        self.kernel_set, self.dense = "native", Dense(x)
        self._find_passes, self._device = find_passes, x.get_device()
        self._dtype, self._real = x.dtype, working_dtype(x)
        width = x.shape[1]
        self._width, self._weight_dtype, self._bias_dtype = width, *(getattr(v, "dtype", None) for v in (weight, bias))
        self._message_bytes = 8 * message_length(width)
        mean, var = (None, None) if inputs.running is None else inputs.running[:2]
        self._template = Call(
            channels=width,
            bytes=self._message_bytes,
            real_dtype=DTYPE_CODES[self._real],
            weight_dtype=dtype_code(weight),
            bias_dtype=dtype_code(bias),
            mean_dtype=dtype_code(mean),
            var_dtype=dtype_code(var),
        )
        self._passes_for = functools.lru_cache(_SIZES_KEPT)(self._load_passes)
        self._module, self._blocks = common_module(self._device), -(-width // THREADS)
        self._merge_forward, self._merge_backward = (
            _Merge(self._module.kernel(name, 1), self._module.kernel(name, self._blocks))
            for name in ("merge_forward", "merge_backward")
        )
        self._gather, self._launch = self._module.kernel("gather", 1), driver().cuLaunchKernel
        self._current_device, self._current_stream, self._is_capturing = compat.cuda_getters()
        self._processors = torch.cuda.get_device_properties(self._device).multi_processor_count

    def _load_passes(self, sizes: Sizes, activation: Activation | None, has_extras: bool, is_aligned: bool) -> _Passes:
        if sizes[1] != self._width:
            raise reshaped(f"it has {sizes[1]} channels in place of {self._width}")
        sizes = sizes if all(sizes) else (0, self._width, 1)
        grid = share_out(sizes, self._dtype.itemsize, is_aligned, self._processors)
        kind = Kind(self._dtype, grid.channels_last, grid.pack, activation and activation.name, has_extras)
        if (module := self._find_passes(self._device, kind)) is None:
            raise _NoPasses  # which is not cached, since a capture may be the only obstacle
        template = Call.from_buffer_copy(self._template)
        template.outer, _, template.inner = sizes
        template.tiles, template.lanes, template.slope = grid.tiles, grid.lanes, activation.slope if activation else 0
        summing, applying = grid.tiles * grid.summing_parts, grid.tiles * grid.applying_parts
        kernels = map(module.kernel, _Passes._fields[2:], [summing, applying] * 2)
        return _Passes(template, partial_sums_bytes(grid, self._real.itemsize), *kernels)

    # ---- All three parts at once

    def forward(self, envelope: Envelope, inputs: Inputs, normalizes: bool = True) -> tuple[Tensor | None, Kept]:
        passes, call, (x, *_kept) = self._begin(inputs, inputs.residual)
        if passes is None:
            return super().forward(envelope, inputs, normalizes)
        y = torch.empty_like(x) if normalizes else None
        call.result = y if y is None else y.data_ptr()
        statistics = self._set_vectors(call, inputs)
        last = passes.apply_forward if normalizes else None
        self._run(call, envelope, passes.sum_forward, self._merge_forward, last, passes.work_bytes)
        return y, statistics

    def backward(
        self,
        envelope: Envelope | None,
        inputs: Inputs,
        statistics: Kept,
        y: Tensor | None,
        dy: Tensor,
        needs: Sequence[bool],
    ) -> Gradients:
        passes, call, (x, dy, *_kept) = self._begin(inputs, inputs.residual if y is None else y, dy)
        if passes is None:
            return super().backward(envelope, inputs, statistics, y, dy, needs)
        if y is not None:
            call.y, call.residual = call.residual, None
        dx = dz = dweight = dbias = None
        if envelope is not None:
            call.result = (dx := torch.empty_like(x)).data_ptr()
        if needs[1]:
            call.dweight = (dweight := x.new_empty(self._width, dtype=self._weight_dtype)).data_ptr()
        if needs[2]:
            call.dbias = (dbias := x.new_empty(self._width, dtype=self._bias_dtype)).data_ptr()
        if needs[3] and inputs.activation is not None:
            call.dz = (dz := torch.empty_like(x)).data_ptr()
        call.statistics = statistics.data_ptr()
        last = None if dx is None and dz is None else passes.apply_backward
        self._run(call, envelope, passes.sum_backward, self._merge_backward, last, passes.work_bytes)
        return dx, dweight, dbias, dy if needs[3] and dz is None else dz

    # ---- One part alone

    def merge(self, envelope: Envelope, inputs: Inputs, own: CentredSums) -> Kept:
        count, *sums = own
        call, vectors = Call.from_buffer_copy(self._template), [vector.contiguous() for vector in sums]
        call.first, call.second, call.third = (vector.data_ptr() for vector in vectors)
        if isinstance(count, Tensor):
            call.count = count.data_ptr()
        else:
            call.outer, call.inner = int(count), 1
        statistics = self._set_vectors(call, inputs)
        self._run(call, envelope, self._module.kernel("pack_forward", self._blocks), self._merge_forward, None)
        return statistics

    def merge_gradients(
        self, envelope: Envelope | None, inputs: Inputs, rows: Tensor, own: GradientSums, needs: Sequence[bool]
    ) -> Reduced:
        call, tensors = Call.from_buffer_copy(self._template), [tensor.contiguous() for tensor in (rows, *own)]
        factors = rows.new_empty((2, self._width))
        dweight = rows.new_empty(self._width, dtype=self._weight_dtype) if needs[1] else None
        dbias = rows.new_empty(self._width, dtype=self._bias_dtype) if needs[2] else None
        call.statistics, call.first, call.second, call.merged, call.dweight, call.dbias = (
            tensor if tensor is None else tensor.data_ptr() for tensor in (*tensors, factors, dweight, dbias)
        )
        self._run(call, envelope, self._module.kernel("pack_backward", self._blocks), self._merge_backward, None)
        scale = Statistics(*rows.unbind()).scale
        return None if envelope is None else GradientFactors(scale, *factors.unbind()), dweight, dbias

    def apply(self, inputs: Inputs, statistics: Kept) -> Tensor:
        y = self.apply_in_one_launch(inputs, statistics)
        if y is not None:
            return y
        bias = None if inputs.bias is None else statistics[STATISTICS_ROWS]
        return super().apply(replaced(inputs, bias=bias), statistics)

    def apply_in_one_launch(
        self, inputs: Inputs, statistics: Kept | None, rounds_each: bool = False, in_place: bool = False
    ) -> Tensor | None:
        """None if there is no kernel for it. Without statistics it applies only the activation."""
        passes, call, (x, *_kept) = self._begin(inputs, inputs.residual)
        if passes is None or (in_place and x is not inputs.x):
            return None
        y = x if in_place else torch.empty_like(x)
        call.result, call.rounds_each = y.data_ptr(), rounds_each
        call.statistics = None if statistics is None else statistics.data_ptr()
        self._module.launch(passes.apply_forward, call)
        return y

    def as_rows(self, statistics: Kept) -> Tensor:
        rows: Tensor = statistics[:STATISTICS_ROWS]
        return rows

    def bias_as_it_was(self, bias: Tensor) -> Kept:
        return bias  # for its dtype; the statistics have its values

    # ---- The argument, and its launches

    def _begin(self, inputs: Inputs, extra: Tensor | None, dy: Any = None) -> tuple[_Passes | None, Any, list[Any]]:
        """The kernels for a call, a `Call` that has its tensors, and those in dense form, to keep until it runs."""
        x, mask = inputs.x, inputs.mask if inputs.mask is None else dense_mask(inputs.mask)
        if (sizes := self.dense.sizes_of(x, dy, extra)) is None:
            sizes, (x, dy, extra) = self.dense.arrange(x, dy, extra)
        of_x, of_dy = x.data_ptr(), 0 if dy is None else dy.data_ptr()
        of_extra, of_mask = 0 if extra is None else extra.data_ptr(), 0 if mask is None else mask.data_ptr()
        is_aligned = (of_x | of_dy | of_extra | of_mask) % WIDEST_LOAD == 0
        try:
            passes = self._passes_for(sizes, inputs.activation, extra is not None or mask is not None, is_aligned)
        except _NoPasses:
            self.kernel_set = "portable"
            return None, None, [x, dy]
        call = Call.from_buffer_copy(passes.template)
        call.x, call.dy, call.residual, call.mask = of_x, of_dy, of_extra, of_mask
        return passes, call, [x, dy, extra, mask]

    def _set_vectors(self, call: Any, inputs: Inputs) -> Tensor:
        """Those of a forward's merge. Returns the statistics that it will fill."""
        x, weight, bias, _, _, _, running, eps, _, values_seen = inputs
        statistics = x.new_empty((STATISTICS_ROWS + 1, self._width), dtype=self._real)
        call.statistics, call.eps = statistics.data_ptr(), eps
        call.weight = weight if weight is None else weight.data_ptr()
        call.bias = bias if bias is None else bias.data_ptr()
        if values_seen is not None:
            call.values_seen = values_seen.data_ptr()
        if running is not None:
            mean, var, counter, momentum = running
            call.running_mean, call.running_var = mean.data_ptr(), var.data_ptr()
            call.counter = counter if counter is None else counter.data_ptr()
            call.momentum = -1 if momentum is None else momentum
        return statistics

    def _run(
        self,
        call: Any,
        envelope: Envelope | None,
        first: Kernel,
        merge: _Merge,
        last: Kernel | None,
        work_bytes: int = 0,
    ) -> None:
        """Without an envelope there is nothing to merge."""
        device, message_bytes = self._device, self._message_bytes
        if self._current_device() != device:
            with torch.cuda.device(device):
                return self._run(call, envelope, first, merge, last, work_bytes)
        stream, is_captured = self._current_stream(device), self._is_capturing()
        sent = None if envelope is None or envelope.group.alone else envelope
        call.ranks = ranks = 1 if sent is None else len(sent.group.ranks)

        # After the counters, the scratch memory has the message, what is merged, the rows, and room to work in.
        work_at = ARRIVALS_BYTES + (2 + ranks) * message_bytes
        nbytes, scratch = work_at + max(work_bytes, 8 * ranks * self._blocks), scratches.by_stream.get((device, stream))
        if scratch is None or scratch.nbytes < nbytes or is_captured:
            scratch = scratches.at_least(nbytes, device, stream, is_captured)
        call.arrivals, call.work = scratch.address, scratch.address + work_at
        call.message = message = scratch.address + ARRIVALS_BYTES
        call.merged = call.merged or message + message_bytes
        call.rows = message if sent is None else message + 2 * message_bytes

        mailbox: Any = sent and sent.group.mailbox
        if mailbox is not None and mailbox.index != device:  # `_send` copies the message to its device
            mailbox = None
        if sent is not None:
            is_summed = mailbox is None and sent.sums(scratch.memory, self._dtype == torch.float64)
            call.header = HeaderWords.from_buffer_copy(checksum_of(sent.prefix) if is_summed else sent.prefix)
            call.addends = ranks * is_summed

        rest = c_void_p(stream), byref(c_void_p(addressof(call))), None
        if status := self._launch(*first, *rest):
            self._module.launch_again(status, (*first, *rest))
        merging = None if envelope is None else merge.spread
        if mailbox is not None:
            is_narrow = self._blocks == 1 or ranks * self._width <= _MOST_MERGED_IN_ONE_BLOCK
            waiting, merging = (merge.exchanging, None) if is_narrow else (self._gather, merging)
            mailbox.launch_agreed(sent, call, (*waiting, *rest), stream, is_captured)
        elif sent is not None:
            _rows = self._send(sent, call, scratch.memory)  # which must live until the merge has been launched
        for kernel in (merging, last):
            if kernel is not None and (status := self._launch(*kernel, *rest)):
                self._module.launch_again(status, (*kernel, *rest))

    def _send(self, envelope: Envelope, call: Any, scratch: Tensor) -> Tensor:
        """By whichever way the group has. The `call` is told where the rows have come."""
        length = self._message_bytes // 8
        sizes = ARRIVALS_BYTES // 8, length, length, call.ranks * length
        _, message, _, room = scratch[: sum(sizes)].split_with_sizes(sizes)
        rows, pinned = self._exchange(envelope, message, room, self._dtype == torch.float64, bool(call.addends))
        rows = rows.contiguous()
        call.rows, call.ranks = rows.data_ptr(), rows.numel() // length
        call.pinned_headers = pinned if pinned is None else pinned.data_ptr()
        return rows

    def _exchange(self, *arguments: Any) -> tuple[Tensor, Tensor | None]:
        return start_exchange(*arguments)
