"""The step as eager autograd sees it."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from ..._sync.group import Envelope
from ..common import compat
from ..common.checks import is_recorded_by_xla, refuse_batched_gradient
from ..common.inputs import Inputs, kept_for
from ..fuse.first_use import Output
from ..fuse.fusion import Fusion
from ..fuse.join import gradient_of_output
from ..fuse.saved import let_go_before, offer, recipe_of
from ..fuse.source import Source, versions_of
from .profiling import profiled
from .record import CallRecord
from .second_order import differentiable_backward


class SyncBatchNormFunction(torch.autograd.Function):
    """A fused layer has a `source`, where the activation that joins it may leave a gradient: see `fuse/join.py`."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: tuple[CallRecord, Envelope, Inputs, Source | None],
    ) -> Tensor:
        record, envelope, inputs, source = call
        run = profiled(record.step.forward, record.group, record.state.identity, "forward")
        y, ctx.statistics = run(envelope, inputs)
        assert y is not None
        if compat.is_view(y):  # autograd would refuse an in-place activation on it
            y = y.detach()
        ctx.record, ctx.source = record, source
        ctx.bias = bias  # only its dtype is wanted, so as in torch it may change meanwhile
        if inputs.activation is None and source is None:
            ctx.save_for_backward(x, inputs.mask, weight)
            return y
        ctx.shift = bias if bias is None else record.step.bias_as_it_was(bias, ctx.statistics)
        ctx.save_for_backward(x, inputs.mask, weight, *kept_for(inputs, y))
        if source is not None:
            source.node, source.statistics, source.shift = weakref.ref(ctx), ctx.statistics, ctx.shift
            ctx.set_materialize_grads(False)
        return y

    @staticmethod
    @compat.never_compiled
    def backward(ctx: Any, dy: Any) -> tuple[Tensor | None, ...]:
        record: CallRecord = ctx.record
        source, activation = ctx.source, record.activation
        x, mask, weight, *kept = ctx.saved_tensors if source is None else source.saved_tensors(ctx)
        if source is not None:
            source.fusion.note_backward()
            dy, joined = gradient_of_output(source, x, mask, dy)
            activation = activation or joined
        refuse_batched_gradient(record.state.identity, dy)
        y, residual = kept or (None, None)
        inputs = Inputs(x, weight, ctx.bias if activation is None else ctx.shift, residual, mask, activation)
        if not torch.is_grad_enabled():
            return (*record.backward(inputs, ctx.statistics, y, dy, ctx.needs_input_grad), None)
        differentiate = profiled(differentiable_backward, record.group, record.state.identity, "backward")
        return (*differentiate(record, inputs, ctx.bias, ctx.statistics, y, dy, ctx.needs_input_grad), None)


_apply = compat.bare_apply(SyncBatchNormFunction)


def train_eagerly(record: CallRecord, inputs: Inputs) -> Tensor:
    x, fusion = inputs.x, record.state.fusion
    envelope, inputs = record.prepare_forward(inputs, x.requires_grad and torch.is_grad_enabled())
    if fusion is not None:
        return _train_fused(fusion, record, envelope, inputs)
    return _apply(x, inputs.weight, inputs.bias, inputs.residual, (record, envelope, inputs, None))


def _train_fused(fusion: Fusion, record: CallRecord, envelope: Envelope, inputs: Inputs) -> Tensor:
    x, weight, bias, residual, mask, activation = inputs[:6]
    source = Source(record.state.identity, fusion, record.plan.output_passes, x)
    obstacle = record.hidden_by or _obstacle(record, inputs)
    y = _apply(x, weight, bias, residual, (record, envelope, inputs, source))
    if y.requires_grad and not (x.requires_grad or (weight is not None and weight.requires_grad)):
        obstacle = obstacle or "backward has no other use for its input"  # so the program is free to overwrite that
    elif y.requires_grad and compat.can_replace_saved_tensors():
        source.held = x, mask, versions_of(x, mask)
        if fusion.recompute:
            with compat.without_subclass_overrides():
                let_go_before(source, x, residual)
                if obstacle is not None:
                    offer(source, y, recipe_of(source, residual, activation, in_one_pass=True))
    if obstacle is None:
        return Output(y, source, x, mask, record.first or record, record.is_repeat).begin(y)
    fusion.note(None if activation is not None else f"not followed: {obstacle}", activation)
    return y


def _obstacle(record: CallRecord, inputs: Inputs) -> str | None:
    """Why this call's output cannot be joined with what takes it."""
    if inputs.activation is not None or inputs.residual is not None:
        return "it has activation= or residual="
    if record.absent:
        return "this rank is absent"
    if type(inputs.x) not in (Tensor, torch.nn.Parameter):
        return f"it is a {type(inputs.x).__name__}"
    if is_recorded_by_xla(inputs.x):
        return "the device's compiler fuses it"
    return "inference or a dispatch mode" if compat.dispatch_modes() or torch.is_inference_mode_enabled() else None
