"""The passes that `fuse` needs beside a step's own: over an output that exists, or that is being made again."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import final

import numpy as np
import torch
from torch import Tensor

from ..._native import extension
from ..common import compat
from ..common.activation import Activation, activate
from ..common.inputs import Inputs, Statistics, replaced
from ..common.layout import dense_mask
from ..common.padding import Padding, in_memory_order
from ..step.base import Kept, Step
from ..step.cuda.kernels import checksum_on_device
from ..step.cuda_step import CudaStep
from ..step.native import NativeStep
from .checksum import checksum

_threads = torch.get_num_threads
_UNIT_STATISTICS = bytearray(
    np.array(Statistics(counts=0, mean=0, invstd=1, scale=1, mean_remainder=0), np.float64)  # type: ignore[arg-type]
)


class OutputPasses:
    """For the outputs of one step, in torch's operations."""

    activates_faster = False  # than torch does

    def __init__(self, step: Step, device: torch.device) -> None:
        self.step = step
        only_stream = 0 if device.type == "cpu" else None  # those of other devices are not known
        self.current_stream: Callable[[], int | None] = lambda: only_stream
        if device.type == "cuda":
            self.current_stream = partial(compat.cuda_getters()[1], device.index)

    @staticmethod
    def of(step: Step, device: torch.device) -> OutputPasses:
        if isinstance(step, NativeStep):
            return _InTheExtension(step, device)
        return (_OnCuda if isinstance(step, CudaStep) else OutputPasses)(step, device)

    def activate(self, z: Tensor, activation: Activation, in_place: bool) -> Tensor:
        return activate(z, *activation, in_place)

    def apply_one_by_one(self, inputs: Inputs, statistics: Kept) -> Tensor:
        """As a program did it: the norm, the sum and the activation, each rounded. After a sum, that is torch's."""
        addend, activation = inputs.residual, inputs.activation
        z = self.step.apply(replaced(inputs, residual=None, activation=None), statistics)
        if addend is None:
            return z if activation is None else self.activate(z, activation, True)
        return z.add_(addend) if activation is None else activate(z.add_(addend), *activation, True)

    def differs(self, inputs: Inputs, statistics: Kept, z: Tensor) -> bool | Tensor:
        """Whether `z` is not the output, with the residual added to that as torch would add it."""
        made, z = self.apply_one_by_one(replaced(inputs, x=inputs.x.detach()), statistics), z.detach()
        return ((made != z) & ((made == made) | (z == z))).any()

    def checksum(self, y: Tensor) -> int | Tensor:
        """Of a tensor with the shape and dtype of an output."""
        return checksum(y)

    def checksum_within(self, padded: Tensor, padding: Padding) -> int | Tensor:
        """That of the tensor inside, if there is nothing but zeros around it."""
        inner, rims = padded.detach(), []
        for axis, sides in enumerate(padding.sides):
            if sides[0] or sides[2]:
                first, inner, last = inner.split(sides, axis)
                rims += [first.any(), last.any()]
        dense = inner.new_empty_strided(inner.shape, padding.inner_strides).copy_(inner)
        return torch.stack(rims).any() ^ self.checksum(dense)

    def pad(self, y: Tensor, padding: Padding) -> Tensor:
        padded = torch.constant_pad_nd(y, padding.pad)
        if padded.stride() == padding.strides:
            return padded
        return padded.new_empty_strided(padded.shape, padding.strides).copy_(padded)


@final
class _InTheExtension(OutputPasses):
    step: NativeStep
    activates_faster = True

    def activate(self, z: Tensor, activation: Activation, in_place: bool) -> Tensor:
        _, [dense] = self.step.dense.arrange(z)
        if dense is not z:
            return super().activate(z, activation, in_place)
        y, as_one_channel = z if in_place else torch.empty_like(z), (1, 1, z.numel(), *self.step.dtypes)
        extension.normalize(as_one_channel, _threads(), z, None, _UNIT_STATISTICS, (y, None, None, activation))
        return y

    def differs(self, inputs: Inputs, statistics: Kept, z: Tensor) -> bool:
        step, (x, _, bias, residual, mask) = self.step, inputs[:5]
        sizes, (x, z, residual) = step.dense.arrange(x, z, residual)
        mask = mask if mask is None else dense_mask(mask)
        return extension.differs(sizes + step.dtypes, _threads(), x, mask, statistics, (z, bias, residual, None))

    def checksum(self, y: Tensor) -> int:
        sizes, [y] = self.step.dense.arrange(y)
        return extension.checksum(sizes + self.step.dtypes, _threads(), y, None)

    def checksum_within(self, padded: Tensor, padding: Padding) -> int | Tensor:
        sides = in_memory_order(padding, self.step.dense.channels_last)
        if sides is None:
            return super().checksum_within(padded, padding)
        return extension.checksum(self._spec_within(padding), _threads(), padded, sides)

    def pad(self, y: Tensor, padding: Padding) -> Tensor:
        sides = in_memory_order(padding, self.step.dense.channels_last)
        if sides is None:
            return super().pad(y, padding)
        padded = y.new_empty_strided([*map(sum, padding.sides)], padding.strides)
        extension.pad(self._spec_within(padding), _threads(), y, padded, sides)
        return padded

    def _spec_within(self, padding: Padding) -> tuple[int, ...]:
        return self.step.dense.sizes_for([length for _, length, _ in padding.sides]) + self.step.dtypes


@final
class _OnCuda(OutputPasses):
    step: CudaStep

    def activate(self, z: Tensor, activation: Activation, in_place: bool) -> Tensor:
        y = self.step.apply_in_one_launch(Inputs(z, None, None, None, None, activation), None, in_place=in_place)
        return super().activate(z, activation, in_place) if y is None else y

    def apply_one_by_one(self, inputs: Inputs, statistics: Kept) -> Tensor:
        activation = inputs.activation
        if inputs.residual is not None and activation is not None and activation.is_curved:  # ours has other bits
            return activate(self.apply_one_by_one(replaced(inputs, activation=None), statistics), *activation, True)
        y = self.step.apply_in_one_launch(inputs, statistics, rounds_each=True)
        return super().apply_one_by_one(inputs, statistics) if y is None else y

    def differs(self, inputs: Inputs, statistics: Kept, z: Tensor) -> Tensor:
        made = self.apply_one_by_one(replaced(inputs, x=inputs.x.detach()), statistics)
        return self.checksum(made) != self.checksum(z)

    def checksum(self, y: Tensor) -> Tensor:
        return checksum_on_device(*self.step.dense.arrange(y.detach())[1])
