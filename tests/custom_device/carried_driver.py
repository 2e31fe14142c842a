"""The toy device, on a list-only backend that takes its tensors and no others."""

from tests.custom_device import backends, toy_device
from tests.rig import torch_driver

ADAPTER, nodes, launch = torch_driver.ADAPTER, torch_driver.nodes, torch_driver.launch
DEVICE = toy_device.DEVICE
LAYOUTS = ["2+2"]
SWEEPS = {"transport": ("SYNCBN_TRANSPORT", ["auto"])}  # a step is the same with either


def start(folder):
    toy_device.register()
    return backends.start(folder, toy_device.NAME)
