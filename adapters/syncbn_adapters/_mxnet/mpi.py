"""The MPI runtime: an allgather that several threads may enter in any order.

MXNet's engine runs parallel branches in an order of its own, which differs between ranks. MPI's collectives and our
shared memory both match calls by order, and a communicator for each layer would run out in large models. So each
message goes straight to the peers under a topic, and waits there until the call with that topic claims it.
"""

from __future__ import annotations

import copy
import itertools
import os
import sys
import threading
import time
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from syncbn_core import SyncError
from syncbn_core.arrays import Array
from syncbn_core.collective import Collective, Runtime, UnequalSizes, UsersGroup, Wait, World
from syncbn_core.message import Header
from syncbn_core.scope import Ranks

Topic = tuple[int, int]  # a call's number and a direction
_Address = tuple[int, ...]  # a channel's number, then a topic

_SET_UP: Topic = (0, 0)
_ADDRESS_BYTES = 3 * 8
_LONGEST_PAUSE = 1e-3  # seconds between polls


class _Mailbox:
    """This rank's end of the job's private communicator."""

    def __init__(self, mpi: Any) -> None:
        self._mpi = mpi
        # Not Dup, which would wait for a missing rank beyond SYNCBN_TIMEOUT.
        self._comm, self._opening = mpi.COMM_WORLD.Idup()
        self._lock = threading.Lock()
        self._arriving: deque[tuple[Any, int, bytearray]] = deque()
        self._unclaimed: dict[tuple[_Address, int], deque[bytes]] = {}
        self._sending: list[Any] = []  # a request keeps its buffer alive, which MPI may read after a timeout too
        self.fault: str | None = None  # the ranks are out of step for good

    def exchange(self, address: _Address, payload: bytes, ranks: Ranks, rank: int, wait: Wait) -> list[bytes]:
        """Every member's payload for this address, in rank order."""
        peers = [peer for peer in ranks if peer != rank]
        letter = np.array(address, np.int64).tobytes() + payload
        received = {rank: payload}
        sends = None
        pause = 0.0
        while True:
            if self.fault is not None:
                raise SyncError(self.fault)
            with self._lock:
                if self._opening.Test():
                    if sends is None:
                        sends = [self._comm.Isend(letter, peer) for peer in peers]
                        self._sending = [request for request in self._sending if request] + sends
                    self._receive()
                    self._claim(address, peers, received)
                    # A large send moves only while this rank polls, so it must not be left behind.
                    if len(received) == len(ranks) and self._mpi.Request.Testall(sends):
                        return [received[member] for member in ranks]
            late = [] if sends is None else [index for index, member in enumerate(ranks) if member not in received]
            try:
                wait.check(late)
            except SyncError as error:
                self.abandon(f"{error}{self._describe_unclaimed([ranks[index] for index in late])}")
            time.sleep(pause)
            pause = min(pause * 1.1 + 1e-6, _LONGEST_PAUSE)

    def abandon(self, fault: str) -> None:
        """End every exchange, present and future, with the first fault, so that each does not wait out its timeout."""
        self.fault = self.fault or fault

    def _receive(self) -> None:
        status = self._mpi.Status()
        while (message := self._comm.Improbe(status=status)) is not None:
            letter = bytearray(status.Get_count())
            self._arriving.append((message.Irecv(letter), status.Get_source(), letter))
        for _ in range(len(self._arriving)):
            request, sender, letter = arrival = self._arriving.popleft()
            if request.Test():
                address = tuple(np.frombuffer(letter[:_ADDRESS_BYTES], np.int64).tolist())
                self._unclaimed.setdefault((address, sender), deque()).append(bytes(letter[_ADDRESS_BYTES:]))
            else:
                self._arriving.append(arrival)

    def _claim(self, address: _Address, peers: Sequence[int], received: dict[int, bytes]) -> None:
        for peer in peers:
            if peer not in received and (queue := self._unclaimed.get((address, peer))):
                received[peer] = queue.popleft()
                if not queue:
                    del self._unclaimed[address, peer]

    def _describe_unclaimed(self, late: Sequence[int]) -> str:
        with self._lock:
            for (_, sender), queue in self._unclaimed.items():
                if sender in late and (header := Header.decode_bytes(queue[0])) is not None:
                    return f" Rank {sender} has reached {header} instead."
        return ""


class Channel(Collective):
    def __init__(self, mailbox: _Mailbox, number: int, ranks: Ranks, rank: int) -> None:
        self.mailbox = mailbox
        self.call_numbers = itertools.count(1)
        self._number = number
        self._ranks = ranks
        self._rank = rank
        self._topic = _SET_UP

    def about(self, topic: Topic) -> Channel:
        """The same channel, whose messages pair by this topic and not by their order."""
        twin = copy.copy(self)
        twin._topic = topic
        return twin

    def allgather(self, vector: Array, wait: Wait) -> Array:
        payloads = self.mailbox.exchange((self._number, *self._topic), vector.tobytes(), self._ranks, self._rank, wait)
        if any(len(payload) != vector.nbytes for payload in payloads):
            raise UnequalSizes([len(payload) for payload in payloads], payloads)
        return np.stack([np.frombuffer(payload, vector.dtype) for payload in payloads])


class _MpiWorld(World):
    def __init__(self, mpi: Any) -> None:
        super().__init__(mpi.COMM_WORLD.Get_rank(), mpi.COMM_WORLD.Get_size())
        self._mpi = mpi
        self.mailbox: _Mailbox | None = None
        self._channel_numbers = itertools.count()  # the same on every rank, as set-up is a collective

    def connect(self, given: UsersGroup | None, device: Any, wait: Wait) -> Collective:
        return self._open(tuple(range(self.size)))

    def split(self, groups: Sequence[Ranks], device: Any, timeout: float) -> Collective:
        return self._open(next(group for group in groups if self.rank in group))

    def _open(self, ranks: Ranks) -> Channel:
        if self.mailbox is None:
            if self._mpi.Query_thread() < self._mpi.THREAD_MULTIPLE:
                raise SyncError(
                    "MXNet runs operators on threads of its own, but MPI was started without MPI_THREAD_MULTIPLE. "
                    "Leave mpi4py.rc.thread_level at 'multiple', and use an MPI library that supports it."
                )
            self.mailbox = _Mailbox(self._mpi)
        return Channel(self.mailbox, next(self._channel_numbers), ranks, self.rank)


class _MpiRuntime(Runtime):
    name = "mxnet"
    init_call = "`from mpi4py import MPI`"

    def __init__(self) -> None:
        self._world: _MpiWorld | None = None

    def world(self) -> World | None:
        # Importing it starts MPI, which is the user's decision.
        mpi = sys.modules.get("mpi4py.MPI")
        if mpi is None or not mpi.Is_initialized() or mpi.Is_finalized():
            return None
        if self._world is None:
            self._world = _MpiWorld(mpi)
        return self._world

    def abandon(self, fault: str) -> None:
        if self._world is not None and self._world.mailbox is not None:
            self._world.mailbox.abandon(fault)

    def check_not_under_kvstore(self, caller: object) -> None:
        """Raise in a job of MXNet's own launcher that MPI does not span."""
        workers, world = os.environ.get("DMLC_NUM_WORKER", ""), self.world()
        if workers.isdigit() and int(workers) > 1 and (world is None or world.size == 1):
            raise SyncError(
                f"{caller} would not be synchronised: this is one of {workers} workers (DMLC_NUM_WORKER), but no MPI "
                f"job joins them. Start them with mpiexec and run {self.init_call} before training. "
                "To train each worker by itself on purpose, set BYTEPS_SKIP_SYNC_BN=1."
            )


RUNTIME = _MpiRuntime()
