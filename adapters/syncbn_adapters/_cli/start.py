"""Starting whichever runtime launched this process, as a user's script would."""

from __future__ import annotations

import importlib
import importlib.util
import os
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any

import torch
import torch.distributed as dist

from syncbn_core.settings import read_settings

from .._launcher import find_launch


def find_runtime() -> str:
    launch = find_launch()
    if launch is None:
        return "torch_distributed"
    if launch.adapter is not None:
        return launch.adapter
    # horovodrun with MPI looks like any other mpirun.
    return "horovod" if importlib.util.find_spec("horovod") else "torch_distributed"


@contextmanager
def started(runtime: str, device_type: str) -> Iterator[tuple[Any, torch.device]]:
    """The adapter and this rank's device. After a fault there is no orderly shutdown, as it would wait for peers."""
    adapter = importlib.import_module(f"syncbn_adapters.{runtime}")
    if runtime != "torch_distributed":
        library = importlib.import_module(f"{runtime}.torch")
        library.init()
        yield adapter, _device(device_type, library.local_rank())
        library.shutdown()
    elif "RANK" in os.environ:
        device = _device(device_type, int(os.environ.get("LOCAL_RANK", "0")))
        backend = "cpu:gloo,cuda:nccl" if device_type == "cuda" else "gloo"
        dist.init_process_group(backend, timeout=timedelta(seconds=2 * read_settings().timeout))
        yield adapter, device
        dist.destroy_process_group()
    else:
        yield adapter, _device(device_type, 0)


def _device(device_type: str, local_rank: int) -> torch.device:
    if device_type == "cpu":
        return torch.device("cpu")
    if local_rank >= torch.cuda.device_count():
        raise ValueError(
            f"local rank {local_rank} has no GPU of its own, as this node shows {torch.cuda.device_count()}; "
            "start fewer ranks, or pass --device cpu"
        )
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)
