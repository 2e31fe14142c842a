"""One rank of a test cluster: it starts the runtime, then calls the test functions that it is sent."""

import contextlib
import faulthandler
import importlib
import os
import pickle
import signal
import socket
import sys
import traceback
import warnings
from multiprocessing.connection import Connection
from pathlib import Path
from unittest import mock

import torch

from syncbn_adapters._native import extension
from syncbn_adapters._sync import transport as _transport
from syncbn_adapters._sync.group import Envelope
from syncbn_adapters._torch.step.cuda.mailbox import Mailbox
from syncbn_core.collective import Directory
from tests.rig.cluster import TEST_LIMIT


class Job:
    """What a test sees on each rank."""

    def __init__(self, driver, layout, rank, connection):
        self.driver = driver
        self.api = importlib.import_module(driver.ADAPTER)
        self.device = torch.device("cuda" if "emulated" in layout else getattr(driver, "DEVICE", "cpu"))
        self.rank = rank
        self.nodes = driver.nodes(layout)  # each rank's node, as the launcher was told to place it
        self.sums = "summed" in layout  # then every group counts as large
        self.size = len(self.nodes)
        self.everyone = list(range(self.size))
        self.my_node = [other for other in self.everyone if self.nodes[other] == self.nodes[rank]]
        self.cleanups = contextlib.ExitStack()  # closed after each test
        self._connection = connection

    def layer(self, width=3, *args, **options):
        """A layer over all ranks, unless the options say otherwise."""
        if "process_group" not in options:
            options.setdefault("scope", "global")
        return self.api.SyncBatchNorm(width, *args, device=self.device, **options)

    def share(self, value=None):
        """Every running rank's value, by a way that does not touch the product. It is also a barrier."""
        self._connection.send(("shared", pickle.dumps(value)))
        return [pickle.loads(value) for value in self._connection.recv()]

    def set(self, **variables):
        """Environment variables for the rest of this test."""
        os.environ.update(variables)

    def die(self):
        """Leave the test as `kill -9` would."""
        self._connection.send(("passed", None))
        os.kill(os.getpid(), signal.SIGKILL)

    def forget_groups(self):
        """For the rest of this test the job has had no set-up and no warning. Later tests get their groups back."""
        world = self.api.SyncBatchNorm._runtime.world()
        self.cleanups.enter_context(mock.patch.object(world, "directory", Directory()))

    @contextlib.contextmanager
    def traffic(self):
        """The length of each vector that is sent in this block, by whichever route. Set-up is not counted."""
        lengths, send, launch_agreed = [], Envelope.send, Mailbox.launch_agreed

        def counted(envelope, operation, vector):
            lengths.append(len(vector))
            return send(envelope, operation, vector)

        def counted_launch(mailbox, envelope, call, *rest):
            known = len(lengths)
            try:
                launch_agreed(mailbox, envelope, call, *rest)
            finally:
                lengths[known:] = [call.bytes // 8]  # once, even if it has turned to the envelope

        with (
            mock.patch.object(Envelope, "send", counted),
            mock.patch.object(Mailbox, "launch_agreed", counted_launch),
            mock.patch.object(extension, "forward", _counting_posts(extension.forward, lengths)),
            mock.patch.object(extension, "backward", _counting_posts(extension.backward, lengths)),
        ):
            yield lengths


def _counting_posts(native_step, lengths):
    """The usual step gathers through shared memory by itself, where only the segment's own count shows it."""

    def counted(layout, threads, x, mask, statistics, peers, *rest):
        member = peers and peers[1]
        if member is None:
            return native_step(layout, threads, x, mask, statistics, peers, *rest)
        (first, _), known = extension.last_post(member), len(lengths)
        native_step(layout, threads, x, mask, statistics, peers, *rest)
        last, size = extension.last_post(member)
        if len(lengths) == known:  # else it turned to the envelope, which has counted
            lengths.extend([size // 8] * ((last - first) % 2**32))

    return counted


def main(driver_name, layout, folder):
    driver = importlib.import_module(driver_name)
    torch.set_num_threads(1)
    if "summed" in layout:
        _transport.ALLREDUCE_ABOVE = 1
    if "emulated" in layout:
        importlib.import_module("tests.cuda_emulated.emulation").install()
    rank = driver.start(Path(folder))
    channel = socket.socket(socket.AF_UNIX)
    channel.connect(os.path.join(folder, "socket"))
    connection = Connection(channel.detach())
    connection.send(rank)
    job = Job(driver, layout, rank, connection)
    while True:
        try:
            module, function, arguments, variables = connection.recv()
        except EOFError:
            os._exit(0)  # a runtime's own shutdown would wait for peers that may be gone
        faulthandler.dump_traceback_later(TEST_LIMIT - 5)  # shows where a test hangs
        try:
            with mock.patch.dict(os.environ, variables), warnings.catch_warnings(), job.cleanups:
                torch.manual_seed(0)
                getattr(importlib.import_module(module), function)(job=job, **arguments)
        except BaseException:
            connection.send(("failed", traceback.format_exc()))
        else:
            connection.send(("passed", None))
        faulthandler.cancel_dump_traceback_later()


if __name__ == "__main__":
    main(*sys.argv[1:])
