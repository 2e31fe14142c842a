"""What the contract checks with float64 layers, here in the dtypes that the device has."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from syncbn_adapters._sync import transport as _transport
from tests.contract.test_exactness import channels_last, check_the_weight_gradient
from tests.rig.gather import check_gathered_gradient
from tests.rig.oracle import (
    ACTIVATIONS,
    TOLERANCE,
    assert_close,
    check_step,
    exact,
    joined_norm,
    make_batch,
    randomise,
    unequal_batches,
    widened,
)

DRIVERS = [f"tests.custom_device.{name}_driver" for name in ("carried", "staged", "backend")]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]
pytestmark = pytest.mark.sweep("transport")


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_a_mask_a_residual_and_a_relu_in_training_and_eval(job, dtype):
    layer = randomise(job.layer(activation="relu"))
    batches = unequal_batches(job, dtype=dtype, masked=True, residual=True)
    batches[0].mask.fill_(False)
    y, _ = check_step(job, layer, batches, relu=True, arrange=channels_last)
    assert y.is_contiguous(memory_format=torch.channels_last)

    x, _, mask, residual = batches[job.rank]
    y = layer.eval()(x.to(job.device), mask=mask.to(job.device), residual=residual.to(job.device))
    vectors = map(exact, (layer.running_mean, layer.running_var, layer.weight, layer.bias))
    expected = nn.functional.batch_norm(exact(x), *vectors).where(mask.unsqueeze(1), 0)
    assert y.dtype == dtype
    assert_close(y, (expected + residual).relu(), TOLERANCE[dtype], "the eval output")


def test_each_activation(job):
    for activation in ACTIVATIONS:
        layer = widened(job.layer(activation=activation))
        check_step(job, layer, unequal_batches(job, masked=True, residual=True), activation=activation)


def test_statistics_are_bit_identical_on_all_ranks(job):
    layer = job.layer(17)
    check_step(job, layer, unequal_batches(job, (17, 5)))
    mine = exact(torch.stack([layer.running_mean, layer.running_var]))
    assert all(torch.equal(theirs, mine) for theirs in job.share(mine))


def test_the_users_own_process_group(job):
    groups = {ranks: dist.new_group(list(ranks)) for ranks in [(0, 3), (1, 2)]}
    mine = next(ranks for ranks in groups if job.rank in ranks)
    check_step(job, randomise(job.layer(process_group=groups[mine])), unequal_batches(job), mine)


def test_a_large_group_with_or_without_an_allreduce(job):
    job.forget_groups()
    with mock.patch.object(_transport, "ALLREDUCE_ABOVE", 1):
        check_step(job, randomise(job.layer()), unequal_batches(job))


def test_a_gradient_penalty(job):
    layer, batches = randomise(job.layer()), unequal_batches(job, masked=True)

    def penalise(inputs, outputs, upstream):
        loss = sum((y.square() * dy).sum() for y, dy in zip(outputs, upstream))
        sum(slope.square().sum() for slope in torch.autograd.grad(loss, inputs, create_graph=True)).backward()

    x, dy, mask = (part.to(job.device, copy=True) for part in batches[job.rank][:3])
    penalise([x.requires_grad_()], [layer(x, mask=mask)], [dy])

    inputs = [exact(batch.x).requires_grad_() for batch in batches]
    weights, biases = ([exact(vector).requires_grad_() for _ in batches] for vector in (layer.weight, layer.bias))
    penalise(inputs, joined_norm(inputs, [batch.mask for batch in batches], weights, biases), [b.dy for b in batches])
    for ours, theirs in ((x, inputs), (layer.weight, weights)):
        assert_close(ours.grad, theirs[job.rank].grad, 10 * TOLERANCE[torch.float32])


@pytest.mark.parametrize("scope", ["global", "node"])
@pytest.mark.parametrize("on_device", [True, False], ids=["device", "cpu"])
def test_allgather_is_exact(job, scope, on_device):
    def tensors(rank):
        values = make_batch(rank, (3, 4)).x
        values[0, :2] = torch.tensor([-0.0, float("inf")])
        return values, values.bfloat16().t(), values > 0, values[1, 1], values[:0], torch.tensor([2**62 + rank])

    job.forget_groups()  # so that these tensors are the set-up's only clue
    group = job.everyone if scope == "global" else job.my_node
    for mine, *theirs in zip(tensors(job.rank), *map(tensors, group)):
        mine = mine.to(job.device) if on_device else mine
        gathered = job.api.allgather(mine, scope=scope)
        assert gathered.dtype == mine.dtype and gathered.device == mine.device
        assert torch.equal(gathered.cpu(), torch.stack(theirs))
        assert torch.equal(gathered.cpu().double().signbit(), torch.stack(theirs).double().signbit())


def test_allgather_carries_a_gradient(job):
    check_gathered_gradient(job, (3, 5), torch.float32)


def test_a_converted_model_trains_as_one_process_on_the_joined_batch(job):
    single = nn.Sequential(
        nn.Linear(3, 4, bias=False), nn.BatchNorm1d(4), nn.ReLU(inplace=True), nn.BatchNorm1d(4, momentum=None)
    )
    model = job.api.convert(copy.deepcopy(single).to(job.device), scope="global")
    single.double()
    for step in range(5):
        inputs = [batch.x for batch in unequal_batches(job, (3,), seed=step)]
        x, joined = inputs[job.rank].to(job.device), torch.cat(inputs).double()
        ours = torch.autograd.grad((model(x) - x[:, :1]).square().sum(), list(model.parameters()))
        theirs = torch.autograd.grad((single(joined) - joined[:, :1]).square().sum(), list(single.parameters()))
        with torch.no_grad():
            for parameter, share in zip(model.parameters(), ours):
                parameter -= 0.002 * job.api.allgather(share, scope="global").sum(0)
            for parameter, gradient in zip(single.parameters(), theirs):
                parameter -= 0.002 * gradient
    state = job.api.revert(model).state_dict()
    for name, expected in single.state_dict().items():
        assert_close(state[name], expected, TOLERANCE[torch.float32], name)


def test_the_weight_gradient_of_four_million_values_a_channel(job):
    check_the_weight_gradient(job)
