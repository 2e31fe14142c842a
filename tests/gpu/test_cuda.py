"""What only a GPU can show: no stall of the host, few launches, late reports, NCCL and CUDA graphs."""

import itertools
import logging
import re
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from syncbn_core import SyncError, collective
from syncbn_core.message import Direction
from tests.gpu.device import logged, no_host_stall
from tests.gpu.nccl_of_one import layer_over_nccl
from tests.rig.oracle import (
    assert_close,
    assert_unchanged,
    check_step,
    make_batch,
    randomise,
    snapshot,
    unequal_batches,
)


@pytest.mark.layout("2 summed nccl")
@pytest.mark.sweep("kernels")
@pytest.mark.parametrize(
    ("dtype", "allreduces"), [(torch.float32, 2), (torch.bfloat16, 2), (torch.float64, 0)], ids=str
)
def test_a_large_group_adds_up_unless_its_input_is_float64(job, dtype, allreduces):
    layer = randomise(job.layer(dtype=dtype))
    check_step(job, layer, unequal_batches(job, dtype=dtype))
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce, job.traffic() as sent:
        check_step(job, layer, unequal_batches(job, dtype=dtype, masked=True))
    assert len(sent) == 2 and all_reduce.call_count == allreduces
    assert job.api.describe(layer).layers[0].transport.endswith("(allreduce)") or not allreduces


@pytest.mark.layout("2 summed nccl")
@pytest.mark.sweep("kernels")
@pytest.mark.parametrize("has_store", [True, False])
def test_backward_passes_of_different_layers_in_a_sum_give_nan_then_an_error(job, has_store):
    job.forget_groups()  # the fault ends its group
    job.set(SYNCBN_TRANSPORT="runtime")  # as between nodes, whose hosts do not compare headers
    layers = [job.layer(name=name) for name in ("head", "neck")]
    x = make_batch(job.rank, (2, 3)).x.cuda().requires_grad_()
    world = layers[0]._runtime.world()
    with (
        mock.patch.object(world, "side_channel", world.side_channel if has_store else None),
        logged() as messages,
    ):
        y = [layer(x) for layer in layers][job.rank]
        assert torch.autograd.grad(y, x, torch.ones_like(y))[0].isnan().all()
        expected = "'head' (backward) on rank 0 met layer 'neck' (backward)" if has_store else "met another layer"
        assert expected in messages.get(timeout=30)
        with pytest.raises(SyncError, match=re.escape(expected)):
            layers[0](x)


def test_a_side_stream(job):
    with torch.cuda.stream(torch.cuda.Stream()):
        check_step(job, randomise(job.layer()), unequal_batches(job))


@pytest.mark.sweep("kernels")
def test_the_host_never_waits_for_the_device(job):
    """As between nodes. Only the set-up may read the device."""
    with layer_over_nccl() as make_layer:
        make_layer(3)(torch.ones(2, 3, device="cuda"))
        for dtype, size, masked, momentum in itertools.product(
            [torch.float32, torch.float16], [0, 4], [False, True], [0.1, None]
        ):
            batch = make_batch(0, (size, 3, 5), dtype, masked=masked, residual=True)
            x, dy, mask, residual = (None if part is None else part.cuda() for part in batch)
            layer = make_layer(3, momentum=momentum, activation="relu")
            with no_host_stall(), job.traffic() as sent, job.api.timings():
                layer(x.requires_grad_(), mask=mask, residual=residual).backward(dy)
                with job.api.absent():
                    layer(x, mask=mask).backward(dy)
                layer.eval()(x, mask=mask)
            assert len(sent) == 4


def test_the_launches_of_a_step_are_few(job):
    layer, x = job.layer(scope=1), torch.randn(4, 3, 8, 8, device="cuda", requires_grad=True)
    torch.autograd.grad(layer(x), [x, *layer.parameters()], x)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        torch.autograd.grad(layer(x), [x, *layer.parameters()], x)
        torch.cuda.synchronize()
    launches = [event.name for event in profile.events() if event.device_type.name == "CUDA"]
    assert len(launches) == 6, launches


@pytest.mark.sweep("kernels")
def test_a_cuda_graph_replays_a_step_with_its_collectives(job):
    with layer_over_nccl() as make_layer:
        layer, oracle = make_layer(3, momentum=None), torch.nn.BatchNorm1d(3, momentum=None).double()
        stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
        with torch.cuda.stream(stream):
            x, dy = (part.cuda() for part in make_batch(0, (4, 3, 5))[:2])
            torch.autograd.grad(layer(x.requires_grad_()), x, dy)
        with torch.cuda.graph(graph, stream=stream, capture_error_mode="thread_local"):
            y = layer(x)
            (dx,) = torch.autograd.grad(y, x, dy)
        layer.reset_running_stats()
        for seed in (1, 2):
            fresh = make_batch(0, (4, 3, 5), seed=seed).x
            x.detach().copy_(fresh)
            graph.replay()
            expected = oracle(joined := fresh.double().requires_grad_())
            assert_close(y, expected, 2e-5)
            assert_close(dx, torch.autograd.grad(expected, joined, dy.double().cpu())[0], 2e-5)
            assert_close(layer.running_var, oracle.running_var, 2e-5)
        del graph  # NCCL will not shut down while a graph holds its work


@pytest.mark.layout("2 nccl", "2 summed nccl")
@pytest.mark.sweep("kernels")
def test_ranks_out_of_step_get_nan_then_an_error(job):
    job.forget_groups()
    job.set(SYNCBN_TRANSPORT="runtime")
    layer, x = job.layer(name=f"bn{job.rank}"), torch.randn(2, 3, device="cuda")
    before = snapshot(layer)
    with logged() as messages:
        assert layer(x).isnan().all()
        assert "layer 'bn0' (forward) on rank 0 met layer 'bn1'" in messages.get(timeout=30)
    with pytest.raises(SyncError, match=r"'bn0' .* met layer 'bn1'"):
        layer(x)
    assert_unchanged(layer, before)


@pytest.mark.layout("2 nccl", "2 summed nccl")
def test_a_late_rank_is_logged_from_the_background(job):
    job.set(SYNCBN_TRANSPORT="runtime")
    layer = job.layer(name="bn")
    check_step(job, layer, unequal_batches(job))
    if job.rank == 1:
        job.share()
        check_step(job, layer, unequal_batches(job))
        return
    messages, handler = [], logging.Handler()
    handler.emit = lambda record: (messages.append(record.getMessage()), len(messages) == 1 and job.share())
    with mock.patch.object(collective, "REPORT_EVERY", 0.2), mock.patch.object(collective.log, "handlers", [handler]):
        check_step(job, layer, unequal_batches(job))
    assert "in layer 'bn' (forward)" in messages[0]


def test_host_vectors_cross_a_backend_that_takes_only_cuda_tensors(job):
    with layer_over_nccl() as make_layer:
        group = make_layer(3)._syncbn.group(torch.device("cuda", 0))
        for values in (torch.randn(5).double().numpy(), torch.arange(7, dtype=torch.uint8).numpy()):
            wait = group.single_envelope("test", Direction.ALLGATHER, 0).wait()
            assert group.transport.allgather(values, wait).tolist() == [values.tolist()]
