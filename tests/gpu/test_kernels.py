"""Our CUDA kernels against float64, on every way of sharing out the work."""

import concurrent.futures
import os
import random

import pytest
import torch
from torch import nn

from syncbn_adapters._torch.step.cuda.grid import share_out
from tests.gpu.steps import LaterStep
from tests.native import test_checksum
from tests.rig.oracle import (
    ACTIVATIONS,
    AT_LARGE_MEAN,
    TOLERANCE,
    assert_close,
    check_step,
    make_batch,
    randomise,
    widened,
)

pytestmark = pytest.mark.layout("2")


def in_our_kernels(job, layer):
    return job.api.describe(layer).layers[0].kernels == "native"


def strided(draw):
    """Any order of the axes in memory, perhaps with gaps, and beginning at any element."""
    is_last, is_shuffled, gap, offset = (
        draw.random() < 0.5,
        draw.random() < 0.15,
        draw.random() < 0.15,
        draw.choice([0, 0, 1, 4]),
    )

    def arrange(x):
        order = [0, *range(2, x.dim()), 1] if is_last else list(range(x.dim()))
        order = random.Random(0).sample(order, len(order)) if is_shuffled else order
        strides, step = [0] * x.dim(), 1 + gap
        for axis in reversed(order):
            strides[axis], step = step, step * max(x.shape[axis], 1)
        return x.new_zeros(offset + step).as_strided(x.shape, strides, offset).copy_(x)

    return arrange


def test_random_shapes_strides_offsets_and_dtypes(job):
    """Each kind of kernel takes a second to compile, so activations are drawn only with RANDOM_CUDA_STEPS."""
    is_long = "RANDOM_CUDA_STEPS" in os.environ
    for seed in range(int(os.environ.get("RANDOM_CUDA_STEPS", 40))):
        shared, own = random.Random(seed), [random.Random(1000 * rank + seed) for rank in job.everyone]
        dtype, width = shared.choice(list(TOLERANCE)), shared.choice([1, 3, 8, 24, 40, 130, 264])
        axes, has_extras = shared.choice([0, 1, 2, 2, 3]), shared.random() < (0.4 if is_long else 0.1)
        activation = shared.choice([None, *ACTIVATIONS]) if is_long else None
        batches = []
        for rank, draw in enumerate(own):
            spatial = [draw.choice([1, 3, 4, 8, 24] if axes < 3 else [1, 3, 4]) for _ in range(axes)]
            size = (
                draw.choice([0, 1, 2, 5] if axes > 1 else [0, 2, 33, 700])
                + 16 * (not rank and axes < 2)
                + 4 * (not rank)
            )
            extras = {name: has_extras and draw.random() < 0.7 for name in ("masked", "residual")}
            batches.append(make_batch(rank, (size, width, *spatial), dtype, seed=seed, **extras))
        of_layer = shared.choice([dtype, torch.float32 if dtype != torch.float64 else dtype])
        layer, arrange = widened(job.layer(width, activation=activation, dtype=of_layer)), strided(own[job.rank])

        def call(x, layer=layer, arrange=arrange, **extras):
            y = layer(x, **extras)
            y.register_hook(arrange)
            return y

        try:
            check_step(job, layer, batches, activation=activation, arrange=arrange, call=call)
        except AssertionError as error:
            raise AssertionError(f"seed {seed}: {error}") from error
        assert in_our_kernels(job, layer)


@pytest.mark.parametrize("number", range(len(ACTIVATIONS)), ids=lambda number: str(ACTIVATIONS[number]))
def test_each_activation_with_a_mask_and_a_residual_on_one_rank(job, number):
    """The dtypes and layouts take turns."""
    activation, dtype = ACTIVATIONS[number], list(TOLERANCE)[(number + 1) % len(TOLERANCE)]
    layout = [torch.contiguous_format, torch.channels_last][number % 2]
    batches = [make_batch(rank, (3, 24, 4, 6), dtype, masked=not rank, residual=not rank) for rank in job.everyone]
    layer = widened(job.layer(24, activation=activation, dtype=dtype))
    check_step(job, layer, batches, activation=activation, arrange=lambda x: x.contiguous(memory_format=layout))


def test_only_the_residual_needs_a_gradient(job):
    x, dy, _, residual = (t if t is None else t.cuda() for t in make_batch(0, (3, 24, 4, 6), residual=True))
    y = job.layer(24, activation="relu", affine=False, scope=1)(x, residual=residual.requires_grad_())
    assert torch.equal(torch.autograd.grad(y, residual, dy)[0], dy * (y > 0))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_moments_keep_their_digits_beside_an_outlier_and_a_large_mean(job, dtype):
    shapes = [(7, 3), (70_001, 5), (3, 130, 31), (3, 5, 32), (5, 3, 513), (9, 2, 70_001), (60, 1025, 3)]
    for shape in shapes[job.rank :: job.size]:
        for is_last, mean, outlier_at in [(False, 0, 0), (True, 0, -1), (False, 100, -1), (True, 100, 0)]:
            x = (torch.randn(shape, device="cuda") + mean).to(dtype)
            x[(outlier_at, 0, *[outlier_at] * (x.dim() - 2))] = 3000
            x = x.movedim(1, -1).contiguous().movedim(-1, 1) if is_last else x
            layer = job.layer(shape[1], scope=1, momentum=1.0, dtype=torch.float64)
            layer(x)
            variance, expected = torch.var_mean(x.double(), [0, *range(2, x.dim())])
            torch.testing.assert_close(layer.running_mean, expected, rtol=1e-6, atol=1e-5)
            torch.testing.assert_close(layer.running_var, variance, rtol=4e-6, atol=1e-9)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last], ids=str)
def test_large_layers_at_a_large_mean_give_the_same_bits_each_time(job, layout):
    """On the emulation, the blocks run in another order each time."""
    batches = [make_batch(rank, (6 + rank, 36, 40, 40), mean=1e4) for rank in job.everyone]
    layer = randomise(job.layer(36, momentum=None))
    arrange = lambda x: x.contiguous(memory_format=layout)  # noqa: E731
    results = [check_step(job, layer, batches, tolerance=AT_LARGE_MEAN, arrange=arrange) for _ in range(2)]
    assert all(torch.equal(first, second) for first, second in zip(*results))
    sizes = (9600, 36, 1) if layout is torch.channels_last else (6, 36, 1600)
    assert share_out(sizes, 4, True, 132).summing_parts > 1 and in_our_kernels(job, layer)


@pytest.mark.parametrize("shape", [(2**28 + 8, 8), (1, 1, 2**31 + 64)], ids=str)
def test_more_than_2_to_the_31_elements(job, shape):
    """The batch repeats a short one, which therefore has the same results."""
    if job.rank:
        return
    axis = max(range(len(shape)), key=shape.__getitem__)
    short = make_batch(0, [8 if n == axis else size for n, size in enumerate(shape)], torch.bfloat16)
    times = [size // own for size, own in zip(shape, short.x.shape)]
    layer = job.layer(shape[1], scope=1, track_running_stats=False)
    expected = check_step(job, layer, [short], [0])
    x, dy = (part.cuda().repeat(times) for part in short[:2])
    y = layer(x.requires_grad_())
    for result, wanted in zip((y, *torch.autograd.grad(y, x, dy)), expected):
        for start in (0, shape[axis] // 16 * 8, shape[axis] - 8):
            assert_close(result.narrow(axis, start, 8), wanted, TOLERANCE[torch.bfloat16])


def test_two_threads_on_one_stream_do_not_share_scratch_memory(job):
    steps = [LaterStep(job, job.layer(width, scope=1), [job.rank], seed=width) for width in (3, 5)]
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        list(pool.map(lambda step: [step().check() for _ in range(30)], steps))


def test_a_joined_activation_on_another_stream_keeps_its_own_backward_pass(job):
    model = job.api.fuse(nn.Sequential(randomise(job.layer()), nn.SiLU()))
    batches, side = [make_batch(rank, (2, 3, 4)) for rank in job.everyone], torch.cuda.Stream()

    def on_two_streams(x):
        z = model[0](x)
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            y = model[1](z)
        torch.cuda.current_stream().wait_stream(side)
        y.grad_fn.source.deferred = _Refusing()
        return y

    check_step(job, model[0], batches, activation=model[1], call=on_two_streams)


class _Refusing(dict):
    def __setitem__(self, *_):
        raise AssertionError("a gradient was left for a node on another stream")


def test_no_simple_edit_leaves_a_checksum_as_it_was(job):
    test_checksum.check("native", [torch.float32, torch.bfloat16][job.rank], "cuda")
