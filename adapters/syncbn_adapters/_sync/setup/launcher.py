"""Which launcher started this process, so that a job is never left unsynchronised in silence."""

from __future__ import annotations

import os
import sys
from typing import NamedTuple

from syncbn_core import SyncError
from syncbn_core.collective import Runtime


class Launch(NamedTuple):
    launcher: str
    size: int
    adapter: str | None  # None where any runtime may follow


def _number(variable: str) -> int:
    text = os.environ.get(variable, "").strip()
    return int(text) if text.isdigit() else 0


def find_launch() -> Launch | None:
    """The launcher of this process, or a runtime that is running without one."""
    if "BYTEPS_LOCAL_SIZE" in os.environ:
        return Launch("bpslaunch", _number("BYTEPS_LOCAL_SIZE") * max(_number("DMLC_NUM_WORKER"), 1), "byteps")
    if "HOROVOD_SIZE" in os.environ:
        return Launch("horovodrun", _number("HOROVOD_SIZE"), "horovod")
    if "WORLD_SIZE" in os.environ and ("RANK" in os.environ or "LOCAL_RANK" in os.environ):
        return Launch("torchrun", _number("WORLD_SIZE"), "torch_distributed")
    dist = sys.modules.get("torch.distributed")
    if dist is not None and dist.is_available() and dist.is_initialized():
        return Launch("torch.distributed", dist.get_world_size(), "torch_distributed")
    horovod = sys.modules.get("horovod.torch")
    if horovod is not None and hasattr(horovod, "is_initialized") and horovod.is_initialized():
        return Launch("Horovod", horovod.size(), "horovod")
    for variable, launcher in (
        ("OMPI_COMM_WORLD_SIZE", "mpirun"),
        ("PMI_SIZE", "mpirun"),
        ("SLURM_STEP_NUM_TASKS", "srun"),
    ):
        if variable in os.environ:
            return Launch(launcher, _number(variable), None)
    return None


def is_first_rank() -> bool:
    """As far as a launcher has said. The innermost one counts, so torchrun's word goes before srun's."""
    if "BYTEPS_LOCAL_RANK" in os.environ:
        return not (_number("BYTEPS_LOCAL_RANK") or _number("DMLC_WORKER_ID"))
    variables = "HOROVOD_RANK", "RANK", "OMPI_COMM_WORLD_RANK", "PMI_RANK", "SLURM_PROCID"
    return not next((_number(variable) for variable in variables if variable in os.environ), 0)


def check_alone(runtime: Runtime, running: bool, caller: object) -> None:
    """Raise if a process that `runtime` takes to be alone is one of several ranks."""
    launch = find_launch()
    if launch is None or launch.size < 2:
        return
    foreign = launch.adapter not in (None, runtime.name)
    if running and not foreign:
        return  # the user chose a job of one, as in a sweep under srun
    remedy = f"Call {runtime.init_call} before training."
    if foreign:
        remedy = f"Import from syncbn_adapters.{launch.adapter} instead of syncbn_adapters.{runtime.name}."
        if not running:
            remedy += f" If {runtime.name} is the runtime you mean, call {runtime.init_call} before training."
    raise SyncError(
        f"{caller} would not be synchronised: {launch.launcher} started {launch.size} ranks, but {runtime.name} "
        f"{'knows only this one' if running else 'is not initialised'}. {remedy} "
        "To train each rank by itself on purpose, set BYTEPS_SKIP_SYNC_BN=1."
    )
