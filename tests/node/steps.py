"""What the tests ask a rank to do. This is apart from them so that a rank need not import pytest."""

import os
import signal
import threading
import time

import numpy as np

from syncbn_core import SyncError
from syncbn_core.collective import UnequalSizes
from tests.node.job import PATIENCE


def payload(index, length, dtype=np.uint8, seed=0):
    random = np.random.default_rng([seed, index])
    return np.frombuffer(random.bytes(length * np.dtype(dtype).itemsize), dtype)


def gather_indices(member, timeout=PATIENCE):
    return member.allgather(np.array([member.index]), timeout).ravel().tolist()


def gather_payloads(member, lengths, dtype=np.uint8, seed=0):
    """All results are checked after the last round, which shows that each is an array of its own."""
    results = [member.allgather(payload(member.index, n, dtype, seed + i)) for i, n in enumerate(lengths)]
    for i, (n, result) in enumerate(zip(lengths, results)):
        assert result.shape == (member.size, n) and result.dtype == dtype and result.flags.writeable
        assert result.tobytes() == b"".join(payload(peer, n, dtype, seed + i).tobytes() for peer in range(member.size))


def gather_unequal(member, lengths):
    try:
        member.allgather(payload(member.index, lengths[member.index]))
    except UnequalSizes as error:
        return error.sizes, error.heads


def share_two_cores(member):
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])


def close(member):
    member.memory.close()


def drop(member):
    del member.memory


class Stalled:
    """A wait that does something the first time that it is checked, which is after this rank has posted."""

    def __init__(self, member, action):
        self.wait, self.action = member.wait(), action
        self.lost = self.wait.lost

    def check(self, missing):
        action, self.action = self.action, lambda: None
        action()
        self.wait.check(missing)


def gather_and_when_stalled(member, action):
    return member.memory.allgather(np.array([member.index]), Stalled(member, action)).ravel().tolist()


def exit_after_posting(member):
    gather_and_when_stalled(member, lambda: os._exit(0))


def interrupted_while_waiting(member):
    """The signal comes from outside the interpreter's loop, while this thread sleeps in the extension."""
    ctrl_c = threading.Timer(0.02, signal.pthread_kill, (threading.get_ident(), signal.SIGINT))
    gather_and_when_stalled(member, ctrl_c.start)


def closed_while_waiting(member):
    gather_and_when_stalled(member, threading.Thread(target=member.memory.close).start)


def error_of(call):
    try:
        call()
    except SyncError as error:
        return str(error)


def second_thread_while_waiting(member, marker):
    errors = []

    def intrude():
        thread = threading.Thread(target=lambda: errors.append(error_of(lambda: gather_indices(member))))
        thread.start()
        thread.join()
        marker.touch()

    return gather_and_when_stalled(member, intrude), errors


def gather_after(member, marker):
    deadline = time.monotonic() + PATIENCE
    while not marker.exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    return gather_indices(member)


def gather_slowly(member):
    """Long enough for the peers to check that this rank is alive."""
    time.sleep(0.3)
    return gather_indices(member)


def use_and_close_in_a_child(member):
    reader, writer = os.pipe()
    child = os.fork()
    if child == 0:
        try:
            os.write(writer, str(error_of(lambda: gather_indices(member))).encode())
            close(member)
            drop(member)
        finally:
            os._exit(0)
    os.close(writer)
    os.waitpid(child, 0)
    with open(reader) as stream:
        return stream.read()


def fork_a_lingering_child(member):
    """It lives until the test closes this rank's input."""
    if os.fork() == 0:
        os.read(0, 1)
        os._exit(0)
