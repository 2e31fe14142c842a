"""What DistributedDataParallel does to running statistics, and what we change in it."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from torch import nn

from ..._replace import replaced_attribute
from .compat import Replacement


class Broadcast(NamedTuple):
    """Before each forward pass, the first of so many ranks overwrites the others' statistics of these layers."""

    ranks: int
    layers: weakref.WeakSet[nn.Module]


_known: weakref.WeakKeyDictionary[nn.Module, Broadcast] = weakref.WeakKeyDictionary()


def broadcast_of(ddp: Any) -> Broadcast | None:
    if not ddp.broadcast_buffers or hasattr(ddp, "buffer_hook"):  # which takes the broadcast's place
        return None
    if ddp not in _known:
        sent = set(map(id, ddp.modules_buffers))
        layers = weakref.WeakSet(module for module in ddp.modules() if id(getattr(module, "running_mean", 0)) in sent)
        _known[ddp] = Broadcast(ddp.process_group.size(), layers)
    return _known[ddp]


class ChangedMethod:
    """One of DDP's. It is torch's own again when its last user has been released, or has died."""

    def __init__(self, replacement: Callable[[], Replacement]) -> None:
        self._replacement, self._change, self._is_changed = replacement, ExitStack(), False
        self._users: dict[int, weakref.ref[object]] = {}

    def hold(self, user: object) -> None:
        key = id(user)
        self._users[key] = weakref.ref(user, lambda _: self._forget(key))  # first, as others may die at any moment
        if not self._is_changed:
            self._is_changed = True
            self._change.enter_context(replaced_attribute(*self._replacement()))

    def release(self, user: object) -> None:
        self._forget(id(user))

    def _forget(self, key: int) -> None:
        self._users.pop(key, None)
        if not self._users:
            self._is_changed = False
            self._change.close()
