"""What a reducer does."""

from __future__ import annotations

from abc import ABC, abstractmethod

from torch import Tensor

from syncbn_core import GradientSums
from syncbn_core.backward import GradientFactors

from ...._sync.envelope import Envelope
from ...._sync.group import Group
from ...common.inputs import Inputs, Statistics
from ..passes.base import Passes

Reduced = tuple["GradientFactors | None", "Tensor | None", "Tensor | None"]


class Reducer(ABC):
    @abstractmethod
    def reduce_moments(self, group: Group, envelope: Envelope, passes: Passes, inputs: Inputs) -> Tensor:
        """The rows of the group's `Statistics`. It moves the buffers.

        It runs the first pass itself, so that it can have the result written straight into its message.
        """

    @abstractmethod
    def reduce_gradients(
        self,
        group: Group,
        envelope: Envelope | None,
        local: GradientSums,
        statistics: Statistics,
        weight: Tensor | None,
        bias: Tensor | None,
    ) -> Reduced:
        """The factors of the input gradient, if there is an `envelope`, and the gradients of the parameters given."""
