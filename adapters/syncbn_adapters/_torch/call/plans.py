"""What a layer works out once for each kind of inputs: that they pass the checks, their step and their group."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property

import torch

from syncbn_core.collective import Runtime, World
from syncbn_core.message import Identity

from ..._sync.group import Group, solo_group
from ..._sync.setup.groups import Request, find_group
from ..common.checks import check_inputs, check_momentum
from ..common.inputs import Inputs
from ..common.layout import kind_of
from ..fuse.passes import OutputPasses
from ..step.base import Step
from ..step.choose import choose_step

_MOST_PLANS = 32  # for each layer; only one whose width or eps keeps changing has so many

at_first_plan_in_a_job: list[Callable[[World], None]] = []  # each is called once, for any layer


class Plan:
    """It serves any batch and any spatial sizes, for as long as its job lasts."""

    def __init__(self, step: Step, width: int, inputs: Inputs, group: Group, runtime: Runtime) -> None:
        self.step, self.width, self.device, self.eps = step, width, inputs.x.device, inputs.eps
        self.group = group  # one of this rank alone, if its calls do not synchronise
        self.runtime, self.world = runtime, runtime.world()

    @cached_property
    def output_passes(self) -> OutputPasses:
        return OutputPasses.of(self.step, self.device)


class Plans:
    def __init__(self, runtime: Runtime, request: Request, identity: Identity) -> None:
        self._runtime, self._request, self._identity = runtime, request, identity
        self._by_kind: dict[object, Plan] = {}
        self._checked_momentum: float | None = None
        self.forms_seen: set[int | None] = set()  # numbers of axes, for `revert`; None stands for a mask or a residual

    def __iter__(self) -> Iterator[Plan]:
        return iter(list(self._by_kind.values()))

    def find(self, inputs: Inputs, synced: bool) -> Plan:
        """The first that is `synced` may take a collective of the whole job, to find its group."""
        running = inputs.running
        if running is not None and running.momentum is not self._checked_momentum:  # a schedule may have set it
            check_momentum(self._identity, running.momentum)
            self._checked_momentum = running.momentum if type(running.momentum) is float else None
        try:
            key = synced, inputs.eps, kind_of(inputs)
        except (AttributeError, RuntimeError):  # one is no tensor, or has no strides
            check_inputs(self._identity, inputs)
            raise
        plan = self._by_kind.get(key)
        if plan is None or plan.group.is_closed or plan.runtime.world() is not plan.world:
            step, width = self._choose_step(inputs)
            group = self.group(inputs.x.device) if synced else solo_group(self._request.settings)
            if len(self._by_kind) >= _MOST_PLANS:
                del self._by_kind[next(iter(self._by_kind))]
            plan = self._by_kind[key] = Plan(step, width, inputs, group, self._runtime.running())
            while at_first_plan_in_a_job and plan.world is not None:
                at_first_plan_in_a_job.pop()(plan.world)
        return plan

    def _choose_step(self, inputs: Inputs) -> tuple[Step, int]:
        """And the width of its messages."""
        check_inputs(self._identity, inputs)
        self.note_form(inputs)
        return choose_step(self._request.settings.kernels, inputs), inputs.x.shape[1]

    def note_form(self, inputs: Inputs) -> None:
        self.forms_seen.add(inputs.x.dim() if inputs.mask is None and inputs.residual is None else None)

    def group(self, device: torch.device) -> Group:
        return find_group(self._runtime, self._request, self._identity, device)
