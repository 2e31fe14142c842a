"""The mailbox's tests for a GPU, and those that need the emulation: faults in its kernel, and a group of 64."""

import re
from unittest import mock

import numpy as np
import pytest
import torch

from syncbn_adapters._sync.transports import segment
from syncbn_adapters._sync.transports.mailbox_memory import MailboxMemory, mailbox_bytes
from syncbn_adapters._torch.step.cuda.mailbox import Mailbox
from syncbn_core import SyncError
from syncbn_core.message import Direction
from tests.cuda_emulated.emulation import driver, kernels
from tests.gpu import test_mailbox
from tests.gpu.device import let_launches_queue
from tests.gpu.steps import warm_layer
from tests.gpu.test_mailbox import *  # noqa: F403
from tests.gpu.test_mailbox_faults import *  # noqa: F403
from tests.gpu.test_mailbox_life import *  # noqa: F403
from tests.gpu.test_node_step import test_under_torch_distributed  # noqa: F401

PLANTED = {
    "one slot": (r"slots\[round % 2\]", "slots[0]"),
    "a flag before its row": (r"( +write_row<Word>.*\n)( +mark_row.*\n)", r"\2\1"),
}


def with_jitter(job):
    """A block may then pause between any two of its barriers."""
    job.cleanups.enter_context(mock.patch.object(kernels.jitter, "microseconds", 1000))


def test_many_exchanges_with_random_lags(job):
    with_jitter(job)
    test_mailbox.test_many_exchanges_with_random_lags(job)


@pytest.mark.parametrize("fault", PLANTED)
def test_those_exchanges_catch_a_planted_fault(job, fault):
    def rewrite(source):
        changed, count = re.subn(*PLANTED[fault], source)
        assert count == 1, "the kernel has changed; plant this fault in another way"
        return changed

    job.forget_groups()
    layer = warm_layer(job)
    with_jitter(job)
    with driver.planted(common=rewrite):
        driver.compile_planted()
        job.share()
        with with_timeout(job, layer, 2), pytest.raises((AssertionError, SyncError), match=r"arrived|rank \d"):  # noqa: F405
            try:
                test_mailbox.soak(job, 2000, at_once=10)
            finally:
                layer._syncbn.group(job.device).close()  # so that a peer which has seen no fault yet does


def test_a_rank_of_64(job):
    """Its peers' rows and marks are written here by the host."""
    size, index, length = 64, 37, 1000
    group, name = warm_layer(job)._syncbn.group(job.device), segment.create_segment(size, mailbox_bytes)
    memory, envelope = MailboxMemory(name, index, size), group.single_envelope("test", Direction.ALLGATHER, 0)
    segment.unlink_segment(name)
    mailbox, peers = Mailbox(group, memory, torch.device("cuda", 0)), np.arange(size) != index
    let_launches_queue(job)
    for number in (1, 2, 3):
        sent = np.random.default_rng(number).integers(256, size=(size, length), dtype=np.uint8)
        message = torch.from_numpy(sent[index]).cuda()
        rows = mailbox.try_out(envelope, message, 60)
        slots = memory._boxes["slots"][:, number % 2]
        slots["row"][peers, :length], slots["line"]["header"][peers] = sent[peers], envelope.in_float32
        slots["line"]["mark"][peers] = number
        assert np.array_equal(rows.cpu().numpy(), sent) and np.array_equal(slots["row"][index, :length], sent[index])
