"""CUDA tensors under torch.distributed, with all ranks on one GPU.

The backend is Gloo, or NCCL if the layout has that word. NCCL refuses two ranks of one host on one GPU, so each rank
poses as a host of its own, and they use sockets.
"""

import os
import warnings

from tests.rig import torch_driver
from tests.rig.torch_driver import ADAPTER, distribute, nodes  # noqa: F401

DEVICE = "cuda"
LAYOUTS = ["2", "2+2", "2 nccl"]
SWEEPS = {"kernels": ("SYNCBN_KERNELS", ["native", "aten", "portable"]), "transport": ("SYNCBN_TRANSPORT", ["auto"])}


def launch(layout, worker):
    backend = "nccl" if "nccl" in layout else "gloo"
    return [
        (command, {**variables, "TEST_BACKEND": backend, "NCCL_HOSTID": f"host{variables['RANK']}"})
        for command, variables in torch_driver.launch(layout, worker)
    ]


def refuse_to_fall_back():
    """Or torch's operations, or the runtime, would pass the tests of our kernels and of the mailbox."""
    warnings.filterwarnings("error", "syncbn's CUDA kernels|.* cannot exchange through a mailbox")


def start(folder):
    refuse_to_fall_back()
    return torch_driver.start(folder, os.environ["TEST_BACKEND"])
