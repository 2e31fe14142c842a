"""A group of ranks at work: it gives each message its header, and checks the headers that come back."""

from __future__ import annotations

import functools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from syncbn_core import SyncError
from syncbn_core.arrays import Array
from syncbn_core.collective import UnequalSizes, Wait
from syncbn_core.errors import PLAIN_ADVICE, Advice, add_context, list_ranks
from syncbn_core.faults import find_fault, find_label_mismatch
from syncbn_core.message import CHECKED_WORDS, Direction, Header, Identity
from syncbn_core.scope import Ranks
from syncbn_core.settings import Settings
from syncbn_core.summed import matches

from .envelope import Envelope
from .fault_reports import FaultReports
from .transport import Transport, is_large

_Result = TypeVar("_Result")
WaitTimer = Callable[[Array], AbstractContextManager[None]]

_OLDEST_KEPT = 1024  # a forward whose graph is retained for good gets older with every step


@functools.lru_cache(maxsize=256)
def _single_envelope(name: str, direction: Direction, width: int, group_size: int) -> Envelope:
    return Envelope(Header.of(Identity(name), direction, False, width, 0), group_size)


class _Order:
    """Layers are counted by first use, not by construction: a rank may build some that it never synchronises."""

    def __init__(self) -> None:
        self._ordinals: WeakKeyDictionary[Identity, int] = WeakKeyDictionary()
        self._count = 0

    def ordinal_of(self, identity: Identity) -> int:
        self._count += identity not in self._ordinals
        return self._ordinals.setdefault(identity, self._count)


class Group:
    def __init__(
        self,
        ranks: Ranks,
        rank: int,
        settings: Settings,
        transport: Transport | None = None,
        *,
        reports: FaultReports | None = None,
        nodes: Sequence[str] = (),
        lost_error: type[SyncError] = SyncError,
        advice: Advice = PLAIN_ADVICE,
    ) -> None:
        self.ranks = ranks
        self.rank = rank
        self.settings = settings
        self.transport = transport
        self.alone = transport is None
        self.nodes = nodes  # of every rank that took part in the set-up
        self.is_closed = False
        self.fault: str | None = None  # found after its call had returned; every later call raises it
        self._reports = reports
        self._broken: str | None = None
        self._lost_error = lost_error
        self._advice = advice
        self._warned_of: set[str] = set()
        self._order = _Order()
        self._pid = os.getpid()
        self._timer: WaitTimer | None = None
        self._choose_shortcut()

    def _choose_shortcut(self) -> None:
        is_usual = not self.settings.debug and self._broken is None and self._timer is None
        self.shortcut = self.transport.shortcut if is_usual and self.transport is not None else None

    @contextmanager
    def timed_by(self, timer: WaitTimer) -> Iterator[None]:
        """In this block every message is sent inside `timer(message)`."""
        self._timer = timer
        self._choose_shortcut()
        try:
            yield
        finally:
            self._timer = None
            self._choose_shortcut()

    def envelope(
        self, identity: Identity, direction: Direction, needs_grad: bool, width: int, number: int = 0
    ) -> Envelope:
        """For a message that belongs to the layer's call with this number."""
        if self.fault is not None:
            raise SyncError(self.fault)
        age = identity.calls - number
        key = (self._order, direction, needs_grad, width, age)
        envelope: Envelope | None = identity.envelopes.get(key)
        if envelope is None:
            header = Header.of(identity, direction, needs_grad, width, self._order.ordinal_of(identity), age)
            envelope = Envelope(header, len(self.ranks))
            if age <= _OLDEST_KEPT:
                identity.envelopes[key] = envelope
        return envelope

    def single_envelope(self, name: str, direction: Direction, width: int) -> Envelope:
        """For a message that belongs to no layer's training, and so takes no place in the order of first use."""
        if self.fault is not None:
            raise SyncError(self.fault)
        return _single_envelope(name, direction, width, len(self.ranks))

    def exchange(
        self, envelope: Envelope, message: Array, in_float64: bool = True, transport: Transport | None = None
    ) -> Array:
        """The ranks' messages, one a row; or fewer rows, where they have been merged on the way.

        `message` is a NumPy array, of float64 or of bytes, that starts with `envelope.words`. The headers are checked.
        `in_float64` says that its moments are of float64 input, all of whose digits count. A `transport` stands in
        for the group's own.
        """
        if transport is None:
            transport = self._transport_for(envelope)
        exchange = functools.partial(transport.exchange, envelope, in_float64)
        rows, headers = self._send_from_host(transport, exchange, envelope, message)
        if headers is not None:
            self.check_headers(headers)
        return rows.view(message.dtype).reshape(-1, len(message))

    def exchange_on_device(
        self, envelope: Envelope, tensor: Array, room: Array | None = None, summed: bool = False
    ) -> Array:
        """For a tensor that the group `carries`. The rows come back unchecked, and perhaps as the flat `room`.

        One that it `sums` may be `summed`, and overwritten with the total.
        """
        exchange = self._transport_for(envelope).exchange_on_device
        return self.send(functools.partial(exchange, room, summed), envelope, tensor)

    def _transport_for(self, envelope: Envelope) -> Transport:
        transport = self.transport
        assert transport is not None
        if self.settings.debug:  # a collective of one size first, for runtimes that abort or hang on unequal sizes
            words = envelope.words.astype(np.float32)
            self.check_headers(self._send_from_host(transport, transport.allgather, envelope, words))
        return transport

    def _send_from_host(
        self, transport: Transport, operation: Callable[[Array, Wait], _Result], envelope: Envelope, vector: Array
    ) -> _Result:
        if transport.warn_of_a_detour is not None:
            transport.warn_of_a_detour()
        try:
            return self.send(operation, envelope, vector)
        except UnequalSizes as error:
            headers = [Header.decode_bytes(head) for head in error.heads]
            fault = find_fault(headers, error.senders or self.ranks, self._advice)
            raise self._out_of_step(fault or f"in {envelope.header}, {error}") from None

    def carries(self, envelope: Envelope, tensor: Array) -> bool:
        """Whether this accelerator's tensors can be gathered without passing through the host."""
        return self.transport is not None and self._probe(self.transport.carries, envelope, tensor)

    def sums(self, envelope: Envelope, tensor: Array, in_float64: bool) -> bool:
        """Whether messages on this accelerator are added up instead.

        That costs digits which float64 input needs, and a device cannot ask for a second allreduce.
        """
        if in_float64 or self.transport is None or not is_large(self.ranks):
            return False
        return self._probe(self.transport.sums, envelope, tensor)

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
            if self._timer is None:
                return operation(vector, self.wait(envelope))
            with self._timer(vector):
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
        return self._broken is not None or (self.transport is not None and self.transport.has_left)

    def wait(self, envelope: Envelope) -> Wait:
        return Wait(envelope.header, self.rank, self.ranks, self.settings.timeout, self._lost_error, self._advice)

    def close(self) -> None:
        """For a runtime that shuts down. Peers that wait for this rank get an error."""
        self._break("its runtime or process group was shut down after its forward pass")
        self.is_closed = True
        if self.transport is not None:
            self.transport.close()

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
        mismatch = find_label_mismatch([header for header in headers if header is not None], senders, self._advice)
        if mismatch is not None and mismatch not in self._warned_of:
            self._warned_of.add(mismatch)
            warnings.warn(mismatch, stacklevel=2)

    def _out_of_step(self, fault: str) -> SyncError:
        # Every rank sees the fault, so all count afresh and a job that catches the error can go on.
        self._order = _Order()
        return SyncError(fault)
