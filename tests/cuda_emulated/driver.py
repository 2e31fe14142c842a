"""Emulated CUDA tensors over Gloo."""

from tests.cuda_emulated import emulation
from tests.gpu.driver import ADAPTER, DEVICE, SWEEPS, distribute, launch, nodes  # noqa: F401
from tests.rig import torch_driver

LAYOUTS = ["2"]
MORE_LAYOUTS = ["2 summed"]  # test_four_ranks.py and test_as_on_a_gpu.py have the allreduce


def start(folder):
    emulation.install()
    return torch_driver.start(folder)
