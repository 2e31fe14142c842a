"""A chain of calls, in which each result goes to the next call and nowhere else.

In a chain a norm may take in the activation after it. That is decided at each call, and neither module is changed. So
a hook added later, a replaced module or a caller that uses the norm by itself still gets what it would have got.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.fx import Proxy

from ..common.activation import Activation, recognise
from ..common.compat import is_called_as_it_is
from ..layer.module import SyncBatchNorm

Chain = Sequence[Callable[..., Any]]


def run_chain(chain: Chain, x: Any) -> Any:
    index = 0
    while index < len(chain):
        call: Any = chain[index]
        index += 1
        activation, taken = None, 0
        if can_take_one_in(call) and is_joined_now(call, x) and is_called_as_it_is(call):
            activation, taken = leading_activation(chain[index:])
        x = call(x) if activation is None else call.forward(x, _activation=activation)
        index += taken
    return x


def can_take_one_in(norm: object) -> bool:
    is_ours = isinstance(norm, SyncBatchNorm) and type(norm).forward is SyncBatchNorm.forward
    return is_ours and norm._syncbn.activation is None  # type: ignore[attr-defined]


def is_joined_now(norm: SyncBatchNorm, x: object) -> bool:
    """Eval mode has nothing to gain, and torch.fx should see every module."""
    return norm._syncbn.fused and norm.training and not isinstance(x, Proxy)


def leading_activation(chain: Chain) -> tuple[Activation | None, int]:
    """The one that the chain begins with, past any nn.Identity, and how many of its calls that stands for."""
    for index, call in enumerate(chain):
        if isinstance(call, nn.Module) and not is_called_as_it_is(call):
            break
        if type(call) is not nn.Identity:
            activation = recognise(call)
            return activation, 0 if activation is None else index + 1
    return None, 0


def is_timms_norm_act(cls: type[nn.Module]) -> bool:
    """Whether its forward is timm's norm, then `drop`, then `act`. By name, so that timm stays unloaded."""
    owner = next(base for base in cls.__mro__ if "forward" in vars(base))
    return owner.__module__.startswith("timm.") and owner.__name__ in ("BatchNormAct2d", "SyncBatchNormAct")


def timms_chain(layer: nn.Module) -> Chain:
    return [getattr(layer, name) for name in ("drop", "act") if hasattr(layer, name)]
