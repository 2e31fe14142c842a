"""Models that other people wrote."""

import copy
import functools
import pickle
import warnings

import pytest
import timm
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torchvision.models import mobilenet_v3_small, resnet18
from torchvision.models.feature_extraction import create_feature_extractor

from benchmarks.memory import held_megabytes
from syncbn_adapters.torch_distributed import convert, fuse
from tests.drop_in.models import check_against_one_process, check_changing_hooks
from tests.rig.oracle import assert_close, assert_unchanged, make_batch, randomise, snapshot, unequal_batches

MODELS = {
    "efficientnet_b0": lambda: timm.create_model("efficientnet_b0", num_classes=7, drop_rate=0.0, drop_path_rate=0.0),
    "resnet18": lambda: resnet18(num_classes=7),
    "mobilenet_v3_small": lambda: mobilenet_v3_small(num_classes=7, dropout=0.0),
}


@pytest.mark.layout("2")
@pytest.mark.parametrize("recompute", [None, True], ids=["converted", "recomputed"])
@pytest.mark.parametrize(
    ("name", "layers", "joined"),
    [
        ("efficientnet_b0", 49, 33),
        ("resnet18", 20, 17),
        pytest.param("mobilenet_v3_small", 34, 23, marks=pytest.mark.full_only),
    ],
)
def test_a_model_matches_itself_and_reverts_exactly(job, name, layers, joined, recompute):
    plain = MODELS[name]()
    for module in plain.modules():
        if isinstance(module, nn.BatchNorm2d):  # some start at zero, which would hide their branch
            nn.init.uniform_(module.weight, 0.5, 1.5)
    warnings.filterwarnings("error", message=".*synchronis")
    wrap = None if recompute is None else functools.partial(job.api.fuse, recompute=recompute)
    model = check_against_one_process(job, plain, wrap=wrap, tolerance=1e-10, trailing=(3, 48, 48))
    described = job.api.describe(model).layers
    assert sum(layer.synchronised for layer in described) == layers
    assert sum(layer.activation is not None for layer in described) == (0 if recompute is None else joined)

    x = torch.randn(2, 3, 48, 48, dtype=torch.float64)
    expected, state = model.eval()(x), snapshot(model)
    assert torch.equal(pickle.loads(pickle.dumps(model))(x), expected)
    job.api.revert(model)
    assert [(type(m), vars(m).keys()) for m in model.modules()] == [(type(m), vars(m).keys()) for m in plain.modules()]
    assert_unchanged(model, state)
    assert torch.equal(model(x), expected)
    assert_close(torch.jit.script(model)(x), expected, 1e-12)


@pytest.mark.layout("2")
@pytest.mark.parametrize(
    ("name", "fused", "recomputed"), [("efficientnet_b0", 0.8, 0.6), ("mobilenet_v3_small", 0.9, 0.65)]
)
def test_a_fused_model_holds_less(job, name, fused, recomputed):
    def held(model):
        model(x)
        return held_megabytes(lambda: model(x))

    model, x = MODELS[name](), torch.randn(2, 3, 224, 224)
    plain = held(model)
    assert held(job.api.fuse(job.api.convert(model))) < fused * plain
    assert held(job.api.fuse(model, recompute=True)) < recomputed * plain


def test_hooks_may_come_and_go_before_timms_layer_is_recomputed():
    plain = nn.Sequential(timm.layers.BatchNormAct2d(3, act_layer=nn.SiLU, inplace=False), nn.Conv2d(3, 3, 1)).double()
    check_changing_hooks(
        fuse(convert(copy.deepcopy(plain))), plain, "0.act", functools.partial(checkpoint, use_reentrant=False)
    )


@pytest.mark.layout("2")
def test_timms_layer_with_a_hook_or_a_drop_and_survives_freezing(job):
    def build(**options):
        return nn.Sequential(timm.layers.BatchNormAct2d(3, act_layer=nn.SiLU, inplace=False, **options))

    hooked = build()
    hooked[0].act.register_forward_hook(lambda module, inputs, output: output + inputs[0])
    for plain, taker in ((hooked, "silu"), (build(drop_layer=nn.Tanh), "tanh")):
        assert job.api.describe(check_against_one_process(job, plain, wrap=job.api.fuse)).layers[0].taken_by == taker
    model, x = job.api.fuse(job.api.convert(build().extend([nn.BatchNorm2d(3), nn.GELU()]))), torch.randn(2, 3, 4, 4)
    expected = model.eval()(x)
    timm.utils.freeze(model)
    assert_close(model.train()(x), expected, 2e-5)


@pytest.mark.layout("2")
def test_a_feature_extractor_cut_from_a_converted_model(job):
    def wrap(model):
        extractor = create_feature_extractor(job.api.fuse(model), ["layer1.0.bn1", "fc"])
        return lambda x: extractor(x)["fc"]

    check_against_one_process(job, resnet18(num_classes=7), wrap=wrap, steps=1, tolerance=1e-10, trailing=(3, 48, 48))


@pytest.mark.layout("2")
def test_timms_fused_layer_in_one_compiled_graph(job):
    plain = nn.Sequential(nn.Conv2d(3, 4, 3), timm.layers.BatchNormAct2d(4, act_layer=nn.SiLU))
    check_against_one_process(job, plain, wrap=lambda model: torch.compile(model, fullgraph=True))
    check_against_one_process(job, plain, wrap=lambda model: torch.compile(job.api.fuse(model), fullgraph=True))


@pytest.mark.layout("2")
def test_timms_own_synchronised_and_frozen_layers(job):
    plain = timm.layers.BatchNormAct2d(3)
    ours = job.api.convert(copy.deepcopy(plain), scope="global")
    theirs = job.api.convert(timm.layers.convert_sync_batchnorm(copy.deepcopy(plain)))
    x = torch.randn(2, 3, 4, 4) + job.rank
    assert torch.equal(theirs(x), ours(x))
    warnings.simplefilter("error")
    frozen, _ = job.api.convert(nn.Sequential(timm.layers.FrozenBatchNormAct2d(3), plain))
    assert type(frozen) is timm.layers.FrozenBatchNormAct2d


def one_of_each_origin(job):
    """Built as ours, converted from torch's synchronised layer, from timm's, and from the plain one."""
    timms = timm.layers.convert_sync_batchnorm(timm.layers.BatchNormAct2d(3))
    layers = job.layer(), nn.SyncBatchNorm(3), timms, nn.BatchNorm2d(3)
    return job.api.convert(nn.Sequential(*map(randomise, layers)), scope="global")


@pytest.mark.layout("2")
def test_timms_freeze_finds_every_layer_and_ddp_takes_them(job):
    model, x = one_of_each_origin(job), unequal_batches(job)[job.rank].x
    nn.parallel.DistributedDataParallel(model)(x).sum().backward()
    assert all(torch.equal(var, model[2].running_var) for var in job.share(model[2].running_var))
    expected = model.eval()(x)
    timm.utils.freeze(model)
    with job.traffic() as sent:
        assert_close(model.train()(x), expected, 2e-5)
    assert not sent and all(type(layer).__name__.startswith("Frozen") for layer in model)


@pytest.mark.layout("2")
def test_fvcore_finds_every_layer(job):
    from fvcore.nn.precise_bn import get_bn_modules, update_bn_stats

    model, inputs = one_of_each_origin(job), [make_batch(rank, (2, 3, 4, 4)).x for rank in job.everyone]
    assert get_bn_modules(model) == list(model)
    update_bn_stats(model, [inputs[job.rank]], num_iters=1)
    assert_close(model[0].running_mean, torch.cat(inputs).mean((0, 2, 3)), 2e-5)


@pytest.mark.layout("2")
@pytest.mark.parametrize("fused", [False, True])
def test_monais_densenet_on_meta_tensors(job, fused):
    from monai.data import MetaTensor
    from monai.networks.nets import DenseNet

    def wrap(model):
        if fused:
            job.api.fuse(model, recompute=True)

        def run(x):
            y = model(MetaTensor(x, meta={"patient": job.rank}))
            assert isinstance(y, MetaTensor) and y.meta["patient"] == job.rank
            return y.as_tensor()

        return run

    plain = DenseNet(spatial_dims=3, in_channels=1, out_channels=2, init_features=8, growth_rate=4, block_config=(2, 2))
    check_against_one_process(job, plain, wrap=wrap, tolerance=1e-10, trailing=(1, 16, 16, 16))
