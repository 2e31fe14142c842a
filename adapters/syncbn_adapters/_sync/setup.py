"""Set-up, once for each scope of a job: the ranks compare settings, find their groups and agree on a transport."""

from __future__ import annotations

import functools
import hashlib
import json
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from syncbn_core import SyncError
from syncbn_core.arrays import Array, namespace
from syncbn_core.collective import Collective, Runtime, UnequalSizes, UsersGroup, Wait, World
from syncbn_core.errors import PLAIN_ADVICE, Advice, list_ranks
from syncbn_core.message import pack_bytes, unpack_bytes
from syncbn_core.scope import Ranks, Scope, check_divides, find_surprise, partition, resolve_scope
from syncbn_core.settings import Settings

from . import segment
from .group import Group, add_context
from .launcher import check_alone
from .shared_memory import SharedMemory

_NOTE_BYTES = 600  # every set-up round has this size, so that any two of them can meet
_TEXT_BYTES = 200


class Request(NamedTuple):
    """Which group a layer wants: a description, not a handle."""

    scope: Scope | None
    given: UsersGroup | None
    settings: Settings
    advice: Advice = PLAIN_ADVICE


def find_group(runtime: Runtime, request: Request, caller: object, device: Any = None) -> Group:
    """This rank's group. The first request of its kind is a collective of the whole job, or of the user's group."""
    world = runtime.world()
    if world is None:
        return _without_runtime(runtime, request, caller)
    directory = world.directory
    group: Group | None = directory.by_request.get(request)
    if group is None or group.is_closed:
        settings = request.settings
        scope = resolve_scope(request.scope if request.given is None else "global", settings)
        key = (scope, request.given, *settings.shared().values(), settings.node)
        group = directory.by_scope.get(key)
        if group is None or group.is_closed:
            if world.size == 1 and not settings.skip and not world.spans_job:
                check_alone(runtime, True, caller)
            group = directory.by_scope[key] = _SetUp(runtime, world, request, scope, caller, device).run()
        directory.by_request[request] = group
    return group


def groups_of(world: World) -> list[Group]:
    """Those that have peers, or a channel."""
    return list(world.directory.by_members.values())


def raise_late_fault(world: World) -> None:
    """For a call that builds on what any group of the job has done."""
    for group in groups_of(world):
        if group.fault is not None:
            raise SyncError(group.fault)


def _without_runtime(runtime: Runtime, request: Request, caller: object) -> Group:
    if not request.settings.skip:
        check_alone(runtime, False, caller)
    return Group((0,), 0, request.settings)


class _SetUp:
    def __init__(
        self, runtime: Runtime, world: World, request: Request, scope: Scope, caller: object, device: Any
    ) -> None:
        self.runtime = runtime
        self.world = world
        self.request = request
        self.settings = request.settings
        self.scope = scope
        self.caller = caller
        self.device = device
        self.ranks = tuple(range(world.size)) if request.given is None else request.given.ranks  # who takes part

    def run(self) -> Group:
        rank = self.world.rank
        if self.world.size == 1 or self.ranks == (rank,):
            if self.world.size > 1 and not self.settings.skip:
                self._warn_once(
                    f"nothing is synchronised in {self.caller} on rank {rank}, as its process_group has no other rank. "
                    "Give it a larger group, or scope=1 if that is intended."
                )
            return Group((rank,), rank, self.settings, nodes=[self.settings.node or self.world.node_hint()])
        if rank not in self.ranks:
            raise ValueError(
                f"{self.caller} belongs to the group of {list_ranks(self.ranks)}, but this is rank {rank}; "
                "give it this rank's group with convert(model, process_group=...)"
            )
        if self.request.scope is not None:
            check_divides(self.scope, len(self.ranks))
        self.parent = self.world.connect(self.request.given, self.device, self._wait())
        nodes = self._meet()
        # Only now, so that a size which reached only some ranks leaves none of the others waiting.
        check_divides(self.scope, len(self.ranks), "SYNCBN_SCOPE")
        groups = [tuple(self.ranks[index] for index in group) for group in partition(self.scope, nodes)]
        # Scopes that come to the same groups share one transport, so that their layers can meet and be told apart.
        key = (tuple(groups), self.request.given, *self.settings.shared().values(), tuple(nodes))
        group: Group | None = self.world.directory.by_members.get(key)
        if group is None or group.is_closed:
            group = self.world.directory.by_members[key] = self._build(groups, nodes)
        if self.scope == "node" and (surprise := find_surprise(groups, self.request.scope, self.settings, "torch's")):
            self._warn_once(surprise)
        return group

    def _meet(self) -> list[str]:
        """Check that the ranks want the same, and learn each one's node."""
        wanted = {**self.settings.shared(), "scope": str(self.scope)}
        notes = self._share([list(wanted.values()), _shorten(self.settings.node), self.world.node_hint()])
        for position, variable in enumerate(wanted):
            holders: dict[str, list[int]] = {}
            for rank, note in zip(self.ranks, notes):
                holders.setdefault(note[0][position], []).append(rank)
            if len(holders) > 1:
                values = " but ".join(f"{value} on {list_ranks(ranks)}" for value, ranks in holders.items())
                raise SyncError(
                    f"the ranks disagree on {variable}: it is {values}. Give every rank the same value; "
                    "a launcher does not always pass the environment on to other nodes."
                )
        found = self.world.name_nodes([note[2] for note in notes])
        return [note[1] or node for note, node in zip(notes, found)]

    def _build(self, groups: list[Ranks], nodes: list[str]) -> Group:
        rank = self.world.rank
        mine = next(group for group in groups if rank in group)
        node_of = dict(zip(self.ranks, nodes))
        plural = [group for group in groups if len(group) > 1]
        local = [group for group in plural if len({node_of[member] for member in group}) == 1]
        wanted = self.settings.transport == "auto" and self.world.uses_shared_memory
        memory, served, caveat = self._share_memory(local if wanted else [], mine)

        collective: Collective | None = None
        transport = self.runtime.name
        if len(groups) == 1:
            collective = self.parent
        elif len(served) < len(plural) or (plural and self.world.carries_device_tensors):
            collective = self.world.split(groups, self.device, self.settings.timeout)
            if collective is None and len(served) < len(plural):
                # A global gather waits for everyone, so even ranks that could do without it must join.
                collective, memory = _SelectedRows(self.parent, mine), None
                transport += " (global gather)"
                self._warn_once(
                    f"{self.runtime.name} has no channel for scope={self.scope!r} here and shared memory cannot serve "
                    "every group, so syncbn gathers from all ranks and keeps each group's rows. The statistics are "
                    "right, but all ranks of the job must keep in step."
                )
            elif len(mine) == 1:
                collective = None
        transport = "shared memory" if memory else transport if collective else "none"
        return Group(
            mine,
            rank,
            self.settings,
            collective=collective,
            shared_memory=memory,
            nodes=nodes,
            transport=transport,
            lost_error=self.world.lost_error,
            advice=self.request.advice,
            # Tensors that stay on their device never miss shared memory.
            on_host_message=functools.partial(_warn_once, self.world.directory.warnings, caveat) if caveat else None,
        )

    def _share_memory(self, local: list[Ranks], mine: Ranks) -> tuple[SharedMemory | None, list[Ranks], str]:
        """This rank's attachment, the groups in which every member has one, and a warning about the rest."""
        if not local:
            return None, [], ""
        name, failure, memory = "", "", None
        if mine in local and mine[0] == self.world.rank:
            try:
                name = segment.create_segment(len(mine))
            except OSError as error:
                failure = str(error)
        try:
            offered = dict(zip(self.ranks, self._share(name)))[mine[0]]
            if offered:
                try:
                    memory = SharedMemory(offered, mine.index(self.world.rank), len(mine))
                except OSError as error:
                    failure = str(error)
            failures = dict(zip(self.ranks, self._share(_shorten(failure))))
        finally:
            if name:
                segment.unlink_segment(name)
        served = [group for group in local if not any(failures[member] for member in group)]
        culprit, caveat = next((rank for rank, failure in failures.items() if failure), None), ""
        if culprit is not None and culprit in mine and mine[0] == self.world.rank:
            caveat = (
                f"rank {culprit} cannot use shared memory ({failures[culprit]}), so its group uses "
                f"{self.runtime.name}, which is slower. Set SYNCBN_TRANSPORT=runtime to choose that yourself."
            )
        if memory is not None and mine not in served:
            memory.close()
            memory = None
        return memory, served, caveat

    def _share(self, note: object) -> list[Any]:
        """Allgather a small JSON value."""
        words = pack_bytes(json.dumps(note, ensure_ascii=False).encode(), _NOTE_BYTES).astype(np.float32)
        try:
            rows = self.parent.allgather(words, self._wait())
        except UnequalSizes:
            raise self._met_another_collective() from None
        except (SyncError, KeyboardInterrupt):
            self.world.directory.set_up_was_cut_short = True
            raise
        except Exception as error:
            add_context(error, f"in the set-up of {self.caller} on rank {self.world.rank}")
            raise
        try:
            return [json.loads(unpack_bytes(row)) for row in rows]
        except ValueError:
            raise self._met_another_collective() from None

    def _wait(self) -> Wait:
        call = f"the set-up of {self.caller}, which every rank must reach"
        advice = self.request.advice._replace(other_steps=self.request.advice.missed_set_up)
        return Wait(call, self.world.rank, self.ranks, self.settings.timeout, advice=advice)

    def _met_another_collective(self) -> SyncError:
        return SyncError(
            f"the set-up of {self.caller} on rank {self.world.rank} met another collective. "
            "Every rank must take its first training step with each scope together. "
            f"{self.request.advice.missed_set_up}".rstrip()
        )

    def _warn_once(self, text: str) -> None:
        """Once for the job, not once for each rank."""
        if self.world.rank == self.ranks[0]:
            _warn_once(self.world.directory.warnings, text)


def _warn_once(said: set[str], text: str) -> None:
    if text not in said:
        said.add(text)
        warnings.warn(text, stacklevel=2)


def _shorten(text: str) -> str:
    """Text that fits in a note, and stays distinct from other text."""
    if len(json.dumps(text)) <= _TEXT_BYTES:
        return text
    printable = "".join(letter for letter in text if " " <= letter <= "~" and letter not in '"\\')
    return f"{printable[: _TEXT_BYTES - 20]}...{hashlib.blake2b(text.encode(), digest_size=6).hexdigest()}"


class _SelectedRows(Collective):
    """A group's allgather on a runtime that can only gather from everyone."""

    def __init__(self, everyone: Collective, ranks: Sequence[int]) -> None:
        self._everyone = everyone
        self._rows = list(ranks)

    def allgather(self, vector: Array, wait: Wait) -> Array:
        try:
            return self._everyone.allgather(vector, wait)[self._rows]
        except UnequalSizes as error:
            error.senders = range(len(error.sizes))
            raise

    def carries(self, tensor: Array, wait: Callable[[], Wait]) -> bool:
        return self._everyone.carries(tensor, wait)

    def allgather_on_device(self, vector: Array, wait: Wait, room: Array | None = None) -> Array:
        rows = self._everyone.allgather_on_device(vector, wait)
        return namespace(rows).stack([rows[row] for row in self._rows])  # an index list would be sent from the host
