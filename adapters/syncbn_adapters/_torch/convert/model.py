"""Into synchronised layers and back. Each layer stays the same object and only changes class."""

from __future__ import annotations

import fnmatch
import re
import types
import warnings
from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from syncbn_core.collective import Runtime, UsersGroup
from syncbn_core.scope import Scope

from ... import plain
from ..call.state import LayerState, calling_line, describe_group, saved_group
from ..common import compat
from ..common.activation import Activation
from ..common.compat import AnyBatchNorm, AnyInstanceNorm
from ..layer.module import Model, SyncBatchNorm
from .classes import adapter_class, converted_class, has_own_forward, others_layer, plain_class
from .passing import ddp_check

_STOCK_BY_INPUT_RANK = {2: compat.BatchNorm1d, 3: compat.BatchNorm1d, 4: compat.BatchNorm2d, 5: compat.BatchNorm3d}
_FROZEN = re.compile("(?<!un)(?<!non)(?<!not)frozen", re.IGNORECASE)


def convert(
    adapter: type[SyncBatchNorm],
    model: Model,
    *,
    scope: Scope | None = None,
    process_group: Any = None,
    exclude: str | Iterable[str] = (),
) -> Model:
    """Synchronise every batch norm layer of `model`, in place, changing nothing else. Returns `model`.

    Args:
        scope: as for `SyncBatchNorm`. With neither this nor `process_group`, a layer that already
            synchronises keeps its group.
        exclude: qualified names or globs of modules to leave alone, with all that they hold.

    A layer that cannot be synchronised gets a warning with its name.
    """
    check_model(model, "convert")
    adapter = adapter_class(adapter)
    chosen = describe_group(adapter._runtime, scope, process_group)
    # Plan all changes before making any, so that an error leaves the model as it was.
    changes = []
    has_warned = False
    for path, module in _not_excluded(model, exclude):
        obstacle = find_obstacle(adapter, module)
        if obstacle is not None:
            warnings.warn(
                f"convert cannot synchronise layer '{path or type(module).__name__}': {obstacle}. "
                "If that is intended, name it in exclude=.",
                stacklevel=2,
            )
            has_warned = True
        elif isinstance(module, AnyBatchNorm) and not is_frozen(module):
            changes.append((module, _new_class(adapter, module), _new_state(adapter._runtime, module, path, chosen)))
    if not changes and not has_warned:
        warnings.warn(
            f"convert synchronised nothing: this {type(model).__name__} has no layer that extends torch's BatchNorm, "
            "but for frozen or excluded ones. Convert once the layers are built, or build them as SyncBatchNorm.",
            stacklevel=2,
        )
    for module, cls, state in changes:
        if others_layer(type(module)) is not None:
            vars(module).pop("process_group", None)  # a live handle would not pickle
        if type(module) is plain.BatchNorm:
            del module._activation, module._slope
        module.__class__ = cls
        vars(module)["_syncbn"] = state
    return model


def check_model(model: object, caller: str) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{caller} got a {type(model).__name__}; pass the nn.Module that holds the layers")


def _not_excluded(model: nn.Module, exclude: str | Iterable[str]) -> list[tuple[str, nn.Module]]:
    """Each module once, under its first name, unless a pattern matches any of its names or of its parents'."""
    patterns = [exclude] if isinstance(exclude, str) else list(exclude)
    everything = list(model.named_modules(remove_duplicate=False))
    excluded: set[nn.Module] = set()
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"exclude holds a {type(pattern).__name__}; pass qualified names, such as 'backbone.*'")
        matches = [module for path, module in everything if path == pattern or fnmatch.fnmatchcase(path, pattern)]
        if not matches:
            warnings.warn(f"exclude={pattern!r} matches no name in model.named_modules()", stacklevel=3)
        excluded.update(inner for module in matches for inner in module.modules())
    return [(path, module) for path, module in model.named_modules() if module not in excluded]


def is_frozen(module: nn.Module) -> bool:
    return bool(_FROZEN.search(str(getattr(module, "original_name", type(module).__name__)).replace("_", "")))


def find_obstacle(adapter: type[SyncBatchNorm], module: nn.Module) -> str | None:
    """Why this module, which takes batch statistics, cannot be converted; None if it can or takes none."""
    cls = type(module)
    if is_frozen(module) or isinstance(module, AnyInstanceNorm):
        return None
    if isinstance(module, SyncBatchNorm):
        if isinstance(module, adapter) or plain_class(module) is not None or cls is adapter_class(cls):
            return None
        return f"{cls.__name__} extends the layer of another adapter, {adapter_class(cls).__module__}"
    if isinstance(module, torch.jit.ScriptModule):
        is_norm = hasattr(module, "running_mean") or "BatchNorm" in module.original_name
        return "it is scripted; convert first" if is_norm and "Instance" not in module.original_name else None
    if not isinstance(module, AnyBatchNorm):
        named_so = "batchnorm" in cls.__name__.lower() and next(module.children(), None) is None
        has_statistics = {"running_mean", "running_var"} <= dict(module.named_buffers(recurse=False)).keys()
        return f"{cls.__name__} is not a subclass of torch's BatchNorm" if named_so or has_statistics else None
    if "forward" in vars(module):
        return "its forward was replaced on the instance; convert first"
    if hasattr(module, "parametrizations"):
        return "it has a parametrization; convert first"
    if has_own_forward(cls) and not _may_reach_batch_norm(cls):
        return f"{cls.__name__}.forward calls neither F.batch_norm nor super().forward"
    return None


def _may_reach_batch_norm(cls: type[nn.Module]) -> bool:
    """Whether `forward`, or a function or method that it names, mentions such a call. Training checks for certain."""
    pending: list[Any] = [cls.forward]
    visited = set()
    while pending:
        function = pending.pop()
        if function in visited:
            continue
        visited.add(function)
        if not isinstance(function, types.FunctionType) or function.__closure__:
            return True  # super(), a decorator or the like: too deep to see through
        codes = [function.__code__, *(c for c in function.__code__.co_consts if isinstance(c, types.CodeType))]
        names = {name for code in codes for name in code.co_names}
        if names & {"batch_norm", "forward"}:
            return True
        modules = [found for name in names if isinstance(found := function.__globals__.get(name), types.ModuleType)]
        scopes = [function.__globals__, *(vars(owner) for owner in (*cls.__mro__, *modules))]
        callees = (scope[name] for scope in scopes for name in names if name in scope)
        pending += [c for c in callees if isinstance(c, types.FunctionType) and _is_users_or_batch_norm(c)]
    return False


def _is_users_or_batch_norm(function: types.FunctionType) -> bool:
    return function.__name__ == "batch_norm" or not str(function.__module__).startswith("torch.")


def _new_class(adapter: Any, module: Any) -> Any:
    if not isinstance(module, SyncBatchNorm):
        cls: Any = type(module)
        return adapter if cls is plain.BatchNorm else converted_class(adapter, cls)
    if isinstance(module, adapter):
        return type(module)
    original: Any = plain_class(module)
    return adapter if original is None else converted_class(adapter, original)


def _new_state(
    runtime: Runtime, module: AnyBatchNorm, path: str, chosen: tuple[Scope | None, UsersGroup | None]
) -> LayerState:
    scope, given = chosen
    told = chosen != (None, None)
    if isinstance(module, SyncBatchNorm):
        old = module._syncbn
        fields = {**old.saved(), "path": path or old.path, **(saved_group(*chosen) if told else {})}
        # An unchanged layer keeps its identity, so that one rank may convert again by itself.
        return old if fields == old.saved() and old.runtime is runtime else LayerState.restored(runtime, fields)
    if not told and others_layer(type(module)) is not None:
        handle = getattr(module, "process_group", None)
        scope, given = describe_group(runtime, "global" if handle is None else None, handle)
    own = None
    if type(module) is plain.BatchNorm and module._activation:
        own = Activation(module._activation, module._slope)
    return LayerState(runtime, scope=scope, given=given, path=path or None, origin=calling_line(), activation=own)


def revert(model: Model) -> Model:
    """Undo `convert` and `fuse`, in place, for scripting, conv fusion, quantisation and export. Returns `model`.

    A layer that was built as `SyncBatchNorm` becomes the stock class for the input it has seen. If it has seen none,
    or has used an activation, a mask or a residual, it becomes `syncbn_adapters.plain.BatchNorm`, which keeps those.
    """
    check_model(model, "revert")
    changes = [
        (module, _unsynchronised_class(path, module))
        for path, module in model.named_modules()
        if isinstance(module, SyncBatchNorm)
    ]
    for layer, cls in changes:
        if issubclass(cls, compat.TorchSyncBatchNorm):
            vars(layer)["process_group"] = layer.process_group
        state = vars(layer).pop("_syncbn")
        ddp_check.release(layer)
        if cls is plain.BatchNorm:
            vars(layer).update(zip(("_activation", "_slope"), state.activation or ("", 0.0)))
        layer.__class__ = cls  # type: ignore[assignment]
    return model


def _unsynchronised_class(path: str, layer: SyncBatchNorm) -> type[nn.Module]:
    original = plain_class(layer)
    if original is not None:
        return original
    if type(layer) is not adapter_class(type(layer)):
        raise TypeError(
            f"revert has no plain class for layer '{path}', a {type(layer).__name__} that extends the synchronised "
            "layer. Undo what wrapped it, or subclass torch's BatchNorm and use convert()."
        )
    state = layer._syncbn
    fitting = {_STOCK_BY_INPUT_RANK.get(rank or 0) for rank in state.plans.forms_seen}
    stock = fitting.pop() if len(fitting) == 1 and state.activation is None else None
    return stock or plain.BatchNorm
