"""`fuse` does not trust what it saw earlier, and steps aside where somebody else is looking."""

import contextlib
import ctypes
import functools
import gc
import subprocess
import sys
import threading
from pathlib import Path

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.nn import functional
from torch.utils.checkpoint import checkpoint, checkpoint_sequential

from syncbn_adapters._torch.fuse import watched
from syncbn_adapters.torch_distributed import SyncBatchNorm, convert, describe, fuse
from tests.drop_in.models import CallsFunctional, check_against_one_process
from tests.drop_in.random_boundaries import selectively
from tests.drop_in.random_operations import unseen
from tests.drop_in.test_fuse import SHOWS_HOOKS, Unit, activations, assert_same, batch, twins
from tests.rig.oracle import assert_close, make_batch, randomise

pytestmark = pytest.mark.filterwarnings("ignore:fuse joined no layer", "ignore:fuse.recompute", "ignore:Using a non-")
both_ways = pytest.mark.parametrize("recompute", [False, True])
every_sort = pytest.mark.parametrize(
    "activation", [nn.ReLU(), nn.ReLU(inplace=True), nn.SiLU(), nn.SiLU(inplace=True)], ids=str
)


def followed(then):
    """A second layer makes `recompute` let go of the first one's output."""
    return nn.Sequential(Unit(then), Unit())


def gradients_by_backward(model):
    x, dy = batch()
    model.zero_grad()
    model(x).backward(dy)
    return [x.grad, *(parameter.grad for parameter in model.parameters() if parameter.requires_grad)]


def assert_same_gradients(model, plain):
    for actual, expected in zip(gradients_by_backward(model), gradients_by_backward(plain)):
        assert_close(actual, expected, 1e-11)


# ---- Its history may have changed


class EndsInACheckpoint(nn.Module):
    def __init__(self, activation, adds, reentrant):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3, track_running_stats=False)
        self.activation, self.adds, self.reentrant = activation, adds, reentrant

    def first_part(self, x):
        return self.bn(self.conv(x)) + x if self.adds else self.bn(self.conv(x))

    def forward(self, x):
        return self.activation(checkpoint(self.first_part, x, use_reentrant=self.reentrant))


@pytest.mark.layout("2")
@both_ways
@every_sort
@pytest.mark.parametrize("adds", [False, True])
def test_a_reentrant_checkpoint_that_ends_at_a_norm(job, activation, adds, recompute):
    plain = nn.Sequential(*(EndsInACheckpoint(activation, adds, reentrant) for reentrant in (True, False, True)))
    check_against_one_process(job, plain, wrap=functools.partial(job.api.fuse, recompute=recompute))


@both_ways
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("segments", range(1, 10))
def test_a_sequence_in_any_number_of_segments(segments, reentrant, recompute):
    def build():
        return nn.Sequential(*(m for _ in range(3) for m in (nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.SiLU())))

    model, plain = twins(build, recompute=recompute)
    model.forward = functools.partial(checkpoint_sequential, list(model), segments, use_reentrant=reentrant)
    assert_same_gradients(model, plain)


@pytest.mark.layout("2")
def test_one_rank_keeps_a_checkpoints_output_and_another_norm_runs_before_its_activation(job):
    class Keeps(EndsInACheckpoint):
        def __init__(self):
            super().__init__(nn.SiLU(), False, False)
            self.other = nn.BatchNorm2d(3)

        def forward(self, x):
            z = checkpoint(self.first_part, x, use_reentrant=False)
            vars(self)["kept"] = z if job.rank else None
            return self.other(x.sin()) * self.activation(z)

    check_against_one_process(job, Keeps(), wrap=job.api.fuse)


# ---- Its values may have changed

KEEP = torch.tensor([1.0, 0.0, 1.0])[:, None, None]


@both_ways
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU(True), nn.LeakyReLU(0.2, True), nn.SiLU()], ids=str)
def test_an_activations_output_is_pruned_through_data(activation, adds, recompute):
    def then(z, x):
        y = activation(z + x if adds else z)
        y.data.mul_(KEEP)
        return y

    assert_same(*twins(lambda: followed(then), recompute=recompute))


@both_ways
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("wrap", [lambda f, x: f(x), functools.partial(checkpoint, use_reentrant=False)])
def test_an_activations_input_is_written_to_afterwards(wrap, adds, recompute):
    def then(z, x):
        given = z + x if adds else z
        y = functional.silu(given)
        given.data.mul_(KEEP)
        return y

    for results in zip(*(gradients_of(wrap, twin) for twin in twins(lambda: followed(then), recompute=recompute))):
        assert_close(*results, 1e-11)


def gradients_of(wrap, model):
    x, dy = batch()
    return torch.autograd.grad(wrap(model, x), [x, *model.parameters()], dy)


@pytest.mark.parametrize("kernels", ["native", "aten"])
def test_an_output_that_is_negated_through_data_is_kept(monkeypatch, kernels):
    def then(z, x):
        y = functional.silu(z)
        y.data.neg_()
        return y

    monkeypatch.setenv("SYNCBN_KERNELS", kernels)
    x, dy, *_ = make_batch(1, (2, 3, 8, 8))
    model, plain = (twin.float() for twin in twins(lambda: followed(then), recompute=True))
    assert_close(*(torch.autograd.grad(twin(x), twin[1].conv.weight, dy)[0] for twin in (model, plain)), 2e-4)


@both_ways
def test_a_residual_that_is_overwritten_before_backward(recompute):
    def gradient(model):
        x, dy = batch()
        y = model(skip := x * 2)
        skip.data.zero_()
        return torch.autograd.grad(y, x, dy)[0]

    model, plain = twins(lambda: followed(lambda z, x: functional.silu(z + x)), recompute=recompute)
    if torch.__version__ >= "2.10":  # torch would give the convolution's weight a wrong gradient, and say nothing
        with pytest.raises(RuntimeError, match=r"residual of layer '0\.bn' has been modified .* through \.data"):
            gradient(model)
    for twin in (model, plain):
        twin[0].conv.requires_grad_(False)
    assert_close(gradient(model), gradient(plain), 1e-11)


@both_ways
def test_an_input_that_backward_has_no_use_for_may_be_overwritten(recompute):
    def gradients(model):
        model[0].weight.requires_grad_(False)
        x, dy = batch()
        y = model(x.detach())
        x.data.zero_()
        return torch.autograd.grad(y, [model[0].bias, model[2].conv.weight], dy)

    model, plain = twins(lambda: nn.Sequential(randomise(nn.BatchNorm2d(3)), nn.SiLU(), Unit()), recompute=recompute)
    for actual, expected in zip(gradients(model), gradients(plain)):
        assert_close(actual, expected, 1e-11)


EXTENSION = """
#include <ATen/Parallel.h>
#include <c10/core/TensorImpl.h>

extern "C" int add_in_parallel(c10::TensorImpl *z, double addend) {
    try {
        at::parallel_for(0, z->numel(), 1, [&](int64_t first, int64_t end) {
            for (int64_t i = first; i < end; i++)
                static_cast<double *>(z->mutable_data())[i] += addend;
        });
    } catch (const c10::Error &) {
        return 1;
    }
    return 0;
}
"""


@pytest.fixture(scope="module")
def add_in_parallel(tmp_path_factory):
    home, built = Path(torch.__file__).parent, tmp_path_factory.mktemp("extension") / "add.so"
    flags = ["-std=c++20", "-shared", "-fPIC", f"-I{home}/include", f"-L{home}/lib", f"-Wl,-rpath,{home}/lib"]
    command = ["g++", "-x", "c++", "-", *flags, "-lc10", "-ltorch_cpu", "-o", built]
    subprocess.run(command, input=EXTENSION, text=True, check=True)
    function = ctypes.CDLL(str(built)).add_in_parallel
    return lambda z, addend: function(ctypes.c_void_p(unseen(lambda z: z._cdata, z)), ctypes.c_double(addend))


@both_ways
@pytest.mark.parametrize("adds", [False, True])
@pytest.mark.parametrize("addend", [0.0, 0.5])
def test_cpp_may_take_a_pointer_inside_parallel_for_and_write_through_it(add_in_parallel, addend, adds, recompute):
    def then(z, x):
        given = z + x if adds else z
        assert add_in_parallel(given, addend) == 0
        return functional.silu(given)

    model, plain = twins(lambda: followed(then), recompute=recompute)
    assert_same(model, plain)
    assert activations(model) == [None if addend else "silu", "silu"]


# ---- Somebody else is looking


@pytest.mark.parametrize("build", [Unit, lambda: CallsFunctional(3)])
def test_an_argument_that_torch_forgets_to_hand_on(build):
    def weighted(z, x=None):
        return functional.l1_loss(z, torch.zeros_like(z), reduction="none", weight=KEEP.expand_as(z))

    class Norm(nn.BatchNorm2d):
        def forward(self, x):
            return weighted(super().forward(x))

    assert_same(*twins(lambda: Unit(weighted) if build is Unit else Norm(3)))


class OwnForward(nn.BatchNorm2d):
    def forward(self, x):
        return super().forward(x * 2)


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, OwnForward])
@pytest.mark.parametrize("for_all_modules", [False, True])
def test_a_forward_hook_gets_an_ordinary_tensor(for_all_modules, norm):
    def doubles(module, inputs, output):
        return output * 2 if isinstance(module, nn.BatchNorm2d) and type(output) is torch.Tensor else None

    model, plain = twins(lambda: nn.Sequential(nn.Conv2d(3, 3, 1), norm(3), nn.SiLU()))
    with contextlib.ExitStack() as hooks:
        everywhere = [nn.modules.module.register_module_forward_hook]
        for register in everywhere if for_all_modules else [twin[1].register_forward_hook for twin in (model, plain)]:
            hooks.enter_context(register(doubles))
        assert_same(model, plain)
    assert describe(model).layers[0].taken_by == "a forward hook"


@every_sort
def test_a_saved_tensor_hook_gets_what_it_gets_without_fuse(activation):
    def saved_by(model):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.detach().clone()), lambda _: None):
            model(batch()[0])
        return saved

    model, plain = twins(lambda: Unit(lambda z, x: activation(z)))
    torch.testing.assert_close(saved_by(model), saved_by(convert(plain)))


@pytest.mark.skipif(not SHOWS_HOOKS, reason="this torch does not show whose hooks are set")
def test_a_checkpoints_recomputation_frees_the_activations_input_too():
    def then(z, x):
        memory.append(StorageWeakRef(unseen(torch.Tensor.untyped_storage, z)))
        return functional.silu(z).sin()

    memory, freed, (x, dy) = [], [], batch()
    model, _ = twins(lambda: Unit(then))
    y = checkpoint(model, x, use_reentrant=False)
    y.grad_fn.register_hook(lambda *_: freed.extend(reference.expired() for reference in memory))
    y.backward(dy)
    assert freed == [True, True]


@pytest.mark.parametrize("owner", ["0.bn", "0"])
def test_an_old_backward_hook_gets_one_gradient(owner):
    def hook(module, of_inputs, of_outputs):
        [dz] = of_outputs
        seen.append(dz)

    seen, (model, plain) = [], twins(lambda: nn.Sequential(Unit(lambda z, x: z), nn.SiLU()))
    for twin in (model, plain):
        twin.get_submodule(owner).register_backward_hook(hook)
    assert_same(model, plain)
    assert_close(*seen, 1e-11)


@every_sort
def test_whoever_walks_the_graph_can_take_the_layers_gradient(activation):
    """torch's zero-bubble schedules do, and give the parameters theirs in a second pass."""
    from torch.distributed.pipelining._backward import stage_backward_input, stage_backward_weight

    model, plain = twins(lambda: followed(lambda z, x: activation(z)))
    x, dy = batch()
    _, groups = stage_backward_input([model(x).clone()], [dy], [x], model.parameters())
    stage_backward_weight(model.parameters(), groups)
    for actual, expected in zip([x, *model.parameters()], gradients_by_backward(plain)):
        assert_close(actual.grad, expected, 1e-11)


def test_the_outputs_gradient_can_be_asked_for_after_the_layers_backward():
    def gradient(model):
        z = model(batch()[0])
        y = functional.silu(z)
        z.square().sum().backward()
        return torch.autograd.grad(y, z, batch()[1])[0]

    assert_close(*map(gradient, twins(lambda: Unit(lambda z, x: z))), 1e-11)


def test_a_function_finds_its_attribute_on_what_it_has_saved():
    class Tags(torch.autograd.Function):
        @staticmethod
        def forward(ctx, y):
            y.factor = 3
            ctx.save_for_backward(y)
            return y * y.factor

        @staticmethod
        def backward(ctx, dy):
            return dy * ctx.saved_tensors[0].factor

    assert_same(*twins(lambda: followed(lambda z, x: Tags.apply(functional.silu(z))), recompute=True))


@every_sort
def test_an_output_from_no_grad_may_be_used_in_inference_mode(activation):
    def result(model):
        x = batch()[0].detach()
        with torch.no_grad():
            z = model(x)
        with torch.inference_mode():
            return activation(z + x)

    assert_close(*map(result, twins(lambda: Unit(lambda z, x: z))), 1e-12)


def test_a_selective_checkpoint_sees_none_of_our_operations(monkeypatch):
    def then(z, x):
        return checkpoint(lambda z: z.sin() * z.sum(1, True), z, use_reentrant=False, context_fn=selectively)

    monkeypatch.setenv("SYNCBN_KERNELS", "aten")
    assert_same(*twins(lambda: followed(then), recompute=True))


@pytest.mark.parametrize("owner", [functional, torch])
@pytest.mark.parametrize("wrapped_first", [False, True])
def test_a_profiler_may_wrap_batch_norm_around_a_subclass(monkeypatch, owner, wrapped_first):
    class CallsOperator(nn.BatchNorm2d):
        def forward(self, x):
            buffers = self.running_mean, self.running_var
            return torch.batch_norm(x, self.weight, self.bias, *buffers, True, 0.1, self.eps, False)

    @functools.wraps(original := owner.batch_norm)
    def counted(*args, **kwargs):
        calls.append(original)
        return original(*args, **kwargs)

    calls, (model, plain) = [], twins(lambda: (OwnForward if owner is functional else CallsOperator)(3))
    if not wrapped_first:
        assert_same(model, plain)
    monkeypatch.setattr(owner, "batch_norm", counted)
    assert_same(model, plain)
    assert len(calls) == 2 and describe(model).layers[0].kernels is not None


@every_sort
def test_another_thread_may_read_the_output_at_any_line_of_ours(activation):
    def interrupted_at(line, z, x):
        def trace(frame, event, _):
            if frame.f_code.co_filename.startswith(str(Path(watched.__file__).parent)):
                lines.append(event)
                if len(lines) == line:
                    (reader := threading.Thread(target=lambda: read.append(z.detach().abs().max()))).start()
                    reader.join()
                return trace

        sys.settrace(trace)
        try:
            return activation(z.contiguous())
        finally:
            sys.settrace(None)

    line, read, lines = 0, [], [None]
    while (line := line + 1) <= len(lines):
        lines = []
        model, plain = twins(lambda: followed(lambda z, x: activation(z)), recompute=True)
        model[0].then = functools.partial(interrupted_at, line)
        assert_same(model, plain)
    assert len(read) > 50


@pytest.mark.parametrize("mode", [torch.no_grad, torch.enable_grad])
def test_a_sum_that_is_never_used_does_not_keep_its_residual(mode):
    layer, skip = fuse(SyncBatchNorm(3), recompute=True), torch.randn(4, 3)
    with mode():
        total = layer(torch.randn(4, 3)) + skip
    memory = StorageWeakRef(skip.untyped_storage())
    del skip
    gc.collect()
    assert memory.expired() and total.shape == (4, 3)
