"""The first message on a device tells a backend that lacks it from one that is broken."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from syncbn_adapters._cli import check
from syncbn_core import SyncError
from tests.rig.oracle import assert_unchanged, check_step, snapshot, unequal_batches

DRIVERS = ["tests.custom_device.staged_driver"]


def backend_on_the_device(job, behaviour):
    real = dist.all_gather_single

    def gather(rows, vector, **options):
        return real(rows, vector, **options) if vector.is_cpu else behaviour(rows)

    return mock.patch.object(dist, "all_gather_single", gather), job.layer(process_group=dist.new_group(), name="bn")


@pytest.mark.parametrize(
    ("kind", "text"),
    [
        (dist.DistBackendError, "peer access is not supported between these two devices"),
        (RuntimeError, "CUDA error: operation not supported"),
        (RuntimeError, "connection reset"),
    ],
)
def test_a_failure_is_not_taken_for_a_missing_feature(job, kind, text):
    broken, layer = backend_on_the_device(job, mock.Mock(side_effect=kind(text)))
    before = snapshot(layer)
    with broken, pytest.raises(kind, match=rf"in layer 'bn' \(forward\) on rank {job.rank}: {text}"):
        layer(torch.ones(2, 3, device=job.device))
    assert_unchanged(layer, before)
    check_step(job, layer, unequal_batches(job))


def test_a_refusal_is_known_under_a_stack_trace(job):
    trace = "\nException raised from getBackend at ProcessGroup.hpp:1 (most recent call first):\n#5 c10::Error::Error("
    refusal = RuntimeError(f"No backend type associated with device type toy{trace}")
    refusing, layer = backend_on_the_device(job, mock.Mock(side_effect=refusal))
    with refusing:
        check_step(job, layer, unequal_batches(job))


def test_a_backend_that_delivers_other_values(job):
    broken, layer = backend_on_the_device(job, lambda rows: (rows.fill_(1), None)[1])
    with broken, pytest.raises(SyncError, match=r"allgather of toy tensors returned \[1.0, 1.0, 1.0, 1.0\]"):
        layer(torch.ones(2, 3, device=job.device))


def test_check_says_that_the_tensors_travel_through_the_host(job):
    _, report = check._examine(job.api, job.device, "node")
    assert report["ok"] and (report["transport"], report["device_tensors"]) == ("shared memory", "through the host")
    assert "toy tensors travel through the host" in check._in_words({**report, "runtime": "torch_distributed"})
