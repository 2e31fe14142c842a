"""Starting whichever runtime launched this process, as a user's script would."""

from __future__ import annotations

import importlib
import importlib.util
import json
import os
import re
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.distributed as dist

from syncbn_core.settings import read_settings

from .._runtimes.torch_distributed import backend_limit
from .._sync.setup.launcher import find_launch

Report = dict[str, Any]

_LAUNCHERS_VARIABLES = (  # for the rank, the size and the local rank
    ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
    ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
)


def find_runtime() -> str:
    launch = find_launch()
    if launch is None:
        return "torch_distributed"
    if launch.adapter is not None:
        return launch.adapter
    # horovodrun with MPI looks like any other mpirun.
    return "horovod" if importlib.util.find_spec("horovod") else "torch_distributed"


def run_in_job(
    command: str,
    device_type: str | None,
    as_json: bool,
    examine: Callable[[Any, torch.device], tuple[int, Report]],
    in_words: Callable[[Report], str],
) -> int:
    """`examine` takes the adapter and the device, and gives the rank and a report, which rank 0 prints."""
    os.environ.setdefault("SYNCBN_TIMEOUT", "120")  # nobody is validating or saving here
    runtime = find_runtime()
    try:
        with started(runtime, device_type or ("cuda" if torch.cuda.is_available() else "cpu")) as (adapter, device):
            rank, report = examine(adapter, device)
            if rank == 0:
                report = {**report, "runtime": runtime}
                print(json.dumps(report) if as_json else in_words(report), flush=True)
    except Exception as error:
        # Every rank speaks: a launcher ends the others as soon as the first one fails.
        fault = f"{type(error).__name__}: {error}"
        if as_json:
            sys.stdout.write(json.dumps({"ok": False, "runtime": runtime, "error": fault}) + "\n")
        else:
            sys.stderr.write(f"syncbn {command} FAILED. {fault}\n")
        sys.stdout.flush()
        return 1
    return 0 if report["ok"] or rank else 1


@contextmanager
def started(runtime: str, device_type: str) -> Iterator[tuple[Any, torch.device]]:
    """The adapter and this rank's device. After a fault there is no orderly shutdown, as it would wait for peers."""
    adapter = importlib.import_module(f"syncbn_adapters.{runtime}")
    if runtime != "torch_distributed":
        library = importlib.import_module(f"{runtime}.torch")
        library.init()
        yield adapter, _device(device_type, library.local_rank())
        library.shutdown()
    elif _fill_in_torchruns_variables():
        device = _device(device_type, int(os.environ.get("LOCAL_RANK", "0")))
        backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=backend_limit(read_settings().timeout))
        yield adapter, device
        dist.destroy_process_group()
    else:
        yield adapter, _device(device_type, 0)


def _fill_in_torchruns_variables() -> bool:
    """Fill in torchrun's variables from those of srun or mpirun. False if this process is by itself."""
    environ = os.environ
    for rank, size, local_rank in _LAUNCHERS_VARIABLES:
        if "RANK" not in environ and rank in environ and int(environ.get(size, "1")) > 1:
            environ.update(RANK=environ[rank], WORLD_SIZE=environ[size], LOCAL_RANK=environ.get(local_rank, "0"))
            # The same on all ranks of a job, and below the ports that the system hands out.
            environ.setdefault("MASTER_PORT", str(20000 + int(environ.get("SLURM_JOB_ID", "9500")) % 10000))
            if "MASTER_ADDR" not in environ:
                environ["MASTER_ADDR"] = _first_host()
    return "RANK" in environ


def _first_host() -> str:
    """From a list such as 'gpu[03-05,09],cpu1'."""
    hosts = os.environ.get("SLURM_STEP_NODELIST") or os.environ.get("SLURM_JOB_NODELIST")
    if not hosts:
        raise ValueError("the launcher does not say where rank 0 runs; set MASTER_ADDR to that host on every rank")
    return re.sub(r"\[(\d+)[^]]*\]", r"\1", hosts).split(",")[0]


def _device(device_type: str, local_rank: int) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    if torch.cuda.device_count() == 1:  # the launcher may show each rank its own GPU alone
        local_rank = 0
    if local_rank >= torch.cuda.device_count():
        raise ValueError(
            f"local rank {local_rank} has no GPU of its own, as this node shows {torch.cuda.device_count()}; "
            "start fewer ranks, or pass --device cpu"
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
