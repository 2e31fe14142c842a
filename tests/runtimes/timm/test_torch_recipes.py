"""The recipes that need only torch, on two nodes of two ranks."""

import copy
import subprocess
import sys
from collections import OrderedDict

import pytest
import torch
from torch import nn

from tests.rig.oracle import assert_close
from tests.runtimes.timm.recipes import TOLERANCE, Network, assert_same_state, run_recipe, samples, train, whole

pytestmark = pytest.mark.layout("2+2")


@pytest.mark.parametrize("heading", ["FSDP2", "HSDP"])
def test_a_sharded_model(job, heading):
    model = run_recipe(heading, model=Network())["model"]
    assert model.blocks[0][1].weight.to_local().numel() == {"FSDP2": 1, "HSDP": 2}[heading]
    train(model, [samples([job.rank], seed) for seed in range(3)])
    assert_same_state(model, train(Network(), [samples(job.everyone, seed) for seed in range(3)]))


def test_pipeline_stages(job):
    stage, replica = divmod(job.rank, 2)
    x, target = samples([replica])
    part = run_recipe("Pipeline stages", model=Network(), criterion=nn.MSELoss(), x=x, target=target)["part"]

    reference = Network()
    for micro_batch in (slice(0, 2), slice(2, 4)):
        x, target = (tensor.view(2, 4, 4)[:, micro_batch].flatten(0, 1) for tensor in samples([0, 1]))
        (nn.functional.mse_loss(reference(x), target) / 2).backward()
    assert_same_state(part, reference.blocks[stage])
    for (name, parameter), expected in zip(part.named_parameters(), reference.blocks[stage].parameters()):
        assert_close(whole(parameter.grad), expected.grad, TOLERANCE, f"the gradient of {name}")


def two_layers():
    torch.manual_seed(0)
    return nn.Sequential(OrderedDict(up=nn.Linear(4, 6), norm=nn.BatchNorm1d(6), act=nn.SiLU(), down=nn.Linear(6, 4)))


def split_in_two():
    torch.set_default_dtype(torch.float64)  # the recipe builds a layer
    try:
        return run_recipe("Tensor parallelism", model=two_layers())["model"], two_layers()
    finally:
        torch.set_default_dtype(torch.float32)


def test_tensor_parallelism(job):
    replica, shard = divmod(job.rank, 2)
    model, reference = split_in_two()
    train(model, [samples([replica], seed) for seed in range(3)])
    train(reference, [samples([0, 1], seed) for seed in range(3)])
    assert_same_state(model.up, reference.up)
    assert_same_state(model.down, reference.down)
    for name in ("weight", "bias", "running_mean", "running_var"):
        assert_close(whole(getattr(model.norm, name)), getattr(reference.norm, name).chunk(2)[shard], TOLERANCE, name)


def test_node_scope_pools_different_channels_under_tensor_parallelism(job):
    model, reference = split_in_two()
    x, _ = samples([job.rank // 2])
    job.api.convert(model, scope="node")(x)
    assert_close(model.norm.running_mean, 0.1 * reference.up(x).view(-1, 3).mean(0), TOLERANCE)


def test_export(job, tmp_path):
    model, nodes = job.api.fuse(job.api.convert(Network(), scope="node")), [Network(), Network()]
    model(samples([job.rank])[0])
    example, path = samples([0], seed=1)[0], tmp_path / "model.pt2"
    run_recipe("Export", model=model, example=example, path=path)
    assert all(layer.synchronised for layer in job.api.describe(model).layers)
    model(samples([job.rank])[0])  # the next epoch
    if job.rank != 0:
        return

    for node, ranks in zip(nodes, ([0, 1], [2, 3])):
        node(samples(ranks)[0])
    reference = copy.deepcopy(nodes[0]).eval()
    for index, block in enumerate(reference.blocks):
        means = torch.stack([node.blocks[index][1].running_mean for node in nodes])
        variances = torch.stack([node.blocks[index][1].running_var for node in nodes])
        block[1].running_mean, block[1].running_var = means.mean(0), variances.mean(0) + means.var(0, correction=0)
    program = torch.export.load(path)
    assert_close(program.module()(example), reference(example), TOLERANCE)
    assert {node.target.namespace for node in program.graph.nodes if node.op == "call_function"} == {"aten"}


def test_a_whole_model_for_a_machine_without_syncbn(job, tmp_path):
    model, (x, _) = job.api.fuse(job.api.convert(Network().blocks)), samples([job.rank])
    model(x)
    run_recipe("Storing a whole model", model=model, path=tmp_path / "model.pt")
    if job.rank == 0:
        torch.save((x, model.eval()(x)), tmp_path / "expected.pt")
        code = (
            "import sys, torch; sys.modules.update(syncbn=None, syncbn_adapters=None, syncbn_core=None);"
            "x, y = torch.load('expected.pt'); assert torch.load('model.pt', weights_only=False).eval()(x).allclose(y)"
        )
        subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
