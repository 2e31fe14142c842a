"""`convert` changes nothing but where the statistics come from."""

import abc
import copy
import io
import pickle
import warnings

import pytest
import torch
import torch.distributed as dist
from torch import nn

from syncbn_adapters.torch_distributed import SyncBatchNorm, convert, revert
from syncbn_core import SyncError
from tests.drop_in import models
from tests.drop_in.models import Block, check_against_one_process
from tests.rig.oracle import ALONE, assert_close, assert_unchanged, check_step, randomise, snapshot, unequal_batches

pytestmark = pytest.mark.layout("2")

SUBCLASSES = [
    models.CallsFunctional,
    models.CallsSuper,
    models.CallsParentByName,
    models.CallsTorch,
    models.BatchAndInstanceNorm,
    models.ExtendsTorchSync,
]


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}], ids=str)
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, *SUBCLASSES[:-1]])
def test_a_subclass_keeps_its_function_and_is_synchronised(job, norm, options):
    warnings.simplefilter("error")
    model = check_against_one_process(job, Block(norm, **options))
    assert isinstance(model.bn, norm) and isinstance(model.bn, SyncBatchNorm)
    if job.rank == 0 and (norm is not models.CallsTorch or "track_running_stats" not in options):
        x = torch.randn(3, 3, 5, 5, dtype=torch.float64)
        assert_close(model.eval()(x), revert(copy.deepcopy(model))(x), 1e-12)


def test_a_subclass_of_torchs_layer(job):
    layer = convert(models.ExtendsTorchSync(3))
    twin, x = job.layer(), unequal_batches(job)[job.rank].x
    assert torch.equal(nn.parallel.DistributedDataParallel(layer)(x), twin(x).tanh())  # it refuses torch's on CPU
    assert isinstance(layer, models.ExtendsTorchSync) and isinstance(layer, nn.BatchNorm2d)


@pytest.mark.parametrize("norm", [models.CallsFunctional, models.CallsSuper, models.CallsParentByName])
def test_a_subclass_does_not_count_a_batch_that_failed_or_was_skipped(job, norm):
    model = convert(nn.ModuleDict({"a": norm(3), "b": norm(3)}), scope="global")
    before = snapshot(model)
    with pytest.raises(SyncError, match=r"'a' .* met layer 'b'"):
        model["ab"[job.rank]](torch.randn(2, 3, 2, 2))
    with pytest.raises(ValueError, match="has 3 channels"):
        model["a"](torch.randn(2, 4, 2, 2))
    model["a"](torch.full((2, 3, 2, 2), float("inf") if job.rank else 0.0))
    assert_unchanged(model, before)


def test_a_subclass_takes_its_own_arguments_and_a_mask(job):
    layer, twin = convert(models.CallsSuper(3), scope="global"), job.layer()
    x, _, mask, _ = unequal_batches(job, masked=True)[job.rank]
    assert torch.equal(layer(x, gain=3.0, mask=mask), twin(x, mask=mask).tanh() * 3)


def test_a_layer_registered_twice(job):
    shared = nn.BatchNorm2d(3)
    model = check_against_one_process(job, nn.Sequential(shared, nn.Tanh(), nn.Sequential(shared)))
    assert model[0] is model[2][0] and model[0].num_batches_tracked == 4


def test_a_lazy_layer_stays_lazy(job):
    model = pickle.loads(pickle.dumps(convert(nn.Sequential(nn.LazyBatchNorm2d()), scope="global")))
    assert model[0].has_uninitialized_params() and isinstance(model[0], nn.LazyBatchNorm2d)
    x, _, mask, _ = unequal_batches(job, masked=True)[job.rank]
    assert torch.equal(model[0](x, mask=mask), job.layer()(x, mask=mask))
    check_step(job, model[0], unequal_batches(job))
    assert type(revert(model)[0]) is nn.BatchNorm2d


@pytest.mark.layout("2+2")
def test_torchs_layer_is_replaced_and_keeps_its_group(job):
    pairs = [dist.new_group([0, 2]), dist.new_group([1, 3])]
    mine = pairs[job.rank % 2]
    model = convert(nn.Sequential(nn.SyncBatchNorm(3), nn.SyncBatchNorm(3, process_group=mine)))
    nn.parallel.DistributedDataParallel(model)  # which refuses torch's class on CPU
    check_step(job, model[0], unequal_batches(job))
    check_step(job, copy.deepcopy(model)[1], unequal_batches(job), job.everyone[job.rank % 2 :: 2])
    assert [(type(layer), layer.process_group) for layer in revert(model)] == [
        (nn.SyncBatchNorm, None),
        (nn.SyncBatchNorm, mine),
    ]
    check_step(job, convert(model, scope="node")[1], unequal_batches(job), job.my_node)


@pytest.mark.layout("2+2")
def test_converting_twice_keeps_the_scope_unless_told_otherwise(job):
    model = convert(nn.Sequential(randomise(nn.BatchNorm2d(3))), scope="global")
    cls = type(model[0])
    check_step(job, model[0], unequal_batches(job))
    if job.rank == 0:
        convert(model)
    check_step(job, model[0], unequal_batches(job))
    check_step(job, convert(model, scope="node")[0], unequal_batches(job), job.my_node)
    assert type(model[0]) is cls


def test_convert_names_layers_that_are_already_ours(job):
    model = convert(nn.ModuleDict({"a": job.layer(), "b": job.layer(name="chosen")}))
    with pytest.raises(SyncError, match=r"'a' .* met layer 'chosen'"):
        model["ab"[job.rank]](torch.randn(2, 3))


def test_everything_else_about_a_layer_is_kept():
    layer = nn.BatchNorm2d(3).eval().requires_grad_(False)
    layer.note, calls = "mine", []
    layer.register_forward_hook(lambda *_: calls.append("hook"))
    model = nn.Sequential(layer)
    tensors = [*model.parameters(), *model.buffers()]

    assert convert(model) is model and model[0] is layer

    assert isinstance(layer, nn.BatchNorm2d) and isinstance(layer, SyncBatchNorm)
    assert all(old is new for old, new in zip(tensors, [*model.parameters(), *model.buffers()]))
    assert not layer.training and not layer.weight.requires_grad and layer.note == "mine"
    model(torch.randn(2, 3, 2, 2))
    assert calls == ["hook"]
    with pytest.raises(ValueError, match="expected 4D input"):
        model(torch.randn(2, 3))


def test_attributes_with_names_like_ours_are_kept():
    assert convert(models.PicklesItself(3)).process_group == "mine"
    layer = convert(models.CallsFunctional(3))
    assert layer.name == "mine" and isinstance(layer.activation, nn.LeakyReLU)


def test_data_parallel_is_not_left_unsynchronised_in_silence():
    with pytest.warns(UserWarning, match="Use DistributedDataParallel"):
        convert(nn.BatchNorm2d(3))._replicate_for_data_parallel()


def test_torchs_spelling():
    assert isinstance(SyncBatchNorm.convert_sync_batchnorm(nn.BatchNorm3d(3)), SyncBatchNorm)


def test_instance_norm_and_frozen_norm_are_left_alone_in_silence():
    model = nn.Sequential(nn.InstanceNorm2d(3, track_running_stats=True), models.FrozenBatchNorm2d(3))
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        convert(nn.Sequential(model, nn.BatchNorm2d(3)))
    assert [type(layer) for layer in model] == [nn.InstanceNorm2d, models.FrozenBatchNorm2d]


@pytest.mark.parametrize(
    ("model", "exclude"), [(nn.Linear(2, 2), ()), (models.FrozenBatchNorm2d(3), ()), (Block(), "*")], ids=range(3)
)
def test_converting_nothing_is_reported(model, exclude):
    with pytest.warns(UserWarning, match="convert synchronised nothing"):
        convert(model, exclude=exclude)


@pytest.mark.parametrize("name", ["UnfrozenBatchNorm", "NonFrozenBN", "not_frozen_norm"])
def test_a_class_whose_name_says_that_it_is_not_frozen(name):
    assert isinstance(convert(type(name, (nn.BatchNorm2d,), {})(3)), SyncBatchNorm)


def test_a_converted_class_may_have_a_metaclass_and_be_extended():
    layer = convert(abc.ABCMeta("Abstract", (nn.BatchNorm1d,), {})(3))
    nn.utils.parametrize.register_parametrization(layer, "weight", nn.Identity())  # which makes a subclass
    assert isinstance(layer, SyncBatchNorm) and not isinstance(layer, nn.BatchNorm2d)
    check_step(ALONE, layer, unequal_batches(ALONE, (3, 4)))


@pytest.mark.parametrize(
    ("exclude", "converted"),
    [
        (["first"], {"second.bn", "second.side_bn", "second.head_bn"}),
        (["*.side_bn", "second.h*"], {"first.bn", "first.head_bn", "second.bn"}),
        ("*_bn", {"first.bn", "second.bn"}),
    ],
)
def test_exclude(exclude, converted):
    model = convert(nn.ModuleDict({"first": Block(), "second": Block()}), exclude=exclude)
    assert {name for name, layer in model.named_modules() if isinstance(layer, SyncBatchNorm)} == converted


def test_a_pattern_that_matches_nothing_is_reported():
    with pytest.warns(UserWarning, match="'backbone' matches no name"):
        convert(Block(), exclude=["backbone"])


def patched():
    layer = nn.BatchNorm2d(3)
    layer.forward = layer.forward
    return layer


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
@pytest.mark.parametrize(
    "make", [lambda: models.OwnMaths(3), models.HomeMadeBatchNorm, lambda: torch.jit.script(nn.BatchNorm2d(3)), patched]
)
def test_a_layer_that_cannot_be_synchronised_is_reported_by_name(make):
    model = nn.ModuleDict({"odd": make(), "usual": nn.BatchNorm2d(3)})
    with pytest.warns(UserWarning, match="cannot synchronise layer 'odd'"):
        convert(model)
    assert isinstance(model["usual"], SyncBatchNorm) and not isinstance(model["odd"], SyncBatchNorm)


def test_a_forward_that_turns_out_to_evade_us_is_reported_by_name():
    model = convert(nn.Sequential(models.Ghost(3)))
    with pytest.warns(UserWarning, match="layer '0' is not synchronised"):
        model(torch.randn(2, 3, 2, 2))


@pytest.mark.parametrize("arguments", [{"scope": "nodes"}, {"scope": True}, {"exclude": [3]}, {"process_group": "all"}])
def test_bad_arguments_change_nothing(arguments):
    model = Block()
    with pytest.raises((ValueError, TypeError)):
        convert(model, **arguments)
    assert type(model.bn) is nn.BatchNorm2d


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, nn.SyncBatchNorm, SyncBatchNorm, models.PicklesItself, *SUBCLASSES])
def test_converted_models_copy_and_pickle_by_public_paths(norm):
    model, x = convert(Block(norm)), torch.randn(4, 3, 5, 5)
    model(x)
    stored = io.BytesIO()
    torch.save(model, stored)
    assert b"syncbn_adapters._" not in stored.getvalue() and b"syncbn_core" not in stored.getvalue()
    stored.seek(0)
    for twin in (copy.deepcopy(model), torch.load(stored, weights_only=False)):
        assert type(twin.bn) is type(model.bn) and vars(twin.bn).keys() == vars(model.bn).keys()
        assert_unchanged(twin, snapshot(model))
        assert torch.equal(twin(x), copy.deepcopy(model)(x))
        assert twin.bn.running_mean is not model.bn.running_mean


@pytest.mark.parametrize("parent", [nn.BatchNorm2d, models.CallsFunctional])
def test_a_forward_that_is_replaced_between_two_conversions(job, parent):
    class Norm(parent):
        pass

    def forward(self, x):
        self.num_batches_tracked.add_(1)
        statistics = self.running_mean, self.running_var
        return torch.nn.functional.batch_norm(x, *statistics, self.weight, self.bias, True).tanh()

    revert(convert(Norm(3)))
    Norm.forward = forward
    check_step(job, convert(randomise(Norm(3))), unequal_batches(job), activation=nn.Tanh())
