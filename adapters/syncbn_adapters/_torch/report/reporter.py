"""When `syncbn run` looks at the script and speaks. It sends nothing, so the ranks may end apart."""

from __future__ import annotations

import atexit
import contextlib
import sys
import time
import weakref
from collections.abc import Callable, Iterator

import torch.distributed as dist
from torch import nn
from torch.optim import Optimizer

from syncbn_core.collective import World, log

from ..._sync.setup.launcher import is_first_rank
from ..call.plans import at_first_plan_in_a_job
from ..call.record import at_next_backward
from ..common import compat
from ..convert.live import live_models
from .last_words import LastWords
from .sampler import Sampler
from .survey import Model, is_training, summary, survey
from .text import report_text

_MOST_OPTIMIZERS = 8  # a new one may train another model, but some scripts make one in each step


class Reporter:
    """A step ends with a backward pass through a layer of ours. In a script with none, it ends in the optimizer."""

    def __init__(self, converts: bool, in_full: bool, on_training: Callable[[], None]) -> None:
        self._converts, self._on_training = converts, on_training
        self._sampler = Sampler() if in_full else None
        self._optimizers: weakref.WeakSet[Optimizer] = weakref.WeakSet()
        self._optimizers_left = _MOST_OPTIMIZERS
        self._is_first_rank: bool | None = None  # known from the first step on
        self._models: list[weakref.ref[nn.Module]] = []
        self._surveyed: list[Model] = []
        self._calls: int | None = None  # of all layers, when the latest step ended
        self._said = ""
        self._last_words: LastWords | None = None
        self._is_finished = False
        atexit.register(self.finish)

    def listen(self) -> None:
        at_next_backward.append(self._backward_begins)
        if self._sampler is not None:
            at_first_plan_in_a_job.append(self._first_step_begins)

    @compat.never_compiled
    def _first_step_begins(self, world: World) -> None:
        """That step may fail, and the job be gone by the time that Python exits."""
        if world.rank == 0 and self._is_first_rank is None:
            with self._harmless():
                self._on_training()
                self._surveyed = survey([model for model in live_models() if is_training(model)])
                self._write_report()

    def _backward_begins(self) -> None:
        if self._sampler is not None:
            self._sampler.backward_begins()
        if compat.current_backward() != compat.NO_BACKWARD:  # compiled autograd has no such moment
            compat.after_backward(self._backward_ends)

    @compat.never_compiled
    def _backward_ends(self) -> None:
        with self._harmless():
            is_first, sampler = self._calls is None, self._sampler
            if is_first and not self._look_for_models():
                return
            calls = sum(norm.identity.calls for model in self._surveyed for norm in model.norms if norm.identity)
            if sampler is not None and calls != self._calls:  # a reentrant checkpoint has several passes in a step
                if sampler.end_step():
                    start = time.perf_counter()
                    self._survey()
                    sampler.pay_for(time.perf_counter() - start)
                sampler.begin_step()
            self._calls = calls
            if sampler is not None:
                at_next_backward.append(self._backward_begins)

    @compat.never_compiled
    def optimizer_stepped(self, optimizer: Optimizer) -> None:
        if self._optimizers_left and optimizer not in self._optimizers:
            self._optimizers_left -= 1
            self._optimizers.add(optimizer)
            with self._harmless():
                self._look_for_models()

    def finish(self) -> None:
        if self._is_finished:
            return
        self._is_finished = True
        with self._harmless():
            if self._is_first_rank is None and any(map(is_training, live_models())):  # with no optimizer
                self._look_for_models()
            if self._last_words is not None:
                self._write_report()
        if self._last_words is not None:
            self._last_words.say()

    def _look_for_models(self) -> bool:
        """Returns whether this rank is the one to speak."""
        if self._is_first_rank is None:
            self._on_training()
            is_running = dist.is_available() and dist.is_initialized()
            self._is_first_rank = dist.get_rank() == 0 if is_running else is_first_rank()
        if not self._is_first_rank:
            if self._sampler is not None:
                self._sampler.stop()
            return False
        known = {reference() for reference in self._models}
        self._models = [weakref.ref(model) for model in live_models() if model in known or is_training(model)]
        self._survey()
        line = summary(self._surveyed, self._converts)
        if line != self._said:
            self._said = line
            print(f"syncbn: {line}\n", end="", file=sys.stderr, flush=True)  # in one piece, as ranks share the stream
        return True

    def _survey(self) -> None:
        self._surveyed = survey([model for reference in self._models if (model := reference()) is not None])
        self._write_report()

    def _write_report(self) -> None:
        if self._sampler is not None:
            self._last_words = self._last_words or LastWords()
            self._last_words.set(report_text(self._surveyed, summary(self._surveyed, self._converts), self._sampler))

    @contextlib.contextmanager
    def _harmless(self) -> Iterator[None]:
        """It runs inside the script's own calls, and on every module that the script has."""
        try:
            yield
        except Exception:
            log.exception("syncbn: cannot describe this run. The script goes on.")
            if self._sampler is not None:
                self._sampler.stop()
