"""Whole networks, plain and fused, on two CPU ranks: `make bench-networks`, which installs their libraries."""

from __future__ import annotations

import argparse
import functools
import json
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

from torch import nn

from syncbn import convert, describe, fuse
from syncbn_adapters._bench.memory import peak_megabytes
from syncbn_adapters._bench.timing import race
from syncbn_adapters._bench.work import Training

from .figures import FUSED, PLAIN, RECOMPUTED, Row, network_table
from .launch import hardware, on_ranks, over_gloo, under_allocator, variables
from .memory import held_megabytes
from .work import mobilenet_v2


def _yolo() -> nn.Module:
    with tempfile.TemporaryDirectory() as settings, variables(YOLO_OFFLINE="true", YOLO_CONFIG_DIR=settings):
        from ultralytics.nn.tasks import DetectionModel

        model: nn.Module = DetectionModel("yolo11n.yaml", verbose=False)
    return model


def _of_transformers(name: str) -> nn.Module:
    import transformers

    config = getattr(transformers, f"{name}Config")(num_labels=1000)
    model: nn.Module = getattr(transformers, f"{name}ForImageClassification")(config)
    return model


def _resnet50() -> nn.Module:
    from torchvision.models import resnet50

    model: nn.Module = resnet50()
    return model


NETWORKS: dict[str, tuple[str, Callable[[], nn.Module]]] = {
    "yolo": ("Ultralytics' YOLO11n", _yolo),
    "mobilevit": ("transformers' MobileViT", functools.partial(_of_transformers, "MobileViT")),
    "mobilenet": ("transformers' MobileNetV2", functools.partial(_of_transformers, "MobileNetV2")),
    "resnet": ("torchvision's ResNet-50", _resnet50),
    "silu": ("our MobileNetV2 with SiLU", mobilenet_v2),
}


def _race(name: str, options: argparse.Namespace) -> Iterator[Row]:
    """On each rank."""
    title, build = NETWORKS[name]
    models = {PLAIN: build(), FUSED: fuse(convert(build())), RECOMPUTED: fuse(convert(build()), recompute=True)}
    steps = {contender: Training(model.train(), channels_last=True) for contender, model in models.items()}
    peaks = {contender: peak_megabytes(step.forward_and_backward) for contender, step in steps.items()}
    row = race(title, steps, options.rounds, over_gloo, options.seconds)
    layers = describe(models[FUSED]).layers
    row["joined"] = sum(layer.activation is not None for layer in layers), len(layers)
    yield {**row, "peak_mb": peaks, "held_mb": {name: held_megabytes(step.loss) for name, step in steps.items()}}


def _measure(name: str, options: argparse.Namespace) -> Row:
    return on_ranks(functools.partial(_race, name, options))[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--only", nargs="+", choices=NETWORKS, default=list(NETWORKS), help="the networks to run")
    add("--rounds", type=int, default=31, help="the least for each network (%(default)s)")
    add("--seconds", type=float, default=60, help="add rounds until a network has been timed this long (%(default)s)")
    add("--output", type=Path, default=Path("build/bench/networks.json"), help="the JSON file to write (%(default)s)")
    options = parser.parse_args()
    with variables(KINETO_LOG_LEVEL="6"), under_allocator("kept") as starter:  # the profiler's chatter
        rows = {name: starter.submit(_measure, name, options).result() for name in options.only}
    options.output.parent.mkdir(parents=True, exist_ok=True)
    options.output.write_text(json.dumps({"hardware": hardware(), "rows": rows}, indent=1) + "\n")
    print(hardware(), network_table(rows.values()), f"The figures are in {options.output}.", sep="\n\n")


if __name__ == "__main__":
    main()
