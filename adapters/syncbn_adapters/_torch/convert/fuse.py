"""Joining a model's norms with the activations that follow them."""

from __future__ import annotations

import collections
import warnings
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn

from syncbn_core.arguments import check_flags

from ..common.activation import Activation, recognise
from ..common.compat import SHOWS_SAVED_TENSORS, children_by_name, is_called_as_it_is
from ..layer.module import Model, SyncBatchNorm
from .chains import Chain, can_take_one_in, is_timms_norm_act, leading_activation, timms_chain
from .classes import plain_class
from .holders import Roles, chains_of, holder_class, is_sequential, unfused_class
from .model import check_model
from .rewrite import ACTIVATION, IDENTITY, NORM


def fuse(model: Model, *, recompute: bool = False) -> Model:
    """Let each synchronised layer take in the activation after it, in place. Returns `model`; `revert` undoes it.

    It computes the same function in less time, and backward keeps nothing for the activation. Call it after `convert`.

    Args:
        recompute: do not keep a layer's output for the operators after it either, but make it again in backward.
    """
    check_model(model, "fuse")
    check_flags(recompute=recompute)
    layers = [module for module in model.modules() if isinstance(module, SyncBatchNorm)]
    if not layers:
        warnings.warn(
            f"fuse found no synchronised layer in this {type(model).__name__}; convert it first", stacklevel=2
        )
    elif recompute and not SHOWS_SAVED_TENSORS:
        warnings.warn("fuse(recompute=True) saves no more memory on this torch; upgrade to 2.10 or later", stacklevel=2)
    places = collections.Counter(child for module in _unscripted(model) for child in children_by_name(module).values())
    classes, joined = {}, set()
    for module in _unscripted(model):
        plain, roles = unfused_class(module), _roles(module)
        cls = holder_class(plain, () if is_sequential(plain) else roles) if NORM in dict(roles).values() else plain
        found = {norm for norm, after in _neighbours(module, cls) if _begins_with_own_activation(after, places)}
        classes[module] = cls if found else plain
        joined |= found
    for module, cls in classes.items():  # only now, so that an error leaves the model as it was
        if type(module) is not cls:
            module.__class__ = cls
    for layer in layers:
        layer._syncbn.fused = layer in joined
        layer._syncbn.recompute, layer._syncbn.output_was_compared = recompute, False
    return model


def _unscripted(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if not isinstance(module, torch.jit.ScriptModule)]


def _roles(module: nn.Module) -> Roles:
    if hasattr(module, "parametrizations"):  # torch has given it a class of its own, and counts on finding that
        return ()
    return tuple((name, role) for name, child in children_by_name(module).items() if (role := _role(child)) is not None)


def _role(child: object) -> str | None:
    if type(child) is nn.Identity:
        return IDENTITY
    return NORM if can_take_one_in(child) else None if recognise(child) is None else ACTIVATION


def _neighbours(module: nn.Module, cls: Any) -> Iterator[tuple[SyncBatchNorm, Chain]]:
    """Each norm that `module` runs in a chain if it has this class, with the rest of that chain."""
    plain = plain_class(module) if isinstance(module, SyncBatchNorm) else None
    if isinstance(module, SyncBatchNorm) and plain is not None and is_timms_norm_act(plain):
        yield module, timms_chain(module)
    for chain in chains_of(module, cls):
        for index, call in enumerate(chain):
            if isinstance(call, SyncBatchNorm) and can_take_one_in(call):
                yield call, chain[index + 1 :]


def _begins_with_own_activation(chain: Chain, places: collections.Counter[Any]) -> bool:
    """One that the model holds in no other place. Hooks come and go, so they are left to each call."""
    first = next((call for call in chain if type(call) is not nn.Identity), None)
    return recognise(first) is not None and places[first] < 2


def fused_activations(model: nn.Module) -> dict[nn.Module, Activation]:
    """What its layers take in as things stand, in training."""
    return {
        norm: activation
        for module in _unscripted(model)
        for norm, after in _neighbours(module, type(module))
        if norm._syncbn.fused and (norm is module or is_called_as_it_is(norm))
        if (activation := leading_activation(after)[0]) is not None
    }
