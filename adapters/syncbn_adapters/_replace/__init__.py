"""Changing another library for a while."""

from __future__ import annotations

from collections.abc import Iterator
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


def is_reassigned(cls: type, method: str) -> bool:
    """Whether the program has put a function of its own in its place. `functools.wraps` does not copy the globals."""
    function = getattr(cls, method)
    home = getattr(function, "__globals__", {}).get("__name__", "")
    is_known = home == cls.__module__ or home.startswith("syncbn_adapters.")
    return not is_known or function.__qualname__ != f"{cls.__qualname__}.{method}"
