"""An activation that does not keep its input z, because the layer's input is enough to make that again.

The graph is torch's: the activation's node has one edge, to the layer's, and saves one tensor with the history of z.
But that placeholder has no values. And if nobody can want the gradient of z, the node leaves its own to the layer's
backward pass, which pulls it back on its way. There is one exchange for each call, whichever ranks have joined.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable
from typing import Any, Protocol

import torch
from torch import Tensor

from ..common import compat
from ..common.activation import Activation, activate, pull_back
from .source import Source
from .spared import counters
from .watched import OnNextUse, Run


class Record(Protocol):
    """A call's record, or that of the first call if a checkpoint is repeating it."""

    may_join_again: bool


def join(source: Source, record: Record, z: Tensor, activation: Activation, in_place: bool, run: Run) -> Tensor:
    """`run` is torch's activation. A recipe must give the same bits, so it serves only where there will be none."""
    source.joined, source.deferred, record.may_join_again = activation, {}, True
    if source.passes.activates_faster or source.fusion.recompute:
        run = functools.partial(source.passes.activate, z, activation, in_place)
    for counter in counters:
        counter.add(source, z, is_copied=in_place)
    placeholder = _carry(z, (_without_values(z.shape, z.dtype, z.device),))
    y = _join(z, (source, placeholder, in_place, run))
    if not in_place:
        source.output = weakref.ref(z), compat.version(z)
        OnNextUse(_keep, source, record, placeholder).begin(z)
    return y


@functools.lru_cache
def _without_values(shape: torch.Size, dtype: torch.dtype, device: torch.device) -> Tensor:
    """It has memory for just one."""
    return torch.empty_strided(shape, (0,) * len(shape), dtype=dtype, device=device)


def _keep(source: Source, record: Record, placeholder: Tensor, z: Tensor) -> None:
    """Whoever uses z again may want its gradient, or write to it where torch's activation would see that.

    So z now lives for as long as if torch had saved it: with the placeholder, or from a checkpoint's recomputation on.
    """
    source.is_seen, record.may_join_again, vars(placeholder)["original"] = True, False, z


def gradient_of_output(
    source: Source, x: Tensor, mask: Tensor | None, of_z: Tensor | None
) -> tuple[Tensor, Activation | None]:
    """All that has reached the layer's node as one gradient, and the activation that it is yet to be pulled through."""
    activation = source.joined
    deferred = None if activation is None else source.deferred.pop(compat.current_backward(), None)
    if activation is None or deferred is None:
        return torch.zeros_like(x) if of_z is None else of_z, None
    if of_z is None:
        return deferred, activation
    return of_z + pull_back(deferred, source.output_again(x, mask), *activation), None


class _Carry(torch.autograd.Function):
    """Other values with the history of a tensor. Only a second backward pass comes through its node."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, values: tuple[Tensor]) -> Tensor:
        return values[0].detach()

    @staticmethod
    @compat.never_compiled
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient, None


class JoinedActivation(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, z: Tensor, call: tuple[Source, Tensor, bool, Run]) -> Tensor:
        ctx.source, placeholder, in_place, run = call
        ctx.save_for_backward(placeholder)  # a checkpoint goes by their order, and its recomputation may not join
        if in_place:
            ctx.mark_dirty(z)
        y: Tensor = run()
        return y

    @staticmethod
    @compat.never_compiled
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, None]:
        source: Source = ctx.source
        [saved] = ctx.saved_tensors  # so a checkpoint recomputes just when it does on a rank that has not joined
        activation, z = source.joined, _input_if_there(source, saved)
        assert activation is not None
        # A device's streams are kept in order only for the gradients that autograd carries.
        is_in_order = source.stream is not None and source.stream == source.passes.current_stream()
        if z is None and not source.is_seen and is_in_order and not torch.is_grad_enabled():
            source.deferred[compat.current_backward()] = dy
            return None, None
        if z is None:
            with torch.no_grad():
                z = source.output_again(*source.input_and_mask())
        if not torch.is_grad_enabled():
            return pull_back(dy, z, *activation), None
        # This is the graph of a rank that has not joined, so the second backward pass sends the same messages.
        z = _carry(saved, (z,))
        return torch.autograd.grad(activate(z, *activation), z, dy, create_graph=True)[0], None


def _input_if_there(source: Source, saved: Tensor) -> Tensor | None:
    """The values of z, if a recomputation has saved it or the program still has it."""
    if any(saved.stride()):
        return saved.detach()
    z = source.output and source.output[0]()
    if source.output is None or z is None:
        return None
    source.is_seen = True
    with compat.without_subclass_overrides():
        return z.detach() if compat.version(z) == source.output[1] else None


def _register_hook(node: Any, hook: Callable[..., Any]) -> Any:
    """Such a hook, as from `Module.register_backward_hook`, is given the gradient of z."""
    node.source.is_seen = True
    return super(type(node), node).register_hook(hook)


def _next_functions(node: Any) -> Any:
    """Whoever walks on to the layer's node may take its gradient, as torch's pipeline schedules do."""
    node.source.is_seen = True
    return compat.edges_of(node)


compat.node_class(JoinedActivation).register_hook = _register_hook
compat.node_class(JoinedActivation).next_functions = property(_next_functions)
_carry, _join = compat.bare_apply(_Carry), compat.bare_apply(JoinedActivation)
