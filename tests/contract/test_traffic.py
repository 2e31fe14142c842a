"""Promises 4 and 6: what is sent, when nothing is, and what backward keeps."""

import pytest
import torch

from tests.rig.oracle import TOLERANCE, assert_close, check_step, exact, make_batch, randomise, unequal_batches

pytestmark = pytest.mark.sweep("transport")


def test_one_message_each_way_and_of_one_size(job):
    with job.traffic() as sent:
        check_step(job, job.layer(), unequal_batches(job))
    assert len(sent) == 2 and sent[0] == sent[1]


def test_backward_sends_nothing_when_the_input_needs_no_gradient(job):
    layer, batches = randomise(job.layer()), unequal_batches(job)
    x, dy = (tensor.to(job.device) for tensor in batches[job.rank][:2])
    with job.traffic() as sent:
        layer(x).backward(dy)
    assert len(sent) == 1
    (expected,) = torch.autograd.grad(layer(x.requires_grad_()), layer.weight, dy)
    assert_close(layer.weight.grad, expected, TOLERANCE[torch.float32])


@pytest.mark.parametrize("tracked", [True, False])
def test_one_rank_may_evaluate_alone(job, tracked):
    layer = randomise(job.layer(track_running_stats=tracked)).eval()
    if job.rank == 0:
        x = make_batch(0, (4, 3, 5)).x
        vectors = map(exact, (layer.running_mean, layer.running_var, layer.weight, layer.bias))
        with job.traffic() as sent:
            y = layer(x.to(job.device).requires_grad_())
            y.sum().backward()
        assert not sent
        assert_close(y, torch.nn.functional.batch_norm(exact(x), *vectors, not tracked), TOLERANCE[torch.float32])
    check_step(job, layer.train(), unequal_batches(job))


def test_one_rank_may_trace_alone_in_train_mode(job):
    layer = job.layer()
    if job.rank == 0:
        x = make_batch(0, (4, 3, 5)).x
        with job.traffic() as sent:
            y = torch.jit.trace(layer, x.to(job.device), check_trace=False)(x.to(job.device))
        assert not sent
        assert_close(y, torch.nn.functional.batch_norm(exact(x), None, None, training=True), TOLERANCE[torch.float32])
    check_step(job, layer, unequal_batches(job))


def test_one_rank_may_train_alone_inside_unsynced(job):
    layer, batches = randomise(job.layer()), unequal_batches(job)

    def forward_only_inside(x):
        with job.api.unsynced():
            return layer(x)

    if job.rank == 1:
        with job.traffic() as sent:
            check_step(job, layer, batches, [1], call=forward_only_inside)
        assert not sent
    check_step(job, layer, batches)


def test_a_group_of_one_sends_nothing(job):
    with job.traffic() as sent:
        check_step(job, job.layer(scope=1), unequal_batches(job), [job.rank])
    assert not sent


def test_training_mode_under_no_grad_and_inference_mode(job):
    for mode in (torch.no_grad, torch.inference_mode):
        layer, twin, batches = job.layer(), job.layer(), unequal_batches(job)
        expected, _ = check_step(job, twin, batches)
        with mode():
            y = layer(batches[job.rank].x.to(job.device))
        assert torch.equal(y, expected) and torch.equal(layer.running_var, twin.running_var)
        check_step(job, layer, batches)
