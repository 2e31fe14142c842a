"""`syncbn bench`: our layer beside plain batch norm and the runtime's own, on this job's hardware."""

from __future__ import annotations

import functools
import importlib
import platform
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from syncbn_core.errors import list_ranks

from .. import __version__
from .._bench.memory import peak_megabytes
from .._bench.timing import Row, processor_name, race
from .._bench.work import Activations, MakeNorm, Run, Training, resnet50, resnet50_shapes, stack
from .._torch.tools.table import as_table
from .start import run_in_job

PIXELS = 224
SECONDS = 5.0  # of timed runs, for each of the four kinds of work
_FEWEST_ROUNDS = 3
_ROOMY_GPU = 20e9  # bytes
_MANY_IMAGES = 4, 16, 64  # on CPU, on a small GPU and on a roomy one
_PLAIN, _OURS, _RECOMPUTED = "plain", "syncbn", "syncbn, recompute"


def run_bench(device_type: str | None, as_json: bool) -> int:
    return run_in_job("bench", device_type, as_json, functools.partial(measure, shows_progress=not as_json), _in_words)


def measure(adapter: Any, device: torch.device, shows_progress: bool = False) -> tuple[int, dict[str, Any]]:
    def gather(value: Tensor) -> Tensor:
        rows: Tensor = adapter.allgather(value.to(device), scope="global", name="bench")
        return rows.cpu()

    probe = adapter.SyncBatchNorm(8, name="bench", device=device)
    probe(torch.ones(2, 8, device=device))
    group, used, on_gpu = probe._syncbn.group(device), adapter.describe(probe).layers[0], device.type == "cuda"
    memory = gather(torch.tensor(torch.cuda.get_device_properties(device).total_memory if on_gpu else 0))
    norms: dict[str, MakeNorm] = {_PLAIN: nn.BatchNorm2d, _OURS: adapter.SyncBatchNorm}
    left_out = _add_the_runtimes_own(norms, probe._runtime.name, device, len(memory))
    many = _MANY_IMAGES[on_gpu + bool(memory.min() > _ROOMY_GPU)]
    works = [(make, *size) for size in ((2, False), (many, True)) for make in (_layers, _steps)]

    rows: list[Row] = []
    for number, (make, images, is_large) in enumerate(works, 1):
        dtype = torch.float16 if is_large and on_gpu else torch.float32
        work = f"ResNet-50's {'layers' if make is _layers else 'step'}, {images} images"
        work += f", channels-last {str(dtype).removeprefix('torch.')}" * is_large
        if shows_progress and group.rank == 0:
            print(f"syncbn bench: {number} of {len(works)}: {work}", file=sys.stderr, flush=True)
        runs = {
            name: _to_its_end(run, device)
            for name, run in make(adapter, norms, device, images, is_large, dtype).items()
        }
        row = race(
            work,
            runs,
            _FEWEST_ROUNDS,
            gather,
            SECONDS,
            warm_up_rounds=1 + on_gpu,
            has_one_clock=len(set(group.nodes)) < 2,
        )
        for name, result in row["results"].items():
            result["peak_mb"] = peak_megabytes(runs[name], device)
            for ratio, figure in (("time_ratio", "median_ms"), ("memory_ratio", "peak_mb")):
                result[ratio] = round(result[figure] / row["results"][_PLAIN][figure], 3)
        rows.append(row)
        del runs
    return group.rank, {
        "ok": True,
        "versions": {"syncbn": __version__, "torch": torch.__version__, "python": platform.python_version()},
        "hardware": torch.cuda.get_device_name(device) if on_gpu else processor_name(),
        "threads": torch.get_num_threads(),
        "device": device.type,
        "ranks": len(memory),
        "nodes": len(set(group.nodes)) or 1,
        "group": list(group.ranks),
        "transport": used.transport,
        "kernels": used.kernels,
        "left_out": left_out,
        "rows": rows,
    }


def _add_the_runtimes_own(norms: dict[str, MakeNorm], runtime: str, device: torch.device, ranks: int) -> str | None:
    """Or says why it cannot run."""
    if runtime not in ("torch_distributed", "horovod") or ranks == 1:
        return "there is none" if ranks > 1 else "there is one rank"
    module = "torch.nn" if runtime == "torch_distributed" else "horovod.torch"
    norm = importlib.import_module(module).SyncBatchNorm
    try:
        norm(8).to(device)(torch.ones(2, 8, device=device, requires_grad=True)).sum().backward()
    except (ValueError, TypeError, NotImplementedError) as error:  # as all ranks do, before they send anything
        return f"{module}.SyncBatchNorm fails here: {str(error).splitlines()[0][:100]}"
    norms[f"{module}.SyncBatchNorm"] = norm
    return None


def _layers(
    adapter: Any, norms: dict[str, MakeNorm], device: torch.device, images: int, is_last: bool, dtype: torch.dtype
) -> dict[str, Run]:
    data = Activations(resnet50_shapes(images, PIXELS), is_last, device=device, dtype=dtype)
    return {name: stack(data, _on(device, norm)) for name, norm in norms.items()}


def _steps(
    adapter: Any, norms: dict[str, MakeNorm], device: torch.device, images: int, is_last: bool, dtype: torch.dtype
) -> dict[str, Run]:
    """Gradients are not averaged, so that the norms' are the only messages."""
    models = {name: resnet50(norm).to(device) for name, norm in norms.items()}
    models[_RECOMPUTED] = adapter.fuse(resnet50(norms[_OURS]).to(device), recompute=True)
    autocast = None if dtype == torch.float32 else dtype
    return {name: Training(model, images, is_last, PIXELS, autocast) for name, model in models.items()}


def _on(device: torch.device, norm: MakeNorm) -> MakeNorm:
    return lambda width: norm(width).to(device)


def _to_its_end(run: Run, device: torch.device) -> Callable[[], None]:
    def finish() -> None:
        run()
        if device.type == "cuda":
            torch.cuda.synchronize(device)

    return finish


def _in_words(report: dict[str, Any]) -> str:
    ranks, nodes = report["ranks"], report["nodes"]
    facts = {
        "hardware": report["hardware"] + f", threads a rank: {report['threads']}" * (report["device"] == "cpu"),
        "versions": ", ".join(f"{name} {version}" for name, version in report["versions"].items()),
        "job": f"{report['runtime']}, {ranks} rank{'s' * (ranks > 1)} on {nodes} node{'s' * (nodes > 1)}",
        "group": list_ranks(report["group"]) if len(report["group"]) > 1 else "one rank, so nothing is synchronised",
        "transport": report["transport"],
        "kernels": report["kernels"],
        "left out": report["left_out"] and f"the runtime's own layer, as {report['left_out']}",
    }
    table = [["work", "norm", "median, ms", "over plain", "peak, MB", "over plain"]]
    for row in report["rows"]:
        for name, result in row["results"].items():
            figures = "{median_ms:.1f} {time_ratio:.2f} {peak_mb:.0f} {memory_ratio:.2f}".format(**result).split()
            table.append([row["work"] * (name == _PLAIN), name, *figures])
    return "\n".join([*(f"{label:11}{fact}" for label, fact in facts.items() if fact), "", as_table(table)])
