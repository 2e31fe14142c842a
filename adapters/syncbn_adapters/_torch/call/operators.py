"""The operators that torch.compile cannot see into: the two exchanges, each with its per-channel work.

`merge` and `reduce` take the sums that the graph has made. `statistics` and `backward` make them themselves, in the
extension. Each rank compiles for its own sizes, and a compiler may drop, merge, move or repeat a pure operator. So:

- Every forward exchange claims to write to one tensor, `TURN`, which chains them in program order.
- Every backward one takes a token from the one before it. `TURN` would not do: a tensor that one graph's backward
  writes to fails the version check of the next graph that saved it.
- One that gives no parameter a gradient may have no use on a rank with an empty batch, so its token goes to `keep`,
  which has an effect. Effects do not keep Inductor from moving it, and graphs with one are not cached.
- Inductor is told to take them for collectives, and so keeps their order with the script's own and with DTensor's.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncbn_core import GradientSums
from syncbn_core.message import Direction
from syncbn_core.moments import CentredSums

from ..common import compat
from ..common.inputs import STATISTICS_ROWS, Inputs, Running, Statistics
from ..common.layout import dense_strides, working_dtype
from ..fuse.fusion import IN_A_GRAPH
from ..step.passes.portable import count_of
from .modes import Absence, Masking, innermost, open_blocks
from .profiling import profiled
from .record import CallRecord, begin
from .replay import too_late
from .state import LayerState

with torch.inference_mode(False):
    TURN = torch.from_numpy(np.zeros(1, np.int64))

# The operators count calls on the host, which a CUDA graph's replay would skip. Versions of torch without this tag
# capture no graph that holds a CPU tensor, as ours do.
_TAGS = (torch.Tag.cudagraph_unsafe,) if hasattr(torch.Tag, "cudagraph_unsafe") else ()
# Inductor's cache on disk knows a graph by its operators' names. So a change to how they are ordered needs a new one.
_EXCHANGES = "syncbn_exchange"
library, _exchanges = (torch.library.Library(namespace, "DEF") for namespace in ("syncbn", _EXCHANGES))

CALL = (
    "Tensor? mask, Tensor? weight, Tensor layer_id, Tensor(a!) turn, Tensor(b!)? running_mean, "
    "Tensor(c!)? running_var, Tensor(d!)? counter, float? momentum, float eps, bool needs_grad, bool training, "
    "bool may_sync"
)
_GRADIENTS = (
    "Tensor? after, bool[] needs, Tensor statistics, Tensor call_id, Tensor? weight, Tensor? bias, Tensor? mask"
)
_LIKE = "SymInt[] shape, ScalarType dtype"  # of the input


class _Owner(np.ndarray):
    state: LayerState  # which a backward pass needs, even if it outlives the layer


def _without_values(beside: Tensor, shape: Sequence[int], dtype: torch.dtype) -> Tensor:
    """What stands for the input in the checks and the plan."""
    return beside.new_empty_strided(shape, [0] * len(shape), dtype=dtype)


def _statistics(
    x: Tensor,
    mask: Tensor | None,
    weight: Tensor | None,
    layer_id: Tensor,
    turn: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    counter: Tensor | None,
    momentum: float | None,
    eps: float,
    needs_grad: bool,
    training: bool,
    may_sync: bool,
    sums: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    running = None
    if running_mean is not None and running_var is not None:
        running = Running(running_mean, running_var, counter, momentum)
    inputs = Inputs(x, weight, None, None, mask, None, running, eps, training)
    record = begin_in_graph(LayerState.of(layer_id), inputs)
    if record.state.fusion is not None:
        record.state.fusion.note_unwatched(IN_A_GRAPH)
    record.synced &= may_sync
    envelope, inputs = record.prepare_forward(inputs, needs_grad)
    step, where = record.step, (record.group, record.state.identity, "forward")
    if sums is None:
        statistics = profiled(step.forward, *where)(envelope, inputs, False)[1]
    else:
        statistics = profiled(step.merge, *where)(envelope, inputs, CentredSums(count_of(x, mask), *sums.unbind()))
    return step.as_rows(statistics).to(working_dtype(x), copy=True), call_id_of(record)


def call_id_of(record: CallRecord) -> Tensor:
    """The record as a graph can hold it: the layer_id, whether it synchronised, and its number."""
    call_id = np.array([*record.state.layer_id.tolist(), record.synced, record.number], np.int64).view(_Owner)
    call_id.state = record.state
    return torch.from_numpy(call_id)


def _merge(moments: Tensor, shape: list[int], dtype: torch.dtype, *call: Any) -> tuple[Tensor, Tensor]:
    return _statistics(_without_values(moments, shape, dtype), *call, sums=moments)  # type: ignore[misc]


def _checked(mean: Tensor, layer_id: Tensor) -> Tensor:
    """Eval mode's only operator. It returns the mean, so that the graph has a use for it."""
    begin_in_graph(LayerState.of(layer_id), Inputs(mean, None, None, None, None, None, training=False))
    return mean.clone()


def begin_in_graph(state: LayerState, inputs: Inputs) -> CallRecord:
    """The graph was chosen by the blocks that are open, which must therefore be the ones that hold."""
    record, blocks = begin(state, inputs)
    assumed = open_blocks(state, inputs.training)
    is_absent = innermost(assumed, Absence) is not None
    if record.absent != is_absent or innermost(blocks, Masking) is not innermost(assumed, Masking):
        raise too_late(state, "a checkpoint around torch.compile cannot bring its own back")
    return record


def resume(call_id: Tensor, inputs: Inputs) -> CallRecord:
    record = CallRecord(LayerState.of(call_id), inputs)
    _, synced, record.number = call_id.tolist()
    record.synced = bool(synced)
    record.plan = record.state.plans.find(inputs, record.synced)
    return record


def _results(first: Tensor | None, dweight: Tensor | None, dbias: Tensor | None, call_id: Tensor) -> list[Tensor]:
    """Those that were asked for, then a token for the next `after`. Inductor may reuse the memory of each."""
    vectors = [vector.clone() for vector in (dweight, dbias) if vector is not None]
    return [*([] if first is None else [first]), *vectors, torch.empty_like(call_id)]


def _backward(dy: Tensor, x: Tensor, after: Any, needs: list[bool], rows: Tensor, *rest: Any) -> list[Tensor]:
    call_id, weight, bias, mask = rest
    inputs, exact = Inputs(x, weight, bias, None, mask, None), rows.to(torch.float64, copy=True)
    if rows.dtype != torch.float64:
        Statistics(*exact).mean.add_(Statistics(*rows).mean_remainder)
    dx, dweight, dbias, _ = resume(call_id, inputs).backward(inputs, exact, None, dy, [*needs, False])
    # The kernels keep the layout, so only the strides of axes of size one can differ from those promised.
    return _results(dx if dx is None else dx.as_strided(x.shape, dense_strides(x)).detach(), dweight, dbias, call_id)


def _reduce(sums: Tensor, shape: list[int], dtype: torch.dtype, after: Any, needs: list[bool], *rest: Any) -> Any:
    """In place of the input's gradient it gives its factors, `mean_dy` and `slope`."""
    rows, call_id, weight, bias, mask = rest
    inputs = Inputs(_without_values(sums, shape, dtype), weight, bias, None, mask, None)
    record = resume(call_id, inputs)
    merge = profiled(record.step.merge_gradients, record.group, record.state.identity, "backward")
    envelope = record.envelope(Direction.BACKWARD) if needs[0] else None
    factors, dweight, dbias = merge(envelope, inputs, rows, GradientSums(*sums.unbind()), needs)
    return _results(factors and torch.stack(factors[1:]).to(sums.dtype), dweight, dbias, call_id)


def _fake_statistics(x: Tensor, mask: Any, weight: Any, layer_id: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return x.new_empty((STATISTICS_ROWS, x.shape[1]), dtype=working_dtype(x)), layer_id.new_empty(3)


def _fake_results(first: Tensor, after: Any, needs: list[bool], rows: Any, call_id: Tensor, *rest: Any) -> list[Tensor]:
    vectors = [like.new_empty(like.shape) for like, is_needed in zip(rest, needs[1:]) if is_needed]
    return [*([first] if needs[0] else []), *vectors, torch.empty_like(call_id)]


def define(
    schema: str, kernel: Callable[..., Any], fake: Callable[..., Any], within: torch.library.Library = library
) -> None:
    name = schema.partition("(")[0]
    within.define(schema, tags=_TAGS)
    within.impl(name, kernel, "CompositeExplicitAutograd")
    torch.library.register_fake(f"{within.ns}::{name}", fake, lib=within)


def define_exchange(schema: str, kernel: Callable[..., Any], fake: Callable[..., Any]) -> None:
    def as_it_is_traced(*arguments: Any) -> Any:
        compat.order_as_collectives(_EXCHANGES)  # only now, since that loads Inductor
        return fake(*arguments)

    define(schema, kernel, as_it_is_traced, _exchanges)


define_exchange(f"statistics(Tensor x, {CALL}) -> (Tensor, Tensor)", _statistics, _fake_statistics)
define_exchange(
    f"merge(Tensor moments, {_LIKE}, {CALL}) -> (Tensor, Tensor)",
    _merge,
    lambda moments, shape, dtype, *call: _fake_statistics(moments, *call),
)
define_exchange(
    f"backward(Tensor dy, Tensor x, {_GRADIENTS}) -> Tensor[]",
    _backward,
    lambda dy, x, *rest: _fake_results(x.new_empty_strided(x.shape, dense_strides(x)), *rest),
)
define_exchange(
    f"reduce(Tensor sums, {_LIKE}, {_GRADIENTS}) -> Tensor[]",
    _reduce,
    lambda sums, shape, dtype, *rest: _fake_results(sums.new_empty(sums.shape), *rest),
)
define("checked(Tensor mean, Tensor layer_id) -> Tensor", _checked, lambda mean, _: torch.empty_like(mean))
# Apart from the others, since torch 2.6's Inductor fails on an effect that returns a list.
define("keep(Tensor token) -> ()", lambda token: None, lambda token: None)
