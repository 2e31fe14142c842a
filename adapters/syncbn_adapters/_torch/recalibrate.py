"""Running statistics that are those of all the values seen, rather than a moving average."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from syncbn_core import Moments, merge_moments
from syncbn_core.collective import Runtime

from . import compat
from .convert.model import check_model
from .gather import share_numbers, whole_job
from .layer import SyncBatchNorm
from .layout import has_float64
from .passes.portable import PortablePasses
from .records import Running
from .reducers.host import on_host
from .uneven import UntilAllDone

_CALLER = "recalibrate"


class _Tally:
    """The moments of all that one layer has seen on this rank."""

    def __init__(self, name: str, layer: SyncBatchNorm, mean: Tensor, var: Tensor) -> None:
        self.name, self.layer, self.mean, self.var = name, layer, mean, var
        self.total = Moments(np.float64(0), np.zeros(len(mean)), np.zeros(len(mean)))
        self.pending: list[Tensor] = []  # each call's count, mean and M2, still on their device

    def observe(self, x: Tensor, mask: Tensor | None, running: Running) -> None:
        if running.mean.shape != self.mean.shape:
            raise ValueError(
                f"recalibrate cannot serve layer '{self.name}', which uses only {len(running.mean)} of its "
                f"{len(self.mean)} channels; put it in eval mode while the model is in training mode to leave it out"
            )
        with compat.without_subclass_overrides():
            count, mean, m2 = PortablePasses().moments(x, mask)
        dtype = torch.float64 if has_float64(x) else torch.float32
        count = count.to(dtype) if isinstance(count, Tensor) else torch.full_like(mean[0], count, dtype=dtype)
        self.pending.append(torch.cat([count.reshape(1), mean.to(dtype), m2.to(dtype)]))


def _merged(rows: Any) -> Moments:
    width = rows.shape[1] // 2
    with np.errstate(all="ignore"):
        return merge_moments(Moments(rows[:, 0], rows[:, 1 : 1 + width], rows[:, 1 + width :]))


def _add_up(tallies: list[_Tally]) -> None:
    """With one read of each device: on a lazy one, every read runs the batch's collectives again."""
    by_device: dict[torch.device, list[tuple[_Tally, Tensor]]] = collections.defaultdict(list)
    for tally in tallies:
        by_device[tally.mean.device] += [(tally, vector) for vector in tally.pending]
        tally.pending = []
    for calls in filter(None, by_device.values()):
        values = on_host(torch.cat([vector for _, vector in calls]))
        for tally, vector in calls:
            row, values = np.split(values, [len(vector)])
            tally.total = _merged(np.stack([np.hstack(tally.total), row]))


@contextmanager
def _observed(model: nn.Module, tallies: list[_Tally]) -> Iterator[None]:
    """Whatever else the forward passes move is put back, such as the buffers of layers that are not ours."""
    buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if not nn.parameter.is_lazy(buffer)
    ]
    modes = [(module, module.training) for module in model.modules()]
    try:
        for tally in tallies:
            circumstances = tally.layer._syncbn.circumstances
            tally.layer.training, circumstances.may_matter, circumstances.observer = True, True, tally.observe
        yield
    finally:
        for tally in tallies:
            tally.layer._syncbn.circumstances.observer = None
        for module, training in modes:
            module.training = training
        for module, name, buffer, values in buffers:
            setattr(module, name, buffer)
            if buffer.shape == values.shape and 0 not in buffer.stride():  # an expanded one cannot have been written
                buffer.copy_(values)


def recalibrate(
    runtime: Runtime, model: nn.Module, batches: Iterable[Any], forward: Callable[[Any, Any], object] | None
) -> None:
    check_model(model, _CALLER)
    tallies = [
        _Tally(name, layer, layer.running_mean, layer.running_var)
        for name, layer in model.named_modules()
        if isinstance(layer, SyncBatchNorm) and layer.track_running_stats and (layer.training or not model.training)
        if layer.running_mean is not None and layer.running_var is not None
        if not nn.parameter.is_lazy(layer.running_mean)
    ]
    if not tallies:
        warnings.warn(
            f"recalibrate found no synchronised layer with running statistics to set in this {type(model).__name__}; "
            "convert it first. While the model is in training mode, layers in eval mode are left alone.",
            stacklevel=3,
        )
    with torch.no_grad():
        with _observed(model, tallies), compat.without_the_compiler():
            for batch, _ in UntilAllDone(runtime, batches, _CALLER):
                model(batch) if forward is None else forward(model, batch)
                _add_up(tallies)
        totals = [_over_all_ranks(runtime, tally) for tally in tallies]
        for tally, (count, mean, m2) in zip(tallies, totals):  # only now, so that a fault changes nothing
            if count > 1:
                tally.mean.copy_(torch.from_numpy(mean).to(tally.mean.dtype))
                tally.var.copy_(torch.from_numpy(m2 / (count - 1)).to(tally.var.dtype))


def _over_all_ranks(runtime: Runtime, tally: _Tally) -> Moments:
    """Outside a layer's own process_group the ranks may hold other layers, or other channels."""
    state = tally.layer._syncbn
    group = whole_job(runtime, _CALLER, state.request.given, tally.mean.device)
    total = _merged(share_numbers(group, f"{_CALLER} of {state.identity.name or tally.name}", np.hstack(tally.total)))
    if not np.isfinite(total.mean + total.m2).all():
        raise ValueError(
            f"recalibrate found an inf or NaN in the input of layer '{tally.name}', and has changed nothing. Leave "
            "such batches out, or use masked() if it lies in their padding."
        )
    return total
