"""The rig's driver for Horovod's Gloo controller under `horovodrun`.

Words after a layout choose a variant: "dynamic" enables process sets, "summed" is as in `rig.worker`, and
"unwatched" as in `launched.job`.
"""

import sys
from pathlib import Path

from tests.runtimes.launched.job import ISOLATE, node_sizes, rank_command

ADAPTER = "syncbn_adapters.horovod"
LAYOUTS = ["2+2", "3+1 summed"]
MORE_LAYOUTS = ["3+1"]
MOVES_BYTES_ONLY = True
ERROR_FOR_A_DEAD_PEER = "HorovodInternalError"
HOSTS = ["localhost", "127.0.0.1"]  # Horovod takes them for two nodes, and starts both without ssh
HOROVODRUN = [str(Path(sys.executable).with_name("horovodrun")), "--gloo", "--disable-cache"]


def nodes(layout):
    return [node for node, size in enumerate(node_sizes(layout)) for _ in range(size)]


def slots(layout):
    return ",".join(f"{host}:{size}" for host, size in zip(HOSTS, node_sizes(layout)))


def variables(layout):
    return {"HOROVOD_DYNAMIC_PROCESS_SETS": "1"} if "dynamic" in layout else {}


def launch(layout, worker):
    placement = ["-np", str(len(nodes(layout))), "-H", slots(layout)]
    return [([ISOLATE, *HOROVODRUN, *placement, *rank_command(layout, worker)], variables(layout))]


def start(folder):
    import horovod.torch as hvd

    hvd.init()
    return hvd.rank()


def distribute(model, optimizer):
    import horovod.torch as hvd

    return model, hvd.DistributedOptimizer(optimizer, named_parameters=model.named_parameters())
