"""CUDA tensors over Gloo, which lets several ranks share one GPU."""

from tests.rig.torch_driver import ADAPTER, distribute, launch, nodes, start  # noqa: F401

DEVICE = "cuda"
LAYOUTS = ["2", "2 summed"]
SWEEPS = {"kernels": ("SYNCBN_KERNELS", ["aten", "portable"]), "transport": ("SYNCBN_TRANSPORT", ["auto"])}
