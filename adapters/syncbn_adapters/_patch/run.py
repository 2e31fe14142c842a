"""`syncbn run`. The command turns into Python itself, in an environment in which every Python starts patched."""

from __future__ import annotations

import contextlib
import functools
import os
import sys
from typing import TYPE_CHECKING, Any, NamedTuple

from . import Patch
from .imports import AfterImport

if TYPE_CHECKING:
    from .._torch.report.reporter import Reporter

_for_good = contextlib.ExitStack()


class Marker(NamedTuple):
    """A file that is empty until the script or one of its workers has trained.

    It has no name, and so goes with the script's process however that ends. Workers reach it through /proc.
    """

    pid: int  # of that process
    descriptor: int = 0
    device: int = 0
    inode: int = 0  # 0 where there is no file, as on all ranks but the first

    @classmethod
    def make(cls) -> Marker:
        import tempfile  # every Python under `syncbn run` loads this file

        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
        os.set_inheritable(descriptor, True)
        status = os.fstat(descriptor)
        return cls(os.getpid(), descriptor, status.st_dev, status.st_ino)

    @property
    def _path(self) -> str:
        return f"/proc/{self.pid}/fd/{self.descriptor}"

    def is_unset(self) -> bool:
        """False too if it cannot be reached, as when the script has closed it and opened another file in its place."""
        with contextlib.suppress(OSError):
            status = os.stat(self._path)
            return (status.st_dev, status.st_ino, status.st_size) == (self.device, self.inode, 0)
        return False

    def set(self) -> None:
        if self.is_unset():
            os.truncate(self._path, 1)


class Run(NamedTuple):
    marker: Marker
    options: frozenset[str]

    def environment(self) -> dict[str, str]:
        """The options are a second entry of PYTHONPATH, so that a worker which is patched at all has them too."""
        folder = os.path.join(os.path.dirname(__file__), "startup")
        words = "-".join([*map(str, self.marker), *sorted(self.options)])
        path = [folder, os.path.join(folder, words), os.environ.get("PYTHONPATH")]
        return {**os.environ, "PYTHONPATH": os.pathsep.join(filter(None, path))}

    @classmethod
    def read(cls, entry: str) -> Run:
        words = entry.split("-")
        numbers = [int(word) for word in words if word.isdigit()]
        return cls(Marker(*numbers or [0]), frozenset(filter(str.isalpha, words)))


@functools.cache
def _reporter(run: Run) -> Reporter:
    from .._torch.report.reporter import Reporter

    return Reporter("convert" in run.options, "report" in run.options, run.marker.set)


def begin(entry: str) -> None:
    """As a process is about to import its framework."""
    run = Run.read(entry)
    Patch(*(option in run.options for option in ("fuse", "recompute", "convert")))

    def watch_optimizers(optimizers: Any) -> None:
        def after_step(optimizer: Any, *_: object) -> None:
            if not is_compiling():
                _reporter(run).optimizer_stepped(optimizer)

        is_compiling = getattr(getattr(sys.modules["torch"], "compiler", None), "is_compiling", bool)
        optimizers.register_optimizer_step_post_hook(after_step)

    _for_good.enter_context(AfterImport("torch", lambda _: watch_optimizers(sys.modules["torch.optim.optimizer"])))
    _for_good.enter_context(AfterImport("syncbn_adapters._torch.api", lambda _: _reporter(run).listen()))


def end(entry: str) -> None:
    """As the script's own process exits."""
    run = Run.read(entry)
    is_wanted = "report" in run.options or not hasattr(sys, "last_value")  # a traceback says enough
    if os.getpid() == run.marker.pid and is_wanted:
        if run.marker.is_unset() and sys.modules.get("torch") is not None:
            _reporter(run).finish()
        if run.marker.is_unset():
            print("syncbn: saw no training step, here or in a worker on this machine.", file=sys.stderr, flush=True)
