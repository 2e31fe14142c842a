"""How cost grows with the tensor and with the job: `python -m benchmarks.scale STUDY`."""

from __future__ import annotations

import argparse
import functools
import itertools
import resource
from collections.abc import Iterator

import torch

from syncbn_adapters._bench.timing import Row, race
from syncbn_adapters._bench.work import Activations, resnet50_shapes, stack
from syncbn_adapters._sync.transport import is_large
from syncbn_adapters.torch_distributed import SyncBatchNorm
from syncbn_core.message import message_length

from . import link
from .figures import markdown, milliseconds, ratio
from .launch import hardware, on_ranks, over_gloo
from .runtimes import NAMES

_RANKS_PER_NODE = 8


def _one_size(images: int) -> Iterator[Row]:
    stack(Activations([(2, 256, 2, 2)]), SyncBatchNorm)()  # set-up and imports, which are no part of the peak
    data = Activations([(images, 256, 56, 56)])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    row = race(f"({images},256,56,56)", {"syncbn": stack(data, SyncBatchNorm)}, 15, over_gloo)
    peak = 1024 * (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before)
    yield {**row, "input_bytes": data.inputs[0].nbytes, "peak_bytes": peak}


def linear() -> None:
    """Time and peak memory of one layer at 2 images, and at ten and a hundred times that."""
    print("| Input | Input, MB | Median, ms | ms per 100 MB | Peak extra memory / input |\n|---|---|---|---|---|")
    for images in (2, 20, 200):
        (row,) = on_ranks(functools.partial(_one_size, images))
        size, median = row["input_bytes"], row["results"]["syncbn"]["median_ms"]
        figures = f"{size / 1e6:.1f} | {median:.3g} | {median / size * 1e8:.1f} | {row['peak_bytes'] / size:.2f}"
        print(f"| {row['work']} | {figures} |")


def huge() -> None:
    """A bfloat16 input of more than 2**31 elements, against float64 sums taken piece by piece. Needs 18 GB."""
    for layout in (torch.contiguous_format, torch.channels_last):
        x = torch.empty((520, 4, 1024, 1024), dtype=torch.bfloat16, memory_format=layout)
        dy, noise = torch.empty_like(x), torch.randn(8, 4, 1024, 1024)
        for index in range(len(x)):  # no two images alike, so that an index that wraps would show
            x[index], dy[index] = noise[index % 7] + index / 100, noise[index % 5] + noise[7] + index / 500
        layer = SyncBatchNorm(4, momentum=1.0)
        y = layer(x.requires_grad_())
        (dx,) = torch.autograd.grad(y, x, dy)
        errors = _errors_by_pieces(x.detach(), dy, y.detach(), dx, layer)
        print(f"{x.numel():,} elements, {layout}: " + ", ".join(f"{k} off by {v:.1e}" for k, v in errors.items()))
        assert errors["output"] < 2e-2 and errors["gradient"] < 2e-2 and errors["variance"] < 2e-5
        del x, dy, y, dx


def _errors_by_pieces(
    x: torch.Tensor, dy: torch.Tensor, y: torch.Tensor, dx: torch.Tensor, layer: SyncBatchNorm
) -> dict[str, float]:
    def average(pieces: Iterator[torch.Tensor]) -> torch.Tensor:
        return torch.stack([piece.mean((1, 2), keepdim=True) for piece in pieces]).mean(0)

    def error(ours: torch.Tensor, exact: torch.Tensor) -> float:
        return float((ours - exact).abs().max() / exact.abs().max().clamp(min=1))

    mean, mean_dy = average(image.double() for image in x), average(image.double() for image in dy)
    variance = average((image.double() - mean) ** 2 for image in x)
    invstd = (variance + layer.eps).rsqrt()
    slope = average(gradient * (image.double() - mean) for image, gradient in zip(x, dy)) * invstd**2
    assert layer.running_var is not None
    errors = {"variance": error(layer.running_var, variance.flatten()), "output": 0.0, "gradient": 0.0}
    for index in range(len(x)):
        centred = x[index].double() - mean
        errors["output"] = max(errors["output"], error(y[index], centred * invstd))
        errors["gradient"] = max(errors["gradient"], error(dx[index], (dy[index] - mean_dy - centred * slope) * invstd))
    return errors


def traffic() -> None:
    """Calculated, not measured: what torch.distributed delivers in a ResNet-50 step, with 8 ranks a node."""
    step_bytes = 2 * 8 * sum(message_length(shape[1]) for shape in resnet50_shapes())

    def received(senders: int, may_sum: bool = True) -> str:
        is_summed = may_sum and is_large(range(senders))
        messages = 2 * (senders - 1) / senders if is_summed else senders - 1  # a ring
        return f"{messages * step_bytes / 1e6:.1f}{' (allreduce)' * is_summed}"

    lines = [
        [str(size), received(size, may_sum=False), received(size // _RANKS_PER_NODE), received(size)]
        for size in (16, 32, 64, 256, 1024)
    ]
    print(markdown(["Ranks", "Plain allgather, MB a rank", "Host, MB a node", "Device, MB a rank"], lines))


def nodes() -> None:
    """ResNet-50's 53 layers on two nodes over a slow link, for each runtime: global scope in one level and in two."""
    lines = []
    for runtime, size, megabits in itertools.product(("torch_distributed", *NAMES), (4, 2), (100, 1000)):
        (row,) = link.run("levels", runtime, [size, size], megabits)
        levels = (link.ONE_LEVEL, link.TWO_LEVELS)
        times = [*(milliseconds(row, name) for name in levels), f"{ratio(row, link.TWO_LEVELS):.2f}"]
        sent = [f"{row['link_bytes'][name] / 1e6:.1f}" for name in levels]
        place = [NAMES.get(runtime, "Gloo"), f"{size} + {size}", str(megabits)]
        lines.append([*place, *times, *sent, f"{row['results'][link.NODE_SCOPE]['median_ms']:.0f}"])
    figures = ["One level, ms", "Two levels, ms", "Ratio", "One level, MB", "Two levels, MB", "Node scope, ms"]
    print(markdown(["Runtime", "Ranks", "Mbit/s", *figures], lines))


def threshold() -> None:
    """One layer on nodes of one Gloo rank over a slow link: the allreduce's time over the allgather's, and bytes."""
    lines = []
    for size in (8, 16, 32, 48, 66):
        rows = link.run("threshold", "torch_distributed", [1] * size, megabits=1000)
        sent = (f"{count / size / 2 / (16 * link.WIDTHS[-1]):.1f}" for count in rows[-1]["link_bytes"].values())
        lines.append([str(size), *(f"{ratio(row, 'allreduce'):.2f}" for row in rows), *sent])
    times = [f"{width:,} channels" for width in link.WIDTHS]
    print(markdown(["Nodes", *times, "Allgather's messages a node", "Allreduce's"], lines))


if __name__ == "__main__":
    studies = {study.__name__: study for study in (linear, huge, traffic, nodes, threshold)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    chosen = studies[parser.parse_args().study]
    print(f"{chosen.__doc__}\n{hardware()}\n", flush=True)
    chosen()
