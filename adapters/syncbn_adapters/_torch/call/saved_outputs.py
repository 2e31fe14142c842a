"""Making a layer's output again in the backward pass, so that the operators after it need not keep it.

A layer leaves an offer on its autograd node. The next layer looks back over the nodes made since, and wherever one has
saved such an output, puts a recipe in its place. Nothing is switched on around the model, so every other saved tensor
keeps autograd's own checks, and one that is under somebody's hooks or checkpoint is simply passed over.
"""

from __future__ import annotations

from typing import Any, NamedTuple

import torch
from torch import Tensor

from ..common import compat
from ..common.layout import holds_its_values
from ..step.base import Call

_SEEN = "syncbn"  # in a node's metadata


class Recomputer:
    """One layer's part in this."""

    def __init__(self) -> None:
        self.has_been_compared = False

    def follow(self, call: Call, x: Tensor, bias: Tensor | None, y: Tensor, has_residual: bool) -> None:
        """Call it after each eager forward."""
        node: Any = y.grad_fn
        if node is None or not (y.is_cpu or y.is_cuda) or not compat.can_replace_saved_tensors():
            return
        node.metadata[_SEEN] = True  # a layer's own input stays, or recipes would depend on recipes
        if not has_residual and y.numel() and holds_its_values(y):
            shift = None if bias is None else bias.detach().clone()
            node.syncbn_offer = _Offer(self, call, shift, _mark(y), call.step.checksum(y))
        with torch.no_grad(), compat.without_subclass_overrides():
            _replace_saved_outputs([x.grad_fn])


class _Offer(NamedTuple):
    """It holds no activation, since a node outlives its backward pass."""

    owner: Recomputer
    call: Call
    bias: Tensor | None  # as it was
    mark: tuple[object, ...]
    checksum: int | None


def _mark(y: Tensor) -> tuple[object, ...]:
    return compat.version(y), compat.memory_of(y), y.shape, y.stride(), y.dtype


def _replace_saved_outputs(pending: list[Any]) -> None:
    while pending:
        node = pending.pop()
        if node is None or _SEEN in node.metadata:
            continue
        node.metadata[_SEEN] = True
        pending += [parent for parent, _ in node.next_functions]
        for slot, saved in compat.saved_as_they_are(node):
            recipe = _recipe_for(saved)
            if recipe is not None:
                slot.register_hooks(lambda _, recipe=recipe: recipe, _Recipe.make)


class _Recipe(NamedTuple):
    call: Call
    x: Tensor
    mask: Tensor | None
    statistics: Tensor
    bias: Tensor | None
    versions: list[int]
    view: tuple[Any, ...]  # the part of the output that was saved

    def make(self) -> Tensor:
        if self.versions != _versions(self.x, self.mask):
            raise RuntimeError(
                f"the input or mask of {self.call.identity} has been modified by an inplace operation, so its output "
                "cannot be made again for the backward pass. Change a clone instead."
            )
        with torch.no_grad():
            y = self.call.step.normalize(self.x, self.mask, self.statistics, self.bias, None, self.call.activation)
            return y.as_strided(*self.view)


def _versions(*tensors: Tensor | None) -> list[int]:
    return [compat.version(tensor) for tensor in tensors if tensor is not None]


def _recipe_for(saved: Tensor) -> _Recipe | None:
    """None unless it is an offered output, or a view of one, that has not changed since it was written."""
    y = compat.base_of(saved)
    node: Any = y.grad_fn
    offer: _Offer | None = getattr(node, "syncbn_offer", None)
    if offer is None or offer.mark != _mark(y) or not holds_its_values(saved):
        return None
    if saved.dtype != y.dtype or compat.memory_of(saved) != compat.memory_of(y):
        return None
    try:
        x, mask, *_ = node.saved_tensors
    except RuntimeError:  # they have been freed or changed
        return None
    view = (saved.shape, saved.stride(), saved.storage_offset())
    recipe = _Recipe(offer.call, x.detach(), mask, node.statistics, offer.bias, _versions(x, mask), view)
    # A write through `.data` or NumPy leaves no trace but the values.
    if offer.checksum is not None:
        return recipe if offer.call.step.checksum(y) == offer.checksum else None
    if y.is_cpu or not offer.owner.has_been_compared:  # it stalls a GPU, so there one step must speak for the rest
        if (y.is_cuda and torch.cuda.is_current_stream_capturing()) or not torch.equal(recipe.make(), saved):
            return None
        offer.owner.has_been_compared = True
    return recipe
