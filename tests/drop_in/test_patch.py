"""`syncbn.patch()` on torch's layer. tests/install runs whole scripts, and tests/runtimes the other layers."""

import copy
import io
import pickle
import subprocess
import sys

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn import SyncBatchNorm as BoundEarly
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils import parametrize

import syncbn
from syncbn_adapters._torch.layer.module import SyncBatchNorm as Ours
from tests.drop_in.models import Block, CallsSuper, ExtendsTorchSync
from tests.rig.oracle import assert_close, check_step, randomise, unequal_batches

pytestmark = pytest.mark.layout("2")


class OwnInit(nn.SyncBatchNorm):
    def __init__(self, width):
        super().__init__(width, eps=1e-3)
        self.extra = nn.Identity()


class CallsSuperOfSync(nn.SyncBatchNorm):
    def forward(self, x):
        self._check_non_zero_input_channels(x)
        return super().forward(x)

    def another_way_in(self, x):
        return super().forward(x)


class NamesItsBase(nn.SyncBatchNorm):
    def __init__(self, width):
        nn.SyncBatchNorm.__init__(self, width)

    def forward(self, x):
        return nn.SyncBatchNorm.forward(self, x)


CLASSES = [BoundEarly, OwnInit, CallsSuperOfSync, NamesItsBase]


def stored(model):
    file = io.BytesIO()
    torch.save(model, file)
    return file.getvalue()


def load(data):
    return torch.load(io.BytesIO(data), weights_only=False)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("cls", CLASSES)
def test_layers_and_their_copies_are_ours_and_pass_for_torchs(job, cls):
    with syncbn.patch():
        built = cls(3)
        layers = [built, load(stored(built)), *([] if cls is NamesItsBase else [type(built)(3)])]
        for layer in layers:
            check_step(job, randomise(layer), unequal_batches(job))
    for layer in [*layers, copy.deepcopy(built), copy.copy(built)]:
        assert isinstance(layer, cls) and isinstance(layer, Ours) and not isinstance(layer, nn.BatchNorm2d)
        assert type(layer).__name__ == cls.__name__ and layer.process_group is None
        replica = DistributedDataParallel(layer)
        if cls is not NamesItsBase:  # which now names torch's forward again
            check_step(job, layer, unequal_batches(job), call=replica)
    with pytest.raises(ValueError, match="only work with GPU modules"):
        DistributedDataParallel(cls(3))


def test_a_method_beside_forward_synchronises_too(job):
    with syncbn.patch():
        patched = CallsSuperOfSync(3)
        check_step(job, patched, unequal_batches(job), call=lambda x: nn.SyncBatchNorm.forward(patched, x))
    for layer in (patched, job.api.convert(CallsSuperOfSync(3))):
        check_step(job, randomise(layer), unequal_batches(job), call=layer.another_way_in)


def test_such_a_method_synchronises_within_another_layers_forward(job):
    class Parent(nn.BatchNorm2d):
        def forward(self, x):
            super().forward(x.detach())
            return self.child.another_way_in(x)

    parent = Parent(3)
    parent.child = randomise(CallsSuperOfSync(3))
    check_step(job, job.api.convert(parent).child, unequal_batches(job), call=parent)


@pytest.mark.compiles
def test_subclasses_compile_whole(job):
    with syncbn.patch():
        for cls in CLASSES:
            layer = randomise(cls(3))
            method = getattr(layer, "another_way_in", layer)
            check_step(
                job, layer, unequal_batches(job), call=torch.compile(method, backend="aot_eager", fullgraph=True)
            )


def test_the_converter_gives_torchs_class_but_keeps_a_forward_of_ones_own(job):
    model = nn.Sequential(
        nn.BatchNorm1d(3), nn.BatchNorm3d(3), CallsSuper(3), ExtendsTorchSync(3), nn.LazyBatchNorm2d()
    )
    with syncbn.patch():
        assert not isinstance(nn.BatchNorm2d(3), Ours)
        assert nn.SyncBatchNorm.convert_sync_batchnorm(model) is model
    assert [isinstance(layer, nn.SyncBatchNorm) for layer in model] == [True, True, False, True, False]
    assert [layer.name for layer in syncbn.describe(model).layers if layer.synchronised] == list("01234")
    for layer in model[:2]:
        check_step(job, randomise(layer), unequal_batches(job))
    check_step(job, model[2], unequal_batches(job), activation=nn.Tanh(), call=lambda x: model[2](x, gain=1))
    check_step(job, model[3], unequal_batches(job), activation=nn.Tanh())


@pytest.mark.layout("2+2")
def test_each_layer_has_the_group_that_it_had(job):
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    group, pair = pairs[job.rank % 2], [job.rank % 2, job.rank % 2 + 2]
    with syncbn.patch():
        built = nn.SyncBatchNorm(3, process_group=group)
        converted = nn.SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm2d(3), group)
        reset = nn.SyncBatchNorm.convert_sync_batchnorm(nn.SyncBatchNorm(3, process_group=group))
        whole = nn.SyncBatchNorm(3)
        job.set(SYNCBN_SCOPE="node")
        told = nn.SyncBatchNorm(3)
    assert built.process_group is group
    for layer, ranks in [(built, pair), (load(stored(built)), pair), (converted, pair), (reset, None), (whole, None)]:
        check_step(job, randomise(layer), unequal_batches(job), ranks)
    check_step(job, told, unequal_batches(job), job.my_node)


def test_a_pickled_model_opens_without_syncbn_and_whole_with_it(tmp_path):
    x = torch.randn(2, 3, 4, 4)
    with syncbn.patch(fuse=True):
        model = nn.SyncBatchNorm.convert_sync_batchnorm(Block())
        model(x)
        again = pickle.loads(pickle.dumps(model))
    assert again.bn._syncbn.saved() == model.bn._syncbn.saved() and again.bn._syncbn.path == "bn"
    torch.save((model.eval(), x, model(x)), tmp_path / "model.pt")
    code = f"""
import sys, torch
sys.modules.update(syncbn=None, syncbn_adapters=None, syncbn_core=None)
model, x, y = torch.load({str(tmp_path / "model.pt")!r}, weights_only=False)
assert type(model.bn) is torch.nn.SyncBatchNorm and torch.allclose(model(x), y, atol=1e-6)
model.train()(x)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)


def test_a_parametrized_layer_can_be_copied_and_a_plain_one_reverted():
    with syncbn.patch():
        layer, other, x = randomise(nn.SyncBatchNorm(3)), randomise(nn.SyncBatchNorm(3)), torch.randn(4, 3)
    parametrize.register_parametrization(layer, "weight", nn.Identity())
    assert_close(copy.deepcopy(layer)(x), other(x), 0)
    assert type(syncbn.revert(other)) is nn.SyncBatchNorm
    assert_close(other(x), layer(x), 1e-6)


def test_patches_nest_and_leave_no_trace():
    before = dict(vars(nn.SyncBatchNorm)), list(sys.meta_path)
    try:
        syncbn.patch()
        with syncbn.patch(fuse=True), syncbn.patch():
            assert nn.SyncBatchNorm(3)._syncbn.fusion is not None
        assert nn.SyncBatchNorm(3)._syncbn.fusion is None
        with syncbn.patch():
            syncbn.unpatch()
            assert type(nn.SyncBatchNorm(3)) is nn.SyncBatchNorm
    finally:
        syncbn.unpatch()
    assert (dict(vars(nn.SyncBatchNorm)), sys.meta_path) == before


def test_mistakes_are_named():
    class OwnMaths(nn.SyncBatchNorm):
        def forward(self, x):
            return x - x.mean(0)

    with pytest.raises(TypeError, match="takes no model"):
        syncbn.patch(nn.Identity())
    with syncbn.patch():
        assert nn.SyncBatchNorm(3)._syncbn.origin.startswith("test_patch.py:")
        with pytest.warns(UserWarning, match="leaves OwnMaths as it is"):
            assert type(OwnMaths(3)) is OwnMaths
        with pytest.raises(TypeError, match="not a live ProcessGroup"):
            nn.SyncBatchNorm(3, process_group="all")


def test_many_patches_make_no_more_classes_than_one():
    def classes():
        with syncbn.patch():
            return type(nn.SyncBatchNorm(3)), type(OwnInit(3)), type(ExtendsTorchSync(3))

    assert classes() == classes()
