"""The class that a layer takes under `patch`. It is ours, but passes for the script's, and is stored as that."""

from __future__ import annotations

import copy
import copyreg
import functools
from collections.abc import Iterator
from typing import Any

from torch import Tensor, nn

from ..._replace import is_reassigned
from ..common import compat
from ..common.ddp import ChangedMethod
from ..layer.module import SyncBatchNorm, with_state_saved
from .classes import class_with_ancestors, converted_class, others_layer
from .intercept import bypassed_layers, stock_forward

ddp_check = ChangedMethod(functools.partial(compat.ddp_taking, SyncBatchNorm))

_set_class = vars(object)["__class__"].__set__
_is_reassigned = compat.constant_in_graphs(is_reassigned)


def pass_for(layer: nn.Module, adapter: Any, plain: Any) -> None:
    """`plain` is a plain batch norm's class, or one that is or extends torch's or Horovod's synchronised layer."""
    converted: Any = converted_class(adapter, plain)
    layer.__class__ = (_as_synchronised if others_layer(plain) else _as_plain)(plain, converted)
    _let_ddp_take(layer)


def _let_ddp_take(layer: object) -> None:
    if isinstance(layer, compat.TorchSyncBatchNorm):
        ddp_check.hold(layer)


@functools.cache
def _as_plain(plain: Any, converted: Any) -> type[SyncBatchNorm]:
    def reduce(layer: SyncBatchNorm, protocol: int) -> Any:
        """A copy is plain too, as no wrapper trains it."""
        return _reduce_as(plain, layer, {key: value for key, value in layer.__getstate__().items() if key != "_syncbn"})

    members = {"_plain_class": plain, "__module__": converted.__module__, "__reduce_ex__": reduce}
    return class_with_ancestors(plain.__name__, (converted,), list(converted.__mro__), members)


@functools.cache
def _as_synchronised(plain: Any, converted: Any) -> type[SyncBatchNorm]:
    """The converted class, except that `isinstance` finds the same norm classes in it as in `plain`."""
    stock: Any = others_layer(plain)

    class BeforeOurs:
        def forward(self: Any, input: Tensor, **extras: Any) -> Any:
            if not _is_reassigned(stock, stock.forward):
                _note_bypass(self, None)
                return super().forward(input, **extras)  # type: ignore[misc]
            _note_bypass(self, f"the script has replaced {stock.__name__}.forward")
            return stock.forward(self, input, **extras)

        def _forward_of_base(self: Any, input: Tensor) -> Tensor:
            """Where the library's own `forward` leads while it is patched."""
            _note_bypass(self, None)
            return stock_forward(self, input)

    class BeforeStock:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super(stock, self).__init__(*args, **kwargs)  # ours has done its work
            _let_ddp_take(self)

        def __copy__(self: Any, memo: dict[int, Any] | None = None) -> Any:
            """Unlike a pickle, a copy is ours even if the patch has ended."""
            twin, state = object.__new__(type(self)), with_state_saved(converted.__getstate__(self))
            if memo is not None:
                memo[id(self)] = twin
                state = copy.deepcopy(state, memo)
            twin.__setstate__(state)
            _let_ddp_take(twin)
            return twin

        __deepcopy__ = __copy__

    def reduce(layer: SyncBatchNorm, protocol: int) -> Any:
        """As the class that the script asked for, so that it opens without syncbn, unless that would lose its group."""
        if layer._syncbn.given is not None or layer._syncbn.scope not in (None, "global"):
            return converted.__reduce_ex__(layer, protocol)
        return _reduce_as(plain, layer, {"process_group": None, **with_state_saved(layer.__getstate__())})

    left_out = {stock} if issubclass(plain, compat.BatchNorm2d) else {stock, compat.BatchNorm2d}
    ancestors = [cls for cls in converted.__mro__ if cls not in left_out]
    ancestors.insert(ancestors.index(converted.__bases__[-1]), BeforeOurs)
    place = ancestors.index(compat.AnyBatchNorm)
    ancestors[place:place] = BeforeStock, stock
    members = {"_plain_class": plain, "__module__": converted.__module__, "__reduce_ex__": reduce}
    members["_pools_in_eval_mode"] = stock is not compat.TorchSyncBatchNorm
    return class_with_ancestors(plain.__name__, (converted,), ancestors, members)


def _note_bypass(layer: SyncBatchNorm, reason: str | None) -> None:
    if compat.is_compiling():
        return
    if reason is not None:
        bypassed_layers[layer] = reason
    elif bypassed_layers:
        bypassed_layers.pop(layer, None)


def _reduce_as(plain: type, layer: SyncBatchNorm, state: dict[str, Any]) -> tuple[Any, ...]:
    """In the instructions that pickle has for an ordinary object, since `weights_only=True` loads no others.

    pickle writes those only if the object's `__class__` agrees. It has looked by the time that it asks for list items.
    """

    def no_items() -> Iterator[None]:
        own: Any = type(layer)
        _set_class(layer, _claiming_to_be(plain, own))
        try:
            yield None
        finally:  # also if the items are dropped unread
            _set_class(layer, own)

    next(items := no_items())
    return vars(copyreg)["__newobj__"], (plain,), state, items


@functools.cache
def _claiming_to_be(plain: type, own: type) -> type:
    return class_with_ancestors(own.__name__, (own,), list(own.__mro__), {"_plain_class": plain, "__class__": plain})
