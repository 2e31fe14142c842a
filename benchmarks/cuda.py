"""Our layer beside torch.nn.SyncBatchNorm on one GPU: `python -m benchmarks.cuda`."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules._functions import SyncBatchNorm as TorchOperator

from syncbn_adapters.torch_distributed import SyncBatchNorm

from .nccl_of_one import layer_over_nccl, own_nccl_group
from .timing import Row, race, table
from .work import Activations, MakeNorm, Run, resnet50_shapes, stack, training_step


class TorchOverNccl(nn.SyncBatchNorm):
    """torch's layer skips its operator in a group of one. This sends anyway, as ours is made to."""

    def forward(self, input: Tensor) -> Tensor:
        assert self.num_batches_tracked is not None
        self.num_batches_tracked.add_(1)
        vectors = self.weight, self.bias, self.running_mean, self.running_var
        y: Tensor = TorchOperator.apply(input, *vectors, self.eps, self.momentum, own_nccl_group(), 1)
        return y


def _to_completion(run: Run) -> Run:
    def finish() -> None:
        run()
        torch.cuda.synchronize()

    return finish


def _races(norms: dict[str, MakeNorm], rounds: int) -> Iterator[Row]:
    large = [(64, 256, 56, 56)] * 10
    works: dict[str, dict[str, Any]] = {
        "50 layers of (2,256,14,14)": {"shapes": [(2, 256, 14, 14)] * 50},
        "ResNet-50's layers, 2 images": {"shapes": resnet50_shapes(2)},
        "10 layers of (64,256,56,56)": {"shapes": large},
        "the same, channels-last float16": {"shapes": large, "channels_last": True, "dtype": torch.float16},
    }
    for work, options in works.items():
        data = Activations(**options, device="cuda")
        yield race(work, {name: _to_completion(stack(data, norm)) for name, norm in norms.items()}, rounds)
    steps = {name: _to_completion(training_step(norm, 8, "cuda")) for name, norm in norms.items()}
    yield race("ResNet-50 training step, 8 images", steps, rounds)


def _rank(rank: int, size: int, store: Path) -> None:
    os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
    os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
    dist.init_process_group("gloo", init_method=store.as_uri(), rank=rank, world_size=size)
    if size == 1:
        with layer_over_nccl() as ours:
            norms: dict[str, MakeNorm] = {
                "torch.nn.SyncBatchNorm": functools.partial(TorchOverNccl, device="cuda"),
                "syncbn": ours,
                "plain BatchNorm": functools.partial(nn.BatchNorm2d, device="cuda"),
            }
            rows = list(_races(norms, 21))
    else:
        norms = {
            "torch.nn.SyncBatchNorm": functools.partial(nn.SyncBatchNorm, device="cuda"),
            "syncbn": functools.partial(SyncBatchNorm, device="cuda", scope="global"),
        }
        rows = list(_races(norms, 5))
    if rank == 0:
        setting = "one rank sending through NCCL" if size == 1 else "two ranks sharing the GPU over Gloo"
        print(f"\n{torch.cuda.get_device_name()}, torch {torch.__version__}, {setting}\n\n{table(rows)}", flush=True)
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    for ranks in (1, 2):
        with tempfile.TemporaryDirectory() as folder:
            torch.multiprocessing.spawn(_rank, (ranks, Path(folder) / "store"), ranks)
