"""Where compiled and eager code meet. Dynamo compiles no frame of our eager step, and collectives keep one order."""

import copy
import functools
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo import convert_frame
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.nn import functional

import syncbn_adapters
from syncbn_adapters.torch_distributed import allgather, convert, moments
from tests.drop_in.test_fuse import Unit, assert_same, batch, twins
from tests.drop_in.test_fuse_at_boundaries import followed, gradients_by_backward
from tests.rig.gather import check_gathered_gradient
from tests.rig.oracle import assert_close, make_batch, randomise

pytestmark = [pytest.mark.compiles, pytest.mark.layout("2"), pytest.mark.filterwarnings("ignore:fuse joined no")]


@pytest.fixture
def our_compiled_frames(monkeypatch):
    torch._dynamo.reset()
    home, names = str(Path(syncbn_adapters.__file__).parent), set()

    def note(code):
        names.update([code.co_name] * code.co_filename.startswith(home))
        add(code)

    add = convert_frame.input_codes.add
    monkeypatch.setattr(convert_frame.input_codes, "add", note)
    yield names
    torch._dynamo.reset()


@pytest.mark.parametrize("backend", ["eager", "aot_eager"])
@pytest.mark.parametrize(
    "use",
    [
        lambda z: z**2,
        lambda z: z / z.norm(),
        lambda z: (z.register_hook(lambda dz: dz * 2), functional.silu(z))[1],
        lambda z: torch.cat(z.split(1)).relu(),
        lambda z: z.relu_(),
        lambda z: z.unflatten(1, (1, 3)).flatten(1, 2) + z.mT.mT,
    ],
    ids=["power", "norm", "hook", "split", "in place", "views"],
)
def test_a_compiled_function_takes_a_fused_layers_output(our_compiled_frames, use, backend):
    model, plain = twins(lambda: followed(lambda z, x: use(z)), recompute=True)
    model[0].then = lambda z, x, compiled=torch.compile(use, backend=backend): compiled(z)  # noqa: B008
    for _ in range(2):
        assert_same(model, plain)
    assert not our_compiled_frames


@pytest.mark.parametrize("fused", [False, True])
def test_backward_inside_a_compiled_step_with_one_block_kept_eager(our_compiled_frames, fused):
    def block(x):
        y = model(x)
        return y + 0 * (moments(y, 0)[0] + allgather(y, scope="global")[0])

    def whole_step(x, dy):
        torch.compiler.disable(block)(x * 1).backward(dy)

    (model, plain), (x, dy) = twins(lambda: nn.Sequential(Unit(), Unit()), recompute=True), batch()
    model = model if fused else convert(copy.deepcopy(plain))
    torch.compile(whole_step, backend="aot_eager")(x, dy)
    for ours, expected in zip([x, *model.parameters()], gradients_by_backward(plain)):
        assert_close(ours.grad, expected, 1e-11)
    assert not our_compiled_frames


def test_compiled_autograd_over_an_eager_forward(our_compiled_frames):
    (model, plain), (x, dy) = twins(lambda: nn.Sequential(Unit(), Unit())), batch()
    y = model(x)
    with torch._dynamo.compiled_autograd._enable(functools.partial(torch.compile, backend="eager")):
        y.backward(dy)
    for ours, expected in zip([x, *model.parameters()], gradients_by_backward(plain)):
        assert_close(ours.grad, expected, 1e-11)


def test_allgather_in_a_compiled_function(job):
    torch._dynamo.reset()
    call = torch.compile(lambda x, scope: allgather(x + 1, scope=scope) - 1, backend="aot_eager")
    check_gathered_gradient(job, (2, 3), call=call)


def by_all_reduce(tensor, mesh):
    dist.all_reduce(total := tensor.detach().clone())
    return tensor + (total - tensor.detach())


def by_dtensor(tensor, mesh):
    """Its gradient takes a collective too."""
    total = DTensor.from_local(tensor, mesh, [Partial()]).redistribute(mesh, [Replicate()])
    return total.to_local(grad_placements=[Partial()])


class TwoTowers(nn.Module):
    """One has a norm and the other a collective. Inductor would run the one with the larger input first."""

    def __init__(self, add_up, norm_first):
        super().__init__()
        self.normed = nn.Sequential(nn.Linear(16, 64), randomise(nn.BatchNorm1d(64)), nn.ReLU(), nn.Linear(64, 8))
        self.summed = nn.Sequential(nn.Linear(16, 64), nn.Tanh(), nn.Linear(64, 64))
        self.add_up, self.norm_first = add_up, norm_first

    def forward(self, first, second):
        y = self.normed(first) if self.norm_first else None
        hidden = self.summed(second)
        scaled = (hidden * self.add_up(hidden.mean(0))).sin().sum()
        return (y if self.norm_first else self.normed(first)), scaled


@pytest.mark.parametrize(
    ("add_up", "norm_first", "compiling", "is_sharded"),
    [
        (by_all_reduce, True, [0, 1], False),
        (by_all_reduce, False, [1], False),
        (by_dtensor, True, [0, 1], False),
        (by_dtensor, False, [0, 1], True),
    ],
    ids=["all_reduce", "all_reduce, one rank compiles", "DTensor", "DTensor under FSDP2"],
)
def test_exchanges_keep_their_order_with_the_scripts_collectives(job, add_up, norm_first, compiling, is_sharded):
    torch._dynamo.reset()
    job.set(SYNCBN_TIMEOUT="60")
    mesh, sizes = init_device_mesh("cpu", (2,)), [(100, 90), (90, 100)]
    model = convert(TwoTowers(functools.partial(add_up, mesh=mesh), norm_first).double(), scope="global")
    eager = convert(TwoTowers(model.add_up, norm_first).double(), scope="global")
    eager.load_state_dict(model.state_dict())
    for twin in (model, eager) if is_sharded else ():
        fully_shard(twin, mesh=mesh)
    run = torch.compile(model, fullgraph=not is_sharded) if job.rank in compiling else model
    first, second = (make_batch(job.rank, (rows, 16), torch.float64).x for rows in sizes[job.rank])
    results = []
    for call in (run, eager):
        inputs = first.clone().requires_grad_(), second.clone().requires_grad_()
        y, scaled = call(*inputs)
        (y.sin().sum() + scaled).backward()
        results.append([y, scaled, *(x.grad for x in inputs)])
    for actual, expected in zip(*results):
        assert_close(actual, expected, 1e-9)
    assert all(torch.equal(theirs, model.normed[1].running_mean) for theirs in job.share(model.normed[1].running_mean))
