"""The rig's driver for Horovod's MPI controller under `mpirun`, which deals ranks out to equal nodes in turn."""

import sys
from pathlib import Path

from tests.runtimes.horovod import driver as gloo
from tests.runtimes.launched.job import ISOLATE, node_sizes, rank_command

ADAPTER = gloo.ADAPTER
LAYOUTS = ["2+2"]
MOVES_BYTES_ONLY = True
ERROR_FOR_A_DEAD_PEER = "SyncError"  # at the timeout: MPI does not notice
MPIRUN = [str(Path(sys.executable).with_name("mpirun")), "-launcher", "fork", "-iface", "lo"]
start, distribute = gloo.start, gloo.distribute


def is_round_robin(layout):
    return len(set(node_sizes(layout))) == 1


def nodes(layout):
    sizes = node_sizes(layout)
    return [rank % len(sizes) for rank in range(sum(sizes))] if is_round_robin(layout) else gloo.nodes(layout)


def launch(layout, worker):
    hosts = ",".join(gloo.HOSTS[: len(node_sizes(layout))]) if is_round_robin(layout) else gloo.slots(layout)
    placement = ["-hosts", hosts, "-np", str(len(nodes(layout)))]
    return [([ISOLATE, *MPIRUN, *placement, *rank_command(layout, worker)], gloo.variables(layout))]
