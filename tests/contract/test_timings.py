"""`timings` and the profiler's spans. The only time that is judged is a long sleep."""

import time

import pytest
import torch
from torch import nn

from tests.rig.oracle import check_step, unequal_batches

pytestmark = pytest.mark.layer_only


def two_layers(job, scope):
    model = nn.Sequential(job.layer(name="first", scope=scope), job.layer(name="second", scope=scope))
    x = unequal_batches(job)[job.rank].x.to(job.device).requires_grad_()
    model(x).sum().backward()
    return model, x


@pytest.mark.parametrize("scope", ["global", "node"])
def test_a_rank_that_sleeps_is_named(job, scope):
    (model, x), sleeper = two_layers(job, scope), 1
    model[1].register_forward_pre_hook(lambda *_: time.sleep(0.8 * (job.rank == sleeper)))
    job.share()
    with job.api.timings() as timed:
        model(x).sum().backward()
    waited = timed.waited
    check_step(job, model[0], unequal_batches(job), None if scope == "global" else job.my_node)
    assert timed.waited == waited and list(waited) == ["first", "second"]
    if job.rank != sleeper and (scope == "global" or sleeper in job.my_node):
        assert waited["second"] > 0.4
    assert timed.slowest_rank() == sleeper
    assert [line.split()[0] for line in str(timed).splitlines()] == ["layer", "first", "second", "total"]


@pytest.mark.layout("2")
def test_spans_name_the_layer_and_hold_its_wait(job):
    model, x = two_layers(job, "global")
    with torch.autograd.profiler.profile() as profile:
        model(x).sum().backward()
    spans = [event for event in profile.function_events if event.name.startswith("syncbn ")]
    steps = [("forward", "first"), ("forward", "second"), ("backward", "second"), ("backward", "first")]
    spans.sort(key=lambda span: span.time_range.start)
    assert [span.name for span in spans] == [
        f"syncbn {kind}: {name}" for phase, name in steps for kind in (phase, "wait")
    ]
    assert all(wait.cpu_parent is step for step, wait in zip(spans[::2], spans[1::2]))


@pytest.mark.layout("2")
def test_no_rank_is_named_for_a_wait_that_is_small_beside_the_work(job):
    model, x = two_layers(job, "global")
    job.share()
    with job.api.timings() as timed:
        time.sleep(0.01 * job.rank)
        model(x).sum().backward()
        timed._stopwatch.start -= 100  # as if the rest of the block had taken so long
    assert timed.slowest_rank() is None
