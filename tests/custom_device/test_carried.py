"""Where the backend carries the device: the host reads nothing, so the device itself guards against faults."""

import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from syncbn_adapters._cli import check
from syncbn_adapters._sync import transport as _transport
from syncbn_core import SyncError
from tests.contract.test_faults import assert_fault, batch
from tests.custom_device.toy_device import host_reads
from tests.rig.oracle import assert_unchanged, check_step, exact, randomise, snapshot, unequal_batches

DRIVERS = ["tests.custom_device.carried_driver"]


def test_the_device_and_the_backend_are_as_strict_as_the_other_tests_assume(job):
    x = torch.ones(2, 3, device=job.device)
    with pytest.raises(TypeError, match="no float64"):
        x.double()
    with pytest.raises(RuntimeError, match="found one on the CPU"):
        x + torch.ones(3)
    with pytest.raises(NotImplementedError):
        torch.nn.BatchNorm1d(3, device=job.device)(x)
    with pytest.raises(RuntimeError, match="No backend type"):
        dist.all_gather_single(x.repeat(job.size, 1), x)
    with pytest.raises(RuntimeError, match="No backend type"):
        dist.all_reduce(x)
    with pytest.raises(RuntimeError, match="does not support cpu"):
        dist.all_gather([torch.ones(1)] * job.size, torch.ones(1))
    with host_reads() as reads:
        x.cpu(), x.sum().item(), bool(x.sum()), torch.empty(2, 3).copy_(x), x[x > 0]
    assert len(reads) == 5


@pytest.mark.parametrize("transport", ["auto", "runtime"])
@pytest.mark.parametrize("scope", ["global", "node", 1])
def test_the_host_reads_nothing_after_the_set_up(job, scope, transport):
    job.set(SYNCBN_TRANSPORT=transport)
    job.layer(scope=scope)(batch(job))
    for momentum, extras, dtype in itertools.product([0.1, None], [False, True], [torch.float32, torch.bfloat16]):
        layer = job.layer(scope=scope, momentum=momentum, activation="relu" if extras else None)
        parts = unequal_batches(job, dtype=dtype, masked=extras, residual=extras)[job.rank]
        x, dy, mask, residual = (None if part is None else part.to(job.device) for part in parts)
        with host_reads() as reads:
            layer(x.requires_grad_(), mask=mask, residual=residual).backward(dy)
            layer.eval()(x, mask=mask, residual=residual)
            job.api.allgather(dy[0], scope=scope)
        assert reads == []


@pytest.mark.parametrize("fault", ["different layers", "requires_grad", "order of first use"])
def test_the_guard_gives_nan_and_spares_the_buffers(job, fault):
    first, second = (job.layer(name=None if fault == "order of first use" else name) for name in ("head", "neck"))
    second(first(batch(job)))
    layer = first if job.rank == 0 or fault == "requires_grad" else second
    before = snapshot(layer)
    y = layer(batch(job, requires_grad=job.rank == 0 or fault != "requires_grad"))
    assert exact(y).isnan().all()
    assert_unchanged(layer, before)
    check_step(job, layer if fault == "requires_grad" else first, unequal_batches(job))


def test_a_forward_that_meets_a_backward_gives_nan_on_both_sides(job):
    layer, x = job.layer(), batch(job)
    y = layer(x)
    before = snapshot(layer)
    result = layer(x) if job.rank == 0 else torch.autograd.grad(y, x, torch.ones_like(y))[0]
    assert exact(result).isnan().all()
    assert_unchanged(layer, before)


def test_a_fault_stays_in_its_group(job):
    layer = randomise(job.layer(scope="node", name="odd" if job.rank == 0 else "bn"))
    if job.nodes[job.rank] == 0:
        assert exact(layer(batch(job))).isnan().all()
    else:
        check_step(job, layer, unequal_batches(job), job.my_node)


def test_debug_names_the_layers(job):
    job.set(SYNCBN_DEBUG="1")
    head, neck = job.layer(name="head.bn"), job.layer(name="neck.bn")
    layer = head if job.rank == 0 else neck
    assert_fault(job, [head, neck], lambda: layer(batch(job)), "'head.bn' (forward) on rank 0 met layer 'neck.bn'")
    y = head(batch(job))
    action = (lambda: head(batch(job))) if job.rank == 0 else y.sum().backward
    assert_fault(job, [head], action, "'head.bn' (forward) on rank 0 met layer 'head.bn' (backward)")
    with pytest.raises(SyncError, match=r"allgather of float32\[1\] on rank 0 met allgather of float32\[2\]"):
        job.api.allgather(torch.ones(1 + bool(job.rank), device=job.device), scope="global")


def test_a_large_group_without_float64_keeps_the_allgather_and_its_check(job):
    layer = randomise(job.layer(process_group=dist.new_group(backend="withallreduce")))
    with mock.patch.object(_transport, "ALLREDUCE_ABOVE", 1):
        check_step(job, layer, unequal_batches(job))
        assert job.api.describe(layer).layers[0].transport == "torch_distributed"
        inputs = [batch(job), batch(job)]
        y, x = [(layer(x), x) for x in inputs][job.rank == 0]
        assert exact(torch.autograd.grad(y, x, torch.ones_like(y))[0]).isnan().all()


def test_check_says_that_the_tensors_travel_on_the_device(job):
    _, report = check._examine(job.api, job.device, "node")
    assert report["ok"] and (report["transport"], report["device_tensors"]) == ("torch_distributed", "on the device")


def test_backward_passes_of_different_calls_give_nan(job):
    layer, inputs = job.layer(), [batch(job), batch(job)]
    y, x = [(layer(x), x) for x in inputs][job.rank == 0]
    assert exact(torch.autograd.grad(y, x, torch.ones_like(y))[0]).isnan().all()
