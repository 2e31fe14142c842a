"""Real processes that share a segment and do what the test tells them, one function at a time."""

import os
import pickle
import select
import signal
import subprocess
import sys
from pathlib import Path

from syncbn_adapters._sync.transports.segment import create_segment, unlink_segment
from syncbn_adapters._sync.transports.shared_memory import SharedMemory
from syncbn_core.collective import Wait

PATIENCE = 60  # seconds; only a hang lasts that long
ROOT = Path(__file__).parents[2]


class Member:
    """The first argument of a function that runs in a rank's process."""

    def __init__(self, name, index, size):
        self.index, self.size = index, size
        self.memory = SharedMemory(name, index, size)

    def wait(self, timeout=PATIENCE):
        return Wait("the test", self.index, range(self.size), timeout)

    def allgather(self, vector, timeout=PATIENCE):
        return self.memory.allgather(vector, self.wait(timeout))


def send(stream, message):
    data = pickle.dumps(message)
    stream.write(len(data).to_bytes(8, "little") + data)
    stream.flush()


def receive(stream):
    return pickle.loads(stream.read(int.from_bytes(stream.read(8), "little")))


class Rank:
    def __init__(self):
        # One BLAS thread: it starts sooner, and a signal can reach only the main thread.
        self.process = subprocess.Popen(
            [sys.executable, "-c", "from tests.node.job import serve; serve()"],
            cwd=ROOT,
            env={**os.environ, "OPENBLAS_NUM_THREADS": "1"},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )

    def start(self, function, *arguments):
        send(self.process.stdin, (function, arguments))

    def result(self, patience=PATIENCE):
        assert select.select([self.process.stdout], [], [], patience)[0], "the rank hangs"
        value, error = receive(self.process.stdout)
        if error:
            raise error
        return value

    def run(self, function, *arguments):
        self.start(function, *arguments)
        return self.result()

    def kill(self):
        """Returns once the process is a zombie. It is not reaped until the test ends."""
        os.kill(self.process.pid, signal.SIGKILL)
        os.waitid(os.P_PID, self.process.pid, os.WEXITED | os.WNOWAIT)

    def exit(self):
        self.process.stdin.close()
        assert self.process.wait(PATIENCE) == 0

    def end(self):
        with self.process:
            self.process.kill()


class Job:
    def __init__(self, size):
        self.ranks = [Rank() for _ in range(size)]

    def __enter__(self):
        try:
            self.attach()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for rank in self.ranks:
            rank.end()

    def attach(self):
        """Move every rank to a new segment."""
        self.name = create_segment(len(self.ranks))
        try:
            for index, rank in enumerate(self.ranks):
                rank.start(Member, self.name, index, len(self.ranks))
            self.results()
        finally:
            unlink_segment(self.name)

    def replace_ranks(self, everyone):
        for index, rank in enumerate(self.ranks):
            if everyone or rank.process.poll() is not None:
                rank.end()
                self.ranks[index] = Rank()

    def start(self, function, *arguments):
        for rank in self.ranks:
            rank.start(function, *arguments)

    def results(self, patience=PATIENCE):
        return [rank.result(patience) for rank in self.ranks]

    def run(self, function, *arguments):
        self.start(function, *arguments)
        return self.results()


def serve():
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A background job inherits it ignored.
    member = None
    while sys.stdin.buffer.peek(1):
        function, arguments = receive(sys.stdin.buffer)
        value = error = None
        try:
            if function is Member:
                member = Member(*arguments)
            else:
                value = function(member, *arguments)
        except BaseException as caught:
            error = caught
        send(sys.stdout.buffer, (value, error))
