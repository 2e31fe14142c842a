"""A training step is one graph: nothing falls back to the CPU, reaches the host or compiles again."""

import copy

import pytest
import torch
import torch_xla
import torch_xla.core.xla_model as xm
import torch_xla.debug.metrics as metrics
from torch import nn

from syncbn_adapters import xla
from tests.rig.oracle import assert_close, joined_norm, make_batch

WARM_UP, STEPS = 2, 6


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv1d(3, 4, 1, bias=False), nn.BatchNorm1d(4), nn.Tanh())
        self.masked = xla.SyncBatchNorm(4, momentum=None, activation="relu")
        self.last = nn.BatchNorm1d(4)

    def forward(self, x, mask):
        hidden = self.stem(x)
        return self.last(self.masked(hidden, mask=mask, residual=hidden))


def reference_forward(network, x, mask):
    """The same network on a joined batch, without the product."""
    hidden, masked = network.stem(x), network.masked
    masked.num_batches_tracked += 1
    vectors = [masked.weight[None]], [masked.bias[None]], masked.running_mean, masked.running_var
    (normalised,) = joined_norm([hidden], [mask], *vectors, 1 / masked.num_batches_tracked.item())
    return network.last((normalised + hidden).relu())


def data(rank, step):
    x, _, _, target = make_batch(rank, (3, 3, 6), seed=step, residual=True)
    return x, make_batch(rank, x.shape, seed=step, masked=True).mask, target[:, :1]


def count(metric):
    return (metrics.metric_data(metric) or [0])[0]


def test_training_matches_the_joined_batch_and_stays_in_one_graph(replica):
    start = replica.share(Network() if replica.rank == 0 else None)[0]
    network = xla.convert(copy.deepcopy(start).to(replica.device), scope="global")
    optimizer = torch.optim.SGD(network.parameters(), lr=0.1)
    for step in range(STEPS):
        if step == WARM_UP:
            xm.wait_device_ops()
            replica.share()
            if replica.rank == 0:
                metrics.clear_all()
            replica.share()
        x, mask, target = (tensor.to(replica.device) for tensor in data(replica.rank, step))
        optimizer.zero_grad()
        (network(x, mask) - target).square().mean().backward()
        xm.optimizer_step(optimizer)
        replica.end_step_in_turn()
    xm.wait_device_ops()
    replica.share()
    assert metrics.executed_fallback_ops() == []
    assert count("TransferFromDeviceTime") == 0
    assert count("CompileTime") == 0
    assert count("ExecuteTime") == (STEPS - WARM_UP) * replica.size
    replica.share()

    single = copy.deepcopy(start).double()
    optimizer = torch.optim.SGD(single.parameters(), lr=0.1)
    for step in range(STEPS):
        x, mask, target = map(torch.cat, zip(*(data(rank, step) for rank in replica.everyone)))
        optimizer.zero_grad()
        (reference_forward(single, x.double(), mask) - target).square().mean().backward()
        optimizer.step()
    state = xla.revert(network).state_dict()
    for name, expected in single.state_dict().items():
        assert_close(state[name], expected, 2e-5, name)


@pytest.mark.filterwarnings("ignore:xla has no channel")
@pytest.mark.parametrize("names", ["aaaa", "aabb", "abbb"])
def test_set_up_reads_the_host_once_and_a_step_gathers_twice(replica, names):
    layer = replica.layer(scope="node", variables={"SYNCBN_NODE": f"graph {names} {names[replica.rank]}"})
    x, dy = (tensor.to(replica.device) for tensor in make_batch(replica.rank, (2, 3, 4))[:2])
    if replica.rank == 0:
        metrics.clear_all()
    replica.share()
    layer(x.requires_grad_()).backward(dy)
    replica.share()
    assert count("TransferFromDeviceTime") == replica.size
    assert metrics.executed_fallback_ops() == []
    graph = torch_xla._XLAC._get_xla_tensors_hlo([x.grad, layer.weight.grad, layer.running_var])
    assert graph.count(" all-gather(") == 2 and " all-reduce(" not in graph
