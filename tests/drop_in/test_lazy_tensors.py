"""Tensors whose memory is not their value, which a kernel that reads addresses would get wrong."""

import pytest
import torch
from torch.utils._pytree import tree_map_only

from tests.rig.oracle import assert_close, check_step, make_batch, randomise, unequal_batches

pytestmark = [pytest.mark.layout("2"), pytest.mark.sweep("kernels")]


class Wrapper(torch.Tensor):
    """Has no memory of its own, like the result of a functional collective."""

    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, inner):
        like = {"strides": inner.stride(), "dtype": inner.dtype, "device": inner.device}
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, **like)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, function, types, args=(), kwargs=None):
        args, kwargs = tree_map_only(cls, lambda wrapper: wrapper.inner, (args, kwargs or {}))
        return function(*args, **kwargs)


def lazily_negated(tensor):
    """The same values, as the imaginary part of a conjugate holds them."""
    return torch._neg_view(-tensor)


class Disguise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, tensor, forward, backward):
        ctx.disguise = backward
        return forward(tensor.detach().clone())

    @staticmethod
    def backward(ctx, gradient):
        return ctx.disguise(gradient), None, None


@pytest.mark.parametrize("disguise", [lazily_negated, Wrapper])
@pytest.mark.parametrize("layout", ["contiguous_format", "channels_last"])
def test_input_residual_and_upstream_gradient(job, disguise, layout):
    layer = randomise(job.layer())

    def call(x, residual):
        x, residual = (Disguise.apply(tensor, disguise, torch.clone) for tensor in (x, residual))
        return Disguise.apply(layer(x, residual=residual), torch.clone, disguise)

    batches = unequal_batches(job, residual=True)
    check_step(job, layer, batches, call=call, arrange=lambda x: x.contiguous(memory_format=getattr(torch, layout)))


@pytest.mark.parametrize("disguise", [lazily_negated, Wrapper])
def test_allgather(job, disguise):
    gathered = job.api.allgather(disguise(torch.full((2,), job.rank + 1.0, device=job.device)), scope="global")
    assert gathered.tolist() == [[1, 1], [2, 2]]
    zeros = torch._efficientzerotensor(2, device=job.device)
    assert job.api.allgather(zeros, scope="global").tolist() == [[0, 0], [0, 0]]


def test_a_negated_weight(job):
    layer = randomise(job.layer())

    def call(x):
        return torch.func.functional_call(layer, {"weight": lazily_negated(layer.weight)}, x)

    check_step(job, layer, unequal_batches(job), call=call)


def test_the_gradient_of_sgn_which_is_a_zero_without_memory(job):
    batches = unequal_batches(job)
    batches[0].dy.zero_()
    _, expected = check_step(job, randomise(job.layer()), batches)
    x, dy = (tensor.to(job.device) for tensor in batches[job.rank][:2])
    y = randomise(job.layer())(x.requires_grad_())
    (y.sgn() if job.rank == 0 else y).backward(dy)
    assert_close(x.grad, expected, 2e-5)
    assert x.grad.any()  # on rank 0, all of it comes from the peer


def test_an_input_that_is_a_zero_without_memory(job):
    batches = [make_batch(rank, (2, 3, 4)) for rank in job.everyone]
    batches[0].x.zero_()
    expected, _ = check_step(job, randomise(job.layer()), batches)
    x = torch._efficientzerotensor((2, 3, 4), device=job.device) if job.rank == 0 else batches[1].x.to(job.device)
    assert_close(randomise(job.layer())(x), expected, 2e-5)
