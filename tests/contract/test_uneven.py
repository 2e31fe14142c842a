"""`absent` and `until_all_done`: ranks without data answer the others, and count for nothing."""

import collections
import contextlib
import copy
import functools
import pickle
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from syncbn_core import SyncError
from tests.contract.test_training import small_cnn
from tests.rig.oracle import (
    assert_close,
    assert_unchanged,
    check_step,
    exact,
    make_batch,
    randomise,
    snapshot,
    unequal_batches,
)


def under(block, function, x, **extras):
    with block:
        return function(x, **extras)


def check_absent_rank(job, layer, call=None, activation=None, **options):
    """The last rank is absent with a batch of nonsense. Its block ends before the backward pass."""
    batches, present = unequal_batches(job, **options), job.everyone[:-1]
    if job.rank in present:
        check_step(job, layer, batches, present, call=call, activation=activation)
    else:
        x, dy, mask, residual = (None if part is None else part.to(job.device) for part in batches[job.rank])
        x = (x * 1e6).index_fill(1, torch.tensor([0]).to(job.device), float("nan")).requires_grad_()
        extras = {name: part for name, part in (("mask", mask), ("residual", residual)) if part is not None}
        leaves = [x, *layer.parameters(), *([] if residual is None else [residual.requires_grad_()])]
        y = under(job.api.absent(), call or layer, x, **extras)
        gradients = torch.autograd.grad(y, leaves, dy)
        getattr(job, "end_step", lambda: None)()
        assert y.shape == x.shape and exact(y).abs().max() < 100 and exact(y).std() > 0.1
        assert not any(exact(gradient).any() for gradient in gradients)
    for mean in job.share(exact(layer.running_mean)):
        assert torch.equal(mean, exact(layer.running_mean))


@pytest.mark.sweep("transport")
def test_an_absent_rank_counts_for_nothing(job):
    check_absent_rank(job, randomise(job.layer()))
    check_absent_rank(job, randomise(job.layer(activation="silu")), activation=nn.SiLU(), masked=True, residual=True)


@pytest.mark.layout("2")
@pytest.mark.sweep("kernels")
def test_if_all_are_absent_nothing_moves(job):
    layer = randomise(job.layer())
    before, x = snapshot(layer), unequal_batches(job)[job.rank].x.to(job.device).requires_grad_()
    with job.api.absent():
        (y := layer(x)).sum().backward()
        assert_close(layer.eval()(x), copy.deepcopy(layer)(x), 0)
    assert y.isfinite().all() and not x.grad.any() and not layer.weight.grad.any()
    assert_unchanged(layer, before)
    check_step(job, layer.train(), unequal_batches(job))


@pytest.mark.layout("2")
@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("inside", [False, True], ids=["block outside", "block inside"])
def test_a_recomputation_is_absent_exactly_if_its_forward_was(job, reentrant, inside):
    """One layer is called with everyone, without rank 1, and without rank 0. Backward runs inside yet another block."""

    def gradients(wrap):
        layer, inputs, loss = randomise(job.layer(dtype=torch.float64)), [], 0
        for seed, missing in enumerate([None, 1, 0]):
            x, dy, *_ = make_batch(job.rank, (3, 3, 4), torch.float64, seed=seed)
            inputs.append(x := x.to(job.device).requires_grad_())
            block = job.api.absent if job.rank == missing else contextlib.nullcontext
            if inside:
                y = wrap(lambda x, block=block: layer(under(block(), layer, x).sin() + x), x)
            else:
                y = under(block(), functools.partial(wrap, lambda x: wrap(layer, x.sin())), x)
            loss = loss + (y * dy.to(job.device)).sum()
        with job.api.absent():
            loss.backward()
        return [*(x.grad for x in inputs), layer.weight.grad, layer.running_var]

    expected = gradients(lambda function, x: function(x))
    for actual, wanted in zip(gradients(functools.partial(checkpoint, use_reentrant=reentrant)), expected):
        assert_close(actual, wanted, 1e-12)


@pytest.mark.layout("2")
def test_a_recomputation_that_cannot_be_traced_needs_its_block(job):
    layer, x = job.layer(), unequal_batches(job)[job.rank].x.to(job.device).requires_grad_()
    outputs = []
    x.register_hook(lambda _: outputs.append(layer(x.detach())))
    with job.api.absent():
        layer(x).sum().backward()
        y = layer(x)
    assert len(outputs) == 1 and layer.num_batches_tracked == 0
    with pytest.raises(SyncError, match=r"outside the absent\(\) or masked\(\) of its forward"):
        y.sum().backward()


def check_uneven_training(job, distribute):
    """Odd ranks have 5 batches and even ones 3, against one process on whatever data each step had."""
    single = small_cnn()
    model = job.api.convert(copy.deepcopy(single).to(job.device), scope="global")
    wrapped, optimizer = distribute(model)
    single_optimizer = torch.optim.SGD(single.parameters(), lr=0.02, momentum=0.9)
    data = [
        [make_batch(rank, (2, 2, 6, 6), torch.float64, seed=step).x for step in range(3 + rank % 2 * 2)]
        for rank in job.everyone
    ]
    loader, weights = job.api.until_all_done(data[job.rank]), []
    for _ in range(2):
        for x, weight in loader:
            optimizer.zero_grad()
            x = x.to(job.device)
            ((wrapped(x) - x[:, 0, 0].sin()).square().mean() * weight).backward()
            optimizer.step()
            weights.append(weight)
        for step in range(5):
            x = torch.cat([own[step] for own in data if step < len(own)])
            single_optimizer.zero_grad()
            (single(x) - x[:, 0, 0].sin()).square().mean().backward()
            single_optimizer.step()
    assert weights == [1, 1, 1, *[job.rank % 2 * 2] * 2] * 2
    for name, expected in single.state_dict().items():
        actual = model.state_dict()[name]
        assert_close(actual.full_tensor() if hasattr(actual, "full_tensor") else actual, expected, 1e-10, name)


@pytest.mark.sweep("transport")
def test_three_batches_beside_five_match_one_process(job):
    check_uneven_training(
        job, lambda model: job.driver.distribute(model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9))
    )


def test_a_rank_with_no_batch_is_an_error_on_every_rank(job):
    with pytest.raises(SyncError, match="no batch at all on rank 1, "):
        next(iter(job.api.until_all_done(iter([] if job.rank == 1 else [None]))))
    assert list(job.api.until_all_done(iter([None]))) == [(None, 1.0)]


def test_leaving_the_loop_early_leaves_nothing_behind(job):
    loader = job.api.until_all_done(range(1 + 2 * job.rank))
    for step, _ in enumerate(loader):
        if step == 1:
            break
    check_step(job, job.layer(), unequal_batches(job))
    with pytest.raises(ZeroDivisionError) as kept:
        for step, _ in enumerate(loader):
            1 / (1 - step)
    assert kept.traceback
    check_step(job, job.layer(), unequal_batches(job))


def to_the_first_repeat(job):
    """An iterator that is kept after the loop has been left. Only rank 0 has run out."""
    kept = enumerate(job.api.until_all_done(range(1 if job.rank == 0 else 3)))
    for step, _ in kept:
        if step == 1:
            return kept


def read_ahead(items, depth):
    queue = collections.deque()
    for item in items:
        queue.append(item)
        if len(queue) > depth:
            yield queue.popleft()
    yield from queue


@pytest.mark.parametrize("reentrant", [None, False, True], ids=["no checkpoint", "non-reentrant", "reentrant"])
def test_a_kept_iterator_never_leaves_a_rank_training_on_nothing(job, reentrant):
    layer, x = randomise(job.layer()), unequal_batches(job)[job.rank].x.to(job.device)
    call = functools.partial(checkpoint, lambda _: layer(x), use_reentrant=reentrant)
    kept = to_the_first_repeat(job)
    y = layer(x) if reentrant is None else call(torch.ones(1, device=job.device, requires_grad=True))
    expected = pytest.raises(SyncError, match="delete what still holds its iterator")
    with expected if job.rank == 0 else contextlib.nullcontext():
        y.square().sum().backward()
    del kept
    check_step(job, layer, unequal_batches(job))


@pytest.mark.parametrize(("depth", "threaded"), [(1, False), (9, False), (9, True)])
def test_reading_ahead_of_the_loop_is_an_error_on_the_rank_that_runs_out(job, depth, threaded):
    layer, x = randomise(job.layer()), unequal_batches(job)[job.rank].x.to(job.device)
    items = read_ahead(job.api.until_all_done(range(2 if job.rank == 0 else 3)), depth)
    if threaded:
        with ThreadPoolExecutor(1) as thread:
            items = thread.submit(list, items).result()
    errors = []
    for _, weight in items:
        try:
            (layer(x).square().sum() * (weight / 4)).backward()
        except SyncError as error:
            errors.append(str(error))
    assert bool(errors) == (job.rank == 0) and all("until_all_done(prefetch(loader))" in text for text in errors)


@pytest.mark.layout("2")
def test_a_repeated_batch_may_have_a_penalty_an_attack_and_a_loss_that_waits(job):
    layer, losses = randomise(job.layer()), []
    for x, weight in job.api.until_all_done([unequal_batches(job)[job.rank].x.to(job.device)] * (1 + 2 * job.rank)):
        x = x.clone().requires_grad_()
        torch.autograd.grad(layer(x).sin().sum(), x)
        (slope,) = torch.autograd.grad(layer(x).sin().sum(), x, create_graph=True)
        losses.append((layer(x).sin().sum() + slope.square().sum(), weight))
    sum(weight * loss for loss, weight in losses).backward()
    assert layer.weight.grad.isfinite().all() and layer.weight.grad.any()
    assert pickle.loads(pickle.dumps([weight for _, weight in losses])) == [1, 2 * job.rank, 2 * job.rank]
