"""Four ranks open what the first release (dcd42b7) stored after one step, and train on.

The files in stored/ are kept as they were written. The blocks hold their settings as a tuple, by position.
"""

import pickle
from pathlib import Path

import mxnet as mx
import numpy as np
from mxnet import gluon

from tests.runtimes import numpy_oracle as oracle
from tests.runtimes.mxnet.cases import BETA, GAMMA, MOMENTUM, check_step, make_shards, running, train_step
from tests.runtimes.mxnet.mpi_job import EVERYONE, RANK, UNEQUAL, network
from tests.runtimes.numpy_oracle import assert_close

STORED = Path(__file__).with_name("stored")


def train_on(net, group):
    first = oracle.batch_norm(*make_shards([5], seed=9), GAMMA, BETA, axis=1)
    assert_close(running(net[0]), MOMENTUM * np.array([[0], [1]]) + (1 - MOMENTUM) * np.stack([first.mean, first.var]))
    check_step(net, *make_shards(UNEQUAL), RANK, group)


def pickled_blocks():
    blocks = pickle.loads((STORED / "blocks.pickle").read_bytes())
    settings = blocks["flags"]._link._request.settings
    assert (settings.sync_globally, settings.skip, settings.debug) == (True, False, False)
    assert (settings.node, settings.timeout, settings.kernels) == ("stored", 77, "portable")
    assert settings.scope is None
    for name, group in (("flags", EVERYONE), ("skipped", (RANK,)), ("pairs", (0, 1) if RANK < 2 else (2, 3))):
        net = gluon.nn.HybridSequential()
        net.add(blocks[name])
        net.collect_params().reset_ctx(mx.cpu())  # any unpickled Gluon parameter needs this to get gradients
        train_on(net, group)


def saved_parameters():
    net = network(scope="global")
    net.load_parameters(str(STORED / "network.params"))
    train_on(net, EVERYONE)


def exported_symbol():
    net = gluon.SymbolBlock.imports(str(STORED / "exported-symbol.json"), "data", str(STORED / "exported-0000.params"))
    xs, dys = make_shards(UNEQUAL)
    y, dx = train_step(net, xs[RANK], dys[RANK])
    expected = oracle.batch_norm(xs, dys, GAMMA, BETA, axis=1)
    assert_close(y, expected.y[RANK])
    assert_close(dx, expected.dx[RANK])


if __name__ == "__main__":
    pickled_blocks()
    saved_parameters()
    exported_symbol()
    print("trained on", flush=True)
