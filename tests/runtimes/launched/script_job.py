"""A rank of a user's script: it makes the usual mistakes, then trains with whatever flag the launcher passed on."""

import importlib
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist

import syncbn
from syncbn_core import SyncError
from tests.rig.oracle import check_step, randomise, unequal_batches


def main(driver_name, layout, expected_scope):
    driver = importlib.import_module(driver_name)
    api = importlib.import_module(driver.ADAPTER)
    runtime = driver.ADAPTER.split(".")[-1]
    assert {"horovod", "byteps", "torch_xla", "mxnet", "jax"} & sys.modules.keys() == {runtime}
    assert not any("torch_distributed" in name for name in sys.modules)
    for package in ("syncbn", "syncbn_adapters", "syncbn_core"):
        assert sys.modules[package].__file__.startswith(sys.prefix), "the installed package is the one to test"

    layer, x = randomise(api.SyncBatchNorm(3)), torch.randn(2, 3)
    on_any_runtime = syncbn.convert(randomise(torch.nn.BatchNorm2d(3)))
    with pytest.raises(SyncError, match=rf"{runtime} is not initialised. Call (hvd|bps)\.init\(\) before training"):
        layer(x)
    with pytest.raises(SyncError, match=r"is not initialised\. Call"):
        on_any_runtime(x[..., None, None])

    rank = driver.start(None)
    wrong_layer = importlib.import_module("syncbn_adapters.torch_distributed").SyncBatchNorm(3)
    with pytest.raises(SyncError, match=f"Import from {driver.ADAPTER} instead"):
        wrong_layer(x)

    nodes = driver.nodes(layout)
    job = SimpleNamespace(rank=rank, everyone=list(range(len(nodes))), device="cpu")
    group = [other for other in job.everyone if expected_scope == "global" or nodes[other] == nodes[rank]]
    for seed in range(3):
        check_step(job, layer, unequal_batches(job, seed=seed), group)
    check_step(job, on_any_runtime, unequal_batches(job), group)
    assert {"horovod", "byteps", "torch_xla"} & sys.modules.keys() == {runtime} and not dist.is_initialized()

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    with pytest.raises(SyncError, match=f"torch_distributed import convert` or `from {driver.ADAPTER} import"):
        syncbn.SyncBatchNorm(3)(x)
    check_step(job, on_any_runtime, unequal_batches(job), group)  # it keeps the runtime that it has trained on
    api.merge_running_stats(layer)  # the first rank to exit ends the runtime for all
    Path(f"passed.{rank}").touch()


if __name__ == "__main__":
    main(*sys.argv[1:])
