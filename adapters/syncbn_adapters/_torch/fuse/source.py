"""One call of a fused layer, as those who come after it see it."""

from __future__ import annotations

import weakref
from typing import Any

from torch import Tensor

from syncbn_core.message import Identity

from ..common import compat
from ..common.activation import Activation
from ..common.inputs import Inputs
from ..step.base import Kept
from .fusion import Fusion
from .passes import OutputPasses


class Source:
    """The layer's autograd node holds it, and so it outlives the backward pass, which takes the tensors from it."""

    node: weakref.ref[Any]
    statistics: Kept
    shift: Kept | None  # the bias as it was

    # The input, the mask and their versions, if autograd keeps them as they are. Recipes begin with them.
    held: tuple[Tensor, Tensor | None, list[int]] | None = None
    recipes: tuple[object, ...] = ()
    has_looked_back = False  # over all that its node leads to

    joined: Activation | None = None
    deferred: dict[int, Tensor]  # the gradient of that activation's output, for each backward pass that is under way
    output: tuple[weakref.ref[Tensor], int] | None = None  # with its version, if the activation has left it as it was
    is_seen = False  # whether anyone may have asked for its gradient since

    _unpacked: tuple[int, tuple[Any, ...]] | None = None

    def __init__(self, layer: Identity, fusion: Fusion, passes: OutputPasses) -> None:
        self.layer, self.fusion, self.passes, self.stream = layer, fusion, passes, passes.current_stream()

    def saved_tensors(self, node: Any) -> tuple[Any, ...]:
        """For the layer's backward pass, which is the last to need them."""
        saved: tuple[Any, ...] = node.saved_tensors if self._unpacked is None else self._unpack(node)
        self._unpacked, self.held, self.recipes = None, None, ()
        return saved

    def input_and_mask(self) -> tuple[Tensor, Tensor | None]:
        """For the activation's backward pass. Compiled autograd has emptied the node by then."""
        if self.held is not None and self.held[2] == versions_of(*self.held[:2]):
            return self.held[:2]
        self._unpacked = compat.current_backward(), self._unpack(self.node())
        x, mask, *_ = self._unpacked[1]
        return x, mask

    def _unpack(self, node: Any) -> tuple[Any, ...]:
        """A checkpoint gives them out only once in each backward pass."""
        if self._unpacked is not None and self._unpacked[0] == compat.current_backward():
            return self._unpacked[1]
        saved: tuple[Any, ...] = node.saved_tensors
        return saved

    def inputs(self, x: Tensor, mask: Tensor | None) -> Inputs:
        """From which the step's `apply` makes the layer's own output."""
        return Inputs(x, None, self.shift, None, mask, None)

    def output_again(self, x: Tensor, mask: Tensor | None) -> Tensor:
        return self.passes.step.apply(self.inputs(x.detach(), mask), self.statistics)


def versions_of(x: Tensor, mask: Tensor | None) -> list[int]:
    return [compat.version(x)] if mask is None else [compat.version(x), compat.version(mask)]
