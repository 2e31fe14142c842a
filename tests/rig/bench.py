"""`syncbn bench` on so small a network that it takes seconds: `python -m tests.rig.bench [OPTION...]`."""

import sys
from unittest import mock

from torch import nn

from syncbn_adapters._cli import bench, main

OURS = ["plain", "syncbn"]


def small_network(norm):
    return nn.Sequential(norm(3), nn.ReLU(), nn.MaxPool2d(2), norm(3))


def briefly():
    small = {"resnet50": small_network, "resnet50_shapes": lambda images, pixels: [(images, 8, pixels, pixels)] * 2}
    return mock.patch.multiple(bench, PIXELS=64, SECONDS=0, _MANY_IMAGES=(4, 4, 4), **small)


def check_report(report, transport):
    assert report["ok"] and (report["ranks"], report["transport"], report["kernels"]) == (2, transport, "native")
    assert [list(row["results"]) for row in report["rows"]] == [OURS, [*OURS, "syncbn, recompute"]] * 2
    for row in report["rows"]:
        plain = row["results"]["plain"]
        assert plain["median_ms"] > 0 and plain["peak_mb"] > 0 and plain["time_ratio"] == plain["memory_ratio"] == 1
        ours = row["results"]["syncbn"]
        assert abs(ours["time_ratio"] - ours["median_ms"] / plain["median_ms"]) < 1e-3


if __name__ == "__main__":
    with briefly():
        sys.exit(main(["bench", *sys.argv[1:]]))
