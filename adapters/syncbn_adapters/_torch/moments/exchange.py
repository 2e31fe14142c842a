"""The two exchanges. A call has a layer's state and record, so that blocks, checkpoints and checks treat it as one.

Under a mask each channel has a count of its own, where a layer's message has one for all. So the counts travel among
the vectors, and no transport can merge these messages on their way.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from syncbn_core import Moments
from syncbn_core.collective import Runtime, UsersGroup
from syncbn_core.message import MOMENTS_PREFIX, Direction
from syncbn_core.scope import Scope
from syncbn_core.settings import read_settings

from ..call.profiling import profiled
from ..call.record import CallRecord
from ..call.second_order import GroupSum, plain_reducer, sum_over_group
from ..call.state import LayerState, describe_group
from ..common.inputs import Inputs
from ..common.layout import has_float64
from ..layer.module import SyncBatchNorm
from ..step.passes.traced import moments_of_sums

_DIRECTIONS = Direction.MOMENTS, Direction.RECOMPUTED_MOMENTS
_outside_jobs: dict[Any, LayerState] = {}


class Caller(NamedTuple):
    runtime: Runtime
    scope: Scope | None
    given: UsersGroup | None
    name: str | None

    @classmethod
    def of(cls, adapter: type[SyncBatchNorm], scope: object, process_group: object, name: object) -> Caller:
        if name is not None and not isinstance(name, str):
            raise TypeError(f"moments got name={name!r}; pass a string")
        return cls(adapter._runtime, *describe_group(adapter._runtime, scope, process_group), name)

    def describe(self, shape: list[int]) -> str:
        return f"{MOMENTS_PREFIX}{'' if self.name is None else f'{self.name!r} '}of shape {shape}"

    def state(self, shape: list[int]) -> LayerState:
        """For as long as the job lasts, since it counts the calls."""
        world, key = self.runtime.world(), (self, tuple(shape), read_settings())
        states = _outside_jobs if world is None else world.directory.callers
        if key not in states:
            states[key] = LayerState(self.runtime, scope=self.scope, given=self.given, name=self.describe(shape))
        return states[key]


def as_inputs(like: Tensor, channels: int) -> Inputs:
    """Those of an empty layer whose message has room for three vectors of this length."""
    return Inputs(like.new_empty(0, (3 * channels + 1) // 2), None, None, None, None, None)


def _packed(rows: Tensor, width: int) -> Tensor:
    return functional.pad(rows.reshape(-1), (0, 2 * width - rows.numel())).view(2, width)


def merge(record: CallRecord, sums: Tensor, needs_grad: bool) -> Tensor:
    """From the rows of `take_sums`, the group's means, variances and counts."""
    envelope, _ = record.prepare_forward(as_inputs(sums, sums.shape[1]), needs_grad, _DIRECTIONS)
    count, *rows = sums.double() if has_float64(sums) else sums
    own = _packed(torch.stack(moments_of_sums(count, *rows)), record.width)
    run = profiled(plain_reducer(sums).merge_by_channel, record.group, record.state.identity, "forward")
    merged: Moments = run(envelope, own, len(count))
    return torch.stack([merged.mean, merged.variance, merged.count]).to(sums.dtype)


def add_up(record: CallRecord, upstream: Tensor) -> Tensor:
    """Two rows, summed over the group. Under `create_graph=True` autograd can follow that."""
    first, second = _packed(upstream, record.width)
    where = record.group, record.state.identity, "backward"
    if torch.is_grad_enabled():
        sums = profiled(GroupSum.apply, *where)(first, second, record)
    else:
        sums = profiled(sum_over_group, *where)(first, second, record, Direction.BACKWARD)
    return torch.cat(sums)[: upstream.numel()].view(upstream.shape)
