"""What the ranks of test_processes.py run.

usage: mpiexec -n N python -m mpi4py -m tests.runtimes.mxnet.mpi_job CHECK...
"""

import copy
import os
import pickle
import sys
import time
from unittest import mock

import mxnet as mx
import numpy as np
import pytest
from mpi4py import MPI
from mxnet import autograd, gluon

from syncbn_adapters.mxnet import SyncBatchNorm, cross_device_batch_norm
from syncbn_core import SyncError
from tests.runtimes import numpy_oracle as oracle
from tests.runtimes.mxnet.cases import (
    BETA,
    GAMMA,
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
from tests.runtimes.numpy_oracle import TOLERANCE, TOLERANCE_AT_LARGE_MEAN, assert_close

WORLD = MPI.COMM_WORLD
RANK, SIZE = WORLD.Get_rank(), WORLD.Get_size()
EVERYONE = tuple(range(SIZE))
UNEQUAL = (2, 14, 1, 5)[:SIZE]


def network(mode="hybridized", **options):
    return make_network(make_layer(in_channels=WIDTH, **options), mode)


def unequal_batches_and_mean_1e4():
    for mode in MODES:
        net = network(mode)
        check_step(net, *make_shards(UNEQUAL), RANK, EVERYONE)
        # Only rank 0's shape changes, so only there is the graph planned anew.
        check_step(net, *make_shards((3, *UNEQUAL[1:]), mean=1e4), RANK, EVERYONE, TOLERANCE_AT_LARGE_MEAN)
        assert len({statistics.tobytes() for statistics in WORLD.allgather(running(net[0]))}) == 1


def half_precision():
    check_step(network(), *make_shards(UNEQUAL, dtype="float16"), RANK, EVERYONE, TOLERANCE["float16"])


def an_empty_rank():
    with mx.np_shape(True):
        for mode in MODES:
            check_step(network(mode), *make_shards((0, 3, 0, 5)), RANK, EVERYONE)


def bad_batches_spare_the_statistics():
    with mx.np_shape(True):
        net = network()
        xs, dys = make_shards(UNEQUAL)
        xs[1][0, 0, 0, 0] = np.inf
        assert np.isnan(train_step(net, xs[RANK], dys[RANK])[0][:, 0]).all()
        for values in (0, 1):
            x = np.full((values if RANK == 0 else 0, WIDTH), 7, np.float32)
            assert np.isfinite(train_step(net, x, x)).all()
        assert (running(net[0]) == [[0], [1]]).all()
        check_step(net, *make_shards(UNEQUAL), RANK, EVERYONE)


def scopes_and_flags():
    pair = (0, 1) if RANK < 2 else (2, 3)
    node = (1,) if RANK == 1 else (0, 2, 3)
    for flags, scope, group in (
        ({}, None, EVERYONE),
        ({}, 2, pair),
        ({"BYTEPS_SYNC_BN_GLOBAL": "0"}, None, node),
        ({"BYTEPS_SYNC_BN_GLOBAL": "1"}, None, EVERYONE),
        ({"BYTEPS_SYNC_BN_GLOBAL": "1"}, "node", node),
        ({"SYNCBN_SCOPE": "2"}, None, pair),
        ({"SYNCBN_SCOPE": "global"}, None, EVERYONE),
        ({"SYNCBN_SCOPE": "global"}, "node", node),
        ({"BYTEPS_SKIP_SYNC_BN": "1"}, "global", (RANK,)),
    ):
        with mock.patch.dict(os.environ, flags, SYNCBN_NODE=str(node)):
            net = network(scope=scope)
        check_step(net, *make_shards(UNEQUAL), RANK, group)
    with mock.patch.dict(os.environ, SYNCBN_SCOPE="2"):
        stored = pickle.dumps(SyncBatchNorm(WIDTH))
    assert pickle.loads(stored)._link.group().ranks == pair


def a_node_runs_ahead_of_the_other():
    with mock.patch.dict(os.environ, SYNCBN_NODE=str(RANK % 2)):
        net = network(scope="node")
    for seed in range(1 if RANK % 2 else 4):
        check_step(net, *make_shards(UNEQUAL, seed=seed), RANK, EVERYONE[RANK % 2 :: 2])
    WORLD.Barrier()


def one_rank_predicts_alone():
    net = network("static_alloc")
    for _ in range(2):
        if RANK == 0:
            net(mx.nd.ones((2, WIDTH))).asnumpy()
        check_step(net, *make_shards(UNEQUAL), RANK, EVERYONE)


class Pause(mx.operator.CustomOp):
    """The identity, after a wait that differs on every rank and in every call."""

    def forward(self, is_train, req, in_data, out_data, aux):
        time.sleep(np.random.default_rng().uniform(0, 0.02))
        self.assign(out_data[0], req[0], in_data[0])

    def backward(self, req, out_grad, in_data, out_data, in_grad, aux):
        self.forward(True, req, out_grad, in_grad, aux)


@mx.operator.register("pause")
class PauseProperties(mx.operator.CustomOpProp):
    def create_operator(self, ctx, shapes, dtypes):
        return Pause()


class Branches(gluon.HybridBlock):
    """A layer for each input, side by side, which the engine reaches in a random order in both directions."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers
        for layer in dict.fromkeys(layers):
            self.register_child(layer)

    def hybrid_forward(self, F, *xs):
        return [F.Custom(layer(F.Custom(x, op_type="pause")), op_type="pause") for layer, x in zip(self.layers, xs)]


def check_branches(net, groups, steps=3):
    for step in range(steps):
        shards = [make_shards(UNEQUAL, mean=branch, seed=(step, branch)) for branch in range(len(groups))]
        inputs = [array(xs[RANK]) for xs, _ in shards]
        for x in inputs:
            x.attach_grad()
        with autograd.record():
            outputs = net(*inputs)
        autograd.backward(outputs, [array(dys[RANK]) for _, dys in shards])
        for (xs, dys), group, x, y in zip(shards, groups, inputs, outputs):
            expected = oracle.batch_norm([xs[r] for r in group], [dys[r] for r in group], GAMMA, BETA, axis=1)
            assert_close(y.asnumpy(), expected.y[group.index(RANK)])
            assert_close(x.grad.asnumpy(), expected.dx[group.index(RANK)])


def parallel_branches_of_one_width():
    pair = (0, 1) if RANK < 2 else (2, 3)
    for mode in MODES:
        layers = [make_layer(scope=scope) for scope in ("global", 2) * 3]
        check_branches(prepare(Branches(layers), mode), [EVERYONE, pair] * 3)


def one_layer_in_several_branches():
    for mode in MODES:
        check_branches(prepare(Branches([make_layer()] * 3), mode), [EVERYONE] * 3)


def two_forward_passes_in_flight():
    for mode in MODES:
        net = prepare(Branches([make_layer()]), mode)
        check_branches(lambda *inputs, net=net: [net(x)[0] for x in inputs], [EVERYONE] * 2)


def static_shape_is_refused_rather_than_paired_wrongly():
    net = prepare(Branches([make_layer(prefix="body_")]), "static_shape")
    check_branches(net, [EVERYONE], steps=1)
    with engine_error("layer 'body' cannot train with peers under static_shape=True"), autograd.record():
        net(array(make_shards(UNEQUAL)[0][RANK]))[0].asnumpy()


def copies_with_one_name_in_parallel_branches():
    layer = make_layer(in_channels=WIDTH)
    layer.initialize()
    check_branches(Branches([copy.deepcopy(layer) for _ in range(3)]), [EVERYONE] * 3)


def a_message_too_large_to_be_sent_eagerly():
    width = 20_000
    xs, dys = make_shards((1,) * SIZE, width=width)
    y, dx = train_step(make_network(SyncBatchNorm(), "hybridized"), xs[RANK], dys[RANK])
    expected = oracle.batch_norm(xs, dys, np.ones(width), np.zeros(width), axis=1)
    assert_close(y, expected.y[RANK])
    assert_close(dx, expected.dx[RANK])


def faults_in_the_set_up():
    x = mx.nd.ones((2, WIDTH))
    with pytest.raises(ValueError, match="scope=3 does not divide"), autograd.record():
        network("imperative", scope=3)(x)
    with mock.patch.dict(os.environ, BYTEPS_SYNC_BN_GLOBAL=str(RANK % 2), SYNCBN_NODE="not met before"):
        imperative, hybridized = network("imperative"), network()
    with pytest.raises(SyncError, match="disagree on BYTEPS_SYNC_BN_GLOBAL"), autograd.record():
        imperative(x)
    with engine_error("SyncError: the ranks disagree on BYTEPS_SYNC_BN_GLOBAL"), autograd.record():
        hybridized(x).asnumpy()
    with pytest.raises(ValueError, match="stays within this process"), autograd.record():
        cross_device_batch_norm([x], imperative[0])


def numpy_interface():
    mx.npx.set_np()
    try:
        xs, dys = make_shards((0, *UNEQUAL[1:]))
        expected = oracle.batch_norm(xs, dys, np.ones(WIDTH), np.zeros(WIDTH), axis=1)
        for mode in MODES:
            net, x = make_network(SyncBatchNorm(), mode), mx.np.array(xs[RANK])
            x.attach_grad()
            with autograd.record():
                y = net(x)
            y.backward(mx.np.array(dys[RANK]))
            assert isinstance(y, mx.np.ndarray)
            assert_close(y.asnumpy(), expected.y[RANK])
            assert_close(x.grad.asnumpy(), expected.dx[RANK])
    finally:
        mx.npx.reset_np()


# Each of the checks below must be the last of its job.


def exit_with_operators_pending():
    net = prepare(Branches([make_layer() for _ in range(3)]), "hybridized")
    with autograd.record():
        outputs = net(*[mx.nd.ones((2, WIDTH))] * 3)
    autograd.backward(outputs)


def different_layers():
    head, neck = network(prefix="head_"), network(prefix="neck_")
    for net in (head, neck):
        check_step(net, *make_shards(UNEQUAL), RANK, EVERYONE)
    net = (head, neck)[RANK]
    before = running(net[0])
    for _ in range(2):
        with engine_error(r"layer 'head' \(forward\) on rank 0 met layer 'neck' \(forward\) on rank 1"):
            check_step(net, *make_shards(UNEQUAL), RANK, EVERYONE)
    assert (running(net[0]) == before).all()


def different_widths():
    net = make_network(SyncBatchNorm(prefix="body_"), "imperative")
    with engine_error("'body'.* with 3 channels on rank 0 met .* with 4 channels on rank 1"), autograd.record():
        net(mx.nd.ones((2, 3 + RANK))).asnumpy()


def a_skipped_backward_pass_times_out():
    with mock.patch.dict(os.environ, SYNCBN_TIMEOUT="2"):
        net = network(prefix="body_")
    x = mx.nd.ones((2, WIDTH))
    WORLD.Barrier()
    with autograd.record():
        y = net(x)
    y.wait_to_read()
    mine, theirs = ("backward", "forward") if RANK == 0 else ("forward", "backward")
    text = rf"for rank {1 - RANK} in layer 'body' \({mine}\).*SYNCBN_TIMEOUT.* has reached layer 'body' \({theirs}\)"
    with engine_error(text):
        if RANK == 0:
            y.backward()
        else:
            with autograd.record():
                net(x)


def a_rank_misses_the_set_up():
    with mock.patch.dict(os.environ, SYNCBN_TIMEOUT="0.3"):
        net = network("imperative", prefix="body_")
    if RANK == 0:
        with pytest.raises(SyncError, match=r"the set-up of layer 'body'.*SYNCBN_TIMEOUT"), autograd.record():
            net(mx.nd.ones((2, WIDTH)))
    # Not a collective, which would meet the one that rank 0 has left open.
    WORLD.sendrecv(None, 1 - RANK, source=1 - RANK)


if __name__ == "__main__":
    for name in sys.argv[1:]:
        globals()[name]()
        sys.stdout.write(f"passed {name}\n")
        sys.stdout.flush()
