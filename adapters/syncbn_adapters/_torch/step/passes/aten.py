"""torch's own fused kernels, for CPU and CUDA where ours cannot be had. Not for masks or empty batches."""

from __future__ import annotations

from typing import final

import torch
from torch import Tensor

from syncbn_core import GradientSums
from syncbn_core.backward import GradientFactors
from syncbn_core.moments import CentredSums

from ...common.layout import arranged, is_channels_last, laid_out_like, working_dtype
from .portable import PortablePasses, beside, offsets_from


@final
class AtenPasses(PortablePasses):
    kernel_set = "aten"

    def sums(self, x: Tensor, mask: Tensor | None) -> CentredSums:
        count = x.numel() // x.shape[1]
        mean, variance = self._mean_and_variance(x, count)
        offsets = offsets_from(mean, x, None)
        return CentredSums(count, mean, offsets, variance * count + offsets * offsets / count)

    def _mean_and_variance(self, x: Tensor, count: int) -> tuple[Tensor, Tensor]:
        x = x.to(working_dtype(x))  # half input would give half statistics
        if x.is_contiguous() and count > x.shape[0] and x.dtype == torch.float32:
            return torch.batch_norm_update_stats(x, None, None, 0.0)
        # For other layouts that kernel sums in the input's own precision, which is too coarse at a large mean.
        variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
        return mean, variance

    def normalize(self, x: Tensor, mask: Tensor | None, mean: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
        mean, scale, shift = beside(x, mean), beside(x, scale), None if shift is None else beside(x, shift)
        # Not eval-mode batch_norm: it folds the mean into the shift, and loses the digits of a narrow channel.
        y = x - _spread(mean, x)
        y = (
            y.mul_(_spread(scale, x))
            if shift is None
            else torch.addcmul(_spread(shift, x), y, _spread(scale, x), out=y)
        )
        return laid_out_like(x, y.to(x.dtype))

    def gradient_sums(self, dy: Tensor, x: Tensor, mask: Tensor | None, mean: Tensor) -> tuple[GradientSums, Tensor]:
        channels_last = is_channels_last(x)
        dy = arranged(dy, channels_last)
        return self._sums(dy, arranged(x, channels_last), beside(x, mean)), dy

    def _sums(self, dy: Tensor, x: Tensor, mean: Tensor) -> GradientSums:
        ones = torch.ones_like(mean)
        _, sum_dy_centred, sum_dy = torch.ops.aten.native_batch_norm_backward.default(
            dy.to(mean.dtype), x.to(mean.dtype), ones, None, None, mean, ones, True, 0.0, [False, True, True]
        )
        return GradientSums(sum_dy, sum_dy_centred)

    def input_gradient(
        self, dy: Tensor, x: Tensor, mask: Tensor | None, mean: Tensor, factors: GradientFactors
    ) -> Tensor:
        scale, mean_dy, slope = (_spread(beside(x, factor), x) for factor in factors)
        dx = x - _spread(beside(x, mean), x)
        torch.addcmul(-mean_dy, dx, -slope, out=dx)
        return laid_out_like(x, dx.add_(dy).mul_(scale).to(x.dtype))


def _spread(vector: Tensor, x: Tensor) -> Tensor:
    return vector.view(-1, *(1,) * (x.dim() - 2))
