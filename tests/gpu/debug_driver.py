"""The CUDA driver with the sweep over transports spent on SYNCBN_DEBUG instead."""

from tests.gpu.driver import ADAPTER, DEVICE, LAYOUTS, distribute, launch, nodes, start  # noqa: F401

SWEEPS = {"transport": ("SYNCBN_DEBUG", ["1"])}
