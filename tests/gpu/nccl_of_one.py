"""Our layer over a real NCCL communicator on a machine with one GPU.

NCCL refuses two ranks on one GPU, and a group of one sends nothing. So this makes a group of one that sends anyway:
every launch and call of a real step happens, but no byte crosses a link.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
import torch.distributed as dist

from syncbn_adapters._runtimes.torch_channel import Channel
from syncbn_adapters._sync.group import Group
from syncbn_adapters._sync.transports.runtime import OverRuntime
from syncbn_adapters._torch.call.plans import Plans
from syncbn_adapters.torch_distributed import SyncBatchNorm
from syncbn_core.settings import read_settings


@functools.cache
def own_nccl_group() -> Any:
    """Every rank must call it."""
    return [dist.new_group([rank], backend="nccl") for rank in range(dist.get_world_size())][dist.get_rank()]


@contextmanager
def layer_over_nccl() -> Iterator[Callable[..., SyncBatchNorm]]:
    channel = Channel(own_nccl_group(), torch.device("cuda", 0))
    group = Group((0,), 0, read_settings(), OverRuntime("torch_distributed", channel))
    with mock.patch.object(Plans, "group", lambda plans, device: group):
        yield functools.partial(SyncBatchNorm, device="cuda")
