"""Shards, layers and the comparison with the oracle, shared by the tests and by the ranks that they start."""

from __future__ import annotations

from contextlib import contextmanager

import mxnet as mx
import numpy as np
import pytest
from mxnet import autograd, gluon

from syncbn_adapters.mxnet import SyncBatchNorm
from tests.runtimes import numpy_oracle as oracle
from tests.runtimes.numpy_oracle import assert_close

WIDTH = 3
GAMMA, BETA = np.array([0.5, -1.25, 2]), np.array([1, 0.25, -3])
MOMENTUM = 0.75
MODES = ("imperative", "hybridized", "static_alloc")
_FLAGS = {
    "hybridized": {},
    "static_alloc": {"static_alloc": True},
    "static_shape": {"static_alloc": True, "static_shape": True},  # trains only in a group of one
}


def make_shards(rows, *, mean=0.0, dtype="float32", seed=0, width=WIDTH):
    """An input and an upstream gradient for each rank. The ranks differ in mean and in spatial size."""
    rng = np.random.default_rng(seed)
    shapes = [(count, width, 2 + rank, 2) for rank, count in enumerate(rows)]
    xs = [(rng.normal(size=shape) + rng.normal(size=(width, 1, 1)) + mean).astype(dtype) for shape in shapes]
    return xs, [rng.normal(size=shape).astype(dtype) for shape in shapes]


def make_layer(kind=SyncBatchNorm, **options):
    return kind(
        momentum=MOMENTUM,
        gamma_initializer=mx.init.Constant(mx.nd.array(GAMMA)),
        beta_initializer=mx.init.Constant(mx.nd.array(BETA)),
        **options,
    )


def make_network(layer, mode, ctx=None):
    """A parent for the layer, because a hybridized parent bypasses its `forward`."""
    net = gluon.nn.HybridSequential()
    net.add(layer)
    return prepare(net, mode, ctx)


def prepare(net, mode, ctx=None):
    net.initialize(ctx=ctx)
    if mode != "imperative":
        net.hybridize(**_FLAGS[mode])
    return net


def array(values, ctx=None):
    return mx.nd.array(values, ctx, values.dtype) if values.size else mx.nd.empty(values.shape, ctx, values.dtype)


def train_step(net, x, dy):
    """The output and the input gradient."""
    x = array(x)
    x.attach_grad()
    with autograd.record():
        y = net(x)
    y.backward(array(dy))
    return y.asnumpy(), x.grad.asnumpy()


def running(layer, ctx=None):
    return np.stack([layer.running_mean.data(ctx).asnumpy(), layer.running_var.data(ctx).asnumpy()])


def check_parameters(layer, expected, shard, before=((0,), (1,)), tolerance=2e-5, ctx=None):
    assert_close(layer.gamma.grad(ctx).asnumpy(), expected.dscale[shard], 10 * tolerance)
    assert_close(layer.beta.grad(ctx).asnumpy(), expected.dbias[shard], 10 * tolerance)
    blend = MOMENTUM * np.array(before, float) + (1 - MOMENTUM) * np.stack([expected.mean, expected.var])
    for actual, wanted in zip(running(layer, ctx), blend):
        assert_close(actual, wanted, tolerance)


def check_step(net, xs, dys, rank=0, group=(0,), tolerance=2e-5):
    """One training step of `make_network`'s network on this rank's shard."""
    layer = net[0]
    before = running(layer)
    y, dx = train_step(net, xs[rank], dys[rank])
    expected = oracle.batch_norm([xs[r] for r in group], [dys[r] for r in group], GAMMA, BETA, axis=1)
    shard = group.index(rank)
    assert y.dtype == dx.dtype == xs[rank].dtype
    assert_close(y, expected.y[shard], tolerance)
    assert_close(dx, expected.dx[shard], tolerance)
    check_parameters(layer, expected, shard, before, tolerance)


@contextmanager
def engine_error(text):
    """An error from inside the operator, which MXNet delivers as a ValueError to whoever waits."""
    with pytest.raises(ValueError, match=text):
        yield
        mx.nd.waitall()
