"""A chain of calls, in which each result goes to the next call and nowhere else.

In a chain a norm may take in the activation after it. That is decided at each call, and neither module is changed. So
a hook added later, a replaced module or a caller that uses the norm by itself still gets what it would have got.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import nn
from torch.fx import Proxy

from ..call.replay import must_save_as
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
        if can_take_one_in(call) and may_join(call, x):
            activation, taken = joined_with(call, chain[index:], is_called_as_it_is(call))
        x = call(x) if activation is None else call.forward(x, _activation=activation)
        index += taken
    return x


def can_take_one_in(norm: object) -> bool:
    is_ours = isinstance(norm, SyncBatchNorm) and type(norm).forward is SyncBatchNorm.forward
    return is_ours and norm._syncbn.activation is None  # type: ignore[attr-defined]


def may_join(norm: SyncBatchNorm, x: object) -> bool:
    """Eval mode has nothing to gain, and torch.fx should see every module."""
    return norm._syncbn.fused and norm.training and not isinstance(x, Proxy)


def joined_with(norm: SyncBatchNorm, after: Chain, is_unhooked: bool = True) -> tuple[Activation | None, int]:
    """As `leading_activation`, but a recomputation joins what its forward did, whatever hooks have come or gone."""
    first = must_save_as(norm._syncbn)
    if first is None:
        return leading_activation(after) if is_unhooked else (None, 0)
    if first.activation is None:
        return None, 0
    return first.activation, 1 + next(index for index, call in enumerate(after) if type(call) is not nn.Identity)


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
