"""`fuse` joins what it can prove, and a model stays the same function whatever is done to it afterwards."""

import copy
import importlib.util
import pickle

import pytest
import torch
from torch import fx, nn
from torch.nn import functional

from syncbn_adapters.torch_distributed import SyncBatchNorm, convert, describe, fuse, revert
from tests.drop_in.models import CallsSuper, Residual, check_against_one_process, check_changing_hooks
from tests.rig.oracle import ACTIVATIONS, assert_close, assert_unchanged, make_batch, snapshot


class Unit(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.bn, self.drop, self.act = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Identity(), nn.SiLU()


class Nested(Unit):
    def forward(self, x):
        return self.conv(self.act(self.bn(self.conv(x))))


class InSteps(Unit):
    def forward(self, x):
        x = self.bn(x)
        x = self.drop(x)
        x = self.conv(self.act(x))
        return x


class NamedOnce(Unit):
    def forward(self, x):
        normalised = self.bn(x)
        activated = self.act(normalised)
        return activated + x


class BuildsALayerOnTheWay(Unit):
    def forward(self, x):
        x = self.bn(self.prepare(x))
        return self.last(self.act(x))

    def prepare(self, x):
        self.last = torch.sin
        return x


class InABranchOfAHelper(Unit):
    def forward(self, x):
        return self.__helper(x)

    def __helper(self, x, times=2, *, gain=3):
        for _ in range(times):
            if x.sum().isfinite():
                x = self.act(self.bn(x))
        return x * gain


class CallsSuperFirst(Nested):
    def forward(self, x):
        return self.act(self.bn(super().forward(x)))


class AlsoUsedAlone(Unit):
    def forward(self, x):
        return self.act(self.bn(x)) + self.bn(2 * x) + self.act(x)


class WithAFunction(Unit):
    def forward(self, x):
        x = self.bn(x)
        return functional.silu(x)


class OutputUsedAgain(Unit):
    def forward(self, x):
        y = self.bn(x)
        z = self.act(y)
        return y + z


class OutputAddedTo(Unit):
    def forward(self, x):
        y = self.bn(x)
        z = self.act(y)
        y += z
        return x + z


class OutputInAClosure(Unit):
    def forward(self, x):
        def peek():
            return y

        y = self.bn(x)
        y = self.act(y)
        return peek()


class OutputKeptTwice(Unit):
    def forward(self, x):
        y = x = self.bn(x)
        y = self.act(y)
        return x + y


class OutputInAnAttribute(Unit):
    def forward(self, x):
        self.y = self.bn(x)
        self.z = self.act(self.y)
        return self.y + self.z


class OutputReadFinally(Unit):
    def forward(self, x):
        try:
            y = self.bn(x)
            return self.act(y)
        finally:
            self.conv.bias.data += y.min().detach()


class SomethingBetween(Unit):
    def forward(self, x):
        return self.act(self.conv(self.bn(x)))


class Backwards(nn.Sequential):
    def forward(self, x):
        return self[0](self[1](x))


def sequence():
    return nn.Sequential(nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.SiLU(), nn.Conv2d(3, 3, 1))


def sharing_an_activation():
    return nn.Sequential(nn.BatchNorm2d(3), act := nn.SiLU(), nn.Conv2d(3, 3, 1), act)


def twins(build):
    plain = build().double()
    return fuse(convert(copy.deepcopy(plain))), plain


def activations(model):
    return [layer.activation for layer in describe(model).layers]


def step(model):
    """The results of one step, and whether torch's SiLU took part."""
    x, dy, *_ = make_batch(1, (4, 3, 2, 2), torch.float64)
    y = model(x.requires_grad_())
    nodes = [y.grad_fn]
    for node in nodes:
        nodes += [parent for parent, _ in node.next_functions if parent is not None]
    gradients = torch.autograd.grad(y, [x, *model.parameters()], dy, allow_unused=True)
    results = [y, *(gradient for gradient in gradients if gradient is not None), *model.state_dict().values()]
    return results, any("Silu" in node.name() for node in nodes)


def assert_same(model, plain, joined):
    (results, ran_silu), (expected, _) = step(model), step(plain)
    assert len(results) == len(expected) and (joined is None or ran_silu != joined)
    for actual, wanted in zip(results, expected):
        assert_close(actual, wanted, 1e-11)


@pytest.mark.layout("2")
@pytest.mark.sweep("kernels")
@pytest.mark.parametrize("recompute", [False, True])
def test_a_fused_model_matches_one_process(job, recompute):
    units = [nn.Sequential(nn.Conv2d(3, 3, 3, padding=1), nn.BatchNorm2d(3), act) for act in ACTIVATIONS]
    plain = nn.Sequential(*units, Residual(), InSteps())
    model = check_against_one_process(job, plain, wrap=lambda model: job.api.fuse(model, recompute=recompute))
    names = ["relu", "relu6", "leaky_relu(-0.3)", "silu", "hardswish", "gelu", "gelu_tanh"]
    assert activations(model) == [*names, "relu", None, "silu"]


@pytest.mark.parametrize(
    "build", [sequence, Nested, InSteps, NamedOnce, BuildsALayerOnTheWay, InABranchOfAHelper, WithAFunction]
)
def test_what_is_joined(build):
    model, plain = twins(build)
    assert activations(model) == ["silu"]
    assert_same(model, plain, joined=True)


@pytest.mark.parametrize("build", [CallsSuperFirst, AlsoUsedAlone])
def test_other_calls_of_the_same_modules_stay_as_they_were(build):
    model, plain = twins(build)
    assert activations(model) == ["silu"]
    assert_same(model, plain, joined=False)


@pytest.mark.parametrize(
    "build",
    [
        OutputUsedAgain,
        OutputAddedTo,
        OutputInAClosure,
        OutputKeptTwice,
        OutputInAnAttribute,
        OutputReadFinally,
        SomethingBetween,
        sharing_an_activation,
        lambda: Backwards(nn.BatchNorm2d(3), nn.SiLU()),
        lambda: nn.Sequential(CallsSuper(3), nn.SiLU()),
        lambda: nn.Sequential(nn.BatchNorm2d(3), type("Mine", (nn.SiLU,), {})()),
    ],
)
def test_what_is_left_alone(build):
    model, plain = twins(build)
    assert activations(model) == [None] and type(model) is type(plain)
    if build is not OutputAddedTo:  # which changes what SiLU has saved
        assert_same(model, plain, joined=False)


def test_a_layer_with_its_own_activation_takes_no_second():
    model = fuse(nn.Sequential(SyncBatchNorm(3, activation="relu"), nn.SiLU()).double())
    assert_same(model, nn.Sequential(nn.BatchNorm2d(3), nn.ReLU(), nn.SiLU()).double(), joined=False)


HOOKS = {
    "register_forward_pre_hook": lambda module, inputs: inputs[0] + 1,
    "register_forward_hook": lambda module, inputs, output: output * 2,
    "register_full_backward_hook": lambda module, gradients, _: (gradients[0] * 3,),
    "register_full_backward_pre_hook": lambda module, gradients: (gradients[0] * 3,),
}


@pytest.mark.parametrize("name", ["bn", "drop", "act"])
@pytest.mark.parametrize("register", HOOKS)
def test_a_hook_parts_them_for_as_long_as_it_is_there(name, register):
    model, plain = twins(InSteps)
    handles = [getattr(getattr(twin, name), register)(HOOKS[register]) for twin in (model, plain)]
    assert activations(model) == [None]
    assert_same(model, plain, joined=False)
    for handle in handles:
        handle.remove()
    assert_same(model, plain, joined=True)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("name", ["bn", "drop", "act"])
@pytest.mark.parametrize("build", [InSteps, InABranchOfAHelper])
def test_hooks_may_come_and_go_before_a_recomputation(build, name, reentrant):
    check_changing_hooks(*twins(build), name, reentrant)


def test_a_global_hook_and_a_patched_forward_part_them_too():
    model, plain = twins(sequence)
    with nn.modules.module.register_module_forward_hook(HOOKS["register_forward_hook"]):
        assert_same(model, plain, joined=False)
    model[2].forward = plain[2].forward = torch.tanh
    assert_same(model, plain, joined=None)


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
    assert_same(*map(change, twins(sequence)), joined=None)


def test_names_state_and_classes_are_kept_and_come_back():
    model, plain = twins(lambda: nn.Sequential(Residual(), sequence()))
    assert [name for name, _ in model.named_modules()] == [name for name, _ in plain.named_modules()]
    assert isinstance(model[0], Residual) and type(model[0]).__name__ == "Residual" and type(model) is nn.Sequential
    assert_unchanged(model, snapshot(plain))
    assert fuse(fuse(model, recompute=True)) is model and not describe(model).layers[0].recompute
    revert(model)
    assert [(type(m), vars(m).keys()) for m in model.modules()] == [(type(m), vars(m).keys()) for m in plain.modules()]
    assert b"syncbn" not in pickle.dumps(model)
    assert_same(torch.jit.script(model), plain, joined=None)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), convert])
def test_a_copy_stays_fused(duplicate):
    model, plain = twins(lambda: nn.Sequential(sequence(), InSteps()))
    model = duplicate(fuse(model, recompute=True))
    assert [layer[-2:] for layer in describe(model).layers] == [("silu", True)] * 2
    assert_same(model, plain, joined=True)


@pytest.mark.parametrize("later", ["", "def (", "x = self.bn(-x)"], ids=["deleted", "broken", "edited"])
def test_source_that_is_not_what_runs_is_not_used(tmp_path, later):
    source = f"from {__name__} import Unit\nclass Mine(Unit):\n def forward(self, x):\n  x = self.bn(x)\n"
    (path := tmp_path / "mine.py").write_text(source := source + "  return self.act(x)\n")
    spec = importlib.util.spec_from_file_location("mine", path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    path.write_text(later and source.replace("x = self.bn(x)", later))
    assert_same(*twins(module.Mine), joined=False)


def test_a_traceback_names_the_users_line():
    model, _ = twins(InSteps)
    with pytest.raises(ValueError, match="has 3 channels") as caught:
        model(torch.ones(2, 4, 1, 1, dtype=torch.float64))
    assert any("self.bn(x)" in str(entry.statement) for entry in caught.traceback)


def test_bad_arguments():
    with pytest.raises(TypeError, match="fuse got a list"):
        fuse([])
    with pytest.warns(UserWarning, match="convert it first"):
        assert type(fuse(sequence())) is nn.Sequential
