"""The public function: its checks, and which path serves a call."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from syncbn_core.message import Identity
from syncbn_core.moments import CentredSums
from syncbn_core.scope import Scope

from ..call.modes import Absence, Block, Unsynced, innermost, this_thread
from ..call.record import begin
from ..call.route import leaves_this_process
from ..call.stand_in import StandIn, zeros_that_expect_no_gradient
from ..common import compat
from ..common.checks import DTYPES, check_transforms, is_dtensor, is_recorded_by_xla
from ..layer.module import SyncBatchNorm
from .eager import EagerMoments
from .exchange import Caller, as_inputs
from .local import Axes, take_sums

if compat.CAN_COMPILE:
    from .compiled import moments_in_graph, place_of_caller


def moments(
    adapter: type[SyncBatchNorm],
    x: Tensor,
    dim: int | Sequence[int],
    *,
    mask: Tensor | None = None,
    scope: Scope | None = None,
    process_group: Any = None,
    name: str | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """The mean, the biased variance and the count over `dim` of the group's joined tensor, with the remaining axes.

    Gradients are those of the sum of the ranks' losses. Ranks may differ in size along `dim`, and may be empty.

    Args:
        mask: boolean, true where a value counts. It broadcasts to `x`.
        scope, process_group: as for `SyncBatchNorm`.
        name: what the ranks compare beside the remaining shape, and what errors call this call.
    """
    _check_tensors(x, mask)
    dims, compiling = _checked_dims(dim, x.dim()), compat.is_compiling()
    axes, who = Axes(x, dims, mask), (adapter, scope, process_group, name)
    if (not compiling and compat.is_tracing()) or leaves_this_process(x, compiling):
        own = CentredSums(*take_sums(x, axes)).moments
        rows = torch.stack([own.mean, own.variance, own.count])
    elif compiling and compat.CAN_COMPILE and not is_recorded_by_xla(x) and _has_a_name(process_group):
        group_name = None if process_group is None else process_group.group_name
        rows = _in_graph(x, mask, dims, place_of_caller(adapter, scope, group_name, name))
    else:
        rows = (_outside_graph if compiling else _eagerly)(x, mask, dims, axes.remaining, who)
    # Copies, which the caller may change in place.
    mean, variance, count = (row.reshape(axes.remaining).clone() for row in (rows[0], rows[1], rows[2].detach()))
    return mean, variance, count


def _has_a_name(process_group: object) -> bool:
    """A graph can tell groups apart by nothing else."""
    return process_group is None or isinstance(process_group, torch.distributed.ProcessGroup)


@compat.never_compiled
def _eagerly(x: Tensor, mask: Tensor | None, dims: list[int], shape: list[int], who: tuple[Any, ...]) -> Tensor:
    state = Caller.of(*who).state(shape)
    if compat.is_under_a_transform():
        check_transforms(state.identity, x)
    record, blocks = begin(state, as_inputs(x))
    arguments = x, _nothing(x) if record.absent else mask, dims, record, x.requires_grad and torch.is_grad_enabled()
    with compat.hidden_from_selective_checkpoints():
        rows = EagerMoments.apply(*arguments)
    return _guarded(rows, x, blocks, state.identity)


_outside_graph = compat.outside_graphs(_eagerly)


def _in_graph(x: Tensor, mask: Tensor | None, dims: list[int], caller: int) -> Tensor:
    blocks = this_thread.blocks
    is_absent = innermost(blocks, Absence) is not None
    # An unsynced() outside the graph is left to the operator, which knows whether it is being recomputed.
    may_sync = not [block for block in blocks if type(block) is Unsynced and not block.span]
    rows = moments_in_graph(x, _nothing(x) if is_absent else mask, dims, caller, may_sync, is_absent)
    return _guarded(rows, x, blocks, None)


def _nothing(x: Tensor) -> Tensor:
    return x.new_zeros((), dtype=torch.bool)


def _guarded(rows: Tensor, x: Tensor, blocks: Sequence[Block], identity: Identity | None) -> Tensor:
    if innermost(blocks, StandIn) is None:
        return rows
    return rows + zeros_that_expect_no_gradient(rows, x, None, identity)


def _check_tensors(x: Tensor, mask: Tensor | None) -> None:
    for argument, value in [("x", x)] if mask is None else [("x", x), ("mask", mask)]:
        if not isinstance(value, Tensor):
            raise TypeError(f"moments got a {type(value).__name__} as {argument}; convert it with torch.as_tensor()")
        if value.is_nested or value.layout != torch.strided:
            raise TypeError(f"moments got a sparse or nested {argument}; pass a dense tensor, with mask= for padding")
        if is_dtensor(value):
            raise TypeError(f"moments got a DTensor as {argument}; pass its .to_local(), and its shards' process_group")
    if x.dtype not in DTYPES:
        raise TypeError(f"moments got {x.dtype} input; cast it to float32, float64, bfloat16 or float16")
    if mask is None:
        return
    if mask.dtype != torch.bool:
        raise TypeError(f"moments got a {mask.dtype} mask; pass a boolean one (True = counts), such as `mask != 0`")
    if mask.device != x.device:
        raise ValueError(f"moments got a mask on {mask.device}; move it to {x.device}, with the input")
    if mask.dim() > x.dim() or any(own != 1 and own != size for own, size in zip(mask.shape[::-1], x.shape[::-1])):
        raise ValueError(
            f"moments got a mask of shape {tuple(mask.shape)}, which does not broadcast to {tuple(x.shape)}; "
            "give it an axis of size one wherever it does not vary"
        )


def _checked_dims(dim: Any, rank: int) -> list[int]:
    given = list(dim) if isinstance(dim, (tuple, list, range)) else [dim]
    if any(isinstance(axis, bool) or not hasattr(axis, "__index__") for axis in given):
        raise TypeError(f"moments got dim={dim!r}; pass an axis or a tuple of axes")
    given = [operator.index(axis) for axis in given]
    dims = sorted({axis % rank for axis in given if -rank <= axis < rank})
    if not dims or len(dims) != len(given):
        raise ValueError(f"moments got dim={dim!r} for {rank}D input; pass one or more of its axes, each once")
    return dims
