"""The rig's driver for one real torchrun on each node."""

import os

from tests.rig.torch_driver import ADAPTER, distribute, nodes  # noqa: F401
from tests.rig.torchrun import launchers
from tests.runtimes.launched.job import node_sizes

LAYOUTS = ["3+1", "3+1 summed"]
MORE_LAYOUTS = ["2+2"]  # which `make test` has, without torchrun
MOVES_BYTES_ONLY = True


def launch(layout, worker):
    return [([*launcher, "--no-python", *worker], {}) for launcher in launchers(node_sizes(layout))]


def start(folder):
    import torch.distributed as dist

    dist.init_process_group("gloo")
    return int(os.environ["RANK"])
