"""torch.distributed as a runtime. What a backend can do is found by trying it once, never from its name."""

from __future__ import annotations

import atexit
import os
import socket
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from syncbn_core.arrays import Array
from syncbn_core.collective import Collective, Runtime, Wait, World
from syncbn_core.scope import Ranks

_SLICE = timedelta(seconds=0.1)
_GRACE = 30  # seconds by which a backend's own time limit follows ours, which explains itself better
_EXIT_PAUSE = 0.1  # seconds
_CPU = torch.device("cpu")
# How torch and its backends say that they lack a call or a device, as opposed to failing at one.
_REFUSALS = (
    "no backend type",
    "not support",
    "no support",
    "unsupported",
    "not implemented",
    "invalid device",
    "could not run",
)

_Start = Callable[[Tensor, Tensor, Any], Any]


def _start_flat(rows: Tensor, vector: Tensor, group: Any) -> Any:
    gather = getattr(dist, "all_gather_single", None) or dist.all_gather_into_tensor
    return gather(rows.view(-1), vector, group=group, async_op=vector.is_cpu)


def _start_list(rows: Tensor, vector: Tensor, group: Any) -> Any:
    return dist.all_gather(list(rows.unbind()), vector, group=group, async_op=vector.is_cpu)


def _is_refusal(error: Exception) -> bool:
    return isinstance(error, NotImplementedError) or any(words in str(error).lower() for words in _REFUSALS)


def _finish(work: Any, wait: Wait) -> None:
    """Wait for host tensors, waking often for the clock and for Ctrl-C. An accelerator's calls only join its stream."""
    if work is None:
        return
    while True:
        try:
            work.wait(_SLICE)
            return
        except (RuntimeError, TypeError) as error:
            if "timed out" not in str(error).lower() or work.is_completed():
                break  # it failed, or takes no time limit: the plain wait tells which
        wait.check()
    work.wait()


class _Channel(Collective):
    def __init__(self, group: Any, device: torch.device | None) -> None:
        self._group = group
        self._size = dist.get_world_size(group)
        self._device = device
        self._starts: dict[str, _Start | None] = {}  # by device type; None where the backend has no allgather
        self._refusal: Exception | None = None

    def _gather(self, vector: Tensor, wait: Wait) -> Tensor | None:
        """None if the backend takes no tensor of this device."""
        if torch.is_inference_mode_enabled():  # a backend's thread fills the rows, which an inference tensor forbids
            with torch.inference_mode(False):
                return self._gather(vector, wait)
        kind = vector.device.type
        rows = vector.new_empty((self._size, vector.numel()))
        tried = kind in self._starts
        for start in (self._starts[kind],) if tried else (_start_flat, _start_list):
            if start is None:
                break
            try:
                work = start(rows, vector, self._group)
            except (RuntimeError, ValueError) as error:
                # Backends word the lack of the flat call in many ways. A real fault will stop the list call too.
                if tried or not (start is _start_flat or _is_refusal(error)):
                    raise
                self._refusal = error
                continue
            self._starts[kind] = start
            _finish(work, wait)
            return rows
        self._starts[kind] = None
        return None

    def allgather(self, vector: Array, wait: Wait) -> Array:
        tensor = torch.from_numpy(vector)
        rows = self._gather(tensor, wait)
        if rows is not None:
            return rows.numpy()
        # An accelerator's backend. As float32 words, since the device may have nothing wider.
        padded = torch.cat([tensor.view(torch.uint8), tensor.new_zeros(-vector.nbytes % 4, dtype=torch.uint8)])
        rows = self._gather(padded.view(torch.float32).to(self._accelerator()), wait)
        if rows is None:
            assert self._refusal is not None
            raise self._refusal
        return _fetch(rows, wait).view(torch.uint8)[:, : vector.nbytes].contiguous().numpy().view(vector.dtype)

    def _accelerator(self) -> torch.device:
        if self._device is not None and self._device.type != "cpu":
            return self._device
        if hasattr(torch, "accelerator") and torch.accelerator.is_available():  # from torch 2.6, of any kind
            return torch.accelerator.current_accelerator() or _CPU
        return torch.device("cuda", torch.cuda.current_device()) if torch.cuda.is_available() else _CPU

    def carries(self, tensor: Array, wait: Callable[[], Wait]) -> bool:
        kind = tensor.device.type
        if kind not in self._starts:
            self._gather(torch.zeros(1, dtype=torch.float32, device=tensor.device), wait())
        return self._starts[kind] is not None

    def allgather_on_device(self, vector: Array, wait: Wait) -> Array:
        return self._gather(vector, wait)

    def allreduce(self, vector: Array, wait: Wait) -> Array | None:
        on_host = not isinstance(vector, Tensor)
        total = torch.from_numpy(vector.copy()) if on_host else vector.clone()
        try:
            work = dist.all_reduce(total, group=self._group, async_op=on_host)
        except RuntimeError as error:
            if _is_refusal(error):
                return None
            raise
        _finish(work, wait)
        return total.numpy() if on_host else total


def _fetch(rows: Tensor, wait: Wait) -> Tensor:
    """To the host, keeping the clock: a plain copy would block without a word while a peer is missing."""
    if rows.is_cuda:
        done = torch.cuda.current_stream(rows.device).record_event()
        wait.until(done.query)
    return rows.cpu()


class _World(World):
    carries_device_tensors = True

    def __init__(self, runtime: TorchDistributed) -> None:
        super().__init__(dist.get_rank(), dist.get_world_size())
        self._runtime = runtime
        self._splits: dict[tuple[Ranks, ...], Any] = {}
        self.default_group = weakref.ref(dist.group.WORLD)
        self.users_groups: dict[Ranks, Any] = {}

    def node_hint(self) -> str:
        group_rank = os.environ.get("GROUP_RANK")  # torchrun's number of the node
        return socket.gethostname()[:100] if group_rank is None else f"node {group_rank}"

    def connect(self, ranks: Ranks | None, device: Any) -> Collective:
        group = None if ranks is None else self._runtime.process_group_of(ranks)
        if ranks is not None and group is None:
            raise ValueError(
                f"this job has no process group of ranks {list(ranks)}, which the layer was saved with; make it with "
                "dist.new_group() before training, or choose another with convert(model, scope=...)"
            )
        return _Channel(group, device)

    def split(self, groups: Sequence[Ranks], device: Any, timeout: float) -> Collective:
        key = tuple(groups)
        if key not in self._splits:
            limit = timedelta(seconds=timeout + _GRACE)
            made = [(ranks, dist.new_group(list(ranks), timeout=limit)) for ranks in groups if len(ranks) > 1]
            self._splits[key] = next((group for ranks, group in made if self.rank in ranks), None)
        return _Channel(self._splits[key], device)


class TorchDistributed(Runtime):
    name = "torch_distributed"
    init_call = "torch.distributed.init_process_group()"

    def __init__(self) -> None:
        self._world: _World | None = None
        atexit.register(self._before_exit)

    def _before_exit(self) -> None:
        """Gloo's threads need the GIL to free the last collective's tensors, and abort once Python is shutting down."""
        if self._world is not None:
            self._forget()
            time.sleep(_EXIT_PAUSE)

    def _forget(self) -> None:
        if self._world is not None:
            self._world.groups.clear()
        self._world = None

    def world(self) -> _World | None:
        default_group = dist.group.WORLD if dist.is_available() else None
        if self._world is not None and (default_group is None or self._world.default_group() is not default_group):
            self._forget()
        if self._world is None and default_group is not None:
            self._world = _World(self)
        return self._world

    def ranks_of(self, process_group: Any) -> Ranks:
        if hasattr(process_group, "mesh"):  # a DeviceMesh
            if process_group.ndim != 1:
                raise ValueError(f"got a DeviceMesh of {process_group.ndim} dimensions; pass one, such as mesh['dp']")
            process_group = process_group.get_group()
        world = self.world()
        if world is not None and process_group is dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(
                f"rank {world.rank} is not in the process_group it was given; give each rank its own group"
            )
        if world is None or not isinstance(process_group, dist.ProcessGroup):
            raise TypeError(
                f"process_group={process_group!r} is not a live ProcessGroup or 1-D DeviceMesh; "
                "pass the result of dist.new_group(), or use scope="
            )
        ranks = tuple(dist.get_process_group_ranks(process_group))
        world.users_groups[ranks] = process_group
        return ranks

    def process_group_of(self, ranks: Ranks) -> Any:
        world = self.world()
        if world is None:
            return None
        if ranks in world.users_groups:
            return world.users_groups[ranks]
        # A layer from a pickle: take the first group of its ranks that the job has made.
        made = dist.distributed_c10d._world.pg_group_ranks
        return next((group for group, members in made.items() if tuple(members) == ranks), None)
