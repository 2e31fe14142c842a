"""A step in the extension, for CPU tensors: its passes and its reducer run in one call each way."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._native import extension
from ..._sync.envelope import Envelope
from ..._sync.group import Group
from ..common.activation import Activation
from ..common.inputs import STATISTICS_ROWS, Activated, Gradients, Running
from ..common.layout import Dense, dtype_code, holds_its_values
from .base import Call, Step


@final
class NativeStep(Step):
    """For input like `x`, and parameters and buffers like these, which are plain vectors."""

    kernel_set = "native"

    def __init__(self, x: Tensor, weight: Tensor | None, bias: Tensor | None, running: Running | None) -> None:
        mean, var = (None, None) if running is None else running[:2]
        self._dense = Dense(x)
        self._layout = (*self._dense.sizes, *map(dtype_code, (x, weight, bias, mean, var)))
        self._width = x.shape[1]
        self._in_float64 = x.dtype == torch.float64
        self._weight_dtype, self._bias_dtype = (None if vector is None else vector.dtype for vector in (weight, bias))

    def statistics(
        self,
        group: Group,
        envelope: Envelope,
        x: Tensor,
        mask: Tensor | None,
        weight: Tensor | None,
        running: Running | None,
        eps: float,
    ) -> Tensor:
        [x] = self._dense.arrange(x)
        statistics = x.new_empty((STATISTICS_ROWS, self._width), dtype=torch.float64)
        peers = None if group.alone else (envelope.prefix, group.shortcut, partial(self._exchange, group, envelope))
        mask = mask if mask is None else _dense_mask(mask)
        extension.forward(self._layout, _threads(), x, mask, statistics, peers, weight, running, eps, None)
        return statistics

    def normalize(
        self,
        x: Tensor,
        mask: Tensor | None,
        statistics: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        activation: Activation | None,
    ) -> Tensor:
        [x] = self._dense.arrange(x)
        y = torch.empty_like(x)
        mask = mask if mask is None else _dense_mask(mask)
        residual = residual if residual is None else self._dense.arrange(residual)[0]
        extension.normalize(self._layout, _threads(), x, mask, statistics, (y, bias, residual, activation))
        return y

    def forward(
        self,
        call: Call,
        envelope: Envelope,
        x: Tensor,
        mask: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        running: Running | None,
    ) -> tuple[Tensor, Tensor]:
        if not self._dense.fits_input:
            [x] = self._dense.arrange(x)
        group, y = call.group, torch.empty_like(x)
        statistics = x.new_empty((STATISTICS_ROWS, self._width), dtype=torch.float64)
        peers = None if group.alone else (envelope.prefix, group.shortcut, partial(self._exchange, group, envelope))
        mask = mask if mask is None else _dense_mask(mask)
        output = (y, bias, residual if residual is None else self._dense.arrange(residual)[0], call.activation)
        extension.forward(self._layout, _threads(), x, mask, statistics, peers, weight, running, call.eps, output)
        return y, statistics

    def checksum(self, y: Tensor) -> int:
        return extension.checksum(self._layout, _threads(), y)

    def backward(
        self,
        group: Group,
        envelope: Envelope | None,
        dy: Tensor,
        x: Tensor,
        mask: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        activated: Activated | None,
        statistics: Tensor,
        needs: Sequence[bool],
    ) -> Gradients:
        _, needs_weight, needs_bias, needs_residual = needs[:4]
        dy, x = self._dense.arrange(dy, x)  # x too, as a saved-tensor hook may have changed it
        mask = mask if mask is None else _dense_mask(mask)
        dz = dx = peers = output = None
        if activated is not None:
            y, shift, residual, activation = activated
            y, residual = (kept if kept is None else self._dense.arrange(kept)[0] for kept in (y, residual))
            dz, output = torch.empty_like(x), (y, shift, residual, activation)
        if envelope is not None:
            dx = torch.empty_like(x) if dz is None or needs_residual else dz
            peers = None if group.alone else (envelope.prefix, group.shortcut, partial(self._exchange, group, envelope))
        dweight = x.new_empty(self._width, dtype=self._weight_dtype) if needs_weight else None
        dbias = x.new_empty(self._width, dtype=self._bias_dtype) if needs_bias else None
        extension.backward(self._layout, _threads(), x, mask, statistics, peers, output, dy, dz, dx, dweight, dbias)
        return dx, dweight, dbias, (dy if dz is None else dz) if needs_residual else None

    def _exchange(self, group: Group, envelope: Envelope, message: bytearray) -> NDArray[np.float64]:
        return np.ascontiguousarray(group.exchange(envelope, np.frombuffer(message), self._in_float64), np.float64)


_threads = torch.get_num_threads


def _dense_mask(mask: Tensor) -> Tensor:
    if holds_its_values(mask):
        return mask.contiguous()
    return torch.empty(mask.shape, dtype=torch.bool, device=mask.device).copy_(mask)
