"""What is timed: stacks of norm layers, and whole networks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

Shape = tuple[int, ...]
MakeNorm = Callable[[int], nn.Module]
Run = Callable[[], object]


class Bottleneck(nn.Module):
    def __init__(self, inputs: int, width: int, stride: int, norm: MakeNorm) -> None:
        super().__init__()

        def unit(inputs: int, outputs: int, size: int, stride: int = 1) -> list[nn.Module]:
            return [nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), norm(outputs)]

        self.main = nn.Sequential(
            *unit(inputs, width, 1),
            nn.ReLU(True),
            *unit(width, width, 3, stride),
            nn.ReLU(True),
            *unit(width, 4 * width, 1),
        )
        self.shortcut = nn.Sequential(*(unit(inputs, 4 * width, 1, stride) if inputs != 4 * width else []))

    def forward(self, x: Tensor) -> Tensor:
        return torch.relu_(self.main(x) + self.shortcut(x))


def resnet50(norm: MakeNorm) -> nn.Module:
    layers = [nn.Conv2d(3, 64, 7, 2, 3, bias=False), norm(64), nn.ReLU(True), nn.MaxPool2d(3, 2, 1)]
    inputs = 64
    for width, blocks in ((64, 3), (128, 4), (256, 6), (512, 3)):
        for block in range(blocks):
            layers.append(Bottleneck(inputs, width, 2 if block == 0 and width > 64 else 1, norm))
            inputs = 4 * width
    return nn.Sequential(*layers, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(inputs, 1000))


def resnet50_shapes(images: int = 2, pixels: int = 224) -> list[Shape]:
    """The input of each of its 53 norm layers."""
    shapes: list[Shape] = []

    def recorder(width: int) -> nn.Module:
        layer = nn.Identity()
        layer.register_forward_pre_hook(lambda _, inputs: shapes.append((images, *inputs[0].shape[1:])))
        return layer

    with torch.no_grad():
        resnet50(recorder)(torch.zeros(1, 3, pixels, pixels))
    return shapes


class Activations:
    """Inputs and upstream gradients for a stack of layers, shared by all contenders."""

    def __init__(
        self, shapes: Sequence[Shape], channels_last: bool = False, residual: bool = False, **like: Any
    ) -> None:
        layout = torch.channels_last if channels_last else torch.contiguous_format

        def draw() -> list[Tensor]:
            return [torch.randn(shape, **like).contiguous(memory_format=layout) for shape in shapes]

        self.inputs = [x.requires_grad_() for x in draw()]
        self.upstream = draw()
        self.residuals = [x.requires_grad_() for x in draw()] if residual else []


def stack(data: Activations, norm: MakeNorm, call: Callable[..., Tensor] | None = None) -> Run:
    """All forward passes, then one backward pass through all of them, as in a network.

    `call(layer, x)`, with a residual after them if `data` has any, stands in for `layer(x)`.
    """
    layers = [norm(x.shape[1]) for x in data.inputs]
    leaves = [*data.inputs, *data.residuals, *(parameter for layer in layers for parameter in layer.parameters())]
    operands = [data.inputs, data.residuals] if data.residuals else [data.inputs]

    def run() -> object:
        if call is None:
            outputs = [layer(x) for layer, x in zip(layers, data.inputs)]
        else:
            outputs = list(map(call, layers, *operands))
        return torch.autograd.grad(outputs, leaves, data.upstream)

    return run


def _loss(output: Any) -> Tensor:
    """Of a tensor, or of all those in a list or mapping, as detectors and transformers return."""
    if isinstance(output, Tensor):
        return output.square().mean()
    parts = output.values() if isinstance(output, Mapping) else output
    return torch.stack([_loss(part) for part in parts]).sum()


class Training:
    """Calling it runs forward, backward and SGD on random images. Gradients are averaged only if `model` does so."""

    def __init__(
        self,
        model: nn.Module,
        images: int = 2,
        channels_last: bool = False,
        pixels: int = 224,
        autocast: torch.dtype | None = None,
    ) -> None:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        device = next(model.parameters()).device
        self._model = model.to(memory_format=layout) if channels_last else model  # type: ignore[call-overload]
        self._optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
        self._x = torch.randn(images, 3, pixels, pixels, device=device).contiguous(memory_format=layout)
        self._precision = contextlib.nullcontext() if autocast is None else torch.autocast(device.type, autocast)

    def loss(self) -> Tensor:
        with self._precision:
            return _loss(self._model(self._x))

    def forward_and_backward(self) -> None:
        self._optimizer.zero_grad()
        self.loss().backward()

    def __call__(self) -> None:
        self.forward_and_backward()
        self._optimizer.step()
