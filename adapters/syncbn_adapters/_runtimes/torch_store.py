"""torch.distributed's store as a side channel."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import Any

from syncbn_core.collective import SideChannel

from .._torch.common.compat import default_store

_PATIENCE = 2.0  # seconds


class StoreChannel(SideChannel):
    """It is used when something is already wrong, perhaps with the store's own host. So it never raises or blocks."""

    def __init__(self) -> None:
        self._unanswered: threading.Thread | None = None

    def post(self, topic: str, line: str) -> None:
        self._ask(lambda store: store.append(f"syncbn/{topic}", " ".join(line.splitlines()) + "\n"))

    def read(self, topic: str) -> list[str]:
        # Unlike `get`, this does not wait for the key.
        return (self._ask(lambda store: store.compare_set(f"syncbn/{topic}", "", "")) or b"").decode().splitlines()

    def _ask(self, request: Callable[[Any], bytes | None]) -> bytes | None:
        if self._unanswered is not None and self._unanswered.is_alive():
            return None
        answers: list[bytes | None] = []

        def ask() -> None:
            with contextlib.suppress(RuntimeError, ValueError):  # the store's host has died, or the job has ended
                answers.append(request(default_store()))

        thread = threading.Thread(target=ask, name="syncbn-side-channel", daemon=True)
        thread.start()
        thread.join(_PATIENCE)
        if not answers:
            self._unanswered = thread
        return answers[0] if answers else None
