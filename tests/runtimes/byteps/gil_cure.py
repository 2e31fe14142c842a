"""Keeps BytePS's own blocking calls from deadlocking in test jobs.

BytePS waits for a handle while it holds the GIL, and on current torch its threads need the GIL to drop a tensor. That
hangs `synchronize`, and with it `broadcast_parameters` and `DistributedOptimizer`. Waiting in Python lets them run.
"""

import time

from byteps.torch import c_lib

_wait_holding_gil = c_lib.byteps_torch_wait_and_clear


def _poll_then_wait(handle: int) -> None:
    while not c_lib.byteps_torch_poll(handle):
        time.sleep(1e-4)
    _wait_holding_gil(handle)


def apply() -> None:
    """Make every later wait in this process release the GIL."""
    c_lib.byteps_torch_wait_and_clear = _poll_then_wait
