"""One training step of one layer: passes over the activations, with the group's per-channel work between them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from ..._sync.group import Envelope
from ..common.activation import Activation, activate
from ..common.inputs import Gradients, Inputs, replaced
from ..common.padding import Padding
from .checksum import checksum

Kept = Any  # the rows of `Statistics`, as a tensor or in a cheaper form that the step's `as_rows` knows


class Step(ABC):
    """Made for one kind of inputs, and for any number of calls.

    Every kind of step sends the same messages, so the ranks of a group need not choose alike.
    """

    kernel_set: str  # as SYNCBN_KERNELS names it
    _hollow: Tensor | None = None

    @abstractmethod
    def forward(self, envelope: Envelope, inputs: Inputs, normalizes: bool = True) -> tuple[Tensor | None, Kept]:
        """The output, if it `normalizes`, and the group's statistics. Nothing else moves the buffers."""

    @abstractmethod
    def normalize(self, inputs: Inputs, statistics: Kept) -> Tensor:
        """The output for the same inputs, in the dtype and layout of `x`."""

    @abstractmethod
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

    def as_rows(self, statistics: Kept) -> Tensor:
        rows: Tensor = statistics
        return rows

    def copy_of_bias(self, bias: Tensor) -> Tensor:
        return bias.clone()

    def hollow_like(self, y: Tensor) -> Tensor:
        """A tensor that has the shape of its output, but memory for one value."""
        if self._hollow is None:
            self._hollow = y.new_empty_strided(y.shape, (0,) * y.dim())
        return self._hollow

    def activate(self, z: Tensor, activation: Activation, in_place: bool) -> Tensor:
        """`z` is an output of this step."""
        return activate(z, *activation, in_place)

    def differs(self, inputs: Inputs, statistics: Kept, z: Tensor) -> bool | Tensor:
        """Whether `z` is not the output, with the residual added to that as torch would add it."""
        made, z = self.normalize(replaced(inputs, residual=None), statistics), z.detach()
        if inputs.residual is not None:
            made.add_(inputs.residual)
        return ((made != z) & ((made == made) | (z == z))).any()

    def checksum(self, y: Tensor) -> int | Tensor:
        """Of a tensor with the shape and dtype of its output."""
        return checksum(y)

    def checksum_within(self, padded: Tensor, padding: Padding) -> int | Tensor:
        """That of the tensor inside, if there is nothing but zeros around it."""
        inner, rims = padded.detach(), []
        for axis, sides in enumerate(padding.sides):
            if sides[0] or sides[2]:
                first, inner, last = inner.split(sides, axis)
                rims += [first.any(), last.any()]
        dense = inner.new_empty_strided(inner.shape, padding.inner_strides).copy_(inner)
        return torch.stack(rims).any() ^ self.checksum(dense)

    def pad(self, y: Tensor, padding: Padding) -> Tensor:
        padded = torch.constant_pad_nd(y, padding.pad)
        if padded.stride() == padding.strides:
            return padded
        return padded.new_empty_strided(padded.shape, padding.strides).copy_(padded)

    def activations_input(self, inputs: Inputs, statistics: Kept, y: Tensor | None) -> Tensor:
        """Just as forward had it, or the output that stands in for it."""
        return self.normalize(replaced(inputs, activation=None), statistics) if y is None else y
