"""The `with` blocks that change what a layer counts, and which of them hold for a call.

A checkpoint may repeat a call when the block around it has ended. So each call leaves the blocks that lie outside a
checkpoint with that checkpoint. Those inside it are entered again, and speak for themselves.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from syncbn_core import SyncError
from syncbn_core.message import Identity

from ..common import compat
from ..common.inputs import Running
from .record import Forwards

Observer = Callable[[Tensor, "Tensor | None", Running], None]  # of a call's input, mask and buffers


class Circumstance:
    """One block, from its start."""

    was_in_force = False  # for any call

    def __init__(self) -> None:
        self.is_open = True
        self.checkpoints, self.repeating = ([], None) if compat.is_compiling() else compat.enclosing_checkpoints()

    def end(self) -> None:
        self.is_open, self.checkpoints, self.repeating = False, [], None


class Absence(Circumstance):
    pass


class _Thread(threading.local):  # XLA replicas are threads
    def __init__(self) -> None:
        self.absences: list[Absence] = []


this_thread = _Thread()


class Circumstances:
    """Those of one layer."""

    def __init__(self, identity: Identity, forwards: Forwards) -> None:
        self.may_matter = False  # until the layer first meets one, which spares the usual call all of this
        self.maskings: list[Circumstance] = []
        self.observer: Observer | None = None  # while `recalibrate` runs
        self._identity = identity
        self._forwards = forwards
        self._latest: list[weakref.ref[Circumstance]] = []

    def open_now(self) -> list[Circumstance]:
        return [*this_thread.absences, *self.maskings]

    def in_force(self) -> list[Circumstance]:
        """For the call that is being made, or that it repeats. The innermost of each kind comes last."""
        blocks = self.open_now()
        if not blocks and not self.may_matter:
            return blocks
        self.may_matter = True
        in_backward = compat.current_backward() != compat.NO_BACKWARD
        may_be_enclosed = not compat.is_forward_ad_enabled() or compat.saved_tensor_hooks(True) is not None
        entered, repeating = compat.enclosing_checkpoints() if in_backward or may_be_enclosed else ([], None)
        if repeating is not None and (self in _records(repeating) or self._forwards.ran_in(repeating)):
            blocks = [*_records(repeating).get(self, ()), *(block for block in blocks if block.repeating is repeating)]
        elif repeating is not None or in_backward:
            latest = [block for reference in self._latest if (block := reference()) is not None and block.is_open]
            if len(latest) < len(self._latest):
                raise self._too_late("this checkpoint wrapper does not show which call it repeats")
            blocks = [*latest, *(block for block in blocks if block not in latest)]
        else:
            self._latest = [weakref.ref(block) for block in blocks]
        for block in blocks:
            block.was_in_force = True
        for checkpoint in entered:
            _records(checkpoint)[self] = [block for block in blocks if checkpoint not in block.checkpoints]
        return blocks

    def check_graph(self) -> None:
        """A compiled graph was chosen by the blocks that are open, which must therefore be the ones in force."""
        if list(map(type, self.in_force())) != list(map(type, self.open_now())):
            raise self._too_late("a checkpoint around torch.compile cannot bring that block back")

    def _too_late(self, obstacle: str) -> SyncError:
        return SyncError(
            f"{self._identity} is being recomputed outside the absent() or masked() of its forward pass, and "
            f"{obstacle}. Call backward() inside the block, or put the block inside the checkpointed function."
        )


def _records(checkpoint: Any) -> dict[Circumstances, list[Circumstance]]:
    records: dict[Circumstances, list[Circumstance]] = vars(checkpoint).setdefault("_syncbn_circumstances", {})
    return records
