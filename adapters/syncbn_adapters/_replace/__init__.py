"""Changing another library for a while."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import contextmanager

_ABSENT = object()


@contextmanager
def replaced_attribute(owner: object, name: str, value: object) -> Iterator[None]:
    """Of a class or a module. What the program itself assigns to it meanwhile stays."""
    before = vars(owner).get(name, _ABSENT)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if vars(owner).get(name) is value:
            delattr(owner, name) if before is _ABSENT else setattr(owner, name, before)


def is_reassigned(cls: type, forward: Callable[..., object]) -> bool:
    """Whether the class's `forward` is a function of the program's. `functools.wraps` does not copy the globals."""
    home = getattr(forward, "__globals__", {}).get("__name__", "")
    is_known = home == cls.__module__ or home.startswith("syncbn_adapters.")
    return not is_known or forward.__qualname__ != f"{cls.__qualname__}.forward"
