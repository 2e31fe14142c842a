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


class Run(NamedTuple):
    fuse: bool
    pid: int  # of the script's own process
    # On rank 0, a file that exists until the script or one of its workers has trained a layer that was taken over.
    marker: str | None

    def environment(self) -> dict[str, str]:
        path = [os.path.join(os.path.dirname(__file__), "startup"), os.environ.get("PYTHONPATH")]
        return {**os.environ, _VARIABLE: json.dumps(self), "PYTHONPATH": os.pathsep.join(filter(None, path))}

    def begin(self) -> None:
        Patch(self.fuse, self._report_at_first_step)
        atexit.register(self._report_at_exit)

    def _report_at_first_step(self, patch: Patch) -> None:
        """Only then is the rank known, and the model whole."""
        from .._torch.call.state import before_next_plan

        def report(world: World | None) -> None:
            self._remove_marker()
            if world is None or world.rank == 0:
                taken = " and ".join(f"{count} x {name}" for name, count in patch.taken.items())
                ranks = "one process" if world is None or world.size == 1 else f"a job of {world.size} ranks"
                _say(f"took over {'and fused ' if self.fuse else ''}{taken}, in {ranks}.")

        before_next_plan.append(report)

    def _report_at_exit(self) -> None:
        has_failed = hasattr(sys, "last_value")
        if os.getpid() == self.pid and self._remove_marker() and not has_failed:
            _say(
                "took over nothing, as no SyncBatchNorm of torch, Horovod or BytePS was trained here. Plain batch norm "
                "is left alone: turn on the script's own option, such as --sync-bn, or call syncbn.convert(model)."
            )

    def _remove_marker(self) -> bool:
        with contextlib.suppress(FileNotFoundError):
            if self.marker is not None:
                os.unlink(self.marker)
                return True
        return False


def _say(line: str) -> None:
    print(f"syncbn: {line}", file=sys.stderr, flush=True)


def begin() -> None:
    if _VARIABLE in os.environ:
        Run(*json.loads(os.environ[_VARIABLE])).begin()
