"""The user's process sets, and those that syncbn makes where it may and must."""

import contextlib
import copy
import warnings

import horovod.torch as hvd
import pytest
import torch

import syncbn
from tests.rig.oracle import check_step, randomise, unequal_batches

# The smaller node comes first, so that a cross rank does not name a node.
pytestmark = pytest.mark.layout("1+3 dynamic")


def registered_sets():
    return sorted(hvd.mpi_ops._basics._get_process_set_ids_and_ranks().values())


@contextlib.contextmanager
def process_sets(job, *groups):
    """Registers the groups, yields this rank's set, and leaves the job with no sets at all."""
    sets = [hvd.add_process_set(ranks) for ranks in groups]
    yield next((process_set for process_set in sets if job.rank in process_set.ranks), None)
    job.share()
    for number in sorted(hvd.mpi_ops._basics._get_process_set_ids_and_ranks()):
        hvd.mpi_ops._basics._remove_process_set_impl(number)


def test_no_set_is_made_where_shared_memory_serves(job):
    check_step(job, randomise(job.layer(scope="node")), unequal_batches(job), job.my_node)
    assert registered_sets() == [job.everyone]


def test_sets_are_made_where_it_cannot_and_an_equal_one_is_reused(job):
    job.forget_groups()  # or the warning might be spent
    job.set(SYNCBN_TRANSPORT="runtime")
    with process_sets(job, [2, 3]), warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*keep in step.*")
        layer, pair = randomise(job.layer(scope=2)), [0, 1] if job.rank < 2 else [2, 3]
        for seed in range(1 + pair[0]):  # the pairs need not keep in step
            check_step(job, layer, unequal_batches(job, seed=seed), pair)
        job.share()
        check_step(job, job.layer(scope="node"), unequal_batches(job), job.my_node)
        assert registered_sets() == [[0, 1], job.everyone, [1, 2, 3], [2, 3]]


@pytest.mark.sweep("transport")
def test_the_users_own_sets(job):
    with process_sets(job, [0, 2], [1, 3]) as mine:
        layer = randomise(job.layer(process_group=mine))
        assert layer.process_group is mine
        for seed in range(1 + job.rank % 2):
            check_step(job, copy.deepcopy(layer), unequal_batches(job, seed=seed), mine.ranks)


def test_patch_converts_over_the_optimizers_set(job):
    with process_sets(job, [0, 2], [1, 3]) as mine:
        layer = randomise(torch.nn.BatchNorm2d(3))
        with syncbn.patch(convert=True):
            hvd.DistributedOptimizer(torch.optim.SGD(layer.parameters(), lr=0.1), process_set=mine)
        layer.weight, layer.bias = (torch.nn.Parameter(own.detach()) for own in layer.parameters())  # without its hooks
        check_step(job, layer, unequal_batches(job), mine.ranks)


def test_running_statistics_are_merged_within_a_set(job):
    job.forget_groups()
    with process_sets(job, [0, 2], [1, 3]) as mine:
        layer = job.layer(process_group=mine)
        layer.running_mean.fill_(job.rank)
        job.api.merge_running_stats(layer, process_group=mine)
        assert layer.running_mean.tolist() == [1 + job.rank % 2] * 3


def test_a_stale_object_stands_for_its_ranks_and_not_for_its_id(job):
    job.forget_groups()
    job.set(SYNCBN_TRANSPORT="runtime")
    with process_sets(job, [0, 3], [1, 2]) as stale:
        layer = randomise(job.layer(process_group=stale))
        check_step(job, layer, unequal_batches(job), stale.ranks)
    with process_sets(job, [0, 1], [2, 3]):  # the same ids again
        assert layer.process_group is None
        with pytest.raises(ValueError, match=rf"no process set of ranks \[{stale.ranks[0]}, {stale.ranks[1]}\]"):
            layer(torch.ones(2, 3))
    with process_sets(job, [1, 2], [0, 3]):
        for module in (layer, job.layer(process_group=stale)):
            check_step(job, module, unequal_batches(job), stale.ranks)


def test_the_global_set_is_the_global_scope(job):
    layer = job.layer(process_group=hvd.global_process_set)
    assert "scope='global'" in repr(layer)
    check_step(job, layer, unequal_batches(job))


def test_handles_that_cannot_serve(job):
    with pytest.raises(TypeError, match="not a Horovod ProcessSet"):
        job.layer(process_group=[0, 1])
    with pytest.raises(ValueError, match=f"but this is rank {job.rank}"):
        job.layer(process_group=hvd.ProcessSet(set(job.everyone) - {job.rank}))(torch.ones(2, 3))
