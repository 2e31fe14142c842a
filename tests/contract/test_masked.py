"""`masked`: a mask for layers that are called without one."""

import copy
import functools
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.contract.test_recomputation import WRAPPERS, OpaqueRecompute
from tests.contract.test_uneven import under
from tests.drop_in.models import CallsFunctional
from tests.rig.oracle import assert_close, assert_unchanged, check_step, randomise, snapshot, unequal_batches

pytestmark = [pytest.mark.layout("2"), pytest.mark.layer_only]


@pytest.mark.parametrize("kind", ["plain", "fused", "own forward"])
def test_the_mask_reaches_the_layer_for_the_length_of_the_block(job, kind):
    activation = nn.LeakyReLU(0.3)
    model = nn.Sequential(*([CallsFunctional(3)] if kind == "own forward" else [nn.BatchNorm2d(3), activation]))
    job.api.convert(model.to(job.device), scope="global")
    if kind == "fused":
        job.api.fuse(model, recompute=False)
    check = functools.partial(check_step, job, randomise(model[0]), activation=activation)
    check(unequal_batches(job, masked=True), call=lambda x, mask: under(job.api.masked(model, mask), model, x))
    check(unequal_batches(job), call=model)


def test_a_function_gives_each_layer_its_own_and_the_nearest_mask_wins(job):
    model = nn.ModuleDict({"fine": job.layer(), "coarse": nn.Sequential(job.layer()), "free": job.layer()})
    x, _, mask, _ = (
        part if part is None else part.to(job.device) for part in unequal_batches(job, masked=True)[job.rank]
    )
    masks = {"fine": mask, "coarse.0": mask[:, ::2], "free": None}
    with job.api.masked(model, lambda name, x: masks[name]):
        outputs = [model["fine"](x), model["coarse"](x[:, :, ::2]), model["free"](x.nan_to_num())]
        outputs.append(under(job.api.masked(model["fine"], mask[:1]), model["fine"], x[:1]))
        outputs.append(model["fine"](x[1:], mask=mask[1:]))
    given = [(x, mask), (x[:, :, ::2], mask[:, ::2]), (x.nan_to_num(), None), (x[:1], mask[:1]), (x[1:], mask[1:])]
    for y, (x, mask) in zip(outputs, given):
        assert torch.equal(y, job.layer()(x, mask=mask))


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("training", [False, True])
def test_each_recomputation_has_the_mask_of_its_forward(job, reentrant, training):
    layer = randomise(job.layer()).train(training)
    twin, pairs, loss = copy.deepcopy(layer), [], 0
    for seed in range(3):
        batch = unequal_batches(job, masked=seed != 1, seed=seed)[job.rank]
        x, dy, mask, _ = (part if part is None else part.to(job.device) for part in batch)
        pairs.append([x.clone().requires_grad_() for _ in range(2)])
        twin(pairs[-1][1], mask=mask).backward(dy)
        with job.api.masked(layer, lambda name, x, mask=mask: mask):
            loss = loss + (checkpoint(layer, pairs[-1][0], use_reentrant=reentrant) * dy).sum()
    loss.backward()
    for actual, expected in [*pairs, (layer.weight, twin.weight)]:
        assert_close(actual.grad, expected.grad, 2e-5)


def on_device(job, **options):
    x, dy, mask, _ = unequal_batches(job, masked=True, **options)[job.rank]
    return x.nan_to_num().to(job.device).requires_grad_(), dy.nan_to_num().to(job.device), mask.to(job.device)


@pytest.mark.parametrize("wrapper", [*WRAPPERS, "opaque"])
@pytest.mark.parametrize("training", [False, True])
def test_a_block_around_backward_is_not_that_of_the_recomputation(job, wrapper, training):
    layer, (x, dy, mask) = randomise(job.layer()).train(training), on_device(job)
    [expected] = torch.autograd.grad(layer(x).sin(), x, dy)
    y = WRAPPERS.get(wrapper, OpaqueRecompute.apply)(lambda x: layer(x).sin(), x)
    with job.api.masked(layer, mask):
        y.backward(dy)
    assert_close(x.grad, expected, 2e-5)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_recomputation_has_the_values_that_its_mask_had(job, reentrant):
    """The function draws random numbers before a dropout does, and its buffer is filled again before backward."""
    layer, gradients = randomise(job.layer()), []
    for wrap in (lambda function, x: function(x), functools.partial(checkpoint, use_reentrant=reentrant)):
        torch.manual_seed(0)
        x, dy, buffer = on_device(job)
        with job.api.masked(layer, lambda name, x, buffer=buffer: buffer & (torch.rand(()).item() < 2)):
            y = wrap(lambda x: layer(x).sin() * (torch.rand(x.shape) < 0.5).to(x.device), x)
        buffer.fill_(True)
        y.backward(dy)
        gradients.append(x.grad)
    assert_close(gradients[1], gradients[0], 2e-5)


def test_each_thread_has_its_own_mask(job):
    layer, (x, _, mask) = randomise(job.layer()).eval(), on_device(job)
    with job.api.masked(layer, mask), ThreadPoolExecutor(1) as other:
        outputs = [other.submit(layer, x).result(), layer(x)]
        outputs += [other.submit(under, job.api.masked(layer, ~mask), layer, x).result(), layer(x)]
    for y, own in zip(outputs, [None, mask, ~mask, mask]):
        assert torch.equal(y, layer(x, mask=own))


def test_a_mask_that_does_not_fit_names_the_layer_and_the_remedy(job):
    model = nn.ModuleDict({"conv_norm": job.layer()})
    before, x = snapshot(model), torch.randn(2, 3, 5).to(job.device)
    for mask, error, words in [(x[:, 0, 1:] > 0, ValueError, r"shape \(2, 4\)"), (x[:, 0].long(), TypeError, "!= 0")]:
        with pytest.raises(error, match=rf"layer 'conv_norm'.*{words}.*function \(name, input\)"):
            under(job.api.masked(model, mask), model["conv_norm"], x)
    with pytest.raises(TypeError, match="masked got a list"):
        under(job.api.masked(model, [True]), model["conv_norm"], x)
    with pytest.warns(UserWarning, match="no synchronised layer"):
        under(job.api.masked(nn.BatchNorm1d(3), x[:, 0] > 0), torch.sin, x)
    assert_unchanged(model, before)
    check_step(job, model["conv_norm"], unequal_batches(job))
