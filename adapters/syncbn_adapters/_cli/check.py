"""`syncbn check`: what a job will use, and whether it gives the right answer, before the job is paid for."""

from __future__ import annotations

import functools
import json
import os
import statistics
import sys
import time
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from syncbn_core.errors import list_ranks
from syncbn_core.message import pack_bytes, unpack_bytes
from syncbn_core.scope import Scope, resolve_scope, settle

from .start import run_in_job

_WIDTH = 16
_TOLERANCE = 2e-5  # of float32
_TIMED_CALLS = 50
_NOTE_BYTES = 300


def run_check(scope: Scope | None, device_type: str | None, as_json: bool) -> int:
    return run_in_job("check", device_type, as_json, functools.partial(_examine, scope=scope), _in_words)


def _examine(adapter: Any, device: torch.device, scope: Scope | None) -> tuple[int, dict[str, Any]]:
    layer = adapter.SyncBatchNorm(_WIDTH, scope=scope, name="check", device=device)
    group = layer._syncbn.group(device)
    error = _error_of_one_step(layer, device, group.rank, group.ranks)
    kernels = adapter.describe(layer).layers[0].kernels
    in_force = settle(resolve_scope(scope, group.settings, layer._runtime.default_scope), group.nodes)
    microseconds = _time_allgather(adapter, device, in_force)
    transport, path = "none" if group.alone else group.transport.name, None
    if device.type != "cpu" and not group.alone:
        on_device = group.name_on_device(layer._runtime.name)
        transport, path = on_device or transport, "on the device" if on_device else "through the host"

    os.environ.pop("BYTEPS_SKIP_SYNC_BN", None)  # the report is global, whatever the layers do
    notes = _share(adapter, device, [group.ranks[0], transport, path, kernels, error, microseconds])
    leaders, transports, paths, kernel_sets, errors, times = zip(*notes)
    is_idle = in_force != 1 and len(set(leaders)) == len(notes) > 1
    return group.rank, {
        "ok": not is_idle and all(error <= _TOLERANCE for error in errors),
        "synchronises_nothing": is_idle,
        "ranks": len(notes),
        "device": device.type,
        "scope": in_force,
        "nodes": _ranks_by(group.nodes or ["this machine"]),
        "groups": list(_ranks_by(leaders).values()),
        "transport": ", ".join(dict.fromkeys(transports)),
        "device_tensors": ", ".join(dict.fromkeys(filter(None, paths))) or None,
        "kernels": ", ".join(dict.fromkeys(kernel_sets)),
        "largest_error": max(errors),
        "wrong_ranks": [rank for rank, error in enumerate(errors) if error > _TOLERANCE],
        "allgather_us": max(times),
    }


def _batch(rank: int) -> tuple[Tensor, Tensor]:
    """An input and an upstream gradient of this rank's own size and mean, which any other rank can make too."""
    x, dy = torch.randn((2, 2 + rank % 3, _WIDTH, 4, 4), generator=torch.Generator().manual_seed(rank))
    return x + rank % 5, dy


def _error_of_one_step(layer: Any, device: torch.device, rank: int, ranks: Sequence[int]) -> float:
    """Against torch's float64 batch norm on the group's joined batch."""
    x, dy = (tensor.to(device) for tensor in _batch(rank))
    y = layer(x.requires_grad_())
    (dx,) = torch.autograd.grad(y, x, dy)

    inputs, upstream = zip(*map(_batch, ranks))
    joined = torch.cat(inputs).double().requires_grad_()
    oracle = torch.nn.BatchNorm2d(_WIDTH).double()
    expected = oracle(joined)
    (expected_dx,) = torch.autograd.grad(expected, joined, torch.cat(upstream).double())
    start = sum(map(len, inputs[: ranks.index(rank)]))
    mine = slice(start, start + len(x))
    pairs = [(y, expected[mine]), (dx, expected_dx[mine]), (layer.running_var, oracle.running_var)]
    with torch.no_grad():
        errors = [(ours.cpu() - theirs).abs().max() / theirs.abs().max().clamp(min=1) for ours, theirs in pairs]
    return float(torch.stack(errors).nan_to_num(sys.float_info.max).max())


def _time_allgather(adapter: Any, device: torch.device, scope: Scope) -> float:
    """The median for 4 KB, in microseconds, through the public function."""
    payload, seconds = torch.zeros(1024, device=device), []
    for _ in range(_TIMED_CALLS):
        start = time.perf_counter()
        adapter.allgather(payload, scope=scope, name="timing")[0, 0].item()
        seconds.append(time.perf_counter() - start)
    return round(1e6 * statistics.median(seconds), 1)


def _share(adapter: Any, device: torch.device, note: object) -> list[Any]:
    words = torch.from_numpy(pack_bytes(json.dumps(note).encode(), _NOTE_BYTES).astype(np.float32))
    rows = adapter.allgather(words.to(device), scope="global", name="report").cpu().numpy()
    return [json.loads(unpack_bytes(row)) for row in rows]


def _ranks_by(labels: Sequence[object]) -> dict[str, list[int]]:
    ranks: dict[str, list[int]] = {}
    for rank, label in enumerate(labels):
        ranks.setdefault(str(label), []).append(rank)
    return ranks


def _in_words(report: dict[str, Any]) -> str:
    travel = f"; {report['device']} tensors travel {report['device_tensors']}" if report["device_tensors"] else ""
    lines = {
        "runtime": f"{report['runtime']}, {report['ranks']} rank{'s' * (report['ranks'] > 1)} on {report['device']}",
        "nodes": "; ".join(f"{node}: {list_ranks(ranks)}" for node, ranks in report["nodes"].items()),
        "scope": report["scope"],
        "groups": "; ".join(map(list_ranks, report["groups"])),
        "transport": report["transport"] + travel,
        "kernels": report["kernels"],
        "one step": f"off by {report['largest_error']:.1e} from the float64 oracle ({_TOLERANCE:g} is allowed)",
        "allgather": f"{report['allgather_us']:g} us for 4 KB",
    }
    verdict = "OK" if report["ok"] else f"FAILED: wrong results on {list_ranks(report['wrong_ranks'])}"
    if report["synchronises_nothing"]:
        verdict = "FAILED: nothing is synchronised, as every node has one rank. Choose global scope, or a scope of 1."
    if report["ok"] and report["ranks"] == 1:
        verdict += ", but for one process only. Run this under torchrun, horovodrun or bpslaunch to check a job."
    return "\n".join([*(f"{label:11}{value}" for label, value in lines.items()), verdict])
