"""The step as eager autograd sees it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor

from ..._sync.group import Envelope
from ..common import compat
from ..common.checks import refuse_batched_gradient
from ..common.inputs import Inputs, kept_for
from .profiling import profiled
from .record import CallRecord
from .saved_outputs import offer_output
from .second_order import differentiable_backward


class SyncBatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        call: tuple[CallRecord, Envelope, Inputs],
    ) -> Tensor:
        record, envelope, inputs = call
        run = profiled(record.step.forward, record.group, record.state.identity, "forward")
        y, ctx.statistics = run(envelope, inputs)
        assert y is not None
        if compat.is_view(y):  # autograd would refuse an in-place activation on it
            y = y.detach()
        ctx.record, ctx.bias = record, bias  # only its dtype is wanted, so as in torch it may change meanwhile
        if inputs.activation is None:
            ctx.save_for_backward(x, inputs.mask, weight)
        else:
            ctx.shift = bias if bias is None else bias.clone()
            ctx.save_for_backward(x, inputs.mask, weight, *kept_for(inputs, y))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        record: CallRecord = ctx.record
        if compat.is_legacy_batched(dy) or compat.is_batched(dy):
            refuse_batched_gradient(record.state.identity)
        if record.activation is None:
            (x, mask, weight), bias, y, residual = ctx.saved_tensors, ctx.bias, None, None
        else:
            (x, mask, weight, y, residual), bias = ctx.saved_tensors, ctx.shift
        inputs = Inputs(x, weight, bias, residual, mask, record.activation)
        if not torch.is_grad_enabled():
            return (*record.backward(inputs, ctx.statistics, y, dy, ctx.needs_input_grad), None)
        differentiate = profiled(differentiable_backward, record.group, record.state.identity, "backward")
        return (*differentiate(record, inputs, ctx.bias, ctx.statistics, y, dy, ctx.needs_input_grad), None)


_apply = compat.bare_apply(SyncBatchNormFunction)


def train_eagerly(record: CallRecord, inputs: Inputs) -> Tensor:
    x = inputs.x
    envelope, inputs = record.prepare_forward(inputs, x.requires_grad and torch.is_grad_enabled())
    y = _apply(x, inputs.weight, inputs.bias, inputs.residual, (record, envelope, inputs))
    if record.state.recompute:
        offer_output(record, inputs, y)
    return y
