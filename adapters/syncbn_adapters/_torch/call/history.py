"""What a layer has done in this process, for the tools that set its running statistics."""

from __future__ import annotations

import math
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Callable, Optional

import torch
from torch import Tensor

from ..common import compat
from ..common.ddp import Broadcast, broadcast_of
from ..common.inputs import Running

Observer = Callable[[Tensor, Optional[Tensor], Running], None]  # of the input, its mask and the buffers


class _Clock:
    now = 0  # the training calls of all layers so far


_clock = _Clock()


class History:
    def __init__(self) -> None:
        self._unmasked = 0
        self._under_masks: dict[torch.device, Tensor] = {}  # left on their device, so that no step waits for it
        self.trained_at = 0
        self.observer: Observer | None = None
        self.forget_ddp()
        self._resting_since = _clock.now
        self._earlier_rest: tuple[int, float] = (0, 0)  # the latest in which any layer trained

    @contextmanager
    def observed_by(self, observer: Observer) -> Iterator[None]:
        """In this block a training call leaves the buffers alone, and shows its input to the observer."""
        self.observer = observer
        try:
            yield
        finally:
            self.observer = None

    def forget_ddp(self) -> None:
        self._ddp: weakref.ref[object] | None = None  # the latest that it has trained under,
        self.broadcast: Broadcast | None = None  # what that does,
        self.ranks = 0  # and how many ranks it pooled there

    @property
    def values(self) -> int:
        """Those of one channel that this rank has put into the running statistics."""
        return self._unmasked + sum(int(count.cpu()) for count in self._under_masks.values())

    def add_batch(self, positions: int, mask: Tensor | None, ranks: int) -> Tensor | None:
        """It has no `ranks` inside `unsynced()`. With a mask, the step is to add its count to the result."""
        self.trained_at = _clock.now = _clock.now + 1
        ddp = compat.running_ddp()
        if ranks and ddp is not None and (self._ddp is None or self._ddp() is not ddp):
            self._ddp, self.broadcast, self.ranks = weakref.ref(ddp), broadcast_of(ddp), ranks
        if mask is None:
            self._unmasked += positions
            return None
        if mask.device not in self._under_masks:
            with torch.inference_mode(False):
                self._under_masks[mask.device] = torch.zeros((), dtype=torch.int64, device=mask.device)
        return self._under_masks[mask.device]

    def switch(self, training: bool) -> None:
        """The layer has changed to this mode."""
        if not training:
            self._resting_since = _clock.now
        elif self.trained_at <= self._resting_since < _clock.now:
            self._earlier_rest = (self._resting_since, _clock.now)

    def sat_out(self, moment: int, training: bool) -> bool:
        """Whether it was in eval mode at another layer's `trained_at`. `training` is its mode now."""
        rests = [self._earlier_rest] if training else [self._earlier_rest, (self._resting_since, math.inf)]
        return any(self.trained_at <= start < moment <= end for start, end in rests)
