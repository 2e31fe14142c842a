"""A checkpoint's recomputation repeats its own forward, and the buffers move once."""

import contextlib
import functools
from unittest import mock

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from syncbn_adapters._torch.call import checkpoints
from syncbn_adapters._torch.common import compat
from syncbn_core import SyncError
from tests.rig.oracle import assert_close, check_step, randomise, unequal_batches

pytestmark = pytest.mark.layer_only


class Recompute(torch.autograd.Function):
    """How other libraries build their wrappers."""

    @staticmethod
    def forward(ctx, function, x):
        ctx.function = function
        ctx.save_for_backward(x)
        return function(x)

    @staticmethod
    def backward(ctx, dy):
        x = ctx.saved_tensors[0].detach().requires_grad_()
        with torch.enable_grad():
            ctx.function(x).backward(dy)
        return None, x.grad


class OpaqueRecompute(Recompute):
    """Its forward has no context, so nothing ties a call there to its recomputation."""

    @staticmethod
    def forward(function, x):
        return function(x)

    @staticmethod
    def setup_context(ctx, inputs, output):
        ctx.function = inputs[0]
        ctx.save_for_backward(inputs[1])


def nested(outer, inner):
    return lambda function, x: outer(lambda x: inner(function, x.sin()).cos(), x)


def unwrapped(function, x):
    return function(x)


NON_REENTRANT, REENTRANT = (functools.partial(checkpoint, use_reentrant=mode) for mode in (False, True))
WRAPPERS = {"non-reentrant": NON_REENTRANT, "reentrant": REENTRANT, "another library's": Recompute.apply}
every_wrapper = pytest.mark.parametrize("wrapper", WRAPPERS)


class Program:
    """Calls of one layer through one wrapper."""

    def __init__(self, job, wrap):
        self.job, self.wrap = job, wrap
        self.layer = randomise(job.layer(name="bn", momentum=None, dtype=torch.float64))
        self.inputs = []

    def block(self, x):
        return self.layer(x).sin()  # the sine's gradient needs the recomputed output

    def forward(self, synced=True, function=None):
        """Returns the backward pass."""
        x, dy, _, _ = unequal_batches(self.job, dtype=torch.float64, seed=len(self.inputs))[self.job.rank]
        self.inputs.append(x.to(self.job.device).requires_grad_())
        with contextlib.nullcontext() if synced else self.job.api.unsynced():
            y = self.wrap(function or self.block, self.inputs[-1])
        return functools.partial(y.backward, dy.to(self.job.device))


def assert_as_without_checkpoints(job, wrap, script, plain=unwrapped):
    ours, theirs = Program(job, wrap), Program(job, plain)
    with job.traffic() as sent:
        script(ours)
    with job.traffic() as sent_without:
        script(theirs)
    assert len(sent) > len(sent_without) > 0, "no recomputation synchronised"
    for x, right in zip(ours.inputs, theirs.inputs):
        if right.grad is not None:
            assert_close(x.grad, right.grad, 1e-11, "the input gradient")
    assert_close(ours.layer.weight.grad, theirs.layer.weight.grad, 1e-11, "the weight gradient")
    for name, buffer in theirs.layer.named_buffers():
        assert_close(ours.layer.get_buffer(name), buffer, 1e-12, name)
    check_step(job, ours.layer, unequal_batches(job, dtype=torch.float64))


@every_wrapper
def test_an_unsynced_call_between_two_backward_passes(job, wrapper):
    def script(program):
        first, second = program.forward(), program.forward()
        first()
        with torch.no_grad(), job.api.unsynced():
            program.layer(program.inputs[0])
        second()

    assert_as_without_checkpoints(job, WRAPPERS[wrapper], script)


def both_kinds(program):
    for order in (1, -1):
        for backward in [program.forward(synced) for synced in (True, False, True, False)][::order]:
            backward()


@every_wrapper
def test_checkpoints_of_both_kinds_in_any_order(job, wrapper):
    assert_as_without_checkpoints(job, WRAPPERS[wrapper], both_kinds)


@pytest.mark.filterwarnings("ignore:None of the inputs have requires_grad")
@pytest.mark.parametrize("outer", ["non-reentrant", "reentrant"])
@pytest.mark.parametrize("inner", ["non-reentrant", "reentrant"])
def test_nested_checkpoints(job, outer, inner):
    wrap = nested(WRAPPERS[outer], WRAPPERS[inner])
    assert_as_without_checkpoints(job, wrap, both_kinds, nested(unwrapped, unwrapped))


@every_wrapper
def test_unsynced_inside_a_checkpoint_and_around_its_backward_pass(job, wrapper):
    def script(program):
        def mixed(x):
            with job.api.unsynced():
                y = program.block(x)
            y = program.block(y + x)
            with job.api.unsynced():
                return program.block(y + x)

        program.forward(function=mixed)()
        backward = program.forward(function=mixed)
        with job.api.unsynced():
            backward()

    assert_as_without_checkpoints(job, WRAPPERS[wrapper], script)


@pytest.mark.parametrize("wrapper", ["reentrant", "another library's"])
def test_a_wrapper_that_leaves_the_buffers_to_the_recomputation(job, wrapper):
    def script(program):
        def tracked_only_with_gradients(x):
            program.layer.track_running_stats = torch.is_grad_enabled()
            return program.block(x)

        for _ in range(2):
            backward = program.forward(function=tracked_only_with_gradients)
            backward(retain_graph=True)
            backward()

    assert_as_without_checkpoints(job, WRAPPERS[wrapper], script)


def test_a_wrapper_that_shows_nothing_works_while_there_is_no_doubt(job):
    def script(program):
        program.forward(synced=False)()
        for backward in (program.forward(), program.forward()):
            backward()

    assert_as_without_checkpoints(job, OpaqueRecompute.apply, script)
    program = Program(job, OpaqueRecompute.apply)
    backward = program.forward()
    program.forward(synced=False)
    with pytest.raises(SyncError, match=r"layer 'bn' is being recomputed.*inside and outside unsynced\(\)"):
        backward()


def test_a_torch_whose_checkpoints_cannot_be_found_is_an_error(job):
    backward = Program(job, NON_REENTRANT).forward()
    checkpoints.prove_that_torchs_are_found.cache_clear()
    with (
        mock.patch.object(compat, "is_checkpoint_frame", lambda _: False),
        pytest.raises(RuntimeError, match="cannot tell which call a checkpoint of torch"),
    ):
        backward()
    checkpoints.prove_that_torchs_are_found()
