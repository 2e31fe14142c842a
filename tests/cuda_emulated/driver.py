"""Emulated CUDA tensors over Gloo, or over the stand-in for NCCL if the layout has that word."""

import os

from tests.cuda_emulated import emulation
from tests.cuda_emulated.emulation.torch_cuda import NCCL
from tests.gpu.driver import ADAPTER, DEVICE, distribute, launch, nodes, refuse_to_fall_back  # noqa: F401
from tests.rig import torch_driver

LAYOUTS = ["2"]
MORE_LAYOUTS = ["2+2", "2 nccl"]  # test_four_ranks.py has the tests in which those matter
# test_without_nvrtc.py has torch's operations, which `make test-gpu` and the CPU's tests sweep as well.
SWEEPS = {"kernels": ("SYNCBN_KERNELS", ["native"]), "transport": ("SYNCBN_TRANSPORT", ["auto"])}


def start(folder, has_nvrtc=True):
    emulation.install(has_nvrtc)
    if has_nvrtc:
        refuse_to_fall_back()
    return torch_driver.start(folder, NCCL if os.environ["TEST_BACKEND"] == "nccl" else "gloo")
