"""cross_device_batch_norm on four CPU contexts."""

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon

from syncbn_adapters.mxnet import SyncBatchNorm, cross_device_batch_norm
from tests.runtimes import numpy_oracle as oracle
from tests.runtimes.mxnet.cases import BETA, GAMMA, WIDTH, array, check_parameters, make_layer, make_shards, running
from tests.runtimes.numpy_oracle import TOLERANCE, TOLERANCE_AT_LARGE_MEAN, assert_close

CONTEXTS = [mx.cpu(index) for index in range(4)]


def on_contexts(shards):
    return [array(shard, ctx) for shard, ctx in zip(shards, CONTEXTS)]


def build(kind=gluon.nn.BatchNorm, **options):
    layer = make_layer(kind, **options)
    layer.initialize(ctx=CONTEXTS)
    return layer


@pytest.mark.parametrize("kind", [gluon.nn.BatchNorm, SyncBatchNorm])
@pytest.mark.parametrize(
    ("rows", "data", "tolerance"),
    [
        ((2, 14, 1, 5), {}, TOLERANCE["float32"]),
        ((0, 3, 0, 5), {}, TOLERANCE["float32"]),
        ((2, 14, 1, 5), {"mean": 1e4}, TOLERANCE_AT_LARGE_MEAN),
        ((2, 14), {"dtype": "float16"}, TOLERANCE["float16"]),
        ((4,), {}, TOLERANCE["float32"]),
    ],
)
def test_matches_the_oracle(kind, rows, data, tolerance):
    xs, dys = make_shards(rows, **data)
    expected = oracle.batch_norm(xs, dys, GAMMA, BETA, axis=1)
    with mx.np_shape(0 in rows):
        layer, inputs = build(kind), on_contexts(xs)
        for x in inputs:
            x.attach_grad()
        with autograd.record():
            outputs = cross_device_batch_norm(inputs, layer)
        autograd.backward(outputs, on_contexts(dys))
        for shard, (x, y) in enumerate(zip(inputs, outputs)):
            assert y.context == x.context and y.dtype == x.dtype
            assert_close(y.asnumpy(), expected.y[shard], tolerance)
            assert_close(x.grad.asnumpy(), expected.dx[shard], tolerance)
            check_parameters(layer, expected, shard, tolerance=tolerance, ctx=x.context)


def test_between_convolutions():
    xs = np.split(make_shards([4])[0][0], 2)
    before, after = gluon.nn.Conv2D(16, 3, padding=1), gluon.nn.Conv2D(16, 3, padding=1)
    layer = gluon.nn.BatchNorm()
    for block in (before, layer, after):
        block.initialize(ctx=CONTEXTS[:2])
    results = []
    for inputs, normalize in (
        (on_contexts(xs), lambda hidden: cross_device_batch_norm(hidden, layer)),
        ([array(np.concatenate(xs))], lambda hidden: [layer(hidden[0])]),
    ):
        for x in inputs:
            x.attach_grad()
        with autograd.record():
            outputs = [after(y) for y in normalize([before(x) for x in inputs])]
        autograd.backward(outputs, [y.detach().sin() for y in outputs])
        results.append(
            [np.concatenate([a.asnumpy() for a in arrays]) for arrays in (outputs, [x.grad for x in inputs])]
        )
    for pair in zip(*results):
        assert_close(*pair)


def test_a_trainer_sums_the_shares_when_the_input_needs_no_gradient():
    xs, dys = make_shards((2, 14, 1, 5))
    layer = build(scale=False)
    trainer = gluon.Trainer(layer.collect_params(), "sgd", {"learning_rate": 1})
    with autograd.record():
        outputs = cross_device_batch_norm(on_contexts(xs), layer)
    autograd.backward(outputs, on_contexts(dys))
    trainer.step(1)
    for beta in layer.beta.list_data():
        assert_close(beta.asnumpy(), BETA - sum(dy.sum((0, 2, 3)) for dy in dys))


def test_prediction_and_a_non_finite_batch_spare_the_statistics():
    xs, _ = make_shards((2, 3))
    layer = build()
    for x, y in zip(xs, cross_device_batch_norm(on_contexts(xs), layer)):
        assert_close(y.asnumpy(), x / np.sqrt(1 + 1e-5) * GAMMA[:, None, None] + BETA[:, None, None])
    xs[1][0, 0] = np.inf
    with autograd.record():
        assert np.isnan(cross_device_batch_norm(on_contexts(xs), layer)[0].asnumpy()[:, 0]).all()
    assert all((running(layer, ctx) == [[0], [1]]).all() for ctx in CONTEXTS)


def test_the_skip_flag(monkeypatch):
    monkeypatch.setenv("BYTEPS_SKIP_SYNC_BN", "1")
    xs, dys = make_shards((2, 3))
    with autograd.record():
        outputs = cross_device_batch_norm(on_contexts(xs), build(SyncBatchNorm))
    assert_close(outputs[1].asnumpy(), oracle.batch_norm(xs[1:], dys[1:], GAMMA, BETA, axis=1).y[0])


def test_bad_input():
    layer, x = build(), mx.nd.ones((2, WIDTH))
    for arguments, error, text in (
        ((x, layer), TypeError, "list of NDArrays"),
        (([], layer), ValueError, "empty"),
        (([x], gluon.nn.Dense(1)), TypeError, "must be a gluon.nn.BatchNorm"),
        (([x, mx.nd.ones((2, 4))], layer), ValueError, "has 3 channels"),
        (([x.astype("int32")], layer), TypeError, "cast it"),
        (([x.as_in_context(mx.cpu(9))], layer), ValueError, "every input's context"),
    ):
        with pytest.raises(error, match=text), autograd.record():
            cross_device_batch_norm(*arguments)
