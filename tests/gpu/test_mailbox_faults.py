"""Mistakes are errors in the call, and no kernel waits without end. The contract suite has more of the former."""

import contextlib
import threading
import time
from unittest import mock

import pytest
import torch

from syncbn_core import SyncError, collective
from tests.contract.test_faults import assert_fault, batch
from tests.gpu.device import held, let_launches_queue, logged
from tests.gpu.steps import LaterStep, warm_layer
from tests.rig.oracle import assert_unchanged, snapshot

pytestmark = pytest.mark.layout("2")


@pytest.mark.layout("2", "2 nccl", "2 summed nccl")
@pytest.mark.parametrize("is_first_message", [True, False])
def test_another_width_is_named_and_the_job_goes_on(job, is_first_message):
    job.forget_groups()
    if not is_first_message:
        warm_layer(job)
    width = 5000 if job.rank else 3
    layer = job.layer(width, name=f"bn{width}")
    assert_fault(job, [layer], lambda: layer(batch(job, width)), "'bn3' (forward) with 3 channels on rank 0 met")


@pytest.mark.layout("2", "2 nccl")
def test_a_fault_in_backward_comes_before_the_optimizer(job):
    layers = [job.layer(name=name) for name in ("head", "neck")]
    y = [layer(batch(job)) for layer in layers][job.rank]
    assert_fault(job, layers, y.sum().backward, "'head' (backward) on rank 0 met layer 'neck' (backward)")
    assert all(layer.weight.grad is None for layer in layers)


@pytest.mark.layout("2", "2 nccl")
@pytest.mark.parametrize("length", [2, 300_000])
def test_an_allgather_that_meets_a_layer(job, length):
    layer, tensor = warm_layer(job, name="bn"), torch.ones(length, device="cuda")
    action = (lambda: layer(batch(job))) if job.rank else lambda: job.api.allgather(tensor, scope="global")
    assert_fault(job, [layer], action, f"allgather of float32[{length}] on rank 0 met layer 'bn'")


def test_host_tensors_that_meet_cuda_tensors(job):
    warm_layer(job)
    device = "cuda" if job.rank else "cpu"
    layer = job.layer(name="bn").to(device)
    assert_fault(job, [layer], lambda: layer(batch(job).to(device)), "has CUDA tensors only on rank 1")
    nothing = torch.ones(0, device=device)
    assert_fault(job, [], lambda: job.api.allgather(nothing, scope="global"), "has CUDA tensors only on rank 1")


@pytest.mark.layout("2+2", "2+2 nccl")
def test_a_fault_stays_on_its_node(job):
    layer, other = (warm_layer(job, scope="node", name=name) for name in ("head", "neck"))
    if job.nodes[job.rank] == 0:
        before = snapshot(layer)
        with pytest.raises(SyncError, match=r"'head' \(forward\) on rank 0 met layer 'neck' \(forward\) on rank 1\."):
            (other if job.rank else layer)(batch(job))
        assert_unchanged(layer, before)
    LaterStep(job, layer, job.my_node)().check()


@pytest.mark.layout("2+2 nccl")
@pytest.mark.disposable
def test_across_nodes_a_nodes_hosts_agree_first_and_tell_the_others(job):
    warm_layer(job)
    width = 5000 if job.rank == 0 else 3
    layer, x = job.layer(width, name=f"bn{width}"), batch(job, width)
    expected = "'bn5000' (forward) with 5000 channels on rank 0 met layer 'bn3' (forward) with 3 channels on rank 1"
    if job.nodes[job.rank] == 0:
        with pytest.raises(SyncError) as caught:
            layer(x)
        assert expected in str(caught.value) and layer.num_batches_tracked.item() == 0
        with pytest.raises(SyncError, match="Restart the job"):  # it would meet the others' last call
            layer(x)
        return
    with logged() as messages:
        threading.Thread(target=layer, args=(x,), daemon=True).start()  # the stand-in for NCCL blocks its caller
        assert expected in messages.get(timeout=60)


def test_a_late_rank_is_named_in_the_call(job):
    job.forget_groups()
    layer = warm_layer(job, name="bn")
    before = snapshot(layer)
    if job.rank == 0:
        with with_timeout(job, layer, 0.5), pytest.raises(SyncError, match=r"waited \d+ s for rank 1 in layer 'bn'"):
            layer(batch(job))
    job.share()
    assert_unchanged(layer, before)


def with_timeout(job, layer, seconds):
    """From now on, since the set-up may need longer."""
    group = layer._syncbn.group(job.device)
    return mock.patch.object(group, "settings", group.settings._replace(timeout=seconds))


def at_the_launch(job, layer, effect):
    """Of the kernel that the hosts have agreed on."""
    return mock.patch.object(layer._syncbn.group(job.device).mailbox, "_launch", side_effect=effect)


def assert_stopped(layer, step, before, match):
    """The device has given up, and the host's next call says why."""
    assert step.y.isnan().all() and step.dx.isnan().all()
    assert_unchanged(layer, before)
    with pytest.raises(SyncError, match=match):
        layer(step.x)


@pytest.mark.disposable
def test_a_rank_that_is_killed_between_its_header_and_its_launch(job):
    layer = warm_layer(job, name="bn")
    before, x = snapshot(layer), batch(job)
    let_launches_queue(job)
    if job.rank == 1:
        job.cleanups.enter_context(at_the_launch(job, layer, lambda *_: job.die()))
    expected = r"rank 1 died, exited or gave up while rank 0 waited in layer 'bn' \(forward\)"
    with logged() as messages:
        assert layer(x).isnan().all()  # long before the timeout of half an hour
        assert "rank 1 died" in messages.get(timeout=30)
    assert_unchanged(layer, before)
    with pytest.raises(SyncError, match=expected):
        layer(x)


@pytest.mark.disposable
def test_a_dead_rank_is_named_in_the_call(job):
    layer = warm_layer(job, name="bn")
    job.share()
    if job.rank == 1:
        job.die()
    with pytest.raises(SyncError, match="rank 1 died, exited or gave up while rank 0 waited in layer 'bn'"):
        layer(batch(job))


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
@pytest.mark.parametrize("slow_rank", [0, 1])
def test_an_error_before_a_launch_stops_that_exchange_and_spares_those_still_queued(job, error, slow_rank):
    """An optimizer's step may be queued behind them, and the program may go on to save its model."""
    job.forget_groups()
    earlier, layer = LaterStep(job, warm_layer(job, 5)), warm_layer(job, name="bn")
    before, x = snapshot(layer), batch(job)
    let_launches_queue(job)
    with held() if job.rank == slow_rank else contextlib.nullcontext():
        earlier()
        if job.rank == 1:
            with at_the_launch(job, layer, error("a test")), pytest.raises(error):
                layer(x)
        else:
            y = layer(x)
        job.share()
        time.sleep(0.6)  # in which the watchers look
    earlier.check()
    assert job.rank or y.isnan().all()
    assert_unchanged(layer, before)
    with pytest.raises(SyncError, match=["rank 1 died, exited or gave up .* in layer 'bn'", "Restart"][job.rank]):
        layer(x)


@pytest.mark.parametrize("is_watched", [True, False])
def test_a_kernel_stops_at_its_deadline_and_nobody_sends_after_that(job, is_watched):
    job.forget_groups()
    if not is_watched:
        job.cleanups.enter_context(mock.patch("syncbn_adapters._torch.step.cuda.mailbox.keep_watch"))
    layer = warm_layer(job, name="bn")
    step, before = LaterStep(job, layer), snapshot(layer)
    let_launches_queue(job)
    with with_timeout(job, layer, 1800 if job.rank else 1.5), mock.patch.object(collective, "REPORT_EVERY", 0.1):
        graph = step.captured()
        job.share()
        with logged() as messages:
            if job.rank == 0:
                graph.replay()
                torch.cuda.synchronize()
        assert job.rank or not is_watched or "s for rank 1 in layer 'bn' (forward)" in messages.get_nowait()
    job.share()
    graph.replay()
    assert_stopped(
        layer, step, before, r"layer 'bn' \(forward\): the device of rank 0 has waited in vain for .* rank 1"
    )


def test_ranks_that_replay_different_graphs(job):
    job.forget_groups()
    layers = [warm_layer(job, width, name=f"bn{width}") for width in (3, 5000)]
    layer = layers[job.rank]
    step, before = LaterStep(job, layer), snapshot(layer)
    let_launches_queue(job)
    step.captured().replay()
    assert_stopped(layer, step, before, r"'bn3' \(forward\) with 3 channels on rank 0 met layer 'bn5000'")


def test_two_graphs_that_are_replayed_at_once(job):
    job.forget_groups()
    layer = warm_layer(job)
    steps, before = [LaterStep(job, layer, seed=seed) for seed in range(2)], snapshot(layer)
    let_launches_queue(job)
    graphs = [step.captured() for step in steps]
    if job.rank == 0:  # whose first kernel waits, since its peer replays nothing yet
        for graph in graphs:
            with torch.cuda.stream(torch.cuda.Stream()):
                graph.replay()
        torch.cuda.synchronize()
    job.share()
    graphs[0].replay()
    assert_stopped(layer, steps[0], before, "two exchanges of its group ran at once on rank 0")
