"""The rows of the CPU benchmark: each is some work, and the contenders that do it."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import nn

from syncbn import SyncBatchNorm, allgather, convert, fuse, moments
from syncbn_adapters._bench.work import Activations, MakeNorm, Run, Shape, Training, resnet50_shapes, stack

from .figures import FAIRSCALE, FLOOR, OVER_GLOO, PLAIN, RECOMPUTED, SYNCBN, TRACED
from .launch import variables
from .work import memory_floor, mobilenet_v2, training_step

Contenders = dict[str, Run]

_GATHERS = 100
_VALID_SHARE = 0.8
_TINY = [(2, 64, 2, 2)] * 100


class Work(NamedTuple):
    title: str
    contenders: Callable[[], Contenders]  # called on each rank; ratios are to the first
    ranks: int = 2
    threads: int = 1
    more_rounds: int = 1  # a factor, for contenders that differ by less than one run does from the next


def _ours(width: int, transport: str = "auto", **options: Any) -> nn.Module:
    with variables(SYNCBN_TRANSPORT=transport):
        return SyncBatchNorm(width, scope="global", **options)


def _fairscale(width: int) -> nn.Module:
    warnings.filterwarnings("ignore", module="fairscale")  # it predates several deprecations
    from fairscale.experimental.nn import SyncBatchNorm as FairscaleNorm

    layer: nn.Module = FairscaleNorm(width)
    return layer


def _layers(shapes: Sequence[Shape], plain: MakeNorm = nn.BatchNorm2d, **layout: Any) -> Contenders:
    data = Activations(shapes, **layout)
    return {PLAIN: stack(data, plain), SYNCBN: stack(data, _ours), FLOOR: memory_floor(data)}


def _resnet(**layout: Any) -> Contenders:
    return _layers(resnet50_shapes(), **layout)


def _masked() -> Contenders:
    data = Activations([(2, 256, 40, 40)] * 10)
    mask = torch.rand(2, 40, 40) < _VALID_SHARE  # scattered, so that a kernel cannot skip whole runs
    return {
        PLAIN: stack(data, nn.BatchNorm2d),
        SYNCBN: stack(data, _ours, lambda norm, x: norm(x, mask=mask)),
        FLOOR: memory_floor(data),
    }


def _fused(channels_last: bool) -> Contenders:
    data = Activations(resnet50_shapes(), channels_last, residual=True)
    fused = functools.partial(_ours, activation="relu")
    return {
        PLAIN: stack(data, nn.BatchNorm2d, lambda norm, x, residual: norm(x).add_(residual).relu_()),
        SYNCBN: stack(data, fused, lambda norm, x, residual: norm(x, residual=residual)),
    }


def _tiny_with_silu() -> Contenders:
    data = Activations(_TINY)
    return {
        PLAIN: stack(data, lambda width: nn.Sequential(nn.BatchNorm2d(width), nn.SiLU(inplace=True))),
        SYNCBN: stack(data, lambda width: fuse(nn.Sequential(_ours(width), nn.SiLU(inplace=True)))),
    }


def _changing_sizes() -> Contenders:
    data = Activations([(rows, 8) for rows in range(2, 102)])

    def one_layer(norm: nn.Module) -> Run:
        leaves = [*data.inputs, *norm.parameters()]
        return lambda: torch.autograd.grad([*map(norm, data.inputs)], leaves, data.upstream)

    return {PLAIN: one_layer(nn.BatchNorm1d(8)), SYNCBN: one_layer(_ours(8))}


def _over_gloo() -> Contenders:
    data = Activations(resnet50_shapes())
    norms: dict[str, MakeNorm] = {
        PLAIN: nn.BatchNorm2d,
        OVER_GLOO: functools.partial(_ours, transport="runtime"),
        FAIRSCALE: _fairscale,
    }
    return {name: stack(data, norm) for name, norm in norms.items()}


def _whole_step() -> Contenders:
    return {PLAIN: training_step(nn.BatchNorm2d, ddp=True), SYNCBN: training_step(_ours, ddp=True)}


def _compiled() -> Contenders:
    def converted(kernels: str) -> nn.Module:
        with variables(SYNCBN_KERNELS=kernels):
            return convert(mobilenet_v2(3), scope="global")

    models = {PLAIN: mobilenet_v2(3), SYNCBN: converted("auto"), TRACED: converted("portable")}
    models[RECOMPUTED] = fuse(converted("auto"), recompute=True)
    compiled: dict[str, Any] = {name: torch.compile(model, fullgraph=True) for name, model in models.items()}
    return {name: Training(model, channels_last=True) for name, model in compiled.items()}


def _allgathers() -> Contenders:
    payload = torch.randn(1024)
    gathered = payload.repeat(dist.get_world_size())
    return {
        "Gloo": lambda: [dist.all_gather_single(gathered, payload) for _ in range(_GATHERS)],
        SYNCBN: lambda: [allgather(payload, scope="node") for _ in range(_GATHERS)],
    }


def _moments() -> Contenders:
    x, axes, upstream = torch.randn(2, 256, 56, 56, requires_grad=True), (0, 2, 3), list(torch.randn(2, 256))
    return {
        "torch.var_mean": lambda: torch.autograd.grad(torch.var_mean(x, axes, correction=0), x, upstream),
        SYNCBN: lambda: torch.autograd.grad(moments(x, axes, scope="global")[:2], x, upstream),
    }


_RESNET = "ResNet-50's 53 layers"

WORKS = {
    "nchw": Work(f"{_RESNET}, NCHW", _resnet),
    "channels-last": Work(f"{_RESNET}, channels-last", lambda: _resnet(channels_last=True)),
    "channels-last-bf16": Work(
        f"{_RESNET}, channels-last bfloat16", lambda: _resnet(channels_last=True, dtype=torch.bfloat16)
    ),
    "small": Work("50 layers of (2,256,14,14)", lambda: _layers([(2, 256, 14, 14)] * 50)),
    "fixed-cost": Work("100 layers of (2,64,2,2), the fixed cost", lambda: _layers(_TINY)),
    "fixed-cost-fused": Work("100 layers of (2,64,2,2), each fused with a SiLU", _tiny_with_silu),
    "changing-sizes": Work("one layer of 8 channels on 100 batches of 2 to 101 rows", _changing_sizes),
    "masked": Work("10 layers of (2,256,40,40), 80% valid under a mask, against plain with none", _masked),
    "ddp": Work("a whole ResNet-50 step under DDP", _whole_step),
    "compiled": Work("3 stages of MobileNetV2 with SiLU, all under torch.compile", _compiled, more_rounds=7),
    "nchw-bf16": Work(f"{_RESNET}, NCHW bfloat16", lambda: _resnet(dtype=torch.bfloat16)),
    "flat": Work("50 layers of (128,1024)", lambda: _layers([(128, 1024)] * 50, nn.BatchNorm1d)),
    "fused-nchw": Work(f"{_RESNET} with add and ReLU, NCHW", lambda: _fused(False)),
    "fused-channels-last": Work(f"{_RESNET} with add and ReLU, channels-last", lambda: _fused(True)),
    "two-threads": Work(f"{_RESNET} on one rank of two threads", _resnet, ranks=1, threads=2),
    "gloo": Work(f"{_RESNET}, NCHW, without shared memory", _over_gloo),
    "allgather": Work(f"{_GATHERS} allgathers of 4 KB", _allgathers),
    "moments": Work("moments of (2,256,56,56) for each channel, against one rank's own", _moments),
}
