"""Networks that `checkpoint_sequential` cuts into every number of segments, fused on two ranks."""

import copy
import warnings

import pytest
import timm
import torch
import torch.distributed as dist
import torchvision
from torch import nn
from torch.utils.checkpoint import checkpoint_sequential

from tests.rig.oracle import assert_close, make_batch


def vgg(in_place):
    features = torchvision.models.vgg11_bn().features
    return nn.Sequential(*(nn.ReLU(in_place) if isinstance(part, nn.ReLU) else part for part in features))


def resnet():
    model = timm.create_model("resnet10t", act_layer="gelu", zero_init_last=False)
    return nn.Sequential(*model.conv1, model.bn1, model.act1, model.maxpool, model.layer1, model.layer2)


def efficientnet():
    model = timm.create_model("efficientnet_b0")
    blocks = [block for stage in model.blocks for block in stage]
    return nn.Sequential(model.conv_stem, model.bn1, *blocks, model.conv_head, model.bn2)


NETWORKS = {
    "vgg11_bn": lambda: vgg(True),
    "vgg11_bn, out of place": lambda: vgg(False),
    "resnet10t": resnet,
    "efficientnet_b0": efficientnet,
}


def torch_runs(plain, segments, reentrant):
    """Not if a segment begins by changing its input in place. Shapes alone show that."""
    x = torch.empty(2, 3, 32, 32, dtype=torch.float64, device="meta", requires_grad=True)
    try:
        checkpoint_sequential(plain, segments, x, use_reentrant=reentrant).sum().backward()
    except RuntimeError as error:
        assert "inplace" in str(error) or "in-place" in str(error), error
        return False
    return True


@pytest.mark.layout("2")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize(
    "name", [name if name == "resnet10t" else pytest.param(name, marks=pytest.mark.full_only) for name in NETWORKS]
)
def test_each_cut_matches_the_whole_network_in_one_process(job, name, recompute, reentrant):
    warnings.filterwarnings("ignore", "fuse joined no layer")
    plain = NETWORKS[name]().double()
    start, on_meta = copy.deepcopy(plain), copy.deepcopy(plain).to("meta")
    joined = torch.cat([make_batch(rank, (rank + 2, 3, 32, 32), torch.float64).x for rank in job.everyone])
    expected = plain(joined.requires_grad_())
    expected.backward(dy := torch.randn_like(expected))
    mine = slice(2, None) if job.rank else slice(0, 2)
    cuts = [segments for segments in range(1, len(plain) + 1) if torch_runs(on_meta, segments, reentrant)]
    assert len(cuts) > 3
    for segments in cuts:
        model = job.api.fuse(job.api.convert(copy.deepcopy(start)), recompute=recompute)
        y = checkpoint_sequential(model, segments, x := joined[mine].detach().requires_grad_(), use_reentrant=reentrant)
        y.backward(dy[mine])
        assert_close(y, expected[mine], 1e-8, f"the output in {segments} segments")
        assert_close(x.grad, joined.grad[mine], 1e-8, f"the input gradient in {segments} segments")
        for ours, theirs in zip(model.parameters(), plain.parameters()):
            dist.all_reduce(ours.grad)
            assert_close(ours.grad, theirs.grad, 1e-7, f"a parameter's gradient in {segments} segments")
        for ours, theirs in zip(model.buffers(), plain.buffers()):
            assert_close(ours, theirs, 1e-8, f"a buffer in {segments} segments")
