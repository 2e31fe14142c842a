"""`allgather` carries the gradient of the sum of the ranks' losses."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from syncbn_adapters._sync.group import Envelope
from syncbn_core import SyncError
from tests.rig.gather import check_gathered_gradient
from tests.rig.oracle import TOLERANCE, assert_close, make_batch


@pytest.mark.sweep("transport")
def test_any_dtype_shape_and_scope(job):
    for dtype in [*TOLERANCE, torch.complex128]:
        check_gathered_gradient(job, (3, 5), dtype)
    for shape in [(), (0, 2), (1,)]:
        check_gathered_gradient(job, shape)
    check_gathered_gradient(job, (2, 3), group=job.my_node, scope="node")
    with job.api.unsynced():
        check_gathered_gradient(job, (2, 3), group=[job.rank])


@pytest.mark.parametrize("length", [4, 300_000])
def test_one_exchange_each_way_and_a_long_one_does_not_grow_with_the_square_of_the_group(job, length):
    check_gathered_gradient(job, (length,), torch.float32)
    received, send = [], Envelope.send

    def counted(envelope, operation, vector):
        result = send(envelope, operation, vector)
        received.append(getattr(result[0] if isinstance(result, tuple) else result, "nbytes", 0))
        return result

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Envelope, "send", counted)
        with job.traffic() as sent:
            check_gathered_gradient(job, (length,), torch.float32)
    assert len(sent) == 2
    if length > 4 and "plugin" not in job.api.SyncBatchNorm._runtime.name:  # which has no allreduce
        assert 0 < received[-1] < 1.01 * 8 * job.size * length


@pytest.mark.layer_only
@pytest.mark.parametrize("reentrant", [False, True])
def test_in_a_checkpoint_and_changed_in_place(job, reentrant):
    def gather(x, **options):
        def function(x):
            return job.api.allgather(x, **options).mul_(2).sin().asin() / 2

        return checkpoint(function, x, use_reentrant=reentrant)

    check_gathered_gradient(job, (2, 3), call=lambda x, **options: gather(x / 100, **options) * 100)


@pytest.mark.parametrize("is_linear_on_rank_0", [False, True])
def test_second_derivatives(job, is_linear_on_rank_0):
    def loss(rank, rows):
        return rows.sum() if is_linear_on_rank_0 and not rank else (rows[rank] * rows).sin().sum()

    tensors = [make_batch(rank, (2, 3), torch.float64).x.requires_grad_() for rank in job.everyone]
    x = tensors[job.rank].detach().to(job.device).requires_grad_()
    [first] = torch.autograd.grad(loss(job.rank, job.api.allgather(x, scope="global")), x, create_graph=True)
    first.square().sum().backward()
    total = sum(loss(rank, torch.stack(tensors)) for rank in job.everyone)
    sum(part.square().sum() for part in torch.autograd.grad(total, tensors, create_graph=True)).backward()
    assert_close(x.grad, tensors[job.rank].grad, 1e-10)


def test_a_gradient_on_only_some_ranks_is_named(job):
    with pytest.raises(SyncError, match=r"float32\[2\] whose input does not require grad on rank 0 .*\.detach\(\)"):
        job.api.allgather(torch.ones(2, requires_grad=job.rank > 0), scope="global")
    check_gathered_gradient(job, (2,))


@pytest.mark.parametrize("length", [4, 300_000])
def test_backward_passes_in_different_orders_are_named(job, length):
    rows = [job.api.allgather(torch.ones(length, requires_grad=True), scope="global") for _ in range(2)]
    with pytest.raises(SyncError, match=rf"allgather of float32\[{length}\] \(backward\)"):
        rows[job.rank % 2].sum().backward()
    check_gathered_gradient(job, (2,))
