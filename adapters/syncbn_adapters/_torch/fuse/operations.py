"""The operations of torch that may follow a fused layer, by the names that `__torch_function__` shows."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from torch import Tensor

from ..common.activation import DEFAULT_SLOPE, Activation

READ_NO_VALUES = {
    *("shape", "size", "dim", "ndim", "ndimension", "numel", "nelement", "__len__", "stride", "is_contiguous"),
    *("dtype", "element_size", "is_floating_point", "is_complex", "is_quantized", "layout", "is_sparse", "is_nested"),
    *("device", "get_device", "is_cpu", "is_cuda", "is_meta", "requires_grad", "is_leaf"),
    *("empty_like", "zeros_like", "ones_like", "new_empty", "new_zeros", "new_ones"),
}
# These return the very tensor if they have nothing to do.
MAY_DO_NOTHING = {
    *("contiguous", "to", "type", "type_as", "float", "double", "half", "bfloat16", "cpu", "cuda"),
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
}

# The arguments that each has after its input.
_ACTIVATIONS = {
    "relu": ("inplace",),
    "relu6": ("inplace",),
    "hardtanh": ("min_val", "max_val", "inplace"),
    "leaky_relu": ("negative_slope", "inplace"),
    "silu": ("inplace",),
    "hardswish": ("inplace",),
    "gelu": ("approximate",),
}
_KINDS = {**{kind: kind for kind in _ACTIVATIONS}, **{f"{kind}_": kind for kind in _ACTIVATIONS if kind != "gelu"}}
_SETTINGS = {bool, int, float, str}


class Activating(NamedTuple):
    activation: Activation
    in_place: bool
    # torch's own is then as good as joined: the next layer keeps that tensor too, and a write to it moves the kink.
    keeps_its_output: bool


def as_activation(name: str, settings: Sequence[Any], kwargs: Mapping[str, Any]) -> Activating | None:
    """What a call with these arguments after its input computes. None leaves it to torch."""
    if name not in _KINDS:
        return None
    if "input" in kwargs:
        kwargs = {key: value for key, value in kwargs.items() if key != "input"}
    if not _SETTINGS.issuperset(map(type, (*settings, *kwargs.values()))):
        return None
    return _parse(name, *settings, **kwargs)


@functools.lru_cache
def _parse(name: str, /, *settings: Any, **kwargs: Any) -> Activating | None:
    kind = _KINDS[name]
    given = {**dict(zip(_ACTIVATIONS[kind], settings)), **kwargs}
    if len(given) != len(settings) + len(kwargs) or not given.keys() <= set(_ACTIVATIONS[kind]):
        return None
    slope = given.get("negative_slope", DEFAULT_SLOPE) if kind == "leaky_relu" else 0.0
    if kind == "hardtanh":
        kind = "relu6" if (given.get("min_val"), given.get("max_val")) == (0, 6) else ""
    elif kind == "gelu":
        kind = {"none": "gelu", "tanh": "gelu_tanh"}.get(given.get("approximate", "none"), "")
    if not kind or isinstance(slope, str):
        return None
    in_place = name.endswith("_") or bool(given.get("inplace"))
    return Activating(Activation(kind, float(slope)), in_place, kind == "relu" or (kind == "leaky_relu" and in_place))


def is_sum(name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    """Of two tensors, and no more than that."""
    return name in ("add", "add_") and not kwargs and len(args) == 2 and all(isinstance(a, Tensor) for a in args)
