"""Copies and pickles of a plugin's layers."""

import copy
import inspect
import io
import pickle
import re

import pytest
import torch
from torch import nn

from syncbn_adapters import plugin, torch_distributed
from tests.plugin.threads import on_threads
from tests.rig.oracle import ALONE, check_step, randomise, unequal_batches


class OwnForward(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x)


def test_an_adapters_functions_can_be_sent_to_a_spawned_rank():
    for name in torch_distributed.__all__:
        assert pickle.loads(pickle.dumps(getattr(torch_distributed, name))).__name__ == name
    assert list(inspect.signature(torch_distributed.allgather).parameters) == ["tensor", "scope", "name"]


def through_torch_save(layer):
    stored = io.BytesIO()
    torch.save(layer, stored)
    return torch.load(io.BytesIO(stored.getvalue()), weights_only=False)


KINDS = {
    "built": lambda api: api.SyncBatchNorm(3, scope="global"),
    "converted": lambda api: api.convert(nn.BatchNorm2d(3), scope="global"),
    "subclass": lambda api: api.convert(OwnForward(3), scope="global"),
    "torch's": lambda api: api.convert(nn.SyncBatchNorm(3)),
    "another adapter's": lambda api: api.convert(torch_distributed.SyncBatchNorm(3, scope="global")),
}
every_kind = pytest.mark.parametrize("kind", KINDS)


@every_kind
def test_a_copy_keeps_its_class_and_its_group(kind):
    def train(job):
        layer = randomise(KINDS[kind](job.api))
        check_step(job, layer, unequal_batches(job))
        for twin in (copy.deepcopy(layer), pickle.loads(pickle.dumps(layer)), through_torch_save(layer)):
            assert type(twin) is type(layer) and torch.equal(twin.running_var, layer.running_var)
            check_step(job, twin, unequal_batches(job, seed=1))

    on_threads(train)


@every_kind
@pytest.mark.parametrize("protocol", [2, pickle.HIGHEST_PROTOCOL])
def test_a_pickle_names_its_plugin_and_needs_it(monkeypatch, kind, protocol):
    stored = pickle.dumps(randomise(KINDS[kind](plugin.adapter("stored", lambda: None))), protocol)
    assert set(re.findall(rb"syncbn_\w+\.\w+", stored)) == {b"syncbn_adapters.plugin"}
    assert b"SyncBatchNorm[stored]" in stored  # files hold this spelling, so it must not change

    monkeypatch.setattr(plugin, "_adapters", {})  # as in a new process
    with pytest.raises(RuntimeError, match=r"plugin 'stored'.*adapter\('stored', current_job\) before loading"):
        pickle.loads(stored)
    syncbn = plugin.adapter("stored", lambda: None)
    layer = pickle.loads(stored)
    assert isinstance(layer, syncbn.SyncBatchNorm)
    check_step(ALONE, layer, unequal_batches(ALONE))


@pytest.mark.parametrize("name", ["my.runtime", "two\nlines", "[é] 100%2E"])
def test_any_name_survives_a_pickle(name):
    layer = plugin.adapter(name, lambda: None).SyncBatchNorm(3)
    assert type(through_torch_save(layer)) is type(pickle.loads(pickle.dumps(layer))) is type(layer)


def test_a_reverted_model_needs_no_plugin():
    syncbn = plugin.adapter("reverted", lambda: None)
    assert b"syncbn" not in pickle.dumps(syncbn.revert(KINDS["converted"](syncbn)))
