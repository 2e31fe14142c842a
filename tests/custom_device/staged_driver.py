"""The toy device on Gloo, which refuses it, so that messages pass through the host."""

from tests.custom_device import toy_device
from tests.rig import torch_driver

ADAPTER, nodes, launch = torch_driver.ADAPTER, torch_driver.nodes, torch_driver.launch
DEVICE = toy_device.DEVICE
LAYOUTS = ["2+2"]
SWEEPS = {"transport": ("SYNCBN_TRANSPORT", ["auto"])}  # which is shared memory within a node, and Gloo between them


def start(folder):
    toy_device.register()
    return torch_driver.start(folder)
