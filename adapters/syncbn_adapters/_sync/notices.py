"""What the ranks of a group tell each other when their collective cannot: who is waiting, and what has failed."""

from __future__ import annotations

import itertools
import json
import time
from collections.abc import Sequence

from syncbn_core.arrays import Array
from syncbn_core.collective import Noticeboard, Wait
from syncbn_core.errors import SyncError, add_context
from syncbn_core.scope import Ranks

_FIRST_LOOK, _RAREST_LOOK = 0.5, 5.0  # seconds; a thousand waiting ranks must not swamp the board
_PATIENCE_FOR_HEADERS = 10.0  # seconds


class Notices:
    """One group's topics on the job's noticeboard. `name` is the same on its ranks, and no other group's."""

    def __init__(self, board: Noticeboard, name: str, ranks: Ranks, rank: int) -> None:
        self._board = board
        self._name = name
        self._ranks = ranks
        self._rank = rank
        self._exchanges = itertools.count()
        self._knows_of_a_failure = False

    def attend(self, wait: Wait) -> None:
        """For each exchange, on every rank. A long wait then learns who is late, and ends if a peer fails."""
        topic, next_look, has_signed = f"{self._name}/waiting/{next(self._exchanges)}", _FIRST_LOOK, False

        def ask_around(waited: float, due: float) -> Sequence[int]:
            nonlocal next_look, has_signed
            if waited >= next_look:
                next_look = waited + min(waited / 2, _RAREST_LOOK)
                if (failure := self.first_failure()) is not None:
                    raise wait.ended_by(failure)
            if not has_signed and waited >= due / 3:  # early enough for those who have waited longer
                has_signed = True
                self._board.post(topic, str(self._rank))
            waiting = set(map(int, self._board.read(topic))) if waited >= due else set()
            return [index for index, rank in enumerate(self._ranks) if rank not in waiting] if waiting else ()

        wait.ask_around = ask_around

    def first_failure(self) -> str | None:
        failure = next(iter(self._board.read(f"{self._name}/failed")), None)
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
            self._board.post(f"{self._name}/failed", str(error) if isinstance(error, SyncError) else in_words)

    def compare_headers(self, occasion: str, words: Array) -> dict[int, list[float]]:
        """The header of each rank that soon has the same occasion. It needs no place in the order of collectives."""
        topic, deadline = f"{self._name}/headers/{occasion}", time.monotonic() + _PATIENCE_FOR_HEADERS
        self._board.post(topic, json.dumps([self._rank, words.tolist()]))
        while len(lines := self._board.read(topic)) < len(self._ranks) and time.monotonic() < deadline:
            time.sleep(_FIRST_LOOK)
        return dict(sorted(map(json.loads, lines)))
