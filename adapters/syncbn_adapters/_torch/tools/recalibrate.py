"""Running statistics that are those of all the values seen, rather than a moving average."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from syncbn_core import Moments, merge_moments
from syncbn_core.collective import Runtime

from ..call.modes import is_unsynced
from ..common import compat
from ..common.inputs import Running
from ..common.layout import has_float64
from ..convert.model import check_model
from ..layer.module import SyncBatchNorm
from ..step.passes.portable import PortablePasses, widened
from ..step.reducers.host import on_host
from .gather import share_numbers, whole_job
from .uneven import Batch, UntilAllDone, outside_loops

_CALLER = "recalibrate"


class _Seen:
    """The moments of all that one layer has seen on this rank."""

    def __init__(self, name: str, layer: Any) -> None:
        self.name, self.layer = name, layer
        self.total: Moments | None = None  # a lazy layer has no width before its first batch
        self.pending: list[Tensor] = []  # each call's count, mean and M2, still on their device

    def as_row(self) -> Any:
        return np.zeros(1 + 2 * len(self.layer.running_mean)) if self.total is None else np.hstack(self.total)

    def observe(self, x: Tensor, mask: Tensor | None, running: Running) -> None:
        if running.mean.shape != self.layer.running_mean.shape:
            raise ValueError(
                f"recalibrate cannot serve layer '{self.name}', which uses only {len(running.mean)} of its "
                f"{len(self.layer.running_mean)} channels; put it in eval mode while the model is in training mode to "
                "leave it out"
            )
        with compat.without_subclass_overrides():
            count, mean, m2 = widened(PortablePasses().sums(x, mask)).moments
        dtype = torch.float64 if has_float64(x) else torch.float32
        count = count.to(dtype) if isinstance(count, Tensor) else torch.full_like(mean[0], count, dtype=dtype)
        self.pending.append(torch.cat([count.reshape(1), mean.to(dtype), m2.to(dtype)]))


def _merged(rows: Any) -> Moments:
    width = rows.shape[1] // 2
    with np.errstate(all="ignore"):
        return merge_moments(Moments(rows[:, 0], rows[:, 1 : 1 + width], rows[:, 1 + width :]))


def _add_up(all_seen: list[_Seen]) -> None:
    """With one read of each device: on a lazy one, every read runs the batch's collectives again."""
    by_device: dict[torch.device, list[tuple[_Seen, Tensor]]] = collections.defaultdict(list)
    for seen in all_seen:
        for vector in seen.pending:
            by_device[vector.device].append((seen, vector))
        seen.pending = []
    for calls in by_device.values():
        values = on_host(torch.cat([vector for _, vector in calls]))
        for seen, vector in calls:
            row, values = np.split(values, [len(vector)])
            seen.total = _merged(np.stack([seen.as_row(), row]))


@contextmanager
def _observed(model: nn.Module, all_seen: list[_Seen]) -> Iterator[None]:
    """The model is as in evaluation, with no dropout, but for the layers that take batch statistics."""
    modes = [(module, module.training) for module in model.modules()]
    # A subclass's own forward may move these by itself.
    buffers = [
        (seen.layer, name, buffer, buffer.clone())
        for seen in all_seen
        for name in ("running_mean", "running_var", "num_batches_tracked")
        if (buffer := getattr(seen.layer, name)) is not None and not nn.parameter.is_lazy(buffer)
    ]
    try:
        for module, _ in modes:
            module.training = False  # not eval(), which a model may have given effects that last
        with ExitStack() as observers:
            for seen in all_seen:
                seen.layer.training = True
                observers.enter_context(seen.layer._syncbn.history.observed_by(seen.observe))
            yield
    finally:
        for module, training in modes:
            module.training = training
        for layer, name, buffer, values in buffers:
            setattr(layer, name, buffer.copy_(values))


def _frozen(model: nn.Module, layers: list[SyncBatchNorm]) -> list[SyncBatchNorm]:
    """Those that sat out the model's latest training step, and those in eval mode while the model is not."""
    # A wrapper such as DDP's keeps its own mode when the model inside changes.
    is_training = any(module.training for module in model.modules() if next(module.children(), None) is None)
    is_training = is_training or any(layer.training for layer in layers)
    latest = max((layer._syncbn.history.trained_at for layer in layers), default=0)
    learning = [layer for layer in layers if any(parameter.requires_grad for parameter in layer.parameters())]

    def is_frozen(layer: SyncBatchNorm) -> bool:
        if is_training and not layer.training:
            return True
        if latest:
            return layer._syncbn.history.sat_out(latest, layer.training)
        # A model that was loaded or copied has no history, and in eval mode only its parameters can tell.
        return not is_training and layer.affine and bool(learning) and layer not in learning

    return list(filter(is_frozen, layers))


def recalibrate(
    adapter: type[SyncBatchNorm],
    model: nn.Module,
    batches: Iterable[Batch],
    *,
    forward: Callable[[Any, Batch], object] | None = None,
) -> None:
    """Set the running statistics to those of all values that each layer sees in the batches of all ranks.

    All ranks must call it, each with any number of batches. Nothing else changes, and after an error nothing does.
    The other modules run as in evaluation, and layers that were frozen in training are left alone.

    Args:
        forward: runs one batch, as `forward(model, batch)`; by default that is `model(batch)`.
    """
    check_model(model, _CALLER)
    layers = {name: layer for name, layer in model.named_modules() if isinstance(layer, SyncBatchNorm)}
    frozen = _frozen(model, list(layers.values()))
    all_seen = [
        _Seen(name, layer)
        for name, layer in layers.items()
        if layer.track_running_stats and layer.running_mean is not None and layer.running_var is not None
        if layer not in frozen
    ]
    if not all_seen:
        warnings.warn(
            f"recalibrate found no synchronised layer with running statistics to set in this {type(model).__name__}; "
            "convert it first. Frozen layers are left alone.",
            stacklevel=2,
        )
    steps = zip(batches) if is_unsynced() else UntilAllDone(adapter._runtime, batches, _CALLER)
    with torch.no_grad():
        with outside_loops(), _observed(model, all_seen), compat.without_the_compiler():
            for batch, *_ in steps:
                model(batch) if forward is None else forward(model, batch)
                _add_up(all_seen)
        all_seen = [seen for seen in all_seen if not nn.parameter.is_lazy(seen.layer.running_mean)]
        totals = [_over_all_ranks(adapter._runtime, seen) for seen in all_seen]
        for seen, (count, mean, m2) in zip(all_seen, totals):  # only now, so that a fault changes nothing
            if count > 1:
                seen.layer._syncbn.history.forget_ddp()  # what that overwrote no longer matters
                for buffer, values in ((seen.layer.running_mean, mean), (seen.layer.running_var, m2 / (count - 1))):
                    buffer.copy_(torch.from_numpy(values).to(buffer.dtype))


def _over_all_ranks(runtime: Runtime, seen: _Seen) -> Moments:
    """Outside a layer's own process_group the ranks may hold other layers, or other channels."""
    state, rows = seen.layer._syncbn, seen.as_row()[None]
    if not is_unsynced():
        group = whole_job(runtime, _CALLER, state.request.given, seen.layer.running_mean.device)
        rows = share_numbers(group, f"{_CALLER} of {state.given_name or seen.name}", rows[0])
    total = _merged(rows)
    if not np.isfinite(total.mean + total.m2).all():
        raise ValueError(
            f"recalibrate found an inf or NaN in the input of layer '{seen.name}', and has changed nothing. Leave "
            "such batches out, or use masked() if it lies in their padding."
        )
    return total
