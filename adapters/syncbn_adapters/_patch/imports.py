"""Acting on a module once somebody else has imported it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


@contextmanager
def after_import(name: str, action: Callable[[ModuleType], None]) -> Iterator[None]:
    """Call `action` at once if the module is loaded, and otherwise when it is, if that is within the block."""
    if sys.modules.get(name) is not None:
        action(sys.modules[name])
        yield
        return
    finder = _Finder(name, action)
    sys.meta_path.insert(0, finder)
    try:
        yield
    finally:
        finder.is_active = False
        sys.meta_path[:] = [other for other in sys.meta_path if other is not finder]


class _Finder:
    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name, self.action, self.is_active = name, action, True
        self._is_searching = False

    def find_spec(self, name: str, path: object = None, target: object = None) -> ModuleSpec | None:
        if name != self.name or self._is_searching or name in sys.modules:
            return None
        self._is_searching = True  # the search below asks this finder too
        try:
            spec = importlib.util.find_spec(name)
        finally:
            self._is_searching = False
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self)  # type: ignore[assignment]
        return spec


class _Loader:
    def __init__(self, loader: Any, finder: _Finder) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self._finder.is_active:
            self._finder.action(module)
