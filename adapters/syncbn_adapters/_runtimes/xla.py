"""PyTorch/XLA as a runtime. A rank is a replica, which may be a process or one thread of it.

There is no allreduce: XLA refuses a graph whose allreduces differ in `pin_layout`, and the user's is not known here.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncbn_core.arrays import Array
from syncbn_core.collective import Collective, Runtime, UsersGroup, Wait, World
from syncbn_core.require import require
from syncbn_core.scope import Ranks

torch_xla = require("torch_xla", "Install it with `pip install 'syncbn[xla]'`; its version must match torch's.")
xm, xr, _bindings = torch_xla.core.xla_model, torch_xla.runtime, torch_xla._XLAC

# With a channel, XLA pairs the collectives of graphs that were compiled apart, as those of unequal batches are.
_CHANNEL = 1


class _Channel(Collective):
    def __init__(self, device: torch.device, groups: Sequence[Ranks]) -> None:
        self._device = device
        self._groups = [list(ranks) for ranks in groups]

    def carries(self, tensor: Array, wait: Callable[[], Wait]) -> bool:
        _check_replica(self._device, tensor.device)
        return bool(tensor.device == self._device)

    def allgather_on_device(self, vector: Array, wait: Wait, room: Array | None = None) -> Array:
        # torch_xla orders collectives by adding zero times the first value of each to the next, so an infinity there
        # would turn all later ones to NaN.
        guarded = torch.cat([vector.new_zeros(1), vector])
        rows = xm.all_gather(guarded, groups=self._groups, pin_layout=False, channel_id=_CHANNEL)
        return rows.reshape(-1, len(guarded))[:, 1:]

    def allgather(self, vector: Array, wait: Wait) -> Array:
        # As int32, which every XLA device holds exactly.
        words = np.pad(vector.view(np.uint8), (0, -vector.nbytes % 4)).view(np.int32)
        with _apart_from_the_step(self._device):
            rows = self.allgather_on_device(torch.from_numpy(words).to(self._device), wait)
        return _fetch(rows, wait).numpy().view(np.uint8)[:, : vector.nbytes].copy().view(vector.dtype)


def _check_replica(replica: torch.device, device: torch.device | None) -> None:
    if device is not None and device.type == replica.type and device != replica:
        raise ValueError(
            f"this thread is the replica of {replica}, but the tensor is on {device}; train on torch_xla.device(), "
            "in the thread that torch_xla.launch() started for it"
        )


@contextmanager
def _apart_from_the_step(device: torch.device) -> Iterator[None]:
    """Collectives in this block do not follow the step's pending ones, so reading them runs nothing else."""
    token = _bindings._get_all_reduce_token(str(device))
    _bindings._set_all_reduce_token(str(device), None)
    try:
        yield
    finally:
        _bindings._set_all_reduce_token(str(device), token)


def _fetch(rows: Tensor, wait: Wait) -> Tensor:
    """To the host, keeping the clock: a plain copy would block without a word while a peer is missing."""
    copy: Future[Tensor] = Future()

    def read() -> None:
        try:
            copy.set_result(rows.cpu())
        except Exception as error:
            copy.set_exception(error)

    threading.Thread(target=read, name="syncbn-xla-fetch", daemon=True).start()
    wait.until(copy.done)
    return copy.result()


class _Replica(World):
    carries_device_tensors = True
    uses_shared_memory = False

    def __init__(self, device: torch.device, rank: int, size: int) -> None:
        super().__init__(rank, size)
        self._device = device

    def connect(self, given: UsersGroup | None, device: Any, wait: Wait) -> Collective:
        if given is not None:
            raise ValueError(
                f"the layer was given the process group of ranks {list(given.ranks)}, but XLA has no process groups; "
                "choose its group with convert(model, scope=...)"
            )
        _check_replica(self._device, device)
        return _Channel(self._device, [tuple(range(self.size))])

    def split(self, groups: Sequence[Ranks], device: Any, timeout: float) -> Collective | None:
        # XLA gathers only in groups of one size.
        return _Channel(self._device, groups) if len(set(map(len, groups))) == 1 else None


class _Spmd(_Replica):
    """The program sees the whole batch, and the compiler turns each sum over it into a collective."""

    spans_job = True


class Xla(Runtime):
    name = "xla"
    init_call = 'torch_xla.launch(), or under torchrun init_process_group("xla", init_method="xla://"),'

    def __init__(self) -> None:
        self._spmd = _Spmd(torch.device("xla:0"), 0, 1)
        self._replicas: dict[tuple[torch.device, int], _Replica] = {}

    def world(self) -> World | None:
        if xr.is_spmd():
            return self._spmd
        # A model may be built before the launch, which fails if anything has started the runtime.
        if not _bindings._xla_runtime_is_initialized():
            return None
        size = _bindings._xla_get_replication_devices_count()  # xr.world_size() would keep an early answer for good
        if not size:
            return None
        # By device rather than by thread: autograd's thread for a replica has the same one.
        device = torch_xla.device()
        replica = self._replicas.get((device, size))
        if replica is None:
            replica = self._replicas[device, size] = _Replica(device, xr.global_ordinal(), size)
        return replica
