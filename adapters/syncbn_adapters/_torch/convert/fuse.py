"""`fuse`, which only marks the layers. The folder `fuse` has what they then do."""

from __future__ import annotations

import warnings
from collections.abc import Callable

from syncbn_core.arguments import check_flags

from ..common.compat import SHOWS_SAVED_TENSORS
from ..fuse.fusion import FusedModel, Fusion
from ..layer.module import Model, SyncBatchNorm
from .model import check_model


def fuse(model: Model, *, recompute: bool = False) -> Model:
    """Join each synchronised layer with the activation that takes its output. Returns `model`; `revert` undoes it.

    It computes the same function, and backward keeps nothing for the activation. Call it after `convert`.

    Args:
        recompute: do not keep a layer's output for the operators after it either, but make it again in backward.
    """
    check_model(model, "fuse")
    check_flags(recompute=recompute)
    layers, name = [module for module in model.modules() if isinstance(module, SyncBatchNorm)], type(model).__name__
    if not layers:
        warnings.warn(f"fuse found no synchronised layer in this {name}; convert it first", stacklevel=2)
    fuse_layer = layer_by_layer(name, recompute)
    for layer in layers:
        fuse_layer(layer)
    return model


def layer_by_layer(whole: str, recompute: bool = False) -> Callable[[SyncBatchNorm], None]:
    """`whole` is what the layers belong to, for the warning if none of them joins anything."""
    if recompute and not SHOWS_SAVED_TENSORS:
        warnings.warn("fuse(recompute=True) saves no more memory on this torch; upgrade to 2.10 or later", stacklevel=3)
    model = FusedModel(whole)

    def fuse_layer(layer: SyncBatchNorm) -> None:
        layer._syncbn.fusion = Fusion(recompute, model)

    return fuse_layer
