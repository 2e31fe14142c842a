"""Each pass of a native step as a function of [outer, channels, inner] NumPy arrays.

Sums are read from the step's message, and factors are put in its answer. Outputs start as NaN, so a gap shows.
"""

from dataclasses import dataclass

import numpy as np
import torch
from torch.nn import functional

from syncbn_adapters._native import extension
from syncbn_core.message import HEADER_WORDS, read_moments, write_message
from tests.native.arrays import FLOAT64, Dtype, fenced, memory

HEADER = np.zeros(HEADER_WORDS)

RELU, SILU = ("relu", 0.0), ("silu", 0.0)
ACTIVATIONS = {
    RELU: functional.relu,
    ("relu6", 0.0): functional.relu6,
    ("leaky_relu", -0.25): lambda z: functional.leaky_relu(z, -0.25),
    ("hardswish", 0.0): functional.hardswish,
    SILU: functional.silu,
    ("gelu", 0.0): functional.gelu,
    ("gelu_tanh", 0.0): lambda z: functional.gelu(z, approximate="tanh"),
}


def activated(activation, z):
    """The values and the derivative, from torch in float64."""
    z = torch.tensor(z, dtype=torch.float64, requires_grad=True)
    y = z.clone() if activation is None else ACTIVATIONS[activation](z)
    return y.detach().numpy(), torch.autograd.grad(y.sum(), z)[0].numpy()


def peers(answer=None, sent=None):
    """Ranks that give this answer, or none but ourselves. They keep our message in the list `sent`."""

    def exchange(message):
        own = np.frombuffer(message)[None]
        (sent if sent is not None else []).append(own)
        return own if answer is None else answer

    return HEADER.tobytes(), None, exchange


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

    def moments(self, x, mask=None):
        sent = []
        extension.forward(*self._shared(x, mask), peers(sent=sent), None, None, 0.0, None)
        count, mean, m2 = read_moments(sent[0], x.shape[1])
        assert count == (x.shape[0] * x.shape[2] if mask is None else mask.sum())
        return mean[0], m2[0]

    def normalize(self, x, mean, scale, shift=None, residual=None, activation=None, mask=None):
        y = self._blank_like(x)
        extension.normalize(*self._shared(x, mask, mean, scale), (*map(memory, (y, shift, residual)), activation))
        return y

    def differs(self, y, x, mean, scale, shift=None, residual=None, mask=None):
        return extension.differs(*self._shared(x, mask, mean, scale), (*map(memory, (y, shift, residual)), None))

    def gradient_sums(self, dy, x, mean, mask=None, activation=None, scale=1.0, shift=None, residual=None, y=None):
        dz = None if activation is None else self._blank_like(x)
        output = activation and (*map(memory, (y, shift, residual)), activation)
        sums = [self._place(np.full(x.shape[1], np.nan)) for _ in range(2)]
        extension.backward(*self._shared(x, mask, mean, scale), None, output, *map(memory, (dy, dz, None, *sums)))
        return sums[1], sums[0], dz

    def checksum(self, y):
        return extension.checksum(*self._shared(y, None)[:3], None)

    def checksum_within(self, y, padded, sides):
        return extension.checksum(*self._shared(y, None)[:2], memory(padded), sides)

    def pad(self, y, sides):
        padded = self.store(np.full([*map(sum, sides)], np.nan))
        extension.pad(*self._shared(y, None)[:3], memory(padded), sides)
        return padded

    def input_gradient(self, dy, x, mean, scale, mean_dy, slope, in_place=False, mask=None):
        dx = dy if in_place else self._blank_like(x)
        group = peers(write_message(HEADER, [0], mean_dy, slope)[None])
        extension.backward(*self._shared(x, mask, mean, scale), group, None, *map(memory, (dy, None, dx, None, None)))
        return dx

    def _shared(self, x, mask, mean=0.0, scale=1.0):
        """With a count and an invstd of one, sums pass for factors and for the parameters' gradients."""
        statistics = np.ones((5, x.shape[1]))
        statistics[1], statistics[3] = mean, scale
        spec = (*x.shape, self.dtype.code, *[FLOAT64.code] * 4)
        mask = None if mask is None else self._place(mask)
        return spec, self.threads, memory(x), memory(mask), memory(self._place(statistics))

    def _place(self, array):
        return fenced(array) if self.fence else array.copy()

    def _blank_like(self, x):
        return self._place(np.broadcast_to(self.dtype.encode([np.nan])[0], x.shape))
