"""Replicas out of step: NaN and untouched buffers from the graph, and names from the set-up and SYNCBN_DEBUG."""

import contextlib

import pytest
import torch
import torch_xla

from syncbn_adapters import xla
from syncbn_core import SyncError
from tests.rig.oracle import assert_unchanged, check_step, exact, make_batch, snapshot, unequal_batches


@pytest.fixture(autouse=True)
def group_of_its_own(replica, monkeypatch):
    """The replicas begin anew, so that a fault stays in its test."""
    monkeypatch.setattr(xla.SyncBatchNorm._runtime, "_replicas", {})


def batch(replica, width=3):
    return make_batch(replica.rank, (2, width, 4)).x.to(replica.device).requires_grad_()


@pytest.mark.parametrize("fault", ["different layers", "requires_grad"])
def test_the_graph_gives_nan_and_spares_the_buffers(replica, fault):
    layer = replica.layer(name="head.bn" if fault == "different layers" and replica.rank == 0 else "neck.bn")
    before = snapshot(layer)
    y = layer(batch(replica).requires_grad_(fault != "requires_grad" or replica.rank == 0))
    replica.end_step()
    assert exact(y).isnan().all()
    assert_unchanged(layer, before)


def test_a_forward_that_meets_a_backward_gives_nan_on_both_sides(replica):
    layer, x = replica.layer(name="bn"), batch(replica)
    y = layer(x)
    replica.end_step()
    before = snapshot(layer)
    result = layer(x) if replica.rank == 0 else torch.autograd.grad(y, x, torch.ones_like(y))[0]
    replica.end_step()
    assert exact(result).isnan().all()
    assert_unchanged(layer, before)


def test_backward_passes_of_different_calls_give_nan(replica):
    layer, inputs = replica.layer(name="bn"), [batch(replica), batch(replica)]
    y, x = [(layer(x), x) for x in inputs][replica.rank == 0]
    replica.end_step()
    (dx,) = torch.autograd.grad(y, x, torch.ones_like(y))
    replica.end_step()
    assert exact(dx).isnan().all()


@pytest.mark.parametrize("width", [3, 5], ids=["one width", "two widths"])
def test_debug_names_both_layers_and_the_job_can_go_on(replica, width):
    debug = {"SYNCBN_DEBUG": "1"}
    name, width = ("head.bn", width) if replica.rank == 0 else ("neck.bn", 3)
    layer = replica.layer(width, name=name, variables=debug)
    before = snapshot(layer)
    with pytest.raises(SyncError, match=r"'head.bn' \(forward\).* on rank 0 met layer 'neck.bn' .* on ranks 1, 2, 3"):
        layer(batch(replica, width))
    assert_unchanged(layer, before)
    check_step(replica, replica.layer(variables=debug), unequal_batches(replica))


def test_debug_names_a_skipped_backward(replica):
    layer = replica.layer(name="bn", variables={"SYNCBN_DEBUG": "1"})
    y = layer(batch(replica))
    with pytest.raises(SyncError, match=r"'bn' \(forward\) on rank 0 met layer 'bn' \(backward\)"):
        layer(batch(replica)) if replica.rank == 0 else y.sum().backward()


@pytest.fixture
def debug_everywhere(replica, monkeypatch):
    monkeypatch.setenv("SYNCBN_DEBUG", "1")


def test_debug_names_allgathers_that_differ(replica, debug_everywhere):
    with pytest.raises(SyncError, match=r"allgather of float32\[1\] on rank 0 met allgather of float32\[2\]"):
        xla.allgather(torch.ones(1 + bool(replica.rank)).to(replica.device), scope="global")


def test_replicas_that_disagree_on_a_flag(replica):
    layer = replica.layer(scope=None, variables={"BYTEPS_SYNC_BN_GLOBAL": str(int(replica.rank == 2))})
    with pytest.raises(SyncError, match=r"disagree on BYTEPS_SYNC_BN_GLOBAL.* 1 on rank 2"):
        layer(batch(replica))


def test_a_replica_that_is_late_for_the_set_up(replica):
    layer, x = replica.layer(name="bn", variables={"SYNCBN_TIMEOUT": "1"}), batch(replica)
    replica.end_step()
    if replica.rank != 3:
        with pytest.raises(SyncError, match=r"has waited .* in the set-up of layer 'bn'"):
            layer(x)
    replica.share()
    if replica.rank == 3:  # completes the abandoned collective, which XLA would abort the process for
        with contextlib.suppress(SyncError):
            layer(x)


def test_a_tensor_of_another_replica(replica):
    other = torch.device("xla", (replica.rank + 1) % replica.size)
    with pytest.raises(ValueError, match=f"replica of {torch_xla.device()}, but the tensor is on {other}"):
        xla.allgather(torch.empty(2).to(other), scope="global")


def test_groups_that_xla_cannot_make(replica):
    with pytest.raises(ValueError, match="scope=3 does not divide the job's 4 ranks"):
        replica.layer(scope=3)
    with pytest.raises(TypeError, match="has no process groups"):
        xla.SyncBatchNorm(3, process_group=[[0, 1], [2, 3]])
