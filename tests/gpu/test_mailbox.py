"""The mailbox serves every CUDA message of a node's group, whatever step each rank has chosen."""

import contextlib
import copy
import os
import random
import time
from unittest import mock

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

from syncbn_adapters._cli import check
from syncbn_adapters._sync.transports.mailbox_memory import ROW_BYTES
from syncbn_adapters._torch.call import plans
from syncbn_adapters._torch.step.choose import choose_step
from tests.gpu.device import all_through_the_mailbox, held, lag, let_launches_queue
from tests.gpu.steps import LaterStep, warm_layer
from tests.rig.gather import check_gathered_gradient
from tests.rig.moments import check_moments, parts
from tests.rig.oracle import assert_close, check_step, make_batch, randomise, unequal_batches

pytestmark = pytest.mark.layout("2")


def transport_of(job, layer):
    return job.api.describe(layer).layers[0].transport


@pytest.mark.layout("2+2", "2+2 nccl")
def test_it_is_the_default_within_a_node_and_is_named(job):
    for scope in ("node", 2):
        layer = randomise(job.layer(scope=scope))
        with all_through_the_mailbox(job) as sent:
            check_step(job, layer, unequal_batches(job), job.my_node)
        assert len(sent) == 2 and transport_of(job, layer) == "mailbox"
    _, report = check._examine(job.api, job.device, "node")
    assert report["ok"] and (report["transport"], report["device_tensors"]) == ("mailbox", "on the device")
    assert "mailbox" not in transport_of(job, warm_layer(job))
    job.set(SYNCBN_TRANSPORT="runtime")
    assert transport_of(job, warm_layer(job, scope="node")) == "torch_distributed"


@pytest.mark.parametrize("kind", ["a mask", "no samples", "float64", "other kernels", "a compiled graph", "absent"])
def test_one_rank_takes_another_step_than_its_peers(job, kind):
    batches, is_odd, group = unequal_batches(job), job.rank == 0, job.everyone
    batches[0] = {
        "a mask": make_batch(0, (4, 3, 4, 5), masked=True),
        "no samples": make_batch(0, (0, 3, 4, 5)),
        "float64": make_batch(0, (4, 3, 4, 5), torch.float64),
    }.get(kind, batches[0])
    layer = call = randomise(job.layer(dtype=batches[job.rank].x.dtype))
    if is_odd and kind == "other kernels":
        portable = mock.patch.object(plans, "choose_step", lambda _, inputs: choose_step("portable", inputs))
        job.cleanups.enter_context(portable)
    if is_odd and kind == "a compiled graph":
        torch._dynamo.reset()
        call = torch.compile(layer, fullgraph=True, backend="aot_eager")
    with all_through_the_mailbox(job) as sent:
        if is_odd and kind == "absent":
            with job.api.absent():
                layer(batches[0].x.cuda().requires_grad_()).sum().backward()
        else:
            check_step(job, layer, batches, group[kind == "absent" :], call=call, tolerance=2e-5)
    assert len(sent) == 2


def test_every_kind_of_message(job):
    layer, batches = randomise(job.layer(dtype=torch.float64)), unequal_batches(job, dtype=torch.float64)
    with all_through_the_mailbox(job):
        check_moments(job, parts(job, lambda rank: (rank + 2, 3)), 0)
        check_gathered_gradient(job, (3, 5))
        check_step(job, layer, batches, call=lambda x: checkpoint(layer, x, use_reentrant=False))
        x = batches[job.rank].x.cuda().requires_grad_()
        torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)[0].square().sum().backward()

    def through_the_mailbox(model, batch):
        with all_through_the_mailbox(job):
            model(batch)

    job.api.recalibrate(layer, [x.detach()], forward=through_the_mailbox)
    assert_close(layer.running_var, torch.cat([batch.x for batch in batches]).var((0, 2, 3)), 1e-12)


@pytest.mark.parametrize("width", [4096, 4105, 9001])
def test_a_wide_layer_goes_in_pieces(job, width):
    with all_through_the_mailbox(job):
        check_step(
            job, randomise(job.layer(width)), unequal_batches(job, (width,), dtype=torch.float64), tolerance=2e-5
        )


@pytest.mark.layout("2 nccl")
def test_a_long_allgather_takes_a_runtime_that_carries_it(job):
    with all_through_the_mailbox(job):
        check_gathered_gradient(job, (ROW_BYTES // 8,))
    with mock.patch.object(type(job.layer()._syncbn.group(job.device).mailbox), "gather", side_effect=AssertionError):
        check_gathered_gradient(job, (300_000,))


def test_layers_on_two_devices_of_one_rank(job):
    other = copy.copy(job)
    other.device = torch.device("cuda", (torch.cuda.device_count() - 1) * job.rank)
    let_launches_queue(job)
    for where in (job, other, job):
        check_step(where, randomise(where.layer()), unequal_batches(job))


def soak(job, exchanges, at_once=100):
    """Of any length and alignment, while hosts and devices lag at random."""
    pools = np.random.default_rng(0).integers(256, size=(job.size, 4 * ROW_BYTES), dtype=np.uint8)
    pool, shared, own = torch.from_numpy(pools[job.rank]).cuda(), random.Random(0), random.Random(job.rank + 1)
    for _ in range(exchanges // at_once):
        results = []
        for _ in range(at_once):
            length = shared.randrange(3 * ROW_BYTES if shared.random() < 0.01 else 2048) // (
                unit := shared.choice([1, 4, 8, 8])
            )
            start = shared.randrange(ROW_BYTES // unit)
            span = slice(start * unit, (start + length) * unit)
            if own.random() < 0.02:
                own.choice([lag, time.sleep])(own.random() / 500)
            results.append((span, job.api.allgather(pool[span], scope="global")))
        torch.cuda.synchronize()
        for span, rows in results:
            assert np.array_equal(rows.cpu().numpy(), pools[:, span]), "other values arrived"


def test_many_exchanges_with_random_lags(job):
    """`make soak` runs 100,000."""
    let_launches_queue(job)
    soak(job, int(os.environ.get("MAILBOX_EXCHANGES", 2000)))


def test_an_exchange_on_another_stream_waits_for_the_one_before(job):
    steps = [LaterStep(job, warm_layer(job, width), seed=width) for width in (3, 5, 7)]
    let_launches_queue(job)
    torch.cuda.synchronize()
    for number, step in enumerate(steps):
        with torch.cuda.stream(torch.cuda.Stream()):
            lag(0.2 * (number == job.rank))
            step()
    torch.cuda.synchronize()
    for step in steps:
        step.check()


def test_graphs_are_replayed_between_eager_steps(job):
    job.forget_groups()
    layer = warm_layer(job, momentum=None)
    let_launches_queue(job)
    step, eager = LaterStep(job, layer), LaterStep(job, warm_layer(job, 5))
    for rank in job.everyone:  # one after the other, as no host waits in a capture
        if rank == job.rank:
            graph = step.captured()
        job.share()
    for seed in range(1, 4):
        step.fill(seed)
        lag(0.05 * (job.rank == seed % 2))
        for _ in range(7):
            graph.replay()
        eager().check()
        step.check()
    assert layer.num_batches_tracked.item() == 1 + 3 * 7


def test_a_capture_on_two_streams_keeps_one_order(job):
    job.forget_groups()
    steps = [LaterStep(job, warm_layer(job, width), seed=width) for width in (3, 5)]
    let_launches_queue(job)
    graph, side = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    with torch.cuda.graph(graph, capture_error_mode="thread_local"):
        side.wait_stream(torch.cuda.current_stream())
        steps[0]()
        with torch.cuda.stream(side):
            steps[1]()
        torch.cuda.current_stream().wait_stream(side)
    steps.append(LaterStep(job, warm_layer(job)))
    steps[2].captured()  # on a third stream, which must not wait for the first capture's
    graph.replay()
    for step in steps[:2]:
        step.check()


def test_a_first_message_in_a_capture_says_what_to_do(job):
    job.forget_groups()
    job.api.allgather(torch.ones(1, device="cpu"), scope="global")
    let_launches_queue(job)
    x = torch.ones(2, device="cuda")
    with torch.cuda.graph(torch.cuda.CUDAGraph()), pytest.raises(RuntimeError, match="run one step before capturing"):
        job.api.allgather(x, scope="global")
    assert transport_of(job, warm_layer(job)) == "mailbox"


def test_timings_count_the_wait_for_a_slow_device(job):
    step = LaterStep(job, warm_layer(job, name="bn"))
    let_launches_queue(job)
    with job.api.timings() as timed, all_through_the_mailbox(job):
        lag(1.5 * job.rank)
        step()
    assert job.rank or timed.waited["bn"] > 0.4
    assert timed.slowest_rank() == 1


def test_forked_workers_do_not_disturb_it(job):
    step = LaterStep(job, warm_layer(job))
    for batch in torch.utils.data.DataLoader(range(2), num_workers=2, multiprocessing_context="fork"):
        step.fill(int(batch))
        step().check()
    if not (child := os.fork()):
        with contextlib.suppress(BaseException):  # as its runtime would at the child's exit
            step._layer._syncbn.group(job.device).close()
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0
    step().check()


def test_hosts_run_whole_steps_ahead_of_their_devices(job):
    steps = [LaterStep(job, warm_layer(job, width), seed=width) for width in (3, 5)]
    let_launches_queue(job)
    with held() if job.rank else contextlib.nullcontext():
        for step in steps:
            step()
    for step in steps:
        step.check()
