"""Jobs on which BytePS itself would give wrong sums without a word, and one that starts BytePS twice."""

from unittest import mock

import byteps.torch as bps
import pytest
import torch

from syncbn_core import SyncError
from tests.rig.oracle import check_step, unequal_batches
from tests.runtimes.byteps import driver
from tests.runtimes.launched.job import module_command, run_job


def test_async_mode_is_refused(job):
    job.forget_groups()
    job.set(BYTEPS_ENABLE_ASYNC="1")
    with pytest.raises(SyncError, match="BYTEPS_ENABLE_ASYNC is set"):
        job.layer()(torch.ones(2, 3))


@pytest.mark.parametrize(
    ("layout", "mistake", "expected"),
    [
        ("2+1 as given", "none", "has nodes of 1 and of 2 ranks"),
        ("1+1", "same id", "Give each worker its own DMLC_WORKER_ID"),
    ],
    ids=["unequal nodes", "one id on two workers"],
)
def test_ranks_with_one_number_are_refused(tmp_path, layout, mistake, expected):
    run_job(driver, layout, module_command("tests.runtimes.byteps.misplaced_job", mistake), tmp_path)
    errors = [path.read_text() for path in tmp_path.glob("error.*")]
    assert len(errors) == len(driver.nodes(layout)) and all(expected in error for error in errors)


@pytest.mark.layout("2")
def test_shutdown_and_init_again(job):
    layers = []
    for transport in ("auto", "runtime"):
        job.set(SYNCBN_TRANSPORT=transport)
        layers.append(job.layer())
        check_step(job, layers[-1], unequal_batches(job))
    job.share()
    bps.shutdown()
    with pytest.raises(SyncError, match=r"byteps is not initialised\. Call bps\.init\(\)"):
        layers[0](torch.ones(2, 3))
    job.share()
    bps.init()
    for layer in layers:
        check_step(job, layer, unequal_batches(job))


@pytest.mark.layout("2+2")
def test_no_cuda_error_is_left_for_torchs_next_launch(job):
    last_error, layer = bps.ops._basics.C_LIB_CTYPES.cudaGetLastError, job.layer()
    last_error()
    for _ in range(3):  # each table is then pushed again
        check_step(job, layer, unequal_batches(job))
        assert last_error() == 0
    with mock.patch("syncbn_adapters._runtimes.byteps._clear_cuda_error"):
        check_step(job, layer, unequal_batches(job))
    assert last_error() == 712
