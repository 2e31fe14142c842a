"""Tools that trace or transform a model that is still converted: each works, or says why not."""

import copy
import pickle

import pytest
import torch
from torch import fx, nn
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from syncbn_adapters.torch_distributed import SyncBatchNorm, convert
from tests.drop_in.models import Block, CallsFunctional, check_against_one_process
from tests.rig.oracle import assert_close, assert_unchanged, check_step, randomise, snapshot, unequal_batches


class Passes(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x, mask, residual):
        return self.layer(x, mask=mask, residual=residual)


@pytest.mark.layout("2")
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, CallsFunctional])
def test_an_fx_graph_still_synchronises(job, norm):
    check_against_one_process(job, Block(norm), wrap=fx.symbolic_trace)


@pytest.mark.layout("2")
def test_an_fx_graph_passes_mask_and_residual_and_pickles(job):
    graph = pickle.loads(pickle.dumps(fx.symbolic_trace(Passes(randomise(job.layer())))))
    check_step(job, graph.layer, unequal_batches(job, masked=True, residual=True), call=graph)


def test_fx_refuses_what_it_would_get_wrong():
    model = convert(Block())
    with pytest.raises(TypeError, match=r"put it in an nn\.Sequential"):
        fx.symbolic_trace(SyncBatchNorm(3))
    model.bn.register_forward_hook(lambda layer, inputs, output: 2 * output)
    with pytest.raises(TypeError, match="hooks of layer 'bn', which would then run twice"):
        fx.symbolic_trace(model)


def test_make_fx_records_the_maths_and_not_just_the_allocations():
    plain, x = Block(), torch.randn(4, 3, 5, 5)
    graph = make_fx(convert(copy.deepcopy(plain)))(torch.randn_like(x))
    assert_close(graph(x), plain(x), 2e-5)


def test_scripting_asks_for_revert():
    with pytest.raises(TypeError, match=r"layer 'bn' cannot be scripted.*revert\(model\)"):
        torch.jit.script(convert(Block()))


def forward_mode(layer, x):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(layer(forward_ad.make_dual(x, x.sin()))).tangent


@pytest.mark.parametrize(
    "transform",
    [
        lambda layer, x: torch.func.grad(lambda x: layer(x).sin().sum())(x),
        lambda layer, x: torch.vmap(layer)(torch.stack([x, 2 * x])),
        forward_mode,
    ],
    ids=["grad", "vmap", "forward mode"],
)
@pytest.mark.filterwarnings("ignore::DeprecationWarning")
def test_transforms_work_in_eval_and_are_refused_in_training(transform):
    layer, x = randomise(SyncBatchNorm(3, name="bn")), torch.randn(4, 3)
    before = snapshot(layer)
    with pytest.raises(NotImplementedError, match="layer 'bn' cannot take batch statistics under"):
        transform(layer, x)
    assert_unchanged(layer, before)
    assert_close(transform(layer.eval(), x), transform(randomise(nn.BatchNorm1d(3)).eval(), x), 2e-5)


def test_a_batch_of_gradients_is_refused():
    x = torch.randn(4, 3, requires_grad=True)
    with pytest.raises(NotImplementedError, match="layer 'bn' got a batch of gradients"):
        torch.autograd.grad(SyncBatchNorm(3, name="bn")(x), x, torch.randn(2, 4, 3), is_grads_batched=True)
