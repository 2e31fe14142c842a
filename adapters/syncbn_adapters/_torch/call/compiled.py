"""The step as torch.compile sees it: ordinary operations over the activations, around the exchanges of `operators.py`.

So the compiler can fuse them with their neighbours, and make the output again in backward, as for torch's own layer.
On CPU the extension is faster than what Inductor writes, and takes over all passes but the one that makes the output.
Dynamo sees only the operators defined here, which come apart when the graph is traced for autograd.
"""

from __future__ import annotations

import sys
import zlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from syncbn_core import arrays, backward, moments
from syncbn_core.backward import GradientFactors

from ..common import compat, layout
from ..common.activation import activate
from ..common.inputs import Inputs, Running, Statistics
from ..step.choose import compiles_with_extension
from ..step.passes import portable, traced
from . import operators, partitioning
from .record import CallRecord
from .state import LayerState

TOKEN = "_syncbn_token"


def revision_with(*more: Any) -> int:
    """torch's caches on disk know an operator by name and arguments, so they would outlast a change to its source."""
    modules = sys.modules[__name__], operators, partitioning, traced, portable, layout, arrays, backward, moments, *more
    source = b"".join(module.__spec__.loader.get_data(module.__file__) for module in modules)  # which may lie in a zip
    return zlib.crc32(source + repr(Statistics._fields).encode())


def backward_chain() -> dict[str, Any]:
    """Each graph has one. Under `TOKEN` it holds what the next backward exchange must wait for."""
    tracer = compat.current_tracer()
    return {} if tracer is None else vars(tracer)


_REVISION = revision_with()
_passes = portable.PortablePasses()


def _measure(x: Tensor, is_native: bool, revision: int, mask: Tensor | None, *call: Any) -> Any:
    if is_native:
        return partitioning.kept(torch.ops.syncbn_exchange.statistics, x, mask, *call)
    return partitioning.kept(
        torch.ops.syncbn_exchange.merge, traced.take_moments(x, mask), x.shape, x.dtype, mask, *call
    )


class _Normalize(torch.autograd.Function):
    """The statistics are constants to autograd, and this node's backward accounts for them."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Tensor:
        mask, rows, call_id, ctx.is_native, recompute = rest
        ctx.save_for_backward(x, rows, call_id, weight, bias, mask)
        with partitioning.nodes_made() as nodes:
            y = traced.normalize(x, mask, Statistics(*rows.unbind()), bias)
        ctx.to_make_again = nodes if recompute else []
        return y.detach() if compat.is_view(y) else y  # autograd would refuse an in-place activation on a view

    @staticmethod
    @once_differentiable
    @compat.never_compiled
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        partitioning.make_again(ctx.to_make_again)
        x, *kept = ctx.saved_tensors
        needs, mask, statistics = list(ctx.needs_input_grad[:3]), kept[-1], Statistics(*kept[0].unbind())
        chain = backward_chain()
        rest = chain.get(TOKEN), needs, *kept
        if ctx.is_native:
            *results, token = torch.ops.syncbn_exchange.backward(dy, x, *rest)
        else:
            sums = torch.stack(_passes.gradient_sums(dy, x, mask, statistics.mean)[0])
            *results, token = torch.ops.syncbn_exchange.reduce(sums, x.shape, x.dtype, *rest)
            if needs[0]:
                factors = GradientFactors(statistics.scale, *results[0].unbind())
                results[0] = _passes.input_gradient(dy, x, mask, statistics.mean, factors)
        if not (needs[1] or needs[2]):
            compat.never_drop(torch.ops.syncbn.keep.default)
            torch.ops.syncbn.keep(token)
        chain[TOKEN], gradients = token, iter(results)
        return *(next(gradients) if is_needed else None for is_needed in needs), *[None] * 5


def define(schema: str, kernel: Callable[..., Any]) -> None:
    operators.library.define(schema)
    operators.library.impl(schema.partition("(")[0], kernel, "CompositeImplicitAutograd")


define(f"measure(Tensor x, bool is_native, int revision, {operators.CALL}) -> (Tensor, Tensor)", _measure)
define(
    "normalize(Tensor x, Tensor? weight, Tensor? bias, Tensor? mask, Tensor statistics, Tensor call_id, "
    "bool is_native, bool recompute) -> Tensor",
    _Normalize.apply,
)
define(
    "check(Tensor mean, Tensor layer_id, int revision) -> Tensor",
    lambda mean, layer_id, revision: partitioning.kept(torch.ops.syncbn.checked, mean, layer_id),
)


def checked_in_graph(state: LayerState, running: Running) -> Running:
    mean, var, counter, momentum = running
    return Running(torch.ops.syncbn.check(mean, state.layer_id, _REVISION), var, counter, momentum)


def train_in_graph(forecast: CallRecord, inputs: Inputs) -> Tensor:
    x, weight, bias, residual, mask, activation, running, eps, training, _ = inputs
    state, needs_grad = forecast.state, x.requires_grad and torch.is_grad_enabled()
    is_native = x.is_cpu and compiles_with_extension(state.request.settings.kernels)
    operands = mask, None if weight is None else weight.detach(), state.layer_id, operators.TURN
    options = *(running or (None, None, None, None)), eps, needs_grad, training, forecast.synced
    rows, call_id = torch.ops.syncbn.measure(x.detach(), is_native, _REVISION, *operands, *options)
    recompute = state.fusion is not None and state.fusion.recompute
    y: Tensor = torch.ops.syncbn.normalize(x, weight, bias, mask, rows, call_id, is_native, recompute)
    y = y if residual is None else y + residual
    return y if activation is None else activate(y, *activation)
