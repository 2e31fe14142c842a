"""Putting recipes in the place of tensors that autograd has saved.

A tensor's recipe is offered on its autograd node. The next layer looks back over the nodes made since, and wherever one
has saved such a tensor, puts the recipe in its place. Nothing is switched on around the model, so every other saved
tensor keeps autograd's own checks, and one that is under somebody's hooks or checkpoint is simply passed over.
"""

from __future__ import annotations

import itertools
import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ..common import compat
from ..common.activation import Activation
from ..common.layout import holds_its_values
from ..common.padding import Padding
from .recipes import Recipe, mark_of
from .source import Source

_SEEN, _OFFER = "syncbn seen", "syncbn offer"  # in a node's metadata
LONGEST_CHAIN = 8  # of residual blocks; backward holds all their outputs at once
_NODES_SEARCHED = 64  # for one that keeps a residual


def recipe_of(
    source: Source, residual: Tensor | None, activation: Activation | None, in_one_pass: bool = False
) -> Recipe | None:
    """None if it would depend on a tensor that nothing else keeps, and that the program is thus free to change."""
    if source.held is None or not _can_be_read_later(source.held[0]):
        return None
    if residual is None:
        return Recipe(source, None, activation, in_one_pass)
    if not _can_be_read_later(residual):
        return None
    addend = _offered(residual.grad_fn)
    if addend is not None and addend.mark == mark_of(residual) and addend.has_values_of(residual):
        return Recipe(source, addend, activation, in_one_pass) if addend.depth < LONGEST_CHAIN else None
    return Recipe(source, residual.detach(), activation, in_one_pass) if _is_kept(residual, source.node()) else None


def offer(source: Source, y: Tensor, recipe: Recipe | None) -> None:
    node: Any = recipe and y.grad_fn
    if recipe is not None and node is not None:
        recipe.describe(y)
        source.recipes += (recipe,)
        node.metadata[_OFFER] = weakref.ref(recipe)


def has_offer(tensor: Tensor) -> bool:
    return _offered(tensor.grad_fn) is not None


def let_go_before(source: Source, x: Tensor, residual: Tensor | None) -> None:
    """Of the offered tensors that went into a layer's call."""
    pending: list[Any] = [x.grad_fn, residual is not None and residual.grad_fn]
    verdicts: dict[object, bool] = {}  # by the node that made the tensor
    source.has_looked_back = residual is None  # with one, its node may have saved that or its output
    while pending:
        node = pending.pop()
        if not node:
            continue
        earlier: Any = getattr(node, "source", None)  # a fused layer's node has one, and so has its activation's
        is_ours, parents = isinstance(earlier, Source), compat.edges_of(node)
        if not parents or (is_ours and earlier.has_looked_back) or _SEEN in node.metadata:
            continue
        node.metadata[_SEEN] = True
        pending += [parent for parent, _ in parents]
        for slot, saved in compat.saved_as_they_are(node)[is_ours:]:  # a layer's input stays: recipes begin there
            _let_go(node, slot, saved, verdicts)


def _let_go(node: Any, slot: Any, saved: Tensor, verdicts: dict[object, bool]) -> None:
    if vars(saved):  # a Function that has set attributes on it would miss them
        return
    y = compat.base_of(saved)
    maker: Any = y.grad_fn or node  # a node saves its own output without its history
    pad = compat.padding_by(maker)
    recipe = _offered(maker if pad is None else maker.next_functions[0][0])
    # An earlier node has saved other values, and autograd must be left to say so.
    if recipe is None or compat.node_number(node) < compat.node_number(maker) or not _is_part_of(saved, y):
        return
    _, _, shape, strides, dtype = recipe.mark
    padding = None
    if pad is None:
        fits = recipe.mark == mark_of(y)
    elif any(pad):
        padding = Padding.of(y, pad, shape, strides)
        fits = padding is not None and y.dtype == dtype
    else:  # a copy
        fits = (y.shape, y.stride(), y.dtype) == (shape, strides, dtype)
    if fits and maker not in verdicts:
        verdicts[maker] = recipe.has_values_of(y, padding)
    if fits and verdicts[maker]:
        recipe.replace(slot, saved, padding)


def _offered(node: Any) -> Recipe | None:
    offered = None if node is None else node.metadata.get(_OFFER)
    return None if offered is None else offered()


def _is_plain(tensor: Tensor) -> bool:
    return tensor.layout == torch.strided and not tensor.is_nested and holds_its_values(tensor)


def _is_part_of(saved: Tensor, y: Tensor) -> bool:
    return _is_plain(saved) and (saved is y or (saved.dtype == y.dtype and compat.share_storage(saved, y)))


def _can_be_read_later(tensor: Tensor) -> bool:
    """Not a parameter, whose memory FSDP frees until the backward pass reaches its owner."""
    if not (tensor.is_cpu or (tensor.is_cuda and not torch.cuda.is_current_stream_capturing())):
        return False
    return tensor.numel() > 0 and holds_its_values(tensor) and not isinstance(compat.base_of(tensor), nn.Parameter)


def _is_kept(residual: Tensor, layers_node: Any) -> bool:
    """Whether a node near the layer will read it, as the first convolution of a residual block does."""
    nodes, maker, mark = [layers_node], residual.grad_fn, mark_of(residual)
    for node in itertools.islice(nodes, _NODES_SEARCHED):
        kept = [] if compat.is_a_frozen_convolution(node) else compat.saved_as_they_are(node)
        if any(_is_plain(saved) and mark_of(saved) == mark for _, saved in kept):
            return True
        if node is not maker:
            nodes += [parent for parent, _ in compat.edges_of(node) if parent is not None and parent not in nodes]
    return False
