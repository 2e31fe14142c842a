"""`patch(convert=True)` and `patch(recompute=True)`. tests/runtimes has Horovod's and BytePS's optimizers."""

import copy
import io

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.nn.parallel import DistributedDataParallel

import syncbn
from syncbn_adapters._torch.layer.module import SyncBatchNorm as Ours
from syncbn_adapters._torch.report.survey import summary, survey
from tests.drop_in.models import CallsSuper, OwnMaths
from tests.rig.oracle import assert_close, assert_unchanged, make_batch, randomise, snapshot

pytestmark = pytest.mark.layout("2")


class FrozenBatchNorm(nn.BatchNorm2d):
    def train(self, mode=True):
        return super().train(False)


def network(second=nn.BatchNorm2d):
    torch.manual_seed(0)
    layers = nn.Conv2d(3, 4, 1), randomise(nn.BatchNorm2d(4)), nn.SiLU(), nn.Conv2d(4, 4, 1), randomise(second(4))
    return nn.Sequential(*layers, nn.Conv2d(4, 3, 1)).double().train()


def check_steps(job, wrapper, reference, group=None):
    """Two steps of SGD, against one process that has the group's batches."""
    group = group or job.everyone
    optimizers = [torch.optim.SGD(model.parameters(), lr=0.01) for model in (wrapper, reference)]
    for seed in range(2):
        batches = [make_batch(rank, (2 + rank, 3, 2, 2), torch.float64, seed=seed) for rank in group]
        x, dy = batches[group.index(job.rank)][:2]
        wrapper(x).backward(dy * len(group))
        reference(torch.cat([batch.x for batch in batches])).backward(torch.cat([batch.dy for batch in batches]))
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()
    with torch.no_grad():
        assert_close(wrapper.eval()(x), reference.eval()(x), 1e-10)


def shard_in_parts(model, **options):
    fully_shard(model[1], **options)
    fully_shard([model[3], model[4]], **options)
    return fully_shard(model, **options)


def fsdp(model, **options):
    return FullyShardedDataParallel(model, device_id=torch.device("cpu"), **options)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, fsdp, fully_shard, shard_in_parts])
@pytest.mark.parametrize("options", [{}, {"recompute": True}])
def test_a_wrapped_models_plain_norms_pool(job, wrap, options):
    model = network(CallsSuper)
    with syncbn.patch(convert=True, **options):
        wrapper = wrap(model)
    with syncbn.timings() as timed:
        check_steps(job, wrapper, network(CallsSuper))
    assert list(timed.waited) == ["1", "4"]
    assert [layer.recompute for layer in syncbn.describe(model).layers] == [bool(options)] * 2


@pytest.mark.compiles
def test_a_compiled_model_is_converted_and_said_to_be_fused_by_the_compiler(job):
    with syncbn.patch(convert=True, recompute=True):
        wrapper = DistributedDataParallel(torch.compile(network(), backend="aot_eager"))
    check_steps(job, wrapper, network())
    line = summary(survey([wrapper.train()]), converts=True)
    assert line.startswith("2 layers pool 2 ranks over shared memory; torch.compile does the fusing for 2;")


def test_nothing_else_is_converted(job):
    with syncbn.patch():
        unasked = DistributedDataParallel(network())
    with syncbn.patch(convert=True):
        teacher, student = network(), DistributedDataParallel(network())
        average = copy.deepcopy(student.module)
    later = fully_shard(network())
    for model in unasked, teacher, average, later:
        assert not any(isinstance(module, Ours) for module in model.modules())


@pytest.mark.parametrize("second", [nn.BatchNorm2d, FrozenBatchNorm])
def test_frozen_layers_stay_frozen(job, second):
    model, reference = network(second), network(second)
    for frozen in model[4], reference[4]:
        frozen.eval().requires_grad_(False)
    before = snapshot(model[4])
    with syncbn.patch(convert=True):
        check_steps(job, DistributedDataParallel(model), reference)
    assert_unchanged(model[4], before)


def test_rank_0_may_print_a_summary_first(job):
    with syncbn.patch(convert=True):
        model, reference, x = network(), network(), make_batch(0, (2, 3, 2, 2), torch.float64).x
        reference(x)
        if job.rank == 0:
            model(x)  # in training mode, as a FLOP counter may
        wrapper = DistributedDataParallel(model)
        if job.rank == 0:
            model.eval()(x)
        check_steps(job, wrapper.train(), reference)


@pytest.mark.layout("2+2")
def test_the_layers_pool_the_wrappers_own_group(job):
    pair = [job.rank % 2, job.rank % 2 + 2]
    group = [dist.new_group([0, 2]), dist.new_group([1, 3])][job.rank % 2]
    mesh = init_device_mesh("cpu", (2, 2), mesh_dim_names=("dp", "pp"))
    with syncbn.patch(convert=True):
        check_steps(job, DistributedDataParallel(network(), process_group=group), network(), pair)
        check_steps(job, DistributedDataParallel(network(), device_mesh=mesh["dp"]), network(), pair)
        check_steps(job, fully_shard(network(), mesh=mesh["dp"]), network(), pair)
        check_steps(job, fully_shard(network(), mesh=mesh), network())
        job.set(SYNCBN_SCOPE="node")
        by_node = DistributedDataParallel(network())
    by_node(make_batch(job.rank, (2, 3, 2, 2), torch.float64).x)
    assert [list(layer.ranks) for layer in syncbn.describe(by_node).layers] == [job.my_node] * 2


@pytest.mark.layout("2+2")
def test_hybrid_fsdps_two_groups_pool_the_job(job):
    mesh = init_device_mesh("cpu", (2, 2))
    groups = mesh.get_group(1), mesh.get_group(0)
    with syncbn.patch(convert=True):
        wrapper = fsdp(network(), process_group=groups, sharding_strategy=ShardingStrategy.HYBRID_SHARD)
    check_steps(job, wrapper, network())


def test_a_converted_model_is_stored_as_the_script_built_it(job):
    model, file = network(), io.BytesIO()
    with syncbn.patch(convert=True, fuse=True):
        check_steps(job, DistributedDataParallel(model), network())
        torch.save(model, file)
    assert b"syncbn" not in file.getvalue() and isinstance(model[1], Ours)
    with torch.serialization.safe_globals([nn.Sequential, nn.Conv2d, nn.BatchNorm2d, nn.SiLU]):
        assert_unchanged(torch.load(io.BytesIO(file.getvalue()), weights_only=True), snapshot(model))


def test_a_norm_that_cannot_be_converted_is_named(job):
    with syncbn.patch(convert=True), pytest.warns(UserWarning, match="leaves OwnMaths as it is"):
        wrapper = DistributedDataParallel(network(OwnMaths))
    assert [layer.synchronised for layer in syncbn.describe(wrapper).layers] == [True, False]


@pytest.mark.parametrize("option", ["recompute", "convert"])
def test_an_option_is_true_or_false(option):
    with pytest.raises(TypeError, match=f"{option}='no'"):
        syncbn.patch(**{option: "no"})
