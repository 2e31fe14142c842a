"""DDP's own collectives, and what they hide or leave unanswered."""

import logging
import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from syncbn_core import collective
from tests.drop_in.models import Block, check_against_one_process
from tests.rig.oracle import assert_close, assert_unchanged, snapshot, unequal_batches


@pytest.mark.layout("3")
@pytest.mark.parametrize("late", [0, 1, 2])
def test_a_late_loader_is_named_although_the_broadcast_takes_the_wait(job, late):
    replica, x = nn.parallel.DistributedDataParallel(job.layer()), unequal_batches(job)[job.rank].x
    for _ in range(2):  # DDP sorts its buckets in the second
        replica(x).sum().backward()
    job.share()
    with job.api.timings() as timed:
        for _ in range(3):
            time.sleep(0.15 * (job.rank == late))
            replica(x).sum().backward()
    assert timed.slowest_rank() == late


@pytest.mark.layout("2")
@pytest.mark.disposable
def test_the_first_notice_under_join_names_the_remedy(job):
    replica, handler = nn.parallel.DistributedDataParallel(job.layer()), logging.Handler()

    def check_and_leave(record):
        assert "until_all_done(batches), which also takes the place of DDP's or Horovod's join()" in record.getMessage()
        job.die()

    handler.emit = check_and_leave
    replica(torch.randn(2, 3)).sum().backward()
    with (
        mock.patch.object(collective, "REPORT_EVERY", 0.2),
        mock.patch.object(collective.log, "handlers", [handler] * job.rank),
        pytest.raises(RuntimeError, match=r"Connection|peer"),  # rank 0 waits in the join until rank 1 has left
        replica.join(),
    ):
        for _ in range(job.rank):
            replica(torch.randn(2, 3)).sum().backward()


@pytest.mark.layout("2")
@pytest.mark.parametrize("backends", ["cpu:gloo,cuda:gloo", "cuda:nccl", "cpu:gloo,cuda:nccl"])
def test_the_whole_job_shares_ddps_group_on_nccl_alone(job, backends):
    """Gloo stands in for NCCL, under its name."""
    job.set(SYNCBN_TRANSPORT="runtime")
    job.forget_groups()
    world = job.api.SyncBatchNorm._runtime.world()
    with mock.patch.object(world, "_everyone", None), mock.patch.object(dist, "get_backend_config", lambda: backends):
        check_against_one_process(job, Block(), wrap=nn.parallel.DistributedDataParallel)
        assert (world._everyone.group() is dist.group.WORLD) == ("nccl" in backends)


@pytest.mark.layout("2+2")
@pytest.mark.parametrize("broadcasts", [False, True])
@pytest.mark.parametrize("kind", ["pairs", "plain", "plain beside ours", "global", "frozen"])
def test_merging_what_ddp_has_overwritten_is_an_error(job, kind, broadcasts):
    job.set(SYNCBN_SCOPE="2" if kind == "pairs" else "global")
    layer = (nn.BatchNorm1d if kind.startswith(("plain", "frozen")) else job.api.SyncBatchNorm)(3, momentum=0.1)
    model = nn.Sequential(layer, *[job.layer()] * (kind in ("plain beside ours", "frozen")))
    replica = nn.parallel.DistributedDataParallel(model, broadcast_buffers=broadcasts)
    layer.train(kind != "frozen")
    x = torch.tensor([[-1.0], [1.0]]).expand(2, 3) + 100 * (job.rank >= 2)
    for _ in range(20):
        replica(x).sum().backward()
    given, before = replica if kind == "plain" else model, snapshot(model)
    del replica
    if broadcasts and kind not in ("global", "frozen"):
        with pytest.raises(ValueError, match=r"overwritten the running statistics .* broadcast_buffers=False"):
            job.api.merge_running_stats(given)
        assert_unchanged(model, before)
        if kind == "pairs":
            job.api.recalibrate(model, [x])
            job.api.merge_running_stats(model)
            assert_close(layer.running_mean, torch.full([3], 50.0), 1e-5)
    else:
        job.api.merge_running_stats(given)
        assert_close(layer.running_mean, torch.full([3], 50 * (1 - 0.9**20) * (kind != "frozen")), 1e-5)
