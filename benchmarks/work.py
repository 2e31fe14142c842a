"""What is timed, beside what `syncbn bench` has: a network with SiLU, and the memory's floor."""

from __future__ import annotations

from torch import Tensor, nn

from syncbn_adapters._bench.work import Activations, MakeNorm, Run, Training, resnet50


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


def memory_floor(data: Activations) -> Run:
    """The traffic that no norm layer can avoid: forward reads x and writes y, backward reads x and dy and writes dx."""
    inputs = [x.detach() for x in data.inputs]

    def run() -> object:
        outputs = [x.clone() for x in inputs]
        return outputs, [x + dy for x, dy in zip(reversed(inputs), reversed(data.upstream))]

    return run


def training_step(norm: MakeNorm, images: int = 2, ddp: bool = False) -> Run:
    """On ResNet-50."""
    model = resnet50(norm)
    return Training(nn.parallel.DistributedDataParallel(model) if ddp else model, images)
