"""Before our CUDA kernels serve a device, they take a few small steps on it beside torch's plain operations."""

from __future__ import annotations

import functools
import warnings
from typing import Any

import torch
from torch import Tensor

from syncbn_core.message import Direction, Identity
from syncbn_core.settings import read_settings

from ..._sync.group import solo_group
from ..common import compat
from ..common.inputs import Inputs, Running
from .cuda.moments import MomentsKernel
from .cuda.nvrtc import Launch, launcher
from .passes.cuda import CudaPasses
from .passes.portable import PortablePasses
from .reducers.cuda import CudaReducer
from .reducers.device import DeviceReducer
from .tensor import TensorStep

# Shape, whether channels come last, dtype and tolerance. The last is large enough for blocks to share its channels.
_TRIALS = (
    ((2, 3, 8, 8), False, torch.float32, 1e-4),
    ((2, 3, 8, 8), False, torch.bfloat16, 3e-2),
    ((2, 3, 8, 8), True, torch.float16, 4e-3),
    ((2, 33, 24, 24), True, torch.float32, 1e-4),
)
_RESULTS = "output", "input gradient", "weight gradient", "bias gradient", "running mean", "running variance", "count"


@functools.cache
def kernels_are_right(device: int) -> bool:
    launch = launcher(device)
    if launch is None:
        return True
    try:
        with torch.no_grad(), compat.without_dispatch_modes():
            for trial in _TRIALS:
                _compare(launch, torch.device("cuda", device), *trial)
    except RuntimeError as error:
        warnings.warn(
            f"syncbn's CUDA kernels failed their check on device {device}: {error}. Its layers use torch's plain "
            "operations instead, which are exact but slower. Please report this, with the GPU and torch's version.",
            stacklevel=2,
        )
        return False
    return True


class _WithPeer(CudaReducer):
    """It takes its previous message for that of a second rank."""

    _previous: Tensor | None = None

    def _send(self, *arguments: Any) -> tuple[Tensor, tuple[int, ...]]:
        message, (_, _, *fields) = super()._send(*arguments)
        rows = torch.stack([message, message if self._previous is None else self._previous])
        self._previous = rows[0]
        return rows, (rows.data_ptr(), 2, *fields)


def _compare(
    launch: Launch, device: torch.device, shape: tuple[int, ...], last: bool, dtype: torch.dtype, tolerance: float
) -> None:
    def wave(pace: float, *size: int) -> Tensor:  # random numbers would change the program's
        return torch.arange(torch.Size(size).numel(), dtype=torch.float32, device=device).mul(pace).sin().view(size)

    layout = torch.channels_last if last else torch.contiguous_format
    x, dy = (wave(pace, 2 * shape[0], *shape[1:]).to(dtype, memory_format=layout) for pace in (0.7, 1.3))
    x[shape[0] :] += 2
    weight, bias, mean, var = (wave(pace, shape[1]).add(2).to(dtype) for pace in (1, 2, 3, 4))
    group, layer = solo_group(read_settings()), Identity(None, "the check of the CUDA kernels")
    forward, backward = (group.envelope(layer, way, True, shape[1]) for way in (Direction.FORWARD, Direction.BACKWARD))

    def run(step: TensorStep, parts: int) -> list[Any]:
        """The results for the last of the parts, but the parameters' gradients of all."""
        running = Running(mean.clone(), var.clone(), torch.zeros((), dtype=torch.int64, device=device), 0.5)
        calls = [Inputs(part, weight, bias, None, None, None, None, 1e-5) for part in x.chunk(parts)]
        for call in (*calls[:-1], calls[-1]._replace(running=running)):
            y, statistics = step.forward(forward, call)
        pairs = zip(calls, dy.chunk(parts))
        gradients: Any = [step.backward(backward, call, statistics, None, own, [True] * 4) for call, own in pairs]
        assert y is not None
        sums = [sum(of_part[index].float() for of_part in gradients) for index in (1, 2)]
        return [y[-shape[0] :], gradients[-1][0][-shape[0] :], *sums, *running[:3]]

    own = x[: shape[0]]
    ours = run(TensorStep(CudaPasses(own, MomentsKernel(own, launch)), _WithPeer(own, launch)), 2)
    for name, actual, expected in zip(_RESULTS, ours, run(TensorStep(PortablePasses(), DeviceReducer(dtype)), 1)):
        error = float((actual.double() - expected.double()).abs().max() / (1 + expected.double().abs().max()))
        if not error <= tolerance:
            raise RuntimeError(f"the {name} for {dtype} input of shape {shape} is off by {error:.3g}")
