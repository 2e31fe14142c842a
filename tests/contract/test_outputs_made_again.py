"""`fuse(recompute=True)` lets go of outputs, and gives the same bits as without it."""

import copy
import gc
import itertools
from unittest import mock

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from syncbn_adapters._torch.fuse.passes import _OnCuda
from syncbn_adapters._torch.fuse.recipes import Recipe
from tests.drop_in.random_operations import unseen
from tests.rig.oracle import assert_close, make_batch, randomise

pytestmark = [
    pytest.mark.layer_only,
    pytest.mark.layout("2"),
    pytest.mark.sweep("kernels"),
    pytest.mark.filterwarnings("ignore:fuse.recompute", "ignore:fuse joined no"),
]
CAN_RECOMPUTE = torch.__version__ >= "2.10"  # before that it steps aside, and the numbers must still be right
# On CUDA only `recompute` runs our activation in place of torch's, which has other last bits.
with_one_activation = mock.patch.object(_OnCuda, "activates_faster", True)


class Two(nn.Module):
    """`between(y, weight)` takes the first layer's output to the second layer."""

    def __init__(self, between):
        super().__init__()
        self.first = nn.Sequential(randomise(nn.BatchNorm1d(3)), nn.SiLU())
        self.between, self.second = between, nn.BatchNorm1d(3)
        self.weight = nn.Parameter(torch.randn(3, 1))

    def forward(self, x):
        y = self.first(x)
        self.memory = StorageWeakRef(y.untyped_storage())
        return self.second(self.between(y, self.weight))


def scale(y, weight):
    return y * weight


def both_ways(job, between=scale):
    model = job.api.convert(Two(between).to(job.device), scope="global")
    return job.api.fuse(copy.deepcopy(model)), job.api.fuse(model, recompute=True)


def batch(job):
    x, dy, *_ = make_batch(job.rank, (job.rank + 2, 3, 5))
    return x.to(job.device).requires_grad_(), dy.to(job.device)


@with_one_activation
def compare(job, between=scale, *, lets_go, run=lambda model, x: model(x), meanwhile=lambda model: None):
    results = []
    for model, expected in zip(both_ways(job, between), [False, lets_go and CAN_RECOMPUTE]):
        x, dy = batch(job)
        with job.traffic() as sent:
            y = run(model, x)
            assert lets_go is None or model.memory.expired() == expected
            meanwhile(model)
            y.backward(dy, retain_graph=True)
            y.backward(dy)
        results.append([y, x.grad, *(parameter.grad for parameter in model.parameters()), torch.tensor(sent)])
    assert all(map(torch.equal, *results))


class Scale(torch.autograd.Function):
    @staticmethod
    def forward(ctx, y, weight):
        ctx.save_for_backward(y, None, weight)
        return y * weight

    @staticmethod
    def backward(ctx, dy):
        y, _, weight = ctx.saved_tensors
        return dy * weight, (dy * y).sum((0, 2))[:, None]


def test_an_output_goes_whoever_saved_it_or_a_view_of_it(job):
    for between in [
        scale,
        Scale.apply,
        lambda y, weight: y * (y.mean(2, keepdim=True) * weight).sigmoid() * y,
        lambda y, weight: (y[1:].transpose(1, 2) * weight.T).transpose(1, 2).sum(0) + y,
    ]:
        compare(job, between, lets_go=True)


def without_grad(y):
    with torch.no_grad():
        y.mul_(2)


def test_an_output_changed_in_place_is_kept(job):
    changes = [
        lambda y: y.mul_(2),
        lambda y: y[0].mul_(2),
        lambda y: y.detach().neg_(),
        without_grad,
        lambda y: y.data.clamp_(max=1),
        lambda y: y.data[-1, -1, -1:].add_(1),
        lambda y: y.data.copy_(y.data.flip(0)),
    ]
    for change in changes:
        compare(job, lambda y, weight, change=change: (change(y), y * weight)[1], lets_go=False)
    compare(job, lambda y, weight: setattr(y, "data", y.data.sign()) or y * weight, lets_go=None)


def test_autograd_still_sees_a_saved_tensor_change(job):
    for change in (lambda y, weight: y.detach().add_(1), lambda y, weight: weight.detach().add_(1)):
        _, model = both_ways(job, lambda y, weight, change=change: (y * weight, change(y, weight))[0])
        x, dy = batch(job)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            model(x).backward(dy)


def test_a_changed_input_is_an_error_and_a_changed_bias_is_not(job):
    compare(job, lets_go=True, meanwhile=lambda model: model.first[0].bias.detach().add_(1))
    (_, model), (x, dy) = both_ways(job), batch(job)
    y = model(x)
    x.detach().add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        torch.autograd.grad(y, [model.weight] if CAN_RECOMPUTE else [x], dy)


def test_it_steps_aside_for_checkpoints_and_hooks(job):
    def hooked(function, *arguments):
        with torch.autograd.graph.saved_tensors_hooks(lambda t: [t], lambda packed: packed[0]):
            return function(*arguments)

    compare(job, lets_go=False, run=hooked)
    compare(job, lambda y, weight: hooked(scale, y, weight), lets_go=False)
    for reentrant in (False, True):
        compare(job, lets_go=None, run=lambda model, x, r=reentrant: checkpoint(model, x, use_reentrant=r))
        compare(job, lambda y, weight, r=reentrant: checkpoint(scale, y, weight, use_reentrant=r), lets_go=None)


def test_second_derivatives(job):
    def penalty(model, x):
        [slope] = torch.autograd.grad(model(x).sin().sum(), x, create_graph=True)
        return slope.square()

    compare(job, lets_go=None, run=penalty)


def test_a_masked_layer_that_nothing_was_joined_with(job):
    x, dy, mask, _ = (
        part if part is None else part.to(job.device) for part in make_batch(job.rank, (4, 3, 5), masked=True)
    )
    gradients = []
    for recompute in (False, True):
        first, second = job.api.fuse(nn.ModuleList([randomise(job.layer()), job.layer()]), recompute=recompute)
        y = second(first(x.requires_grad_(), mask=mask).sin(), mask=mask)
        gradients.append(torch.autograd.grad(y, x, dy)[0])
    assert torch.equal(*gradients)


def test_nothing_outlives_the_backward_pass(job):
    (_, model), (x, dy) = both_ways(job), batch(job)
    gc.disable()
    try:
        hidden = x * 2
        memory, y = StorageWeakRef(hidden.untyped_storage()), model(hidden)
        del hidden
        y.backward(dy)
        assert memory.expired()
    finally:
        gc.enable()
    model(y).sum()  # it looks back over a graph that has been freed


def test_an_output_that_is_padded_goes_unless_the_copy_has_been_written_to(job):
    def padded(pad, change=lambda p: None, value=0.0):
        def between(y, weight):
            change(copy := nn.functional.pad(y, pad, value=value))
            memory.append(StorageWeakRef(copy.untyped_storage()))
            return (copy * weight)[..., :5]

        return between

    for between, lets_go in [
        (padded((0, 0)), True),
        (padded((2, 1, 0, 0)), True),
        (padded((-1, 1)), False),
        (padded((1, 1), value=2.0), False),
        (padded((1, 1), lambda p: p.data[0, 0, :1].add_(1)), False),
        (padded((1, 1), lambda p: p.data[0, 0, 1:2].add_(1)), False),
    ]:
        memory, expired = [], []
        compare(job, between, lets_go=None, meanwhile=lambda _: expired.append(memory[-1].expired()))  # noqa: B023
        assert expired == [False, lets_go and CAN_RECOMPUTE]


@pytest.mark.parametrize("shape", [(2, 3, 4, 5), (2, 3, 1, 1), (1, 1, 4, 5), (2, 3, 5), (2, 3, 2, 1, 4)])
@with_one_activation
def test_a_padded_output_is_made_again_in_any_layout(job, shape):
    def gradients(recompute, pad, lay_out, lay_out_copy):
        first, second = (job.api.SyncBatchNorm(width, scope="global").to(job.device) for width in (shape[1], 1))
        job.api.fuse(nn.ModuleList([randomise(first), second]), recompute=recompute)
        x = lay_out(make_batch(job.rank, shape).x.to(job.device)).requires_grad_()
        padded = nn.functional.pad(nn.functional.silu(first(x)), pad)
        padded.data = lay_out_copy(padded.data)
        weight = torch.linspace(1, 2, padded.numel()).view(padded.shape).to(job.device).requires_grad_()
        memory, y = StorageWeakRef(padded.untyped_storage()), second((padded * weight).reshape(1, 1, -1))
        del padded
        assert memory.expired() == (recompute and CAN_RECOMPUTE)
        return torch.autograd.grad(y, (x, weight), make_batch(job.rank, y.shape).dy.to(job.device))

    def channels_last(tensor):
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)

    layouts = torch.Tensor.contiguous, channels_last
    for ways in itertools.product([(1, 2), (0, 1, 1, 0), (0, 0, 2, 0, 1, 1)], layouts, (lambda same: same, *layouts)):
        assert all(map(torch.equal, gradients(False, *ways), gradients(True, *ways)))


class Tower(nn.Module):
    def __init__(self, depth, activation, is_explicit):
        super().__init__()
        self.norms = nn.ModuleList(randomise(nn.BatchNorm1d(3), seed) for seed in range(depth))
        self.weight = nn.Parameter(torch.linspace(0.5, 1.5, 3)[:, None])
        self.activation, self.is_explicit = activation, is_explicit

    def forward(self, x):
        self.memory = []
        for norm in self.norms:
            hidden = x * self.weight
            x = norm(hidden, residual=x) if self.is_explicit else self.activation(norm(hidden).add_(x))
            self.memory.append(StorageWeakRef(x.untyped_storage()))
        return x * x.amax(2, keepdim=True)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("activation", [nn.ReLU(inplace=True), nn.SiLU(), None], ids=str)
def test_residual_blocks_are_each_made_once_and_with_the_same_bits(job, activation, dtype):
    results, made, depth = [], [], 19
    for recompute in (False, True):
        model = job.api.convert(Tower(depth, activation, activation is None).to(job.device, dtype))
        x, dy = (tensor.detach().to(dtype) for tensor in batch(job))
        y = job.api.fuse(model, recompute=recompute)(x.requires_grad_())
        kept = [index for index, memory in enumerate(model.memory) if not memory.expired()]
        assert kept == ([8, 17, 18] if recompute and CAN_RECOMPUTE else list(range(depth)))
        with mock.patch.object(Recipe, "_make", autospec=True, side_effect=Recipe._make) as make:
            results.append(torch.autograd.grad(y, [x, *model.parameters()], dy))
        made.append(make.call_count)
    assert all(map(torch.equal, *results))
    assert (16 <= made[1] <= 16 + made[0]) == CAN_RECOMPUTE  # without `recompute`, only the sums before a SiLU


@with_one_activation
def test_half_precision_outputs_have_the_bits_that_amax_looks_for(job):
    gradients = []
    for model in both_ways(job, lambda y, weight: y.amax(2, keepdim=True) * weight + y):
        x, dy = (tensor.detach().bfloat16() for tensor in batch(job))
        gradients += torch.autograd.grad(model.bfloat16()(x.requires_grad_()), x, dy)
    assert torch.equal(*gradients) and gradients[0].isfinite().all()


@with_one_activation
def test_a_write_that_begins_in_a_late_step_gives_the_same_or_an_error(job):
    def between(y, weight):
        y.data.add_(shift)
        return y * weight

    gradients = []
    for model in both_ways(job, between):
        x, dy = batch(job)
        shift = 0.0
        model(x).backward(dy)
        shift = 1.0
        if job.device.type == "cuda" and job.api.describe(model).layers[0].recompute:  # the host did not wait to hear
            with job.api.unsynced(), pytest.raises(RuntimeError, match="Run the step again"):
                model(x).backward(dy)
        gradients += torch.autograd.grad(model(x), model.weight, dy)
    assert torch.equal(*gradients)


def test_a_function_that_is_defined_in_forward_does_not_leak(job):
    def between(y, weight):
        enclosed = y.detach() + 1
        memory.append(StorageWeakRef(enclosed.untyped_storage()))

        class Inner(torch.autograd.Function):
            forward = staticmethod(lambda ctx, y: y * enclosed)
            backward = staticmethod(lambda ctx, dy: dy * enclosed)

        return Inner.apply(y) * weight

    memory = []
    compare(job, between, lets_go=None)
    gc.collect(), gc.collect()  # a class is a cycle
    assert [reference.expired() for reference in memory] == [True, True]


class Block(nn.Module):
    """`meddle(moment, tensor)` is given the norm's output, the sum and the residual."""

    def __init__(self, meddle):
        super().__init__()
        self.first, self.second = randomise(nn.BatchNorm1d(3)), nn.BatchNorm1d(3)
        self.weight, self.meddle = nn.Parameter(torch.linspace(0.5, 1.5, 3)[:, None]), meddle

    def forward(self, x):
        skip = x * 2
        z = self.first(skip * self.weight)
        self.meddle("output", z)
        total = z + skip
        self.meddle("sum", total)
        self.meddle("residual", skip)
        y = self.second(nn.functional.silu(total) * self.weight)
        self.meddle("late", skip)
        return y


@pytest.mark.parametrize("recompute", [False, True])
@pytest.mark.parametrize("when", ["output", "sum", "residual", "late"])
def test_a_write_from_cpp_around_a_sum_gives_the_same_or_an_error(job, when, recompute):
    def meddle(moment, tensor):
        if moment == when:
            unseen(lambda tensor: tensor.data.add_(0.5), tensor)

    converted = job.api.convert(Block(meddle).to(job.device), scope="global")
    fused, (x, dy) = job.api.fuse(copy.deepcopy(converted), recompute=recompute), batch(job)
    if when == "late" and CAN_RECOMPUTE:
        with job.api.unsynced(), pytest.raises(RuntimeError, match="residual of layer 'first' has been modified"):
            fused(x).backward(dy)
    else:
        assert_close(*(torch.autograd.grad(model(x), x, dy)[0] for model in (fused, converted)), 2e-5)


def test_a_write_from_cpp_before_the_activation_and_a_checkpoints_end_there(job):
    def with_a_write(layer, x):
        unseen(lambda z: z.data.add_(0.5), z := layer(x))
        return z

    for first_part in (with_a_write, lambda layer, x: checkpoint(layer, x, use_reentrant=True)):
        gradients = []
        for layer in (randomise(job.layer()), job.api.fuse(randomise(job.layer()), recompute=True)):
            x, dy = batch(job)
            nn.functional.silu(first_part(layer, x)).backward(dy)
            gradients.append(x.grad)
        assert_close(*gradients, 2e-5)
