"""Before a kind of kernel serves a device, it takes a small step there beside torch's operations in float64."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from syncbn_core.message import Direction, Identity
from syncbn_core.settings import read_settings

from ..._sync.group import Envelope, Group
from ..._sync.transports.runtime import OverRuntime
from ..common import compat
from ..common.activation import Activation, activate
from ..common.inputs import Inputs, Running, kept_for, replaced
from .base import Step
from .cuda.kernels import Kind, Module, checksum_on_device, common_module
from .cuda_step import CudaStep, FindPasses

_TOLERANCES = {torch.float64: 1e-10, torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
_KINKS = -3, 0, 3, 6

verdicts: dict[tuple[int, Kind | None], Module | None] = {}


def checked_module(device: int, kind: Kind | None = None) -> Module | None:
    """The passes of one kind, or the kernels that all share. None if they cannot be had, or are wrong."""
    if (device, kind) not in verdicts:
        with torch.cuda.device(device):
            if torch.cuda.is_current_stream_capturing():  # where nothing can be read
                return None
            verdicts[device, kind] = _load_and_check(torch.device("cuda", device), kind)
    return verdicts[device, kind]


def _load_and_check(device: torch.device, kind: Kind | None) -> Module | None:
    trouble, module = "cannot be loaded", None
    try:
        with _apart_from_the_program():
            module = common_module(device.index) if kind is None else Module(device.index, kind)
            trouble = "failed their check"
            _check_common(device) if kind is None else _check_passes(device, kind, module)
    except torch.cuda.OutOfMemoryError:  # which says nothing of the kernels, and a program may try again with less
        raise
    except (OSError, RuntimeError, AttributeError) as error:  # the last from a driver that lacks a call
        warnings.warn(
            f"syncbn's CUDA kernels{'' if kind is None else f' for {kind}'} {trouble} on device {device.index}: "
            f"{error}. torch's operations serve instead, which are slower.{' Please report this.' * bool(module)}",
            stacklevel=2,
        )
        return None
    return module


@contextmanager
def _apart_from_the_program() -> Iterator[None]:
    """A new kind may come up in any step, and is then read once by the host."""
    reports_waits = torch.cuda.get_sync_debug_mode()
    if reports_waits:
        torch.cuda.set_sync_debug_mode(0)
    try:
        with torch.inference_mode(False), torch.no_grad(), compat.without_dispatch_modes():
            yield
    finally:
        if reports_waits:
            torch.cuda.set_sync_debug_mode(reports_waits)


def _wave(device: torch.device, pace: float, *size: int) -> Tensor:
    """Random numbers would change the program's."""
    return torch.arange(torch.Size(size).numel(), dtype=torch.float64, device=device).mul(pace).sin().view(size)


def _check_common(device: torch.device) -> None:
    for width in (5, 300):  # the merge as one block, and as two
        _compare(lambda *_: None, _wave(device, 0.7, 6, width).float(), None, False)
    values = _wave(device, 0.7, 20_001).half()
    changed = [values.clone() for _ in range(4)]
    for copy, place in zip(changed, (0, 10_000, 20_000)):
        copy[place] += 1
    if (torch.stack([*map(checksum_on_device, changed)]) == checksum_on_device(values)).tolist() != [0, 0, 0, 1]:
        raise RuntimeError("a checksum does not follow the values")


def _check_passes(device: torch.device, kind: Kind, module: Module) -> None:
    """Each rank's half is large enough for blocks to share a channel, and leaves some threads without work."""
    shape = (2 * 400, 11 * kind.pack) if kind.channels_last else (2 * 3, 3, 729 * kind.pack)
    activation = None if kind.activation is None else Activation(kind.activation, 0.25)
    _compare(lambda *_: module, _wave(device, 0.7, *shape).to(kind.dtype), activation, kind.has_extras)


class _WithPeer(CudaStep):
    """It takes its previous message for that of a second rank."""

    _previous: Tensor | None = None

    def _exchange(self, *arguments: Any) -> tuple[Tensor, None]:
        message = arguments[1]
        rows = torch.stack([message, message if self._previous is None else self._previous])
        self._previous = rows[0]
        return rows, None


def _compare(find_passes: FindPasses, x: Tensor, activation: Activation | None, has_extras: bool) -> None:
    """Two halves of a batch as two ranks, against the whole in float64."""
    wave, width, dtype = functools.partial(_wave, x.device), x.shape[1], x.dtype
    x[len(x) // 2 :] += 2
    weight, bias = wave(1, width).add(3).to(dtype), wave(2, width).to(dtype)
    residual = wave(0.9, *x.shape).to(dtype) if has_extras else None
    mask = wave(2.1, len(x), *x.shape[2:]) > -0.5 if has_extras else None

    def inputs_of(part: slice, dtype: torch.dtype) -> Inputs:
        own, added = (t if t is None else t[part].to(dtype, copy=True) for t in (x, residual))
        counter = torch.zeros((), dtype=torch.int64, device=x.device)
        running = Running(wave(3, width).to(dtype), wave(4, width).add(2).to(dtype), counter, 0.5)
        kept = mask if mask is None else mask[part].clone()
        return Inputs(own, weight.to(dtype), bias.to(dtype), added, kept, activation, running, 1e-5)  # type: ignore[arg-type]

    whole, plain = inputs_of(slice(None), torch.float64), Step(x.device, torch.float64)
    z, _ = plain.forward(_envelopes(1, width)[0], replaced(whole, activation=None, running=None))
    assert z is not None
    is_clear = torch.stack([(z - kink).abs() > 0.1 for kink in _KINKS]).all(0)  # of where rounding may change sides
    dy = ((wave(1.3, *x.shape) + x) * is_clear).to(dtype)  # with x in it, so that the halves' sums do not cancel
    expected = _results(plain, [whole], [dy.double()])

    halves = [inputs_of(part, dtype) for part in (slice(len(x) // 2), slice(len(x) // 2, None))]
    for name, actual in _results(_WithPeer(halves[1], find_passes), halves, [t.clone() for t in dy.chunk(2)]).items():
        wanted = expected[name][-len(actual) :]
        error = float((actual.double() - wanted).abs().max() / (1 + wanted.abs().max()))
        if not error <= _TOLERANCES[dtype if name != "statistics" or dtype == torch.float64 else torch.float32]:
            raise RuntimeError(f"the {name} differ by {error:.3g}")


def _envelopes(ranks: int, width: int) -> list[Envelope]:
    nowhere = OverRuntime("the check", None) if ranks > 1 else None  # type: ignore[arg-type]
    group = Group(tuple(range(ranks)), 0, read_settings(), nowhere)
    return [group.envelope(Identity(None), way, True, width) for way in (Direction.FORWARD, Direction.BACKWARD)]


def _results(step: Step, parts: list[Inputs], upstream: list[Tensor]) -> dict[str, Tensor]:
    """Those of the last part, but the parameters' gradients of all."""
    forward, backward = _envelopes(len(parts), parts[0].x.shape[1])
    y, statistics = [step.forward(forward, inputs) for inputs in parts][-1]
    gradients: list[Any] = []
    for inputs, dy in zip(parts, upstream):
        output, residual = kept_for(inputs, step.apply(inputs, statistics))
        needs = [True, True, True, inputs.residual is not None]
        gradients.append(step.backward(backward, replaced(inputs, residual=residual), statistics, output, dy, needs))
    last = parts[-1]
    only_activation = Inputs(last.x, None, None, None, None, last.activation)
    if isinstance(step, CudaStep):  # as `fuse` uses it
        remade = step.apply_in_one_launch(last, statistics, rounds_each=True)
        activated = step.apply_in_one_launch(only_activation, None)
    else:
        remade, activated = y, activate(last.x, *last.activation or ("", 0))
    count, mean, invstd, _, _ = step.as_rows(statistics)
    running: Any = last.running
    results = {
        "statistics": torch.stack([count.log(), mean, invstd]),
        "outputs": y,
        "outputs that are made again": remade,
        "activations": activated,
        "input gradients": gradients[-1][0],
        "residual gradients": gradients[-1][3],
        "weight gradients": sum(of_part[1].double() for of_part in gradients),
        "bias gradients": sum(of_part[2].double() for of_part in gradients),
        "buffers": torch.cat([running.mean, running.var, running.counter[None]]),
    }
    return {name: result for name, result in results.items() if isinstance(result, Tensor)}
