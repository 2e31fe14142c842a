"""How cost grows with the tensor and with the job: `python -m benchmarks.scale {linear,huge,traffic,nodes}`."""

from __future__ import annotations

import argparse
import functools
import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch
import torch.distributed as dist

from syncbn_adapters._sync.group import ALLREDUCE_ABOVE
from syncbn_adapters.torch_distributed import SyncBatchNorm
from syncbn_core.message import message_length
from syncbn_core.scope import Scope

from .launch import hardware, on_ranks, pin
from .timing import Row, race, table
from .work import Activations, resnet50_shapes, stack

_RANKS_PER_NODE = 8


def _one_size(images: int) -> Iterator[Row]:
    stack(Activations([(2, 256, 2, 2)]), SyncBatchNorm)()  # set-up and imports, which are no part of the peak
    data = Activations([(images, 256, 56, 56)])
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    row = race(f"({images},256,56,56)", {"syncbn": stack(data, SyncBatchNorm)}, 15)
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
    """Calculated, not measured: what one rank receives in a ResNet-50 step, with 8 ranks a node."""
    widths = [shape[1] for shape in resnet50_shapes()]
    message_bytes, sums_bytes = 8 * sum(map(message_length, widths)), 8 * 2 * sum(widths)
    print("| Ranks | Scope | Group | Collectives | MB received by a rank | Crosses nodes |\n|---|---|---|---|---|---|")
    for world in (8, 64, 1024):
        for scope, size in (("node", _RANKS_PER_NODE), ("32", 32), ("global", world)):
            if size <= world:
                gather = (size - 1) * message_bytes
                backward = gather if size <= ALLREDUCE_ABOVE else 2 * (size - 1) / size * sums_bytes  # a ring
                crosses = "yes" if size > _RANKS_PER_NODE else "no"
                print(
                    f"| {world} | {scope} | {size} | {2 * len(widths)} | {(gather + backward) / 1e6:.1f} | {crosses} |"
                )


# Runs in a network namespace of its own, which is node 0, and makes a second one for node 1.
_TWO_NODES = """
set -e
unshare --net sleep infinity & other=$!
while [ "$(readlink /proc/$other/ns/net)" = "$(readlink /proc/$$/ns/net)" ]; do sleep 0.05; done
there="nsenter --target $other --net"
ip link add link0 type veth peer name link0 netns $other
ip address add 192.0.2.1/24 dev link0 && ip link set link0 up
$there sh -c 'ip link set lo up && ip address add 192.0.2.2/24 dev link0 && ip link set link0 up'
export GLOO_SOCKET_IFNAME=link0 WORLD_SIZE=4
RANK=1 GROUP_RANK=0 "$@" &
RANK=2 GROUP_RANK=1 $there "$@" &
RANK=3 GROUP_RANK=1 $there "$@" &
RANK=0 GROUP_RANK=0 "$@"
"""


def nodes() -> None:
    """Node scope against global scope on 2 + 2 ranks, in two network namespaces joined by a veth pair."""
    with tempfile.TemporaryDirectory() as folder:
        rank = [sys.executable, "-c", f"from benchmarks.scale import _node_rank; _node_rank({folder!r})"]
        subprocess.run(
            [Path(__file__).parents[1] / "tests/runtimes/isolate", "sh", "-c", _TWO_NODES, "sh", *rank], check=True
        )
        row = json.loads(Path(folder, "row.json").read_text())
    print(table([row]), f"\n\nBytes over the link in one step: {row['link_bytes']}")


def _link_bytes() -> int:
    (line,) = (line for line in Path("/proc/self/net/dev").read_text().splitlines() if "link0:" in line)
    counters = line.split(":")[1].split()
    return int(counters[0]) + int(counters[8])


def _node_rank(folder: str) -> None:
    rank = int(os.environ["RANK"])
    pin(rank)
    dist.init_process_group("gloo", init_method=Path(folder, "store").as_uri(), rank=rank, world_size=4)
    data = Activations(resnet50_shapes())
    scopes: tuple[Scope, ...] = ("node", "global")
    runs = {str(scope): stack(data, functools.partial(SyncBatchNorm, scope=scope)) for scope in scopes}
    row = race("ResNet-50's 53 layers on 2 + 2 ranks", runs, 15)
    row["link_bytes"] = {}
    for scope, run in runs.items():
        dist.barrier()
        before = _link_bytes()
        for _ in range(10):
            run()
        row["link_bytes"][scope] = (_link_bytes() - before) // 10
    if rank == 0:
        Path(folder, "row.json").write_text(json.dumps(row))
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    studies = {study.__name__: study for study in (linear, huge, traffic, nodes)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("study", choices=studies)
    chosen = studies[parser.parse_args().study]
    print(f"{chosen.__doc__}\n{hardware()}\n", flush=True)
    chosen()
