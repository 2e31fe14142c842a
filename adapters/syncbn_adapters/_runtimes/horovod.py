"""Horovod as a runtime."""

from __future__ import annotations

import ctypes
import os
import socket
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from syncbn_core import SyncError
from syncbn_core.arrays import Array
from syncbn_core.collective import Collective, Runtime, UnequalSizes, UsersGroup, Wait, World
from syncbn_core.require import require
from syncbn_core.scope import Ranks

from .shutdown import call_before, leave

# Not horovod.torch, which imports without an error when its extension was not built.
hvd = require(
    "horovod.torch.mpi_ops",
    "Install torch, then `HOROVOD_WITH_PYTORCH=1 pip install --no-build-isolation horovod`. Current torch needs a "
    "compiler flag for that, and conda-forge has a prebuilt: see docs/horovod.md in syncbn's repository.",
)
_library = hvd._basics.MPI_LIB_CTYPES

# Unnamed calls are numbered along with DistributedOptimizer's, which differ between ranks with unused parameters.
# One name for all layers lets ranks in different layers meet and be told so; different names would hang.
_NAME = "syncbn"
_LENGTH_BYTES = 8


class PeerLost(SyncError, hvd.HorovodInternalError):  # type: ignore[misc, name-defined]
    """A peer left shared memory. It is Horovod's own error too, so that an elastic loop recovers from it."""


def _members(process_set: Any) -> Ranks:
    """The ranks that this object's id stands for now. Ids are reused after a removal or a reset."""
    ranks = (ctypes.c_int * max(_library.horovod_process_set_size(process_set.process_set_id), 0))()
    _library.horovod_process_set_ranks(process_set.process_set_id, ranks)
    return tuple(ranks)


def _registered_sets() -> dict[Ranks, Any]:
    try:
        ranks_by_id = hvd._basics._get_process_set_ids_and_ranks()
    except (ValueError, RuntimeError) as error:  # how this call says that a peer's failure has stopped Horovod
        raise hvd.HorovodInternalError(f"Horovod has been shut down, as when a rank fails ({error})") from error
    found = {}
    for number, ranks in ranks_by_id.items():
        found[tuple(ranks)] = hvd.ProcessSet(ranks)
        found[tuple(ranks)].process_set_id = number
    return found


def _registered_set(ranks: Ranks) -> Any:
    process_set = _registered_sets().get(ranks)
    if process_set is None:
        raise ValueError(
            f"this job has no process set of ranks {list(ranks)}. Register it with hvd.init(process_sets=...) or "
            "hvd.add_process_set(), again after an elastic reset, or choose a group with convert(model, scope=...)"
        )
    return process_set


def _finish(handle: int, wait: Wait) -> Array:
    wait.until(lambda: hvd.poll(handle))
    return hvd.synchronize(handle).numpy()


class _Channel(Collective):
    def __init__(self, ranks: Ranks | None, size: int) -> None:
        self._ranks = ranks
        self._size = size
        self._set = hvd.global_process_set if ranks is None else _registered_set(ranks)

    def _current_set(self) -> Any:
        if self._ranks is not None and _members(self._set) != self._ranks:
            self._set = _registered_set(self._ranks)
        return self._set

    def allgather(self, vector: Array, wait: Wait) -> Array:
        message = vector.view(np.uint8)
        return np.stack(self.allgather_parts(message, [len(message)] * self._size, wait)).view(vector.dtype)

    def allgather_parts(self, part: Array, lengths: Sequence[int], wait: Wait) -> Sequence[Array]:
        # Horovod joins vectors of any lengths without a word, so each one states its own.
        frame = np.concatenate((np.array([len(part)], "<i8").view(np.uint8), part))
        with torch.inference_mode(False):  # Horovod's thread resizes the output, which an inference tensor forbids
            parts = _unframe(_finish(hvd.allgather_async(torch.from_numpy(frame), _NAME, self._current_set()), wait))
        if (sizes := list(map(len, parts))) != list(lengths):
            raise UnequalSizes(sizes, [found.tobytes() for found in parts])
        return parts

    def can_sum(self, like: Array, wait: Callable[[], Wait]) -> bool:
        return isinstance(like, np.ndarray)

    def allreduce(self, vector: Array, wait: Wait) -> Array:
        with torch.inference_mode(False):
            total = torch.from_numpy(vector)
            try:
                return _finish(
                    hvd.allreduce_async_(total, name=_NAME, op=hvd.Sum, process_set=self._current_set()), wait
                )
            except hvd.HorovodInternalError as error:
                if "tensor shapes" in str(error):  # its coordinator tells every rank, and goes on
                    raise UnequalSizes([], []) from None
                raise


def _unframe(joined: Array) -> list[Array]:
    parts = []
    while len(joined):
        end = _LENGTH_BYTES + int.from_bytes(joined[:_LENGTH_BYTES].tobytes(), "little")
        parts.append(joined[_LENGTH_BYTES:end])
        joined = joined[end:]
    return parts


class _World(World):
    lost_error = PeerLost

    def __init__(self) -> None:
        super().__init__(hvd.rank(), hvd.size())
        host = os.environ.get("HOROVOD_HOSTNAME") or socket.gethostname()
        self._hint = f"{hvd.local_rank()} {hvd.local_size()} {hvd.cross_rank()} {host[:80]}"

    def node_hint(self) -> str:
        return self._hint

    def name_nodes(self, hints: Sequence[str]) -> Sequence[str]:
        fields = [hint.split(" ", 3) for hint in hints]
        hosts = [host for *_, host in fields]
        places = [(int(local_rank), int(local_size), int(cross)) for local_rank, local_size, cross, _ in fields]
        ranks_on = Counter(hosts)
        # Horovod's numbers place a rank only among the whole job, and only if the launcher fills nodes in one order.
        if len(hints) < self.size or all(ranks_on[host] == size for host, (_, size, _) in zip(hosts, places)):
            return hosts
        # Nodes share a host name. A cross rank counts only the nodes that are large enough to have that local rank.
        nodes = sorted((cross, size) for local_rank, size, cross in places if local_rank == 0)
        return [f"node {[node for node, size in nodes if size > local_rank][cross]}" for local_rank, _, cross in places]

    def connect(self, given: UsersGroup | None, device: Any, wait: Wait) -> Collective:
        return _Channel(None, self.size) if given is None else _Channel(given.ranks, len(given.ranks))

    def split(self, groups: Sequence[Ranks], device: Any, timeout: float) -> Collective | None:
        registered = _registered_sets()
        missing = [ranks for ranks in groups if len(ranks) > 1 and ranks not in registered]
        # With any extra set, a killed rank aborts the survivors of an elastic job.
        if missing and os.environ.get("HOROVOD_ELASTIC") == "1":
            return None
        for ranks in missing:
            try:
                hvd.add_process_set(list(ranks))
            except ValueError as error:
                if "HOROVOD_DYNAMIC_PROCESS_SETS" in str(error):  # the user has not enabled them
                    return None
                raise
        mine = next(ranks for ranks in groups if self.rank in ranks)
        return _Channel(mine if len(mine) > 1 else None, len(mine))  # set-up drops the channel of a group of one


class Horovod(Runtime):
    name = "horovod"
    init_call = "hvd.init()"

    def __init__(self) -> None:
        self._world: _World | None = None
        self._users_sets: dict[Ranks, Any] = {}
        # An elastic reset may end with the same rank and size, but on other nodes and with other peers.
        call_before(_library, "horovod_shutdown", self._forget)

    def _forget(self) -> None:
        leave(self._world)
        self._world = None

    def world(self) -> _World | None:
        if self._world is None and hvd.is_initialized():
            self._world = _World()
        return self._world

    def describe(self, process_group: Any) -> UsersGroup | None:
        if process_group is hvd.global_process_set:
            return None
        if not isinstance(process_group, hvd.ProcessSet) or not process_group.ranks:
            raise TypeError(
                f"process_group={process_group!r} is not a Horovod ProcessSet with ranks; "
                "pass the result of hvd.add_process_set(), or use scope="
            )
        ranks = tuple(process_group.ranks)
        self._users_sets[ranks] = process_group
        return UsersGroup(ranks)

    def process_group_of(self, given: UsersGroup) -> Any:
        if not hvd.is_initialized():
            return None
        handle = self._users_sets.get(given.ranks)
        is_live = handle is not None and handle.process_set_id is not None and _members(handle) == given.ranks
        return handle if is_live else _registered_sets().get(given.ranks)
