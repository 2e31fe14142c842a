"""Launches moments.cu."""

from __future__ import annotations

import torch
from torch import Tensor

from syncbn_core import Moments

from ...common.layout import DTYPE_CODES, Dense
from .nvrtc import Launch
from .source import THREADS

_ENOUGH_BLOCKS = 1024  # to keep the largest GPUs busy
_MOST_PARTS = 256
_WARP = 32
_VALUES_PER_THREAD = 64  # below this, a second launch costs more than it saves


class MomentsKernel:
    """Its launches for input like `x`."""

    @staticmethod
    def takes(x: Tensor) -> bool:
        """For float64, torch's kernel is as good."""
        return x.dtype != torch.float64 and x.numel() > 0 and Dense(x).sizes[2] < 2**30

    def __init__(self, x: Tensor, launch: Launch) -> None:
        self._launch = launch
        self._dense = Dense(x)
        outer, channels, inner = self._dense.sizes
        self.count = outer * inner
        lanes = 1 if inner >= _WARP else min(64, 1 << (channels - 1).bit_length())
        groups = -(-channels // lanes)
        worthwhile = self.count * lanes // (THREADS * _VALUES_PER_THREAD)
        parts = max(1, min(_MOST_PARTS, _ENOUGH_BLOCKS // groups, worthwhile))
        self.partial_words = 0 if parts == 1 else parts * 2 * channels
        self._blocks, self._joining_blocks = groups * parts, -(-channels * _WARP // THREADS)
        self._shape, self._cut = (DTYPE_CODES[x.dtype], outer, channels, inner), (parts, lanes)

    def start(self, x: Tensor, moments: int, partials: int) -> None:
        """These are addresses: of two float64 rows for the mean and M2, and of `partial_words` more to work in."""
        if not self._dense.fits_input:
            [x] = self._dense.arrange(x)
        fields = (x.data_ptr(), *self._shape, moments, partials, *self._cut)
        self._launch("local_moments", self._blocks, *fields)
        if self.partial_words:
            self._launch("join_parts", self._joining_blocks, *fields)

    def moments(self, x: Tensor) -> Moments:
        width = x.shape[1]
        words = x.new_empty(2 * width + self.partial_words, dtype=torch.float64)
        mean, m2, _ = words.split_with_sizes((width, width, self.partial_words))
        self.start(x, words.data_ptr(), words.data_ptr() + 2 * mean.nbytes)
        return Moments(self.count, mean, m2)
