"""What the ranks of a group tell each other when their collective cannot: who is waiting, and what has failed."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Sequence

import numpy as np

from syncbn_core.arrays import Array
from syncbn_core.collective import SideChannel, Wait
from syncbn_core.errors import SyncError, add_context
from syncbn_core.message import Header
from syncbn_core.scope import Ranks

Call = tuple[Header, int]  # with the bytes of its message

_FIRST_LOOK, _RAREST_LOOK = 0.5, 5.0  # seconds; a thousand waiting ranks must not swamp the channel
_PATIENCE_FOR_HEADERS = 10.0  # seconds


class FaultReports:
    """One group's topics on the job's side channel. `name` is the same on its ranks, and no other group's."""

    def __init__(self, channel: SideChannel, name: str, ranks: Ranks, rank: int) -> None:
        self._channel, self._name, self._ranks, self._rank = channel, name, ranks, rank
        self._exchanges = itertools.count()
        self._knows_of_a_failure = False
        self._calls = ""  # the topic of the present exchange's calls
        self._offer: Call | None = None

    def attend(self, wait: Wait) -> None:
        """For each exchange, on every rank. A long wait then learns who is late, and ends if a peer fails."""
        number = next(self._exchanges)
        topic, next_look, has_signed = f"{self._name}/waiting/{number}", _FIRST_LOOK, False
        self._calls, self._offer = f"{self._name}/calls/{number}", None

        def ask_around(waited: float, due: float) -> Sequence[int]:
            nonlocal next_look, has_signed
            if waited >= next_look:
                next_look = waited + min(waited / 2, _RAREST_LOOK)
                if (failure := self.first_failure()) is not None:
                    raise wait.ended_by(failure)
                if self._offer is not None and self._channel.read(self._calls):
                    self._post_call(self._offer, is_sure=True)
                    self._offer = None
            if not has_signed and waited >= due / 3:  # early enough for those who have waited longer
                has_signed = True
                self._channel.post(topic, str(self._rank))
            waiting = set(map(int, self._channel.read(topic))) if waited >= due else set()
            return [index for index, rank in enumerate(self._ranks) if rank not in waiting] if waiting else ()

        wait.ask_around = ask_around

    def offer(self, call: Call) -> None:
        """This node's, to be told to any node that asks while this rank waits."""
        self._offer = call

    def ask_for_call(self, guess: Call, speaks: bool, nodes: int, wait: Wait) -> Call:
        """For the ranks of a node at odds with itself: the call of one that is not, or else the first guess."""
        lines: list[tuple[bool, list[float], int, int]] = []

        def is_answered() -> bool:
            lines[:] = map(json.loads, self._channel.read(self._calls))
            return len(lines) >= nodes or any(is_sure for is_sure, *_ in lines)

        if speaks:
            self._post_call(guess, is_sure=False)
        wait.until(is_answered)
        _, words, size, _ = max(lines, key=lambda line: line[0])
        return Header.decode(np.array(words)) or guess[0], size

    def _post_call(self, call: Call, is_sure: bool) -> None:
        # With the rank, since some stores take a line that is there already for posted.
        self._channel.post(self._calls, json.dumps([is_sure, call[0].encode().tolist(), call[1], self._rank]))

    def first_failure(self) -> str | None:
        failure = next(iter(self._channel.read(f"{self._name}/failed")), None)
        self._knows_of_a_failure |= failure is not None
        return failure

    def tell_failure(self, error: BaseException, wait: Wait) -> None:
        """Unless a peer has failed first. An error of the runtime's own then gains that cause."""
        if isinstance(error, Exception) and not isinstance(error, SyncError):
            time.sleep(_FIRST_LOOK)  # a connection breaks before a dead rank's neighbours find it gone
            if (failure := self.first_failure()) is not None:
                add_context(error, f"after a peer's failure ({failure})")
        if not self._knows_of_a_failure:
            in_words = f"in {wait.call} on rank {self._rank}: {error!r}"
            self._channel.post(f"{self._name}/failed", str(error) if isinstance(error, SyncError) else in_words)

    def compare_headers(self, occasion: str, words: Array) -> dict[int, list[float]]:
        """The header of each rank that soon has the same occasion. It needs no place in the order of collectives."""
        topic, deadline = f"{self._name}/headers/{occasion}", time.monotonic() + _PATIENCE_FOR_HEADERS
        self._channel.post(topic, json.dumps([self._rank, words.tolist()]))
        while len(lines := self._channel.read(topic)) < len(self._ranks) and time.monotonic() < deadline:
            time.sleep(_FIRST_LOOK)
        return dict(sorted(map(json.loads, lines)))
