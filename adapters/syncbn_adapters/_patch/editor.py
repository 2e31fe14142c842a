"""How `patch` changes a library. A class is changed in place, so that subclasses and names bound earlier follow."""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple

from .._replace import replaced_attribute


class Editor(NamedTuple):
    changes: ExitStack
    adopt: Callable[[Any], None]  # is told of each layer that has become ours
    converts: Callable[[], bool]  # whether plain layers are wanted too

    def replace(self, owner: object, name: str, value: object) -> None:
        self.changes.enter_context(replaced_attribute(owner, name, value))

    def follow(self, cls: type, method: str, action: Callable[[Any], None]) -> None:
        original = getattr(cls, method)

        @functools.wraps(original)
        def followed(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            action(self)

        self.replace(cls, method, followed)

    def precede(self, cls: type, method: str, action: Callable[[dict[str, Any]], None]) -> None:
        """`action` gets the call's arguments by name."""
        import inspect  # slow to import, and `import syncbn` loads this file

        original = getattr(cls, method)
        names = inspect.signature(original).parameters

        @functools.wraps(original)
        def preceded(*args: Any, **kwargs: Any) -> None:
            action({**dict(zip(names, args)), **kwargs})
            original(*args, **kwargs)

        self.replace(cls, method, preceded)


def is_followed(method: object) -> bool:
    return getattr(method, "__globals__", None) is globals()


def adapter_named(name: str) -> Any:
    """Only on first use, since it may be that very adapter which is importing the library."""
    return importlib.import_module(f"syncbn_adapters.{name}")
