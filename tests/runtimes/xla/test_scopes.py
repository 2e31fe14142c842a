"""Which replicas pool their batches, and the public collectives."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn

from syncbn_adapters import torch_distributed, xla
from tests.rig.gather import check_gathered_gradient
from tests.rig.oracle import TOLERANCE, assert_close, check_step, exact, make_batch, randomise


def batches(replica):
    return [make_batch(rank, (2 + rank % 2, 3, 4, 5)) for rank in replica.everyone]


def pair_of(replica):
    return [replica.rank // 2 * 2, replica.rank // 2 * 2 + 1]


def test_the_public_names_are_those_of_every_torch_adapter():
    assert xla.__all__ == torch_distributed.__all__


def test_groups_of_two_in_a_layer_and_its_copies(replica):
    layer = randomise(replica.layer(scope=2, name="bn"))
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        check_step(replica, twin, batches(replica), pair_of(replica))


def test_one_host_is_one_node(replica):
    check_step(replica, replica.layer(scope="node"), batches(replica))


@pytest.mark.filterwarnings("ignore:xla has no channel")
@pytest.mark.parametrize("names", ["aabb", "abab", "abbb"])
def test_nodes_may_be_interleaved_or_unequal(replica, names):
    layer = randomise(replica.layer(scope="node", variables={"SYNCBN_NODE": f"{names} {names[replica.rank]}"}))
    group = [rank for rank in replica.everyone if names[rank] == names[replica.rank]]
    check_step(replica, layer, batches(replica), group)


@pytest.mark.parametrize("flag", ["1", "0", ""])
def test_the_global_flag(replica, flag):
    variables = {"BYTEPS_SYNC_BN_GLOBAL": flag, "SYNCBN_NODE": f"pair {replica.rank // 2}"}
    layer = replica.layer(scope=None, variables=variables)
    check_step(replica, layer, batches(replica), pair_of(replica) if flag == "0" else replica.everyone)


def test_the_skip_flag(replica):
    layer = replica.layer(variables={"BYTEPS_SKIP_SYNC_BN": "1"})
    check_step(replica, layer, batches(replica), [replica.rank])


def test_unsynced_holds_for_its_own_replica_only(replica):
    layer = randomise(replica.layer(scope=2))
    check_step(replica, layer, batches(replica), pair_of(replica))
    alone = replica.rank < 2
    with xla.unsynced() if alone else contextlib.nullcontext():
        replica.share()
        check_step(replica, layer, batches(replica), [replica.rank] if alone else pair_of(replica))


def test_allgather_carries_a_gradient(replica):
    check_gathered_gradient(replica, (3, 5), torch.float32, call=xla.allgather)
    check_gathered_gradient(replica, (2,), torch.float32, pair_of(replica), xla.allgather, scope=2)


@pytest.mark.parametrize("scope", ["global", 2])
def test_allgather_takes_any_dtype_and_shape(replica, scope):
    def tensors(rank):
        values = make_batch(rank, (3, 4)).x
        values[0, 0] = float("inf")  # which must not spoil the collectives after it
        return [values, values.bfloat16().t(), values > 0, values[1, 1], values[:0], torch.tensor([2**62 + rank])]

    gathered = [xla.allgather(tensor.to(replica.device), scope=scope) for tensor in tensors(replica.rank)]
    replica.end_step()
    group = replica.everyone if scope == "global" else pair_of(replica)
    for result, *parts in zip(gathered, *map(tensors, group)):
        assert result.device == replica.device and result.dtype == parts[0].dtype
        assert torch.equal(result.cpu(), torch.stack(parts))


def test_merge_running_stats(replica):
    layer = replica.layer(momentum=1.0, scope=2)
    layer(make_batch(replica.rank, (8, 3), mean=10.0 * (replica.rank // 2)).x.to(replica.device))
    replica.end_step()
    means, variances = map(torch.stack, zip(*replica.share((exact(layer.running_mean), exact(layer.running_var)))))

    xla.merge_running_stats(nn.Sequential(layer))

    assert layer.running_mean.device == replica.device
    assert_close(layer.running_mean, means.mean(0), TOLERANCE[torch.float32])
    assert_close(layer.running_var, variances.mean(0) + means.var(0, unbiased=False), TOLERANCE[torch.float32])
