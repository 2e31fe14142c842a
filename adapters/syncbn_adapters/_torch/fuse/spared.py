"""Counting the memory that fusing spares, while somebody asks for that."""

from __future__ import annotations

import weakref
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from ..common import compat

counters: list[Spared] = []


class Spared:
    def __init__(self) -> None:
        # By a part of the graph, so that a forward pass which has no backward leaves nothing here.
        self._sizes: weakref.WeakKeyDictionary[object, dict[StorageWeakRef | None, int]] = weakref.WeakKeyDictionary()

    def add(self, keeper: object, saved: Tensor, is_copied: bool = False) -> None:
        """torch would have kept this tensor, or a copy of it, for as long as `keeper` lives."""
        if compat.saved_tensor_hooks(True) is None and compat.current_backward() == compat.NO_BACKWARD:  # no checkpoint
            with compat.without_subclass_overrides():
                memory = saved.untyped_storage()
                self._sizes.setdefault(keeper, {})[None if is_copied else StorageWeakRef(memory)] = memory.nbytes()

    def bytes(self) -> int:
        """Only what is really gone counts: the program or another operator may still hold a tensor."""
        by_memory = {memory or id(sizes): size for sizes in self._sizes.values() for memory, size in sizes.items()}
        return sum(size for memory, size in by_memory.items() if isinstance(memory, int) or memory.expired())


@contextmanager
def counting_spared() -> Iterator[Spared]:
    counters.append(spared := Spared())
    try:
        yield spared
    finally:
        counters.remove(spared)
