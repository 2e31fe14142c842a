"""What the usual CPU step costs in Python, and how it returns there from the extension."""

import gc
import sys
import time
import warnings
from unittest import mock

import pytest
import torch

import syncbn
from syncbn_adapters._native import extension
from syncbn_adapters._sync.group import Envelope
from syncbn_adapters._torch.call.plans import Plan
from syncbn_adapters.torch_distributed import SyncBatchNorm
from syncbn_core import SyncError
from tests.rig.oracle import assert_close, assert_unchanged, check_step, randomise, snapshot, unequal_batches

pytestmark = pytest.mark.layout("2")


def set_up(job, width=3):
    layer = randomise(job.layer(width))
    check_step(job, layer, unequal_batches(job, (width, 2)))
    return layer


def calls_of_a_step(job, model, sizes):
    """Those of our Python functions, and of the extension's passes, in the step that waited least for its peer."""

    def count(x):
        ours, native = [], []

        def note(frame, event, function):
            if event == "call" and frame.f_globals.get("__name__", "").startswith("syncbn"):
                ours.append(frame.f_code.co_name)
            elif event == "c_call" and function.__self__ is extension:
                native.append(function.__name__)

        job.share()
        sys.setprofile(note)
        model(x).backward(x.detach())
        sys.setprofile(None)
        return ours, [name for name in native if name not in ("kind_of", "dense_sizes", "copy_bias")]

    counts = [count(torch.randn(size, 3, 2, requires_grad=True)) for size in sizes]
    return min(counts, key=lambda calls: len(calls[0]))


@pytest.mark.parametrize("sizes", [[4] * 10, range(5, 15)], ids=["one size", "new sizes"])
def test_it_is_one_native_call_each_way_and_few_of_pythons(job, sizes):
    layer, x = randomise(syncbn.SyncBatchNorm(3, scope="global")), unequal_batches(job, (3, 2))[job.rank].x
    check_step(job, layer, unequal_batches(job, (3, 2)))
    with syncbn.masked(layer, x[:, 0] > -9):  # which leaves no trace
        layer(x)
    ours, native = calls_of_a_step(job, layer, sizes)
    assert native == ["forward", "backward"]
    assert len(ours) <= 30, ours


def test_a_fused_step_makes_few_calls(job):
    layer = randomise(syncbn.SyncBatchNorm(3, scope="global"))
    model = syncbn.fuse(torch.nn.Sequential(layer, torch.nn.SiLU()))
    check_step(job, layer, unequal_batches(job, (3, 2)), activation=model[1], call=model)
    ours, native = calls_of_a_step(job, model, [4] * 10)
    assert native == ["forward", "differs", "normalize", "backward"]
    assert len(ours) <= 68, ours


@pytest.mark.parametrize("late_in", ["forward", "backward"])
def test_a_long_wait_is_taken_up_by_python_in_the_same_round(job, late_in):
    layer = set_up(job)

    def dawdle(*_):
        time.sleep(0.3 * job.rank)

    def call(x):
        y = layer(x)
        y.register_hook(dawdle if late_in == "backward" else lambda dy: None)
        return y

    if late_in == "forward":
        layer.register_forward_pre_hook(dawdle)
    for seed in range(2):
        check_step(job, layer, unequal_batches(job, seed=seed), call=call)


@pytest.mark.parametrize("width", [4083, 4084, 9000])
def test_messages_that_fill_a_slot_or_take_several(job, width):
    set_up(job, width)


def test_a_doubt_is_a_warning_and_the_step_goes_on(job):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        if job.rank:  # noqa: SIM108
            layer = SyncBatchNorm(3, scope="global")
        else:
            layer = SyncBatchNorm(num_features=3, scope="global")  # the same, but built on another line
        for seed in range(2):
            check_step(job, layer, unequal_batches(job, seed=seed))
    assert sum("(forward) on rank 0 was pooled with" in str(warning.message) for warning in caught) == 1


@pytest.mark.disposable
def test_an_interrupt_on_the_way_back_to_python_leaves_the_group(job):
    layer = set_up(job)
    x, before = unequal_batches(job)[job.rank].x, snapshot(layer)
    if job.rank == 0:
        with mock.patch.object(Envelope, "exchange", side_effect=KeyboardInterrupt), pytest.raises(KeyboardInterrupt):
            layer(x)
        assert layer._syncbn.group(job.device).is_broken
        assert_unchanged(layer, before)
    job.share()
    with pytest.raises(SyncError, match="out of step" if job.rank == 0 else "rank 0 died, exited or gave up"):
        for _ in range(2):  # its message for the first had been posted
            layer(x)


def test_one_plan_serves_all_sizes():
    def live_plans():
        gc.collect()
        return sum(type(thing) is Plan for thing in gc.get_objects())

    layer, before = SyncBatchNorm(3), live_plans()
    for length in range(2, 300):
        x = torch.randn(2 + length % 5, 3, length)
        assert_close(layer(x), torch.nn.functional.batch_norm(x, None, None, training=True), 2e-5)
    assert live_plans() - before == 1
    for step in range(100):
        layer.eps = 1e-5 + step * 1e-7
        layer(x)
    assert live_plans() - before <= 32


@pytest.mark.parametrize("change", [lambda t: t.mT.contiguous().mT if t.dim() > 1 else t, torch.Tensor.double])
def test_a_saved_tensor_hook_may_change_strides_and_dtypes(change):
    layer, x, dy = randomise(SyncBatchNorm(3, activation="relu")), torch.randn(4, 3, 5), torch.randn(4, 3, 5)
    leaves = [x.requires_grad_(), *layer.parameters()]
    expected = torch.autograd.grad(layer(x), leaves, dy)
    with torch.autograd.graph.saved_tensors_hooks(change, lambda saved: saved):
        y = layer(x)
    for actual, wanted in zip(torch.autograd.grad(y, leaves, dy), expected):
        assert torch.equal(actual, wanted)


@pytest.mark.parametrize("norm", [torch.nn.BatchNorm1d, SyncBatchNorm])
def test_the_bias_may_change_before_backward_but_not_the_weight(norm):
    layer, x, dy = randomise(norm(3)), torch.randn(4, 3, requires_grad=True), torch.randn(4, 3)
    y, leaves = layer(x), [x, *layer.parameters()]
    expected = torch.autograd.grad(y, leaves, dy, retain_graph=True)
    layer.bias.detach().add_(1)
    assert all(map(torch.equal, torch.autograd.grad(y, leaves, dy, retain_graph=True), expected))
    layer.weight.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.backward(dy)
