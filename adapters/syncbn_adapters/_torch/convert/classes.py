"""The class that a converted layer takes: a subclass of both its own class and the adapter's layer."""

from __future__ import annotations

import functools
import inspect
from typing import Any

from torch import Tensor, nn

from ..common.compat import METHOD_OF_TORCHS_SYNC_LAYER, AnyBatchNorm, BatchNorm2d, TorchSyncBatchNorm
from ..layer.module import SyncBatchNorm, restore_state, with_state_saved
from .intercept import run_intercepted, stock_forward

_OTHERS_LAYERS = {("torch.nn.modules.batchnorm", "SyncBatchNorm"), ("horovod.torch.sync_batch_norm", "SyncBatchNorm")}


def others_layer(cls: type) -> type | None:
    """The synchronised layer of torch or Horovod that `cls` is or extends. By name, so that Horovod stays unloaded."""
    return next((base for base in cls.__mro__ if (base.__module__, base.__name__) in _OTHERS_LAYERS), None)


def plain_class(layer: SyncBatchNorm) -> type[nn.Module] | None:
    """The class that `layer` was converted from; None if it was built as ours, or has changed class since."""
    plain: type[nn.Module] | None = vars(type(layer)).get("_plain_class")
    return plain


def adapter_class(cls: type) -> type[SyncBatchNorm]:
    return next(base for base in cls.__mro__ if "_runtime" in vars(base))


def has_own_forward(cls: type[nn.Module]) -> bool:
    stock: Any = others_layer(cls) or AnyBatchNorm
    return cls.forward is not stock.forward


def converted_class(adapter: Any, plain: Any) -> type[SyncBatchNorm]:
    return _converted_class(adapter, plain, plain.forward)


@functools.cache
def _converted_class(adapter: Any, plain: Any, forward: object) -> type[SyncBatchNorm]:
    """A class whose `forward` has been replaced may need another treatment, so that is part of the key."""
    members: dict[str, Any] = {"_plain_class": plain, "__module__": adapter.__module__}
    members.update(__reduce_ex__=_reduce, __setstate__=_set_state)
    stock = others_layer(plain)
    if plain is stock:  # replaced, not extended
        return type("SyncBatchNorm", (adapter,), members)
    base = adapter
    if has_own_forward(plain):
        base = type(adapter.__name__, (adapter,), {"forward": stock_forward})
        members["forward"] = _intercepting(plain)
    if stock is TorchSyncBatchNorm:
        members[METHOD_OF_TORCHS_SYNC_LAYER] = getattr(plain, METHOD_OF_TORCHS_SYNC_LAYER)
    if getattr(plain, "cls_to_become", None) is not None:  # a lazy layer
        members["cls_to_become"] = converted_class(adapter, plain.cls_to_become)
        members["initialize_parameters"] = lambda layer, input, **_: plain.initialize_parameters(layer, input)
    return class_with_ancestors(f"Sync{plain.__name__}", (plain, base), _ancestors(plain, base), members)


def _ancestors(plain: type, base: type) -> list[type]:
    """The plain class comes first, so that its methods win and its super() calls reach ours.

    Inheritance alone would give two ancestors too many. A BatchNorm1d must not turn into a BatchNorm2d because our
    layer is one, and DDP refuses any nn.SyncBatchNorm in a CPU module, so there BatchNorm2d takes its place.
    """
    stock = others_layer(plain)
    theirs = [BatchNorm2d if cls is TorchSyncBatchNorm else cls for cls in plain.__mro__]
    ours = [cls for cls in base.__mro__ if cls not in BatchNorm2d.__mro__]
    place = plain.__mro__.index(stock or AnyBatchNorm)
    return list(dict.fromkeys([*theirs[:place], *ours, *theirs[place:]]))


class _Unannounced:
    """It comes first among a made class's ancestors. One of them may register each subclass, or demand keywords."""

    def __init_subclass__(cls, **options: Any) -> None:
        if "_plain_class" not in vars(cls):
            super().__init_subclass__(**options)


def class_with_ancestors(
    name: str, bases: tuple[type, ...], ancestors: list[type], members: dict[str, Any]
) -> type[SyncBatchNorm]:
    if _Unannounced not in ancestors:
        ancestors = [_Unannounced, *ancestors]

    def mro(cls: type) -> list[type]:
        return [cls, *ancestors] if cls.__bases__ == bases else type.mro(cls)  # FSDP2, for one, subclasses it again

    metaclass = type("Converted", (type(bases[0]),), {"mro": mro})
    made: type[SyncBatchNorm] = metaclass(name, bases, members)
    return made


def _intercepting(plain: Any) -> Any:
    if "mask" in inspect.signature(plain.forward).parameters:

        def forward_with_own_mask(self: SyncBatchNorm, *args: Any, **kwargs: Any) -> Any:
            return run_intercepted(self, plain.forward, args, kwargs, None)

        return forward_with_own_mask

    def forward(self: SyncBatchNorm, *args: Any, mask: Tensor | None = None, **kwargs: Any) -> Any:
        return run_intercepted(self, plain.forward, args, kwargs, mask)

    return forward


def _reduce(layer: SyncBatchNorm, protocol: int) -> tuple[Any, ...]:
    """A made class has no importable name. So store an empty layer of the plain class, to be converted on loading."""
    cls: Any = type(layer)
    adapter: Any = adapter_class(cls)
    blank = cls._plain_class.__new__(cls._plain_class)
    vars(blank).update(vars(nn.Module()))
    return adapter.convert_sync_batchnorm, (blank,), with_state_saved(layer.__getstate__())


def _set_state(layer: Any, state: dict[str, Any]) -> None:
    """The plain class may have a `__setstate__` of its own that never calls ours."""
    layer._plain_class.__setstate__(layer, state)
    restore_state(layer)
