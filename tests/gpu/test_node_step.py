"""Under any runtime, a node's step sends nothing through it and never waits for the device."""

import contextlib
import os
import socket
import struct

import pytest

from tests.gpu.device import all_through_the_mailbox, held, let_launches_queue, no_host_stall
from tests.gpu.steps import LaterStep, warm_layer

_BYTES_SENT = struct.Struct("200xQ")  # in Linux's tcp_info


def bytes_sent():
    """By this process. The loopback's own count would include every other program's."""
    total = 0
    for descriptor in map(int, os.listdir("/proc/self/fd")):
        with contextlib.suppress(OSError), socket.fromfd(descriptor, socket.AF_INET, socket.SOCK_STREAM) as found:
            total += _BYTES_SENT.unpack(found.getsockopt(socket.IPPROTO_TCP, socket.TCP_INFO, _BYTES_SENT.size))[0]
    return total


def check_steps_of_a_node(job, runtimes_use):
    """`runtimes_use()` grows with whatever goes through the runtime, as a step of the whole job shows."""
    before = runtimes_use()
    warm_layer(job)
    assert any(job.share(runtimes_use() > before))
    layers = [warm_layer(job, width, scope="node") for width in (3, 64)]
    steps = [LaterStep(job, layer, job.my_node, seed) for seed in range(3) for layer in layers]
    let_launches_queue(job)
    job.share()
    before = runtimes_use()
    with held(), no_host_stall(), all_through_the_mailbox(job) as sent:
        for step in steps:
            step()
    for step in steps:
        step.check()
    assert len(sent) == 2 * len(steps) and runtimes_use() == before
    assert job.api.describe(layers[0]).layers[0].transport == "mailbox"
    job.share()


@pytest.mark.layout("2+2", "2+2 nccl")
def test_under_torch_distributed(job):
    check_steps_of_a_node(job, bytes_sent)
