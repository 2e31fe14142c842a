"""A group of ranks gives each message a header, in an envelope that sends it, and checks the headers that return."""

from __future__ import annotations

import functools
import itertools
import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from dataclasses import dataclass
from typing import TypeVar

import numpy as np

from syncbn_core import SyncError
from syncbn_core.arrays import Array
from syncbn_core.collective import Collective, UnequalSizes, Wait, log
from syncbn_core.errors import PLAIN_ADVICE, Advice, add_context, list_ranks
from syncbn_core.faults import find_fault, find_label_mismatch
from syncbn_core.message import (
    ALLGATHER_PREFIX,
    CHECKED_WORDS,
    HEADER_WORDS,
    MERGEABLE,
    MOMENTS_PREFIX,
    Direction,
    Header,
    Identity,
)
from syncbn_core.scope import Ranks
from syncbn_core.settings import Settings
from syncbn_core.summed import checksum_of, matches

from .fault_reports import FaultReports
from .hosts import NodeHosts
from .transport import DeviceRoute, Transport, is_large

_Result = TypeVar("_Result")
WaitTimer = Callable[[Array], AbstractContextManager[None]]

_MOST_SINGLES = 256
_MOST_GATHERED = 2**20  # words of an allgather's gradients, from all ranks together
_OLDEST_KEPT = 1024  # a forward whose graph is retained for good gets older with every step


@dataclass(eq=False)
class Group:
    ranks: Ranks
    rank: int
    settings: Settings
    transport: Transport | None = None
    nodes: Sequence[str] = ()  # of every rank that took part in the set-up
    reports: FaultReports | None = None
    lost_error: type[SyncError] = SyncError
    advice: Advice = PLAIN_ADVICE
    hosts: NodeHosts | None = None

    def __post_init__(self) -> None:
        self.alone = self.transport is None
        self.is_closed = False
        self.fault: SyncError | None = None  # found after its call had returned; every later call raises it
        # The first message from a CUDA device sets the mailbox up, or finds that there can be none.
        self.may_have_mailbox = self.hosts is not None and self.hosts.are_the_group and not is_large(self.ranks)
        if self.transport is not None and self.transport.largest_in_step:  # the other groups wait for its messages
            self.may_have_mailbox = False
        self.mailbox: DeviceRoute | None = None
        self.broken: str | None = None
        self._warned_of: set[str] = set()
        # Layers are counted by first use, not by construction: a rank may build some that it never synchronises.
        self._order = itertools.count(1)
        self._singles: dict[object, Envelope] = {}
        self.gathers = 0  # those that will have a backward pass
        self.pid = os.getpid()
        self.timer: WaitTimer | None = None
        self._choose_shortcut()

    def _choose_shortcut(self) -> None:
        is_usual = not self.settings.debug and self.broken is None and self.timer is None
        self.shortcut = self.transport.shortcut if is_usual and self.transport is not None else None

    @contextmanager
    def timed_by(self, timer: WaitTimer) -> Iterator[None]:
        """In this block every message is sent inside `timer(message)`."""
        self.timer = timer
        self._choose_shortcut()
        try:
            yield
        finally:
            self.timer = None
            self._choose_shortcut()

    def envelope(
        self, identity: Identity, direction: Direction, needs_grad: bool, width: int, number: int = 0
    ) -> Envelope:
        """For a message that belongs to the layer's call with this number."""
        if self.fault is not None:
            raise self.late_fault()
        age = identity.calls - number
        key = (self._order, direction, needs_grad, width, age)
        envelope: Envelope | None = identity.in_groups.get(key)
        if envelope is None:
            ordinal = 0  # for `moments`, whose callers come and go
            if not (identity.name or "").startswith(MOMENTS_PREFIX):
                if self._order not in identity.in_groups:
                    identity.introduce(not self.alone)
                    identity.in_groups[self._order] = next(self._order)
                ordinal = identity.in_groups[self._order]
            envelope = Envelope(self, Header.of(identity, direction, needs_grad, width, ordinal, age))
            if age <= _OLDEST_KEPT:
                identity.in_groups[key] = envelope
        return envelope

    def single_envelope(
        self, name: str, direction: Direction, width: int, needs_grad: bool = False, age: int = 0
    ) -> Envelope:
        """For a message that belongs to no layer's training, and so takes no place in the order of first use."""
        if self.fault is not None:
            raise self.late_fault()
        key = (name, direction, width, needs_grad, age)
        if key not in self._singles:
            self._singles = self._singles if len(self._singles) < _MOST_SINGLES else {}
            self._singles[key] = Envelope(self, Header.of(Identity(name), direction, needs_grad, width, 0, age))
        return self._singles[key]

    def give_up(self, reason: str) -> None:
        """Peers that wait for this rank on its node get an error, and so do their devices."""
        self.broken = reason
        self._choose_shortcut()
        if self.hosts is not None:
            self.hosts.memory.close()
        if self.mailbox is not None:
            self.mailbox.leave()

    def note_late_fault(self, error: SyncError) -> None:
        """From any thread."""
        if self.fault is None:
            self.fault = type(error)(f"{error} (Found after the call, as the host does not wait for the device.)")
            log.error("syncbn: %s", self.fault)  # there may be no later call to raise it

    def late_fault(self) -> SyncError:
        """For a later call to raise."""
        assert self.fault is not None
        self.give_up(f"{list_ranks(self.ranks)} are out of step since a fault on their devices")
        return type(self.fault)(*self.fault.args)

    @property
    def is_broken(self) -> bool:
        return self.broken is not None or (self.hosts is not None and self.hosts.memory.has_left)

    def close(self) -> None:
        """For a runtime that shuts down."""
        self.give_up("its runtime or process group was shut down after its forward pass")
        self.is_closed = True
        if self.mailbox is not None:
            self.mailbox.finish()

    def name_on_device(self, runtime_name: str) -> str | None:
        """How a device's tensors have travelled so far; None if they have not, or only by way of the host."""
        if self.mailbox is not None:
            return self.mailbox.name
        return None if self.transport is None else self.transport.name_on_device(runtime_name)

    def check_summed_headers(self, envelope: Envelope, checksum: Array) -> None:
        """For a device's sum whose checksum has failed. The ranks learn of it at different points of their work."""
        occasion = checksum.tobytes().hex()
        if occasion in self._warned_of:
            return
        if self.reports is not None and (headers := self.reports.compare_headers(occasion, envelope.words)):
            self.check_headers(np.array(list(headers.values())), list(headers))
        if not matches(checksum, envelope.prefix, len(self.ranks))[:CHECKED_WORDS].all():
            raise self.out_of_step(
                f"{envelope.header} on rank {self.rank} met another layer or call on some rank of its group, which "
                f"SYNCBN_DEBUG=1 names. {self.advice.with_order(self.advice.other_layers)}"
            )
        self._warned_of.add(occasion)

    def check_headers(self, rows: Array, senders: Sequence[int] | None = None) -> None:
        headers, senders = [Header.decode(row) for row in rows], senders or self.ranks
        fault = find_fault(headers, senders, self.advice)
        if fault is not None:
            raise self.out_of_step(fault)
        mismatch = find_label_mismatch([header for header in headers if header is not None], senders, self.advice)
        if mismatch is not None and mismatch not in self._warned_of:
            self._warned_of.add(mismatch)
            warnings.warn(mismatch, stacklevel=2)

    def out_of_step(self, fault: str) -> SyncError:
        # Every rank sees the fault, so all count afresh and a job that catches the error can go on.
        self._order = itertools.count(1)
        return SyncError(fault)


@functools.cache
def solo_group(settings: Settings) -> Group:
    """For calls that send nothing. There is one, since layers keep their envelopes for each group."""
    return Group((0,), 0, settings)


class Envelope:
    """For one kind of message of one layer in one group. Made once, so that a step pays nothing for its header."""

    __slots__ = ("group", "header", "in_float32", "is_bulky", "on_device", "prefix", "words")

    def __init__(self, group: Group, header: Header) -> None:
        self.group, self.header, self.words = group, header, header.encode()
        self.prefix: bytes = self.words.tobytes()
        self.in_float32: Array = self.words.astype(np.float32)
        self.on_device: dict[object, Array] = {}  # a framework's copies of `words`, and of their checksum
        # An allgather's gradient has a part for each rank, so to gather it would take the square of the group.
        is_long = 2 * header.width * len(group.ranks) > _MOST_GATHERED
        self.is_bulky = is_long and header.direction in MERGEABLE and header.label.startswith(ALLGATHER_PREFIX)

    def exchange(self, message: Array, in_float64: bool = True, transport: Transport | None = None) -> Array:
        """The ranks' messages, one a row; or fewer rows, where they have been merged on the way.

        `message` is a NumPy array, of float64 or of bytes, that starts with `words`. The headers are checked.
        `in_float64` says that its moments are of float64 input, all of whose digits count. A `transport` stands in
        for the group's own.
        """
        if transport is None:
            transport = self.transport()
        if self.is_bulky and (channel := transport.channel) is not None and self._probe(channel.can_sum, message):
            return self._add_up(channel, message)[None]
        exchange = functools.partial(transport.exchange, self.header, in_float64)
        rows, headers = self._send_from_host(transport, exchange, message)
        if headers is not None:
            self.group.check_headers(headers)
        return rows.view(message.dtype).reshape(-1, len(message))

    def _add_up(self, channel: Collective, message: Array) -> Array:
        message[:HEADER_WORDS] = checksum_of(self.prefix)
        try:
            total = self.send(channel.allreduce, message)
        except UnequalSizes:
            raise self.group.out_of_step(
                f"{self.header} met a call of another size. {self.group.advice.keep_order}"
            ) from None
        if not matches(total, self.prefix, len(self.group.ranks)).all():
            self.group.check_summed_headers(self, total[:HEADER_WORDS])
        return total

    def exchange_on_device(self, tensor: Array, room: Array | None = None, summed: bool = False) -> Array:
        """For a tensor that the group `carries`. The rows come back unchecked, and perhaps as the flat `room`.

        One that it `sums` may be `summed`, and overwritten with the total.
        """
        exchange = self.transport().exchange_on_device
        return self.send(functools.partial(exchange, room, summed), tensor)

    def cut_short(self) -> None:
        self.group.give_up(f"{list_ranks(self.group.ranks)} are out of step since {self.header} was cut short")

    def transport(self) -> Transport:
        """The group's, for one message."""
        transport = self.group.transport
        assert transport is not None
        if self.group.settings.debug:  # first a collective of one size, for runtimes that abort on unequal ones
            self.group.check_headers(self._send_from_host(transport, transport.allgather, self.in_float32))
        return transport

    def _send_from_host(
        self, transport: Transport, operation: Callable[[Array, Wait], _Result], vector: Array
    ) -> _Result:
        if transport.warn_of_a_detour is not None:
            transport.warn_of_a_detour()
        try:
            return self.send(operation, vector)
        except UnequalSizes as error:
            raise self.at_odds(error) from None

    def at_odds(self, error: UnequalSizes) -> SyncError:
        senders = error.senders or self.group.ranks
        fault = find_fault([Header.decode_bytes(head) for head in error.heads], senders, self.group.advice)
        on_device = [rank for rank, size in zip(senders, error.sizes) if size == self.in_float32.nbytes]
        if fault is None and on_device:
            fault = (
                f"{self.header} has CUDA tensors only on {list_ranks(on_device)}. Use one kind of device on every rank "
                "of a group, or set SYNCBN_TRANSPORT=runtime."
            )
        return self.group.out_of_step(fault or f"in {self.header}, {error}")

    def carries(self, tensor: Array) -> bool:
        """Whether this accelerator's tensors can be gathered without passing through the host."""
        return self.group.transport is not None and self._probe(self.group.transport.carries, tensor)

    def sums(self, tensor: Array, in_float64: bool) -> bool:
        """Whether messages on this accelerator are added up instead.

        That costs digits which float64 input needs, and a device cannot ask for a second allreduce.
        """
        if self.group.transport is None or self.header.direction not in MERGEABLE:
            return False
        if (in_float64 or not is_large(self.group.ranks)) and not self.is_bulky:
            return False
        return self._probe(self.group.transport.sums, tensor)

    def _probe(self, ask: Callable[[Array, Callable[[], Wait]], bool], tensor: Array) -> bool:
        try:
            return ask(tensor, self.wait)
        except RuntimeError as error:
            add_context(error, f"in {self.header} on rank {self.group.rank}")
            raise

    def send(self, operation: Callable[[Array, Wait], _Result], vector: Array) -> _Result:
        """`run` for a message of the job's, whose wait may be timed."""
        return self.run(operation, vector, self.group.timer)

    def run(
        self, operation: Callable[[Array, Wait], _Result], vector: Array, timer: WaitTimer | None = None
    ) -> _Result:
        """Run one of the transport's operations under a clock, and put the layer's name on what it raises."""
        if self.group.broken is not None:
            raise SyncError(f"{self.header} cannot run: {self.group.broken}. Restart the job.")
        if os.getpid() != self.group.pid:
            raise SyncError(
                f"{self.header} was called in a forked process, such as a DataLoader worker, which is not a rank. "
                "Call it there in eval mode or inside unsynced()."
            )
        try:
            if timer is None:
                return operation(vector, self.wait())
            with timer(vector):
                return operation(vector, self.wait())
        except UnequalSizes:
            raise
        except (SyncError, KeyboardInterrupt):
            # The abandoned collective may still complete, and would pair each later message with the wrong one.
            self.cut_short()
            raise
        except Exception as error:
            add_context(error, f"in {self.header} on rank {self.group.rank}")
            raise

    def wait(self) -> Wait:
        group = self.group
        return Wait(self.header, group.rank, group.ranks, group.settings.timeout, group.lost_error, group.advice)
