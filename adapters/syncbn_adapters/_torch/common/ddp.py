"""What DistributedDataParallel does to running statistics."""

from __future__ import annotations

import weakref
from typing import Any, NamedTuple

from torch import nn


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
