"""`syncbn demo`: start the ranks, and report what they learnt."""

from __future__ import annotations

import json
import sys
import tempfile
from pathlib import Path
from typing import Any

import torch.multiprocessing
from sklearn.datasets import load_digits

from syncbn_core.settings import read_settings

from .._torch.step.choose import check_available
from .demo_rank import IMAGES_PER_RANK, RANKS, RANKS_PER_NODE, train_three_ways


def run_demo(plot: Path, as_json: bool) -> int:
    try:
        check_available(read_settings().kernels)  # here, rather than as four tracebacks
    except ValueError as error:
        print(f"syncbn demo: {error}", file=sys.stderr)
        return 1
    if not as_json:
        print(
            f"Training on {RANKS} ranks as {RANKS // RANKS_PER_NODE} nodes, {IMAGES_PER_RANK} images each.", flush=True
        )
    digits = load_digits()
    with tempfile.TemporaryDirectory(prefix="syncbn-demo-") as folder:
        torch.multiprocessing.spawn(train_three_ways, (Path(folder), digits.images, digits.target, as_json), RANKS)
        runs = json.loads((Path(folder) / "runs.json").read_text())
    _save_plot(runs, plot)
    if as_json:
        fields = ("accuracy", "step_ms", "kernels", "transport")
        summary = {field: {name: run[field] for name, run in runs.items()} for field in fields}
        print(json.dumps({**summary, "plot": str(plot)}))
        return 0
    print(f"\n{'scope':10}{'norm batch':>11}{'accuracy':>10}{'step':>10}   {'kernels':10}transport")
    for name, run in runs.items():
        figures = f"{run['batch']:11}{run['accuracy']:10.1%}{run['step_ms']:7.1f} ms"
        print(f"{name:10}{figures}   {run['kernels']:10}{run['transport']}")
    print(f"\nEach step averages the gradients of {RANKS * IMAGES_PER_RANK} images. The plot is in {plot}.")
    return 0


def _save_plot(runs: dict[str, Any], path: Path) -> None:
    from matplotlib.figure import Figure  # without pyplot, so that no display is needed

    figure = Figure(figsize=(6.4, 4), layout="constrained")
    axes = figure.subplots()
    for name, run in runs.items():
        steps, accuracies = zip(*run["history"])
        label = f"{name}: statistics of {run['batch']} images"
        axes.plot(steps, [100 * accuracy for accuracy in accuracies], marker="o", label=label)
    axes.set(xlabel="training step", ylabel="test accuracy (%)", ylim=(0, 100))
    axes.set_title(f"Digits on {RANKS} ranks with {IMAGES_PER_RANK} images each")
    axes.grid(alpha=0.3)
    axes.legend(loc="lower right")
    figure.savefig(path, dpi=130)
