"""`moments` as torch.compile sees it: traced passes around two exchanges, which keep their order as the layer's do."""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor
from torch.autograd.function import once_differentiable

from ..call import compiled, operators, partitioning
from ..common import compat
from . import local
from .exchange import Caller, add_up, as_inputs, merge

_REVISION = compiled.revision_with(sys.modules[__name__], local)
_callers: list[tuple[Any, ...]] = []  # the arguments of `_find_caller`; a graph holds a place in this list


def _find_caller(adapter: Any, scope: object, group_name: str | None, name: object) -> Caller:
    """At each call, as a graph may outlast its job."""
    return Caller.of(adapter, scope, None if group_name is None else compat.group_named(group_name), name)


@compat.constant_in_graphs
def place_of_caller(*who: Any) -> int:
    _find_caller(*who)  # refuses bad arguments
    if who not in _callers:
        _callers.append(who)
    return _callers.index(who)


def _merge(
    sums: Tensor, turn: Tensor, caller: int, shape: list[int], needs_grad: bool, may_sync: bool
) -> tuple[Tensor, Tensor]:
    record = operators.begin_in_graph(_find_caller(*_callers[caller]).state(shape), as_inputs(sums))
    record.synced &= may_sync
    return merge(record, sums, needs_grad), operators.call_id_of(record)


def _add_up(upstream: Tensor, after: Tensor | None, call_id: Tensor) -> tuple[Tensor, Tensor]:
    record = operators.resume(call_id, as_inputs(upstream))
    with torch.no_grad():
        return add_up(record, upstream).clone(), torch.empty_like(call_id)


class _Attach(torch.autograd.Function):
    """Gives the rows their history."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, mask: Tensor | None, rows: Tensor, call_id: Tensor, *rest: Any) -> Tensor:
        ctx.dims, ctx.is_absent = rest
        ctx.save_for_backward(x, mask, rows, call_id)
        return rows.clone()

    @staticmethod
    @once_differentiable
    @compat.never_compiled
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        x, mask, rows, call_id = ctx.saved_tensors
        upstream, chain = torch.zeros_like(upstream[:2]) if ctx.is_absent else upstream[:2], compiled.backward_chain()
        sums, chain[compiled.TOKEN] = torch.ops.syncbn_exchange.add_up(upstream, chain.get(compiled.TOKEN), call_id)
        compat.never_drop(torch.ops.syncbn.keep.default)
        torch.ops.syncbn.keep(chain[compiled.TOKEN])
        return local.input_gradient(x, local.Axes(x, ctx.dims, mask), rows[0], rows[2], sums), *[None] * 5


_CALL = "Tensor(a!) turn, int caller, SymInt[] shape, bool needs_grad, bool may_sync"
operators.define_exchange(
    f"merge_moments(Tensor sums, {_CALL}) -> (Tensor, Tensor)",
    _merge,
    lambda sums, turn, *_: (sums.new_empty((3, sums.shape[1])), turn.new_empty(3)),
)
operators.define_exchange(
    "add_up(Tensor upstream, Tensor? after, Tensor call_id) -> (Tensor, Tensor)",
    _add_up,
    lambda upstream, after, call_id: (upstream.new_empty(upstream.shape), torch.empty_like(call_id)),
)
compiled.define(
    f"measure_moments(int revision, Tensor sums, {_CALL}) -> (Tensor, Tensor)",
    lambda revision, *call: partitioning.kept(torch.ops.syncbn_exchange.merge_moments, *call),
)
compiled.define(
    "attach(Tensor x, Tensor? mask, Tensor rows, Tensor call_id, int[] dims, bool is_absent) -> Tensor", _Attach.apply
)


def moments_in_graph(
    x: Tensor, mask: Tensor | None, dims: list[int], caller: int, may_sync: bool, is_absent: bool
) -> Tensor:
    axes, needs_grad = local.Axes(x, dims, mask), x.requires_grad and torch.is_grad_enabled()
    call = operators.TURN, caller, axes.remaining, needs_grad, may_sync
    rows, call_id = torch.ops.syncbn.measure_moments(_REVISION, local.take_sums(x.detach(), axes), *call)
    attached: Tensor = torch.ops.syncbn.attach(x, mask, rows, call_id, dims, is_absent)
    return attached
