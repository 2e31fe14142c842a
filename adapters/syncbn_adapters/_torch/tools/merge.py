"""One set of running statistics from those of several groups."""

from __future__ import annotations

import warnings

import numpy as np
import torch
from torch import Tensor, nn

from syncbn_core import merge_moments
from syncbn_core.collective import Runtime, UsersGroup
from syncbn_core.errors import list_ranks
from syncbn_core.message import Direction, read_moments, write_message

from ..._sync.group import Group
from ..call.dtensor import local_buffer
from ..call.modes import is_unsynced
from ..call.state import describe_group
from ..common.compat import AnyBatchNorm
from ..common.ddp import Broadcast, broadcast_of
from ..convert.model import check_model
from ..layer.module import SyncBatchNorm
from ..step.reducers.host import on_host
from .gather import whole_job

_CALLER = "merge_running_stats"


def merge_running_stats(adapter: type[SyncBatchNorm], model: nn.Module, *, process_group: object = None) -> None:
    """Give every rank of the job, or of `process_group`, the same running statistics, in place. All must call it.

    Each rank counts by the values that it has trained on, and the variance includes the spread of the ranks' means.
    Without `process_group`, a layer that has a group of its own stays within it.
    """
    check_model(model, _CALLER)
    runtime = adapter._runtime
    _, given = describe_group(runtime, None, process_group)
    layers = {
        path: module
        for path, module in model.named_modules()
        if isinstance(module, AnyBatchNorm) and module.running_mean is not None and module.running_var is not None
        if not nn.parameter.is_lazy(module.running_mean)
    }
    if is_unsynced():
        return
    own_groups = _own_groups(runtime, layers) if process_group is None else {}
    updates, broadcasts = [], _broadcasts(model)
    for path, layer in layers.items():
        assert layer.running_mean is not None
        group = whole_job(runtime, _CALLER, own_groups.get(path, given), layer.running_mean.device)
        updates += [] if group.alone else _merged(group, path, layer, _is_overwritten(layer, broadcasts))
    for buffer, value in updates:  # only now, so that a fault changes nothing
        buffer.copy_(value.to(buffer.dtype))


def _broadcasts(model: nn.Module) -> list[Broadcast]:
    """Those that a plain layer of it may have trained under."""
    found = [broadcast_of(part) for part in model.modules() if isinstance(part, nn.parallel.DistributedDataParallel)]
    found += [part._syncbn.history.broadcast for part in model.modules() if isinstance(part, SyncBatchNorm)]
    return [broadcast for broadcast in found if broadcast is not None]


def _is_overwritten(layer: AnyBatchNorm, broadcasts: list[Broadcast]) -> bool:
    """With the statistics of a rank that it does not pool with."""
    if not isinstance(layer, SyncBatchNorm):
        return any(layer in broadcast.layers and broadcast.ranks > 1 for broadcast in broadcasts)
    ranks, broadcast = layer._syncbn.history.ranks, layer._syncbn.history.broadcast
    return broadcast is not None and layer in broadcast.layers and broadcast.ranks > ranks


def _own_groups(runtime: Runtime, layers: dict[str, AnyBatchNorm]) -> dict[str, UsersGroup]:
    """Outside its process_group a layer of the same name may be another, as in a pipeline. So may its plain peers."""
    world = runtime.world()
    groups = {
        path: given
        for path, layer in layers.items()
        if isinstance(layer, SyncBatchNorm) and (given := layer._syncbn.request.given) is not None
        if world is not None and len(given.ranks) < world.size
    }
    if not groups:
        return {}
    first, its_group = next(iter(groups.items()))
    warnings.warn(
        f"layer '{first}' has a group of its own ({list_ranks(its_group.ranks)}), so {_CALLER} merges it only there. "
        "If other groups hold the same layers, pass the group of all that do as process_group=. If they hold others, "
        "as pipeline stages do, pass this one to say so.",
        stacklevel=3,
    )
    return {path: its_group for path, layer in layers.items() if not isinstance(layer, SyncBatchNorm)} | groups


def _merged(group: Group, path: str, layer: AnyBatchNorm, is_overwritten: bool) -> list[tuple[Tensor, Tensor]]:
    """Each buffer, with its new values."""
    mean, var, counter = map(local_buffer, (layer.running_mean, layer.running_var, layer.num_batches_tracked))
    assert mean is not None and var is not None
    name, values = path, 0.0
    if isinstance(layer, SyncBatchNorm):
        # Its own name does not depend on whether this rank passed the model or its DDP wrapper.
        name, values = layer._syncbn.given_name or path, float(layer._syncbn.history.values)
    envelope = group.single_envelope(name, Direction.MERGE_RUNNING_STATS, len(mean))
    message = write_message(envelope.words, [1.0 if counter is None else float(counter)], on_host(mean), on_host(var))
    rows = envelope.exchange(np.append(message, [is_overwritten, values]))
    gathered = read_moments(rows[:, :-2], len(mean))
    # A plain layer has no history, but a frozen one is the same on all ranks.
    if rows[:, -2].any() and (isinstance(layer, SyncBatchNorm) or (gathered.mean != gathered.mean[0]).any()):
        raise ValueError(
            f"{_CALLER} has changed nothing: before each step, DistributedDataParallel has overwritten the running "
            f"statistics of layer '{name}' with those of its first rank, so the other groups' are lost. Train with "
            "broadcast_buffers=False, or call recalibrate() to measure them again."
        )
    # A rank that never saw a usable batch has no say. Where nobody has counted values, as after loading, all are equal.
    has_trained = gathered.count > 0
    weights = next(votes for votes in (has_trained * rows[:, -1], has_trained, ~has_trained) if votes.any()) * 1.0
    with np.errstate(all="ignore"):
        merged = merge_moments(gathered._replace(count=weights, m2=gathered.m2 * weights[:, None]))
    updates = [(mean, torch.from_numpy(merged.mean)), (var, torch.from_numpy(merged.m2 / merged.count))]
    if counter is not None:
        updates.append((counter, torch.tensor(int(gathered.count.max()), device="cpu")))
    return updates
