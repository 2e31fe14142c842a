"""One training step of one layer, on any device. Each way it has three parts: sum, merge and apply."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from syncbn_core import GradientSums, Moments
from syncbn_core.backward import GradientFactors
from syncbn_core.moments import CentredSums

from ..._sync.group import Envelope
from ..common.activation import activate, pull_back
from ..common.inputs import Gradients, Inputs, Statistics, replaced
from ..common.layout import laid_out_like
from .passes.portable import PortablePasses
from .reducers.core import Reduced
from .reducers.device import DeviceReducer
from .reducers.host import HostReducer

Kept = Any  # the rows of `Statistics`, as a tensor or in another form that the step's `as_rows` knows


class Step:
    """Made for one kind of inputs, and for any number of calls.

    Here the parts are torch's operations. A subclass has kernels for all three at once, and for those that are called
    alone. Every step sends the same messages, so the ranks of a group need not choose alike.
    """

    def __init__(self, device: torch.device, dtype: torch.dtype, passes: PortablePasses | None = None) -> None:
        self._passes = passes or PortablePasses()
        self._reducer = (HostReducer if device.type == "cpu" else DeviceReducer)(dtype)
        self.kernel_set = self._passes.kernel_set  # as SYNCBN_KERNELS names it

    # ---- Forward

    def forward(self, envelope: Envelope, inputs: Inputs, normalizes: bool = True) -> tuple[Tensor | None, Kept]:
        """The output, if it `normalizes`, and the group's statistics."""
        statistics = self.merge(envelope, inputs, self.sum(inputs))
        return self.apply(inputs, statistics) if normalizes else None, statistics

    def sum(self, inputs: Inputs) -> CentredSums:
        return self._passes.sums(inputs.x, inputs.mask)

    def merge(self, envelope: Envelope, inputs: Inputs, own: CentredSums) -> Kept:
        """The group's statistics. Nothing else moves the buffers."""
        if inputs.values_seen is not None:
            inputs.values_seen.add_(own.count)
        return self._reducer.reduce_moments(envelope, own, inputs)

    def apply(self, inputs: Inputs, statistics: Kept) -> Tensor:
        """The output, in the dtype and layout of `x`."""
        x, _, bias, residual, mask, activation = inputs[:6]
        fields = Statistics(*self.as_rows(statistics).unbind())
        z = self._passes.normalize(x, mask, fields.mean, fields.scale, bias)
        if residual is not None:
            z.add_(residual)
        return z if activation is None else laid_out_like(x, activate(z, *activation))

    # ---- Backward

    def backward(
        self,
        envelope: Envelope | None,
        inputs: Inputs,
        statistics: Kept,
        y: Tensor | None,
        dy: Tensor,
        needs: Sequence[bool],
    ) -> Gradients:
        """The gradients that `needs` asks for. Only that of the input takes an exchange, and has an `envelope`.

        `y` and the residual are those of `kept_for`.
        """
        if inputs.activation is not None:
            dy = pull_back(dy, self.activations_input(inputs, statistics, y), *inputs.activation)
        rows = self.as_rows(statistics)
        own, dy = self.sum_gradients(inputs, rows, dy)
        factors, dweight, dbias = self.merge_gradients(envelope, inputs, rows, own, needs)
        dx = None if factors is None else self.apply_gradients(inputs, rows, dy, factors)
        return dx, dweight, dbias, dy if needs[3] else None

    def sum_gradients(self, inputs: Inputs, rows: Tensor, dz: Tensor) -> tuple[GradientSums, Tensor]:
        """This rank's sums, and `dz` in the layout that `apply_gradients` wants."""
        return self._passes.gradient_sums(dz, inputs.x, inputs.mask, Statistics(*rows.unbind()).mean)

    def merge_gradients(
        self, envelope: Envelope | None, inputs: Inputs, rows: Tensor, own: GradientSums, needs: Sequence[bool]
    ) -> Reduced:
        """The factors of the input's gradient, if there is an `envelope`, and the parameters' gradients."""
        weight, bias = inputs.weight if needs[1] else None, inputs.bias if needs[2] else None
        return self._reducer.reduce_gradients(envelope, own, Statistics(*rows.unbind()), weight, bias)

    def apply_gradients(self, inputs: Inputs, rows: Tensor, dz: Tensor, factors: GradientFactors) -> Tensor:
        return self._passes.input_gradient(dz, inputs.x, inputs.mask, Statistics(*rows.unbind()).mean, factors)

    # ---- Merges whose results the caller applies

    def add_up(self, envelope: Envelope, own: GradientSums) -> tuple[Tensor, Tensor]:
        """Two vectors, summed over the group."""
        return self._reducer.sum_over_group(envelope, own)

    def merge_by_channel(self, envelope: Envelope, own: Tensor, channels: int) -> Moments:
        """`own` is a message's two vectors. End to end they hold each channel's count, then the means, then M2."""
        return self._reducer.merge_by_channel(envelope, own, channels)

    # ---- What backward keeps

    def as_rows(self, statistics: Kept) -> Tensor:
        rows: Tensor = statistics
        return rows

    def bias_as_it_was(self, bias: Tensor) -> Kept:
        """For `apply` and `backward`, which need the values that it had in the forward pass that has just run."""
        return bias.clone()

    def activations_input(self, inputs: Inputs, statistics: Kept, y: Tensor | None) -> Tensor:
        """Just as forward had it, or the output that stands in for it."""
        return self.apply(replaced(inputs, activation=None), statistics) if y is None else y
