"""The step as torch.compile sees it: custom operators around the same step as in eager mode.

`statistics` holds the forward exchange, `normalize` is pure and carries the gradient, and `backward` holds the other
exchange. Each rank compiles for its own sizes, and a compiler may drop, merge, move or repeat a pure operator. So:

- Every `statistics` claims to write to one tensor, `_turn`, which chains them in program order.
- Every `backward` takes a token from the one before it. `_turn` would not do: a tensor that one graph's backward
  writes to fails the version check of the next graph that saved it.
- A `backward` that gives no parameter a gradient may have no use on a rank with an empty batch, so its token goes to
  `keep`, which has an effect. Effects do not keep Inductor from moving it, and graphs with one are not cached.
- `statistics` is never recomputed, not even under a checkpoint. Its results are small.
"""

from __future__ import annotations

import zlib
from collections.abc import Callable
from typing import Any, cast

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import CheckpointPolicy

from ..common.activation import Activation
from ..common.compat import current_tracer, never_drop
from ..common.inputs import STATISTICS_ROWS, Inputs, Running, Statistics, kept_for
from ..common.layout import dense_strides, working_dtype
from .modes import Absence, Masking, innermost, open_blocks
from .profiling import profiled
from .record import CallRecord, begin
from .replay import too_late
from .state import LayerState

with torch.inference_mode(False):
    _turn = torch.from_numpy(np.zeros(1, np.int64))

# torch's caches on disk know an operator by its name and arguments, so they would outlast a change to this file.
_SOURCE = cast(Any, __spec__).loader.get_data(__file__)  # which may lie in a zip
_REVISION = zlib.crc32(_SOURCE + repr(Statistics._fields).encode())

_STATISTICS = (
    "(Tensor x, Tensor? mask, Tensor? weight, Tensor ticket, Tensor(a!) turn, Tensor(b!)? running_mean, "
    "Tensor(c!)? running_var, Tensor(d!)? counter, float? momentum, float eps, bool needs_grad, bool training, "
    "bool may_sync, int revision) -> (Tensor, Tensor)"
)
# The operators count calls on the host, which a CUDA graph's replay would skip. Versions of torch without this tag
# capture no graph that holds a CPU tensor, as ours do.
_TAGS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
_library = torch.library.Library("syncbn", "DEF")
_INPUTS = "Tensor x, Tensor? weight, Tensor? bias, Tensor? residual, Tensor? mask, str activation, float slope"
_library.define(f"normalize(Tensor statistics, Tensor receipt, {_INPUTS}) -> Tensor", tags=_TAGS)
_GRADIENT = "Tensor dy, Tensor? after, bool[] needs, Tensor? y, Tensor statistics, Tensor receipt"
_library.define(f"backward({_GRADIENT}, {_INPUTS}) -> Tensor[]", tags=_TAGS)
# Apart from `backward`, since torch 2.6's Inductor fails on an effect that returns a list.
_library.define("keep(Tensor token) -> ()", tags=_TAGS)


class _Owner(np.ndarray):
    state: LayerState  # which a backward pass needs, even if it outlives the layer


def _statistics(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    ticket: Tensor,
    turn: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    counter: Tensor | None,
    momentum: float | None,
    eps: float,
    needs_grad: bool,
    training: bool,
    may_sync: bool,
    revision: int,
) -> tuple[Tensor, Tensor]:
    """The statistics, and the record as a graph can hold it: the ticket, whether it synchronised, and its number."""
    running = None
    if running_mean is not None and running_var is not None:
        running = Running(running_mean, running_var, counter, momentum)
    inputs = Inputs(x, weight, None, None, mask, None, running, eps, training)
    record = _begin(ticket, inputs)
    record.synced &= may_sync
    envelope, inputs = record.prepare_forward(inputs, needs_grad)
    take = profiled(record.step.forward, record.group, record.state.identity, "forward")
    rows = record.step.as_rows(take(envelope, inputs, False)[1])
    receipt = np.array([*ticket.tolist(), record.synced, record.number], np.int64).view(_Owner)
    receipt.state = record.state
    return rows.to(_statistics_dtype(x), copy=True), torch.from_numpy(receipt)


def _checked(mean: Tensor, ticket: Tensor, revision: int) -> Tensor:
    """Eval mode's only operator. It returns the mean, so that the graph has a use for it."""
    _begin(ticket, Inputs(mean, None, None, None, None, None, training=False))
    return mean.clone()


def _begin(ticket: Tensor, inputs: Inputs) -> CallRecord:
    """The graph was chosen by the blocks that are open, which must therefore be the ones that hold."""
    state = LayerState.of(ticket)
    record, blocks = begin(state, inputs)
    assumed = open_blocks(state, inputs.training)
    is_absent = innermost(assumed, Absence) is not None
    if record.absent != is_absent or innermost(blocks, Masking) is not innermost(assumed, Masking):
        raise too_late(state, "a checkpoint around torch.compile cannot bring its own back")
    return record


def _define_kept(name: str, schema: str, kernel: Callable[..., Any]) -> None:
    """An operator that is never recomputed. Graphs call NAME_once, which runs after a checkpoint has tagged it."""

    def once(*arguments: Any) -> Any:
        operator = getattr(torch.ops.syncbn, name)
        results, tracer = operator(*arguments), current_tracer()
        for node in reversed(tracer.graph.nodes) if tracer is not None else ():
            if operator.default in (node.target, *node.args[:1]):  # bare, or made functional
                for kept in (node, *node.users):
                    kept.meta["recompute"] = CheckpointPolicy.MUST_SAVE
                break
        return results

    _library.define(name + schema, tags=_TAGS)
    _library.impl(name, kernel, "CompositeExplicitAutograd")
    _library.define(f"{name}_once{schema}")
    _library.impl(f"{name}_once", once, "CompositeImplicitAutograd")


def _statistics_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.is_cpu else working_dtype(x)


def _inputs(*operands: Any) -> Inputs:
    x, weight, bias, residual, mask, activation, slope = operands
    return Inputs(x, weight, bias, residual, mask, Activation(activation, slope) if activation else None)


def _normalize(packed: Tensor, receipt: Tensor, *operands: Any) -> Tensor:
    state, inputs = LayerState.of(receipt), _inputs(*operands)
    normalize = profiled(state.plan(inputs).step.normalize, state.solo, state.identity, "forward")
    return _as_promised(normalize(inputs, packed.contiguous()), inputs.x)


def _backward(
    dy: Tensor, after: Any, needs: list[bool], y: Tensor | None, packed: Tensor, receipt: Tensor, *operands: Any
) -> list[Tensor]:
    """The gradients that `needs` asks for, then a token for the next call's `after`."""
    inputs = _inputs(*operands)
    record = CallRecord(LayerState.of(receipt), inputs)
    _, synced, record.number = receipt.tolist()
    record.synced = bool(synced)
    record.follow(record.state.plan(inputs), inputs)
    dx, dweight, dbias, dresidual = record.backward(inputs, packed.contiguous(), y, dy, needs)
    # Inductor takes every output for memory of its own, which it may reuse.
    vectors = [vector.clone() for vector in (dweight, dbias) if vector is not None]
    first, last = ([] if gradient is None else [_as_promised(gradient, inputs.x)] for gradient in (dx, dresidual))
    return [*first, *vectors, *last, torch.empty_like(receipt)]


def _as_promised(result: Tensor, x: Tensor) -> Tensor:
    """The kernels keep the layout, so only the strides of axes of size one can differ."""
    # Detached, since autograd would refuse an in-place activation on a view that leaves the graph.
    return result.as_strided(x.shape, dense_strides(x)).detach()


def _promise(x: Tensor) -> Tensor:
    return x.new_empty_strided(x.shape, dense_strides(x))


def _fake_statistics(x: Tensor, mask: Any, weight: Any, ticket: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty((STATISTICS_ROWS, x.shape[1]), dtype=_statistics_dtype(x)), ticket.new_empty(3)


def _fake_backward(dy: Tensor, after: Any, needs: list[bool], y: Any, packed: Any, *rest: Any) -> list[Tensor]:
    receipt, x, weight, bias = rest[:4]
    wanted = [like for like, needed in zip((x, weight, bias, x), needs) if needed]
    return [_promise(x) if like is x else like.new_empty(like.shape) for like in (*wanted, receipt)]


def _save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    packed, receipt, x, weight, bias, _, mask, ctx.activation, ctx.slope = inputs
    y, residual = kept_for(_inputs(*inputs[2:]), output)
    ctx.save_for_backward(y, packed, receipt, x, weight, bias, residual, mask)


def _differentiate(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
    needs = list(ctx.needs_input_grad[2:6])
    passes_through = needs[3] and not ctx.activation  # an operator may not return its own input
    needs[3] = needs[3] and not passes_through
    tracer = current_tracer()
    chain = {} if tracer is None else vars(tracer)  # one for each graph
    after = chain.get("_syncbn_token")
    *gradients, token = torch.ops.syncbn.backward(dy, after, needs, *ctx.saved_tensors, ctx.activation, ctx.slope)
    if not (needs[1] or needs[2]):
        never_drop(torch.ops.syncbn.keep.default)
        torch.ops.syncbn.keep(token)
    chain["_syncbn_token"], computed = token, iter(gradients)
    dx, dweight, dbias, dresidual = (next(computed) if needed else None for needed in needs)
    return None, None, dx, dweight, dbias, dy if passes_through else dresidual, None, None, None


_define_kept("statistics", _STATISTICS, _statistics)
_define_kept("checked", "(Tensor mean, Tensor ticket, int revision) -> Tensor", _checked)
_library.impl("normalize", _normalize, "CompositeExplicitAutograd")
_library.impl("backward", _backward, "CompositeExplicitAutograd")
_library.impl("keep", lambda token: None, "CompositeExplicitAutograd")
torch.library.register_fake("syncbn::statistics", _fake_statistics, lib=_library)
torch.library.register_fake("syncbn::checked", lambda mean, *_: torch.empty_like(mean), lib=_library)
torch.library.register_fake("syncbn::normalize", lambda packed, receipt, x, *_: _promise(x), lib=_library)
torch.library.register_fake("syncbn::backward", _fake_backward, lib=_library)
torch.library.register_fake("syncbn::keep", lambda token: None, lib=_library)
torch.library.register_autograd("syncbn::normalize", _differentiate, setup_context=_save, lib=_library)


def checked_in_graph(state: LayerState, running: Running) -> Running:
    mean, var, counter, momentum = running
    return Running(torch.ops.syncbn.checked_once(mean, state.ticket, _REVISION), var, counter, momentum)


def train_in_graph(forecast: CallRecord, inputs: Inputs) -> Tensor:
    x, weight, bias, residual, mask, activation, running, eps, training = inputs
    needs_grad = x.requires_grad and torch.is_grad_enabled()
    operands = x.detach(), mask, None if weight is None else weight.detach(), forecast.state.ticket, _turn
    packed, receipt = torch.ops.syncbn.statistics_once(
        *operands, *(running or (None, None, None, None)), eps, needs_grad, training, forecast.synced, _REVISION
    )
    name, slope = ("", 0.0) if activation is None else activation
    y: Tensor = torch.ops.syncbn.normalize(packed, receipt, x, weight, bias, residual, mask, name, slope)
    return y
