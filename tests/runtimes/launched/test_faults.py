"""Late, dead and mismatched ranks, on the runtime's own transport and on shared memory."""

import logging
import signal
from unittest import mock

import pytest
import torch

from syncbn_core import SyncError, collective
from tests.rig.oracle import assert_unchanged, check_step, snapshot, unequal_batches


def group_of(job, scope):
    return job.everyone if scope == "global" else job.my_node


def is_last(job, group):
    return job.rank == group[-1]


# On two nodes, global scope goes through both levels and node scope through shared memory.
both_transports = pytest.mark.parametrize("scope", ["global", "node"])


@pytest.mark.sweep("transport")
@pytest.mark.parametrize("other_width", [4, 5000])
def test_a_node_of_another_width_is_named_without_debug(job, other_width):
    width = other_width if job.nodes[job.rank] else 3
    layer = job.layer(width, name=f"bn{width}")
    second_node = ", ".join(str(rank) for rank in job.everyone if job.nodes[rank])
    with pytest.raises(SyncError, match=rf"'bn3' .* with {other_width} channels on ranks? {second_node}\."):
        layer(torch.randn(2, width))
    check_step(job, job.layer(), unequal_batches(job))


@pytest.mark.sweep("transport")
@pytest.mark.parametrize("odd_ranks", [[0], [2, 3], [3]], ids=str)
def test_a_layer_that_meets_an_allgather(job, odd_ranks):
    layer = job.layer(name="bn")
    check_step(job, layer, unequal_batches(job))
    with pytest.raises(SyncError, match=rf"allgather of float32\[2\] on ranks? {odd_ranks[0]}") as caught:
        job.api.allgather(torch.ones(2), scope="global") if job.rank in odd_ranks else layer(torch.randn(2, 3))
    assert "layer 'bn' (forward)" in str(caught.value)
    check_step(job, job.layer(), unequal_batches(job))


@pytest.mark.layout("2+2")
def test_a_nodes_first_rank_of_another_width_is_named(job):
    width = 5000 if job.rank == 0 else 3
    with pytest.raises(SyncError, match=r"'bn5000' .* on rank 0 met layer 'bn3'"):
        job.layer(width, name=f"bn{width}")(torch.randn(2, width))
    check_step(job, job.layer(), unequal_batches(job))


@pytest.mark.layout("2+2")
@both_transports
@pytest.mark.parametrize("other_width", [4, 5000])
def test_different_widths_are_named_without_debug(job, scope, other_width):
    group = group_of(job, scope)
    width = other_width if is_last(job, group) else 3
    layer = job.layer(width, scope=scope, name=f"bn{width}")
    before = snapshot(layer)
    expected = rf"'bn3' .* met layer 'bn{other_width}' \(forward\) with {other_width} channels on rank {group[-1]}\."
    with pytest.raises(SyncError, match=expected):
        layer(torch.randn(2, width))
    assert_unchanged(layer, before)
    check_step(job, job.layer(scope=scope), unequal_batches(job), group)


@pytest.mark.layout("2+2")
def test_a_set_up_that_meets_a_layer(job):
    job.set(SYNCBN_TRANSPORT="runtime")  # with two levels, the ranks of a node would wait for each other instead
    job.forget_groups()  # the fault leaves its group out of step
    layer = job.layer(name="bn")
    layer(torch.randn(2, 3))
    if job.rank == 0:
        job.forget_groups()
        layer = job.layer(name="new")
    expected = "set-up of layer 'new' on rank 0 met another" if job.rank == 0 else "not a batch norm's on rank 0 met"
    with pytest.raises(SyncError, match=expected):
        layer(torch.randn(2, 3))


class FirstReport(logging.Handler):
    """Lets the late rank go on once this one has logged its wait, so that no clock decides the outcome."""

    def __init__(self, job):
        super().__init__()
        self.job, self.text = job, None

    def emit(self, record):
        if self.text is None:
            self.text = record.getMessage()
            self.job.share()


@pytest.mark.layout("2+2")
@both_transports
def test_a_late_rank_is_logged_and_then_joins(job, scope):
    group, layer = group_of(job, scope), job.layer(scope=scope, name="bn")
    check_step(job, layer, unequal_batches(job), group)
    if is_last(job, group):
        job.share()
        check_step(job, layer, unequal_batches(job), group)
        return
    report = FirstReport(job)
    with mock.patch.object(collective, "REPORT_EVERY", 0.2), mock.patch.object(collective.log, "handlers", [report]):
        check_step(job, layer, unequal_batches(job), group)
    late = f"rank {group[-1]}" if group[-1] in job.my_node else "its group (ranks 0, 1, 2, 3)"
    assert f"for {late} in layer 'bn' (forward)" in report.text


def set_up_layers(job, **variables):
    """One layer on shared memory and one on the runtime, for faults that cost a cluster."""
    job.layer()(torch.randn(2, 3))  # a job's first step is slow, so take it before any short time limit is set
    layers = []
    for transport in ("auto", "runtime"):
        job.set(SYNCBN_TRANSPORT=transport, **variables)
        job.share()
        layers.append(job.layer(name="bn"))
        layers[-1](torch.randn(2, 3))
    job.share()
    return layers


@pytest.mark.layout("2")
@pytest.mark.disposable
def test_an_extra_forward_ends_at_the_timeout(job):
    layers = set_up_layers(job, SYNCBN_TIMEOUT="3")
    if job.rank == 0:
        for layer, late in zip(layers, ["rank 1", r"its group \(ranks 0, 1\)"]):
            before = snapshot(layer)
            with pytest.raises(SyncError, match=rf"for {late} in layer 'bn' \(forward\).*SYNCBN_TIMEOUT \(now 3\)"):
                layer(torch.randn(2, 3))
            with pytest.raises(SyncError, match="out of step"):
                layer(torch.randn(2, 3))
            assert_unchanged(layer, before)


@pytest.mark.layout("2")
@pytest.mark.disposable
def test_ctrl_c_ends_a_wait(job):
    layers = set_up_layers(job)
    if job.rank == 0:
        signal.signal(signal.SIGALRM, signal.default_int_handler)
        for layer in layers:
            with pytest.raises(KeyboardInterrupt):
                signal.setitimer(signal.ITIMER_REAL, 0.3)
                layer(torch.randn(2, 3))


@pytest.mark.layout("2 unwatched")
@pytest.mark.disposable
def test_a_killed_rank(job):
    on_shared_memory, on_runtime = set_up_layers(job, SYNCBN_TIMEOUT="3")
    if job.rank == 1:
        job.die()
    with pytest.raises(SyncError, match=r"rank 1 died.* in layer 'bn' \(forward\)"):
        on_shared_memory(torch.randn(2, 3))
    with pytest.raises(RuntimeError, match=r"in layer 'bn' \(forward\)") as caught:
        on_runtime(torch.randn(2, 3))
    assert type(caught.value).__name__ == job.driver.ERROR_FOR_A_DEAD_PEER
