"""`syncbn run`. The command turns into Python itself, in an environment in which every Python starts patched."""

from __future__ import annotations

import atexit
import contextlib
import json
import os
import sys
from typing import TYPE_CHECKING, NamedTuple

from . import Patch

if TYPE_CHECKING:
    from syncbn_core.collective import World

_VARIABLE = "_SYNCBN_RUN"


class Marker(NamedTuple):
    """A file that is empty until the script or one of its workers has trained a layer that was taken over.

    It has no name, and so goes with the script's process however that ends. Workers reach it through /proc.
    """

    path: str
    device: int
    inode: int

    @classmethod
    def make(cls) -> Marker:
        import tempfile  # every Python under `syncbn run` loads this file

        with tempfile.TemporaryFile() as file:
            descriptor = os.dup(file.fileno())
        os.set_inheritable(descriptor, True)
        status = os.fstat(descriptor)
        return cls(f"/proc/{os.getpid()}/fd/{descriptor}", status.st_dev, status.st_ino)

    def is_unset(self) -> bool:
        """False too if it cannot be reached, as when the script has closed it and opened another file in its place."""
        with contextlib.suppress(OSError):
            status = os.stat(self.path)
            return (status.st_dev, status.st_ino, status.st_size) == (self.device, self.inode, 0)
        return False

    def set(self) -> None:
        if self.is_unset():
            os.truncate(self.path, 1)


class Run(NamedTuple):
    fuse: bool
    pid: int  # of the script's own process
    marker: Marker | None  # on rank 0

    def environment(self) -> dict[str, str]:
        path = [os.path.join(os.path.dirname(__file__), "startup"), os.environ.get("PYTHONPATH")]
        return {**os.environ, _VARIABLE: json.dumps(self), "PYTHONPATH": os.pathsep.join(filter(None, path))}

    def begin(self) -> None:
        Patch(self.fuse, self._report_at_first_step)
        atexit.register(self._report_at_exit)

    def _report_at_first_step(self, patch: Patch) -> None:
        """Only then is the rank known, and the model whole."""
        from .._torch.call.plans import before_next_plan

        def report(world: World | None) -> None:
            if self.marker is not None:
                self.marker.set()
            if world is None or world.rank == 0:
                taken = " and ".join(f"{count} x {name}" for name, count in patch.taken.items())
                ranks = "one process" if world is None or world.size == 1 else f"a job of {world.size} ranks"
                _say(f"took over {'and fused ' if self.fuse else ''}{taken}, in {ranks}.")

        before_next_plan.append(report)

    def _report_at_exit(self) -> None:
        has_failed = hasattr(sys, "last_value")
        if os.getpid() == self.pid and self.marker is not None and self.marker.is_unset() and not has_failed:
            _say(
                "took over nothing, as no SyncBatchNorm of torch, Horovod or BytePS was trained here. Plain batch norm "
                "is left alone: turn on the script's own option, such as --sync-bn, or call syncbn.convert(model)."
            )


def _say(line: str) -> None:
    print(f"syncbn: {line}", file=sys.stderr, flush=True)


def begin() -> None:
    if _VARIABLE in os.environ:
        fuse, pid, marker = json.loads(os.environ[_VARIABLE])
        Run(fuse, pid, marker and Marker(*marker)).begin()
