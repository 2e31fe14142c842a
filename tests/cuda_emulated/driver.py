"""Emulated CUDA tensors over Gloo, or over the stand-in for NCCL if the layout has that word."""

import os

from tests.cuda_emulated import emulation
from tests.cuda_emulated.emulation.torch_cuda import NCCL
from tests.gpu.driver import ADAPTER, DEVICE, SWEEPS, distribute, launch, nodes  # noqa: F401
from tests.rig import torch_driver

LAYOUTS = ["2"]
MORE_LAYOUTS = ["2+2", "2 nccl"]  # test_four_ranks.py has the tests in which those matter


def start(folder, has_nvrtc=True):
    emulation.install(has_nvrtc)
    return torch_driver.start(folder, NCCL if os.environ["TEST_BACKEND"] == "nccl" else "gloo")
