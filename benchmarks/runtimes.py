"""Our layer on real Horovod and BytePS, in the environments that the tests build. As a script it is one rank."""

from __future__ import annotations

import functools
import importlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import nn

from syncbn_adapters._bench.timing import Gather, Row, race
from syncbn_adapters._bench.work import Activations, resnet50_shapes, stack

from .figures import PLAIN, SYNCBN
from .launch import pin, variables

NAMES = {"horovod": "Horovod", "byteps": "BytePS"}
_HOSTS = ("localhost", "127.0.0.1")  # Horovod takes them for two nodes, and starts both without ssh
_ROOT = Path(__file__).parents[1]
_RIG = _ROOT / "tests/runtimes"


def run(runtime: str, rounds: int, seconds: float) -> list[Row]:
    return launch(runtime, [2], __name__, runtime, str(rounds), str(seconds))


def launch(runtime: str, node_sizes: Sequence[int], module: str, *arguments: str) -> list[Row]:
    """Run the module on loopback alone: as every rank, or once if it is to start torch.distributed's ranks itself.

    Its last argument is the file for its rows.
    """
    programs = Path(sys.executable).parent
    if runtime in NAMES:
        built = subprocess.run([_RIG / "install", runtime], check=True, stdout=subprocess.PIPE, text=True)
        programs = Path(built.stdout.splitlines()[-1]) / "bin"
    slots = ",".join(f"{host}:{size}" for host, size in zip(_HOSTS, node_sizes))
    horovodrun = ["horovodrun", "--gloo", "--disable-cache", "-np", str(sum(node_sizes)), "-H", slots]
    launcher = {
        "torch_distributed": [str(_RIG / "isolate")],
        "horovod": [str(_RIG / "isolate"), *horovodrun],
        "byteps": [str(_RIG / "byteps/cluster"), " ".join(map(str, node_sizes))],
    }[runtime]
    with tempfile.TemporaryDirectory() as folder:
        output = Path(folder) / "rows.json"
        environment = {**os.environ, "PATH": f"{programs}:{os.environ['PATH']}", "TIME_LIMIT": "1800"}
        command = [*launcher, "python", "-m", module, *arguments, str(output)]
        subprocess.run(command, check=True, cwd=_ROOT, env=environment, stdout=subprocess.DEVNULL)
        rows: list[Row] = json.loads(output.read_text())
    return rows


def as_rank(
    runtime: str,
    measure: Callable[[Any, Gather], Iterable[Row]],
    output: str,
    prepare: Callable[[], None] = lambda: None,
) -> None:
    """One rank of a `launch` under Horovod or BytePS. `measure` gets the adapter, after rank 0 has run `prepare`."""
    library, adapter = map(importlib.import_module, (f"{runtime}.torch", f"syncbn_adapters.{runtime}"))
    library.init()
    pin(library.rank())
    if library.rank() == 0:
        prepare()
    gather = functools.partial(adapter.allgather, scope="global")
    rows = list(measure(adapter, gather))
    if library.rank() == 0:
        Path(output).write_text(json.dumps(rows))
    gather(torch.zeros(1))  # so that no rank shuts the runtime down under another
    library.shutdown()


def layer_over(adapter: Any, transport: str, scope: str, width: int) -> nn.Module:
    with variables(SYNCBN_TRANSPORT=transport):
        layer: nn.Module = adapter.SyncBatchNorm(width, scope=scope)
    return layer


def _rank(runtime: str, rounds: str, seconds: str, output: str) -> None:
    def measure(adapter: Any, gather: Gather) -> Iterable[Row]:
        data = Activations(resnet50_shapes())
        contenders = {
            PLAIN: stack(data, nn.BatchNorm2d),
            SYNCBN: stack(data, functools.partial(layer_over, adapter, "auto", "global")),
            f"syncbn over {NAMES[runtime]}": stack(data, functools.partial(layer_over, adapter, "runtime", "global")),
        }
        yield race(f"ResNet-50's 53 layers under {NAMES[runtime]}", contenders, int(rounds), gather, float(seconds))

    as_rank(runtime, measure, output)


if __name__ == "__main__":
    _rank(*sys.argv[1:])
