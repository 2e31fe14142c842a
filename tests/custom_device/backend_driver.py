"""CPU tensors on a list-only backend."""

from tests.custom_device import backends
from tests.rig import torch_driver

ADAPTER, nodes, launch = torch_driver.ADAPTER, torch_driver.nodes, torch_driver.launch
LAYOUTS = ["2+2"]
SWEEPS = {"transport": ("SYNCBN_TRANSPORT", ["runtime"])}  # shared memory would leave the backend idle


def start(folder):
    return backends.start(folder, "cpu")
