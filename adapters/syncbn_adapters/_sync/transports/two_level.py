"""The exchange of a group that spans nodes: shared memory within each, and one message a node between them.

1. A node's ranks gather their messages, compare the headers, and merge the rest.
2. The nodes gather what they have merged, and compare the headers again. Many nodes add it up instead: see `summed.py`.
3. Where only a node's first rank has taken part in that, it hands the result out.

Only if some header differed do all ranks gather their headers, by the same way, so that the fault can be named.
"""

from __future__ import annotations

import collections
import contextlib
import enum
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from syncbn_core import SyncError, merge_moments, reduce_gradient_sums
from syncbn_core.arrays import Array
from syncbn_core.collective import UnequalSizes, Wait
from syncbn_core.message import (
    CHECKED_WORDS,
    HEADER_WORDS,
    MERGEABLE,
    WITH_MOMENTS,
    Header,
    read_gradient_sums,
    read_moments,
    write_message,
)
from syncbn_core.scope import Ranks

from ..fault_reports import FaultReports
from ..hosts import NodeWait
from ..transport import Transport
from .node_link import NodeLink
from .shared_memory import SharedMemory

_WORD = 8  # bytes
_HEADER_BYTES = _WORD * HEADER_WORDS


class Verdict(enum.IntEnum):
    """All ranks come to the same one."""

    AGREED = 0
    DIFFERING = 1  # some headers; if it is only their labels, the result holds
    UNEQUAL = 2  # the sizes, so that there is no result


class Topology(NamedTuple):
    nodes: Sequence[Ranks]  # those who share memory; a rank that cannot is a node by itself
    groups: Sequence[Ranks]  # several, where the runtime has no channel for one alone
    by_first_ranks: bool  # whether only those use the runtime


def merge_rows(header: Header, rows: Array) -> Array:
    """One message that says the same as these gathered ones. It has the header of the first."""
    if len(rows) == 1:
        return rows[0]
    with np.errstate(all="ignore"):
        if header.direction in WITH_MOMENTS:
            count, *vectors = merge_moments(read_moments(rows, header.width))
        else:
            count, *vectors = 0.0, *reduce_gradient_sums(read_gradient_sums(rows, header.width))
    return write_message(rows[0, :HEADER_WORDS], [count], *vectors)


def message_of_node(header: Header, rows: Array) -> Array:
    """What the nodes compare, from the bytes of its ranks: their merged message, or else only the header."""
    if header.direction in MERGEABLE:
        return merge_rows(header, rows.view(np.float64))
    return rows[0, :_HEADER_BYTES].view(np.float64)


class TwoLevel(Transport):
    """`memory` is None on a node of one rank, and `link` on a rank that does not use the runtime."""

    def __init__(
        self,
        name: str,
        topology: Topology,
        rank: int,
        memory: SharedMemory | None,
        link: NodeLink | None,
        reports: FaultReports | None,
    ) -> None:
        self.name, self.topology, self._memory, self._link, self._reports = name, topology, memory, link, reports
        self._warned_of: set[bytes] = set()
        self._senders = [member for node in topology.nodes for member in node]  # in the order of gathered rows

        group_of = {member: group for group in topology.groups for member in group}
        node_of = {member: number for number, node in enumerate(topology.nodes) for member in node}
        row_of = {member: row for row, member in enumerate(self._senders)}
        self._node = topology.nodes[node_of[rank]]
        self._is_first = rank == self._node[0]
        self._node_in_group = [group_of[rank].index(member) for member in self._node]
        self._first_rows = [row_of[node[0]] for node in topology.nodes]
        self._own_rows = [row_of[member] for member in group_of[rank]]
        self._own_nodes = sorted({node_of[member] for member in group_of[rank]})
        self._compared_with = [node_of[group_of[node[0]][0]] for node in topology.nodes]  # the first of its group

    def exchange(self, header: Header, in_float64: bool, message: Array, wait: Wait) -> tuple[Array, Array | None]:
        with self._together(wait):
            verdict, result = self._exchange(header, in_float64, message, wait)
            if verdict is Verdict.AGREED:
                return result, None
            notes = self._allgather(np.append(header.encode(), message.nbytes), wait)
        if verdict is Verdict.UNEQUAL:
            notes = notes[np.argsort(self._senders)]
            unequal = UnequalSizes(notes[:, -1].astype(int).tolist(), [note.tobytes() for note in notes])
            unequal.senders = sorted(self._senders)
            raise unequal
        return result, notes[self._own_rows, :HEADER_WORDS]

    def allgather(self, vector: Array, wait: Wait) -> Array:
        """With no check, and so only for vectors of one size, such as headers."""
        with self._together(wait):
            return self._allgather(vector, wait)[self._own_rows]

    @contextlib.contextmanager
    def _together(self, wait: Wait) -> Iterator[None]:
        """A rank that fails leaves others waiting for it on either level, so it tells them."""
        if self._reports is not None:
            self._reports.attend(wait)
        try:
            yield
        except BaseException as error:
            if self._reports is not None:
                self._reports.tell_failure(error, wait)
            if self._memory is not None:
                self._memory.close()
            raise

    def _exchange(self, header: Header, in_float64: bool, message: Array, wait: Wait) -> tuple[Verdict, Array]:
        header, flagged = self._within_node(header, np.append(message.view(np.uint8), np.uint8(in_float64)), wait)
        if self._reports is not None and self._is_first:
            self._reports.offer((header, flagged.shape[1]))
        rows, in_float64 = flagged[:, :-1].copy(), flagged[:, -1].any()
        result_bytes = rows.shape[1] * (1 if header.direction in MERGEABLE else len(self._own_rows))
        verdict, result = Verdict.UNEQUAL, None
        if self._link is not None:
            with contextlib.suppress(UnequalSizes):
                verdict, result = self._between_nodes(self._link, header, in_float64, rows, wait)
        result = np.zeros(result_bytes, np.uint8) if result is None else result.reshape(-1).view(np.uint8)
        if self.topology.by_first_ranks and self._memory is not None:
            parcel = np.concatenate((np.full(_WORD, verdict, np.uint8), result))
            self._memory.hand_out(parcel, self._wait_in_node(wait, names_the_late=False))
            verdict, result = Verdict(parcel[0]), parcel[_WORD:]
        return verdict, result

    def _within_node(self, header: Header, message: Array, wait: Wait) -> tuple[Header, Array]:
        """The call that the node is in, and its rows of bytes. The first has NaN for header words that differ.

        A node at odds with itself still joins the others, which wait for it. Gloo aborts on unequal sizes, so it asks
        them which call they are in. Without a side channel it takes the one that most of its ranks are in.
        """
        if self._memory is None:
            return header, message[None]
        try:
            rows = self._memory.allgather(message, self._wait_in_node(wait))
            starts = [row[:_HEADER_BYTES].tobytes() for row in rows]
            sizes = [message.nbytes] * len(rows)
        except UnequalSizes as error:
            rows, starts, sizes = None, [head[:_HEADER_BYTES] for head in error.heads], error.sizes
        if rows is not None and len(set(starts)) == 1:
            return header, rows
        [((start, size), _)] = collections.Counter(zip(starts, sizes)).most_common(1)
        header = Header.decode_bytes(start) or header
        if rows is None and self._reports is not None:
            header, size = self._reports.ask_for_call((header, size), self._is_first, len(self.topology.nodes), wait)
        heads = np.frombuffer(b"".join(starts)).reshape(len(starts), -1)
        rows = np.zeros((len(starts), size), np.uint8) if rows is None else rows
        rows[0, :_HEADER_BYTES] = np.where((heads == heads[0]).all(0), heads[0], np.nan).view(np.uint8)
        return header, rows

    def _between_nodes(
        self, link: NodeLink, header: Header, in_float64: bool, rows: Array, wait: Wait
    ) -> tuple[Verdict, Array | None]:
        if header.direction in MERGEABLE:
            own = message_of_node(header, rows)
            gathered = link.allgather(own.view(np.uint8), [own.nbytes] * len(self.topology.nodes), wait)
            messages = gathered.view(np.float64).reshape(-1, len(own))
            heads, result = messages[:, :HEADER_WORDS], messages[self._own_nodes]
            if self.topology.by_first_ranks:  # so that little is handed out; otherwise the caller merges them faster
                result = merge_rows(header, result)
        else:
            gathered = self._gather_rows(link, rows, wait)
            heads, result = gathered[self._first_rows, :_HEADER_BYTES].view(np.float64), gathered[self._own_rows]
        return self._judge(heads == heads[self._compared_with], heads), result

    def _judge(self, matches: Array, evidence: Array) -> Verdict:
        if matches.all():
            return Verdict.AGREED
        if matches[:, :CHECKED_WORDS].all():  # only labels differ, which is worth one warning
            if evidence.tobytes() in self._warned_of:
                return Verdict.AGREED
            self._warned_of.add(evidence.tobytes())
        return Verdict.DIFFERING

    def _gather_rows(self, link: NodeLink, rows: Array, wait: Wait) -> Array:
        length = rows.shape[1]
        joined = link.allgather(rows.reshape(-1), [len(node) * length for node in self.topology.nodes], wait)
        return joined.reshape(len(self._senders), length)

    def _allgather(self, vector: Array, wait: Wait) -> Array:
        own = vector.view(np.uint8)
        try:
            rows = own[None] if self._memory is None else self._memory.allgather(own, self._wait_in_node(wait))
            if self._link is None:
                gathered = np.zeros((len(self._senders), len(own)), np.uint8)
            else:
                gathered = self._gather_rows(self._link, rows, wait)
        except UnequalSizes:
            raise SyncError(
                f"{wait.call} on rank {wait.rank} met a collective that is not a batch norm's. "
                f"{wait.advice.with_order(wait.advice.other_steps)}"
            ) from None
        if self.topology.by_first_ranks and self._memory is not None:
            self._memory.hand_out(gathered.reshape(-1), self._wait_in_node(wait, names_the_late=False))
        return gathered.view(vector.dtype)

    def _wait_in_node(self, wait: Wait, names_the_late: bool = True) -> NodeWait:
        return NodeWait(wait, self._node_in_group, self._reports, names_the_late)
