"""Beside the runtime's DistributedOptimizer, whose own collectives are in flight during backward."""

import copy

import pytest
import torch
from torch import nn

from tests.rig.oracle import assert_close, make_batch


class Branching(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Tanh())
        self.branch = nn.Linear(4, 4)
        self.head = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 1))
        self.never_used = nn.Linear(2, 2)

    def forward(self, inputs, branches):
        parts = self.stem(torch.cat(inputs)).split([len(x) for x in inputs])
        return self.head(torch.cat([self.branch(part) if taken else part for part, taken in zip(parts, branches)]))


@pytest.mark.layout("2+2")
@pytest.mark.parametrize("scope", ["global", "node"])
def test_twenty_steps_with_parameters_that_some_ranks_leave_unused(job, scope):
    single = Branching().double()
    model = job.api.convert(copy.deepcopy(single), scope=scope)
    single_optimizer = torch.optim.SGD(single.parameters(), lr=0.05)
    model, optimizer = job.driver.distribute(model, torch.optim.SGD(model.parameters(), lr=0.05))
    labels = job.nodes if scope == "node" else [0] * job.size
    groups = [[rank for rank in job.everyone if labels[rank] == label] for label in set(labels)]
    for step in range(20):
        inputs = [make_batch(rank, (2 + (rank + step) % 3, 3), torch.float64, seed=step).x for rank in job.everyone]
        branches = [(rank + step) % 3 == 0 for rank in job.everyone]
        total = sum(map(len, inputs))

        model.zero_grad(set_to_none=False)  # BytePS cannot send a missing gradient
        ((model([inputs[job.rank]], [branches[job.rank]]) - 1).square().sum() * job.size / total).backward()
        optimizer.step()
        job.share()  # BytePS's optimizer reuses its names, and a node that runs ahead can overwrite a gradient

        single_optimizer.zero_grad()
        for group in groups:
            outputs = single([inputs[rank] for rank in group], [branches[rank] for rank in group])
            ((outputs - 1).square().sum() / total).backward()
        single_optimizer.step()
    for (name, expected), actual in zip(single.named_parameters(), model.parameters()):
        assert_close(actual, expected, 1e-10, name)
