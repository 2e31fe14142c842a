"""What a layer that has trained is really using."""

from __future__ import annotations

from torch import Tensor, nn

from .._group import Group
from .._torch.kernels import select_kernels
from .._torch.layer import SyncBatchNorm


def describe_layer(layer: nn.Module, x: Tensor) -> tuple[Group, str]:
    """Its group, and the name of the kernel set that takes `x`."""
    assert isinstance(layer, SyncBatchNorm)
    site = layer._syncbn
    return site.group(x.device), select_kernels(site.request.settings.kernels, x, None).name
