"""Checks of a layer's input. They read only shapes and dtypes, and run before any statistics are exchanged."""

from __future__ import annotations

import math
import sys
from typing import Any

import torch
from torch import Tensor
from torch.autograd.forward_ad import unpack_dual

from syncbn_core.arrays import check_mask
from syncbn_core.message import Identity

from . import compat
from .inputs import Inputs

DTYPES = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def is_recorded_by_xla(x: object) -> bool:
    """It makes a graph of its own, in which torch.compile cannot replay our operators."""
    return isinstance(x, Tensor) and not x.is_cpu and x.device.type == "xla"  # `device` is slow


def is_dtensor(tensor: object) -> bool:
    """Without importing the class: whoever has made one has done so."""
    if tensor is None or type(tensor) is Tensor or type(tensor) is torch.nn.Parameter:
        return False
    return isinstance(tensor, getattr(sys.modules.get("torch.distributed.tensor"), "DTensor", ()))


def check_inputs(layer: Identity, inputs: Inputs) -> None:
    """As in torch, the layer is as wide as its tensors, whatever `num_features` says."""
    x, weight, bias, residual, mask, activation, running, eps, _, _ = inputs
    if not isinstance(x, Tensor):
        raise TypeError(f"{layer} got a {type(x).__name__}, not a tensor; convert it with torch.as_tensor()")
    if x.is_nested:
        raise TypeError(f"{layer} got a nested tensor; pad it, and pass mask= to leave the padding out")
    shape = x.shape
    if len(shape) < 2:
        raise ValueError(
            f"{layer} expects input of shape (N, C, ...), got {len(shape)}D input of shape "
            f"{tuple(shape)}; add the batch axis"
        )
    if x.dtype not in DTYPES:
        remedy = "cast it to float32, float64, bfloat16 or float16, as with .float()"
        if x.is_quantized:
            remedy = "call revert(model) before quantising it"
        raise TypeError(f"{layer} got {x.dtype} input; {remedy}")
    if x.layout != torch.strided:
        raise TypeError(f"{layer} got {x.layout} input; call .to_dense() on it")
    if not 0 <= eps < math.inf:
        raise ValueError(f"{layer} has eps={eps}; set it to a small positive number such as 1e-5")
    device, width = x.device, shape[1]
    vectors = (weight, bias) if running is None else (weight, bias, running.mean, running.var)
    for vector in vectors:
        if vector is not None and (vector.device != device or vector.shape != (width,)):
            raise ValueError(_describe_misfit(layer, x, [vector for vector in vectors if vector is not None]))
        if is_dtensor(vector) and not is_dtensor(x):
            raise TypeError(
                f"{layer} has DTensor parameters or buffers, but got a plain tensor; wrap it with "
                "DTensor.from_local(), or under FSDP call the module that was sharded"
            )
    if mask is not None or residual is not None:
        check_extras(layer, x, mask, residual, activation is not None)


def _describe_misfit(layer: Identity, x: Tensor, vectors: list[Tensor]) -> str:
    for vector in vectors:
        if vector.device != x.device:
            return (
                f"{layer} needs parameters and buffers on {x.device}, where its input is, but has one on "
                f"{vector.device}; move the model with .to()"
            )
    shapes = sorted({tuple(vector.shape) for vector in vectors})
    if len(shapes) > 1 or len(shapes[0]) != 1:
        return f"{layer} has parameters and buffers of shapes {shapes}; give each one value for each channel"
    return (
        f"{layer} has {shapes[0][0]} channels, but its input of shape {tuple(x.shape)} has {x.shape[1]} on "
        f"axis 1; move the channels there, or build the layer with num_features={x.shape[1]}"
    )


def check_transforms(layer: Identity | str, *inputs: Tensor | None, action: str = "take batch statistics") -> None:
    """Call it while torch.func or forward-mode AD is active. Neither can see through a collective."""
    if compat.is_under_functorch():
        transform = "a torch.func transform"
    elif any(value is not None and unpack_dual(value).tangent is not None for value in inputs):
        transform = "forward-mode AD"
    else:
        return
    raise NotImplementedError(
        f"{layer} cannot {action} under {transform}. Use torch.autograd.grad(), with "
        "create_graph=True if need be; or use running statistics in eval mode, or revert() the model."
    )


def check_momentum(layer: object, momentum: Any) -> None:
    if momentum is not None and not 0 <= momentum <= 1:
        raise ValueError(
            f"{layer} has momentum={momentum}, which would ruin its running statistics. It is the weight of a new "
            "batch: give it a number from 0 to 1, or None for the plain average."
        )


def refuse_batched_gradient(layer: Identity | str, gradient: Tensor) -> None:
    if not (compat.is_legacy_batched(gradient) or compat.is_batched(gradient)):
        return
    raise NotImplementedError(
        f"{layer} got a batch of gradients, which cannot be synchronised. Leave is_grads_batched and "
        "vectorize false, and do not vmap over backward."
    )


def check_extras(layer: Identity, x: Tensor, mask: Tensor | None, residual: Tensor | None, activates: bool) -> None:
    for argument, value in (("mask", mask), ("residual", residual)):
        if value is None:
            continue
        if not isinstance(value, Tensor):
            raise TypeError(f"{layer} got a {type(value).__name__} for {argument}=; pass a tensor")
        if value.is_nested or value.is_quantized or value.layout != torch.strided:
            raise TypeError(f"{layer} got a sparse, nested or quantised {argument}=; pass a dense tensor")
        if is_dtensor(value) != is_dtensor(x):
            raise TypeError(
                f"{layer} got a DTensor for only one of the input and {argument}=; "
                "wrap the other with DTensor.from_local() or distribute_tensor()"
            )
        if value.device != x.device:
            raise ValueError(f"{layer} got {argument}= on {value.device}; move it to {x.device}, with the input")
    if mask is not None:
        check_mask(mask, (x.shape[0], *x.shape[2:]))
    if residual is not None and residual.is_complex() and activates:
        raise TypeError(f"{layer} got a {residual.dtype} residual, which its activation cannot take; pass a real one")
    if residual is not None and residual.shape != x.shape:
        raise ValueError(
            f"{layer} got a residual of shape {tuple(residual.shape)}; expand it to the shape {tuple(x.shape)}"
        )
