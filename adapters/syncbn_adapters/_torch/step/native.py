"""A step in the extension, for CPU tensors: its passes and its reducer run in one call each way."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any, final

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from ..._native import extension
from ..._sync.group import Envelope
from ..common.inputs import STATISTICS_ROWS, Gradients, Inputs
from ..common.layout import Dense, dense_mask, dtype_code
from .base import Kept, Step


@final
class NativeStep(Step):
    """For inputs like these, whose parameters and buffers are plain vectors.

    It keeps to few of torch's operators: after a convolution, fetching the code of one takes as long as a small pass.
    """

    def __init__(self, inputs: Inputs) -> None:
        x, weight, bias = inputs[:3]
        mean, var = (None, None) if inputs.running is None else inputs.running[:2]
        super().__init__(x.device, x.dtype)
        self.kernel_set, self.dense, self.width = "native", Dense(x), x.shape[1]
        self.dtypes = tuple(map(dtype_code, (x, weight, bias, mean, var)))  # which follow the sizes in a spec
        self._statistics_bytes = STATISTICS_ROWS * x.shape[1] * 8
        self._in_float64 = x.dtype == torch.float64
        # A tensor is made most quickly after another, and a saved weight may have changed its dtype.
        self._like_weight, self._like_bias = (
            torch.empty(0 if vector is None else x.shape[1], dtype=getattr(vector, "dtype", None), device="cpu")
            for vector in (weight, bias)
        )

    def forward(self, envelope: Envelope, inputs: Inputs, normalizes: bool = True) -> tuple[Tensor | None, Kept]:
        x, weight, bias, residual, mask, activation, running, eps, _, values_seen = inputs
        if (sizes := self.dense.sizes_of(x, residual)) is None:
            sizes, (x, residual) = self.dense.arrange(x, residual)
        y = epilogue = None
        if normalizes:
            y = torch.empty_like(x)
            epilogue = y, bias, residual, activation
        statistics, peers = bytearray(self._statistics_bytes), self._peers(envelope)
        mask = mask if mask is None else dense_mask(mask)
        extension.forward(sizes + self.dtypes, _threads(), x, mask, statistics, peers, weight, running, eps, epilogue)
        if mask is not None and values_seen is not None:
            values_seen.add_(mask.sum())
        return y, statistics

    def apply(self, inputs: Inputs, statistics: Kept) -> Tensor:
        x, _, bias, residual, mask, activation = inputs[:6]
        sizes, (x, residual) = self.dense.arrange(x, residual)
        y = torch.empty_like(x)
        mask = mask if mask is None else dense_mask(mask)
        extension.normalize(sizes + self.dtypes, _threads(), x, mask, statistics, (y, bias, residual, activation))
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
        x, _, bias, residual, mask, activation = inputs[:6]
        given = dy
        if (sizes := self.dense.sizes_of(x, dy, y, residual)) is None:  # a saved-tensor hook may have changed any
            sizes, (x, dy, y, residual) = self.dense.arrange(x, dy, y, residual)
        mask = mask if mask is None else dense_mask(mask)
        dz = dx = peers = epilogue = None
        if activation is not None:
            dz = torch.empty_like(x) if dy is given else dy  # a copy is ours to overwrite
            epilogue = y, bias, residual, activation
        if envelope is not None:
            dx, peers = torch.empty_like(x) if dz is None or needs[3] else dz, self._peers(envelope)
        dweight = torch.empty_like(self._like_weight) if needs[1] else None
        dbias = torch.empty_like(self._like_bias) if needs[2] else None
        spec = sizes + self.dtypes
        extension.backward(spec, _threads(), x, mask, statistics, peers, epilogue, dy, dz, dx, dweight, dbias)
        return dx, dweight, dbias, (dy if dz is None else dz) if needs[3] else None

    def as_rows(self, statistics: Kept) -> Tensor:
        if isinstance(statistics, Tensor):
            return statistics
        return torch.frombuffer(statistics, dtype=torch.float64).view(STATISTICS_ROWS, -1)

    def bias_as_it_was(self, bias: Tensor) -> Kept:
        return extension.copy_bias((0, self.width, 0, *self.dtypes), bias)

    def _peers(self, envelope: Envelope) -> Any:
        group = envelope.group
        return None if group.alone else (envelope.prefix, group.shortcut, partial(self._exchange, envelope))

    def _exchange(self, envelope: Envelope, message: bytearray) -> NDArray[np.float64]:
        return np.ascontiguousarray(envelope.exchange(np.frombuffer(message), self._in_float64), np.float64)


_threads = torch.get_num_threads
