"""Emulated CUDA under SYNCBN_DEBUG, where a fault is reported by its own call."""

from tests.cuda_emulated.driver import ADAPTER, DEVICE, launch, nodes, start  # noqa: F401
from tests.gpu.debug_driver import LAYOUTS, SWEEPS  # noqa: F401
