"""`patch`: other libraries' synchronised layers become ours. It loads no framework, but waits for the script to."""

from __future__ import annotations

import functools
from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from . import libraries
from .imports import after_import

_LIBRARIES = {
    "torch": libraries.patch_torch,
    "horovod.torch": libraries.patch_horovod,
    "byteps.torch": libraries.patch_byteps,
}

_changes = ExitStack()
_open: list[Patch] = []


class Patch:
    """One call of `patch`. The libraries are restored when the last open one ends."""

    def __init__(self, fuse: bool, on_first_layer: Callable[[Patch], None] | None = None) -> None:
        self.fuse, self._on_first_layer = fuse, on_first_layer
        self.taken: Counter[str] = Counter()  # layers, by the class that the script asked for
        _open.append(self)
        if len(_open) == 1:
            for module, patch_library in _LIBRARIES.items():
                _changes.enter_context(after_import(module, functools.partial(_apply, patch_library)))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self in _open:
            _open.remove(self)
        if not _open:
            _changes.close()

    def adopt(self, layer: Any, asked_for: str) -> None:
        if not self.taken and self._on_first_layer is not None:
            self._on_first_layer(self)
        self.taken[asked_for] += 1
        if self.fuse:
            self._fuse(layer)

    @functools.cached_property
    def _fuse(self) -> Callable[[Any], None]:
        from .._torch.convert.fuse import layer_by_layer

        return layer_by_layer("script")


def _apply(patch_library: Callable[[Any, libraries.Editor], None], module: ModuleType) -> None:
    patch_library(module, libraries.Editor(_changes, _adopt))


def _adopt(layer: Any, asked_for: str) -> None:
    for opened in _open:
        opened.adopt(layer, asked_for)


def patch(fuse: bool = False) -> Patch:
    """From now on, what is built as torch's, Horovod's or BytePS's SyncBatchNorm is our layer.

    So is what torch's converter makes. Plain batch norm layers are left alone. `unpatch` undoes it, as does the end of
    a `with` block on the result; layers that were built meanwhile stay ours.

    Args:
        fuse: also `fuse` each of those layers.
    """
    if not isinstance(fuse, bool):
        raise TypeError(f"patch got fuse={fuse!r}; it takes no model, only fuse=True or False")
    return Patch(fuse)


def unpatch() -> None:
    """Undo every `patch`."""
    _open.clear()
    _changes.close()
