"""Acting on a module once somebody else has imported it."""

from __future__ import annotations

import importlib.util
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any


class AfterImport:
    """Calls `action` at once if the module is loaded, and otherwise when it is, if that is within the block."""

    def __init__(self, name: str, action: Callable[[ModuleType], None]) -> None:
        self.name, self.action = name, action
        self._is_searching = False

    def __enter__(self) -> None:
        if sys.modules.get(self.name) is not None:
            self.action(sys.modules[self.name])
        else:
            sys.meta_path.insert(0, self)

    def __exit__(self, *error: object) -> None:
        sys.meta_path[:] = [other for other in sys.meta_path if other is not self]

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
    def __init__(self, loader: Any, finder: AfterImport) -> None:
        self._loader, self._finder = loader, finder

    def __getattr__(self, name: str) -> Any:
        return getattr(self._loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self._loader
        self._loader.exec_module(module)
        if self._finder in sys.meta_path:
            self._finder.action(module)
