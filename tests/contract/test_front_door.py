"""`import syncbn` follows the runtime that is running."""

import pickle

import pytest
from torch import nn

import syncbn
from syncbn_adapters import plugin
from syncbn_adapters._torch.api import Api
from syncbn_core import SyncError
from tests.rig.oracle import assert_unchanged, check_step, randomise, snapshot, unequal_batches


def test_it_has_the_adapters_names_and_default_scope(job):
    assert set(syncbn.__all__) == {*vars(Api(job.api.SyncBatchNorm)), "patch", "unpatch"} == set(dir(syncbn))
    model = syncbn.convert(nn.Sequential(randomise(nn.BatchNorm2d(3)))).to(job.device)
    by_node = job.api.SyncBatchNorm._runtime.default_scope == "auto" and len(set(job.nodes)) < job.size
    check_step(job, model[0], unequal_batches(job), job.my_node if by_node else None)
    layer = pickle.loads(pickle.dumps(syncbn.SyncBatchNorm(3, scope="global"))).to(job.device)
    check_step(job, randomise(layer), unequal_batches(job))


def test_two_runtimes_are_an_error_that_names_the_imports(job):
    layer, second = syncbn.SyncBatchNorm(3), plugin.Job(0, 1, lambda message: [message])
    before = snapshot(layer)
    plugin.adapter("second", lambda: second)
    job.cleanups.callback(plugin.adapter, "second", lambda: None)
    with pytest.raises(SyncError, match=r"and plugin 'second' are initialised\. Take its names from one adapter"):
        layer(unequal_batches(job)[job.rank].x)
    assert_unchanged(layer, before)
