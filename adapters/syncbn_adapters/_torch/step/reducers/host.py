"""The reducer for CPU tensors: in NumPy float64, which gives the same bits as the extension."""

from __future__ import annotations

from typing import final

import numpy as np
import torch
from torch import Tensor

from syncbn_core.arrays import Array
from syncbn_core.message import write_message

from ...._sync.group import Envelope
from .core import Reducer


def on_host(tensor: Tensor) -> Array:
    """Always a copy: NumPy would pin the tensor's own storage, which FSDP needs to free."""
    return tensor.detach().to("cpu", torch.float64, copy=True).numpy()


@final
class HostReducer(Reducer):
    def _array(self, tensor: Tensor) -> Array:
        return on_host(tensor)

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(np.asarray(array))

    def _own(self, count: Tensor | int, first: Tensor, second: Tensor) -> tuple[Array, Array, Array]:
        return np.float64(int(count)), on_host(first), on_host(second)

    def _exchange(self, envelope: Envelope, count: Array, first: Array, second: Array) -> Array:
        return envelope.exchange(write_message(envelope.words, [count], first, second), self._in_float64)
