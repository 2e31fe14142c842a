"""An activation that keeps nothing, because the layer before it takes its derivative.

A fused layer's node has two outputs: z, and a port that has the shape of z but no values. The activation's node sends
its gradient to the port as it is, and the layer's backward pass pulls it back on its way. Whatever else has used z
sends its gradient to z. So there is one node and one exchange for each call, whichever ranks have joined.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ..common import compat
from ..common.activation import Activation, activate, pull_back
from .source import Source


def join(source: Source, z: Tensor, port: Tensor, activation: Activation, in_place: bool, is_next: bool) -> Tensor:
    """`is_next`: whether autograd has made no node since the layer's."""
    source.joined = activation
    if in_place and is_next:
        # Nothing else has an edge to z, nor ever will. So the two trade roles, which spares the anchor its node.
        source.has_swapped = True
        return _join(port, z, (source, z, port, True))
    source.output = None if in_place else weakref.ref(z)
    return _join(z, port, (source, z, _carry(z, (port,)), in_place))


def gradient_of_output(
    source: Source, x: Tensor, mask: Tensor | None, of_z: Tensor | None, of_port: Tensor | None
) -> tuple[Tensor, Activation | None]:
    """What has reached the layer's node as one gradient, and the activation that it is yet to be pulled through."""
    if source.has_swapped:
        of_z, of_port = of_port, of_z
    if of_port is None or source.joined is None:
        return torch.zeros_like(x) if of_z is None else of_z, None
    if of_z is None:
        return of_port, source.joined
    z = source.step.normalize(source.inputs(x, mask), source.statistics)
    return of_z + pull_back(of_port, z, *source.joined), None


class _Carry(torch.autograd.Function):
    """Other values with the history of a tensor. It lets that history be kept without the memory."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: tuple[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class JoinedActivation(torch.autograd.Function):
    """Its first input takes the true gradient of z, as does the `anchor`. The second takes that of the activation."""

    @staticmethod
    def forward(ctx: Any, true: Tensor, raw: Tensor, call: tuple[Source, Tensor, Tensor, bool]) -> Tensor:
        source, z, ctx.anchor, in_place = call
        ctx.source = source
        if in_place:
            ctx.mark_dirty(z)
        assert source.joined is not None
        return source.step.activate(z, source.joined, in_place)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        source: Source = ctx.source
        is_seen = source.is_seen or (source.output is not None and source.output() is not None)
        if not is_seen and not torch.is_grad_enabled():
            return None, dy, None
        x, mask, *_ = source.saved_tensors(is_last=False)
        z = source.step.normalize(source.inputs(x, mask), source.statistics)
        assert source.joined is not None
        if not torch.is_grad_enabled():
            return pull_back(dy, z, *source.joined), None, None
        # This is the graph of a rank that has not joined, so the second backward pass sends the same messages.
        z = _carry(ctx.anchor, (z,))
        return *torch.autograd.grad(activate(z, *source.joined), z, dy, create_graph=True), None, None


def _register_hook(node: Any, hook: Callable[..., Any]) -> Any:
    """Such a hook, as from `Module.register_backward_hook`, gets what it would get from torch's activation."""

    def without_port(of_inputs: tuple[Any, ...], of_outputs: tuple[Any, ...]) -> Any:
        changed = hook(of_inputs[:1], of_outputs)
        return changed and (*changed, *of_inputs[1:])

    node.source.is_seen = True
    return super(type(node), node).register_hook(without_port)


compat.node_class(JoinedActivation).register_hook = _register_hook
_carry, _join = compat.bare_apply(_Carry), compat.bare_apply(JoinedActivation)
