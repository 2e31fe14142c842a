"""Under `patch`, a layer that the script builds as torch's or Horovod's becomes ours, and still passes for theirs."""

from __future__ import annotations

import copy
import functools
import warnings
from typing import Any

from torch import nn

from ..call.state import LayerState, calling_line, describe_group
from ..common.compat import AnyBatchNorm, let_ddp_take
from ..layer.module import SyncBatchNorm, with_state_saved
from .classes import class_with_ancestors, converted_class, has_own_forward, others_layer, plain_class
from .intercept import stock_forward
from .model import check_model, convert, find_obstacle, is_frozen


def take_over(adapter: type[SyncBatchNorm], layer: nn.Module) -> bool:
    """As it is built or loaded. Returns whether it has become ours just now."""
    if isinstance(layer, SyncBatchNorm) or is_frozen(layer):
        return False
    if obstacle := find_obstacle(adapter, layer):
        warnings.warn(f"syncbn leaves {type(layer).__name__} as it is: {obstacle}", stacklevel=2)
        return False
    own, runtime = vars(layer), adapter._runtime
    if "_syncbn" in own:
        state = LayerState.restored(runtime, own["_syncbn"])
    else:
        scope, given = describe_group(runtime, None, own.get("process_group"))
        state = LayerState(runtime, scope=scope, given=given, origin=calling_line())
    layer.__class__ = _class_for(adapter, type(layer))
    own.pop("process_group", None)
    own["_syncbn"] = state
    return True


def convert_for_torch(adapter: type[SyncBatchNorm], model: nn.Module, process_group: Any) -> list[SyncBatchNorm]:
    """`convert`, but with the classes and groups that torch's converter gives. Returns the layers that are new."""
    check_model(model, "convert_sync_batchnorm")
    known = {module for module in model.modules() if isinstance(module, SyncBatchNorm)}
    convert(adapter, model, process_group=process_group)
    layers = [module for module in model.modules() if isinstance(module, SyncBatchNorm)]
    for layer in layers:
        plain = plain_class(layer)
        if layer in known:
            if process_group is None and others_layer(type(layer)) and layer._syncbn.given is not None:
                layer.process_group = None
        elif plain is not None and others_layer(plain):
            layer.__class__ = _class_for(adapter, plain)
        # Any other keeps its class. Tools rebuild what passes for torch's layer, and would drop its own forward.
        elif plain is not None and not has_own_forward(plain) and not hasattr(plain, "cls_to_become"):
            layer.__class__ = _class_for(adapter, nn.SyncBatchNorm)
    return [layer for layer in layers if layer not in known]


def _class_for(adapter: type[SyncBatchNorm], plain: Any) -> Any:
    let_ddp_take(SyncBatchNorm)
    converted: Any = converted_class(adapter, plain)
    return _passing_for(plain, converted)


@functools.cache
def _passing_for(plain: Any, converted: Any) -> type[SyncBatchNorm]:
    """The converted class, except that `isinstance` finds the same norm classes in it as in `plain`."""
    stock: Any = others_layer(plain)

    class BeforeStock:
        def __init__(self, *args: Any, **kwargs: Any) -> None:
            super(stock, self).__init__(*args, **kwargs)  # ours has done its work

        def __copy__(self: Any, memo: dict[int, Any] | None = None) -> Any:
            """Unlike a pickle, a copy is ours even if the patch has ended."""
            twin, state = object.__new__(type(self)), with_state_saved(converted.__getstate__(self))
            if memo is not None:
                memo[id(self)] = twin
                state = copy.deepcopy(state, memo)
            twin.__setstate__(state)
            return twin

        __deepcopy__ = __copy__

    def reduce(layer: SyncBatchNorm, protocol: int) -> Any:
        """As the class that the script asked for, so that it opens without syncbn, unless that would lose its group."""
        if layer._syncbn.given is not None or layer._syncbn.scope not in (None, "global"):
            return converted.__reduce_ex__(layer, protocol)
        return object.__new__, (plain,), {"process_group": None, **with_state_saved(layer.__getstate__())}

    left_out = {stock} if issubclass(plain, nn.BatchNorm2d) else {stock, nn.BatchNorm2d}
    ancestors = [cls for cls in converted.__mro__ if cls not in left_out]
    place = ancestors.index(AnyBatchNorm)
    ancestors[place:place] = BeforeStock, stock
    members = {"_plain_class": plain, "__module__": converted.__module__, "__reduce_ex__": reduce}
    members.update(_forward_of_base=stock_forward, _pools_in_eval_mode=stock is not nn.SyncBatchNorm)
    return class_with_ancestors(plain.__name__, (converted,), ancestors, members)
