"""The two dense layouts that the fast kernels know: channels first and channels last, for any number of axes."""

from __future__ import annotations

import torch
from torch import Tensor


def is_channels_last(x: Tensor) -> bool:
    """Also true of a slice of a channels-last tensor, so that its copy stays channels-last."""
    if x.is_contiguous() or x.dim() < 3:
        return False
    strides = x.stride()
    if strides[1] == 1:
        return True
    spatial = [stride for size, stride in zip(x.shape[2:], strides[2:]) if size > 1]
    return bool(spatial) and 0 < strides[1] < min(spatial)


def arranged(tensor: Tensor, channels_last: bool) -> Tensor:
    """`tensor` itself if it is dense in that layout, or else a copy that is."""
    if not channels_last:
        return tensor.contiguous()
    if tensor.dim() == 4 and tensor.is_contiguous(memory_format=torch.channels_last):
        return tensor
    return tensor.movedim(1, -1).contiguous().movedim(-1, 1)


def laid_out_like(x: Tensor, result: Tensor) -> Tensor:
    return arranged(result, is_channels_last(x))
