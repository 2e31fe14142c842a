"""torch.distributed as a runtime: the user's process groups, and ours."""

from __future__ import annotations

import atexit
import functools
import itertools
import json
import os
import socket
import time
import weakref
from collections.abc import Callable, Sequence
from datetime import timedelta
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from syncbn_core.arrays import Array
from syncbn_core.collective import Collective, Runtime, UsersGroup, Wait, World
from syncbn_core.scope import Ranks

from .._sync.setup.groups import groups_of
from .._torch.common.compat import default_store, group_count, process_groups, set_group_count
from .mesh_channel import MeshChannel
from .shutdown import leave
from .torch_channel import Channel
from .torch_store import StoreChannel

_IS_AVAILABLE = dist.is_available()
_GRACE = 30  # seconds by which a backend's own time limit follows ours, which explains itself better
_LONGEST_LIMIT = 2_000_000  # seconds; some backends count milliseconds in 32 bits
_EXIT_PAUSE = 0.1  # seconds
_ARRIVALS = "syncbn/arrivals"
_MESH = "mesh "  # with its nested list of ranks, the name of a DeviceMesh of several dimensions
_WITHOUT_THIS_RANK = UsersGroup(())  # a layer may be given such a group, as long as it does not train here


def backend_limit(timeout: float) -> timedelta:
    return timedelta(seconds=min(timeout + _GRACE, _LONGEST_LIMIT))


def _when_destroyed(group: Any, action: Callable[[], None]) -> None:
    """torch has no hook for that, and DDP may keep the group itself alive. But torch lets go of its store at once."""
    weakref.finalize(process_groups().pg_map[group][1], action).atexit = False  # type: ignore[misc]


def _has_communicators() -> bool:
    """Whether the job's devices are served by NCCL, or by a vendor's library after its model, such as XCCL or HCCL."""
    return any(backend.endswith("ccl") for backend in dist.get_backend_config().lower().split(","))


def _grid_of(given: UsersGroup) -> Array | None:
    """The ranks as their mesh lays them out; None for a process group."""
    if given.name is None or not given.name.startswith(_MESH):
        return None
    return np.array(json.loads(given.name.removeprefix(_MESH)))


class _World(World):
    carries_device_tensors = True
    splits_freely = True

    def __init__(self) -> None:
        super().__init__(dist.get_rank(), dist.get_world_size())
        self.has_ended = False
        self.default_group: Callable[[], Any] = weakref.ref(dist.group.WORLD)
        self.users_groups: dict[UsersGroup, Any] = {}
        self._rendezvous, self._has_arrived = 0, False
        self._everyone: Channel | None = None
        self._splits: dict[tuple[tuple[Ranks, ...], timedelta], Channel] = {}
        self.side_channel = None if dist.get_backend() in ("mpi", "fake") else StoreChannel()  # those have no store
        _when_destroyed(dist.group.WORLD, self.end)

    def end(self) -> None:
        self.has_ended = True
        leave(self)
        self.users_groups.clear()

    def node_hint(self) -> str:
        group_rank = os.environ.get("GROUP_RANK")  # torchrun's number of the node
        return socket.gethostname()[:100] if group_rank is None else f"node {group_rank}"

    def connect(self, given: UsersGroup | None, device: Any, wait: Wait) -> Collective:
        if given is not None:
            grid = _grid_of(given)
            if grid is None:
                group = self._live(given)
                return self._watched(Channel(group, device), [group])
            if grid.size < self.size:
                groups = self._groups_along(given, grid)
                return self._watched(MeshChannel([Channel(group, device) for group in groups], self.rank, wait), groups)
        if self._everyone is None:
            self._await_everyone(wait)
            # On the default group our messages could cross with DDP's or FSDP's. But that is the lesser risk on NCCL,
            # where a second communicator may deadlock beside DDP's even if all ranks keep one order.
            group = dist.group.WORLD if _has_communicators() else dist.new_group(timeout=backend_limit(wait.timeout))
            self._everyone = Channel(group, device)
        return self._everyone

    def _await_everyone(self, wait: Wait) -> None:
        """Before `new_group`, which would block without a word, and deaf to Ctrl-C.

        It also would if ranks count their groups differently, as after one with use_local_synchronization=True.
        """
        if self.side_channel is None:
            return
        store, key, count = default_store(), f"{_ARRIVALS}/{self._rendezvous}", group_count()
        if not self._has_arrived:
            store.add(f"{key}/{count}", 1)
            store.add(key, 1)
            self._has_arrived = True
        wait.until(lambda: store.add(key, 0) >= self.size)
        self._rendezvous, self._has_arrived = self._rendezvous + 1, False
        if store.add(f"{key}/{count}", 0) < self.size:
            totals = itertools.accumulate(store.add(f"{key}/{other}", 0) for other in itertools.count())
            set_group_count(next(highest for highest, total in enumerate(totals) if total >= self.size))

    def _groups_along(self, given: UsersGroup, grid: Array) -> list[Any]:
        """This rank's group in each dimension of a mesh. The last comes first, as it is usually within a node."""
        mesh, place = self.users_groups.get(given), np.argwhere(grid == self.rank)[0].tolist()
        groups = []
        for dimension in reversed(range(grid.ndim)):
            line = grid[(*place[:dimension], slice(None), *place[dimension + 1 :])].tolist()
            if len(line) > 1:
                found = UsersGroup(tuple(sorted(line))) if mesh is None else self.admit(mesh.get_group(dimension))
                groups.append(self._live(found))
        return groups

    def admit(self, group: Any) -> UsersGroup:
        given = UsersGroup(tuple(dist.get_process_group_ranks(group)), str(process_groups().pg_names[group]))
        self.users_groups[given] = group
        return given

    def _live(self, given: UsersGroup) -> Any:
        group = self.find(given)
        if group is None:
            raise ValueError(
                f"this job has no process group of ranks {list(given.ranks)}, which the layer was saved with; make it "
                "with dist.new_group() before training, or choose another with convert(model, scope=...)"
            )
        if group not in process_groups().pg_names:
            raise ValueError(
                f"the layer's process group of ranks {list(given.ranks)} has been destroyed; "
                "give it a new one with convert(model, process_group=...)"
            )
        return group

    def _watched(self, channel: Collective, groups: Sequence[Any]) -> Collective:
        for group in groups:
            _when_destroyed(group, functools.partial(self._drop, channel))
        return channel

    def _drop(self, channel: Collective) -> None:
        for group in groups_of(self):
            if group.transport is not None and group.transport.channel is channel:
                group.close()

    def find(self, given: UsersGroup) -> Any:
        """The very group that was given. For a layer from another job, one of the same ranks and if possible name."""
        if given in self.users_groups:
            return self.users_groups[given]
        names, passed = process_groups().pg_names, list(self.users_groups.values())
        alike = [group for group, members in process_groups().pg_group_ranks.items() if tuple(members) == given.ranks]
        return min(
            alike,
            key=lambda group: (names[group] != given.name, group not in passed, group is dist.group.WORLD),
            default=None,
        )

    def split(self, groups: Sequence[Ranks], device: Any, timeout: float) -> Collective:
        limit = backend_limit(timeout)
        key = (tuple(groups), limit)
        if key not in self._splits:
            self._await_everyone(Wait("the set-up of syncbn's groups", self.rank, range(self.size), timeout))
            if _has_communicators() and torch.cuda.is_initialized():
                torch.cuda.synchronize()  # with device_id=, torch splits the communicator, which must then be idle
            made = [(ranks, dist.new_group(list(ranks), timeout=limit)) for ranks in groups if len(ranks) > 1]
            # Set-up drops the channel of a rank that is alone, or in none of the groups.
            mine = next((Channel(group, device) for ranks, group in made if self.rank in ranks), self._everyone)
            assert mine is not None
            self._splits[key] = mine
        return self._splits[key]


class TorchDistributed(Runtime):
    name = "torch_distributed"
    init_call = "torch.distributed.init_process_group()"

    def __init__(self) -> None:
        self._world: _World | None = None
        atexit.register(self._before_exit)

    def _before_exit(self) -> None:
        """Gloo's threads need the GIL to free the last collective's tensors, and abort once Python is shutting down."""
        if self._world is not None:
            self._world.end()
            time.sleep(_EXIT_PAUSE)

    def world(self) -> _World | None:
        default_group, world = dist.group.WORLD if _IS_AVAILABLE else None, self._world
        if world is not None and (
            world.has_ended or default_group is None or world.default_group() is not default_group
        ):
            world.end()  # only now, if somebody has kept the old store
            self._world = None
        if self._world is None and default_group is not None:
            self._world = _World()
        return self._world

    def describe(self, process_group: Any) -> UsersGroup:
        world, is_mesh = self.world(), hasattr(process_group, "get_coordinate")
        if world is not None and (
            process_group.get_coordinate() is None if is_mesh else process_group is dist.GroupMember.NON_GROUP_MEMBER
        ):
            world.users_groups[_WITHOUT_THIS_RANK] = process_group
            return _WITHOUT_THIS_RANK
        groups = [process_group]
        if is_mesh and world is not None:
            groups = [process_group.get_group(dimension) for dimension in range(process_group.ndim)]
        if world is None or not all(any(group is live for live in process_groups().pg_names) for group in groups):
            raise TypeError(
                f"process_group={process_group!r} is not a live ProcessGroup or DeviceMesh; "
                "pass the result of dist.new_group(), or use scope="
            )
        if len(groups) == 1:
            return world.admit(groups[0])
        grid = process_group.mesh
        given = UsersGroup(tuple(sorted(grid.flatten().tolist())), f"{_MESH}{grid.tolist()}")
        world.users_groups[given] = process_group
        return given

    def process_group_of(self, given: UsersGroup) -> Any:
        world = self.world()
        return None if world is None else world.find(given)
