"""What a layer has beside torch's own attributes: its description, which is pickled, and what its calls share."""

from __future__ import annotations

import itertools
import os
import sys
import weakref
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncbn_core.collective import Runtime, UsersGroup
from syncbn_core.message import Identity
from syncbn_core.scope import Scope, check_divides, check_scope
from syncbn_core.settings import read_settings

from ..._sync.group import Group
from ..._sync.setup.groups import Request
from ..common.activation import Activation
from ..common.advice import ADVICE
from ..fuse.fusion import Fusion
from ..step.choose import check_available
from .checkpoints import EarlierCalls
from .history import History
from .names import LayerIdentity
from .plans import Plans

_FORMAT = 3  # of `LayerState.saved()`, which pickles hold

_numbers = itertools.count()
_states: weakref.WeakValueDictionary[int, LayerState] = weakref.WeakValueDictionary()


class Masks:
    """What a compiled graph needs to know of the `masked` blocks around a layer. `Masking` writes it."""

    def __init__(self) -> None:
        self.names: dict[tuple[int, int], Identity] = {}  # the layer's, in each open block
        self.were_used = False


@dataclass(eq=False)
class LayerState:
    """Each part below the description has a file of its own, and is written only through that."""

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
        self.identity = LayerIdentity(self.name, self.path, self.origin)
        self.plans = Plans(self.runtime, self.request, self.identity)
        self.history, self.earlier_calls, self.masks = History(), EarlierCalls(), Masks()
        number = next(_numbers)
        _states[number] = self
        # To torch.compile a tensor is an input, whereas a name or a number would recompile for each layer.
        with torch.inference_mode(False):
            self.layer_id = torch.from_numpy(np.array([number], np.int64))

    @staticmethod
    def of(layer_id: Tensor) -> LayerState:
        return _states[layer_id.tolist()[0]]

    def group(self, device: torch.device) -> Group:
        return self.plans.group(device)

    @property
    def given_name(self) -> str | None:
        """Unlike a name that was found, all ranks have it before the layer has trained."""
        return self.name or self.path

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
            "seen": list(self.plans.forms_seen),
        }

    def __reduce__(self) -> tuple[Any, ...]:
        """For a layer whose class the program has set back to torch's, and which so pickles all its attributes."""
        return OrderedDict, (list(self.saved().items()),)

    def __deepcopy__(self, memo: object) -> LayerState:
        return LayerState.restored(self.runtime, self.saved())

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
        state.plans.forms_seen.update(seen)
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
