"""Late, absent and dead peers."""

import logging
import os
import signal
import threading
import time
from unittest import mock

import pytest
import torch

from syncbn_core import SyncError, collective
from tests.rig.oracle import assert_unchanged, check_step, snapshot, unequal_batches

pytestmark = [pytest.mark.layout("2"), pytest.mark.sweep("transport")]


def on_shared_memory():
    return os.environ["SYNCBN_TRANSPORT"] == "auto"


def warmed_up(job, **variables):
    job.set(**variables)
    layer = job.layer(name="bn")
    job.share()
    check_step(job, layer, unequal_batches(job))
    job.share()
    return layer


def test_a_late_rank_is_logged_and_the_step_is_still_right(job):
    layer, messages = warmed_up(job), []
    if job.rank == 1:
        job.share()  # arrives only once rank 0 has complained
        check_step(job, layer, unequal_batches(job))
        return

    def release_the_peer(record):
        messages.append(record.getMessage())
        if len(messages) == 1:
            job.share()

    handler = logging.Handler()
    handler.emit = release_the_peer
    with mock.patch.object(collective, "REPORT_EVERY", 0.2), mock.patch.object(collective.log, "handlers", [handler]):
        check_step(job, layer, unequal_batches(job))
    late = "rank 1" if on_shared_memory() else "its group (ranks 0, 1)"
    assert f"for {late} in layer 'bn' (forward)" in messages[0]


@pytest.mark.disposable
def test_an_extra_forward_ends_at_the_time_limit(job):
    layer = warmed_up(job, SYNCBN_TIMEOUT="3")
    if job.rank == 0:
        before = snapshot(layer)
        expected = r"rank 0 has waited \d+ s .* in layer 'bn' \(forward\).*until_all_done.*SYNCBN_TIMEOUT"
        with pytest.raises(SyncError, match=expected):
            layer(torch.randn(2, 3))
        with pytest.raises(SyncError, match="out of step since layer 'bn'"):
            layer(torch.randn(2, 3))
        assert_unchanged(layer, before)


@pytest.mark.disposable
@pytest.mark.sweep()
def test_a_rank_that_never_reaches_the_set_up(job):
    job.set(SYNCBN_TIMEOUT="0.5")
    if job.rank == 0:
        with pytest.raises(SyncError, match=r"set-up of layer 'bn', which every rank must reach.*process_group="):
            job.layer(name="bn")(torch.randn(2, 3))


@pytest.mark.disposable
def test_a_killed_rank(job):
    layer = warmed_up(job, SYNCBN_TIMEOUT="5.5")  # so a peer not seen dead in about 5 s fails with other words
    before = snapshot(layer)
    if job.rank == 1:
        job.die()
    expected = "rank 1 died" if on_shared_memory() else r"in layer 'bn' \(forward\) on rank 0: "
    with pytest.raises(RuntimeError, match=expected):
        layer(torch.randn(2, 3))
    assert_unchanged(layer, before)


@pytest.mark.disposable
def test_ctrl_c_ends_a_wait(job):
    layer = warmed_up(job)
    if job.rank == 0:
        signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job inherits it ignored
        threading.Thread(target=lambda: (time.sleep(0.3), os.kill(os.getpid(), signal.SIGINT))).start()
        with pytest.raises(KeyboardInterrupt):
            layer(torch.randn(2, 3))
