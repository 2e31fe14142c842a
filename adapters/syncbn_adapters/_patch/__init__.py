"""`patch`: other libraries' layers become ours. It loads no framework, but waits for the script to."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextlib import ExitStack
from types import ModuleType
from typing import Any

from . import libraries, wrappers
from .editor import Editor
from .imports import AfterImport

_LIBRARIES = (
    ("torch", libraries.patch_torch),
    ("torch", wrappers.watch_ddp),
    ("torch.distributed.fsdp", wrappers.watch_fsdp),
    ("horovod.torch", libraries.patch_horovod),
    ("horovod.torch.optimizer", wrappers.watch_horovod),
    ("byteps.torch", libraries.patch_byteps),
    ("byteps.torch", wrappers.watch_byteps),
    ("byteps.torch.parallel", wrappers.watch_ddp_of_byteps),
)

_changes = ExitStack()
_open: list[Patch] = []


class Patch:
    """One call of `patch`. The libraries are restored when the last open one ends."""

    def __init__(self, fuse: bool, recompute: bool, convert: bool) -> None:
        self.fuse, self.recompute, self.convert = fuse or recompute, recompute, convert
        _open.append(self)
        if len(_open) == 1:
            for module, patch_library in _LIBRARIES:
                _changes.enter_context(AfterImport(module, functools.partial(_apply, patch_library)))

    def __enter__(self) -> None:
        pass

    def __exit__(self, *_: object) -> None:
        if self in _open:
            _open.remove(self)
        if not _open:
            _changes.close()

    @functools.cached_property
    def fuse_layer(self) -> Callable[[Any], None]:
        from .._torch.convert.fuse import layer_by_layer

        return layer_by_layer("script", self.recompute)


def _apply(patch_library: Callable[[Any, Editor], None], module: ModuleType) -> None:
    patch_library(module, Editor(_changes, _adopt, lambda: any(opened.convert for opened in _open)))


def _adopt(layer: Any) -> None:
    if fusing := [opened for opened in _open if opened.fuse]:
        max(fusing, key=lambda opened: opened.recompute).fuse_layer(layer)


def patch(fuse: bool = False, *, recompute: bool = False, convert: bool = False) -> Patch:
    """From now on, what is built as torch's, Horovod's or BytePS's SyncBatchNorm is our layer.

    So is what torch's converter makes. `unpatch` undoes it, as does the end of a `with` block on the result; layers
    that became ours meanwhile stay so.

    Args:
        fuse: also `fuse` each of those layers.
        recompute: the same, with `recompute=True`.
        convert: also take the plain batch norms of each model that DDP, FSDP or `fully_shard` wraps, or that
            Horovod's or BytePS's optimizer is made for.
    """
    for name, flag in ("fuse", fuse), ("recompute", recompute), ("convert", convert):
        if not isinstance(flag, bool):
            raise TypeError(f"patch got {name}={flag!r}; it takes no model, only {name}=True or False")
    return Patch(fuse, recompute, convert)


def unpatch() -> None:
    """Undo every `patch`."""
    _open.clear()
    _changes.close()
