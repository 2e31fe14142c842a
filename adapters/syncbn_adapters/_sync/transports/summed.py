"""Two levels for many nodes, which add their messages up by an allreduce rather than gather them."""

from __future__ import annotations

from collections.abc import Callable

import numpy as np

from syncbn_core import Moments
from syncbn_core.arrays import Array
from syncbn_core.collective import Wait
from syncbn_core.message import (
    CHECKED_WORDS,
    COUNT,
    HEADER_WORDS,
    MERGEABLE,
    WITH_MOMENTS,
    Header,
    read_moments,
    write_message,
)
from syncbn_core.summed import CHECKSUM_WORDS, as_addends, checksum_of, from_total, matches

from .node_link import NodeLink
from .two_level import TwoLevel, Verdict, message_of_node

_IN_FLOAT64 = CHECKSUM_WORDS  # a spare word, which counts the addends whose input is float64
_FEWEST_DIGITS = 2.0**-30  # an M2 below this share of the sum of squares has kept less than float32's precision


class Summed(TwoLevel):
    def _between_nodes(
        self, link: NodeLink, header: Header, in_float64: bool, rows: Array, wait: Wait
    ) -> tuple[Verdict, Array | None]:
        # A plain allgather opens with a sum too, since two kinds of collective could not meet and be told apart.
        own = message_of_node(header, rows)
        total = _Sum(header, own, in_float64, len(self.topology.nodes), lambda addend: link.allreduce(addend, wait))
        verdict = self._judge(total.matches[None], total.checksum)
        if not total.matches[:CHECKED_WORDS].all():
            return verdict, None
        if header.direction in MERGEABLE:
            return verdict, total.finish()
        return super()._between_nodes(link, header, in_float64, rows, wait)


class _Sum:
    """The merge of `addends` messages like this one. Making it takes the first collective."""

    def __init__(
        self, header: Header, message: Array, in_float64: bool, addends: int, allreduce: Callable[[Array], Array]
    ) -> None:
        self._header, self._message, self._addends, self._allreduce = header, message, addends, allreduce
        prefix, addend = message[:HEADER_WORDS].tobytes(), self._addend(about=0.0)
        addend[:HEADER_WORDS], addend[_IN_FLOAT64] = checksum_of(prefix), in_float64
        self._total = allreduce(addend)
        self.checksum = self._total[:CHECKSUM_WORDS]
        self.matches = matches(self._total, prefix, addends)

    def _addend(self, about: float | Array) -> Array:
        if self._header.direction not in WITH_MOMENTS:
            return self._message.copy()
        count, mean, m2 = self._read(self._message)
        with np.errstate(all="ignore"):
            _, *vectors = as_addends(Moments(count, mean - about, m2))
        return write_message(np.zeros(HEADER_WORDS), [count], *vectors)

    def _read(self, message: Array) -> Moments:
        return Moments(*(field[0] for field in read_moments(message[None], self._header.width)))

    def finish(self) -> Array:
        """The merged message, once the ranks are known to be in one call. They see the same sums, and so go one way."""
        words, total = self._message[:HEADER_WORDS], self._total
        if self._header.direction not in WITH_MOMENTS:
            return np.concatenate((words, total[COUNT:]))
        with np.errstate(all="ignore"):
            sums = self._read(total)
            count, mean, m2 = from_total(sums, self._addends)
            if total[_IN_FLOAT64] or (m2 < _FEWEST_DIGITS * sums.m2).any():
                # About the mean that has just been found, nothing cancels.
                _, offset, m2 = from_total(self._read(self._allreduce(self._addend(about=mean))), self._addends)
                mean = mean + offset
        return write_message(words, [count], mean, m2)
