"""Ending a world on a runtime that can be shut down and started again without leaving a trace of it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from syncbn_core.collective import World

from ._group import Group


def call_before(library: Any, function_name: str, action: Callable[[], None]) -> None:
    """Wrap a function of the runtime's ctypes library, which every spelling of the public call goes through."""
    function = getattr(library, function_name)

    def wrapped(*args: Any) -> Any:
        action()
        return function(*args)

    setattr(library, function_name, wrapped)


def leave(world: World | None) -> None:
    """At once, not at garbage collection: a peer that waits for this rank in shared memory must learn that it left."""
    if world is not None:
        for group in world.groups.values():
            if isinstance(group, Group):
                group.close()
