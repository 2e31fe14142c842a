"""`moments` beside torch's features, its checks, and the recipes of its page."""

import contextlib
import copy
import gc

import numpy as np
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from syncbn import moments
from syncbn_adapters._torch.call.state import LayerState
from tests.rig.manual import run_block
from tests.rig.moments import check_moments, parts
from tests.rig.oracle import AT_LARGE_MEAN, assert_close, check_step, make_batch, randomise, unequal_batches

pytestmark = pytest.mark.layout("2+2")
X = torch.randn(4, 3)


@pytest.mark.parametrize("groups", [2, 6])
def test_group_and_instance_norm_over_uneven_strips(job, groups):
    group_norm = run_block("moments.md", "Group norm over strips of an image")["group_norm"]
    image, dy = make_batch(0, (2, 6, 9, 4), torch.float64)[:2]
    image.requires_grad_()
    expected = functional.instance_norm(image) if groups == 6 else functional.group_norm(image, groups)
    expected.backward(dy)
    strip, dy, expected, gradient = (t.split([1, 5, 0, 3], 2)[job.rank] for t in (image, dy, expected, image.grad))
    y = group_norm(strip, groups)
    assert_close(y, expected, 1e-10)
    assert_close(torch.autograd.grad(y, strip, dy)[0], gradient, 1e-10)


def test_a_running_observation_normaliser(job):
    normaliser, seen = run_block("moments.md", "A running observation normaliser")["Normaliser"](3), []
    for step in range(3):
        batches = [make_batch(rank, (rank * step, 3), torch.float64, 100, step).x for rank in job.everyone]
        normaliser.update(batches[job.rank])
        seen += batches
    joined = torch.cat(seen)
    assert_close(normaliser(joined), (joined - joined.mean(0)) / (joined.var(0, correction=0) + 1e-8).sqrt(), 1e-10)
    assert all(torch.equal(theirs, normaliser.seen) for theirs in job.share(normaliser.seen))


def test_vicregs_loss_under_ddp(job):
    def whole_loss(first, second):
        loss = 25 * functional.mse_loss(first, second)
        for embeddings in (first, second):
            covariance = embeddings.T.cov()
            loss = loss + 25 * (1 - (covariance.diagonal() + 1e-4).sqrt()).relu().mean() / 2
            loss = loss + (covariance.square().sum() - covariance.diagonal().square().sum()) / 8
        return loss

    vicreg = run_block("moments.md", "VICReg's loss")["vicreg"]
    alone = nn.Sequential(nn.Linear(3, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 8)).double()
    replica = nn.parallel.DistributedDataParallel(job.api.convert(copy.deepcopy(alone), scope="global"))
    views = [make_batch(rank, (2, 3, 3), torch.float64).x for rank in job.everyone]
    loss = vicreg(*replica(views[job.rank].flatten(0, 1)).chunk(2))
    expected = whole_loss(*alone(torch.cat(views, 1).flatten(0, 1)).chunk(2))
    (loss + expected).backward()
    assert_close(sum(job.share(loss.detach())) / job.size, expected, 1e-10)
    for ours, theirs in zip(replica.parameters(), alone.parameters()):
        assert_close(ours.grad, theirs.grad, 1e-10)


@pytest.mark.layout("2")
def test_states_do_not_pile_up_as_shapes_vary(job):
    def live_states():
        gc.collect()
        return sum(type(thing) is LayerState for thing in gc.get_objects())

    tensors, before = parts(job, lambda _: (2, 3)), live_states()
    mean = moments(x := tensors[job.rank].clone().requires_grad_(), 0, scope="global", name="held")[0]
    check_moments(job, tensors, 0, name="idle")
    with job.api.unsynced():
        for width in range(1200 * job.rank):  # so that only one rank forgets those two
            moments(torch.ones(1, width), 0)
    assert live_states() - before <= 512 + 1
    for name in ("idle", "held"):
        check_moments(job, tensors, 0, name=name)
    mean.sum().backward()
    assert_close(x.grad, torch.full_like(x, 0.5), 1e-12)


def test_a_process_group(job):
    pairs, pair = [dist.new_group([0, 2]), dist.new_group([1, 3])], [job.rank % 2, job.rank % 2 + 2]
    check_moments(job, parts(job, lambda rank: (rank + 1, 3)), 0, group=pair, process_group=pairs[job.rank % 2])


@pytest.mark.compiles
@pytest.mark.layout("2")
def test_in_one_graph_with_an_empty_rank_a_mask_and_a_large_mean(job):
    torch.compiler.reset()
    call = torch.compile(lambda *arguments, **options: moments(*arguments, **options), fullgraph=True)
    tensors = parts(job, lambda rank: (9 * rank, 3, 4), torch.float32, 1e4)
    check_moments(job, tensors, (0, 2), [torch.rand(3, 4) < 0.8] * 2, tolerance=AT_LARGE_MEAN, call=call)


@pytest.mark.compiles
@pytest.mark.layout("2")
def test_blocks_groups_and_changing_shapes_under_the_compiler(job):
    def compiled(block):
        def call(*arguments, **options):
            with block():
                return moments(*arguments, **options)

        torch.compiler.reset()
        return torch.compile(call, backend="aot_eager", fullgraph=True)

    call, absence = compiled(contextlib.nullcontext), contextlib.nullcontext if job.rank else job.api.absent
    for width in (3, 4, 5):
        tensors = parts(job, lambda rank, width=width: (rank + width, width))
        check_moments(job, tensors, 0, call=call, name="changing")
    with job.api.unsynced():
        check_moments(job, tensors, 0, group=[job.rank], call=call)
    with absence():
        check_moments(job, tensors, 0, absent=[0], call=call)
    alone = [dist.new_group([rank]) for rank in job.everyone][job.rank]
    check_moments(job, tensors, 0, call=call, process_group=dist.new_group())
    with pytest.warns(UserWarning, match="nothing is synchronised"):
        check_moments(job, tensors, 0, group=[job.rank], call=call, process_group=alone)
    check_moments(job, tensors, 0, group=[job.rank], call=compiled(job.api.unsynced))
    check_moments(job, tensors, 0, absent=[0], call=compiled(absence))


@pytest.mark.compiles
@pytest.mark.layout("2")
def test_exchanges_keep_their_order_beside_a_layer_and_in_a_checkpoint(job):
    def function(x):
        first, second = moments(x, 0, name="first")[1], checkpoint(moments, x.sin(), 0, use_reentrant=False)[0]
        return layer(x) + 0 * (first + second)

    layer = randomise(job.layer(3))
    call = torch.compile(function, fullgraph=True) if job.rank else torch.compile(function, backend="aot_eager")
    check_step(job, layer, unequal_batches(job, (3,)), call=call)


@pytest.mark.compiles
@pytest.mark.layout("2")
def test_each_call_of_a_graph_has_its_own_group(job):
    def counts(x, scope, group):
        return [moments(x, 0, scope=scope)[2], moments(x, 0, scope="global")[2], moments(x, 0, process_group=group)[2]]

    call, mesh = torch.compile(counts, backend="aot_eager"), init_device_mesh("cpu", (2,))
    for scope, group in [(1, None), (2, mesh), (1, mesh.get_group())]:
        assert [count.item() for count in call(X[:, 0], scope, group)] == [4 * scope, 8, 8]


def test_export_and_shapes_alone_take_this_ranks_tensor():
    class Variance(nn.Module):
        def forward(self, x):
            return moments(x, 0)[1]

    assert_close(torch.export.export(Variance(), (X,)).module()(2 * X), (2 * X).var(0, correction=0), 1e-6)
    assert moments(X.to("meta"), np.int64(1))[0].shape == (4,)


@pytest.mark.parametrize(
    ("error", "message", "x", "dim", "options"),
    [
        (TypeError, "got a ndarray as x", X.numpy(), 0, {}),
        (TypeError, "torch.int64 input", X.long(), 0, {}),
        (TypeError, "sparse", X.to_sparse(), 0, {}),
        (TypeError, "dim=None", X, None, {}),
        (TypeError, "dim=True", X, True, {}),
        (ValueError, "dim=2 for 2D", X, 2, {}),
        (ValueError, "each once", X, (0, -2), {}),
        (ValueError, "one or more", X, (), {}),
        (ValueError, "0D input", X[0, 0], 0, {}),
        (TypeError, "float32 mask", X, 0, {"mask": X}),
        (ValueError, "does not broadcast", X, 0, {"mask": X[:, 0] > 0}),
        (ValueError, "does not broadcast", X, 0, {"mask": X[None] > 0}),
        (ValueError, "mask on meta", X, 0, {"mask": X.to("meta") > 0}),
        (TypeError, "name=3", X, 0, {"name": 3}),
        (ValueError, "unknown scope", X, 0, {"scope": "all"}),
    ],
)
def test_bad_arguments(error, message, x, dim, options):
    with pytest.raises(error, match=message):
        moments(x, dim, **options)


def test_a_transform_is_refused():
    with pytest.raises(NotImplementedError, match=r"moments of shape \[3\] cannot"):
        torch.func.grad(lambda x: moments(x, 0)[0].sum())(X)
