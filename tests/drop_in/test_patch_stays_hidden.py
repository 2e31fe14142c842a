"""What a script may do to torch's classes and to its own layers works under `patch` as it does without."""

import io
import pickle
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn

import syncbn
from syncbn_adapters._torch.layer.module import SyncBatchNorm as Ours
from tests.rig.oracle import assert_close, assert_unchanged, check_step, randomise, snapshot, unequal_batches

pytestmark = pytest.mark.layout("2")


def run_python(code):
    subprocess.run([sys.executable, "-Werror::UserWarning", "-c", code], check=True, timeout=120)


def test_a_script_may_put_its_own_class_in_the_place_of_torchs():
    run_python("""
import syncbn, torch
from torch import nn
syncbn.patch()
class Mine(nn.BatchNorm2d):
    pass
nn.BatchNorm2d = Mine
model = nn.SyncBatchNorm.convert_sync_batchnorm(nn.Sequential(nn.BatchNorm1d(3), nn.BatchNorm2d(3)))
from syncbn_adapters.torch_distributed import SyncBatchNorm
assert all(isinstance(layer, SyncBatchNorm) for layer in model) and not isinstance(model[0], Mine)
""")


def test_a_forward_that_the_script_assigns_runs(job):
    with syncbn.patch():
        earlier, original = randomise(nn.SyncBatchNorm(3)), nn.SyncBatchNorm.forward
        with mock.patch.object(nn.SyncBatchNorm, "forward", lambda layer, x: original(layer, x).tanh()):
            for layer in earlier, randomise(nn.SyncBatchNorm(3)):
                check_step(job, layer, unequal_batches(job), activation=nn.Tanh())
                assert syncbn.describe(layer).layers[0].synchronised
        with mock.patch.object(nn.SyncBatchNorm, "forward", lambda layer, x: x + 1):
            assert earlier(torch.ones(2, 3)).eq(2).all()
            assert "has replaced SyncBatchNorm.forward" in syncbn.describe(earlier).layers[0].reason
        check_step(job, earlier, unequal_batches(job))
        assert syncbn.describe(earlier).layers[0].synchronised


class RestoresItself(nn.SyncBatchNorm):
    def __setstate__(self, state):
        vars(self).update(state)


def test_a_subclass_that_unpickles_itself_is_taken_over(job):
    stored = pickle.dumps(randomise(RestoresItself(3)))
    with syncbn.patch():
        check_step(job, pickle.loads(stored), unequal_batches(job))


def test_a_rank_outside_the_group_may_convert_and_evaluate(job):
    group, x = dist.new_group([0]), torch.randn(4, 3)
    with syncbn.patch():
        layer = nn.SyncBatchNorm.convert_sync_batchnorm(randomise(nn.BatchNorm1d(3)), group)
    assert_close(layer.eval()(x), randomise(nn.BatchNorm1d(3)).eval()(x), 1e-6)
    if job.rank == 1:
        before = snapshot(layer)
        with pytest.raises(ValueError, match="rank 1 is not in the process_group"):
            layer.train()(x)
        assert_unchanged(layer, before)


def test_a_whole_model_loads_with_weights_only():
    file, x = io.BytesIO(), torch.randn(4, 3)
    with syncbn.patch(fuse=True):
        model = nn.Sequential(randomise(nn.SyncBatchNorm(3)))
        model(x)
        torch.save(model, file)
    assert isinstance(model[0], Ours) and model[0].__class__ is type(model[0])
    with torch.serialization.safe_globals([nn.Sequential, nn.SyncBatchNorm]):
        loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    assert type(loaded[0]) is nn.SyncBatchNorm
    assert_close(loaded.eval()(x), model.eval()(x), 1e-6)


def test_a_registry_of_subclasses_sees_only_the_scripts():
    registered = []
    with syncbn.patch():

        class Registering(nn.SyncBatchNorm):
            def __init_subclass__(cls, *, key):
                super().__init_subclass__()
                registered.append(key)

        class Mine(Registering, key="mine"):
            pass

        assert isinstance(Mine(3), Ours) and registered == ["mine"]


def test_a_layer_whose_class_the_script_has_set_back_pickles():
    x = torch.randn(4, 3, 2, 2)
    with syncbn.patch():
        layer = randomise(nn.SyncBatchNorm(3))
        layer(x)
        layer.__class__ = nn.BatchNorm2d
        stored = pickle.dumps(layer)
    assert b"syncbn_" not in stored
    assert_close(pickle.loads(stored)(x), layer(x), 0)


def test_ddp_is_torchs_again_once_nothing_needs_ours():
    run_python("""
import gc, syncbn, torch
from torch.nn.parallel import DistributedDataParallel as DDP
def changed():
    gc.collect()
    return [name for name, method in vars(DDP).items() if before.get(name) is not method]
before = dict(vars(DDP))
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
with syncbn.patch():
    layers = [torch.nn.SyncBatchNorm(3), torch.nn.SyncBatchNorm(3)]
with syncbn.timings():
    DDP(layers[0])(torch.randn(2, 3))
assert changed() == ["_passing_sync_batchnorm_handle"], changed()
syncbn.revert(layers[1])
del layers[0]
assert changed() == [], changed()
""")
