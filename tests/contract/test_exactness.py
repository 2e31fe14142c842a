"""Promises 1 to 3 and 7: the oracle's numbers, for every dtype, layout, kernel set and transport."""

import itertools

import pytest
import torch

from tests.rig.oracle import (
    AT_LARGE_MEAN,
    TOLERANCE,
    assert_close,
    assert_unchanged,
    check_step,
    exact,
    make_batch,
    randomise,
    snapshot,
    unequal_batches,
)

pytestmark = [pytest.mark.sweep("kernels", "transport"), pytest.mark.layer_only]


def channels_last(x):
    return x.movedim(1, -1).contiguous().movedim(-1, 1)


def with_gaps(x):
    return x.repeat_interleave(2, dim=-1)[..., ::2]


def channels_last_with_gaps(x):
    return channels_last(torch.cat([x, x], 1))[:, : x.shape[1]]


def batch_last(x):
    return x.movedim(0, -1).contiguous().movedim(-1, 0)


LAYOUTS = [
    ((19,), None),
    ((3, 37), None),
    ((3, 7, 9), None),
    ((3, 2, 3, 4), None),
    ((19, 5), channels_last),
    ((19, 3, 5), channels_last),
    ((3, 2, 3, 4), channels_last),
    ((3, 4, 5), with_gaps),
    ((3, 4, 5), channels_last_with_gaps),
    ((3, 4, 5), batch_last),
    ((5,), batch_last),
]


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_every_layout(job, dtype):
    for trailing, arrange in LAYOUTS:
        layer = randomise(job.layer(trailing[0], dtype=dtype))
        check_step(job, layer, unequal_batches(job, trailing, dtype=dtype), arrange=arrange)


def test_a_large_mean_in_every_layout(job):
    for trailing, arrange in [*LAYOUTS, ((4, 64, 64), None), ((4, 64, 64), channels_last)]:
        batches = unequal_batches(job, trailing, mean=1e4)
        check_step(job, randomise(job.layer(trailing[0])), batches, tolerance=AT_LARGE_MEAN, arrange=arrange)


def test_a_constant_channel_gives_the_bias(job):
    layer = randomise(job.layer())
    y = layer(torch.full((job.rank + 2, 3, 7), 10000.3, device=job.device))
    assert_close(y, exact(layer.bias).view(3, 1).expand(y.shape), TOLERANCE[torch.float32])


def test_mixed_dtypes_in_training_and_eval(job):
    for dtype, parameters, buffers in [
        (torch.bfloat16, torch.float32, torch.float32),
        (torch.float16, torch.float32, torch.float32),
        (torch.bfloat16, torch.bfloat16, torch.float32),
        (torch.float32, torch.float16, torch.float64),
        (torch.float64, torch.float32, torch.bfloat16),
    ]:
        layer = randomise(job.layer(dtype=parameters))
        layer.running_mean, layer.running_var = layer.running_mean.to(buffers), layer.running_var.to(buffers)
        batches = unequal_batches(job, dtype=dtype)
        check_step(job, layer, batches)
        x = batches[job.rank].x
        vectors = map(exact, (layer.running_mean, layer.running_var, layer.weight, layer.bias))
        y = layer.eval()(x.to(job.device))
        assert y.dtype == dtype
        assert_close(y, torch.nn.functional.batch_norm(exact(x), *vectors), TOLERANCE[dtype], "the eval output")


def test_every_combination_of_options(job):
    for affine, bias, tracked, momentum in itertools.product([True, False], [True, False], [True, False], [0.3, None]):
        layer = randomise(job.layer(3, 1e-3, momentum, affine, tracked, bias=bias))
        assert (layer.bias is not None) == (affine and bias)
        for seed in range(2):
            check_step(job, layer, unequal_batches(job, seed=seed))


@pytest.mark.layer_only(False)
@pytest.mark.parametrize(
    "shapes",
    [
        [(1, 3, 2, 2), (3, 3, 5, 5)],
        [(1, 3, 1, 1)],
        [(0, 3, 2, 2), (2, 3, 2, 2)],
        [(2, 3, 2, 2), (2, 3, 0, 2)],
        [(2, 3)],
    ],
    ids=["unequal", "one value each", "no samples", "no pixels", "vectors"],
)
def test_ranks_of_any_size(job, shapes):
    batches = [make_batch(rank, shapes[rank % len(shapes)]) for rank in job.everyone]
    check_step(job, randomise(job.layer()), batches)


def test_the_count_of_a_half_layer_does_not_overflow(job):
    batches = [make_batch(rank, (1, 1, 200, 200), torch.float16) for rank in job.everyone]
    check_step(job, randomise(job.layer(1).half()), batches)


@pytest.mark.parametrize("values", [0, 1])
def test_a_group_with_too_few_values(job, values):
    layer = randomise(job.layer())
    before = snapshot(layer)
    x = torch.randn(values if job.rank == 1 else 0, 3, 1, 1, device=job.device, requires_grad=True)
    y = layer(x)
    y.backward(torch.randn_like(y))
    assert_unchanged(layer, before)
    assert_close(y, layer.bias.view(3, 1, 1).expand_as(y), TOLERANCE[torch.float32])
    assert x.grad.abs().sum() < 1e-3 and not layer.weight.grad.any() and layer.bias.grad.isfinite().all()


@pytest.mark.parametrize("poison", [float("inf"), float("nan")])
def test_a_non_finite_batch_shows_and_spares_the_buffers(job, poison):
    for options in ({}, {"momentum": None, "activation": "relu"}):
        layer = randomise(job.layer(**options))
        before = snapshot(layer)
        x = make_batch(job.rank, (2, 3, 4)).x.to(job.device)
        if job.rank == 1:
            x[1, 2, 3] = poison
        assert not layer(x)[:, 2].isfinite().any()
        assert_unchanged(layer, before)
        check_step(job, layer, unequal_batches(job), relu="activation" in options)


@pytest.mark.layer_only(False)
def test_statistics_are_bit_identical_on_all_ranks(job):
    layer = job.layer(17, dtype=torch.float64)
    x = make_batch(job.rank, (job.rank + 2, 17, 5), torch.float64).x
    x[0] = 0.25
    # One rank's mask takes it to other kernels, which must not matter.
    mask = torch.ones(len(x), 5, dtype=torch.bool, device=job.device) if job.rank == 1 else None
    layer(x.to(job.device), mask=mask)
    for mean, var in job.share((exact(layer.running_mean), exact(layer.running_var))):
        assert torch.equal(mean, exact(layer.running_mean)) and torch.equal(var, exact(layer.running_var))
    outputs = job.share(exact(layer(x.to(job.device))[0, :, 0]))
    assert all(torch.equal(output, outputs[0]) for output in outputs)


def test_channels_last_stays_and_is_not_copied(job):
    for trailing, layout in [((4, 3, 5), torch.channels_last), ((4, 2, 3, 5), torch.channels_last_3d)]:
        for masked in (False, True):
            layer, saved = job.layer(4), []

            def call(x, layer=layer, saved=saved, **extras):
                with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
                    y = layer(x, **extras)
                assert [t.data_ptr() for t in saved if t.numel() == x.numel()] == [x.data_ptr()]
                return y

            batches = unequal_batches(job, trailing, masked=masked)
            y, dx = check_step(job, layer, batches, arrange=channels_last, call=call)
            assert y.is_contiguous(memory_format=layout) and dx.is_contiguous(memory_format=layout)


@pytest.mark.parametrize("dtype", TOLERANCE, ids=str)
def test_fused_residual_and_relu(job, dtype):
    for relu, residual, arrange in itertools.product([True, False], [True, False], [None, channels_last]):
        layer = randomise(job.layer(19, activation="relu" if relu else None, dtype=dtype))
        batches = unequal_batches(job, (19, 5, 5), dtype=dtype, residual=residual)
        check_step(job, layer, batches, relu=relu, arrange=arrange)


def test_masks_with_nan_in_the_padding(job):
    for trailing, dtype in [((3,), torch.float64), ((3, 9), torch.bfloat16), ((3, 4, 5), torch.float32)]:
        batches = unequal_batches(job, trailing, dtype=dtype, masked=True)
        y, dx = check_step(job, randomise(job.layer(dtype=dtype)), batches)
        padding = ~batches[job.rank].mask.unsqueeze(1).expand_as(y)
        assert not exact(y)[padding].any() and not exact(dx)[padding].any()
    batches = unequal_batches(job, masked=True, residual=True)
    batches[0].mask.fill_(False)
    check_step(job, randomise(job.layer(activation="relu")), batches, relu=True)


@pytest.mark.sweep("kernels")
def test_a_spread_that_overflows_is_never_a_finite_wrong_answer(job):
    for spread, arrange in itertools.product([1e17, 1e19, 1e25], [None, channels_last]):
        batches = [batch._replace(x=batch.x * spread) for batch in unequal_batches(job, (3, 8, 8))]
        layer = job.layer(dtype=torch.float32)
        before, x = snapshot(layer), batches[job.rank].x.to(job.device)
        if layer(arrange(x) if arrange else x).isfinite().any():
            check_step(job, job.layer(track_running_stats=False), batches, arrange=arrange)
        else:
            assert spread > 1e17
            assert_unchanged(layer, before)


@pytest.mark.sweep("kernels")
def test_no_eps_and_no_spread_give_the_bias(job):
    layer = randomise(job.layer(eps=0.0))
    x = torch.ones(int(job.rank == 0), 3, device=job.device, requires_grad=True)
    y = layer(x)
    y.backward(torch.ones_like(y))
    assert_close(y, layer.bias.expand_as(y), TOLERANCE[torch.float32])
    assert not x.grad.any() and not layer.weight.grad.any()


@pytest.mark.layout("2")
@pytest.mark.sweep("kernels")
@pytest.mark.parametrize("create_graph", [False, True])
def test_the_weight_gradient_of_two_million_values_a_channel(job, create_graph):
    check_the_weight_gradient(job, create_graph)


def check_the_weight_gradient(job, create_graph=False):
    # The ranks' means are close, so that the gradient is small beside the sum of the upstream gradient.
    batches = [make_batch(0, (4, 2, 512, 512), mean=30.0, seed=rank) for rank in job.everyone]
    (x, dy), layer = (tensor.to(job.device) for tensor in batches[job.rank][:2]), job.layer(2)
    y = layer(x.requires_grad_())
    gradient, _ = torch.autograd.grad(y, [layer.weight, x], dy + 0.5, create_graph=create_graph)
    getattr(job, "end_step", lambda: None)()
    joined = torch.nn.functional.batch_norm(exact(torch.cat([batch.x for batch in batches])), None, None, training=True)
    expected = (joined.chunk(job.size)[job.rank] * exact(dy + 0.5)).sum((0, 2, 3))
    assert_close(gradient, expected, 10 * TOLERANCE[torch.float32])
