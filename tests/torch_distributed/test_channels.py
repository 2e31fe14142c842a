"""Which process group carries our messages, and what becomes of them when it ends."""

import copy
import os
import pickle
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

from tests.rig.cluster import ROOT, clean_environment
from tests.rig.oracle import assert_close, check_step, exact, make_batch, randomise, unequal_batches

pytestmark = pytest.mark.layout("2")


def groups_used(action):
    with mock.patch.object(dist, "all_gather_single", wraps=dist.all_gather_single) as gather:
        action()
    return {call.kwargs["group"] for call in gather.call_args_list}


class SometimesWide(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm, self.last = nn.Linear(600, 600), nn.BatchNorm1d(600), nn.Linear(600, 2)
        self.wide = nn.Linear(600, 600)  # DDP reduces it first, and at once on a rank that has not used it

    def forward(self, x, wide):
        return self.last(self.norm(self.first(self.wide(x) if wide else x)))


def test_ddp_with_a_parameter_that_only_one_rank_uses(job):
    job.set(SYNCBN_TRANSPORT="runtime", SYNCBN_TIMEOUT="40")
    plain = SometimesWide().double()
    model = job.api.convert(copy.deepcopy(plain), scope="global")
    replica = nn.parallel.DistributedDataParallel(model, find_unused_parameters=True, bucket_cap_mb=1)
    inputs = [batch.x for batch in unequal_batches(job, (600,), dtype=torch.float64)]
    for _ in range(2):
        replica(inputs[job.rank], wide=job.rank == 0).sin().sum().backward()
        (plain(torch.cat([plain.wide(inputs[0]), inputs[1]]), wide=False).sin().sum() / job.size).backward()
    for name, parameter in plain.named_parameters():
        assert_close(model.get_parameter(name).grad, parameter.grad, 1e-10, name)


def test_the_default_group_carries_nothing_unless_it_was_given(job):
    job.forget_groups()
    job.set(SYNCBN_TRANSPORT="runtime")
    for layer in (job.layer(), job.api.convert(nn.SyncBatchNorm(3))):
        [group] = groups_used(lambda layer=layer: check_step(job, layer, unequal_batches(job)))
        assert group not in (None, dist.group.WORLD)
    layer = job.layer(process_group=dist.group.WORLD)
    assert groups_used(lambda: check_step(job, layer, unequal_batches(job))) == {dist.group.WORLD}


@pytest.mark.sweep("transport")
def test_two_groups_of_the_same_ranks_serve_two_threads(job):
    groups = [dist.new_group([0, 1]) for _ in range(2)]
    layers = [randomise(job.layer(process_group=group)) for group in groups]
    for layer, group in zip(layers, groups):
        for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            assert twin.process_group is group

    def train(layer):
        for seed in range(20):
            check_step(job, layer, unequal_batches(job, seed=seed))

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(train, layers[:: 1 if job.rank else -1]))


@pytest.mark.sweep("transport")
def test_a_group_that_is_destroyed_and_made_again(job):
    old = job.layer(process_group=dist.new_group([0, 1]))
    check_step(job, old, unequal_batches(job))
    job.share()
    dist.destroy_process_group(old.process_group)
    with pytest.raises(TypeError, match="not a live ProcessGroup"):
        job.layer(process_group=old.process_group)
    group = dist.new_group([0, 1])
    assert groups_used(lambda: check_step(job, job.layer(process_group=group), unequal_batches(job))) == {group}
    with pytest.raises(ValueError, match=r"ranks \[0, 1\] has been destroyed"):
        old(torch.randn(2, 3))
    check_step(job, job.api.convert(old, process_group=group), unequal_batches(job))


def test_a_group_of_one_rank_is_reported(job):
    mine = [dist.new_group([rank]) for rank in job.everyone][job.rank]
    with pytest.warns(UserWarning, match=f"nothing is synchronised in layer 'lonely' on rank {job.rank}"):
        check_step(job, job.layer(process_group=mine, name="lonely"), unequal_batches(job), [job.rank])


@pytest.mark.layout("2+2")
def test_pipeline_stages_merge_their_statistics_within_their_own_groups(job):
    stage = job.rank // 2
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][stage]
    model = job.api.convert(nn.Sequential(nn.BatchNorm1d(3)), process_group=group)
    model[0].running_mean.fill_(job.rank)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        job.api.merge_running_stats(model, process_group=group)
    assert model[0].running_mean.tolist() == [2 * stage + 0.5] * 3 and model[0].running_var.tolist() == [1.25] * 3
    job.api.merge_running_stats(model, process_group=dist.group.WORLD)
    assert model[0].running_mean.tolist() == [1.5] * 3


@pytest.mark.layout("2+2")
def test_layers_with_groups_of_their_own_are_not_merged_with_the_others(job):
    stage = job.rank // 2
    group = [dist.new_group([0, 1]), dist.new_group([2, 3])][stage]
    model = job.api.convert(nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm1d(3)), process_group=group, exclude="1")
    for layer in model:
        layer.running_mean.fill_(100 * stage)
    with pytest.warns(UserWarning, match=r"layer '0' has a group of its own .* process_group="):
        job.api.merge_running_stats(model)
    assert [(layer.running_mean[0], layer.running_var[0]) for layer in model] == [(100 * stage, 1)] * 2


@pytest.mark.layout("3")
@pytest.mark.disposable
def test_groups_that_only_some_ranks_have_made(job):
    job.set(SYNCBN_TRANSPORT="runtime", SYNCBN_NODE=str(job.rank // 2))
    for scope, group in [("global", job.everyone), ("node", [0, 1] if job.rank < 2 else [2])]:
        if job.rank < 2:
            dist.new_group([0, 1], use_local_synchronization=True)
        check_step(job, randomise(job.layer(scope=scope)), unequal_batches(job), group)


@pytest.mark.layout("2+2")
@pytest.mark.parametrize("seconds", ["9999999999", "1e300"])
def test_a_time_limit_too_long_for_the_backend(job, seconds):
    job.set(SYNCBN_TRANSPORT="runtime", SYNCBN_TIMEOUT=seconds, SYNCBN_NODE=f"{job.rank % 2}")
    for scope, group in [(2, job.my_node), ("node", job.everyone[job.rank % 2 :: 2])]:
        check_step(job, job.layer(scope=scope), unequal_batches(job), group)


@pytest.mark.disposable
@pytest.mark.sweep("transport")
def test_a_peer_that_leaves_the_job_and_lives_on(job):
    job.set(SYNCBN_TIMEOUT="5.5")  # so a peer not seen gone in about 5 s fails with other words
    job.share()
    layer = job.layer(name="bn")
    replica = nn.parallel.DistributedDataParallel(layer)  # which keeps the default group alive
    y = replica(make_batch(job.rank, (2, 3)).x)
    job.share()
    if job.rank == 1:
        dist.destroy_process_group()
    else:
        expected = "rank 1 died" if os.environ["SYNCBN_TRANSPORT"] == "auto" else r"in layer 'bn' .* on rank 0: "
        with pytest.raises(RuntimeError, match=expected):
            layer(torch.randn(2, 3))
    job.share(exact(y))


STUCK_JOB = """
import os, sys, torch, torch.distributed as dist
from syncbn_adapters.torch_distributed import SyncBatchNorm
from syncbn_core import SyncError

rank, store, where = int(sys.argv[1]), sys.argv[2], sys.argv[3]
dist.init_process_group("gloo", init_method=store, rank=rank, world_size=2)
layer = SyncBatchNorm(3, **({"process_group": dist.new_group()} if "given" in where else {"scope": "global"}))
dist.barrier()
if "step" in where:
    layer(torch.randn(2, 3))
if rank == 1:
    sys.stdin.read()
    os._exit(0)
try:
    layer(torch.randn(2, 3))
except SyncError as error:
    print(error)
if "given" in where:
    dist.destroy_process_group()
"""


@pytest.mark.parametrize(
    "where", ["set-up", "step", pytest.param("step in a given group", marks=pytest.mark.full_only)]
)
def test_a_rank_can_exit_after_its_time_limit(tmp_path, where):
    environment = clean_environment(SYNCBN_TIMEOUT="3", SYNCBN_TRANSPORT="runtime")
    first, second = ([sys.executable, "-c", STUCK_JOB, rank, (tmp_path / "store").as_uri(), where] for rank in "01")
    with subprocess.Popen(second, cwd=ROOT, env=environment, stdin=subprocess.PIPE):
        # Well short of the 33 s after which Gloo itself would give up.
        done = subprocess.run(first, cwd=ROOT, env=environment, capture_output=True, text=True, timeout=30)
    assert done.returncode == 0 and "rank 0 has waited 3 s" in done.stdout, done.stderr
