"""The layer."""

from __future__ import annotations

import math
import numbers
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn, TypeVar, cast

import torch
from torch import Tensor, nn
from torch.fx import Proxy

from syncbn_core.arguments import check_flags
from syncbn_core.collective import Runtime
from syncbn_core.scope import Scope

from ..call.entry import sync_batch_norm
from ..call.state import LayerState, calling_line, describe_group, saved_group
from ..common import compat
from ..common.activation import check_activation
from ..common.checks import check_momentum
from ..common.inputs import Inputs, Running
from ..fuse.watched import make_plain_for_a_hook
from .fx import record_call

if TYPE_CHECKING:
    from typing_extensions import Self

Model = TypeVar("Model", bound=nn.Module)


# Other libraries find norm layers by torch's four classes. Of those, DDP refuses nn.SyncBatchNorm in a CPU module.
class SyncBatchNorm(compat.BatchNormOfAnyRank):
    """Batch norm over the joined batch of a group of ranks, for input of shape (N, C, ...).

        y = activation((x - mean) / sqrt(var + eps) * weight + bias + residual)

    The arguments of `torch.nn.SyncBatchNorm` mean the same here, and the `state_dict` is that of `nn.BatchNorm2d`.

    Args:
        process_group: the runtime's own handle of a group, instead of `scope`.
        bias: false for a weight without a bias.
        scope: "node", "global", or a number of consecutive ranks (0 for all). Without it, SYNCBN_SCOPE or
            BYTEPS_SYNC_BN_GLOBAL decides. Without those it is all ranks, but under BytePS the node.
        activation: "relu", "relu6", "leaky_relu", "silu", "hardswish" or "gelu", or torch's module for one of them, to
            apply in the same pass. Backward then keeps nothing for it.
        name: what the ranks compare to tell layers apart, and what errors call this one. `convert` fills it in.
    """

    _runtime: ClassVar[Runtime]
    _syncbn: LayerState  # all of our state, under one name that a converted subclass will not be using
    _pools_in_eval_mode = False  # if it tracks no statistics, as a layer of Horovod's or BytePS's does under `patch`

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        process_group: Any = None,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        *,
        bias: bool = True,
        scope: Scope | None = None,
        activation: str | nn.Module | None = None,
        name: str | None = None,
    ) -> None:
        _check_arguments(num_features, eps, momentum, name)
        check_flags(affine=affine, track_running_stats=track_running_stats, bias=bias)
        own = check_activation(activation)
        scope, given = describe_group(self._runtime, scope, process_group)
        super().__init__(int(num_features), eps, momentum, affine, track_running_stats, device=device, dtype=dtype)
        if not bias:  # older torch has no such argument
            self.register_parameter("bias", None)
        self._syncbn = LayerState(
            self._runtime, scope=scope, given=given, name=name, origin=calling_line(), activation=own
        )

    def forward(self, input: Tensor, *, mask: Tensor | None = None, residual: Tensor | None = None) -> Tensor:
        """`mask` has the input's shape without the channel axis, and is True where a value counts."""
        if isinstance(input, Proxy):
            return cast(Tensor, record_call(self, (input,), {"mask": mask, "residual": residual}))
        state, training = self._syncbn, self.training or pools_in_its_mode(self)
        weight, bias, mean, var, counter = compat.tensors_for(self, input)
        running = None
        if (self.track_running_stats or not training) and mean is not None and var is not None:
            running = Running(mean, var, counter, self.momentum)
        inputs = Inputs(input, weight, bias, residual, mask, state.activation, running, self.eps, training)
        output = sync_batch_norm(state, inputs)
        if state.fusion is not None and compat.shows_output_to_hooks(self):
            make_plain_for_a_hook(output)
        return output

    def train(self, mode: bool = True) -> Self:
        if mode != self.training:
            self._syncbn.history.switch(mode)
        return super().train(mode)

    def reset_parameters(self) -> None:
        self.reset_running_stats()
        if self.affine:  # older torch takes the bias for granted
            nn.init.ones_(self.weight)
            if self.bias is not None:
                nn.init.zeros_(self.bias)

    @property
    def process_group(self) -> Any:
        """The runtime's handle of the group that this layer was given; None if it has a scope."""
        if "process_group" in vars(self):  # a converted subclass's own attribute
            return vars(self)["process_group"]
        given = self._syncbn.request.given
        return None if given is None else self._runtime.process_group_of(given)

    @process_group.setter
    def process_group(self, process_group: Any) -> None:
        # As in torch's layer, None means all ranks.
        chosen = describe_group(self._runtime, "global" if process_group is None else None, process_group)
        self._syncbn = LayerState.restored(self._runtime, {**self._syncbn.saved(), **saved_group(*chosen)})

    def extra_repr(self) -> str:
        state = self._syncbn
        scope, given = state.request[:2]
        ours = {"scope": scope, "ranks": given and given.ranks, "name": state.name}
        ours["activation"] = state.activation and str(state.activation)
        return ", ".join([super().extra_repr(), *(f"{key}={value!r}" for key, value in ours.items() if value)])

    def __getstate__(self) -> dict[str, Any]:
        state = with_state_saved(self.__dict__)
        state.pop(compat.NOT_PICKLED, None)  # as nn.Module does
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        restore_state(self)

    def __prepare_scriptable__(self) -> NoReturn:
        raise TypeError(f"{self._syncbn.identity} cannot be scripted while it synchronises; call revert(model) first")


def pools_in_its_mode(layer: SyncBatchNorm) -> bool:
    return layer.training or (layer._pools_in_eval_mode and not layer.track_running_stats)


def with_state_saved(attributes: dict[str, Any]) -> dict[str, Any]:
    state = attributes["_syncbn"]
    return {**attributes, "_syncbn": state.saved() if isinstance(state, LayerState) else state}


def restore_state(layer: SyncBatchNorm) -> None:
    saved = vars(layer)["_syncbn"]
    if not isinstance(saved, LayerState):
        layer._syncbn = LayerState.restored(layer._runtime, saved)


def _check_arguments(num_features: object, eps: object, momentum: object, name: object) -> None:
    if isinstance(num_features, bool) or not isinstance(num_features, numbers.Integral):
        raise TypeError(f"num_features={num_features!r} is not an integer; pass the number of channels")
    if num_features < 1:
        raise ValueError(f"num_features={num_features} is not positive; pass the number of channels")
    if not isinstance(eps, numbers.Real) or not (momentum is None or isinstance(momentum, numbers.Real)):
        raise TypeError(f"eps={eps!r} and momentum={momentum!r} must be numbers; momentum may also be None")
    if not 0 <= float(eps) < math.inf:
        raise ValueError(f"eps={eps} is negative or not finite; pass a small positive number such as 1e-5")
    check_momentum("the layer", momentum)
    if name is not None and not isinstance(name, str):
        raise TypeError(f"name={name!r} is a {type(name).__name__}; pass a string")
