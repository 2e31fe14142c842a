"""What `patch` changes in each library.

A class is changed in place, so that its subclasses and the names that others have bound to it follow. An adapter is
imported only on first use, since it may be that very adapter which is importing the library.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any, NamedTuple


class Editor(NamedTuple):
    changes: ExitStack
    adopt: Callable[[Any, str], None]  # is told of each layer that has become ours, and what it was built as

    def replace(self, owner: object, name: str, value: object) -> None:
        from unittest import mock  # slow to import, and every Python under `syncbn run` loads this file

        self.changes.enter_context(mock.patch.object(owner, name, value, create=True))

    def follow(self, cls: type, method: str, action: Callable[[Any], None]) -> None:
        original = getattr(cls, method)

        @functools.wraps(original)
        def followed(self: Any, *args: Any, **kwargs: Any) -> None:
            original(self, *args, **kwargs)
            action(self)

        self.replace(cls, method, followed)


def _adapter(name: str) -> Any:
    return importlib.import_module(f"syncbn_adapters.{name}")


def _patch_class(cls: Any, public_name: str, adapter: str, editor: Editor) -> None:
    def take(layer: Any) -> None:
        from .._torch.convert.take_over import take_over

        if take_over(_adapter(adapter).SyncBatchNorm, layer):
            editor.adopt(layer, public_name)

    editor.follow(cls, "__init__", take)
    editor.follow(cls, "__setstate__", take)
    editor.replace(cls, "forward", _forward_of_base(cls.forward))


@functools.cache
def _forward_of_base(original: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    """The same in every patch, since each new `forward` of a class makes a new converted class."""

    @functools.wraps(original)
    def forward(self: Any, input: Any) -> Any:
        """For a subclass that names its base, where others call super()."""
        return getattr(type(self), "_forward_of_base", original)(self, input)

    return forward


def patch_torch(torch: Any, editor: Editor) -> None:
    cls, public_name = torch.nn.SyncBatchNorm, "torch.nn.SyncBatchNorm"
    _patch_class(cls, public_name, "torch_distributed", editor)

    @functools.wraps(cls.convert_sync_batchnorm.__func__)
    def convert_sync_batchnorm(_: type, module: Any, process_group: Any = None) -> Any:
        from .._torch.convert.take_over import convert_for_torch

        for layer in convert_for_torch(_adapter("torch_distributed").SyncBatchNorm, module, process_group):
            editor.adopt(layer, public_name)
        return module

    editor.replace(cls, "convert_sync_batchnorm", classmethod(convert_sync_batchnorm))


def patch_horovod(hvd: Any, editor: Editor) -> None:
    if hasattr(hvd, "SyncBatchNorm"):  # not where its extension was never built
        _patch_class(hvd.SyncBatchNorm, "hvd.SyncBatchNorm", "horovod", editor)


def patch_byteps(bps: Any, editor: Editor) -> None:
    """The names of pull request 387, which a build of that request has and no release does."""
    from torch import Tensor

    def take(layer: Any) -> None:
        layer._pools_in_eval_mode = True  # pickles hold it, so the name must stay
        editor.adopt(layer, "bps.SyncBatchNorm")

    @functools.cache
    def layer_class() -> Any:
        cls = _adapter("byteps").SyncBatchNorm
        editor.follow(cls, "__init__", take)
        return cls

    def find(name: str) -> Any:
        if name != "SyncBatchNorm":
            raise AttributeError(f"module {bps.__name__!r} has no attribute {name!r}")
        return layer_class()

    def allgather(tensor: Tensor, name: str | None = None, *, node_local: bool = False) -> Tensor:
        """The tensors of the job's ranks, or of this node's, joined along the first axis."""
        rows: Tensor = _adapter("byteps").allgather(tensor, scope="node" if node_local else "global", name=name)
        return rows.flatten(0, 1) if tensor.dim() else rows

    if "SyncBatchNorm" in vars(bps):
        editor.changes.callback(setattr, bps, "SyncBatchNorm", vars(bps).pop("SyncBatchNorm"))
    editor.replace(bps, "__getattr__", find)
    editor.replace(bps, "allgather", allgather)
    # Ours is done when it returns, so its result serves as the handle.
    poll, synchronize = bps.poll, bps.synchronize
    editor.replace(bps, "allgather_async", allgather)
    editor.replace(bps, "poll", lambda handle: isinstance(handle, Tensor) or poll(handle))
    editor.replace(bps, "synchronize", lambda handle: handle if isinstance(handle, Tensor) else synchronize(handle))
