"""`fuse` joins by what happens to a norm's output, and a model stays the same function whatever is done to it."""

import copy
import functools
import io
import pickle
import warnings

import pytest
import torch
from torch import fx, nn
from torch.distributed._composable import checkpoint as composable_checkpoint
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from syncbn_adapters.torch_distributed import SyncBatchNorm, convert, describe, fuse, revert
from tests.drop_in.models import CallsFunctional, Residual, check_against_one_process, check_changing_hooks
from tests.drop_in.random_operations import unseen
from tests.rig.oracle import ACTIVATIONS, assert_close, assert_unchanged, make_batch, randomise, snapshot

pytestmark = pytest.mark.filterwarnings("ignore:fuse joined no layer", "ignore:fuse.recompute")
SHOWS_SAVED_TENSORS = torch.__version__ >= "2.10"
SHOWS_HOOKS = hasattr(torch._C._autograd, "_top_saved_tensors_default_hooks")  # else a checkpoint is like any other


class Unit(nn.Module):
    """`then(z, x)` is given the norm's output."""

    def __init__(self, then=None):
        super().__init__()
        self.conv, self.bn, self.act = nn.Conv2d(3, 3, 1), randomise(nn.BatchNorm2d(3)), nn.SiLU()
        self.drop, self.then = nn.Identity(), then

    def forward(self, x):
        z = self.bn(self.conv(x))
        return self.act(self.drop(z)) if self.then is None else self.then(z, x)


def sequence():
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.SiLU(), nn.Conv2d(3, 3, 1))


def twins(build, **options):
    plain = build().double()
    return fuse(convert(copy.deepcopy(plain)), **options), plain


def activations(model):
    return [layer.activation for layer in describe(model).layers]


def batch():
    x, dy, *_ = make_batch(1, (4, 3, 2, 2), torch.float64)
    return x.requires_grad_(), dy


def step(model):
    x, dy = batch()
    y = model(x)
    gradients = torch.autograd.grad(y, [x, *model.parameters()], dy, allow_unused=True)
    return [y, *(gradient for gradient in gradients if gradient is not None), *model.state_dict().values()]


def assert_same(model, plain):
    results, expected = step(model), step(plain)
    assert len(results) == len(expected)
    for actual, wanted in zip(results, expected):
        assert_close(actual, wanted, 1e-11)


@pytest.mark.layout("2")
@pytest.mark.sweep("kernels")
@pytest.mark.parametrize("recompute", [False, True])
def test_a_fused_model_matches_one_process(job, recompute):
    units = [nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), act) for act in ACTIVATIONS]
    plain = nn.Sequential(*units, Residual(), CallsFunctional(3))
    model = check_against_one_process(job, plain, wrap=lambda model: job.api.fuse(model, recompute=recompute))
    names = ["relu", "relu6", "leaky_relu(-0.3)", "silu", "hardswish", "gelu", "gelu_tanh"]
    assert activations(model) == [*names, "relu", "relu", "leaky_relu(0.3)"]


def with_a_look(z, x):
    assert z.shape == x.shape and len(z) == z.size(0) and z.dim() == 4 and z.dtype == x.dtype and z.requires_grad
    return functional.gelu(functional.dropout(z.contiguous().double(), 0.0), approximate="tanh")


SCRIPTED = torch.jit.CompilationUnit("def mish(z):\n  return z * z.exp().log1p().tanh()\n").mish
USES = {
    "with a look": (with_a_look, "gelu_tanh", "gelu_tanh"),
    "by keyword": (lambda z, x: functional.leaky_relu(input=z, negative_slope=0.5), "leaky_relu(0.5)", "leaky_relu"),
    "hardtanh": (lambda z, x: functional.hardtanh(z, 0, 6), "relu6", "relu6"),
    "twice": (lambda z, x: functional.silu(z) * z, "silu", "silu"),
    "sum": (lambda z, x: z.add_(x).relu_(), "relu", "add, relu"),
    "other limits": (lambda z, x: functional.hardtanh(z, 0, 5), None, "hardtanh"),
    "unknown": (lambda z, x: functional.mish(z), None, "mish"),
    "in a list": (lambda z, x: torch.cat([z, z]).relu()[2:6], None, "cat"),
    "sum, unknown": (lambda z, x: (x + z).tanh(), None, "add, tanh"),
    "sum with what nothing keeps": (lambda z, x: functional.silu(z + (x + 1)), None, "add, silu"),
    "changed": (lambda z, x: z.mul_(2).relu(), None, "mul_"),
    "returned": (lambda z, x: z, None, "grad"),
}


@pytest.mark.parametrize("use", USES)
def test_describe_says_what_took_the_output(use):
    then, *expected = USES[use]
    model, plain = twins(lambda: Unit(then))
    assert describe(model).layers[0].taken_by is None
    assert_same(model, plain)
    [layer] = describe(model).layers
    assert [layer.activation, layer.taken_by] == expected and layer.taken_by in repr(describe(model))


def test_torchscript_may_read_the_output_before_or_after_the_activation():
    for then in (lambda z, x: SCRIPTED(z) + functional.silu(z), lambda z, x: functional.silu(z) + SCRIPTED(z)):
        model, plain = twins(functools.partial(Unit, then), recompute=True)
        for _ in range(3):
            assert_same(model, plain)


@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("activation", [*ACTIVATIONS, nn.SiLU(inplace=True)], ids=str)
def test_an_activations_input_is_freed_from_the_first_step(activation, adds):
    memory = []

    def then(z, x):
        given = z + x if adds else z
        y = activation(given)
        memory.append(StorageWeakRef(unseen(torch.Tensor.untyped_storage, given)))  # a second use would keep it
        return y + 1

    model, plain = twins(lambda: Unit(then))
    y = model(batch()[0])
    assert y.requires_grad and (memory[0].expired() or (adds and not SHOWS_SAVED_TENSORS))
    plain(batch()[0])
    assert_same(model, plain)


def test_the_gradient_of_a_stored_output_can_be_taken_and_differentiated():
    def gradients(model):
        stored, (x, dy) = [], batch()
        with model.drop.register_forward_hook(lambda module, inputs, output: stored.append(output)):
            loss = (model(x) * dy).sum()
        [first] = torch.autograd.grad(loss, stored, retain_graph=True)
        [slope] = torch.autograd.grad(loss, stored, create_graph=True)
        return first, *torch.autograd.grad(slope.square().sum(), [*stored, x])

    model, plain = twins(Unit)
    for actual, expected in zip(gradients(model), gradients(plain)):
        assert_close(actual, expected, 1e-11)
    assert activations(model) == ["silu"]


@pytest.mark.parametrize("store", [copy.copy, lambda z: pickle.loads(pickle.dumps(z)), nn.Parameter, repr])
def test_an_output_that_is_stored_is_an_ordinary_tensor(store):
    z = fuse(SyncBatchNorm(3).double())(batch()[0])
    stored = store(z)
    assert type(z) is torch.Tensor and not vars(z) and "Watched" not in f"{type(stored)} {stored}"
    torch.save(fuse(SyncBatchNorm(3))(torch.randn(2, 3)), file := io.BytesIO())
    assert b"syncbn" not in file.getvalue()


def test_a_layer_with_its_own_activation_takes_no_second():
    model = fuse(nn.Sequential(SyncBatchNorm(3, activation="relu"), nn.SiLU()).double())
    assert_same(model, nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.SiLU()).double())
    assert activations(model) == ["relu"]


HOOKS = {
    "register_forward_pre_hook": lambda module, inputs: inputs[0] + 1,
    "register_forward_hook": lambda module, inputs, output: output * 2,
    "register_full_backward_hook": lambda module, gradients, _: (gradients[0] * 3,),
    "register_full_backward_pre_hook": lambda module, gradients: (gradients[0] * 3,),
    "register_backward_hook": lambda module, gradients, _: (gradients[0].clamp(min=0), *gradients[1:]),
}


@pytest.mark.filterwarnings("ignore:Using a non-full backward hook")
@pytest.mark.parametrize("name", ["bn", "drop", "act"])
@pytest.mark.parametrize("register", HOOKS)
def test_a_hook_does_what_it_would_have_for_as_long_as_it_is_there(name, register):
    model, plain = twins(Unit)
    assert_same(model, plain)
    handles = [getattr(getattr(twin, name), register)(HOOKS[register]) for twin in (model, plain)]
    assert_same(model, plain)
    for handle in handles:
        handle.remove()
    assert_same(model, plain)
    assert activations(model) == ["silu"]


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("activation", [*ACTIVATIONS, nn.SiLU(inplace=True), nn.ReLU6(inplace=True)], ids=str)
def test_hooks_may_come_and_go_before_a_recomputation(activation, reentrant):
    model, plain = twins(Unit)
    model.act = plain.act = activation
    check_changing_hooks(model, plain, "bn", functools.partial(checkpoint, use_reentrant=reentrant))
    assert activations(model) != [None] or not (reentrant or SHOWS_HOOKS)


def test_so_they_may_under_a_wrapper_that_hides_its_calls():
    model, plain = twins(lambda: nn.Sequential(Unit(), Unit()))
    check_changing_hooks(composable_checkpoint(model), plain, "0.bn", lambda function, x: function(x), retains=False)
    assert activations(model) == ["silu" if SHOWS_HOOKS else None] * 2


@pytest.mark.layout("2")
@pytest.mark.parametrize("activation", [nn.SiLU(), nn.ReLU(inplace=True)], ids=str)
def test_a_hook_on_one_rank_changes_no_message_of_a_gradient_penalty(job, activation):
    def penalised(model):
        x, dy, *_ = make_batch(job.rank, (job.rank + 2, 3, 2, 2), torch.float64)
        with job.traffic() as sent:
            [slope] = torch.autograd.grad(model(x.requires_grad_()), x, dy, create_graph=True)
            slope.square().sum().backward()
        return x.grad, sent

    torch.manual_seed(0)
    model = job.api.convert(nn.Sequential(Unit(), Unit(lambda z, x: activation(z))).double())
    expected, messages = penalised(model)
    if job.rank == 0:
        model[1].bn.register_forward_hook(lambda module, inputs, output: output.mean().item() and None)
    actual, sent = penalised(job.api.fuse(model))
    assert_close(actual, expected, 1e-11)
    assert sent == messages and (activations(model)[1] is None) == (job.rank == 0)


@pytest.mark.parametrize(
    ("owner", "name", "then"),
    [
        (functional, "gelu", lambda z, x: nn.GELU()(z)),
        (functional, "silu", lambda z, x: nn.SiLU()(z)),
        (functional, "max_pool2d", lambda z, x: functional.max_pool2d(z, 1)),
        (nn.ReLU, "forward", lambda z, x: nn.ReLU()(z)),
        (torch.Tensor, "relu", lambda z, x: z.relu()),
        (torch.Tensor, "split", lambda z, x: torch.cat(z.split(1))),
        (functional, "leaky_relu", None),
    ],
)
def test_a_patched_function_runs_once(monkeypatch, owner, name, then):
    model, plain = twins(lambda: Unit(then) if then else CallsFunctional(3))
    original = getattr(owner, name)

    @functools.wraps(original)
    def patched(*args, **kwargs):
        result = original(*args, **kwargs)
        return result[::-1] if isinstance(result, tuple) else result * 2

    assert_same(model, plain)
    monkeypatch.setattr(owner, name, patched)
    assert_same(model, plain)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model[:2],
        lambda model: model[1:],
        lambda model: nn.Sequential(*model),
        lambda model: model.insert(2, nn.Tanh()),
        lambda model: setattr(model, "2", nn.GELU()) or model,
        lambda model: setattr(model, "1", nn.GroupNorm(1, 3).double()) or model,
        lambda model: model.eval(),
        nn.SyncBatchNorm.convert_sync_batchnorm,
        fx.symbolic_trace,
    ],
    ids=["head", "tail", "rebuilt", "insert", "other activation", "other norm", "eval", "torch's converter", "fx"],
)
def test_surgery_after_fuse_changes_only_what_it_would_have(change):
    assert_same(*map(change, twins(sequence)))


def test_classes_and_state_are_untouched_and_revert_leaves_nothing():
    model, plain = twins(lambda: nn.Sequential(Residual(), sequence()))
    assert [type(module) for module in (model, *model)] == [nn.Sequential, Residual, nn.Sequential]
    assert_unchanged(model, snapshot(plain))
    assert fuse(fuse(model, recompute=True)) is model and not describe(model).layers[0].recompute
    revert(model)
    assert [(type(m), vars(m).keys()) for m in model.modules()] == [(type(m), vars(m).keys()) for m in plain.modules()]
    assert b"syncbn" not in pickle.dumps(model)
    assert_same(torch.jit.script(model), plain)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), convert])
def test_a_copy_stays_fused(duplicate):
    model, plain = twins(lambda: nn.Sequential(sequence(), Unit()), recompute=True)
    assert_same(model, plain)
    assert_same(model := duplicate(model), plain)
    assert [(layer.activation, layer.recompute) for layer in describe(model).layers] == [("silu", True)] * 2


def test_without_gradients_it_joins_and_in_inference_mode_it_does_not():
    (model, plain), (x, _) = twins(Unit), batch()
    for mode, expected in ((torch.no_grad, ["silu"]), (torch.inference_mode, [None])):
        with mode():
            assert_close(model(x), plain(x), 1e-12)
        assert activations(model) == expected


def test_it_says_once_that_it_has_joined_nothing():
    for then, count in ((lambda z, x: z.tanh(), 1), (None, 0)):
        model, _ = twins(lambda then=then: nn.Sequential(Unit(lambda z, x: z.sin()), Unit(then)))
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            step(model), step(model)
        assert ["joined no layer of this Sequential" in str(one.message) for one in caught] == [True] * count


def test_bad_arguments():
    with pytest.raises(TypeError, match="fuse got a list"):
        fuse([])
    with pytest.warns(UserWarning, match="convert it first"):
        assert type(fuse(sequence())) is nn.Sequential
