"""Measuring some steps of a run: as many as it can afford."""

from __future__ import annotations

import time
from contextlib import ExitStack

from ..call.profiling import Stopwatch
from ..fuse.spared import Spared, counting_spared

# A step ends with its backward pass. The first has the set-up, and the second the optimizer's, which may be compiled.
_WARM_UP = 2
_SHARE = 0.005  # of the run's time, that measuring may take
_COST_OF_A_LAYER = 3e-4  # seconds that measuring adds to a step; about twice what a slow host needs


class Sampler:
    """It never waits for a device, which may be stuck."""

    def __init__(self) -> None:
        self.stopwatch = Stopwatch(None)
        self.steps = self.timed_steps = self.other_steps = 0
        self.timed_seconds = self.other_seconds = 0.0
        self.most_spared = 0
        self._started: float | None = None
        self._next_start, self._measuring = 0.0, ExitStack()
        self._spared: Spared | None = self._measuring.enter_context(counting_spared())

    def backward_begins(self) -> None:
        if self._spared is not None:
            self.most_spared = max(self.most_spared, self._spared.bytes())

    def end_step(self) -> bool:
        """Returns whether it was measured."""
        self.steps += 1
        was_measured = self._spared is not None
        if self._started is not None and was_measured:
            self.timed_steps += 1
            self.timed_seconds += time.perf_counter() - self._started
        elif self._started is not None:
            self.other_steps += 1
            self.other_seconds += time.perf_counter() - self._started
        self.stop()
        return was_measured

    def pay_for(self, seconds: float) -> None:
        """After a measured step, which has cost these too."""
        if self.timed_steps:
            cost = seconds + _COST_OF_A_LAYER * len(self.stopwatch.spent)
            self._next_start = time.perf_counter() + cost / _SHARE

    def begin_step(self) -> None:
        if self.steps < _WARM_UP:
            return
        if time.perf_counter() >= self._next_start:
            self._spared = self._measuring.enter_context(counting_spared())
            self._measuring.enter_context(self.stopwatch.running())
        self._started = time.perf_counter()

    def stop(self) -> None:
        if self._spared is not None:
            self._measuring.close()
            self._started = self._spared = None
