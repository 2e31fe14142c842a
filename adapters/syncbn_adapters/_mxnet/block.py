"""The Gluon block."""

from __future__ import annotations

import math
import numbers
from typing import Any

import mxnet as mx

from syncbn_core.arguments import check_flags
from syncbn_core.scope import Scope, check_scope
from syncbn_core.settings import Settings, read_settings

from .custom_op import OP_TYPE, describe
from .host import Formula, plain
from .link import Link


def formula_of(layer: Any) -> Formula:
    """The options of any Gluon batch norm. That of `gluon.contrib` records no axis."""
    options = layer._kwargs
    axis = int(options.get("axis", 1))
    return Formula(axis, float(options["eps"]), float(options["momentum"]), options["fix_gamma"])


class SyncBatchNorm(mx.gluon.nn.BatchNorm):  # type: ignore[misc]
    """Batch norm over the joined batch of a group of MPI processes, each with one context.

    The arguments are those of `gluon.contrib.nn.SyncBatchNorm`, and `axis` that of `gluon.nn.BatchNorm`, whose
    checkpoints it reads and writes. `scope` is "node", "global" or a number of consecutive ranks; by default it is
    all ranks, unless SYNCBN_SCOPE or BYTEPS_SYNC_BN_GLOBAL says otherwise. The gradients of gamma and beta are this
    rank's share, to be reduced with the rest.
    """

    def __init__(
        self,
        in_channels: int = 0,
        num_devices: int | None = None,
        momentum: float = 0.9,
        epsilon: float = 1e-5,
        center: bool = True,
        scale: bool = True,
        use_global_stats: bool = False,
        beta_initializer: Any = "zeros",
        gamma_initializer: Any = "ones",
        running_mean_initializer: Any = "zeros",
        running_variance_initializer: Any = "ones",
        *,
        axis: int = 1,
        scope: Scope | None = None,
        prefix: str | None = None,
        params: Any = None,
    ) -> None:
        _check_options(in_channels, num_devices, momentum, epsilon, axis)
        check_flags(center=center, scale=scale, use_global_stats=use_global_stats)
        self.scope = None if scope is None else check_scope(scope)
        self._settings: tuple[Any, ...] = tuple(read_settings())  # plain, so that a pickle names no private class
        super().__init__(
            axis=axis,
            momentum=momentum,
            epsilon=epsilon,
            center=center,
            scale=scale,
            use_global_stats=use_global_stats,
            beta_initializer=beta_initializer,
            gamma_initializer=gamma_initializer,
            running_mean_initializer=running_mean_initializer,
            running_variance_initializer=running_variance_initializer,
            in_channels=in_channels,
            prefix=prefix,
            params=params,
        )
        self._link = self._new_link()

    def _new_link(self) -> Link:
        return Link(self.name, self.scope, Settings(*self._settings), self.gamma)

    def _alias(self) -> str:
        """Gives the parameters the full names that they have in `gluon.nn.BatchNorm`."""
        return "batchnorm"

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_link"}

    def __setstate__(self, state: dict[str, Any]) -> None:
        """A copy is another layer, although it has the same name."""
        self.__dict__.update(state)
        self._link = self._new_link()

    def forward(self, x: Any, *args: Any) -> Any:
        # The operator does the same for a hybridized parent, but only from here can an error keep its type.
        if isinstance(x, mx.nd.NDArray):
            formula_of(self).check_input(self._link.identity, x.shape, x.dtype, self.gamma.shape[0])
            if mx.autograd.is_training() and not self._kwargs["use_global_stats"]:
                self._link.group()
        return super().forward(x, *args)

    def hybrid_forward(self, F: Any, x: Any, gamma: Any, beta: Any, running_mean: Any, running_var: Any) -> Any:
        parameters = (gamma, beta, running_mean, running_var)
        if self._kwargs["use_global_stats"]:
            return super().hybrid_forward(F, x, *parameters)
        layer = describe(self._link, self.scope, formula_of(self))
        arrays = (plain(x), *(parameter.as_nd_ndarray() for parameter in parameters))
        y = plain(F.Custom(*arrays, op_type=OP_TYPE, name="fwd", layer=layer))
        return y.as_np_ndarray() if mx.is_np_array() else y


def _check_options(in_channels: int, num_devices: int | None, momentum: float, epsilon: float, axis: int) -> None:
    for name, value in (("in_channels", in_channels), ("axis", axis)):
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name}={value!r} is a {type(value).__name__}; pass an int")
    if in_channels < 0:
        raise ValueError(f"in_channels={in_channels} is negative; pass the input's width, or 0 to infer it")
    if num_devices not in (None, 1):
        raise ValueError(
            f"num_devices={num_devices!r}, but this layer synchronises processes of one device each. Drop it and "
            "start a process for each device, or pass all the shards to cross_device_batch_norm()."
        )
    if not 0 <= momentum <= 1:
        raise ValueError(f"momentum={momentum!r} is the weight of the old statistics; keep it within 0 to 1")
    if not 0 <= epsilon < math.inf:
        raise ValueError(f"epsilon must be finite and not negative, got {epsilon!r}; the usual value is 1e-5")
