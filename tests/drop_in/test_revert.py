"""`revert` gives back a model that every plain-torch tool accepts."""

import copy
import pickle

import pytest
import torch
from torch import nn

from syncbn_adapters import plain
from syncbn_adapters.torch_distributed import SyncBatchNorm, convert, revert
from tests.drop_in.models import Block, CallsFunctional
from tests.rig.oracle import assert_close, assert_unchanged, make_batch, randomise, snapshot

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::UserWarning:torch.ao")


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.SyncBatchNorm, CallsFunctional])
def test_the_original_classes_and_state_come_back(norm):
    model = Block(norm)
    attributes = set(vars(model.bn))
    convert(model)(torch.randn(4, 3, 5, 5))
    trained = snapshot(model)
    assert revert(model) is model
    assert type(model.bn) is norm and set(vars(model.bn)) == attributes
    assert_unchanged(model, trained)
    assert b"syncbn" not in pickle.dumps(model)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, SyncBatchNorm])
def test_script_fuse_quantise_trace_and_export(norm):
    model, x = convert(nn.Sequential(nn.Conv2d(3, 4, 3), norm(4), nn.ReLU())), torch.randn(4, 3, 6, 6)
    model(x)
    expected = model.eval()(x)
    revert(model)
    fused = torch.ao.quantization.fuse_modules(model, [["0", "1", "2"]])
    assert type(fused[1]) is nn.Identity
    exported = torch.export.export(model, (x,)).module()
    for tool in (torch.jit.script(model), fused, torch.fx.symbolic_trace(model), exported):
        assert_close(tool(x), expected, 2e-5)

    quantised = torch.ao.quantization.QuantWrapper(fused)
    quantised.qconfig = torch.ao.quantization.default_qconfig
    torch.ao.quantization.prepare(quantised, inplace=True)(x)
    assert_close(torch.ao.quantization.convert(quantised)(x), expected, 0.05)


@pytest.mark.parametrize(
    ("shapes", "cls"),
    [
        ([(4, 3), (4, 3, 2)], nn.BatchNorm1d),
        ([(4, 3, 2, 2, 2)], nn.BatchNorm3d),
        ([], plain.BatchNorm),
        ([(4, 3), (4, 3, 2, 2)], plain.BatchNorm),
    ],
)
def test_a_layer_built_as_ours_becomes_the_class_for_its_input(shapes, cls):
    layer = SyncBatchNorm(3)
    for shape in shapes:
        layer(torch.randn(shape))
    assert type(revert(layer)) is cls


@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("activation", ["relu", nn.LeakyReLU(0.3), nn.GELU("tanh")], ids=str)
def test_a_fused_layer_keeps_its_function(masked, training, activation):
    layer = randomise(SyncBatchNorm(3, momentum=None, activation=activation)).train(training)
    x, _, mask, residual = make_batch(1, (4, 3, 5), masked=masked, residual=True)
    reverted = revert(copy.deepcopy(layer))
    twins = [torch.jit.script(copy.deepcopy(reverted)), pickle.loads(pickle.dumps(reverted)), convert(reverted)]
    expected = layer(x, mask=mask, residual=residual)
    for twin in twins:
        assert_close(twin(x, mask=mask, residual=residual), expected, 2e-5)
        assert_close(twin.running_var, layer.running_var, 2e-5)


def test_a_subclass_of_our_layer_is_refused_whole():
    class Mine(SyncBatchNorm):
        pass

    model = convert(nn.Sequential(nn.BatchNorm1d(3), Mine(3)))
    with pytest.raises(TypeError, match="layer '1', a Mine"):
        revert(model)
    assert isinstance(model[0], SyncBatchNorm)
