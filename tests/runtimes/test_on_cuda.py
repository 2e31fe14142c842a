"""Emulated CUDA tensors under a runtime's real launcher."""

import contextlib
from unittest import mock

import pytest

from tests.contract.test_faults import (  # noqa: F401
    test_a_skipped_backward,
    test_different_layers_of_one_width,
)
from tests.cuda_emulated.emulation import device
from tests.gpu.test_mailbox_faults import test_a_fault_stays_on_its_node as a_fault_stays_on_its_node
from tests.gpu.test_node_step import bytes_sent, check_steps_of_a_node
from tests.runtimes.launched.test_nodes import COLLECTIVES, runtime_calls

pytestmark = pytest.mark.layout("2+2 emulated")


@pytest.fixture(autouse=True, scope="module")
def built():
    """Here, since a rank that compiled it would seem not to start."""
    device.build()


@contextlib.contextmanager
def plugins_calls(job):
    channel = job.api.SyncBatchNorm._runtime.world()._channel
    with mock.patch.object(channel, "allgather", wraps=channel.allgather) as spy:
        yield lambda: spy.call_count


def test_a_nodes_step_sends_nothing_through_the_runtime_and_never_waits_for_the_device(job):
    is_quiet = "horovod" not in job.driver.ADAPTER  # whose ranks talk in every cycle, whether they have work or not
    with (runtime_calls if job.driver.ADAPTER in COLLECTIVES else plugins_calls)(job) as count:
        check_steps_of_a_node(job, lambda: count() + is_quiet * bytes_sent())


def test_a_fault_stays_on_its_node(job):
    a_fault_stays_on_its_node(job)
