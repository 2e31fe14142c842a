"""The four passes over the activations, and what their implementations share."""

from __future__ import annotations

from abc import ABC, abstractmethod

import torch
from torch import Tensor

from syncbn_core import GradientSums, Moments
from syncbn_core.backward import GradientFactors
from syncbn_core.moments import local_remainder

from ...common.layout import has_float64, working_dtype


class Passes(ABC):
    kernel_set: str  # as SYNCBN_KERNELS names it

    @abstractmethod
    def moments(self, x: Tensor, mask: Tensor | None) -> Moments:
        """This rank's moments. The count may be a Python int."""

    @abstractmethod
    def normalize(self, x: Tensor, mask: Tensor | None, mean: Tensor, scale: Tensor, shift: Tensor | None) -> Tensor:
        """(x - mean) * scale + shift, as a fresh tensor in the dtype and layout of `x`."""

    @abstractmethod
    def gradient_sums(self, dy: Tensor, x: Tensor, mask: Tensor | None, mean: Tensor) -> tuple[GradientSums, Tensor]:
        """This rank's sums, and `dy` in the layout that `input_gradient` wants."""

    @abstractmethod
    def input_gradient(
        self, dy: Tensor, x: Tensor, mask: Tensor | None, mean: Tensor, factors: GradientFactors
    ) -> Tensor:
        """In the dtype and layout of `x`."""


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
