"""What a layer has beside torch's own attributes: its description, which is pickled, and what its calls share."""

from __future__ import annotations

import functools
import itertools
import os
import sys
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncbn_core.collective import Runtime, UsersGroup, World
from syncbn_core.message import Identity
from syncbn_core.scope import Scope, check_divides, check_scope
from syncbn_core.settings import read_settings

from ..._sync.group import Group, solo_group
from ..._sync.setup.groups import Request, find_group
from ..common.activation import Activation
from ..common.advice import ADVICE
from ..common.checks import check_inputs
from ..common.inputs import Inputs, Running
from ..common.layout import kind_of
from ..fuse.fusion import Fusion
from ..fuse.passes import OutputPasses
from ..step.base import Step
from ..step.choose import check_available, choose_step
from .checkpoints import Span
from .history import History

_FORMAT = 3  # of `LayerState.saved()`, which pickles hold
_MOST_PLANS = 32  # for each layer

_numbers = itertools.count()
_states: weakref.WeakValueDictionary[int, LayerState] = weakref.WeakValueDictionary()
before_next_plan: list[Callable[[World | None], None]] = []  # each is called once, as any layer first takes a step


class Plan:
    """What is worked out once for each kind of inputs: that they pass the checks, their step and their group."""

    def __init__(self, step: Step, world: World | None, device: torch.device, width: int, positions: int) -> None:
        self.step, self.world, self.device, self.width, self.positions = step, world, device, width, positions
        self.group: Group | None = None  # until a call synchronises, since finding it may take every rank

    @functools.cached_property
    def output_passes(self) -> OutputPasses:
        return OutputPasses.of(self.step)


@dataclass(eq=False)
class LayerState:
    runtime: Runtime
    scope: Scope | None = None
    given: UsersGroup | None = None
    name: str | None = None  # the user's
    path: str | None = None  # the qualified name from `convert`
    origin: str = ""  # the line that built the layer
    activation: Activation | None = None  # the layer's own
    fusion: Fusion | None = None

    def __post_init__(self) -> None:
        settings = read_settings()
        check_available(settings.kernels)
        self.request = Request(self.scope, self.given, settings, ADVICE)
        self.identity = Identity(self.name or self.path, self.origin)
        self.solo = solo_group(settings)
        self.history = History()
        self.observer: Callable[[Tensor, Tensor | None, Running], None] | None = None  # while `recalibrate` runs
        self.masked_as: dict[tuple[int, int], Identity] = {}  # in each open `masked` block
        self.was_masked = False
        self.checked_momentum: float | None = None
        # All that there is to go by under a checkpoint wrapper that hides its calls.
        self.latest_moved: bool | None = None
        self.latest_spans: Sequence[Span] = ()
        self.recent_spans: Sequence[Span] = ()
        # Calls of `moments` share a state by chance, so one in a backward pass may be new. For them it holds, of each
        # kind of wrapper that an earlier one ran in, whether that showed itself.
        self.wrappers: set[bool] | None = None
        self.seen: set[int | None] = set()  # input ranks, for `revert`; None stands for a mask or a residual
        self.is_bypassed = False  # by the forward of a converted subclass
        self._plans: dict[object, Plan] = {}
        number = next(_numbers)
        _states[number] = self
        # To torch.compile a tensor is an input, whereas a name or a number would recompile for each layer.
        with torch.inference_mode(False):
            self.layer_id = torch.from_numpy(np.array([number], np.int64))

    @staticmethod
    def of(layer_id: Tensor) -> LayerState:
        return _states[layer_id.tolist()[0]]

    def plan(self, inputs: Inputs) -> Plan:
        try:
            kind = kind_of(inputs)
        except (AttributeError, RuntimeError):  # one is no tensor, or has no strides
            check_inputs(self.identity, inputs)
            raise
        plan, world = self._plans.get(kind), self.runtime.world()
        if plan is None or plan.world is not world or (plan.group is not None and plan.group.is_closed):
            plan = self._make_plan(inputs, world)
            while before_next_plan:
                before_next_plan.pop()(world)
            if len(self._plans) >= _MOST_PLANS:
                self._plans.clear()
            self._plans[kind] = plan
        return plan

    def _make_plan(self, inputs: Inputs, world: World | None) -> Plan:
        check_inputs(self.identity, inputs)
        self.note_use(inputs)
        x, step = inputs.x, choose_step(self.request.settings.kernels, inputs)
        return Plan(step, world, x.device, x.shape[1], x.numel() // x.shape[1])

    def note_use(self, inputs: Inputs) -> None:
        self.seen.add(inputs.x.dim() if inputs.mask is None and inputs.residual is None else None)

    def plans(self) -> list[Plan]:
        return list(self._plans.values())

    def join(self, plan: Plan) -> Group:
        plan.group = self.group(plan.device)
        return plan.group

    def group(self, device: torch.device) -> Group:
        return find_group(self.runtime, self.request, self.identity, device)

    def saved(self) -> dict[str, Any]:
        """Plain values only, so that a pickle names nothing private. Flags are read again where it is loaded."""
        return {
            "format": _FORMAT,
            **saved_group(self.scope, self.given),
            "name": self.name,
            "path": self.path,
            "origin": self.origin,
            "activation": self.activation and tuple(self.activation),
            "fused": self.fusion is not None,
            "recompute": self.fusion is not None and self.fusion.recompute,
            "seen": list(self.seen),
        }

    @classmethod
    def restored(cls, runtime: Runtime, saved: dict[str, Any]) -> LayerState:
        fields = dict(saved)
        if fields.pop("format") > _FORMAT:
            raise ValueError(f"this layer was saved in format {saved['format']} by a newer syncbn; upgrade syncbn")
        seen, ranks = fields.pop("seen"), fields.pop("ranks")
        group_name = fields.pop("group_name", None)  # not in format 1
        activation = ("relu",) if fields.pop("relu", False) else fields.pop("activation", None)  # the first up to 2
        given = None if ranks is None else UsersGroup(ranks, group_name)
        fused, recompute = fields.pop("fused", False), fields.pop("recompute", False)  # from format 3 on
        fields["fusion"] = Fusion(recompute) if fused or recompute else None
        state = cls(runtime, given=given, activation=Activation(*activation) if activation else None, **fields)
        state.seen.update(seen)
        return state


def saved_group(scope: Scope | None, given: UsersGroup | None) -> dict[str, Any]:
    ranks, name = given or (None, None)
    return {"scope": scope, "ranks": ranks, "group_name": name}


def describe_group(runtime: Runtime, scope: object, process_group: object) -> tuple[Scope | None, UsersGroup | None]:
    """The user's two ways to choose a group, checked and reduced to plain values."""
    if process_group is not None:
        if scope is not None:
            raise ValueError(f"got both scope={scope!r} and a process_group; pass only one of them")
        given = runtime.describe(process_group)
        return "global" if given is None else None, given
    if scope is None:
        return None, None
    checked = check_scope(scope)
    world = runtime.world()
    if world is not None and not read_settings().skip:
        check_divides(checked, world.size)
    return checked, None


def calling_line() -> str:
    """The nearest line outside this package, as 'model.py:42'."""
    frame = sys._getframe(1)
    ours = "syncbn_adapters._torch", "syncbn_adapters._patch"
    while frame.f_back is not None and frame.f_globals.get("__name__", "").startswith(ours):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
