"""What `patch` does to each library's synchronised layer."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._replace import is_reassigned
from .editor import Editor, adapter_named, is_followed


def _patch_class(cls: Any, adapter: str, editor: Editor) -> None:
    def take(layer: Any) -> None:
        from .._torch.convert.take_over import take_over

        if take_over(adapter_named(adapter).SyncBatchNorm, layer):
            editor.adopt(layer)

    def follow_loading(owner: Any) -> None:
        """A subclass may have a `__setstate__` that never calls its base's."""
        if not hasattr(owner, "_plain_class"):
            if not is_followed(owner.__setstate__):
                editor.follow(owner, "__setstate__", take)
            for subclass in owner.__subclasses__():
                follow_loading(subclass)

    def init_subclass(subclass: Any, /, **options: Any) -> None:
        super(cls, subclass).__init_subclass__(**options)
        follow_loading(subclass)

    editor.follow(cls, "__init__", take)
    follow_loading(cls)
    editor.replace(cls, "__init_subclass__", classmethod(init_subclass))
    if not is_reassigned(cls, cls.forward):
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
    cls = torch.nn.modules.batchnorm.SyncBatchNorm
    _patch_class(cls, "torch_distributed", editor)

    @functools.wraps(cls.convert_sync_batchnorm.__func__)
    def convert_sync_batchnorm(_: type, module: Any, process_group: Any = None) -> Any:
        from .._torch.convert.take_over import convert_for_torch

        for layer in convert_for_torch(adapter_named("torch_distributed").SyncBatchNorm, module, process_group):
            editor.adopt(layer)
        return module

    editor.replace(cls, "convert_sync_batchnorm", classmethod(convert_sync_batchnorm))


def patch_horovod(hvd: Any, editor: Editor) -> None:
    if hasattr(hvd, "SyncBatchNorm"):  # not where its extension was never built
        _patch_class(hvd.SyncBatchNorm, "horovod", editor)


def patch_byteps(bps: Any, editor: Editor) -> None:
    """The names of pull request 387, which a build of that request has and no release does."""
    from torch import Tensor

    def take(layer: Any) -> None:
        layer._pools_in_eval_mode = True  # pickles hold it, so the name must stay
        editor.adopt(layer)

    @functools.cache
    def layer_class() -> Any:
        cls = adapter_named("byteps").SyncBatchNorm
        editor.follow(cls, "__init__", take)
        return cls

    def find(name: str) -> Any:
        if name != "SyncBatchNorm":
            raise AttributeError(f"module {bps.__name__!r} has no attribute {name!r}")
        return layer_class()

    def allgather(tensor: Tensor, name: str | None = None, *, node_local: bool = False) -> Tensor:
        """The tensors of the job's ranks, or of this node's, joined along the first axis."""
        rows: Tensor = adapter_named("byteps").allgather(tensor, scope="node" if node_local else "global", name=name)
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
