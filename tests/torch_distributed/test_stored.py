"""Models that were pickled after one step, format 1 by dcd42b7. The files are kept as they were written."""

from pathlib import Path

import pytest
import torch
from torch import nn

from tests.drop_in.models import check_against_one_process
from tests.rig.oracle import assert_close, assert_unchanged, check_step, unequal_batches
from tests.torch_distributed.users_layer import NormAndActivation, NormThenRelu, blocks

pytestmark = pytest.mark.layout("2+2")


def load():
    return torch.load(Path(__file__).with_name("format_1_classes.pt"), weights_only=False)


def test_each_kind_of_layer_trains_on_in_its_own_group(job):
    stored = load()
    model = stored["model"]
    assert_unchanged(model, stored["state"])
    assert (model["stock"].eps, model["stock"].momentum, model["fused"].momentum) == (1e-3, 0.3, None)
    groups = dict.fromkeys(["built", "subclass", "torch's"], job.everyone)
    groups.update(fused=job.my_node, stock=job.my_node)  # the first has scope=2
    for name, group in groups.items():
        check_step(job, model[name], unequal_batches(job), group, relu=name in ("fused", "subclass"))


def test_converted_layers_revert_to_their_own_classes(job):
    model = job.api.revert(load()["model"])
    classes = {"built": nn.BatchNorm2d, "stock": nn.BatchNorm2d, "subclass": NormThenRelu, "torch's": nn.SyncBatchNorm}
    assert {name: type(model[name]) for name in classes} == classes


def test_a_fused_model_of_format_3_is_still_fused(job):
    stored = torch.load(Path(__file__).with_name("format_3.pt"), weights_only=False)
    model = stored["model"]
    assert type(model) is nn.Sequential and type(model[2]) is NormAndActivation
    with job.api.unsynced():
        assert_close(model(stored["input"]), stored["output"], 2e-5)
    described = [(layer.activation, layer.recompute) for layer in job.api.describe(model).layers]
    assert described == [("relu6", True), ("silu", True), ("leaky_relu(0.2)", True), (None, False)]
    assert_close(job.api.revert(model)(stored["input"]), stored["output"], 2e-5)


@pytest.mark.layout("2")
def test_a_model_that_9c0d8a8_fused_trains_on(job):
    stored = torch.load(Path(__file__).with_name("format_3_blocks.pt"), weights_only=False)
    assert_unchanged(stored["model"], stored["state"])
    plain = blocks()
    plain.load_state_dict(stored["state"])
    model = check_against_one_process(job, plain, model=stored["model"].double())
    assert [type(module) for module in (model, *model)] == [type(module) for module in (plain, *plain)]
    assert [layer.activation for layer in job.api.describe(model).layers] == ["silu", "relu", "relu", "gelu"]
