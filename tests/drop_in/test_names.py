"""Layers that nobody has named take their names from the model."""

import contextlib
import copy
import pickle

import pytest
import torch
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn.parallel import DistributedDataParallel

import syncbn
from syncbn_core import SyncError
from tests.rig.oracle import assert_unchanged, check_step, make_batch, randomise, snapshot, unequal_batches

pytestmark = pytest.mark.layout("2")


class Heads(nn.Module):
    def __init__(self, norm):
        super().__init__()
        self.heads = nn.ModuleDict({key: nn.Sequential(randomise(norm(3))) for key in ("box", "mask")})

    def forward(self, x, key="box"):
        return self.heads[key](x)

    def training_step(self, x, key):
        return self.heads[key](x)


def build(how):
    if how == "ours":
        return Heads(syncbn.SyncBatchNorm)
    if how == "converted one by one":
        model = Heads(nn.BatchNorm2d)
        for head in model.heads.values():
            syncbn.convert(head)
        return model
    with syncbn.patch():
        return Heads(nn.SyncBatchNorm)


def names_in(call):
    with syncbn.timings() as timed:
        call()
    return list(timed.waited)


def own_input(job):
    return make_batch(job.rank, (4, 3, 2, 2)).x


@pytest.mark.parametrize("how", ["ours", "torch's", "converted one by one"])
@pytest.mark.parametrize("method", ["__call__", "forward", "training_step"])
def test_two_heads_from_one_source_line_are_told_apart(job, how, method):
    model = build(how)
    before = snapshot(model)
    with pytest.raises(SyncError, match=r"'heads.box.0' \(forward\) on rank 0 met layer 'heads.mask.0'"):
        getattr(model, method)(own_input(job), ("box", "mask")[job.rank])
    assert_unchanged(model, before)


def test_timings_and_the_profiler_have_a_row_for_each(job):
    model = build("torch's")
    with torch.profiler.profile() as profile:
        names = names_in(lambda: [model(own_input(job), key).sum().backward() for key in model.heads])
    assert names == ["heads.box.0", "heads.mask.0"]
    spans = {event.name for event in profile.events() if event.name.startswith("syncbn")}
    assert spans == {f"syncbn {phase}: {name}" for phase in ("forward", "backward", "wait") for name in names}


class Engine(nn.Module):
    """Like DeepSpeed's."""

    def __init__(self, module):
        super().__init__()
        self.module = module

    def forward(self, x):
        return self.module(x)


@pytest.mark.parametrize("wrap", [DistributedDataParallel, nn.DataParallel, Engine])
def test_one_rank_may_call_the_wrapper_and_another_its_module(job, wrap):
    model = build("ours")
    wrapper = wrap(model, broadcast_buffers=False) if wrap is DistributedDataParallel else wrap(model)

    def step():
        with getattr(wrapper, "no_sync", contextlib.nullcontext)():
            check_step(job, model.heads.box[0], unequal_batches(job), call=(wrapper, model)[job.rank])

    assert names_in(step) == ["heads.box.0"]


def test_a_wrapper_further_in_is_no_part_of_the_name(job):
    model = build("ours")
    model.heads["box"] = checkpoint_wrapper(model.heads.box)
    assert names_in(lambda: model(own_input(job)).sum().backward()) == ["heads.box.0"]


def test_under_patch_a_wrapper_names_the_parts_that_are_called_without_it(job):
    with syncbn.patch():
        model = Heads(nn.SyncBatchNorm)
        DistributedDataParallel(model)
    with pytest.raises(SyncError, match=r"'heads.box.0' .* met layer 'heads.mask.0'"):
        list(model.heads.values())[job.rank](own_input(job))


def test_a_rank_may_first_call_a_part_by_itself(job):
    model = build("ours")
    if job.rank == 0:
        with syncbn.unsynced():
            model.heads.box(own_input(job))
        model.eval().heads.box(own_input(job))
        model.load_state_dict(build("ours").state_dict())
    check_step(job, model.train().heads.box[0], unequal_batches(job), call=model)


def test_ranks_that_reach_a_layer_through_different_modules_are_told_how_to_agree(job):
    model = build("ours")
    with pytest.raises(SyncError, match=r"call convert\(\) on the whole model"):
        (model, model.heads.box)[job.rank](own_input(job))
    model = syncbn.convert(build("ours"))
    check_step(job, model.heads.box[0], unequal_batches(job), call=(model, model.heads.box)[job.rank])


def test_a_name_that_was_given_stays_and_one_that_was_found_is_not_stored(job):
    given = nn.Sequential(syncbn.SyncBatchNorm(3, name="mine"), syncbn.convert(Heads(nn.BatchNorm2d)))
    assert names_in(lambda: given(own_input(job))) == ["mine", "heads.box.0"]
    model = build("ours")
    model(own_input(job))
    for twin in copy.deepcopy(model), pickle.loads(pickle.dumps(model)):
        assert names_in(lambda twin=twin: nn.Sequential(twin)(own_input(job))) == ["0.heads.box.0"]


def test_the_same_name_in_two_models_from_two_lines_warns(job):
    job.forget_groups()
    generator = nn.Sequential(syncbn.SyncBatchNorm(3))
    critic = nn.Sequential(syncbn.SyncBatchNorm(3))
    with pytest.warns(UserWarning, match="which another line built"):
        (generator, critic)[job.rank](own_input(job))


@pytest.mark.compiles
@pytest.mark.parametrize("how", ["ours", "torch's"])
def test_a_compiled_model_has_the_same_names(job, how):
    model = build(how)
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)
    check_step(job, model.heads.box[0], unequal_batches(job), call=(compiled, model)[job.rank])
    fresh = torch.compile(build(how), backend="aot_eager", fullgraph=True)
    with pytest.raises(SyncError, match=r"'heads.box.0' .* met layer 'heads.mask.0'"):
        fresh(own_input(job), ("box", "mask")[job.rank])
