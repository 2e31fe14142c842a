"""SyncBatchNorm in one process, where it is a group of one."""

import copy
import pickle

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon

from syncbn_adapters.mxnet import SyncBatchNorm
from syncbn_core import SyncError
from tests.runtimes.mxnet.cases import (
    MODES,
    WIDTH,
    array,
    check_step,
    engine_error,
    make_layer,
    make_network,
    make_shards,
    prepare,
    running,
    train_step,
)
from tests.runtimes.numpy_oracle import TOLERANCE, assert_close

FRESH = [[0] * WIDTH, [1] * WIDTH]


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
@pytest.mark.parametrize("mode", [*MODES, "static_shape"])
def test_matches_the_oracle(mode, dtype):
    layer = make_layer(in_channels=WIDTH)
    layer.cast(dtype)
    net = make_network(layer, mode)
    for seed in range(2):
        check_step(net, *make_shards([5], dtype=dtype, seed=seed), tolerance=TOLERANCE[dtype])


@pytest.mark.parametrize(
    "options",
    [{}, {"scale": False}, {"center": False, "epsilon": 0.5}, {"axis": -1}, {"use_global_stats": True}],
    ids=str,
)
@pytest.mark.parametrize("mode", ["imperative", "hybridized"])
def test_replaces_gluon_batch_norm(mode, options):
    (x,), (dy,) = make_shards([5])
    if "axis" in options:
        x, dy = np.moveaxis(x, 1, -1), np.moveaxis(dy, 1, -1)
    results = []
    for kind in (SyncBatchNorm, gluon.nn.BatchNorm):
        net = make_network(make_layer(kind, **options), mode)
        trained = train_step(net, x, dy)
        gradients = [p.grad().asnumpy() for p in net.collect_params().values() if p.grad_req != "null"]
        results.append([*trained, *gradients, running(net[0]), net(array(x)).asnumpy()])
    for pair in zip(*results):
        assert_close(*pair)


def test_gradient_in_prediction_mode():
    (x,), (dy,) = make_shards([5])
    net, x = make_network(make_layer(), "hybridized"), array(x)
    x.attach_grad()
    with autograd.record(train_mode=False):
        y = net(x)
    y.backward(array(dy), train_mode=False)
    assert_close(x.grad.asnumpy(), dy * net[0].gamma.data().asnumpy()[:, None, None] / np.sqrt(1 + 1e-5))
    assert (running(net[0]) == FRESH).all()


def test_no_spread_needs_no_epsilon():
    net, x = make_network(make_layer(epsilon=0), "imperative"), np.ones((1, WIDTH), "float32")
    y, dx = train_step(net, x, x)
    assert_close(y[0], net[0].beta.data().asnumpy())
    assert not dx.any()


def test_gradients_accumulate():
    (x,), (dy,) = make_shards([5])
    net = make_network(make_layer(), "imperative")
    net[0].beta.grad_req = "add"
    for _ in range(2):
        train_step(net, x, dy)
    assert_close(net[0].beta.grad().asnumpy(), 2 * dy.sum((0, 2, 3)))


@pytest.mark.parametrize("mode", [*MODES, "static_shape"])
def test_between_convolutions(mode):
    """They use memory layouts of their own, and a static graph reuses every buffer."""
    (x,), _ = make_shards([4])
    dy = np.random.default_rng(1).normal(size=(4, 16, 2, 2)).astype(np.float32)
    results = []
    for kind in (SyncBatchNorm, gluon.nn.BatchNorm):
        mx.random.seed(0)
        net = gluon.nn.HybridSequential()
        for _ in range(2):
            net.add(gluon.nn.Conv2D(16, 3, padding=1, weight_initializer="normal"), kind(), gluon.nn.Activation("relu"))
        net.add(gluon.nn.Conv2D(16, 1))
        prepare(net, mode)
        results.append([result for scale in (1, 2, 3) for result in train_step(net, scale * x, dy)])
    for pair in zip(*results):
        assert_close(*pair)


def test_checkpoints_interchange(tmp_path):
    (x,), (dy,) = make_shards([5])
    path = str(tmp_path / "net.params")
    for source, target in ((SyncBatchNorm, gluon.nn.BatchNorm), (gluon.nn.BatchNorm, SyncBatchNorm)):
        trained, restored = gluon.nn.HybridSequential(prefix="net_"), gluon.nn.HybridSequential(prefix="net_")
        for net, kind in ((trained, source), (restored, target)):
            with net.name_scope():
                net.add(make_layer(kind))
        train_step(prepare(trained, "imperative"), x, dy)
        trained.save_parameters(path)
        restored.load_parameters(path)
        assert list(restored.collect_params()) == list(trained.collect_params())
        assert_close(restored(array(x)).asnumpy(), trained(array(x)).asnumpy())


def test_export_and_import(tmp_path):
    (x,), (dy,) = make_shards([5])
    net = make_network(make_layer(), "hybridized")
    train_step(net, x, dy)
    net.export(str(tmp_path / "net"))
    symbol = tmp_path / "net-symbol.json"
    symbol.write_text(symbol.read_text().replace("@", "@of-another-process-"))
    imported = gluon.SymbolBlock.imports(str(symbol), "data", str(tmp_path / "net-0000.params"))
    assert_close(imported(array(x)).asnumpy(), net(array(x)).asnumpy())


def test_copies_and_pickles():
    layer = SyncBatchNorm(WIDTH, scope="global")
    layer.initialize()
    pickled = pickle.dumps(layer)
    assert b"syncbn_adapters._" not in pickled and b"syncbn_core" not in pickled
    (x,), (dy,) = make_shards([5])
    for clone in (copy.deepcopy(layer), pickle.loads(pickled)):
        train_step(clone, x, dy)
        assert clone.scope == "global" and (running(clone) != FRESH).all()
    assert (running(layer) == FRESH).all()


@pytest.mark.parametrize("mode", ["imperative", "hybridized"])
@pytest.mark.parametrize(
    ("shape", "dtype", "error", "text"),
    [
        ((2, 4), "float32", ValueError, "layer 'bad' has 3 channels, but its input of shape"),
        ((3,), "float32", ValueError, "layer 'bad' needs a batch axis"),
        ((2, 3), "int32", TypeError, "layer 'bad' needs float16, float32 or float64"),
    ],
)
def test_bad_input_spares_the_state(mode, shape, dtype, error, text):
    net = make_network(make_layer(in_channels=WIDTH, prefix="bad_"), mode)
    expectation = pytest.raises(error, match=text) if mode == "imperative" else engine_error(text)
    with expectation, autograd.record():
        net(mx.nd.ones(shape, dtype=dtype)).asnumpy()
    assert (running(net[0]) == FRESH).all()
    check_step(net, *make_shards([5]))


@pytest.mark.parametrize(
    ("options", "error", "text"),
    [
        ({"scope": "rack"}, ValueError, "unknown scope"),
        ({"scope": True}, TypeError, "bool"),
        ({"num_devices": 4}, ValueError, "cross_device_batch_norm"),
        ({"momentum": 2}, ValueError, "within 0 to 1"),
        ({"epsilon": -1}, ValueError, "not negative"),
        ({"axis": "C"}, TypeError, "pass an int"),
        ({"in_channels": -3}, ValueError, "or 0 to infer"),
    ],
)
def test_bad_options(options, error, text):
    with pytest.raises(error, match=text):
        SyncBatchNorm(**options)


def test_several_contexts_are_never_left_unsynchronised():
    net = make_network(make_layer(in_channels=WIDTH), "hybridized", ctx=[mx.cpu(0), mx.cpu(1)])
    net(mx.nd.ones((2, WIDTH))).asnumpy()
    with engine_error("is on 2 contexts.*cross_device_batch_norm"), autograd.record():
        net(mx.nd.ones((2, WIDTH))).asnumpy()


@pytest.mark.parametrize("variable", ["PMI_SIZE", "DMLC_NUM_WORKER"])
def test_a_launched_job_is_never_left_unsynchronised(monkeypatch, variable):
    monkeypatch.setenv(variable, "2")
    with pytest.raises(SyncError, match=r"would not be synchronised.*from mpi4py import MPI"):
        check_step(make_network(make_layer(in_channels=WIDTH), "imperative"), *make_shards([5]))
    monkeypatch.setenv("BYTEPS_SKIP_SYNC_BN", "1")
    check_step(make_network(make_layer(in_channels=WIDTH), "imperative"), *make_shards([5]))


def test_a_module_on_several_contexts_is_refused():
    def train_on(contexts):
        module = mx.mod.Module(SyncBatchNorm(WIDTH)(mx.sym.var("data")), label_names=None, context=contexts)
        module.bind([("data", (4, WIDTH))])
        module.init_params()
        module.forward(mx.io.DataBatch([mx.nd.arange(4 * WIDTH).reshape(4, WIDTH)]), is_train=True)
        return module.get_outputs()[0].asnumpy()

    assert_close(train_on([mx.cpu(1)]).std(0), np.ones(WIDTH), TOLERANCE["float32"])
    with engine_error("is on 2 contexts"):
        train_on([mx.cpu(0), mx.cpu(1)])


@pytest.mark.parametrize("flag", ["center", "scale", "use_global_stats"])
def test_text_is_no_flag(flag):
    with pytest.raises(TypeError, match=f"{flag}='no' is not a bool"):
        SyncBatchNorm(WIDTH, **{flag: "no"})
