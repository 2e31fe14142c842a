"""A step from a set of passes and a reducer, on any device."""

from __future__ import annotations

from collections.abc import Sequence
from typing import final

from torch import Tensor

from ..._sync.group import Envelope
from ..common.activation import activate, pull_back
from ..common.inputs import Gradients, Inputs, Statistics
from ..common.layout import laid_out_like
from .base import Kept, Step
from .passes.portable import PortablePasses
from .reducers.core import Reducer


@final
class TensorStep(Step):
    def __init__(self, passes: PortablePasses, reducer: Reducer) -> None:
        self.kernel_set = passes.kernel_set
        self._passes = passes
        self.reducer = reducer

    def forward(self, envelope: Envelope, inputs: Inputs, normalizes: bool = True) -> tuple[Tensor | None, Kept]:
        statistics = self.reducer.reduce_moments(envelope, self._passes, inputs)
        return self.normalize(inputs, statistics) if normalizes else None, statistics

    def normalize(self, inputs: Inputs, statistics: Kept) -> Tensor:
        x, _, bias, residual, mask, activation = inputs[:6]
        fields = Statistics(*statistics.unbind())
        z = self._passes.normalize(x, mask, fields.mean, fields.scale, bias)
        if residual is not None:
            z.add_(residual)
        return z if activation is None else laid_out_like(x, activate(z, *activation))

    def backward(
        self,
        envelope: Envelope | None,
        inputs: Inputs,
        statistics: Kept,
        y: Tensor | None,
        dy: Tensor,
        needs: Sequence[bool],
    ) -> Gradients:
        x, weight, bias, _, mask, activation = inputs[:6]
        _, needs_weight, needs_bias, needs_residual = needs[:4]
        if activation is not None:
            dy = pull_back(dy, self.activations_input(inputs, statistics, y), *activation)
        fields = Statistics(*statistics.unbind())
        sums, dy = self._passes.gradient_sums(dy, x, mask, fields.mean)
        factors, dweight, dbias = self.reducer.reduce_gradients(
            envelope, sums, fields, weight if needs_weight else None, bias if needs_bias else None
        )
        dx = None if factors is None else self._passes.input_gradient(dy, x, mask, fields.mean, factors)
        return dx, dweight, dbias, dy if needs_residual else None
