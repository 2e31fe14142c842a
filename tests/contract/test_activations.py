"""`activation=`: the oracle's numbers, and promise 6 on what backward keeps."""

import itertools

import pytest
import torch
from torch import nn

from tests.contract.test_exactness import channels_last
from tests.rig.oracle import (
    ACTIVATIONS,
    TOLERANCE,
    assert_close,
    check_step,
    exact,
    joined_norm,
    make_batch,
    unequal_batches,
    widened,
)

pytestmark = [pytest.mark.layout("2"), pytest.mark.sweep("kernels"), pytest.mark.layer_only]


@pytest.mark.full_only("cuda_emulated")  # which would compile a hundred kinds of kernel: see tests/gpu/test_kernels.py
@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_each_with_masks_and_residuals(job, dtype):
    extras = [(False, False, None), (False, False, channels_last), (True, True, None), (False, True, channels_last)]
    for activation, (masked, residual, arrange) in itertools.product(ACTIVATIONS, extras):
        layer = widened(job.layer(19, activation=activation, dtype=dtype))
        batches = unequal_batches(job, (19, 5, 3), dtype=dtype, masked=masked, residual=residual)
        y, dx = check_step(job, layer, batches, activation=activation, arrange=arrange)
        assert arrange is None or y.stride(1) == dx.stride(1) == 1


def test_without_parameters_and_with_an_empty_rank(job):
    batches = [make_batch(rank, (3 * rank, 3, 4)) for rank in job.everyone]
    for options in ({"affine": False}, {"bias": False}):
        check_step(job, job.layer(activation="silu", **options), batches, activation=nn.SiLU())


@pytest.mark.parametrize(
    "activations",
    [
        ACTIVATIONS[::3],
        pytest.param(ACTIVATIONS[1::3] + ACTIVATIONS[2::3], marks=pytest.mark.full_only("cuda_emulated")),
    ],
    ids=["three", "the rest"],
)
def test_second_derivatives(job, activations):
    def penalise(outputs, upstream, leaves):
        loss = sum((y.square() * dy).sum() for y, dy in zip(outputs, upstream))
        sum(slope.square().sum() for slope in torch.autograd.grad(loss, leaves, create_graph=True)).backward()

    for activation, extras in itertools.product(activations, [False, True]):
        layer = widened(job.layer(dtype=torch.float64, activation=activation))
        batches = unequal_batches(job, dtype=torch.float64, masked=extras, residual=extras)
        x, dy, mask, residual = (None if part is None else part.to(job.device, copy=True) for part in batches[job.rank])
        ours = [leaf.requires_grad_() for leaf in (x, layer.weight, layer.bias, residual) if leaf is not None]
        penalise([layer(x, mask=mask, residual=residual)], [dy], ours)

        leaves = [(batch.x, layer.weight, layer.bias, batch.residual)[: len(ours)] for batch in batches]
        leaves = [[exact(leaf).requires_grad_() for leaf in own] for own in leaves]
        inputs, weights, biases, *_ = zip(*leaves)
        normalised = joined_norm(inputs, [batch.mask for batch in batches], weights, biases)
        outputs = [activation(z + sum(own[3:])) for z, own in zip(normalised, leaves)]
        penalise(outputs, [batch.dy for batch in batches], [leaf for own in leaves for leaf in own])
        for actual, expected in zip(ours, leaves[job.rank]):
            assert_close(actual.grad, expected.grad, 1e-11, str(activation))


def test_backward_keeps_only_the_input_and_what_a_residual_needs(job):
    x = make_batch(job.rank, (4, 3, 8, 8)).x.to(job.device).requires_grad_()
    for activation, residual in itertools.product([None, "relu", "silu"], [None, torch.ones_like(x)]):
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            y = job.layer(activation=activation)(x, residual=residual)
        expected = [x] if activation is None or residual is None else [x, y if activation == "relu" else residual]
        assert [t.data_ptr() for t in saved if t.numel() > 3] == [t.data_ptr() for t in expected]


def test_the_bias_and_the_output_may_change_before_backward(job):
    layer, (x, dy, *_) = widened(job.layer(activation="silu")), make_batch(job.rank, (4, 3, 5))
    x, dy = x.to(job.device).requires_grad_(), dy.to(job.device)
    y, leaves = layer(x), [x, *layer.parameters()]
    expected = torch.autograd.grad(y, leaves, dy, retain_graph=True)
    layer.bias.detach().add_(1)
    y.detach().zero_()
    assert all(map(torch.equal, torch.autograd.grad(y, leaves, dy), expected))


def test_eval_mode_and_names(job):
    x = make_batch(job.rank, (4, 3, 5)).x.to(job.device)
    named = {"relu": nn.ReLU, "relu6": nn.ReLU6, "leaky_relu": nn.LeakyReLU, "silu": nn.SiLU}
    for name, module in {**named, "hardswish": nn.Hardswish, "gelu": nn.GELU}.items():
        assert torch.equal(widened(job.layer(activation=name)).eval()(x), module()(widened(job.layer()).eval()(x)))
