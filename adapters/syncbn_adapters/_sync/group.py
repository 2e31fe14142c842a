"""A group of ranks at work: it sends a message by the best transport and checks what comes back."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence, Sized
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from syncbn_core import SyncError
from syncbn_core.arrays import Array
from syncbn_core.collective import Collective, UnequalSizes, Wait
from syncbn_core.errors import PLAIN_ADVICE, Advice, add_context, list_ranks
from syncbn_core.faults import find_fault, find_label_mismatch
from syncbn_core.message import CHECKED_WORDS, Direction, Header, Identity
from syncbn_core.scope import Ranks
from syncbn_core.settings import Settings
from syncbn_core.summed import matches

from .envelope import Envelope
from .fault_reports import FaultReports
from .transports.shared_memory import SharedMemory
from .transports.two_level import Levels

_Result = TypeVar("_Result")
Watcher = Callable[[Array], AbstractContextManager[None]]

ALLREDUCE_ABOVE = 64  # senders, of which a node is one; from `benchmarks.scale threshold`
_OLDEST_KEPT = 1024  # a forward whose graph is retained for good gets older with every step


def is_large(senders: Sized) -> bool:
    """It may not depend on the layer: ranks in different layers must meet in one kind of collective."""
    return len(senders) > ALLREDUCE_ABOVE


def name_transport(runtime_name: str, sums: bool) -> str:
    return f"{runtime_name} (allreduce)" if sums else runtime_name


@functools.lru_cache(maxsize=256)
def _single_envelope(name: str, direction: Direction, width: int, group_size: int) -> Envelope:
    return Envelope(Header.of(Identity(name), direction, False, width, 0), group_size)


class Group:
    def __init__(
        self,
        ranks: Ranks,
        rank: int,
        settings: Settings,
        *,
        collective: Collective | None = None,
        shared_memory: SharedMemory | None = None,
        levels: Levels | None = None,
        reports: FaultReports | None = None,
        nodes: Sequence[str] = (),
        transport: str = "none",
        lost_error: type[SyncError] = SyncError,
        advice: Advice = PLAIN_ADVICE,
        on_host_message: Callable[[], None] | None = None,
    ) -> None:
        self.ranks = ranks
        self.rank = rank
        self.settings = settings
        self.collective = collective
        self.shared_memory = shared_memory  # of the whole group, unless it has `levels`
        self.levels = levels
        self._reports = reports
        self.nodes = nodes  # of every rank that took part in the set-up
        self.transport = transport  # of host vectors, in words
        self.alone = collective is None and shared_memory is None
        self.is_closed = False
        self.has_carried = False  # whether a device's tensors have travelled without the host,
        self.has_summed = False  # and by an allreduce
        self.fault: str | None = None  # found after its call had returned; every later call raises it
        self._broken: str | None = None
        self._lost_error = lost_error
        self._advice = advice
        self._on_host_message = on_host_message
        self._warned_of: set[str] = set()
        self._sums_on: dict[object, bool] = {}  # by device
        self._layers: WeakKeyDictionary[Identity, tuple[int, dict[object, Envelope]]] = WeakKeyDictionary()
        self._layers_seen = 0
        self._pid = os.getpid()
        self._watcher: Watcher | None = None
        self._choose_shortcut()

    def _choose_shortcut(self) -> None:
        """With it the extension gathers by itself, and turns to `exchange` only for a long wait or a fault."""
        is_usual = not self.settings.debug and self._broken is None and self._watcher is None and self.levels is None
        self.shortcut = self.shared_memory.member if is_usual and self.shared_memory is not None else None

    @contextmanager
    def watched_by(self, watcher: Watcher) -> Iterator[None]:
        """In this block every message is sent inside `watcher(message)`."""
        self._watcher = watcher
        self._choose_shortcut()
        try:
            yield
        finally:
            self._watcher = None
            self._choose_shortcut()

    def envelope(
        self, identity: Identity, direction: Direction, needs_grad: bool, width: int, number: int = 0
    ) -> Envelope:
        """For a message that belongs to the layer's call with this number."""
        if self.fault is not None:
            raise SyncError(self.fault)
        known = self._layers.get(identity)
        if known is None:
            # Counted by first use, not by construction: a rank may build layers that it never synchronises.
            self._layers_seen += 1
            known = self._layers[identity] = (self._layers_seen, {})
        ordinal, envelopes = known
        age = identity.calls - number
        key = (direction, needs_grad, width, age)
        envelope = envelopes.get(key)
        if envelope is None:
            envelope = Envelope(Header.of(identity, direction, needs_grad, width, ordinal, age), len(self.ranks))
            if age <= _OLDEST_KEPT:
                envelopes[key] = envelope
        return envelope

    def single_envelope(self, name: str, direction: Direction, width: int) -> Envelope:
        """For a message that belongs to no layer's training, and so takes no place in the order of first use."""
        if self.fault is not None:
            raise SyncError(self.fault)
        return _single_envelope(name, direction, width, len(self.ranks))

    def exchange(self, envelope: Envelope, message: Array, in_float64: bool = True) -> Array:
        """The ranks' messages, one a row; or fewer rows, where they have been pooled on the way.

        `message` is a NumPy array, of float64 or of bytes, that starts with `envelope.words`. The headers are checked.
        `in_float64` says that its moments are of float64 input, all of whose digits count.
        """
        if self.settings.debug:
            self._compare_headers_first(envelope)
        if self.levels is not None:
            exchange = functools.partial(self.levels.exchange, envelope, in_float64)
            result, headers = self._on_host(exchange, envelope, message)
            if headers is not None:
                self.check_headers(headers)
            return result.view(message.dtype).reshape(-1, len(message))
        rows = self._on_host(self._host_allgather, envelope, message)
        heads = envelope.heads(rows)
        if heads != envelope.agreed:
            self.check_headers(np.frombuffer(heads).reshape(len(rows), -1))
        return rows

    def exchange_on_device(
        self, envelope: Envelope, tensor: Array, room: Array | None = None, summed: bool = False
    ) -> Array:
        """For a tensor that the group `carries`. The rows come back unchecked, and perhaps as the flat `room`.

        One that it `sums` may be `summed`, and overwritten with the total.
        """
        assert self.collective is not None
        if self.settings.debug:
            self._compare_headers_first(envelope)
        self.has_carried = True
        if summed:
            self.has_summed = True
            return self.send(self.collective.allreduce, envelope, tensor)
        return self.send(functools.partial(self.collective.allgather_on_device, room=room), envelope, tensor)

    def _compare_headers_first(self, envelope: Envelope) -> None:
        """A collective of one size for every call, for runtimes that abort or hang on unequal sizes."""
        self.check_headers(self._on_host(self._host_allgather, envelope, envelope.words.astype(np.float32)))

    def _host_allgather(self, vector: Array, wait: Wait) -> Array:
        transport = self.levels or self.shared_memory or self.collective
        assert transport is not None
        return transport.allgather(vector, wait)

    def _on_host(self, operation: Callable[[Array, Wait], _Result], envelope: Envelope, vector: Array) -> _Result:
        if self._on_host_message is not None:
            self._on_host_message()
        try:
            return self.send(operation, envelope, vector)
        except UnequalSizes as error:
            headers = [Header.decode_bytes(head) for head in error.heads]
            fault = find_fault(headers, error.senders or self.ranks, self._advice)
            raise self._out_of_step(fault or f"in {envelope.header}, {error}") from None

    def carries(self, envelope: Envelope, tensor: Array) -> bool:
        """Whether this accelerator's tensors can be gathered without passing through the host."""
        return self.collective is not None and self._probe(self.collective.carries, envelope, tensor)

    def sums(self, envelope: Envelope, tensor: Array, in_float64: bool) -> bool:
        """Whether the group is large, and can add up float64 messages on this accelerator.

        That costs digits which float64 input needs, and a device cannot ask for a second allreduce.
        """
        if in_float64 or self.collective is None:
            return False
        device = tensor.device
        if device not in self._sums_on:
            self._sums_on[device] = (
                is_large(self.ranks)
                and self.carries(envelope, tensor)
                and self._probe(self.collective.can_sum, envelope, tensor)
            )
        return self._sums_on[device]

    def _probe(self, ask: Callable[[Array, Callable[[], Wait]], bool], envelope: Envelope, tensor: Array) -> bool:
        try:
            return ask(tensor, lambda: self.wait(envelope))
        except RuntimeError as error:
            add_context(error, f"in {envelope.header} on rank {self.rank}")
            raise

    def send(self, operation: Callable[[Array, Wait], _Result], envelope: Envelope, vector: Array) -> _Result:
        """Run one of the transport's operations under a clock, and put the layer's name on what it raises."""
        if self._broken is not None:
            raise SyncError(f"{envelope.header} cannot run: {self._broken}. Restart the job.")
        if os.getpid() != self._pid:
            raise SyncError(
                f"{envelope.header} was called in a forked process, such as a DataLoader worker, which is not a rank. "
                "Call it there in eval mode or inside unsynced()."
            )
        try:
            if self._watcher is None:
                return operation(vector, self.wait(envelope))
            with self._watcher(vector):
                return operation(vector, self.wait(envelope))
        except UnequalSizes:
            raise
        except (SyncError, KeyboardInterrupt):
            # The abandoned collective may still complete, and would pair each later message with the wrong one.
            self._break(f"{list_ranks(self.ranks)} are out of step since {envelope.header} was cut short")
            raise
        except Exception as error:
            add_context(error, f"in {envelope.header} on rank {self.rank}")
            raise

    def _break(self, reason: str) -> None:
        self._broken = reason
        self._choose_shortcut()

    @property
    def is_broken(self) -> bool:
        return self._broken is not None or (self.shared_memory is not None and self.shared_memory.has_left)

    def wait(self, envelope: Envelope) -> Wait:
        return Wait(envelope.header, self.rank, self.ranks, self.settings.timeout, self._lost_error, self._advice)

    def close(self) -> None:
        """For a runtime that shuts down. Peers that wait for this rank in shared memory get an error."""
        self._break("its runtime or process group was shut down after its forward pass")
        self.is_closed = True
        if self.shared_memory is not None:
            self.shared_memory.close()

    def check_summed_headers(self, envelope: Envelope, checksum: Array) -> None:
        """For a device's sum whose checksum has failed. The ranks learn of it at different points of their work."""
        occasion = checksum.tobytes().hex()
        if occasion in self._warned_of:
            return
        if self._reports is not None and (headers := self._reports.compare_headers(occasion, envelope.words)):
            self.check_headers(np.array(list(headers.values())), list(headers))
        if not matches(checksum, envelope.prefix, len(self.ranks))[:CHECKED_WORDS].all():
            raise self._out_of_step(
                f"{envelope.header} on rank {self.rank} met another layer or call on some rank of its group, which "
                f"SYNCBN_DEBUG=1 names. {self._advice.with_order(self._advice.other_layers)}"
            )
        self._warned_of.add(occasion)

    def check_headers(self, rows: Array, senders: Sequence[int] | None = None) -> None:
        headers, senders = [Header.decode(row) for row in rows], senders or self.ranks
        fault = find_fault(headers, senders, self._advice)
        if fault is not None:
            raise self._out_of_step(fault)
        doubt = find_label_mismatch([header for header in headers if header is not None], senders, self._advice)
        if doubt is not None and doubt not in self._warned_of:
            self._warned_of.add(doubt)
            warnings.warn(doubt, stacklevel=2)

    def _out_of_step(self, fault: str) -> SyncError:
        # Every rank sees the fault, so all count afresh and a job that catches the error can go on.
        self._layers = WeakKeyDictionary()
        self._layers_seen = 0
        return SyncError(fault)
