"""A job whose ranks are threads of this process. A plugin serves one rank, so each thread has its own."""

import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from syncbn_adapters.plugin import Job, adapter

LIMIT = 60  # seconds, after which a test that hangs fails


class Handshake:
    def __init__(self, size):
        self._barrier = threading.Barrier(size, timeout=LIMIT)
        self._slots = [None] * size

    def share(self, rank, value):
        self._slots[rank] = value
        self._barrier.wait()
        values = list(self._slots)
        self._barrier.wait()
        return values


class Rank:
    """What the oracle wants of a job. A test may replace `running`, and `spoil` to change what the allgather does."""

    device = "cpu"

    def __init__(self, rank, nodes, meeting):
        self.rank, self.everyone, self.name = rank, list(range(len(nodes))), uuid.uuid4().hex
        self.share = lambda value=None: meeting.share(rank, value)
        self.spoil = np.stack
        self.calls = 0
        self.running = Job(rank, len(nodes), self.allgather, nodes[rank])
        self.api = adapter(self.name, lambda: self.running)

    def allgather(self, vector):
        assert vector.dtype == np.uint8 and vector.ndim == 1
        self.calls += 1
        return self.spoil(self.share(vector.copy()))

    def end(self):
        self.running = None
        self.api.SyncBatchNorm(1, scope=1)  # which looks for the job, and so lets go of the old one


def on_threads(function, nodes="ab"):
    """Each rank's result. `nodes` has each rank's node."""
    meeting = Handshake(len(nodes))
    ranks = [Rank(rank, nodes, meeting) for rank in range(len(nodes))]
    try:
        with ThreadPoolExecutor(len(ranks)) as pool:
            return list(pool.map(function, ranks))
    finally:
        for rank in ranks:
            rank.end()
