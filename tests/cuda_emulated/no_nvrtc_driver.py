"""Emulated CUDA where our kernels cannot be had, as on ROCm."""

import functools

from tests.cuda_emulated import driver
from tests.gpu.driver import ADAPTER, DEVICE, launch, nodes  # noqa: F401

LAYOUTS = ["2 nccl"]
SWEEPS = {"kernels": ("SYNCBN_KERNELS", ["auto"]), "transport": ("SYNCBN_TRANSPORT", ["auto"])}

start = functools.partial(driver.start, has_nvrtc=False)
