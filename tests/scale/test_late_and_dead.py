"""A rank that is late, dead or gives up, as the other nodes learn of it."""

import logging
import signal
import time
from unittest import mock

import pytest
import torch

from syncbn_adapters._runtimes import torch_store
from syncbn_core import SyncError, collective
from tests.rig.oracle import assert_unchanged, check_step, snapshot, unequal_batches
from tests.torch_distributed.test_hangs import warmed_up

DRIVERS = ["tests.rig.torch_driver"]  # torchrun would end the survivors before they could speak


@pytest.mark.layout("2+2", "1+1+1+1 summed")
@pytest.mark.parametrize("late", [[3], [2], [2, 3]], ids=str)
def test_every_rank_logs_who_is_late(job, late):
    layer, has_arrived = warmed_up(job), job.rank in late
    expected = f"for rank{'s' * (len(late) > 1)} {', '.join(map(str, late))} in layer 'bn' (forward)"

    def release_the_late(record):
        nonlocal has_arrived
        if expected in record.getMessage() and not has_arrived:
            has_arrived = True
            job.share()

    handler = logging.Handler()
    handler.emit = release_the_late
    with mock.patch.object(collective, "REPORT_EVERY", 0.5), mock.patch.object(collective.log, "handlers", [handler]):
        if job.rank in late:
            job.share()  # only once all others have named it
        check_step(job, layer, unequal_batches(job))
    assert has_arrived


@pytest.mark.layout("2+2", "2+2 summed")
@pytest.mark.disposable
@pytest.mark.parametrize("dead", [2, 3])
def test_every_rank_names_a_killed_one(job, dead):
    layer = warmed_up(job, SYNCBN_TIMEOUT="30")
    before = snapshot(layer)
    if job.rank == dead:
        job.die()
    with pytest.raises(RuntimeError, match=rf"rank {dead} died.* in layer 'bn' \(forward\)"):
        layer(torch.randn(2, 3))
    assert_unchanged(layer, before)
    job.share()  # no survivor has learnt it from another's exit


@pytest.mark.layout("2+2")
@pytest.mark.disposable
def test_every_rank_names_an_absent_one_at_the_time_limit(job):
    layer = warmed_up(job, SYNCBN_TIMEOUT="5")
    if job.rank != 3:
        with pytest.raises(SyncError, match=r"waited \d+ s for rank 3 in layer 'bn' \(forward\).*SYNCBN_TIMEOUT"):
            layer(torch.randn(2, 3))
        with pytest.raises(SyncError, match="out of step"):
            layer(torch.randn(2, 3))
    job.share()


@pytest.mark.layout("2+2")
@pytest.mark.disposable
def test_an_interrupt_on_one_node_ends_the_wait_on_the_other(job):
    layer = warmed_up(job, SYNCBN_TIMEOUT="30")
    if job.rank == 2:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_REAL, 0.3)
            layer(torch.randn(2, 3))
    elif job.rank != 3:
        with pytest.raises(
            SyncError, match=r"a peer has failed: in layer 'bn' \(forward\) on rank 2: KeyboardInterrupt"
        ):
            layer(torch.randn(2, 3))
    job.share()


@pytest.mark.layout("2+2")
@pytest.mark.disposable
def test_a_store_that_hangs_or_fails_does_not_stop_the_clock(job):
    layer = warmed_up(job, SYNCBN_TIMEOUT="3")
    trouble = RuntimeError("connection reset") if job.rank else lambda: time.sleep(600)
    if job.rank in (0, 2):
        with (
            mock.patch.object(torch_store, "default_store", side_effect=trouble),
            pytest.raises(SyncError, match=rf"waited \d+ s for rank {job.rank + 1} in layer 'bn'"),
        ):
            layer(torch.randn(2, 3))
    job.share()
