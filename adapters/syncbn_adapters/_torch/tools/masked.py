"""A mask for layers inside code that does not pass one."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from torch import Tensor, nn

from ..call.modes import Masking, MaskSource
from ..convert.model import check_model
from ..layer.module import SyncBatchNorm


@contextmanager
def masked(model: nn.Module, mask: MaskSource) -> Iterator[None]:
    """In this block each synchronised layer of `model` takes `mask`, unless it is called with one of its own.

    The block applies to the calling thread.

    Args:
        mask: a boolean tensor with the shape of the layers' input without the channel axis, which is True where a
            value counts. Or a function of a layer's qualified name and its input, which returns that or None.
    """
    check_model(model, "masked")
    if not isinstance(mask, Tensor) and not callable(mask):
        raise TypeError(
            f"masked got a {type(mask).__name__}; pass a boolean tensor, or a function (name, input) -> mask or None"
        )
    names = {layer._syncbn: name for name, layer in model.named_modules() if isinstance(layer, SyncBatchNorm)}
    if not names:
        warnings.warn(f"masked found no synchronised layer in this {type(model).__name__}; convert it", stacklevel=3)
    with Masking(mask, names).entered():
        yield
