"""One training step of one layer: passes over the activations, with the group's per-channel work between them."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from syncbn_core.message import Identity

from ..._sync.envelope import Envelope
from ..._sync.group import Group
from ..common.activation import Activation
from ..common.inputs import Activated, Gradients, Running


class Call(NamedTuple):
    """What one forward call settled, for its backward pass. It holds no tensor."""

    step: Step
    group: Group  # one of this rank alone, if the call did not synchronise
    identity: Identity
    number: int  # among the layer's synchronised calls
    eps: float
    activation: Activation | None


class Step(ABC):
    """Made for one kind of input and parameters, and for any number of calls.

    Every kind of step sends the same messages, so the ranks of a group need not choose alike.
    """

    kernel_set: str  # as SYNCBN_KERNELS names it

    @abstractmethod
    def statistics(
        self,
        group: Group,
        envelope: Envelope,
        x: Tensor,
        mask: Tensor | None,
        weight: Tensor | None,
        running: Running | None,
        eps: float,
    ) -> Tensor:
        """The rows of the group's `Statistics`. This is the forward exchange, and the only place where buffers move."""

    @abstractmethod
    def normalize(
        self,
        x: Tensor,
        mask: Tensor | None,
        statistics: Tensor,
        bias: Tensor | None,
        residual: Tensor | None,
        activation: Activation | None,
    ) -> Tensor:
        """The output for the same `x`, in its dtype and layout."""

    def forward(
        self,
        call: Call,
        envelope: Envelope,
        x: Tensor,
        mask: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        residual: Tensor | None,
        running: Running | None,
    ) -> tuple[Tensor, Tensor]:
        """Both at once: the output, and the statistics."""
        statistics = self.statistics(call.group, envelope, x, mask, weight, running, call.eps)
        return self.normalize(x, mask, statistics, bias, residual, call.activation), statistics

    def checksum(self, y: Tensor) -> int | None:
        """Of an output of this step, where that is as cheap as reading it."""
        return None

    def activations_input(self, x: Tensor, mask: Tensor | None, statistics: Tensor, activated: Activated) -> Tensor:
        """Just as forward had it, or what stands in for it."""
        y, bias, residual, _ = activated
        return self.normalize(x, mask, statistics, bias, residual, None) if y is None else y

    @abstractmethod
    def backward(
        self,
        group: Group,
        envelope: Envelope | None,
        dy: Tensor,
        x: Tensor,
        mask: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        activated: Activated | None,
        statistics: Tensor,
        needs: Sequence[bool],
    ) -> Gradients:
        """The gradients that `needs` asks for. Only that of the input takes an exchange, and has an `envelope`."""
