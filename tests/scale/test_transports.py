"""Which levels a set-up chooses, for groups and runtimes of each kind."""

import re
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from syncbn_adapters._cli import check
from syncbn_adapters._sync.transports import choose
from syncbn_core import SyncError
from tests.rig.oracle import TOLERANCE, assert_close, check_step, make_batch, randomise, unequal_batches

DRIVERS = ["tests.rig.torch_driver"]
pytestmark = pytest.mark.layout("2+2+2", "2+2+2 summed")


def transport_of(job, layer):
    return job.api.describe(layer).layers[0].transport


def two_levels(job):
    return "shared memory + torch_distributed" + " (allreduce)" * job.sums


def test_check_shows_the_levels(job):
    _, report = check._examine(job.api, job.device, "global")
    assert report["ok"] and f"transport  {two_levels(job)}\n" in check._in_words({**report, "runtime": "torch"})


def test_groups_that_share_a_node_need_not_keep_in_step(job):
    layer, group = randomise(job.layer(scope=3)), job.everyone[job.rank // 3 * 3 :][:3]
    for seed in range(1 + group[0]):
        check_step(job, layer, unequal_batches(job, seed=seed), group)
    assert transport_of(job, layer) == two_levels(job)


def test_the_users_group_takes_two_levels_with_no_new_group_and_no_other_rank(job):
    members = [0, 1, 3, 4, 5]
    given = dist.new_group(members)
    if job.rank in members:
        layer = randomise(job.layer(1001, process_group=given))
        with mock.patch.object(dist, "new_group") as new_group:
            check_step(job, layer, unequal_batches(job, (1001,)), members)
        assert transport_of(job, layer) == two_levels(job) and not new_group.called


def test_a_runtime_without_groups_pools_each_groups_part_of_a_node(job):
    job.forget_groups()
    world, group = job.api.SyncBatchNorm._runtime.world(), job.everyone[job.rank // 3 * 3 :][:3]
    layer = randomise(job.layer(scope=3, name=f"of ranks {group}"))
    with mock.patch.multiple(world, split=lambda *_: None, splits_freely=False):
        check_step(job, layer, unequal_batches(job), group)
    assert transport_of(job, layer) == "shared memory + torch_distributed (global gather)"
    assert job.api.allgather(torch.tensor(job.rank), scope=3).tolist() == group

    odd = job.layer(scope=3, name=f"bn{job.rank == 5:d}")
    if job.rank < 3:
        assert odd(torch.randn(2, 3)).isfinite().all()
    else:
        with pytest.raises(SyncError, match=r"'bn0' \(forward\) on ranks 3, 4 met layer 'bn1' \(forward\) on rank 5"):
            odd(torch.randn(2, 3))
    check_step(job, job.layer(scope=3), unequal_batches(job), group)


def test_a_node_without_shared_memory_leaves_the_others_theirs(job):
    job.forget_groups()
    layer = randomise(job.layer())
    failure = OSError(28, "No space left on device") if job.rank == 3 else None
    with (
        mock.patch.object(choose, "SharedMemory", wraps=choose.SharedMemory, side_effect=failure),
        warnings.catch_warnings(record=True) as caught,
    ):
        warnings.simplefilter("always")
        check_step(job, layer, unequal_batches(job))
    assert layer._syncbn.group(job.device).transport.topology.nodes == [(0, 1), (2,), (3,), (4, 5)]
    assert job.share(sum("rank 3 cannot use shared memory" in str(w.message) for w in caught)) == [0, 0, 1, 0, 0, 0]


@pytest.mark.parametrize("odd", [[3], [2], [0], [0, 2], [0, 2, 4], [1, 2, 5]], ids=str)
@pytest.mark.parametrize("own_group", [False, True])
def test_another_width_within_a_node_is_named_although_gloo_could_not_carry_it(job, odd, own_group):
    width = 5000 if job.rank in odd else 3
    options = {"process_group": dist.group.WORLD} if own_group else {}
    with pytest.raises(SyncError) as caught:
        job.layer(width, name=f"bn{width}", **options)(torch.randn(2, width))
    assert "layer 'bn3'" in str(caught.value)
    assert re.search(rf"'bn5000' \(forward\) with 5000 channels on ranks? {str(odd)[1:-1]}\b", str(caught.value))
    check_step(job, job.layer(**options), unequal_batches(job))


def test_one_rank_may_have_float64_input(job):
    # The others have one value each, so that their own moments are exact too.
    batches = [make_batch(rank, (1, 3), torch.float32, mean=1e3) for rank in job.everyone]
    batches[1] = make_batch(1, (5, 3), torch.float64, mean=1e3)
    x, joined = batches[job.rank].x, torch.cat([batch.x.double() for batch in batches])
    y = job.layer(dtype=x.dtype)(x)
    if job.rank == 1:
        assert_close(y, torch.nn.functional.batch_norm(joined, None, None, training=True)[1:6], TOLERANCE[x.dtype])
