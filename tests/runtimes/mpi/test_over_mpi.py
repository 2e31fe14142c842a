"""What the contract suite leaves out: the example, what goes through MPI, long waits, and a restart."""

import dataclasses
import re
import sys
from unittest import mock

import pytest
import torch

from syncbn_adapters.plugin import Job, adapter
from syncbn_core import SyncError, collective
from tests.rig.cluster import ROOT
from tests.rig.oracle import assert_unchanged, check_step, randomise, snapshot, unequal_batches
from tests.runtimes.launched.job import run_job
from tests.runtimes.launched.test_faults import FirstReport
from tests.runtimes.mpi import driver

EXAMPLE = ROOT / "examples/mpi_train.py"


@pytest.mark.parametrize("transport", ["auto", "runtime"])
def test_the_example_learns(tmp_path, transport):
    command = [sys.executable, "-m", "mpi4py", str(EXAMPLE)]
    output = run_job(driver, "2", command, tmp_path, SYNCBN_TRANSPORT=transport)
    assert float(re.search(r"accuracy (\S+) after \d+ steps on 2 ranks", output)[1]) > 0.9


def test_training_before_the_job_starts_is_an_error_under_mpiexec(job):
    layer = adapter("not started", lambda: None).SyncBatchNorm(3)
    with pytest.raises(SyncError, match=r"started 4 ranks, but plugin 'not started' is not initialised.*current_job"):
        layer(torch.randn(2, 3))


@pytest.mark.parametrize(("scope", "calls"), [("node", 0), (2, 0), ("global", 2)])
def test_only_a_group_that_spans_nodes_uses_mpi_after_the_set_up(job, scope, calls):
    counted = dataclasses.replace(job.api.job, allgather=mock.Mock(wraps=job.api.job.allgather))
    layer = randomise(adapter("counted", lambda: counted).SyncBatchNorm(3, scope=scope))
    for seed in range(2):
        counted.allgather.reset_mock()
        check_step(job, layer, unequal_batches(job, seed=seed), job.everyone if calls else job.my_node)
    assert counted.allgather.call_count == calls


def test_mpi4pys_own_allgather_serves_as_it_is_and_names_different_widths(job):
    from mpi4py import MPI

    comm = MPI.COMM_WORLD.Dup()
    running = Job(comm.rank, comm.size, comm.allgather, node=comm.rank)
    syncbn = adapter("lists", lambda: running)
    width = 700 if job.rank == 3 else 3
    layer = syncbn.SyncBatchNorm(width, scope="global", name=f"bn{width}")
    before = snapshot(layer)
    with pytest.raises(SyncError, match=r"'bn3' .* met layer 'bn700' \(forward\) with 700 channels on rank 3"):
        layer(torch.randn(2, width))
    assert_unchanged(layer, before)
    check_step(job, randomise(syncbn.SyncBatchNorm(3, scope="global")), unequal_batches(job))


def test_a_late_rank_is_logged_while_mpi_blocks(job):
    layer = job.layer(name="bn")
    check_step(job, layer, unequal_batches(job))
    if job.rank == 3:
        job.share()
        check_step(job, layer, unequal_batches(job))
        return
    report = FirstReport(job)
    with mock.patch.object(collective, "REPORT_EVERY", 0.2), mock.patch.object(collective.log, "handlers", [report]):
        check_step(job, layer, unequal_batches(job))
    late = "rank 3" if 3 in job.my_node else "its group (ranks 0, 1, 2, 3)"
    assert f"for {late} in layer 'bn' (forward)" in report.text


def test_layers_follow_a_job_that_restarts_with_other_peers(job):
    from mpi4py import MPI

    running = job.api.job
    layer = randomise(adapter("elastic", lambda: running).SyncBatchNorm(3, scope="global"))
    check_step(job, layer, unequal_batches(job))
    comm = MPI.COMM_WORLD.Split(job.rank % 2)
    running = Job(comm.rank, comm.size, comm.allgather)
    check_step(job, layer, unequal_batches(job, seed=1), job.everyone[job.rank % 2 :: 2])
