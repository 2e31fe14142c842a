"""The activations that a layer can take in, in torch's operations.

`_native/kernels/activations.h` has them in C, and `step/cuda/activations.cu` in CUDA.
"""

from __future__ import annotations

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional

_MODULES: dict[type, str] = {
    nn.ReLU: "relu",
    nn.ReLU6: "relu6",
    nn.LeakyReLU: "leaky_relu",
    nn.SiLU: "silu",
    nn.Hardswish: "hardswish",
    nn.GELU: "gelu",
}
DEFAULT_SLOPE = 0.01


class Activation(NamedTuple):
    name: str  # as in `_MODULES`, or "gelu_tanh"
    slope: float = 0.0  # of a LeakyReLU below zero

    def __str__(self) -> str:
        return f"{self.name}({self.slope:g})" if self.name == "leaky_relu" else self.name

    @property
    def is_curved(self) -> bool:
        """Whether it has a second derivative."""
        return self.name not in ("relu", "relu6", "leaky_relu")

    @property
    def shows_in_output(self) -> bool:
        """Whether its output may stand in for its input in `pull_back`."""
        return self.name == "relu"


def activate(z: Tensor, name: str, slope: float, inplace: bool = False) -> Tensor:
    """It takes plain values, so that TorchScript can compile it. An empty name leaves `z` as it is.

    It calls the operators themselves, since a program may have patched `torch.nn.functional`. GELU is never in place.
    """
    y: Tensor = z
    if name == "relu":
        y = torch.ops.aten.relu_(z) if inplace else torch.ops.aten.relu(z)
    elif name == "relu6":
        y = torch.ops.aten.relu6_(z) if inplace else torch.ops.aten.relu6(z)
    elif name == "leaky_relu":
        y = torch.ops.aten.leaky_relu_(z, slope) if inplace else torch.ops.aten.leaky_relu(z, slope)
    elif name == "silu":
        y = torch.ops.aten.silu_(z) if inplace else torch.ops.aten.silu(z)
    elif name == "hardswish":
        y = torch.ops.aten.hardswish_(z) if inplace else torch.ops.aten.hardswish(z)
    elif name != "":
        y = torch.ops.aten.gelu(z, approximate="none" if name == "gelu" else "tanh")
    return y


def pull_back(dy: Tensor, z: Tensor, name: str, slope: float) -> Tensor:
    """The gradient of `z`, from that of `activate(z)`."""
    aten = torch.ops.aten
    dz: Tensor
    if name == "relu":  # other devices need not have the operator
        dz = aten.threshold_backward.default(dy, z, 0) if z.is_cpu or z.is_cuda else torch.where(z <= 0, 0, dy)
    elif name == "relu6":
        dz = aten.hardtanh_backward.default(dy, z, 0, 6)
    elif name == "leaky_relu":
        dz = aten.leaky_relu_backward.default(dy, z, slope, False)
    elif name == "silu":
        dz = aten.silu_backward.default(dy, z)
    elif name == "hardswish":
        dz = aten.hardswish_backward.default(dy, z)
    else:
        dz = aten.gelu_backward.default(dy, z, approximate="none" if name == "gelu" else "tanh")
    return dz


def _recognise(function: object) -> Activation | None:
    """What this module or function of torch computes; None for anything else, a subclass included."""
    if not isinstance(function, nn.Module):
        name = "relu" if function is torch.relu else None
        for known in _MODULES.values():
            if function is getattr(functional, known):
                name = known
        return None if name is None else _named(name)
    name = _MODULES.get(type(function))
    if name is None or (isinstance(function, nn.ReLU6) and (function.min_val, function.max_val) != (0, 6)):
        return None
    if isinstance(function, nn.GELU):
        return Activation("gelu_tanh" if function.approximate == "tanh" else name)
    return Activation(name, float(function.negative_slope) if isinstance(function, nn.LeakyReLU) else 0.0)


def check_activation(given: object) -> Activation | None:
    """From the argument `activation=`."""
    if given is None:
        return None
    activation = _named(given) if isinstance(given, str) and given in _MODULES.values() else _recognise(given)
    if activation is None:
        raise ValueError(
            f"unknown activation {given!r}; pass None, one of {', '.join(map(repr, _MODULES.values()))}, or an "
            "instance of torch's own module for it, and apply any other after the layer"
        )
    return activation


def _named(name: str) -> Activation:
    return Activation(name, DEFAULT_SLOPE if name == "leaky_relu" else 0.0)
