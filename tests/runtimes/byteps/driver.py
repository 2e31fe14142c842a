"""The rig's driver for BytePS: a scheduler, a server and one `bpslaunch` for each node.

BytePS cannot run on unequal nodes. Those are one worker, which still uses the server, cut up by SYNCBN_NODE.
"""

import itertools
import os
import sys
from pathlib import Path

from tests.runtimes.launched.job import node_sizes, rank_command

ADAPTER = "syncbn_adapters.byteps"
LAYOUTS = ["2+2", "2+2 summed"]
MORE_LAYOUTS = ["3+1"]
MOVES_BYTES_ONLY = True
ERROR_FOR_A_DEAD_PEER = "SyncError"  # at the timeout: BytePS does not notice

_models = itertools.count()


def nodes(layout):
    return [node for node, size in enumerate(node_sizes(layout)) for _ in range(size)]


def launch(layout, worker):
    sizes, variables = node_sizes(layout), {}
    if len(set(sizes)) > 1 and "as given" not in layout:
        variables = {"BYTEPS_FORCE_DISTRIBUTED": "1", "TEST_NODES": " ".join(map(str, nodes(layout)))}
        sizes = [sum(sizes)]
    cluster = [str(Path(__file__).with_name("cluster")), " ".join(map(str, sizes))]
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    return [([*cluster, *rank_command(layout, worker)], {"PATH": path, **variables})]


def start(folder):
    import byteps.torch as bps

    from tests.runtimes.byteps import gil_cure

    gil_cure.apply()
    bps.init()
    if "TEST_NODES" in os.environ:
        os.environ["SYNCBN_NODE"] = os.environ["TEST_NODES"].split()[bps.rank()]
    return bps.rank()


def distribute(model, optimizer):
    import byteps.torch as bps

    # A name keeps its first size and dtype for the whole job, so each model needs names of its own.
    named = model.named_parameters(prefix=f"model{next(_models)}")
    return model, bps.DistributedOptimizer(optimizer, named_parameters=named)
