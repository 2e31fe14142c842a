"""`moments` against float64 on the joined tensor."""

import contextlib
import math

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from syncbn_core import SyncError
from tests.rig.moments import check_moments, joined_moments, parts
from tests.rig.oracle import AT_LARGE_MEAN, TOLERANCE, assert_close


@pytest.mark.sweep("transport")
def test_values_and_gradients(job):
    for dtype in TOLERANCE:
        check_moments(job, parts(job, lambda rank: (rank + 2, 3, 4, 5 - rank), dtype), (0, 2, -1))
    check_moments(job, parts(job, lambda rank: (2, 3 * rank, 3)), 1)
    check_moments(job, parts(job, lambda rank: (rank, 2)), [0, 1])
    check_moments(job, parts(job, lambda rank: (rank + 20, 3), torch.float32, 1e4), 0, tolerance=AT_LARGE_MEAN)
    check_moments(job, parts(job, lambda rank: (rank + 20, 3), mean=1e4), 0, tolerance=1e-11)
    check_moments(job, parts(job, lambda rank: (2, 6001), torch.float32), 0, group=job.my_node, scope="node")


@pytest.mark.parametrize("shape", [(), (5,), (3, 1), (4, 1, 5), (4, 3, 5)])
def test_a_mask_broadcasts_and_need_not_be_on_every_rank(job, shape):
    tensors = parts(job, lambda _: (4, 3, 5))
    masks = [torch.rand(shape) < 0.6 if rank else None for rank in job.everyone]
    tensors = [x if mask is None else x.masked_fill(~mask, math.nan) for x, mask in zip(tensors, masks)]
    check_moments(job, tensors, (0, 2), masks)


def test_where_nothing_counts_all_is_zero(job):
    masks = [torch.tensor([True, False, rank == 1]) for rank in job.everyone]
    mean, variance, count = check_moments(job, parts(job, lambda _: (1, 3)), 0, masks)
    assert count.tolist() == [job.size, 0, 1] and mean[1] == variance[1] == variance[2] == 0
    check_moments(job, parts(job, lambda _: (0, 3)), 0)
    check_moments(job, parts(job, lambda _: (2, 0)), 0)


def test_one_exchange_each_way_and_nothing_large_is_kept_but_x(job):
    x, saved = parts(job, lambda _: (50, 3))[job.rank].to(job.device).requires_grad_(), []
    job.api.moments(x, 0, scope="global")
    with job.traffic() as sent, torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        mean, variance, count = job.api.moments(x, 0, scope="global")
        assert len(sent) == 1 and not count.requires_grad
        (mean.mul_(2) + variance).sum().backward()
    assert len(sent) == 2 and sent[0] == sent[1]
    assert [tensor is x for tensor in saved if tensor.numel() > 9] == [True]


@pytest.mark.parametrize("is_linear_on_rank_0", [False, True])
def test_second_derivatives(job, is_linear_on_rank_0):
    def loss(rank, x, mean, variance):
        return (mean + variance).sum() if is_linear_on_rank_0 and not rank else (x * mean / variance).sin().sum()

    tensors = [x.requires_grad_() for x in parts(job, lambda rank: (rank + 2, 3))]
    masks = [torch.rand(x.shape) < 0.9 for x in tensors]
    x = tensors[job.rank].detach().to(job.device).requires_grad_()
    results = job.api.moments(x, 0, mask=masks[job.rank].to(job.device), scope="global")[:2]
    [first] = torch.autograd.grad(loss(job.rank, x, *results), x, create_graph=True)
    first.square().sum().backward()
    expected = joined_moments(tensors, masks, [0])[:2]
    total = sum(loss(rank, part, *expected) for rank, part in enumerate(tensors))
    sum(part.square().sum() for part in torch.autograd.grad(total, tensors, create_graph=True)).backward()
    assert_close(x.grad, tensors[job.rank].grad, 1e-10)


@pytest.mark.layer_only
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_unsynced_and_absent_hold_until_backward(job, reentrant):
    def call(block, x, *arguments, **options):
        def run(x):
            return tuple(result * result.new_ones(()) for result in job.api.moments(x, *arguments, **options))

        with block:
            mean, variance, count = run(x) if reentrant is None else checkpoint(run, x, use_reentrant=reentrant)
        return mean, variance, count.detach()

    tensors = parts(job, lambda rank: (rank + 2, 3))
    if job.rank == 1:
        check_moments(job, tensors, 0, group=[1], call=lambda *a, **k: call(job.api.unsynced(), *a, **k))
    tensors[0].fill_(math.nan)
    block = contextlib.nullcontext() if job.rank else job.api.absent()
    check_moments(job, tensors, 0, absent=[0], call=lambda *a, **k: call(block, *a, **k))


@pytest.mark.layer_only
def test_in_a_loop_over_uneven_data(job):
    tensors = parts(job, lambda _: (2, 3))
    for step, (x, weight) in enumerate(job.api.until_all_done([tensors[job.rank].to(job.device)] * (1 + job.rank))):
        mean, _, count = job.api.moments(x.requires_grad_(), 0, scope="global")
        (mean.sum() * weight).backward()
        assert_close(mean, torch.cat(tensors[step:]).mean(0), 1e-12)
        assert count[0] == 2 * (job.size - step) and x.grad.isfinite().all()


@pytest.mark.parametrize(
    ("name", "shape", "other"),
    [
        ("b", (2, 2, 3), r"'b' of shape \[2, 3\]"),
        ("a", (2, 3, 2), r"'a' of shape \[3, 2\]"),
        (None, (2, 7), "of shape"),
    ],
)
def test_ranks_that_disagree_are_named(job, name, shape, other):
    job.set(SYNCBN_DEBUG=str(int(shape == (2, 7))))  # Gloo aborts on another width
    x, name = (torch.randn(shape), name) if job.rank else (torch.randn(2, 2, 3), "a")
    with pytest.raises(SyncError, match=rf"moments 'a' of shape \[2, 3\] \(forward\) on rank 0 met moments {other}"):
        job.api.moments(x, 0, scope="global", name=name)
    check_moments(job, parts(job, lambda _: (2, 3)), 0)


def test_backward_passes_in_different_orders_are_named(job):
    x = torch.randn(2, 3, requires_grad=True)
    means = [job.api.moments(x, 0, scope="global")[0] for _ in range(2)]
    with pytest.raises(SyncError, match="of its latest call"):
        means[job.rank % 2].sum().backward()


def test_an_empty_remaining_shape_is_compared_too(job):
    job.set(SYNCBN_DEBUG="1")  # Gloo aborts on another width
    with pytest.raises(SyncError, match=r"moments of shape \[0\] \(forward\) on rank 0 met moments of shape \[2\]"):
        job.api.moments(torch.randn(2 if job.rank else 0, 3), 1, scope="global")
    check_moments(job, parts(job, lambda _: (2, 3)), 1)


@pytest.mark.layer_only
@pytest.mark.parametrize("reentrant", [None, False, True])
def test_a_call_in_a_gradient_hook_is_not_taken_for_a_recomputation(job, reentrant):
    def mean_of(x):
        return job.api.moments(x, 0, scope="global", name=f"in a hook, {reentrant}")[0]

    tensors, means = parts(job, lambda _: (2, 3)), []
    x = tensors[job.rank].to(job.device).requires_grad_()
    x.register_hook(lambda _: means.append(mean_of(x.detach())))
    with job.api.unsynced():
        own = mean_of(x) if reentrant is None else checkpoint(mean_of, x * 1, use_reentrant=reentrant)
    own.sum().backward()
    assert_close(own, tensors[job.rank].mean(0), 1e-12)
    assert_close(*means, torch.cat(tensors).mean(0), 1e-12)
