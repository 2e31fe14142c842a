"""`describe` says what each layer does, and one rank may ask alone."""

import pytest
import torch
from torch import nn

from tests.drop_in.models import FrozenBatchNorm2d, Ghost, OwnMaths
from tests.rig.oracle import make_batch


@pytest.mark.layout("2+2")
@pytest.mark.sweep("kernels")
def test_groups_before_and_after_the_first_step(job):
    job.forget_groups()
    model = nn.Sequential(*(job.layer(scope=scope) for scope in ("global", "node", 2, 1)))
    pair = [rank for rank in job.everyone if rank // 2 == job.rank // 2]
    groups = [tuple(ranks) for ranks in (job.everyone, job.my_node, pair, [job.rank])]
    if job.rank == 0:
        first, _, *others = job.api.describe(model).layers
        assert [layer.ranks for layer in (first, *others)] == [groups[0], *groups[2:]] and first.kernels is None
    model(make_batch(job.rank, (2, 3, 4)).x.to(job.device))
    if job.rank == 0:
        layers = job.api.describe(model).layers
        assert [layer.ranks for layer in layers] == groups
        assert [layer.reason for layer in layers] == [None, None, None, "its group has no other rank"]
        assert layers[0].transport.removeprefix("shared memory + ") == job.api.SyncBatchNorm._runtime.name
        assert layers[0].transport.startswith("shared memory + ") or job.device.type != "cpu"
        assert layers[1].transport == "shared memory" or job.device.type != "cpu"
        assert layers[0].kernels in ("native", "aten", "portable")


@pytest.mark.layout("2")
@pytest.mark.filterwarnings("ignore")
def test_why_a_layer_is_not_synchronised(job):
    layers = {"ours": nn.BatchNorm2d(3), "excluded": nn.BatchNorm2d(3), "idle": nn.BatchNorm2d(3).eval()}
    layers.update(frozen=FrozenBatchNorm2d(3), maths=OwnMaths(3), ghost=Ghost(3), instance=nn.InstanceNorm2d(3))
    model = job.api.convert(nn.ModuleDict(layers), scope="global", exclude="excluded")
    with pytest.warns(UserWarning, match="is not synchronised"):
        model["ghost"](torch.randn(2, 3, 2, 2))
    model["torch"] = nn.SyncBatchNorm.convert_sync_batchnorm(job.layer(activation="silu"))
    job.set(BYTEPS_SKIP_SYNC_BN="1")
    model["skipped"] = job.layer(activation="silu")
    reasons = {"excluded": "not been converted", "idle": "eval mode", "frozen": "frozen", "maths": "calls neither"}
    reasons.update(ghost="does not pass its own", torch="activation= has been dropped", skipped="BYTEPS_SKIP_SYNC_BN")
    description = job.api.describe(model)
    ours, *others = description.layers
    assert ours.synchronised and [layer.name for layer in others] == list(reasons)
    for layer in others:
        assert not layer.synchronised and reasons[layer.name] in layer.reason
    assert [layer.activation for layer in others[-2:]] == [None, "silu"]
    titles, first, *_, last = str(description).splitlines()
    assert first.startswith("ours") and first[titles.index("ranks") :].startswith("0, 1") and first.endswith("yes")
    assert last[titles.index("activation") :].startswith("silu") and last.endswith("no: BYTEPS_SKIP_SYNC_BN is set")
