"""torch.distributed on the oldest torch."""

from tests.rig.torch_driver import ADAPTER, distribute, launch, nodes, start  # noqa: F401

LAYOUTS = ["2"]
MORE_LAYOUTS = ["2+2"]
