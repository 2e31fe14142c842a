"""The kernels as functions of [outer, channels, inner] NumPy arrays. Outputs start as NaN, so a gap shows."""

from dataclasses import dataclass

import numpy as np

from syncbn_adapters._native import extension
from tests.native.arrays import Dtype, activation, fenced


def channel_sums(terms):
    """NumPy sums pairwise, and so accurately, only along a contiguous axis."""
    outer, channels, inner = terms.shape
    return np.ascontiguousarray(terms.transpose(1, 0, 2)).reshape(channels, outer * inner).sum(axis=1)


@dataclass
class Kernels:
    dtype: Dtype
    threads: int = 1
    fence: bool = True  # off, arrays come from malloc, where AddressSanitizer watches both ends

    def store(self, values):
        return self._place(self.dtype.encode(values))

    def moments(self, x):
        mean, m2 = self._blank_vectors(x)
        extension.moments(self._plan(x), activation(x), mean, m2)
        return mean, m2

    def normalize(self, x, mean, scale, shift=None, residual=None, relu=False):
        y = self._blank_like(x)
        extension.normalize(self._plan(x), activation(x), activation(residual), activation(y), mean, scale, shift, relu)
        return y

    def gradient_sums(self, dy, x, mean, y=None):
        gated = None if y is None else self._blank_like(x)
        sums = self._blank_vectors(x)
        extension.gradient_sums(self._plan(x), *map(activation, (dy, x, y, gated)), mean, *sums)
        return (*sums, gated)

    def input_gradient(self, dy, x, mean, scale, mean_dy, slope, in_place=False):
        dx = dy if in_place else self._blank_like(x)
        extension.input_gradient(self._plan(x), *map(activation, (dy, x, dx)), mean, scale, mean_dy, slope)
        return dx

    def _plan(self, x):
        return (self.dtype.code, *x.shape, self.threads)

    def _place(self, array):
        return fenced(array) if self.fence else array.copy()

    def _blank_like(self, x):
        return self._place(np.broadcast_to(self.dtype.encode([np.nan])[0], x.shape))

    def _blank_vectors(self, x):
        return [self._place(np.full(x.shape[1], np.nan)) for _ in range(2)]
