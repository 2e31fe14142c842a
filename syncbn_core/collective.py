"""The protocol that an adapter fills in: who my peers are, and an allgather."""

from __future__ import annotations

import logging
import socket
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np

from .arrays import Array
from .errors import PLAIN_ADVICE, Advice, SyncError, list_ranks
from .scope import Ranks, ScopeInForce

log = logging.getLogger("syncbn")

REPORT_EVERY = 60.0  # seconds of waiting between log lines


class UnequalSizes(SyncError):
    """From a transport that can tell: the members sent different numbers of bytes. It stays usable.

    An allreduce cannot tell who sent what, and leaves both lists empty.
    """

    def __init__(self, sizes: list[int], heads: list[bytes]) -> None:
        super().__init__(sizes, heads)
        self.sizes = sizes
        self.heads = heads  # the start of each member's message, which holds its header
        self.senders: Sequence[int] | None = None  # where they are more than the caller's group

    def __str__(self) -> str:
        return f"the ranks sent {self.sizes} bytes; every rank of a group must send the same shape and dtype"


class UsersGroup(NamedTuple):
    """A group that the user made, in plain values, so that a layer can be copied and pickled."""

    ranks: Ranks  # none, if this rank is outside it and has not been told who is in it
    name: str | None = None  # the runtime's, where several groups may have the same ranks


class Wait:
    """The clock of one collective. A transport calls `check` about ten times a second while it is blocked."""

    __slots__ = ("_lost_error", "_next_report", "_ranks", "_start", "advice", "ask_around", "call", "rank", "timeout")

    def __init__(
        self,
        call: object,
        rank: int,
        ranks: Sequence[int],
        timeout: float,
        lost_error: type[SyncError] = SyncError,
        advice: Advice = PLAIN_ADVICE,
    ) -> None:
        self.advice = advice
        self.call = call
        self._lost_error = lost_error
        self.rank = rank
        self._ranks = ranks
        self.timeout = timeout
        self._start = time.monotonic()
        self._next_report = REPORT_EVERY
        # Given the seconds waited and those at which a report is due, it may know who is missing, or raise.
        self.ask_around: Callable[[float, float], Sequence[int]] | None = None

    def check(self, missing: Sequence[int] = ()) -> None:
        """Log a long wait and end an overlong one. `missing` indexes the group, if the transport knows who is late."""
        waited = time.monotonic() - self._start
        due = min(self._next_report, self.timeout)
        heard_of = () if self.ask_around is None else self.ask_around(waited, due)
        if waited < due:
            return
        missing = missing or heard_of
        late = self._name(missing) if missing else f"its group ({list_ranks(self._ranks)})"
        report = f"rank {self.rank} has waited {waited:.0f} s for {late} in {self.call}."
        cause = self.advice.with_order(self.advice.other_steps)
        if waited >= self.timeout:
            raise SyncError(f"{report} {cause} If a peer is only slow, raise SYNCBN_TIMEOUT (now {self.timeout:g}).")
        self._next_report = waited + REPORT_EVERY
        log.warning("syncbn: %s %s It gives up at SYNCBN_TIMEOUT=%g s.", report, cause, self.timeout)

    def until(self, done: Callable[[], bool]) -> None:
        """Poll a runtime that cannot wait with a time limit, the less often the longer it takes."""
        while not done():
            self.check()
            time.sleep(min((time.monotonic() - self._start) / 20, 0.05))

    def lost(self, members: Sequence[int]) -> SyncError:
        """The error for members of the group that will never arrive."""
        return self._lost_error(
            f"{self._name(members)} died, exited or gave up while rank {self.rank} waited in {self.call}. "
            "The first error there is the cause; if there is none, the ranks ran different numbers of batches. "
            f"{self.advice.other_steps}".rstrip()
        )

    def ended_by(self, failure: str) -> SyncError:
        """The error for another rank's failure."""
        return self._lost_error(f"rank {self.rank} cannot finish {self.call}, as a peer has failed: {failure}")

    def _name(self, members: Sequence[int]) -> str:
        return list_ranks(self._ranks[member] for member in members)


class Collective(ABC):
    """A runtime's channel among some ranks. Vectors are 1-D and contiguous, and rows come back in rank order."""

    detours_over_device = False  # true once it has had to send a host vector by way of an accelerator

    @abstractmethod
    def allgather(self, vector: Array, wait: Wait) -> Array:
        """NumPy float32, float64 or uint8 in; a fresh NumPy array of [ranks, len(vector)] out."""

    def allgather_parts(self, part: Array, lengths: Sequence[int], wait: Wait) -> Sequence[Array]:
        """Every rank's uint8 `part`, where all know their `lengths`. Here they are padded to the longest."""
        padded = np.zeros(max(lengths), np.uint8)
        padded[: len(part)] = part
        return [row[:length] for row, length in zip(self.allgather(padded, wait), lengths)]

    def carries(self, tensor: Array, wait: Callable[[], Wait]) -> bool:
        """Whether tensors on this accelerator can be gathered there. If not, they are staged through the host.

        Every rank asks at the same point, so the first answer may take a collective.
        """
        return False

    def allgather_on_device(self, vector: Array, wait: Wait, room: Array | None = None) -> Array:
        """`allgather` for a tensor that it `carries`, without stalling the host.

        `room` is a flat tensor as long as all rows. A channel that fills it returns it as it is.
        """
        raise NotImplementedError

    def can_sum(self, like: Array, wait: Callable[[], Wait]) -> bool:
        """Whether it has a float64 allreduce for NumPy vectors, or for tensors on this accelerator.

        Every rank asks at the same point, so the first answer may take a collective.
        """
        return False

    def allreduce(self, vector: Array, wait: Wait) -> Array:
        """The sum of what it `can_sum`, with the same bits on all ranks. It may overwrite `vector`."""
        raise NotImplementedError


class SideChannel(ABC):
    """Short texts that any rank of a job can post and read, whatever the others are doing. No usual step does."""

    @abstractmethod
    def post(self, topic: str, line: str) -> None: ...

    @abstractmethod
    def read(self, topic: str) -> list[str]:
        """The lines so far, oldest first. A channel that cannot be reached has none."""


class Directory:
    """What one job has made so far. The first three tables lead to the same groups, by ever longer ways."""

    def __init__(self) -> None:
        self.by_request: dict[Hashable, Any] = {}  # as a layer put it
        self.by_scope: dict[Hashable, Any] = {}  # with its defaults filled in, and so the same on every rank
        self.by_members: dict[Hashable, Any] = {}  # as set-up found them
        self.callers: Any = None  # what the calls of `moments` keep, having no layer
        self.warnings: set[str] = set()
        self.set_up_was_cut_short = False


class World(ABC):
    """One running job, as one of its ranks sees it. A restart or an elastic reset makes a new one."""

    carries_device_tensors = False  # whether `allgather_on_device` is worth a runtime group beside shared memory
    uses_shared_memory = True  # false where no step sends a host vector, so that it would only lengthen the set-up
    splits_freely = False  # whether syncbn may `split` for the sake of speed alone
    spans_job = False  # true where a compiler spreads this one rank over all processes that a launcher started
    side_channel: SideChannel | None = None
    lost_error = SyncError  # for a peer that left shared memory; an elastic runtime may recover from its own type

    def __init__(self, rank: int, size: int) -> None:
        self.rank = rank
        self.size = size
        self.directory = Directory()

    @abstractmethod
    def connect(self, given: UsersGroup | None, device: Any, wait: Wait) -> Collective:
        """The channel of the whole job, or of the user's own group. All members call it. `device` is the layer's."""

    def split(self, groups: Sequence[Ranks], device: Any, timeout: float) -> Collective | None:
        """The channel of this rank's group; every rank calls it. None, on every rank, if the runtime has no groups."""
        return None

    def node_hint(self) -> str:
        """What this rank knows of its node, in at most 100 characters."""
        return socket.gethostname()

    def name_nodes(self, hints: Sequence[str]) -> Sequence[str]:
        """Each rank's node, from the hints of the whole job or of the user's own group."""
        return hints


class Runtime(ABC):
    """A distributed runtime, which may or may not be running."""

    name: str  # as in `syncbn_adapters.<name>`
    init_call: str  # what a user calls to start it
    default_scope: ScopeInForce = "global"  # that of the layer which ours replaces

    @abstractmethod
    def world(self) -> World | None:
        """The same object for as long as the job lasts; None before it starts. Every layer call asks, so be quick."""

    def running(self) -> Runtime:
        """The one to ask for as long as the present job lasts, where this one stands for several."""
        return self

    def describe(self, process_group: object) -> UsersGroup | None:
        """From the runtime's own handle of a group. None stands for the whole job, whatever its size may become."""
        raise TypeError(f"syncbn_adapters.{self.name} has no process groups, got {process_group!r}; pass scope=")

    def process_group_of(self, given: UsersGroup) -> object | None:
        """The runtime's handle of that group, if this job has one."""
        return None
