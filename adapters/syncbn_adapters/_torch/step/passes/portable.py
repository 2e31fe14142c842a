"""The four passes over the activations, straight from the core: for any device, for masks and for empty batches."""

from __future__ import annotations

import torch
from torch import Tensor

from syncbn_core import GradientSums, Moments, local_gradient_sums, local_moments
from syncbn_core.arrays import Channels
from syncbn_core.backward import GradientFactors, apply_gradient_factors
from syncbn_core.moments import local_remainder, scale_and_shift

from ...common.layout import has_float64, laid_out_like, working_dtype
from ..cuda.moments import MomentsKernel


class PortablePasses:
    kernel_set = "portable"  # as SYNCBN_KERNELS names it
    moments_kernel: MomentsKernel | None = None  # which a reducer may launch in place of `moments`

    def moments(self, x: Tensor, mask: Tensor | None) -> Moments:
        moments = local_moments(x, mask=mask)
        # As an integer, since float32 stops counting at 2**24.
        count = x.numel() // x.shape[1] if mask is None else mask.sum()
        return Moments(count, refined_mean(x, mask, moments.mean, count), moments.m2)

    def remainder(self, x: Tensor, mask: Tensor | None, moments: Moments) -> Tensor:
        """What the mean of `moments` lacks, on a device without float64."""
        remainder: Tensor = local_remainder(x.detach(), moments, mask=mask)
        return remainder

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


def refined_mean(x: Tensor, mask: Tensor | None, mean: Tensor, count: Tensor | int) -> Tensor:
    """A float32 mean with the digits that it lacks, where the device has float64."""
    if mean.dtype == torch.float64 or not has_float64(x):
        return mean
    refined: Tensor = mean.double() + local_remainder(x, Moments(count, mean, None), mask=mask)
    return refined
