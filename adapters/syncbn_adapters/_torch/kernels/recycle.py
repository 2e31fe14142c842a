"""Memory for the native kernels' outputs, kept from one step to the next.

The C library gives a step's activations back to the system when the step ends, and the next step pays a page fault for
every 4 KB of them, which costs more than the kernels do. So we hold on to our outputs' storage, and use it again once
nothing else refers to it.

Little is held that a step does not need anyway. A forward pass that finds no block of its shape lets go of every idle
one, so changing shapes pile nothing up, and evaluation under no_grad lets go of all.
"""

from __future__ import annotations

import sys
import threading
from collections import deque
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

_SMALLEST = 1 << 16  # below this the C library keeps the pages itself
_LARGEST = 1 << 25  # above this they come as huge pages, which are cheap
_MOST_BYTES = 1 << 30

_use_count: Any = getattr(torch._C, "_storage_Use_Count", None)


class _Block:
    __slots__ = ("_address", "_references", "_storage", "_users", "nbytes", "tensor")

    def __init__(self, like: Tensor) -> None:
        with torch.inference_mode(False):
            self.tensor = torch.empty_like(like)
        self.nbytes = like.nbytes
        self._storage = self.tensor.untyped_storage()
        self._address = self._storage.data_ptr()
        self._users = _use_count(self._storage._cdata)
        self._references = sys.getrefcount(self._storage)

    def is_in_use(self) -> bool:
        """Whether a tensor or a Python name outside this block refers to its storage."""
        return _use_count(self._storage._cdata) != self._users or sys.getrefcount(self._storage) != self._references

    def is_intact(self) -> bool:
        """Neither resized, nor moved to shared memory that another process may be reading."""
        return self._storage.data_ptr() == self._address and self._storage.nbytes() == self.nbytes


class _Pool:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._blocks: dict[Hashable, deque[_Block]] = {}
        self.nbytes = 0

    def empty_like(self, x: Tensor, forward: bool) -> Tensor:
        """As `torch.empty_like`, for a dense `x`."""
        # A dispatch mode, such as selective checkpointing, expects the same operations each time.
        watched = type(x) is not Tensor or torch._C._len_torch_dispatch_stack()
        if watched or _use_count is None or not _SMALLEST <= x.nbytes <= _LARGEST:
            return torch.empty_like(x)
        key = (x.shape, x.stride(), x.dtype)
        with self._lock:
            blocks = self._blocks.get(key)
            if blocks is not None:
                for _ in range(len(blocks)):
                    blocks.rotate(-1)  # the one that was given out longest ago is the likeliest to be back
                    block = blocks[-1]
                    if not block.is_in_use() and block.is_intact():
                        return block.tensor.data  # a new tensor, with a version counter of its own
            if forward:
                self._drop_idle()
            if self.nbytes + x.nbytes > _MOST_BYTES:
                return torch.empty_like(x)
            block = _Block(x)
            self._blocks.setdefault(key, deque()).append(block)
            self.nbytes += block.nbytes
            return block.tensor.data

    def _drop_idle(self) -> None:
        in_use = {key: deque(filter(_Block.is_in_use, blocks)) for key, blocks in self._blocks.items()}
        self._blocks = {key: blocks for key, blocks in in_use.items() if blocks}
        self.nbytes = sum(block.nbytes for blocks in self._blocks.values() for block in blocks)

    def release(self) -> None:
        if self.nbytes:
            with self._lock:
                self._blocks, self.nbytes = {}, 0


pool = _Pool()
