"""Whole models under the runtime's own gradient averaging, and derivatives of the gradient."""

import copy

import pytest
import torch
from torch import nn

from tests.rig.oracle import assert_close, exact, joined_norm, make_batch, randomise, unequal_batches


def small_cnn():
    return nn.Sequential(
        nn.Conv2d(2, 4, 3),
        nn.BatchNorm2d(4),
        nn.ReLU(inplace=True),
        nn.Conv2d(4, 4, 3),
        nn.BatchNorm2d(4, momentum=None),
        nn.Flatten(),
        nn.Linear(16, 6),
        nn.BatchNorm1d(6),
        nn.Tanh(),
    ).double()


@pytest.mark.sweep("kernels", "transport")
def test_twenty_steps_match_one_process_on_the_joined_batch(job):
    single = small_cnn()
    model = job.api.convert(copy.deepcopy(single).to(job.device), scope="global")
    single_optimizer = torch.optim.SGD(single.parameters(), lr=0.02, momentum=0.9)
    wrapped, optimizer = job.driver.distribute(model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9))
    for step in range(20):
        inputs = [
            make_batch(rank, (1 + (rank + step) % 3, 2, 6, 6), torch.float64, seed=step).x for rank in job.everyone
        ]
        targets = [x[:, 0, 0].sin() for x in inputs]
        total = sum(map(len, inputs))
        optimizer.zero_grad()
        errors = wrapped(inputs[job.rank].to(job.device)) - targets[job.rank].to(job.device)
        (errors.square().sum() * job.size / total).backward()  # the runtime averages over ranks
        optimizer.step()
        single_optimizer.zero_grad()
        ((single(torch.cat(inputs)) - torch.cat(targets)).square().sum() / total).backward()
        single_optimizer.step()
    for name, expected in single.state_dict().items():
        assert_close(model.state_dict()[name], expected, 1e-10, name)


@pytest.mark.sweep("kernels", "transport")
@pytest.mark.parametrize("extras", [False, True], ids=["plain", "mask, relu and an empty rank"])
def test_a_gradient_penalty(job, extras):
    layer = randomise(job.layer(dtype=torch.float64, activation="relu" if extras else None))
    batches = unequal_batches(job, dtype=torch.float64, masked=extras)
    if extras:
        batches[0] = make_batch(0, (0, 3, 4, 5), torch.float64, masked=True)

    def penalise(inputs, outputs, upstream, weights):
        loss = sum((y.square() * dy).sum() for y, dy in zip(outputs, upstream))
        slopes = torch.autograd.grad(loss, [*inputs, *weights], create_graph=True)
        sum(slope.square().sum() for slope in slopes).backward()

    x, dy, mask, _ = (None if part is None else part.to(job.device, copy=True) for part in batches[job.rank])
    penalise([x.requires_grad_()], [layer(x, mask=mask)], [dy], [layer.weight])

    inputs = [exact(batch.x).requires_grad_() for batch in batches]
    weights, biases = ([exact(vector).requires_grad_() for _ in batches] for vector in (layer.weight, layer.bias))
    outputs = joined_norm(inputs, [batch.mask for batch in batches], weights, biases)
    penalise(inputs, [y.relu() if extras else y for y in outputs], [batch.dy for batch in batches], weights)
    for ours, theirs in ((x, inputs), (layer.weight, weights), (layer.bias, biases)):
        assert_close(ours.grad, theirs[job.rank].grad, 1e-11)
