"""The two exchanges. A call has a layer's state and record, so that blocks, checkpoints and checks treat it as one.

Under a mask each channel has a count of its own, where a layer's message has one for all. So the counts travel among
the vectors, and no transport can merge these messages on their way.
"""

from __future__ import annotations

import collections
import weakref
from typing import NamedTuple

import torch
from torch import Tensor

from syncbn_core import Moments
from syncbn_core.collective import Runtime, UsersGroup
from syncbn_core.message import MOMENTS_PREFIX, Direction
from syncbn_core.moments import CentredSums
from syncbn_core.scope import Scope
from syncbn_core.settings import read_settings

from ..call import group_sum
from ..call.plans import Plans
from ..call.profiling import profiled
from ..call.record import CallRecord
from ..call.state import LayerState, describe_group
from ..common.inputs import Inputs
from ..common.layout import has_float64
from ..layer.module import SyncBatchNorm
from ..step.base import Step

_DIRECTIONS = Direction.MOMENTS, Direction.RECOMPUTED_MOMENTS
_MOST_IDLE = 512  # states that no graph holds


class _Plans(Plans):
    def _choose_step(self, inputs: Inputs) -> tuple[Step, int]:
        """Only its merges are used, and a message has room for three vectors like the rows."""
        rows = inputs.x
        return Step(rows.device, rows.dtype), 3 * rows.shape[1] // 2 + 1


class _State(LayerState):
    def __post_init__(self) -> None:
        super().__post_init__()
        self.plans, self.earlier_calls.wrappers = _Plans(self.runtime, self.request, self.identity), set()


class _States:
    """One for each name and shape. A call's record holds its own, and nothing else in it matters to the peers."""

    def __init__(self) -> None:
        self._live: weakref.WeakValueDictionary[object, LayerState] = weakref.WeakValueDictionary()
        self._latest: collections.deque[LayerState] = collections.deque(maxlen=_MOST_IDLE)

    def find(self, caller: Caller, shape: list[int]) -> LayerState:
        key = caller, tuple(shape), read_settings()
        state = self._live.get(key)
        if state is None:
            state = _State(caller.runtime, scope=caller.scope, given=caller.given, name=caller.describe(shape))
            self._live[key] = state
            self._latest.append(state)
        return state


_outside_jobs = _States()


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
        world = self.runtime.world()
        if world is not None and world.directory.callers is None:
            world.directory.callers = _States()
        states: _States = _outside_jobs if world is None else world.directory.callers
        return states.find(self, shape)


def as_inputs(x: Tensor) -> Inputs:
    return Inputs(x, None, None, None, None, None)


def merge(record: CallRecord, sums: Tensor, needs_grad: bool) -> Tensor:
    """From the rows of `take_sums`, the group's means, variances and counts."""
    envelope, _ = record.prepare_forward(as_inputs(sums), needs_grad, _DIRECTIONS)
    moments = CentredSums(*(sums.double() if has_float64(sums) else sums)).moments
    own = group_sum.packed(torch.stack(moments), record.plan.width)
    run = profiled(record.step.merge_by_channel, record.group, record.state.identity, "forward")
    merged: Moments = run(envelope, own, sums.shape[1])
    return torch.stack([merged.mean, merged.variance, merged.count]).to(sums.dtype)


def add_up(record: CallRecord, upstream: Tensor) -> Tensor:
    """Two rows, summed over the group. Under `create_graph=True` autograd can follow that."""
    return group_sum.add_up(upstream, record.plan.width, record, record.state.identity)
