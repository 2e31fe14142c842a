"""Ways to watch a device and hold it up, on a GPU and on the emulation alike."""

import contextlib
import logging
import queue
from unittest import mock

import torch

from syncbn_adapters._torch.step.cuda.mailbox import Mailbox
from syncbn_core import collective
from tests.cuda_emulated.emulation import streams


def _is_emulated():
    return torch.cuda.get_device_properties(0).name == "emulated"


def let_launches_queue(job):
    """For the rest of this test. On a GPU they always do."""
    if _is_emulated():
        job.cleanups.enter_context(streams.queued())


def lag(seconds):
    """The current stream's, roughly."""
    torch.cuda._sleep(int(1e9 * seconds))


@contextlib.contextmanager
def held():
    """The current stream begins nothing before this block ends."""
    if _is_emulated():
        with streams.held():
            yield
        return
    lag(10)
    begun = torch.cuda.current_stream().record_event()
    yield
    assert not begun.query(), "the host has waited for the device"


@contextlib.contextmanager
def no_host_stall():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@contextlib.contextmanager
def logged():
    messages, handler = queue.Queue(), logging.Handler()
    handler.emit = lambda record: messages.put(record.getMessage())
    with mock.patch.object(collective.log, "handlers", [handler]):
        yield messages


@contextlib.contextmanager
def all_through_the_mailbox(job):
    spying = mock.patch.object(Mailbox, "launch_agreed", autospec=True, side_effect=Mailbox.launch_agreed)
    with spying as spy, job.traffic() as sent:
        yield sent
    assert len(sent) == spy.call_count > 0, (sent, spy.call_count)
