"""One program over a batch that is sharded on four devices. SPMD is a mode of the whole process, hence a script."""

import os
from types import SimpleNamespace

import numpy as np
import torch
import torch_xla
import torch_xla.debug.metrics as metrics
import torch_xla.distributed.spmd as xs
import torch_xla.runtime as xr

from syncbn_adapters import xla
from tests.rig.oracle import AT_LARGE_MEAN, Batch, check_step, make_batch, randomise

xr.use_spmd()
os.environ.update(RANK="0", WORLD_SIZE="2")  # as on one host of several, where the one rank is still the whole job
mesh = xs.Mesh(np.arange(4), (4,), ("data",))
job = SimpleNamespace(
    rank=0, everyone=[0], device=torch_xla.device(), end_step=torch_xla.sync, share=lambda value: [value]
)


def joined(**options):
    """Each shard has its own mean and spread."""
    shards = [make_batch(shard, (2, 3, 4, 5), **options) for shard in range(4)]
    return Batch(*(None if parts[0] is None else torch.cat(parts) for parts in zip(*shards)))


def shard(tensor):
    xs.mark_sharding(tensor, mesh, ("data", *[None] * (tensor.dim() - 1)))
    return tensor


def check(batch, activation=None, **options):
    layer = randomise(xla.SyncBatchNorm(3, activation=activation)).to(job.device)

    def call(x, **extras):
        return layer(x, **{name: shard(value) for name, value in extras.items()})

    y, _ = check_step(job, layer, [batch], arrange=shard, call=call, relu=bool(activation), **options)
    assert "devices=[4,1,1,1]" in torch_xla._XLAC._get_xla_sharding_spec(y), "the batch was gathered on one device"
    return layer


check(joined(mean=1e4), tolerance=AT_LARGE_MEAN)
masked = joined(masked=True)
masked.mask[2:4] = False  # an empty shard, beside unequal ones
check(masked, "relu")
model = check(joined())

for step in range(4):
    if step == 2:
        metrics.clear_all()
    batch = joined(seed=step)
    x = shard(batch.x.to(job.device)).requires_grad_()
    model(x).backward(shard(batch.dy.to(job.device)))
    torch_xla.sync(wait=True)
assert metrics.executed_fallback_ops() == []
assert not {"TransferFromDeviceTime", "CompileTime"} & set(metrics.metric_names())
assert xla.allgather(model.running_mean, scope="global").shape == (1, 3)
print("SPMD matches the oracle")
