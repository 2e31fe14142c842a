"""Under `patch`, the script's layers become ours: as it builds them, converts them or wraps their model."""

from __future__ import annotations

import math
import warnings
from typing import Any

from torch import nn

from ..call.state import LayerState, calling_line, describe_group
from ..common.compat import AnyBatchNorm, TorchSyncBatchNorm
from ..layer.module import SyncBatchNorm
from .classes import has_own_forward, others_layer, plain_class
from .model import check_model, convert, find_obstacle, is_frozen
from .passing import pass_for


def take_over(adapter: type[SyncBatchNorm], layer: nn.Module, process_group: Any = None) -> bool:
    """Returns whether it has become ours just now. `process_group` is for a plain one, which has none of its own."""
    if isinstance(layer, SyncBatchNorm) or is_frozen(layer):
        return False
    if obstacle := find_obstacle(adapter, layer):
        warnings.warn(f"syncbn leaves {type(layer).__name__} as it is: {obstacle}", stacklevel=2)
        return False
    own, runtime, is_plain = vars(layer), adapter._runtime, others_layer(type(layer)) is None
    stored = None if is_plain else own.get("_syncbn")
    if isinstance(stored, dict):
        state = LayerState.restored(runtime, stored)
    else:
        scope, given = describe_group(runtime, None, process_group if is_plain else own.get("process_group"))
        state = LayerState(runtime, scope=scope, given=given, origin=calling_line())
    pass_for(layer, adapter, type(layer))
    if not is_plain:
        own.pop("process_group", None)
    own["_syncbn"] = state
    return True


def convert_for_torch(adapter: type[SyncBatchNorm], model: nn.Module, process_group: Any) -> list[SyncBatchNorm]:
    """`convert`, but with the classes and groups that torch's converter gives. Returns the layers that are new."""
    check_model(model, "convert_sync_batchnorm")
    known = {module for module in model.modules() if isinstance(module, SyncBatchNorm)}
    convert(adapter, model, process_group=process_group)
    layers = [module for module in model.modules() if isinstance(module, SyncBatchNorm)]
    for layer in layers:
        plain = plain_class(layer)
        if layer in known:
            if process_group is None and others_layer(type(layer)) and layer._syncbn.given is not None:
                layer.process_group = None
        elif plain is not None and others_layer(plain):
            pass_for(layer, adapter, plain)
        # Any other keeps its class. Tools rebuild what passes for torch's layer, and would drop its own forward.
        elif plain is not None and not has_own_forward(plain) and not hasattr(plain, "cls_to_become"):
            pass_for(layer, adapter, TorchSyncBatchNorm)
    return [layer for layer in layers if layer not in known]


def convert_replicas(adapter: type[SyncBatchNorm], model: nn.Module, replicas: Any) -> list[nn.Module]:
    """The plain norms of a model that is about to train on this group of ranks. Returns the layers that are new.

    `replicas` is the runtime's group or mesh, hybrid FSDP's pair of groups, or None for all ranks.
    """
    norms = [module for module in model.modules() if isinstance(module, AnyBatchNorm)]
    norms = [norm for norm in norms if others_layer(type(norm)) is None and not isinstance(norm, SyncBatchNorm)]
    world = adapter._runtime.world()
    if not norms or world is None:
        return [norm for norm in norms if take_over(adapter, norm)]
    groups = replicas if isinstance(replicas, tuple) else (replicas,)
    described = [describe_group(adapter._runtime, None, group)[1] for group in groups]
    members = [range(world.size) if given is None else given.ranks for given in described]
    if any(world.rank not in ranks for ranks in members):
        return []
    if math.prod(map(len, members)) == world.size:
        replicas = None  # so that the variables may choose a smaller scope
    elif isinstance(replicas, tuple):
        warnings.warn(
            f"syncbn leaves this {type(model).__name__} as it is: FSDP's two process groups do not span the job. Give "
            "FSDP a device_mesh, or call convert(model, process_group=...).",
            stacklevel=2,
        )
        return []
    return [norm for norm in norms if take_over(adapter, norm, replicas)]
