"""`allgather` and its gradient, against one process that has every rank's tensor and loss."""

import torch

from tests.rig.oracle import TOLERANCE, assert_close, make_batch


def check_gathered_gradient(job, shape, dtype=torch.float64, group=None, call=None, scope="global"):
    def values(rank, shape, seed):
        real, imaginary, *_ = make_batch(rank, shape, torch.float64, seed=seed)
        return (torch.complex(real, imaginary) if dtype.is_complex else real).to(dtype)

    def plain(tensor):
        return torch.view_as_real(tensor.cpu()) if dtype.is_complex else tensor.cpu().double()

    group = job.everyone if group is None else list(group)
    upstream = {rank: values(rank, (len(group), *shape), 1) for rank in group}
    x = values(job.rank, shape, 0).to(job.device).requires_grad_()
    rows = (call or job.api.allgather)(x, scope=scope)
    rows.backward(upstream[job.rank].to(job.device))
    if hasattr(job, "end_step"):
        job.end_step()
    tolerance = TOLERANCE.get(dtype, 1e-12)
    assert_close(plain(rows), plain(torch.stack([values(rank, shape, 0) for rank in group])), tolerance, "the rows")
    expected = sum(map(plain, upstream.values()))[group.index(job.rank)]
    assert x.grad.dtype == dtype
    assert_close(plain(x.grad), expected, tolerance, "the gradient")
