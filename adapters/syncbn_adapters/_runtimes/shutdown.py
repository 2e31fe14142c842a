"""Ending a world on a runtime that can be shut down and started again without leaving a trace of it."""

from __future__ import annotations

import faulthandler
import sys
from collections.abc import Callable
from typing import Any

from syncbn_core.collective import World, log

from .._sync.setup.groups import groups_of

_PATIENCE = 10  # seconds


def call_before(library: Any, function_name: str, action: Callable[[], None]) -> None:
    """Wrap a function of the runtime's ctypes library, which every spelling of the public call goes through."""
    function = getattr(library, function_name)

    def wrapped(*args: Any) -> Any:
        action()
        return function(*args)

    setattr(library, function_name, wrapped)


def limit_after_a_fault(library: Any, function_name: str, current_world: Callable[[], World | None]) -> None:
    """For a shutdown that waits for every rank, and that also runs at exit. A peer that we gave up on may never come.

    Nothing can interrupt that wait, nor can the process end in order while it lasts.
    """
    shutdown = getattr(library, function_name)

    def limited() -> Any:
        world = current_world()
        if world is None or not _has_given_up(world):
            return shutdown()
        log.warning("syncbn: rank %d gave up on a peer, and exits if shutting down takes %d s.", world.rank, _PATIENCE)
        sys.stdout.flush()
        faulthandler.dump_traceback_later(_PATIENCE, file=2, exit=True)
        try:
            return shutdown()
        finally:
            faulthandler.cancel_dump_traceback_later()

    setattr(library, function_name, limited)


def _has_given_up(world: World) -> bool:
    return world.directory.set_up_was_cut_short or any(group.is_broken for group in groups_of(world))


def leave(world: World | None) -> None:
    """At once, not at garbage collection: a peer that waits for this rank in shared memory must learn that it left."""
    if world is not None:
        for group in groups_of(world):
            group.close()
