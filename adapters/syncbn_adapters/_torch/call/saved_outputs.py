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
from ..common.inputs import Inputs
from ..common.layout import holds_its_values
from ..step.base import Kept
from .record import CallRecord

_SEEN = "syncbn"  # in a node's metadata


def offer_output(record: CallRecord, inputs: Inputs, y: Tensor) -> None:
    """Call it after each eager forward."""
    node: Any = y.grad_fn
    if node is None or not (y.is_cpu or y.is_cuda) or not compat.can_replace_saved_tensors():
        return
    node.metadata[_SEEN] = True  # a layer's own input stays, or recipes would depend on recipes
    if inputs.residual is None and y.numel() and holds_its_values(y):
        shift = None if inputs.bias is None else inputs.bias.detach().clone()
        node.syncbn_offer = _Offer(shift, _mark(y), record.step.checksum(y))
    with torch.no_grad(), compat.without_subclass_overrides():
        _replace_saved_outputs([inputs.x.grad_fn])


class _Offer(NamedTuple):
    """It holds no activation, since a node outlives its backward pass."""

    bias: Tensor | None  # as it was
    mark: tuple[object, ...]
    checksum: int | None


def _memory_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


def _mark(y: Tensor) -> tuple[object, ...]:
    return compat.version(y), _memory_of(y), y.shape, y.stride(), y.dtype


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
    record: CallRecord
    inputs: Inputs
    statistics: Kept
    versions: list[int]
    view: tuple[Any, ...]  # the part of the output that was saved

    def make(self) -> Tensor:
        if self.versions != _versions(self.inputs):
            raise RuntimeError(
                f"the input or mask of {self.record.state.identity} has been modified by an inplace operation, so its "
                "output cannot be made again for the backward pass. Change a clone instead."
            )
        with torch.no_grad():
            return self.record.step.normalize(self.inputs, self.statistics).as_strided(*self.view)


def _versions(inputs: Inputs) -> list[int]:
    return [compat.version(tensor) for tensor in (inputs.x, inputs.mask) if tensor is not None]


def _recipe_for(saved: Tensor) -> _Recipe | None:
    """None unless it is an offered output, or a view of one, that has not changed since it was written."""
    y = compat.base_of(saved)
    node: Any = y.grad_fn
    offer: _Offer | None = getattr(node, "syncbn_offer", None)
    if offer is None or offer.mark != _mark(y) or not holds_its_values(saved):
        return None
    if saved.dtype != y.dtype or _memory_of(saved) != _memory_of(y):
        return None
    try:
        x, mask, *_ = node.saved_tensors
    except RuntimeError:  # they have been freed or changed
        return None
    view = (saved.shape, saved.stride(), saved.storage_offset())
    record: CallRecord = node.record
    inputs = Inputs(x.detach(), None, offer.bias, None, mask, record.activation)
    recipe = _Recipe(record, inputs, node.statistics, _versions(inputs), view)
    # A write through `.data` or NumPy leaves no trace but the values.
    if offer.checksum is not None:
        return recipe if record.step.checksum(y) == offer.checksum else None
    if y.is_cpu or not record.state.output_was_compared:  # it stalls a GPU, so there one step speaks for the rest
        if (y.is_cuda and torch.cuda.is_current_stream_capturing()) or not torch.equal(recipe.make(), saved):
            return None
        record.state.output_was_compared = True
    return recipe
