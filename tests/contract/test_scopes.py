"""Which ranks pool their batches: arguments, flags, nodes, and the public collectives."""

import copy
import io
import itertools
import warnings
from unittest import mock

import pytest
import torch

from syncbn_core import SyncError
from tests.rig.oracle import TOLERANCE, assert_close, check_step, exact, make_batch, randomise, unequal_batches

pytestmark = pytest.mark.sweep("transport")


def block_of(job, size):
    first = job.rank // size * size
    return list(range(first, first + size))


def test_scope_arguments_win_over_the_flag(job):
    job.set(BYTEPS_SYNC_BN_GLOBAL="1")
    for scope, group in [("node", job.my_node), ("global", job.everyone), (0, job.everyone), (2, block_of(job, 2))]:
        check_step(job, randomise(job.layer(scope=scope)), unequal_batches(job), group)


@pytest.mark.parametrize(("value", "is_global"), [("1", True), (" Yes ", True), ("off", False), ("0", False)])
def test_the_global_flag(job, value, is_global):
    job.set(BYTEPS_SYNC_BN_GLOBAL=value)
    check_step(job, job.layer(scope=None), unequal_batches(job), job.everyone if is_global else job.my_node)


@pytest.mark.sweep()
@pytest.mark.parametrize("one_rank_a_node", [False, True])
def test_with_nothing_chosen_it_does_what_the_layer_that_it_replaces_does(job, one_rank_a_node):
    job.forget_groups()
    if one_rank_a_node:
        job.set(SYNCBN_NODE=f"pod {job.rank}")
    group = job.my_node if job.driver.ADAPTER.endswith("byteps") and not one_rank_a_node else job.everyone
    plain = [torch.nn.BatchNorm2d(3).to(job.device) for _ in range(2)]
    layers = job.layer(scope=None), job.api.convert(plain[0]), job.api.SyncBatchNorm.convert_sync_batchnorm(plain[1])
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*scope")
        for layer in layers:
            check_step(job, randomise(layer), unequal_batches(job), group)


@pytest.mark.sweep()
def test_a_misspelt_variable_is_reported(job):
    job.forget_groups()
    job.set(SYNCBN_SCOP="node")
    with pytest.warns(UserWarning, match="ignores the variable SYNCBN_SCOP, .* mean SYNCBN_SCOPE"):
        check_step(job, job.layer(), unequal_batches(job))


@pytest.mark.sweep()
@pytest.mark.parametrize("value", ["node", "global", "2"])
def test_the_scope_variable_serves_layers_without_a_scope(job, value):
    job.set(SYNCBN_SCOPE=value)
    group = {"node": job.my_node, "global": job.everyone, "2": block_of(job, 2)}[value]
    check_step(job, randomise(job.layer(scope=None)), unequal_batches(job), group)
    check_step(job, randomise(job.layer(scope=1)), unequal_batches(job), [job.rank])


@pytest.mark.sweep()
def test_a_scope_variable_that_does_not_divide_the_job(job):
    job.set(SYNCBN_SCOPE="3")
    with pytest.raises(ValueError, match=f"SYNCBN_SCOPE=3 does not divide the job's {job.size} ranks"):
        job.layer(scope=None)(torch.ones(2, 3, device=job.device))


@pytest.mark.sweep()
def test_ranks_that_disagree_on_the_scope_variable_with_the_longest_notes(job):
    job.set(SYNCBN_SCOPE="999999999" if job.rank == 1 else "", SYNCBN_NODE="n" * 198)
    job.set(SYNCBN_TIMEOUT="1234567", SYNCBN_TRANSPORT="runtime", SYNCBN_KERNELS="portable")
    with (
        mock.patch.object(job.api.SyncBatchNorm._runtime.world(), "node_hint", lambda: '"' * 100),
        pytest.raises(SyncError, match=r"disagree on SYNCBN_SCOPE: it is unset on .* but 999999999 on rank 1"),
    ):
        job.layer(scope=None)(torch.ones(2, 3, device=job.device))


def test_the_skip_flag_wins_over_any_scope(job):
    job.set(BYTEPS_SKIP_SYNC_BN="true")
    with job.traffic() as sent:
        check_step(job, job.layer(), unequal_batches(job), [job.rank])
    assert not sent


@pytest.mark.parametrize("names", ["abab", "abbb", "aaaa"])
def test_named_nodes_may_be_unequal_and_interleaved(job, names):
    job.set(SYNCBN_NODE=f"{names} {names[job.rank]}")
    group = [rank for rank in job.everyone if names[rank] == names[job.rank]]
    check_step(job, randomise(job.layer(scope="node")), unequal_batches(job), group)


@pytest.mark.sweep()
def test_nodes_need_not_keep_in_step(job):
    layer = randomise(job.layer(scope="node"))
    for seed in range(1 + 3 * job.nodes[job.rank]):
        check_step(job, layer, unequal_batches(job, seed=seed), job.my_node)
    job.share()


def test_a_copy_or_pickle_works_in_the_same_group(job):
    layer = randomise(job.layer(scope=2, name="bn"))
    check_step(job, layer, unequal_batches(job), block_of(job, 2))
    stored = io.BytesIO()
    torch.save(layer, stored)
    stored.seek(0)
    for twin in (copy.deepcopy(layer), torch.load(stored, weights_only=False)):
        check_step(job, twin, unequal_batches(job, seed=1), block_of(job, 2))


@pytest.mark.parametrize("scope", ["global", "node"])
def test_allgather_is_exact_for_any_dtype_and_size(job, scope):
    def tensors(rank):
        values = make_batch(rank, (3, 4), torch.float64).x
        values[0, :3] = torch.tensor([-0.0, float("inf"), -float("inf")])
        yield from (values, values.bfloat16().t(), values > 0, values[1, 1], values[:0], torch.tensor([2**62 + rank]))
        yield from (torch.arange(7, dtype=torch.int8) - rank, torch.arange(100_001.0) + rank)

    group = job.everyone if scope == "global" else job.my_node
    for mine, *theirs in zip(tensors(job.rank), *map(tensors, group)):
        gathered = job.api.allgather(mine.to(job.device), scope=scope, name="values")
        assert gathered.dtype == mine.dtype and gathered.device.type == job.device.type
        assert torch.equal(gathered.cpu(), torch.stack(theirs))
        assert torch.equal(gathered.cpu().double().signbit(), torch.stack(theirs).double().signbit())


def test_merge_running_stats_includes_the_spread_of_the_means(job):
    half = job.size // 2
    layer = job.layer(momentum=1.0, scope=half)
    model = torch.nn.Sequential(layer, job.layer(track_running_stats=False, scope=half))
    model(make_batch(job.rank, (8, 3), mean=10.0 * (job.rank // half)).x.to(job.device))
    means, variances = map(torch.stack, zip(*job.share((exact(layer.running_mean), exact(layer.running_var)))))

    job.api.merge_running_stats(model)

    assert_close(layer.running_mean, means.mean(0), TOLERANCE[torch.float32])
    assert_close(layer.running_var, variances.mean(0) + means.var(0, unbiased=False), TOLERANCE[torch.float32])
    assert layer.running_var.min() > 20
    merged = exact(layer.running_var)
    job.api.merge_running_stats(model)
    assert all(torch.equal(again, merged) for again in job.share(exact(layer.running_var)))


@pytest.mark.sweep()
@pytest.mark.parametrize(("scope", "flag"), [(None, "0"), ("node", "")])
def test_node_scope_on_nodes_of_one_rank_is_reported_once(job, scope, flag):
    job.set(SYNCBN_NODE=f"pod {job.rank}", BYTEPS_SYNC_BN_GLOBAL=flag)
    job.forget_groups()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            check_step(job, job.layer(scope=scope), unequal_batches(job), [job.rank])
    [said] = itertools.chain(*job.share([str(w.message) for w in caught if "synchronise" in str(w.message)]))
    assert "nothing is synchronised" in said and "BYTEPS_SYNC_BN_GLOBAL=1" in said


@pytest.mark.sweep()
def test_a_fault_that_was_found_late_stops_the_public_collectives(job):
    job.forget_groups()  # the fault ends its group
    layer = job.layer(scope=2)
    check_step(job, layer, unequal_batches(job), block_of(job, 2))
    layer._syncbn.group(job.device).note_late_fault(SyncError("layer 'a' met layer 'b'"))
    with pytest.raises(SyncError, match="layer 'a' met layer 'b'"):
        job.api.allgather(torch.ones(1, device=job.device), scope=2)
    with pytest.raises(SyncError, match="layer 'a' met layer 'b'"):
        job.api.merge_running_stats(layer)
