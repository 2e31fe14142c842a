"""What is timed: stacks of norm layers, their memory floor, and whole networks."""

from __future__ import annotations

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


def resnet50_shapes(images: int = 2) -> list[Shape]:
    """The input of each of its 53 norm layers at 224 px."""
    shapes: list[Shape] = []

    def recorder(width: int) -> nn.Module:
        layer = nn.Identity()
        layer.register_forward_pre_hook(lambda _, inputs: shapes.append((images, *inputs[0].shape[1:])))
        return layer

    with torch.no_grad():
        resnet50(recorder)(torch.zeros(1, 3, 224, 224))
    return shapes


def _unit(inputs: int, outputs: int, size: int, stride: int = 1, groups: int = 1) -> nn.Sequential:
    convolution = nn.Conv2d(inputs, outputs, size, stride, size // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs), nn.SiLU(inplace=True))


class InvertedResidual(nn.Module):
    def __init__(self, inputs: int, outputs: int, stride: int, expansion: int) -> None:
        super().__init__()
        width = inputs * expansion
        expand = [_unit(inputs, width, 1)] if expansion > 1 else []
        self.main = nn.Sequential(*expand, _unit(width, width, 3, stride, width), _unit(width, outputs, 1)[:2])
        self.has_shortcut = stride == 1 and inputs == outputs

    def forward(self, x: Tensor) -> Tensor:
        y: Tensor = self.main(x)
        return x + y if self.has_shortcut else y


def mobilenet_v2(depth: int = 7) -> nn.Module:
    """With SiLU in place of ReLU6, and with this many of its stages."""
    stages = (1, 16, 1, 1), (6, 24, 2, 2), (6, 32, 3, 2), (6, 64, 4, 2), (6, 96, 3, 1), (6, 160, 3, 2), (6, 320, 1, 1)
    layers: list[nn.Module] = [_unit(3, 32, 3, 2)]
    inputs = 32
    for expansion, outputs, blocks, stride in stages[:depth]:
        for block in range(blocks):
            layers.append(InvertedResidual(inputs, outputs, 1 if block else stride, expansion))
            inputs = outputs
    return nn.Sequential(*layers, _unit(inputs, 1280, 1), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(1280, 1000))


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


def memory_floor(data: Activations) -> Run:
    """The traffic that no norm layer can avoid: forward reads x and writes y, backward reads x and dy and writes dx."""
    inputs = [x.detach() for x in data.inputs]

    def run() -> object:
        outputs = [x.clone() for x in inputs]
        return outputs, [x + dy for x, dy in zip(reversed(inputs), reversed(data.upstream))]

    return run


def _loss(output: Any) -> Tensor:
    """Of a tensor, or of all those in a list or mapping, as detectors and transformers return."""
    if isinstance(output, Tensor):
        return output.square().mean()
    parts = output.values() if isinstance(output, Mapping) else output
    return torch.stack([_loss(part) for part in parts]).sum()


class Training:
    """Calling it runs forward, backward and SGD on images of 224 px. Gradients are averaged only if `model` does so."""

    def __init__(self, model: nn.Module, images: int = 2, channels_last: bool = False) -> None:
        layout = torch.channels_last if channels_last else torch.contiguous_format
        device = next(model.parameters()).device
        self._model = model.to(memory_format=layout) if channels_last else model  # type: ignore[call-overload]
        self._optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
        self._x = torch.randn(images, 3, 224, 224, device=device).contiguous(memory_format=layout)

    def loss(self) -> Tensor:
        return _loss(self._model(self._x))

    def forward_and_backward(self) -> None:
        self._optimizer.zero_grad()
        self.loss().backward()

    def __call__(self) -> None:
        self.forward_and_backward()
        self._optimizer.step()


def training_step(norm: MakeNorm, images: int = 2, device: str = "cpu", ddp: bool = False) -> Run:
    """On ResNet-50."""
    model = resnet50(norm).to(device)
    return Training(nn.parallel.DistributedDataParallel(model) if ddp else model, images)
