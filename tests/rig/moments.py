"""The oracle for `moments`: torch's float64 mean and variance of each channel's joined values."""

import torch

from tests.rig.oracle import TOLERANCE, assert_close, exact, make_batch


def parts(job, shape_of, dtype=torch.float64, mean=0.0):
    return [make_batch(rank, shape_of(rank), dtype, mean).x for rank in job.everyone]


def joined_moments(tensors, masks, dims):
    def as_rows(x):
        x = x.movedim(dims, list(range(len(dims))))
        return x.reshape(x.shape[: len(dims)].numel(), *x.shape[len(dims) :])

    values = torch.cat([as_rows(x) for x in tensors])
    counts = [torch.ones(x.shape, dtype=torch.bool) if mask is None else mask for x, mask in zip(tensors, masks)]
    valid = torch.cat([as_rows(mask.expand(x.shape)) for x, mask in zip(tensors, counts)])
    count = valid.sum(0).double()
    mean = values.where(valid, 0).sum(0) / count.clamp(min=1)
    return mean, (values - mean).where(valid, 0).square().sum(0) / count.clamp(min=1), count


def check_moments(job, tensors, dim, masks=None, *, group=None, absent=(), tolerance=None, call=None, **options):
    """One call and its backward pass on this rank. Returns the results."""
    masks, dtype = masks or [None] * len(tensors), tensors[0].dtype
    present = [rank for rank in group or job.everyone if rank not in absent]
    references = {rank: exact(tensors[rank]).requires_grad_() for rank in present}
    dims = [dim] if isinstance(dim, int) else list(dim)
    expected = joined_moments(list(references.values()), [masks[rank] for rank in present], dims)
    upstream = [make_batch(rank, (2, *expected[0].shape), torch.float32, seed=1).dy for rank in job.everyone]
    sum((torch.stack(expected[:2]) * upstream[rank]).sum() for rank in present).backward()

    x, mask = tensors[job.rank].to(job.device, copy=True).requires_grad_(), masks[job.rank]
    options = options or {"scope": "global"}
    results = (call or job.api.moments)(x, dim, mask=mask if mask is None else mask.to(job.device), **options)
    (torch.stack(results[:2]) * upstream[job.rank].to(job.device)).sum().backward()
    if hasattr(job, "end_step"):
        job.end_step()

    wide = torch.float64 if dtype == torch.float64 else torch.float32
    for name, result, reference in zip(("mean", "variance", "count"), results, expected):
        assert result.dtype == wide
        assert_close(result, reference, tolerance or TOLERANCE[wide], f"the {name}")
    gradient = references[job.rank].grad if job.rank in present else torch.zeros(x.shape)
    assert_close(x.grad, gradient, tolerance or TOLERANCE[dtype], "the gradient")
    if group is None:
        assert all(
            torch.equal(theirs, exact(torch.stack(results))) for theirs in job.share(exact(torch.stack(results)))
        )
    return results
