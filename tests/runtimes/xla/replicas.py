"""Four XLA replicas as threads of this process, set up as `torch_xla.launch` does it."""

import functools
import gc
import os
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace
from unittest import mock

import torch_xla
import torch_xla.core.xla_model as xm

from syncbn_adapters import xla
from syncbn_core import settings

SIZE = 4


class Replica:
    """What a test sees on each replica. It stands in for the rig's `Job`."""

    api = xla
    size = SIZE

    def __init__(self, rank, barrier, lock, board):
        self.rank = rank
        self.device = torch_xla.device(rank)
        self.everyone = list(range(SIZE))
        self._barrier, self._lock, self._board = barrier, lock, board

    def layer(self, width=3, *args, variables=(), **options):
        """A layer over all replicas, built as if this one alone had `variables` in its environment."""
        # Not the real environment, which XLA's threads may be reading.
        own = SimpleNamespace(**{**vars(os), "environ": {**os.environ, **dict(variables)}})
        with self._lock, mock.patch.object(settings, "os", own):
            return xla.SyncBatchNorm(width, *args, **{"scope": "global", **options}).to(self.device)

    def share(self, value=None):
        """Every replica's value, by a way that does not touch the product. It is also a barrier."""
        self._board[self.rank] = value
        self._barrier.wait()
        values = list(self._board)
        self._barrier.wait()
        return values

    def end_step(self):
        torch_xla.sync()
        self.share()

    def end_step_in_turn(self):
        """So that the replicas share one executable, without which the CPU device cannot pair `xm.all_reduce`."""
        with self._lock:
            torch_xla.sync()
        self.share()


@functools.cache
def _replicate():
    devices = xm.get_xla_supported_devices()
    assert len(devices) == SIZE, "run these tests with tests/runtimes/xla/run"
    xm.set_replication(torch_xla.device(), devices)


def run_on_replicas(function, **arguments):
    _replicate()
    barrier, lock, board = threading.Barrier(SIZE, timeout=120), threading.Lock(), [None] * SIZE

    def run(rank):
        try:
            replica = Replica(rank, barrier, lock, board)
            function(replica, **arguments)
            replica.share()
            if rank == 0:  # garbage that went between two replicas' syncs would leave a collective to only one
                gc.collect()
            replica.share()
            replica.end_step()  # so that nothing is left for the next test
        except BaseException:
            barrier.abort()
            raise

    with ThreadPoolExecutor(SIZE) as pool:
        errors = [future.exception() for future in [pool.submit(run, rank) for rank in range(SIZE)]]
    errors = [error for error in errors if error is not None]
    if errors:
        raise min(errors, key=lambda error: isinstance(error, threading.BrokenBarrierError))
