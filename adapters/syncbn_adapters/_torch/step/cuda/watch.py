"""One thread that looks at what the devices have reported, while the main one may be stuck inside CUDA."""

from __future__ import annotations

import atexit
import functools
import threading
import weakref
from collections.abc import Callable

LOOK_EVERY = 0.25  # seconds

_looks: list[weakref.WeakMethod[Callable[[], bool]]] = []
_exiting = threading.Event()


def keep_watch(look: Callable[[], bool]) -> None:
    """Call this method until it returns False, or its object goes. It may not call CUDA."""
    _looks.append(weakref.WeakMethod(look))
    _start()


@functools.cache
def _start() -> None:
    watcher = threading.Thread(target=_watch, name="syncbn-device-watch", daemon=True)
    watcher.start()
    atexit.register(_dismiss, watcher)


def _watch() -> None:
    is_last_look = False
    while not is_last_look:
        is_last_look = _exiting.wait(LOOK_EVERY)
        _look_around()


def _look_around() -> None:
    for reference in list(_looks):
        if (look := reference()) is None or not look():
            _looks.remove(reference)


def _dismiss(watcher: threading.Thread) -> None:
    """A daemon thread that frees a tensor while Python shuts down aborts the process."""
    _exiting.set()
    watcher.join()
