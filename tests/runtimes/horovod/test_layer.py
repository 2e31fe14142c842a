"""Moving over from Horovod's own layer, and what only Horovod offers."""

import copy
import pickle
from unittest import mock

import horovod.torch as hvd
import pytest
import torch
from torch import nn

from tests.rig.oracle import assert_unchanged, check_step, randomise, snapshot, unequal_batches

pytestmark = pytest.mark.layout("2+2")


class WithOwnForward(hvd.SyncBatchNorm):
    def forward(self, input):
        return super().forward(input).relu()


@pytest.mark.parametrize("cls", [hvd.SyncBatchNorm, WithOwnForward])
def test_convert_keeps_the_global_scope_and_revert_restores_the_class(job, cls):
    job.set(BYTEPS_SYNC_BN_GLOBAL="0")
    layer = randomise(cls(3, momentum=0.3))
    weight, attributes = layer.weight, set(vars(layer))
    model = job.api.convert(nn.Sequential(layer))
    assert model[0] is layer and isinstance(layer, job.api.SyncBatchNorm)
    for twin in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        check_step(job, twin, unequal_batches(job), job.everyone, relu=cls is WithOwnForward)

    trained = snapshot(layer)
    job.api.revert(model)
    assert type(layer) is cls and layer.weight is weight and set(vars(layer)) == attributes
    assert_unchanged(layer, trained)
    with pytest.raises(ValueError, match="expected input tensor to be on GPU"):  # Horovod's own forward again
        layer(torch.ones(2, 3))


def test_convert_gives_horovods_layer_another_scope_when_told(job):
    layer = job.api.convert(randomise(hvd.SyncBatchNorm(3)), scope="node")
    check_step(job, layer, unequal_batches(job), job.my_node)


@pytest.mark.layout("3+1 summed")
@pytest.mark.parametrize(("dtype", "allreduces"), [(torch.float32, 2), (torch.float64, 3)], ids=str)
def test_a_large_group_takes_allreduces(job, dtype, allreduces):
    layer = randomise(job.layer(dtype=dtype))
    with mock.patch.object(hvd.mpi_ops, "_allreduce_async", wraps=hvd.mpi_ops._allreduce_async) as spy:
        check_step(job, layer, unequal_batches(job, dtype=dtype))
    assert spy.call_count == allreduces
