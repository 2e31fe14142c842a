"""Starting the ranks of a CPU benchmark, each pinned to cores of its own."""

from __future__ import annotations

import json
import multiprocessing
import os
import platform
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import Executor, ProcessPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from unittest import mock

import torch
import torch.distributed as dist

from syncbn_adapters._bench.timing import processor_name

from .figures import Row

# By default glibc gives large blocks back to the system, and whoever allocates next pays a page fault every 4 KB.
ALLOCATORS = {
    "kept": {
        "MALLOC_TRIM_THRESHOLD_": "4000000000",
        "MALLOC_MMAP_THRESHOLD_": "2000000000",
        "MALLOC_TOP_PAD_": "268435456",
    },
    "default": {},
}


def cores() -> list[int]:
    return sorted(os.sched_getaffinity(0))


def hardware() -> str:
    return f"{processor_name()}, {len(cores())} cores, Python {platform.python_version()}, torch {torch.__version__}"


def over_gloo(tensor: torch.Tensor) -> torch.Tensor:
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor)
    return torch.stack(parts)


def pin(rank: int, threads: int = 1) -> None:
    available = cores()
    os.sched_setaffinity(0, {available[(rank * threads + thread) % len(available)] for thread in range(threads)})
    torch.set_num_threads(threads)


@contextmanager
def variables(**values: str) -> Iterator[None]:
    """For the layers built in this block, which read them then."""
    with mock.patch.dict(os.environ, values):
        yield


@contextmanager
def under_allocator(name: str) -> Iterator[Executor]:
    """A process to start jobs from. It is a new one, since glibc reads its settings only as a program starts."""
    with variables(**ALLOCATORS[name]):
        for variable in ALLOCATORS["kept"].keys() - ALLOCATORS[name].keys():
            os.environ.pop(variable, None)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as starter:
            yield starter


def on_ranks(measure: Callable[[], Iterator[Row]], ranks: int = 2, threads: int = 1) -> list[Row]:
    """Rank 0's rows, from a fresh Gloo job on loopback."""
    # Forking spares each job the imports, but in a forked process our kernels cannot use torch's threads.
    method = "fork" if threads == 1 else "spawn"
    with tempfile.TemporaryDirectory() as folder:
        torch.multiprocessing.start_processes(
            _rank, (measure, ranks, threads, Path(folder)), ranks, start_method=method
        )
        rows: list[Row] = json.loads((Path(folder) / "rows.json").read_text())
    return rows


def _rank(rank: int, measure: Callable[[], Iterator[Row]], ranks: int, threads: int, folder: Path) -> None:
    pin(rank, threads)
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    dist.init_process_group("gloo", init_method=(folder / "store").as_uri(), rank=rank, world_size=ranks)
    torch.manual_seed(rank)
    rows = list(measure())
    if rank == 0:
        (folder / "rows.json").write_text(json.dumps(rows))
    dist.barrier()
    dist.destroy_process_group()
