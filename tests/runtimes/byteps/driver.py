"""The rig's driver for BytePS: a scheduler, a server and one `bpslaunch` for each node."""

import itertools
import os
import sys
from pathlib import Path

from tests.runtimes.launched.job import node_sizes, rank_command

ADAPTER = "syncbn_adapters.byteps"
LAYOUTS = ["2+2"]
SWEEPS = {"kernels": ("SYNCBN_KERNELS", ["native"])}  # the other sets send the same messages
ERROR_FOR_A_DEAD_PEER = "SyncError"  # at the timeout: BytePS does not notice

_models = itertools.count()


def nodes(layout):
    return [node for node, size in enumerate(node_sizes(layout)) for _ in range(size)]


def launch(layout, worker):
    cluster = [str(Path(__file__).with_name("cluster")), " ".join(map(str, node_sizes(layout)))]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return [([*cluster, *rank_command(layout, worker)], {"PATH": path})]


def start(folder):
    import byteps.torch as bps

    from tests.runtimes.byteps import gil_cure

    gil_cure.apply()
    bps.init()
    return bps.rank()


def distribute(model, optimizer):
    import byteps.torch as bps

    # A name keeps its first size and dtype for the whole job, so each model needs names of its own.
    named = model.named_parameters(prefix=f"model{next(_models)}")
    return model, bps.DistributedOptimizer(optimizer, named_parameters=named)
