"""Set-up, transports and the user's own groups, under torch.distributed."""

import copy
import os
import pickle
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh, init_device_mesh

from syncbn_adapters._runtimes.mesh_channel import MeshChannel
from syncbn_adapters._runtimes.torch_channel import Channel
from syncbn_adapters._sync import transport as _transport
from syncbn_adapters._sync.transports import choose, segment
from syncbn_core import SyncError, message
from syncbn_core.collective import Wait
from tests.rig.oracle import AT_LARGE_MEAN, check_step, randomise, unequal_batches

pytestmark = pytest.mark.layout("2+2")


def transport_of(layer):
    return layer._syncbn.group(torch.device("cpu")).transport.name


def runtime_gathers():
    return mock.patch.object(dist, "all_gather_single", wraps=dist.all_gather_single)


@pytest.mark.sweep("transport")
def test_the_users_own_group(job):
    groups = [dist.new_group([0, 1, 3]), dist.new_group([2])]
    mine, members = (groups[1], [2]) if job.rank == 2 else (groups[0], [0, 1, 3])
    layer = randomise(job.layer(process_group=mine))
    assert layer.process_group is mine
    if job.rank != 2:  # the rank outside takes no part, not even in set-up
        for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
            check_step(job, twin, unequal_batches(job), members)
    foreign = pickle.loads(job.share(pickle.dumps(layer))[0])
    if job.rank == 2:
        outside = job.layer(process_group=groups[0])
        assert outside.process_group is groups[0] and "not in" in job.api.describe(outside).layers[0].reason
        outside.eval()(torch.randn(2, 3))
        with pytest.raises(ValueError, match="not in the process_group"):
            outside.train()(torch.randn(2, 3))
        with pytest.raises(ValueError, match="group of ranks 0, 1, 3, but this is rank 2"):
            foreign(torch.randn(2, 3))
    layer.process_group = None
    check_step(job, layer, unequal_batches(job))


def test_a_device_mesh(job):
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("across", "within"))
    for name, group, transport in [
        ("across", job.everyone[job.rank % 2 :: 2], "torch_distributed"),
        ("within", job.my_node, "shared memory"),
    ]:
        layer = job.layer(process_group=mesh[name])
        check_step(job, layer, unequal_batches(job), group)
        assert transport_of(layer) == transport
    layer = job.layer(process_group=mesh)
    assert layer.process_group is mesh
    for twin in (layer, copy.deepcopy(layer), pickle.loads(job.share(pickle.dumps(layer))[0])):
        check_step(job, twin, unequal_batches(job))
    with runtime_gathers() as gather:
        check_step(job, layer, unequal_batches(job))
    assert gather.call_count == 2


@pytest.mark.sweep("transport")
def test_part_of_a_mesh_needs_no_new_group_and_no_other_rank(job):
    whole = DeviceMesh("cpu", [[[3, 2], [0, 1]]], mesh_dim_names=("replicate", "shard", "tp"))
    members = [0, 3] if job.rank in (0, 3) else [1, 2]
    with mock.patch.object(dist, "new_group") as new_group:
        layer = randomise(job.layer(process_group=whole["replicate", "shard"]))
        stored = job.share(pickle.dumps(layer))[members[0]]
        if job.rank in (0, 3):
            for twin in (layer, copy.deepcopy(layer), pickle.loads(stored)):
                check_step(job, twin, unequal_batches(job), members)
    assert not new_group.called


def test_a_rank_outside_a_mesh_cannot_train_and_a_stored_mesh_is_found_by_its_groups(job):
    mesh = DeviceMesh("cpu", [[2], [0], [1]])
    if job.rank == 3:
        outside = job.layer(process_group=mesh)
        with pytest.raises(ValueError, match="rank 3 is not in the process_group"):
            outside(torch.randn(2, 3))
        return
    layer = randomise(job.layer(process_group=mesh))
    del layer._runtime.world().users_groups[layer._syncbn.request.given]  # as in a job that only loads the layer
    check_step(job, layer, unequal_batches(job), [0, 1, 2])


@pytest.mark.parametrize("grid", [[[0, 1], [2, 3]], [[3, 0], [1, 2]]])
def test_gathering_along_each_dimension_gives_rows_in_rank_order(job, grid):
    # With four ranks, a mesh that is wide in two dimensions is the whole job, and a layer would not take this way.
    groups, cpu = DeviceMesh("cpu", grid).get_all_groups(), torch.device("cpu")
    wait = Wait("the test", job.rank, job.everyone, 20)
    channel = MeshChannel([Channel(group, cpu) for group in reversed(groups)], job.rank, wait)
    rows = torch.arange(12.0).reshape(4, 3) ** 2
    assert channel.allgather(rows[job.rank].numpy(), wait).tolist() == rows.tolist()
    assert channel.carries(rows, lambda: wait)
    assert torch.equal(channel.allgather_on_device(rows[job.rank], wait), rows)
    assert channel.can_sum(rows.numpy(), lambda: wait)
    assert channel.allreduce(rows[job.rank].double().numpy(), wait).tolist() == rows.sum(0).tolist()


def test_after_set_up_node_scope_uses_no_runtime_and_global_scope_only_on_first_ranks(job):
    for scope, group, expected in [("node", job.my_node, 0), ("global", job.everyone, 2 * (job.rank in (0, 2)))]:
        check_step(job, job.layer(scope=scope), unequal_batches(job), group)
        with runtime_gathers() as gather, mock.patch.object(dist, "new_group") as new_group:
            check_step(job, job.layer(scope=scope), unequal_batches(job), group)
        assert gather.call_count == expected and not new_group.called


def test_on_the_runtime_too_nodes_need_not_keep_in_step(job):
    job.set(SYNCBN_TRANSPORT="runtime")
    layer = job.layer(scope="node")
    for seed in range(1 + 3 * job.nodes[job.rank]):
        check_step(job, layer, unequal_batches(job, seed=seed), job.my_node)
    assert transport_of(layer) == "torch_distributed"


@pytest.mark.parametrize(("broken", "rank"), [("SharedMemory", 1), ("create_segment", 0)])
def test_one_rank_without_shared_memory_takes_its_group_to_the_runtime(job, broken, rank):
    job.forget_groups()
    layer = job.layer(scope="node")
    with warnings.catch_warnings(record=True) as caught, pytest.MonkeyPatch.context() as patch:
        warnings.simplefilter("always")
        if job.rank == rank:
            patch.setattr(
                choose if broken == "SharedMemory" else segment,
                broken,
                mock.Mock(side_effect=OSError(28, "No space left on device")),
            )
        check_step(job, layer, unequal_batches(job), job.my_node)
    assert transport_of(layer) == ("torch_distributed" if job.rank < 2 else "shared memory")
    said = [str(warning.message) for warning in caught]
    assert [f"rank {rank} cannot use shared memory" in text for text in said] == [True] * (job.rank == 0)


def test_the_segment_has_no_name_once_all_have_attached(job):
    job.forget_groups()
    job.set(SYNCBN_NODE="one node")
    with mock.patch.object(choose, "SharedMemory", wraps=choose.SharedMemory) as attach:
        check_step(job, job.layer(), unequal_batches(job))
    assert not os.path.exists(f"/dev/shm/{attach.call_args.args[0]}")


@pytest.mark.parametrize("has_allreduce", [True, False])
def test_a_large_group_takes_an_allreduce_each_way_if_there_is_one(job, has_allreduce):
    job.set(SYNCBN_NODE=str(job.rank))
    layer = randomise(job.layer(process_group=dist.new_group()))
    refusal = None if has_allreduce else RuntimeError("Backend does not support allreduce")
    with (
        mock.patch.object(_transport, "ALLREDUCE_ABOVE", 3),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce, side_effect=refusal) as all_reduce,
    ):
        check_step(job, layer, unequal_batches(job))
        all_reduce.reset_mock()
        with runtime_gathers() as gather:
            check_step(job, layer, unequal_batches(job, mean=1e4), tolerance=AT_LARGE_MEAN)
            check_step(job, layer, unequal_batches(job))
        assert (all_reduce.call_count, gather.call_count) == ((4, 0) if has_allreduce else (0, 4))
        assert transport_of(layer) == "torch_distributed" + " (allreduce)" * has_allreduce
        check_step(job, small := job.layer(scope=2), unequal_batches(job), job.my_node)
        assert transport_of(small) == "torch_distributed"


def test_an_error_of_the_runtime_gains_the_layers_name_and_keeps_its_type(job):
    job.set(SYNCBN_TRANSPORT="runtime")
    layer = job.layer(name="bn")
    check_step(job, layer, unequal_batches(job))
    with (
        mock.patch.object(dist, "all_gather_single", side_effect=dist.DistBackendError("link down")),
        pytest.raises(dist.DistBackendError, match=rf"in layer 'bn' \(forward\) on rank {job.rank}: link down"),
    ):
        layer(torch.randn(2, 3))


@pytest.mark.layout("2")
def test_different_widths_on_shared_memory(job):
    width = (3, 100_000)[job.rank]
    with pytest.raises(SyncError, match=r"'bn3' \(forward\) with 3 channels on rank 0 met layer 'bn100000'"):
        job.layer(width, name=f"bn{width}")(torch.randn(2, width))
    check_step(job, job.layer(), unequal_batches(job))


class Normalising(torch.utils.data.Dataset):
    def __init__(self, layer):
        self.layer = layer

    def __len__(self):
        return 2

    def __getitem__(self, index):
        return self.layer(torch.randn(2, 3)).detach()


@pytest.mark.layout("2")
def test_forked_data_loader_workers_do_no_harm(job):
    layer = job.layer()
    check_step(job, layer, unequal_batches(job))
    loader = torch.utils.data.DataLoader(Normalising(layer), num_workers=1, multiprocessing_context="fork")
    batches = iter(loader)
    for _ in range(2):
        with pytest.raises(SyncError, match="forked process"):
            next(batches)
    assert not list(batches)  # which ends its worker; the garbage collector would wait 5 s for it
    layer.eval()
    assert len(list(loader)) == 2
    check_step(job, layer.train(), unequal_batches(job))


@pytest.mark.disposable
def test_a_restarted_job_is_set_up_afresh(job):
    layer = job.layer(scope="node")
    for attempt in range(3):
        _kept = dist.distributed_c10d._get_default_store() if attempt == 2 else None  # so that nothing is freed
        dist.destroy_process_group()
        assert layer._runtime.world() is None
        store = f"file://{os.getcwd()}/store{attempt}"
        dist.init_process_group("gloo", init_method=store, rank=job.rank, world_size=job.size)
        for twin in (layer, copy.deepcopy(layer)):
            check_step(job, twin, unequal_batches(job), job.my_node)


def test_a_model_with_torchs_layer_and_a_plain_one_has_one_scope(job):
    for layer in job.api.convert(torch.nn.Sequential(torch.nn.SyncBatchNorm(3), torch.nn.BatchNorm2d(3))):
        check_step(job, randomise(layer), unequal_batches(job))


@pytest.mark.layout("2")
def test_a_layer_of_format_1_finds_a_group_by_its_ranks(job):
    state = randomise(job.layer(process_group=dist.new_group([0, 1]))).__getstate__()
    del state["_syncbn"]["group_name"]
    state["_syncbn"]["format"] = 1
    layer = job.layer()
    layer.__setstate__(state)
    assert layer.process_group is not dist.group.WORLD
    check_step(job, layer, unequal_batches(job))


@pytest.mark.layout("2")
def test_the_names_of_past_allgathers_are_not_kept(job):
    before = len(message._full_names)
    for step in range(1000):
        job.api.allgather(torch.ones(1), scope="global", name=f"step{step}")
    assert len(message._full_names) < before + 300
