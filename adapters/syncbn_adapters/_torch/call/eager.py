"""The step as eager autograd sees it."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor

from ..._sync.group import Envelope
from ..common import compat
from ..common.checks import refuse_batched_gradient
from ..common.inputs import Inputs, kept_for
from ..fuse.first_use import OutputWatch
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
        step = record.plan.step
        run = profiled(step.forward, envelope.group, record.state.identity, "forward")
        y, ctx.statistics = run(envelope, inputs)
        assert y is not None
        if compat.is_view(y):  # autograd would refuse an in-place activation on it
            y = y.detach()
        ctx.record, ctx.source, ctx.activation = record, source, inputs.activation
        ctx.bias = bias  # only its dtype is wanted, so as in torch it may change meanwhile
        ctx.save_for_backward(x, inputs.mask, weight, *(() if residual is None else kept_for(inputs, y)))
        if inputs.activation is not None or source is not None:
            ctx.shift = bias if bias is None else step.bias_as_it_was(bias)
        if source is not None:
            source.node, source.statistics, source.shift = weakref.ref(ctx), ctx.statistics, ctx.shift
            ctx.set_materialize_grads(False)
        return y

    @staticmethod
    @compat.never_compiled
    def backward(ctx: Any, dy: Any) -> tuple[Tensor | None, ...]:
        record: CallRecord = ctx.record
        source, activation = ctx.source, ctx.activation
        x, mask, weight, *kept = ctx.saved_tensors if source is None else source.saved_tensors(ctx)
        if source is not None:
            if not source.fusion.has_stepped:
                source.fusion.note_first_backward()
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
    x, weight, bias, residual = inputs[:4]
    envelope, inputs = record.prepare_forward(inputs, x.requires_grad and torch.is_grad_enabled())
    fusion = record.state.fusion
    source = None if fusion is None else Source(record.state.identity, fusion, record.plan.output_passes)
    y = _apply(x, weight, bias, residual, (record, envelope, inputs, source))
    return y if source is None else _follow(y, source, record, inputs)


def _follow(y: Tensor, source: Source, record: CallRecord, inputs: Inputs) -> Tensor:
    """Watch a fused layer's output for its first use, or note why that is of no use."""
    x, weight, _, residual, mask, activation = inputs[:6]
    obstacle, hooks = record.hidden_by, compat.saved_tensor_hooks(True)
    if activation is not None or residual is not None:
        obstacle = obstacle or "it has activation= or residual="
    if y.requires_grad and not (x.requires_grad or (weight is not None and weight.requires_grad)):
        obstacle = obstacle or "backward has no other use for its input"  # so the program is free to overwrite that
    elif y.requires_grad and hooks is None and compat.SHOWS_SAVED_TENSORS:
        source.held = x, mask, versions_of(x, mask)
        if source.fusion.recompute:
            with compat.without_subclass_overrides():
                let_go_before(source, x, residual)
                if obstacle is not None:
                    offer(source, y, recipe_of(source, residual, activation, in_one_pass=True))
    if obstacle is None:
        return OutputWatch(y, source, (x, mask), hooks, record.first or record, record.is_repeat).begin(y)
    source.fusion.note_unwatched(obstacle, activation)
    return y
