"""Running a subclass's own `forward` unchanged, except that its `F.batch_norm` call is synchronised."""

from __future__ import annotations

import sys
import warnings
import weakref
from collections.abc import Callable
from types import FunctionType
from typing import Any, cast

import torch
from torch import Tensor
from torch.fx import Proxy
from torch.nn import functional
from torch.overrides import TorchFunctionMode

from ..call.entry import sync_batch_norm
from ..common import compat
from ..common.calls import as_called
from ..common.compat import function_modes, is_compiling, not_compiled_alone, shares_memory
from ..common.inputs import Inputs, Running
from ..fuse.watched import make_plain_for_a_hook
from ..layer.fx import record_call
from ..layer.module import SyncBatchNorm, pools_in_its_mode

# Each spelling's parameters in order; both have a default for all that we read by name.
_OF_FUNCTIONAL = "input", "running_mean", "running_var", "weight", "bias", "training", "momentum", "eps"
_OF_OPERATOR = "input", "weight", "bias", "running_mean", "running_var", "training", "momentum", "eps"


# Those whose forward has not reached our batch norm, and why.
bypassed_layers: weakref.WeakKeyDictionary[SyncBatchNorm, str] = weakref.WeakKeyDictionary()


def _parameters(function: Any, name: str | None) -> tuple[str, ...] | None:
    """None unless it is batch norm. A graph gives no `name`, and a profiler may have put wrappers under torch's."""
    if name is None:
        if function is torch.batch_norm:
            return _OF_OPERATOR
        return _OF_FUNCTIONAL if function is functional.batch_norm else None
    if name != "batch_norm":
        return None
    return _OF_FUNCTIONAL if isinstance(function, FunctionType) else _OF_OPERATOR


class _Interception(TorchFunctionMode):
    def __init__(self, layer: SyncBatchNorm, counter: Tensor | None, mask: Tensor | None) -> None:
        super().__init__()
        self.layer = layer
        self.counter = counter
        self.mask = mask
        self.caught = False

    @not_compiled_alone
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, None
        if not is_compiling():
            func, name, kwargs = as_called(sys._getframe(1), func, args, kwargs)
        if (parameters := _parameters(func, name)) is None:
            return func(*args, **kwargs)
        given = {**dict(zip(parameters, args)), **kwargs}
        layer, x, mean = self.layer, given["input"], given["running_mean"]
        if not _takes_own_statistics(layer, x, mean):
            return func(*args, **kwargs)
        self.caught = True
        running = None
        if mean is not None:
            running = Running(mean, given["running_var"], self.counter, given.get("momentum", 0.1))
        # Untracked statistics make `training` true in eval mode too, where there must be no collective.
        training = given.get("training", False) and (running is not None or pools_in_its_mode(layer))
        weight, bias, eps = given.get("weight"), given.get("bias"), given.get("eps", 1e-5)
        return sync_batch_norm(layer._syncbn, Inputs(x, weight, bias, None, self.mask, None, running, eps, training))


def _takes_own_statistics(layer: SyncBatchNorm, x: Tensor, mean: Tensor | None) -> bool:
    """All of them or a slice. Other calls are a child's, or instance norm spelt as batch norm on a wider view."""
    own = layer.running_mean
    if mean is None:
        width = layer.num_features if layer.weight is None else layer.weight.shape[0]
        return (own is None or not layer.track_running_stats) and (x.dim() < 2 or x.shape[1] <= width)
    return own is not None and (mean is own or shares_memory(mean, own))


def run_intercepted(
    layer: SyncBatchNorm,
    forward: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    mask: Tensor | None,
) -> Any:
    if args and isinstance(args[0], Proxy):
        return record_call(layer, args, {"mask": mask, **kwargs})
    # The subclass counts the batch before anyone knows whether it is usable, or only a recomputation. Our operator
    # counts on a copy, and if that does not move, the subclass's count is taken back.
    counter = layer.num_batches_tracked if layer.training else None
    before, ours = (None, None) if counter is None else (counter.clone(), counter.clone())
    interception = _Interception(layer, ours, mask)
    try:
        with interception:
            output = forward(layer, *args, **kwargs)
    except Exception:
        if before is not None:
            _counter(layer).copy_(before)
        raise
    if not interception.caught:
        if layer.training:
            bypassed_layers[layer] = "its forward does not pass its own running statistics to F.batch_norm"
            warnings.warn(
                f"{layer._syncbn.identity} is not synchronised: {type(layer).__name__}.forward did not pass its own "
                "running statistics to F.batch_norm. Make it do so, or name it in convert(exclude=...).",
                stacklevel=2,
            )
    elif before is not None and ours is not None:
        _counter(layer).copy_(torch.where(ours != before, _counter(layer), before))
    if compat.shows_output_to_hooks(layer):
        make_plain_for_a_hook(output)
    return output


def _counter(layer: SyncBatchNorm) -> Tensor:
    """Read afresh, since a subclass may count by assigning a new tensor."""
    return cast(Tensor, layer.num_batches_tracked)


def stock_forward(layer: SyncBatchNorm, input: Tensor) -> Tensor:
    """What such a subclass's `super().forward` reaches: torch's, but leaving momentum=None to the interception."""
    if not any(isinstance(mode, _Interception) and mode.layer is layer for mode in function_modes()):
        return SyncBatchNorm.forward(layer, input)  # the call has not come through the layer's own forward
    weight, bias, mean, var, counter = compat.tensors_for(layer, input)
    if pools_in_its_mode(layer) and not layer.track_running_stats:
        mean = var = None
    if layer.training and mean is not None and counter is not None:
        counter.add_(1)
    momentum: Any = layer.momentum
    return functional.batch_norm(input, mean, var, weight, bias, layer.training or mean is None, momentum, layer.eps)
