"""The allgather on push_pull: right values whoever is slow, every bit kept, and a bounded cost."""

import contextlib
import os
import random
import subprocess
import sys
from unittest import mock

import byteps.torch as bps
import pytest
import torch

from tests.rig.oracle import check_step, randomise, unequal_batches

pytestmark = pytest.mark.layout("2+2")

PAUSER = """
import os, random, select, signal, sys, time
while not select.select([sys.stdin], [], [], random.uniform(0, 0.04))[0]:
    os.kill(int(sys.argv[1]), signal.SIGSTOP)
    time.sleep(random.uniform(0, 0.02))
    os.kill(int(sys.argv[1]), signal.SIGCONT)
"""


def noise(rank, seed, length):
    generator = torch.Generator().manual_seed(10 * seed + rank)
    return torch.randint(256, (length,), generator=generator, dtype=torch.uint8)


def assert_gathers(job, seed, length):
    gathered = job.api.allgather(noise(job.rank, seed, length), scope="global")
    assert torch.equal(gathered, torch.stack([noise(rank, seed, length) for rank in job.everyone])), (seed, length)


@contextlib.contextmanager
def pausing_at_random():
    """All threads of this process. A sleep between calls would never fall between a push and its pull."""
    with subprocess.Popen([sys.executable, "-c", PAUSER, str(os.getpid())], stdin=subprocess.PIPE):
        yield


def test_five_hundred_allgathers_with_a_worker_that_pauses(job):
    lengths = random.Random(0)
    talks_to_the_server = job.rank == job.size - 1  # for its node
    with pausing_at_random() if talks_to_the_server else contextlib.nullcontext():
        for seed in range(500):
            assert_gathers(job, seed, lengths.choice([1, 100, 4000]))


@pytest.mark.sweep("transport")
def test_lengths_around_every_size_of_row(job):
    overhead = 16 + 192  # the channel's prefix and the message's header
    ends = [(1 << power) + 512 - overhead for power in range(10, 19)]
    for seed, length in enumerate([0, *(end + step for end in ends for step in (-1, 0, 1)), 1_000_003, 5]):
        assert_gathers(job, seed, length)


def test_negative_zero_and_the_payload_of_a_nan_survive(job):
    def bits(rank):
        return torch.tensor([-(2**63), 0x7FF0000000000001 + rank, -1, 1])

    gathered = job.api.allgather(bits(job.rank).view(torch.float64), scope="global")
    assert torch.equal(gathered.view(torch.int64), torch.stack([bits(rank) for rank in job.everyone]))


def test_new_layers_and_sizes_take_no_new_names(job):
    def use(widths):
        for width in widths:
            job.layer(width)(torch.randn(2, width, requires_grad=True)).sum().backward()

    use([4000, 4000])
    descriptors = len(os.listdir("/proc/self/fd"))
    with mock.patch.object(bps.ops, "_do_push_pull_async", wraps=bps.ops._do_push_pull_async) as spy:
        use(range(1, 4000, 100))
    names = [call.args[3] for call in spy.call_args_list]
    assert len(names) == 80 and len(set(names)) == 2
    assert all(name != following for name, following in zip(names, names[1:]))
    assert len(os.listdir("/proc/self/fd")) <= descriptors


def test_nodes_that_share_a_name_but_no_memory_fall_back(job):
    job.set(SYNCBN_NODE="two workers")
    layer = randomise(job.layer(scope="node"))
    check_step(job, layer, unequal_batches(job))
    assert layer._syncbn.group(job.device).transport.name == "byteps"


def test_the_layer_of_pull_request_387_moves_over_by_its_import(job):
    for flag, group in [("False", job.my_node), ("True", job.everyone)]:
        job.set(BYTEPS_SYNC_BN_GLOBAL=flag)
        check_step(job, randomise(job.api.SyncBatchNorm(3, 1e-4, None, True, True)), unequal_batches(job), group)


def test_there_are_no_process_groups(job):
    with pytest.raises(TypeError, match="has no process groups"):
        job.layer(process_group=[0, 1])
