"""The step as eager autograd sees it."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor
from torch.overrides import handle_torch_function, has_torch_function

from syncbn_core.message import Direction

from ..._sync.envelope import Envelope
from ..common import compat
from ..common.activation import Activation
from ..common.checks import check_transforms, refuse_batched_gradient
from ..common.inputs import Activated, Running, kept_for
from ..common.layout import holds_its_values
from ..step.base import Call
from .profiling import profiled, stopwatches
from .second_order import differentiable_backward
from .state import LayerState


class SyncBatchNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        others: tuple[Call, Envelope, Tensor | None, Running | None],
    ) -> Tensor:
        call, envelope, mask, running = others
        run = call.step.forward
        if (
            stopwatches or compat.profiler_state["_is_profiler_enabled"]
        ):  # asked here too, to save the usual step a call
            run = profiled(run, call.group, call.identity, "forward")
        y, ctx.statistics = run(call, envelope, x, mask, weight, bias, residual, running)
        if compat.is_view(y):  # autograd would refuse an in-place activation on it
            y = y.detach()
        ctx.call, ctx.bias = call, bias  # only its dtype is wanted, so as in torch it may change meanwhile
        if call.activation is None:
            ctx.save_for_backward(x, mask, weight)
        else:
            ctx.shift = bias if bias is None else bias.clone()
            ctx.save_for_backward(x, mask, weight, *kept_for(call.activation, y, residual))
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        call: Call = ctx.call
        if compat.is_legacy_batched(dy) or compat.is_batched(dy):
            refuse_batched_gradient(call.identity)
        x, mask, weight, *kept = ctx.saved_tensors
        activated = None if call.activation is None else Activated(kept[0], ctx.shift, kept[1], call.activation)
        group, bias, statistics, needs = call.group, ctx.bias, ctx.statistics, ctx.needs_input_grad
        if torch.is_grad_enabled():
            differentiate = profiled(differentiable_backward, group, call.identity, "backward")
            return (*differentiate(call, dy, x, mask, weight, bias, activated, statistics, needs), None)
        envelope = None
        if needs[0]:
            envelope = group.envelope(call.identity, Direction.BACKWARD, True, x.shape[1], call.number)
        run = call.step.backward
        if stopwatches or compat.profiler_state["_is_profiler_enabled"]:
            run = profiled(run, group, call.identity, "backward")
        return (*run(group, envelope, dy, x, mask, weight, bias, activated, statistics, needs), None)


_apply = compat.bare_apply(SyncBatchNormFunction)


def _undressed(tensor: Tensor) -> Tensor:
    """Otherwise the subclass would be saved for backward, and see each operation there."""
    return tensor.as_subclass(Tensor) if type(tensor) is not Tensor and holds_its_values(tensor) else tensor


def train_eagerly(
    state: LayerState,
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    residual: Tensor | None,
    mask: Tensor | None,
    running: Running | None,
    eps: float,
    activation: Activation | None,
    synced: bool,
) -> Tensor:
    if (type(x) is not Tensor or residual is not None) and has_torch_function((x, residual)):
        # A subclass such as MONAI's then gives the result its class and metadata, as it does for F.batch_norm.
        def batch_norm(x: Tensor, residual: Tensor | None) -> Tensor:
            x, residual = _undressed(x), residual if residual is None else _undressed(residual)
            return train_eagerly(state, x, weight, bias, residual, mask, running, eps, activation, synced)

        return handle_torch_function(batch_norm, (x, residual), x, residual)
    if compat.forward_ad_state["_current_level"] >= 0 or compat.is_under_functorch():
        check_transforms(state.identity, x, weight, bias, residual)
    if compat.dispatch_modes() and compat.saved_tensor_hooks(True) is not None:
        # A selective checkpoint replays results by their order, and a recomputation lacks those of a first call.
        with compat.without_dispatch_modes():
            return train_eagerly(state, x, weight, bias, residual, mask, running, eps, activation, synced)
    plan = state.plan(x, mask, weight, bias, running, eps)
    state.seen.add(x.dim() if mask is None and residual is None else None)
    forward, direction, running = state.forwards.begin(synced, running, x, mask)
    group = (plan.group or state.join(plan, x.device)) if forward.synced else state.solo
    needs_grad = x.requires_grad and torch.is_grad_enabled()
    envelope = group.envelope(state.identity, direction, needs_grad, x.shape[1], forward.number)
    call = Call(plan.step, group, state.identity, forward.number, eps, activation)
    y = _apply(x, weight, bias, residual, (call, envelope, mask, running))
    if state.recomputer is not None:
        state.recomputer.follow(call, x, bias, y, residual is not None)
    return y
