"""Faults that every runtime reports by name on every rank, leaving the buffers alone and the job able to go on."""

import copy
import functools
import warnings

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from syncbn_core import SyncError
from tests.rig.oracle import assert_unchanged, check_step, make_batch, snapshot, unequal_batches

pytestmark = pytest.mark.sweep("transport")


def batch(job, width=3, requires_grad=True):
    return make_batch(job.rank, (2, width, 4)).x.to(job.device).requires_grad_(requires_grad)


def assert_fault(job, modules, action, *fragments):
    before = [snapshot(module) for module in modules]
    with pytest.raises(SyncError) as caught:
        action()
    for fragment in fragments:
        assert fragment in str(caught.value), str(caught.value)
    assert len(set(job.share(str(caught.value)))) == 1
    for module, state in zip(modules, before):
        assert_unchanged(module, state)
    check_step(job, job.layer(), unequal_batches(job))


def test_different_layers_of_one_width(job):
    head, neck = job.layer(name="head.bn"), job.layer(name="neck.bn")
    layer = head if job.rank == 0 else neck
    expected = "layer 'head.bn' (forward) on rank 0 met layer 'neck.bn' (forward) on rank"
    assert_fault(
        job, [head, neck], lambda: layer(batch(job)), expected, "unsynced()", "absent()", "layerdrop", "process_group="
    )


def test_a_long_name_that_only_one_rank_knows(job):
    layer = job.layer(name=f"rank{job.rank == 0}." + "encoder.stages." * 5 + "norm")
    with pytest.raises(SyncError, match=r"'\.\.\..*encoder\.stages\.norm'"):
        layer(batch(job))


def test_different_widths_under_debug(job):
    job.set(SYNCBN_DEBUG="1")
    width = 3 if job.rank == 0 else 700
    layer = job.layer(width, name=f"bn{width}")
    fragments = "'bn3' (forward) with 3 channels on rank 0", "'bn700' (forward) with 700 channels"
    assert_fault(job, [layer], lambda: layer(batch(job, width)), *fragments)


def test_a_skipped_backward(job):
    layer = job.layer(name="bn")
    y = layer(batch(job))
    action = (lambda: layer(batch(job))) if job.rank == 0 else y.sum().backward
    assert_fault(job, [layer], action, "'bn' (forward) on rank 0 met layer 'bn' (backward)", "skips a backward")


def test_disagreement_on_requires_grad(job):
    layer = job.layer(name="bn")
    x = batch(job, requires_grad=job.rank == 0)
    assert_fault(job, [layer], lambda: layer(x), "input requires grad on rank 0", "does not require grad")


@pytest.mark.parametrize("name", [None, "bn1"], ids=["unnamed", "one name in two models"])
def test_layers_that_only_their_first_use_tells_apart(job, name):
    first, second = (job.layer(name=name) for _ in range(2))
    second(first(batch(job)))
    layer = first if job.rank == 0 else second
    assert_fault(job, [first, second], lambda: layer(batch(job)), "in order of first use", "different layers")


def test_unnamed_layers_from_different_lines_get_a_warning_at_first_use(job):
    job.forget_groups()  # each warns only once
    first = job.api.SyncBatchNorm(3, scope="global")
    second = job.api.SyncBatchNorm(3, scope="global")
    job.layer()(batch(job))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        (first if job.rank == 0 else second).to(job.device)(batch(job))
    assert any("was pooled with the unnamed layer built at test_faults.py:" in str(w.message) for w in caught)


def test_a_rank_may_build_extra_layers_and_copies(job):
    extras = [job.layer() for _ in range(3 * job.rank)]
    layer = job.layer()
    if job.rank == 0:
        extras.append(copy.deepcopy(layer).eval())
        extras[-1](batch(job))
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*pooled.*")
        for seed in range(2):
            check_step(job, layer, unequal_batches(job, seed=seed))


def test_a_rank_whose_input_has_no_channels(job):
    job.set(SYNCBN_DEBUG="1")  # Gloo aborts on another width
    layer = job.layer(affine=False, track_running_stats=False, name="any width")
    assert layer(batch(job)[:, :0]).shape[1] == 0
    assert_fault(job, [layer], lambda: layer(batch(job)[:, : 3 * bool(job.rank)]), "layer 'any width' (forward) with")


def test_allgathers_of_different_shapes(job):
    tensor = torch.zeros((2, 3) if job.rank == 0 else (3, 2))
    fragment = "allgather of float32[2, 3] on rank 0 met allgather of float32[3, 2]"
    assert_fault(job, [], lambda: job.api.allgather(tensor, scope="global"), fragment)


@pytest.mark.sweep()
@pytest.mark.parametrize(
    ("variable", "value"),
    [
        ("BYTEPS_SYNC_BN_GLOBAL", "1"),
        ("BYTEPS_SKIP_SYNC_BN", "1"),
        ("SYNCBN_TRANSPORT", "runtime"),
        ("SYNCBN_KERNELS", "aten"),
        ("SYNCBN_DEBUG", "1"),
    ],
)
def test_ranks_that_disagree_on_a_variable(job, variable, value):
    job.forget_groups()
    with pytest.MonkeyPatch.context() as patch:
        if job.rank == 1:
            patch.setenv(variable, value)
        layer = job.layer(scope=None)
    assert_fault(job, [layer], lambda: layer(batch(job)), f"disagree on {variable}", f"{value} on rank 1")


@pytest.mark.sweep()
def test_ranks_that_disagree_on_the_scope(job):
    job.forget_groups()
    layer = job.layer(scope="node" if job.rank else "global")
    assert_fault(job, [layer], lambda: layer(batch(job)), "disagree on scope", "global on rank 0")


@pytest.mark.sweep()
def test_bad_input_raises_before_anything_is_sent(job):
    layer = job.layer()
    before = snapshot(layer)
    if job.rank == 0:
        with job.traffic() as sent:
            with pytest.raises(ValueError, match="num_features=4"):
                layer(batch(job, 4))
            with pytest.raises(TypeError, match=r"torch\.int64"):
                layer(batch(job).long())
            with pytest.raises(ValueError, match=f"scope=3 does not divide the job's {job.size} ranks"):
                job.layer(scope=3)
        assert not sent
    assert_unchanged(layer, before)
    check_step(job, layer, unequal_batches(job))


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["no checkpoint", "non-reentrant", "reentrant"])
def test_backward_passes_of_different_calls_of_one_layer(job, reentrant):
    layer = job.layer(name="bn")
    call = layer if reentrant is None else functools.partial(checkpoint, layer, use_reentrant=reentrant)
    first, second = call(batch(job)), call(batch(job))
    fragments = "of the call 1 before its latest on rank 0", "of its latest call on rank", "different calls"
    assert_fault(job, [layer], (first if job.rank == 0 else second).sum().backward, *fragments)


def test_calls_stay_apart_when_forward_and_backward_passes_alternate(job):
    layer, pending = job.layer(name="bn"), []
    for step in range(5):  # as in a pipeline's schedule
        pending.append(layer(batch(job)))
        if step >= 2:
            pending.pop(0).sum().backward()
    assert_fault(job, [layer], pending[job.rank == 0].sum().backward, "different calls")
