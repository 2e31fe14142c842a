"""Launches moments.cu."""

from __future__ import annotations

import torch
from torch import Tensor

from syncbn_core import Moments

from ..kernels.layout import DTYPE_CODES, dense
from .nvrtc import launcher
from .source import THREADS

_ENOUGH_BLOCKS = 1024  # to keep the largest GPUs busy
_MOST_PARTS = 256
_WARP = 32
_VALUES_PER_THREAD = 64  # below this, a second launch costs more than it saves


def local_moments(x: Tensor) -> Moments | None:
    """In float64, of a batch that is not empty. None where torch's kernel must do, or is as good."""
    launch = launcher(x.get_device())
    if launch is None or x.dtype == torch.float64:
        return None
    x, outer, channels, inner = dense(x)
    if inner >= 2**30:
        return None
    count = outer * inner
    lanes = 1 if inner >= _WARP else min(64, 1 << (channels - 1).bit_length())
    groups = -(-channels // lanes)
    parts = max(1, min(_MOST_PARTS, _ENOUGH_BLOCKS // groups, count * lanes // (THREADS * _VALUES_PER_THREAD)))
    moments = x.new_empty((2, channels), dtype=torch.float64)
    partials = moments if parts == 1 else moments.new_empty((parts, 2, channels))
    activations = (x.data_ptr(), DTYPE_CODES[x.dtype], outer, channels, inner)
    fields = (*activations, moments.data_ptr(), partials.data_ptr(), parts, lanes)
    launch("local_moments", groups * parts, *fields)
    if parts > 1:
        launch("join_parts", -(-channels * _WARP // THREADS), *fields)
    return Moments(count, *moments.unbind())
