"""A step in the extension, for CPU tensors: its passes and its reducer run in one call each way."""

from __future__ import annotations

from collections.abc import Sequence
from functools import cached_property, partial
from typing import Any, final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._native import extension
from ..._sync.group import Envelope
from ..common.activation import Activation
from ..common.inputs import STATISTICS_ROWS, Gradients, Inputs, Statistics
from ..common.layout import Dense, dtype_code, holds_its_values
from ..common.padding import Padding, in_memory_order
from .base import Kept, Step


@final
class NativeStep(Step):
    """For inputs like these, whose parameters and buffers are plain vectors.

    It keeps to few of torch's operators: after a convolution, fetching the code of one takes as long as a small pass.
    """

    kernel_set = "native"

    def __init__(self, inputs: Inputs) -> None:
        x, weight, bias = inputs[:3]
        mean, var = (None, None) if inputs.running is None else inputs.running[:2]
        self._dense = Dense(x)
        self._layout = (*self._dense.sizes, *map(dtype_code, (x, weight, bias, mean, var)))
        self._statistics_bytes = STATISTICS_ROWS * x.shape[1] * 8
        self._in_float64 = x.dtype == torch.float64
        self._usual_pair = self._dense.fits_input and (extension.signature(x, x) or b"")
        # A tensor is made most quickly after another, and a saved weight may have changed its dtype.
        self._like_weight, self._like_bias = (
            torch.empty(0 if vector is None else x.shape[1], dtype=getattr(vector, "dtype", None), device="cpu")
            for vector in (weight, bias)
        )

    def forward(self, envelope: Envelope, inputs: Inputs, normalizes: bool = True) -> tuple[Tensor | None, Kept]:
        x, weight, bias, residual, mask, activation, running, eps, _ = inputs
        if not self._dense.fits_input:
            [x] = self._dense.arrange(x)
        y = output = None
        if normalizes:
            y = torch.empty_like(x)
            output = y, bias, self._arranged(residual), activation
        statistics, peers = bytearray(self._statistics_bytes), self._peers(envelope)
        mask = mask if mask is None else _dense_mask(mask)
        extension.forward(self._layout, _threads(), x, mask, statistics, peers, weight, running, eps, output)
        return y, statistics

    def normalize(self, inputs: Inputs, statistics: Kept) -> Tensor:
        x, _, bias, residual, mask, activation = inputs[:6]
        [x] = self._dense.arrange(x)
        y = torch.empty_like(x)
        mask = mask if mask is None else _dense_mask(mask)
        output = y, bias, self._arranged(residual), activation
        extension.normalize(self._layout, _threads(), x, mask, statistics, output)
        return y

    def backward(
        self,
        envelope: Envelope | None,
        inputs: Inputs,
        statistics: Kept,
        y: Tensor | None,
        dy: Tensor,
        needs: Sequence[bool],
    ) -> Gradients:
        x, _, bias, residual, mask, activation, _, _, _ = inputs
        given = dy
        if extension.signature(dy, x) != self._usual_pair:
            dy, x = self._dense.arrange(dy, x)  # x too, as a saved-tensor hook may have changed it
        mask = mask if mask is None else _dense_mask(mask)
        dz = dx = peers = output = None
        if activation is not None:
            dz = torch.empty_like(x) if dy is given else dy  # a copy is ours to overwrite
            output = self._arranged(y), bias, self._arranged(residual), activation
        if envelope is not None:
            dx, peers = torch.empty_like(x) if dz is None or needs[3] else dz, self._peers(envelope)
        dweight = torch.empty_like(self._like_weight) if needs[1] else None
        dbias = torch.empty_like(self._like_bias) if needs[2] else None
        extension.backward(self._layout, _threads(), x, mask, statistics, peers, output, dy, dz, dx, dweight, dbias)
        return dx, dweight, dbias, (dy if dz is None else dz) if needs[3] else None

    def as_rows(self, statistics: Kept) -> Tensor:
        return torch.frombuffer(statistics, dtype=torch.float64).view(STATISTICS_ROWS, -1)

    def copy_of_bias(self, bias: Tensor) -> Tensor:
        copy = torch.empty_like(self._like_bias)
        extension.copy_bias(self._layout, bias, copy)
        return copy

    def activate(self, z: Tensor, activation: Activation, in_place: bool) -> Tensor:
        y = z if in_place else torch.empty_like(z)
        extension.normalize(self._layout, _threads(), z, None, self._unit_statistics, (y, None, None, activation))
        return y

    @cached_property
    def _unit_statistics(self) -> bytearray:
        rows = Statistics(counts=0, mean=0, invstd=1, scale=1, mean_remainder=0)  # type: ignore[arg-type]
        return bytearray(np.repeat(np.array(rows, np.float64), self._dense.sizes[1]))

    def differs(self, inputs: Inputs, statistics: Kept, z: Tensor) -> bool:
        x, _, bias, residual, mask = inputs[:5]
        if extension.signature(z, x) != self._usual_pair:
            z, x = self._dense.arrange(z.detach(), x)
        mask = mask if mask is None else _dense_mask(mask)
        output = z, bias, self._arranged(residual), None
        return extension.differs(self._layout, _threads(), x, mask, statistics, output)

    def checksum(self, y: Tensor) -> int:
        if extension.signature(y, y) != self._usual_pair:
            [y] = self._dense.arrange(y.detach())
        return extension.checksum(self._layout, _threads(), y, None)

    def checksum_within(self, padded: Tensor, padding: Padding) -> int | Tensor:
        sides = in_memory_order(padding, self._dense.channels_last)
        if sides is None:
            return super().checksum_within(padded, padding)
        return extension.checksum(self._layout, _threads(), padded, sides)

    def pad(self, y: Tensor, padding: Padding) -> Tensor:
        sides = in_memory_order(padding, self._dense.channels_last)
        if sides is None:
            return super().pad(y, padding)
        padded = y.new_empty_strided([*map(sum, padding.sides)], padding.strides)
        extension.pad(self._layout, _threads(), y, padded, sides)
        return padded

    def _arranged(self, tensor: Tensor | None) -> Tensor | None:
        return None if tensor is None else self._dense.arrange(tensor)[0]

    def _peers(self, envelope: Envelope) -> Any:
        group = envelope.group
        return None if group.alone else (envelope.prefix, group.shortcut, partial(self._exchange, envelope))

    def _exchange(self, envelope: Envelope, message: bytearray) -> NDArray[np.float64]:
        return np.ascontiguousarray(envelope.exchange(np.frombuffer(message), self._in_float64), np.float64)


_threads = torch.get_num_threads


def _dense_mask(mask: Tensor) -> Tensor:
    if holds_its_values(mask):
        return mask.contiguous()
    return torch.empty(mask.shape, dtype=torch.bool, device=mask.device).copy_(mask)
