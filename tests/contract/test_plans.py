"""A layer plans its step once. Whatever changes between two calls, the second is as exact as the first."""

import copy

import pytest
import torch
from torch import nn

from tests.rig.oracle import (
    TOLERANCE,
    assert_close,
    assert_unchanged,
    check_step,
    make_batch,
    randomise,
    snapshot,
    unequal_batches,
)

pytestmark = [pytest.mark.sweep("kernels"), pytest.mark.layer_only]

VECTORS = ("weight", "bias", "running_mean", "running_var")


def trained(job, width=3):
    layer = randomise(job.layer(width))
    check_step(job, layer, unequal_batches(job, (width, 4, 5)))
    return layer


@pytest.mark.parametrize("masked", [False, True])
def test_sizes_that_change_in_every_step_share_a_plan(job, masked):
    layer = randomise(job.layer(activation="relu"))
    for length in (*range(1, 36, 2), 1, 16):
        batches = [make_batch(rank, (4 + (length + rank) % 3, 3, length), masked=masked) for rank in job.everyone]
        check_step(job, layer, batches, relu=True)
    assert len(list(layer._syncbn.plans)) == 1


@pytest.mark.filterwarnings("ignore:fuse.recompute")
@pytest.mark.parametrize("recompute", [False, True])
def test_a_fused_head_that_takes_several_sizes_before_one_backward_pass(job, recompute):
    plain = nn.Sequential(randomise(nn.BatchNorm1d(3)), nn.SiLU(), nn.Softmax(2), nn.BatchNorm1d(3))
    head = job.api.fuse(job.api.convert(copy.deepcopy(plain).to(job.device), scope="global"), recompute=recompute)
    levels = [[make_batch(rank, (2, 3, length)) for rank in job.everyone] for length in (9, 5, 3)]

    def gradients(model, ranks, **like):
        xs = [torch.cat([level[rank].x for rank in ranks]).to(**like).requires_grad_() for level in levels]
        dys = [torch.cat([level[rank].dy for rank in ranks]).to(**like) for level in levels]
        return torch.autograd.grad([model(x) for x in xs], xs, dys)

    expected = gradients(plain.double(), job.everyone, dtype=torch.float64)
    for actual, whole in zip(gradients(head, [job.rank], device=job.device), expected):
        assert_close(actual, whole[2 * job.rank : 2 * job.rank + 2], 1e-4)


@pytest.mark.parametrize("axis", [0, 1])
def test_a_saved_input_that_has_shrunk_is_an_error(job, axis):
    layer, (x, dy, *_) = job.layer(), make_batch(job.rank, (4, 3, 5))
    x = x.to(job.device).requires_grad_()
    with torch.autograd.graph.saved_tensors_hooks(
        lambda t: t.narrow(axis, 0, 2).clone() if t.dim() == 3 else t, lambda t: t
    ):
        y = layer(x)
    if job.api.describe(layer).layers[0].kernels == "native":  # only our kernels go by addresses
        with pytest.raises(RuntimeError, match="has changed its shape"):
            y.backward(dy.to(job.device))
        assert x.grad is None
    check_step(job, layer, unequal_batches(job))


def test_dtypes_that_change_in_place(job):
    layer = trained(job)
    # The two 16-bit types have the same size, so nothing else would notice.
    for dtype in (torch.bfloat16, torch.float16, torch.float32):
        check_step(job, layer.to(dtype), unequal_batches(job, seed=1), tolerance=2 * TOLERANCE[dtype])
    for name in VECTORS:
        getattr(layer, name).data = getattr(layer, name).data.bfloat16()
        check_step(job, layer, unequal_batches(job, seed=2), tolerance=TOLERANCE[torch.bfloat16])


def test_parameters_and_buffers_that_are_swapped(job):
    layer = trained(job)
    layer.load_state_dict(randomise(job.layer(), seed=1).state_dict(), assign=True)
    check_step(job, layer, unequal_batches(job))
    for name in VECTORS:  # each in turn gets gaps
        spread = getattr(layer, name).detach().repeat_interleave(2)[::2]
        setattr(layer, name, nn.Parameter(spread) if name in ("weight", "bias") else spread)
        check_step(job, layer, unequal_batches(job, seed=1))
    for name in ("bias", "weight"):
        setattr(layer, name, None)
        check_step(job, layer, unequal_batches(job, seed=2))


def test_a_layer_that_is_cut_down_at_the_same_addresses(job):
    layer = trained(job, 5)
    for name in VECTORS:
        getattr(layer, name).data = getattr(layer, name).data[:3]
        before = snapshot(layer)
        with pytest.raises(ValueError, match=r"one value for each channel|has 3 channels"):
            layer(unequal_batches(job, (5, 4, 5))[job.rank].x.to(job.device))
        assert_unchanged(layer, before)
    check_step(job, layer, unequal_batches(job))


def test_options_that_are_set_later(job):
    layer = trained(job)
    for name, value in [("momentum", 0.7), ("eps", 0.5), ("momentum", None)]:
        setattr(layer, name, value)
        check_step(job, layer, unequal_batches(job))
    x, before = unequal_batches(job)[job.rank].x.to(job.device), snapshot(layer)
    layer.track_running_stats = False
    layer(x)
    layer.track_running_stats, layer.eps = True, -1.0
    with pytest.raises(ValueError, match="eps=-1"):
        layer(x)
    assert_unchanged(layer, before)


def test_input_of_one_shape_in_other_forms(job):
    layer = trained(job)
    forms = [lambda x: x.contiguous(memory_format=torch.channels_last), lambda x: x.repeat(1, 1, 1, 2)[..., :5]]
    for arrange in forms:
        check_step(job, layer, unequal_batches(job), arrange=arrange)
    check_step(job, layer, unequal_batches(job, masked=True))
    check_step(job, layer, unequal_batches(job, dtype=torch.bfloat16))
    check_step(job, layer, unequal_batches(job))


@pytest.mark.parametrize("way", ["property", "instance", "__getattr__", "buffer"])
def test_the_weight_is_whatever_the_attribute_gives(job, way):
    layer, other = trained(job), torch.tensor([2.0, -3.0, 0.5]).to(job.device)
    if way == "instance":
        vars(layer)["weight"] = other
    elif way == "buffer":
        del layer.weight
        layer.register_buffer("weight", other)
    else:
        members = {
            "property": {"weight": property(lambda self: other)},
            "__getattr__": {"__getattr__": lambda self, n: other if n == "weight" else nn.Module.__getattr__(self, n)},
        }
        layer.__class__ = type("Wrapped", (type(layer),), members[way])
    check_step(job, layer, unequal_batches(job))
