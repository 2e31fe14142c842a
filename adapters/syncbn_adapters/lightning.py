"""Synchronised batch norm for Lightning's `Trainer`, over torch.distributed."""

from __future__ import annotations

from typing import Any, NamedTuple

from syncbn_core import SyncError
from syncbn_core.require import require
from syncbn_core.scope import Scope, check_scope

require("lightning.pytorch", "Install it with `pip install 'syncbn[lightning]'`.")

from lightning.pytorch.plugins import LayerSync  # noqa: E402
from lightning.pytorch.strategies import ParallelStrategy  # noqa: E402
from torch import nn  # noqa: E402

from ._torch.layer.module import Model, SyncBatchNorm  # noqa: E402
from .torch_distributed import convert  # noqa: E402

__all__ = ["SyncBatchNormPlugin"]


class _Change(NamedTuple):
    """What `convert` did to one layer."""

    layer: nn.Module
    old_class: type[nn.Module]
    new_class: type[nn.Module]
    added: set[str]
    replaced: dict[str, Any]  # or removed

    def undo(self) -> None:
        if type(self.layer) is not self.new_class:  # something has built on it since, as a parametrization does
            return
        self.layer.__class__ = self.old_class
        for name in self.added:
            del vars(self.layer)[name]
        vars(self.layer).update(self.replaced)


class SyncBatchNormPlugin(LayerSync):  # type: ignore[misc]
    """Synchronises a model's batch norm layers while `Trainer(plugins=[...])` fits it, under DDP or FSDP.

    Args:
        scope: as for `convert`. Without it, a layer that already synchronises keeps its group.
    """

    def __init__(self, *, scope: Scope | None = None) -> None:
        self._scope = None if scope is None else check_scope(scope)
        self._changes: list[_Change] = []
        self._is_applied = False

    def apply(self, model: Model) -> Model:
        """Convert `model` in place, and return it. Lightning calls this as `fit` begins."""
        before = {module: (type(module), dict(vars(module))) for module in model.modules()}
        convert(model, scope=self._scope)
        for layer, (old_class, old) in before.items():
            if isinstance(layer, SyncBatchNorm):
                new = vars(layer)
                replaced = {name: value for name, value in old.items() if name not in new or new[name] is not value}
                self._changes.append(_Change(layer, old_class, type(layer), new.keys() - old.keys(), replaced))
        self._is_applied = True
        return model

    def revert(self, model: Model) -> Model:
        """Undo `apply`, and return `model`. What was synchronised or fused before it stays so.

        Lightning also calls this after an error, on that rank alone and perhaps before `apply`. So it sends nothing.
        """
        self._is_applied = False
        while self._changes:
            self._changes.pop().undo()
        return model


def _check_before_training(strategy: Any) -> None:
    plugin = strategy._layer_sync
    if isinstance(plugin, SyncBatchNormPlugin) and not plugin._is_applied and strategy.world_size > 1:
        raise SyncError(
            f"{type(strategy).__name__} ignores SyncBatchNormPlugin, so nothing would be synchronised. Drop the plugin "
            "and call convert(model) yourself; with tensor parallelism, pass the data-parallel mesh as process_group=."
        )
    _on_train_start(strategy)


# Every such strategy accepts the plugin, but only some call it, and a plugin has no hook of its own.
_on_train_start, ParallelStrategy.on_train_start = ParallelStrategy.on_train_start, _check_before_training
