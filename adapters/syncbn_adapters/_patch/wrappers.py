"""Where a script says which model its ranks train together. Its layers get their names there, and are converted."""

from __future__ import annotations

import sys
from collections.abc import Callable
from typing import Any

from .editor import Editor, adapter_named

_NAMES = "syncbn_adapters._torch.call.names"


def _convert(editor: Editor, adapter: str, model: Any, replicas: Any) -> None:
    from .._torch.convert.take_over import convert_replicas

    for layer in convert_replicas(adapter_named(adapter).SyncBatchNorm, model, replicas):
        editor.adopt(layer)


def _wrap(editor: Editor, adapter: str, model: Any, replicas: Any = None) -> None:
    from torch import nn

    if isinstance(model, nn.Module):  # or the wrapper has an error of its own
        if editor.converts():
            _convert(editor, adapter, model, replicas)
        if _NAMES in sys.modules:  # or no layer is ours
            sys.modules[_NAMES].name_from_wrapper(model)


def _watch_wrapper(cls: type, adapter: str, editor: Editor) -> None:
    def wrap(given: dict[str, Any]) -> None:
        group = given.get("process_group")
        _wrap(editor, adapter, given.get("module"), given.get("device_mesh") if group is None else group)

    editor.precede(cls, "__init__", wrap)


def watch_ddp(torch: Any, editor: Editor) -> None:
    cls = torch.nn.parallel.DistributedDataParallel
    _watch_wrapper(cls, "torch_distributed", editor)
    editor.follow(cls, "__setstate__", lambda loaded: _wrap(editor, "torch_distributed", loaded.module))


def watch_ddp_of_byteps(parallel: Any, editor: Editor) -> None:
    _watch_wrapper(parallel.DistributedDataParallel, "byteps", editor)


def watch_fsdp(fsdp: Any, editor: Editor) -> None:
    _watch_wrapper(fsdp.FullyShardedDataParallel, "torch_distributed", editor)
    # Scripts import this function by name, so it is changed where its decorator keeps it. torch 2.6 first has it here.
    decorated: Any = getattr(fsdp, "fully_shard", None)
    for cell in getattr(decorated, "__closure__", None) or ():
        if cell.cell_contents is decorated.__wrapped__:
            editor.changes.callback(setattr, cell, "cell_contents", cell.cell_contents)
            cell.cell_contents = _FullyShard(cell.cell_contents, editor)


class _FullyShard:
    """It equals the function, under which the decorator files each module's state."""

    def __init__(self, original: Callable[..., Any], editor: Editor) -> None:
        self._original, self._editor, self.__name__ = original, editor, original.__name__

    def __eq__(self, other: object) -> bool:
        return self._original == other

    def __hash__(self) -> int:
        return hash(self._original)

    def __call__(self, module: Any, *args: Any, **options: Any) -> Any:
        mesh, dims = options.get("mesh"), options.get("dp_mesh_dims")
        if mesh is not None and dims is not None:
            wanted = *dims.replicate_names, *dims.shard_names
            mesh = mesh[tuple(name for name in mesh.mesh_dim_names if name in wanted)]
        for model in module if isinstance(module, (list, tuple)) else [module]:
            _wrap(self._editor, "torch_distributed", model, mesh)
        return self._original(module, *args, **options)


def _watch_optimizer(cls: type, adapter: str, editor: Editor) -> None:
    """The public function copies this class's methods into a new one, each time that it is called."""

    def convert(optimizer: Any) -> None:
        if editor.converts():
            from .._torch.convert.live import models_trained_by

            for model in models_trained_by(optimizer):
                _convert(editor, adapter, model, getattr(optimizer, "process_set", None))

    editor.follow(cls, "__init__", convert)


def watch_horovod(optimizers: Any, editor: Editor) -> None:
    for cls in optimizers._DistributedOptimizer, optimizers._DistributedAdasumOptimizer:
        _watch_optimizer(cls, "horovod", editor)


def watch_byteps(bps: Any, editor: Editor) -> None:
    _watch_optimizer(bps._DistributedOptimizer, "byteps", editor)
