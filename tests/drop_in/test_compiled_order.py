"""Each rank compiles for its own sizes, yet all make the same exchanges in the same order."""

import copy
import gc
import weakref

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from syncbn_core import SyncError
from tests.drop_in.random_networks import check_towers
from tests.rig.oracle import assert_close, check_step, make_batch, randomise, unequal_batches

pytestmark = [pytest.mark.layout("2"), pytest.mark.compiles, pytest.mark.layer_only]


def compiled(function, backend="inductor"):
    torch._dynamo.reset()
    return torch.compile(function, fullgraph=True, backend=backend)


class Siamese(nn.Module):
    def __init__(self):
        super().__init__()
        self.tower = nn.Sequential(
            nn.Linear(16, 64), nn.BatchNorm1d(64), nn.ReLU(), nn.Linear(64, 8), nn.BatchNorm1d(8)
        )

    def forward(self, first, second):
        return self.tower(first), self.tower(second)


@pytest.mark.parametrize("compiling", [[0, 1], [1]], ids=["all ranks", "one rank"])
def test_a_siamese_net_whose_larger_input_differs_by_rank(job, compiling):
    plain = Siamese().double()
    model = job.api.convert(copy.deepcopy(plain).to(job.device), scope="global")
    run = compiled(model) if job.rank in compiling else model
    check_towers(job, plain, model, run, [(100, 90), (90, 100)], [False, False], width=16)


def test_an_empty_rank_keeps_a_backward_exchange_whose_result_it_does_not_need(job):
    plain = nn.Sequential(nn.Embedding(9, 4), nn.BatchNorm1d(4, affine=False), nn.Linear(4, 2)).double()
    model = job.api.convert(copy.deepcopy(plain).to(job.device), scope="global")
    tokens, dy = torch.arange(6), torch.randn(6, 2, dtype=torch.float64)
    rows = 0 if job.rank else 6
    with job.traffic() as sent:
        compiled(model)(tokens[:rows].to(job.device)).backward(dy[:rows].to(job.device))
        assert job.share(len(sent)) == [2, 2]
    plain(tokens).backward(dy)
    assert_close(sum(job.share(model[0].weight.grad.cpu())), plain[0].weight.grad, 1e-10)


@pytest.mark.parametrize("backend", ["inductor", "aot_eager"])
def test_two_calls_of_a_checkpointed_graph_before_their_backward_passes(job, backend):
    layer, twin = randomise(job.layer()), randomise(job.layer())
    run = compiled(lambda x: checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False), backend)
    batches = [unequal_batches(job, seed=seed)[job.rank] for seed in range(2)]
    inputs, upstream = ([batch[field].to(job.device).requires_grad_() for batch in batches] for field in (0, 1))
    with job.traffic() as sent:
        gradients = torch.autograd.grad([run(x) for x in inputs], inputs, upstream)
    assert len(sent) == 4  # the graph keeps the statistics
    for x, dy, gradient in zip(inputs, upstream, gradients):
        assert_close(gradient, torch.autograd.grad(twin(x).sin(), x, dy)[0], 2e-5)
    assert_close(layer.running_var, twin.running_var, 2e-5)


def test_backward_passes_in_different_orders_are_named(job):
    job.set(SYNCBN_DEBUG="1")  # so that a GPU too reports at once
    run = compiled(job.layer(name="bn"), "aot_eager")
    outputs = [run(make_batch(job.rank, (2, 3), seed=seed).x.to(job.device).requires_grad_()) for seed in range(2)]
    with pytest.raises(SyncError, match="different calls of one layer"):
        outputs[job.rank].sum().backward()


def test_a_compiled_layer_lasts_as_long_as_its_graph_needs_it(job):
    layer, batches = randomise(job.layer()), unequal_batches(job)
    _, expected = check_step(job, randomise(job.layer()), batches)
    x = batches[job.rank].x.to(job.device).requires_grad_()
    y, state = compiled(layer, "eager")(x), weakref.ref(layer._syncbn)
    del layer
    gc.collect()
    y.backward(batches[job.rank].dy.to(job.device))
    assert_close(x.grad, expected, 2e-5)
    del y
    gc.collect()
    assert state() is None
