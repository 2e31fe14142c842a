"""A text that is printed when this process ends, however it ends.

Launchers end a job with signals, and Gloo aborts. A signal handler in Python would not run while the process is blocked
in a collective, and would keep it alive. So a small process of its own waits for the end, and prints.
"""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile

_PATIENCE = 5  # seconds, for a stderr that nobody reads


class LastWords:
    def __init__(self) -> None:
        self._file = tempfile.TemporaryFile()  # noqa: SIM115
        descriptor = self._file.fileno()
        script = f"trap '' HUP INT TERM; read end; exec cat /dev/fd/{descriptor} >&2"
        self._printer = subprocess.Popen(
            ["/bin/sh", "-c", script],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            pass_fds=[descriptor],
            start_new_session=True,
        )
        assert self._printer.stdin is not None
        self._lifeline = self._printer.stdin
        os.register_at_fork(after_in_child=self._lifeline.close)  # or it would wait for a DataLoader's workers

    def set(self, text: str) -> None:
        if not self._lifeline.closed:
            os.ftruncate(self._file.fileno(), os.pwrite(self._file.fileno(), text.encode(), 0))

    def say(self) -> None:
        if not self._lifeline.closed:
            sys.stderr.flush()
            self._printer.communicate(b"\n", _PATIENCE)
            self._file.close()
