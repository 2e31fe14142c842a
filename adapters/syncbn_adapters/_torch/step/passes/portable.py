"""The four passes over the activations, straight from the core: for any device, for masks and for empty batches."""

from __future__ import annotations

import torch
from torch import Tensor

from syncbn_core import GradientSums, local_gradient_sums, local_moments
from syncbn_core.arrays import Channels, widen
from syncbn_core.backward import GradientFactors, apply_gradient_factors
from syncbn_core.moments import CentredSums, scale_and_shift

from ...common.layout import has_float64, laid_out_like, working_dtype


class PortablePasses:
    kernel_set = "portable"  # as SYNCBN_KERNELS names it

    def sums(self, x: Tensor, mask: Tensor | None) -> CentredSums:
        _, mean, m2 = local_moments(x, mask=mask)
        return CentredSums(count_of(x, mask), mean, offsets_from(mean, x, mask), m2)

    def normalize(self, x: Tensor, mask: Tensor | None, mean: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
        """(x - mean) * scale + shift, as a fresh tensor in the dtype and layout of `x`."""
        shift = None if shift is None else beside(x, shift)
        return laid_out_like(x, scale_and_shift(x, beside(x, mean), beside(x, scale), shift, Channels(x, 1, mask)))

    def gradient_sums(self, dy: Tensor, x: Tensor, mask: Tensor | None, mean: Tensor) -> tuple[GradientSums, Tensor]:
        """This rank's sums, and `dy` in the layout that `input_gradient` wants."""
        return local_gradient_sums(dy, x, beside(x, mean), mask=mask), dy

    def input_gradient(
        self, dy: Tensor, x: Tensor, mask: Tensor | None, mean: Tensor, factors: GradientFactors
    ) -> Tensor:
        factors = GradientFactors(*(beside(x, factor) for factor in factors))
        return laid_out_like(x, apply_gradient_factors(dy, x, beside(x, mean), factors, Channels(x, 1, mask)))


def beside(x: Tensor, vector: Tensor) -> Tensor:
    """A per-channel vector that can meet `x` without widening it past float32."""
    dtype = working_dtype(x)
    return vector if vector.dtype == dtype else vector.to(dtype)


def count_of(x: Tensor, mask: Tensor | None) -> Tensor | int:
    """As an integer, since float32 stops counting at 2**24."""
    return x.numel() // x.shape[1] if mask is None else mask.sum()


def offsets_from(mean: Tensor, x: Tensor, mask: Tensor | None) -> Tensor:
    """Their sum has the digits that a float32 mean lacks."""
    if mean.dtype == torch.float64:
        return torch.zeros_like(mean)
    channels = Channels(x, 1, mask)
    offsets: Tensor = channels.sum(channels.keep(widen(x) - channels.spread(mean)))
    return offsets


def widened(sums: CentredSums) -> CentredSums:
    """As float64, where the device has that."""
    return CentredSums(sums.count, *(vector.double() for vector in sums[1:])) if has_float64(sums.centre) else sums
