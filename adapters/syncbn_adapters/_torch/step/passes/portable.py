"""Ordinary tensor operations only, straight from the core: for any device, for masks and for empty batches."""

from __future__ import annotations

from typing import final

from torch import Tensor

from syncbn_core import GradientSums, Moments, local_gradient_sums, local_moments
from syncbn_core.arrays import Channels
from syncbn_core.backward import GradientFactors, apply_gradient_factors
from syncbn_core.moments import scale_and_shift

from ...common.layout import laid_out_like
from .base import Passes, beside, refined_mean


@final
class PortablePasses(Passes):
    kernel_set = "portable"

    def moments(self, x: Tensor, mask: Tensor | None) -> Moments:
        moments = local_moments(x, mask=mask)
        # As an integer, since float32 stops counting at 2**24.
        count = x.numel() // x.shape[1] if mask is None else mask.sum()
        return Moments(count, refined_mean(x, mask, moments.mean, count), moments.m2)

    def normalize(self, x: Tensor, mask: Tensor | None, mean: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
        shift = None if shift is None else beside(x, shift)
        return laid_out_like(x, scale_and_shift(x, beside(x, mean), beside(x, scale), shift, Channels(x, 1, mask)))

    def gradient_sums(self, dy: Tensor, x: Tensor, mask: Tensor | None, mean: Tensor) -> tuple[GradientSums, Tensor]:
        return local_gradient_sums(dy, x, beside(x, mean), mask=mask), dy

    def input_gradient(
        self, dy: Tensor, x: Tensor, mask: Tensor | None, mean: Tensor, factors: GradientFactors
    ) -> Tensor:
        factors = GradientFactors(*(beside(x, factor) for factor in factors))
        return laid_out_like(x, apply_gradient_factors(dy, x, beside(x, mean), factors, Channels(x, 1, mask)))
