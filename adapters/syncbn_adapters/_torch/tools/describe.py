"""What a model's batch norm layers are doing, as far as this rank knows without asking the others."""

from __future__ import annotations

import itertools
from dataclasses import dataclass
from typing import NamedTuple

from torch import nn

from syncbn_core.errors import list_ranks
from syncbn_core.scope import Ranks, resolve_scope

from ..._sync.group import Group
from ..call.state import LayerState
from ..common.compat import AnyBatchNorm
from ..convert.classes import others_layer
from ..convert.intercept import bypassed_layers
from ..convert.model import check_model, find_obstacle, is_frozen
from ..fuse.fusion import Fusion
from ..layer.module import SyncBatchNorm, pools_in_its_mode
from .table import as_table


class LayerDescription(NamedTuple):
    name: str
    synchronised: bool
    reason: str | None  # why not
    # These three are None until they are known, which may take a training step.
    ranks: Ranks | None = None
    transport: str | None = None
    kernels: str | None = None
    activation: str | None = None  # its own, or the one that `fuse` has joined it with
    recompute: bool = False
    taken_by: str | None = None  # what took a fused layer's output in its latest step, such as "add, relu" or "conv2d"


@dataclass(frozen=True, repr=False)
class Description:
    layers: tuple[LayerDescription, ...]

    def __repr__(self) -> str:
        return as_table([list(COLUMNS), *map(as_row, self.layers)])


COLUMNS = "layer", "ranks", "transport", "kernels", "activation", "taken by", "recompute", "synchronised"


def as_row(layer: LayerDescription) -> list[str]:
    ranks = list_ranks(layer.ranks).partition(" ")[2] if layer.ranks else None
    cells = ranks, layer.transport, layer.kernels, layer.activation, layer.taken_by, "yes" if layer.recompute else None
    verdict = "yes" if layer.synchronised else f"no: {layer.reason}"
    return [layer.name or "(the model)", *(cell or "-" for cell in cells), verdict]


def describe(model: nn.Module) -> Description:
    """Each batch norm layer of `model`: whether it synchronises and with whom, or why not, and what it has fused.

    It sends nothing, so one rank may call it alone. The result prints as a table, and has the rows in `.layers`.
    """
    check_model(model, "describe")
    return Description(tuple(filter(None, itertools.starmap(describe_layer, model.named_modules()))))


def describe_layer(name: str, module: nn.Module) -> LayerDescription | None:
    """None if it is no batch norm."""
    if isinstance(module, SyncBatchNorm):
        return _describe_ours(name, module)
    reason = _why_not_ours(module)
    return None if reason is None else LayerDescription(name, False, reason)


def _why_not_ours(module: nn.Module) -> str | None:
    if is_frozen(module):
        return "it is frozen" if hasattr(module, "running_mean") else None
    if others_layer(type(module)) is not None:
        return (
            "not by syncbn, as it is torch's or Horovod's own layer. If their converter made it from one of ours, any "
            "activation= has been dropped"
        )
    remedy = "it has not been converted, or was excluded" if isinstance(module, AnyBatchNorm) else None
    return find_obstacle(SyncBatchNorm, module) or remedy


def _describe_ours(name: str, layer: SyncBatchNorm) -> LayerDescription:
    state = layer._syncbn
    world = state.runtime.world()
    group: Group | None = None if world is None else world.directory.by_request.get(state.request)
    ranks = _foreseen_ranks(state) if group is None else group.ranks
    plans = list(state.plans)
    transport = None if group is None else "none"
    if group is not None and group.transport is not None:
        on_host = all(plan.device.type == "cpu" for plan in plans)
        transport = (None if on_host else group.name_on_device(state.runtime.name)) or group.transport.name
    reason, fusion = _why_alone(layer, ranks), state.fusion or Fusion(recompute=False)
    activation = state.activation or fusion.activation
    return LayerDescription(
        name,
        reason is None,
        reason,
        ranks,
        transport,
        ", ".join(dict.fromkeys(plan.step.kernel_set for plan in plans)) or None,
        activation and str(activation),
        fusion.recompute,
        fusion.taken_by,
    )


def _foreseen_ranks(state: LayerState) -> Ranks | None:
    """Before the set-up, which alone can tell who shares a node."""
    world, (scope, given, settings, _) = state.runtime.world(), state.request
    if world is None:
        return None
    wanted = scope if given is None else "global"
    in_force = 1 if world.size == 1 else resolve_scope(wanted, settings, state.runtime.default_scope)
    if isinstance(in_force, int):
        first = world.rank - world.rank % in_force
        return None if world.size % in_force else tuple(range(first, first + in_force))
    return None if in_force != "global" else tuple(range(world.size)) if given is None else given.ranks


def _why_alone(layer: SyncBatchNorm, ranks: Ranks | None) -> str | None:
    state = layer._syncbn
    world = state.runtime.world()
    if state.request.settings.skip:
        return "BYTEPS_SKIP_SYNC_BN is set"
    if world is None:
        return f"{state.runtime.name} is not running; call {state.runtime.init_call}"
    if layer in bypassed_layers:
        return bypassed_layers[layer]
    if ranks is not None and world.rank not in ranks:
        return "this rank is not in its process_group"
    if ranks is not None and len(ranks) == 1 and not world.spans_job:
        return "its group has no other rank"
    return None if pools_in_its_mode(layer) else "it is in eval mode"
