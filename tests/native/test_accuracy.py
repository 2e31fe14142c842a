"""Inputs on which a simpler kernel loses digits, rounds wrongly or drops a NaN."""

import numpy as np
import pytest

from tests.native.arrays import BFLOAT16, FLOAT16, FLOAT32, FLOAT64
from tests.native.kernels import ACTIVATIONS, RELU, Kernels, activated, channel_sums

LAYOUTS = {"planes": (3, 5, 1000), "short planes": (300, 5, 3), "channels-last": (3000, 5, 1), "few rows": (7, 150, 1)}
layouts = pytest.mark.parametrize("shape", LAYOUTS.values(), ids=LAYOUTS)
full_precision = pytest.mark.parametrize("precision", [FLOAT32, FLOAT64], ids=lambda dtype: dtype.name)
half_precision = pytest.mark.parametrize("precision", [BFLOAT16, FLOAT16], ids=lambda dtype: dtype.name)


def noise(shape):
    return np.random.default_rng(0).standard_normal(shape)


def assert_accurate_moments(kernels, values):
    x = kernels.store(values)
    exact = kernels.dtype.decode(x)
    count = x.size // x.shape[1]
    expected_mean = channel_sums(exact) / count
    expected_m2 = channel_sums((exact - expected_mean[:, None]) ** 2)
    mean, m2 = kernels.moments(x)
    error = 64 * kernels.dtype.arithmetic
    assert np.all(abs(mean - expected_mean) <= error * np.sqrt(expected_m2 / count) + 1e-15 * abs(expected_mean))
    np.testing.assert_allclose(m2, expected_m2, rtol=error)


@layouts
def test_constant_input_is_exact(dtype, shape):
    kernels = Kernels(dtype)
    largest = 6e4 if dtype is FLOAT16 else 1e308 if dtype is FLOAT64 else 3e38
    constants = np.resize([0.1, -12345.678, 0, 1e-7, largest], shape[1])
    x = kernels.store(np.broadcast_to(constants[:, None], shape))
    mean, m2 = kernels.moments(x)
    assert np.array_equal(mean, dtype.decode(x[0, :, 0]))
    assert not m2.any()


@layouts
@full_precision
@pytest.mark.parametrize("mean", [1e4, -1e7])
def test_moments_with_a_large_mean(instruction_set, precision, shape, mean):
    assert_accurate_moments(Kernels(precision), mean + noise(shape))


@full_precision
@pytest.mark.parametrize("shape", [(1, 300, 300), (300, 300, 1), (100, 300, 3)], ids=str)
def test_an_outlier_at_any_position(instruction_set, precision, shape):
    """Channel c has it at position c, so some channel has it first and some has it where the centre is sampled."""
    values = noise(shape)
    for channel in range(shape[1]):
        values[channel // shape[2], channel, channel % shape[2]] = 1e6
    assert_accurate_moments(Kernels(precision, threads=2), values)


@pytest.mark.parametrize("shape", [(1, 1, 2**21 + 5), (2**20 + 5, 2, 1)], ids=str)
def test_very_long_rows_that_drift(instruction_set, shape):
    assert_accurate_moments(Kernels(FLOAT32), np.linspace(1e4, 1e4 + 9, np.prod(shape)).reshape(shape))


@layouts
@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_a_non_finite_value_spoils_its_own_channel_alone(dtype, shape, bad):
    kernels = Kernels(dtype)
    values = noise(shape)
    values[0, 1, 0] = values[-1, 3, -1] = bad
    for moment in kernels.moments(kernels.store(values)):
        assert np.flatnonzero(~np.isfinite(moment)).tolist() == [1, 3]


@layouts
def test_relu_keeps_nan(dtype, shape):
    kernels = Kernels(dtype)
    x = kernels.store(np.resize([np.nan, -np.inf, np.inf, -1, 2, -np.nan, 0], shape))
    zeros, ones = np.zeros(shape[1]), np.ones(shape[1])
    y = kernels.normalize(x, zeros, ones, activation=RELU)
    np.testing.assert_array_equal(dtype.decode(y), np.maximum(dtype.decode(x), 0))


@full_precision
def test_each_activation_and_its_derivative_over_the_whole_range(instruction_set, precision):
    kernels, zero, one = Kernels(precision), np.zeros(1), np.ones(1)
    far = np.logspace(-30, 12, 400)
    x = kernels.store(np.concatenate([np.arange(-100, 100, 1 / 64), far, -far, [np.nan]]).reshape(1, 1, -1))
    z, dy = precision.decode(x), kernels.store(np.ones(x.shape))
    for activation in ACTIVATIONS:
        values, derivative = activated(activation, z)
        error = 8 * precision.arithmetic
        allowed = max(2 * error, 1e-14)  # torch's own 1 + tanh(u) cancels
        y = kernels.normalize(x, zero, one, activation=activation)
        np.testing.assert_allclose(y, values, rtol=error, atol=error, err_msg=activation[0])
        dz = kernels.gradient_sums(dy, x, zero, activation=activation)[2]
        np.testing.assert_allclose(dz[..., :-1], derivative[..., :-1], 0, allowed, err_msg=activation[0])


@layouts
def test_backward_finds_each_value_on_the_same_side_of_the_kink(instruction_set, shape):
    """Each channel is one value, whose shift leaves only what rounding, fused or not, makes of it."""
    kernels, (value, scale) = Kernels(FLOAT32), noise((2, shape[1])).astype(np.float32)
    x, dy = kernels.store(np.broadcast_to(value[:, None], shape)), kernels.store(np.ones(shape))
    mean, shift = np.zeros(shape[1]), -(value * scale).astype(np.float64)
    y = kernels.normalize(x, mean, scale, shift, activation=RELU)
    dz = kernels.gradient_sums(dy, x, mean, activation=RELU, scale=scale, shift=shift)[2]
    assert np.array_equal(dz, y > 0)


@pytest.mark.parametrize("length", [1, 37, 200_003])
def test_the_checksum_sees_any_change(dtype, length):
    kernels, values = Kernels(dtype, threads=2), noise((2, 1, length))
    variants = [values, -values, 2 * values, values[::-1]]
    for place in {0, length, 2 * length - 1}:
        variants.append(values.copy())
        variants[-1].flat[place] += 1
    checksums = [kernels.checksum(kernels.store(variant)) for variant in [*variants, values]]
    assert len(set(checksums)) == len(variants) and checksums[0] == checksums[-1]
    assert {Kernels(dtype, threads).checksum(kernels.store(values)) for threads in (1, 3)} == {checksums[0]}


@pytest.mark.parametrize(("shape", "threads"), [((1, 1, 1), 1), ((2, 3, 5), 1), ((3, 37, 41), 1), ((7, 301, 211), 3)])
def test_padding_is_numpys_and_leaves_the_checksum_as_it_is(dtype, shape, threads):
    kernels, draw = Kernels(dtype, threads), np.random.default_rng(0)
    y = kernels.store(noise(shape))
    for widths in draw.choice([0, 0, 1, 2], (6, 3, 2)).tolist():
        sides = tuple((before, size, after) for size, (before, after) in zip(shape, widths))
        padded = kernels.pad(y, sides)
        assert np.array_equal(padded, np.pad(y, widths))
        assert kernels.checksum_within(y, padded, sides) == kernels.checksum(y)
        zeros, raw = np.flatnonzero(padded == 0), padded.reshape(-1, 1).view(np.uint8)
        for place in [0, -1, draw.integers(padded.size), *draw.permutation(zeros)[:3]]:
            raw[place, -1] ^= 1
            assert kernels.checksum_within(y, padded, sides) != kernels.checksum(y)
            raw[place, -1] ^= 1


def test_a_nan_with_every_bit_set_is_not_rounded_to_zero(dtype):
    kernels = Kernels(dtype)
    nan = np.array([2**63 - 1, 2**64 - 1], np.uint64).view(np.float64)
    y = kernels.normalize(kernels.store(np.ones((1, 2, 20))), np.zeros(2), nan)
    assert np.isnan(dtype.decode(y)).all()


def test_a_closed_gate_stops_a_non_finite_gradient(dtype):
    kernels = Kernels(dtype)
    dy, x, y = (kernels.store(np.resize(values, (1, 1, 30))) for values in ([np.inf, np.nan, 1], [2], [0, -1, 1]))
    sum_dy, sum_dy_centred, _ = kernels.gradient_sums(dy, x, np.zeros(1), activation=RELU, y=y)
    assert (sum_dy[0], sum_dy_centred[0]) == (10, 20)


@half_precision
def test_every_half_value_is_read_and_written_back_unchanged(instruction_set, precision):
    x = np.arange(2**16, dtype=np.uint16).view(precision.storage).reshape(1, 1, -1)
    y = Kernels(precision).normalize(x, np.zeros(1), np.ones(1))
    np.testing.assert_array_equal(precision.decode(y), precision.decode(x))


@half_precision
def test_halves_round_to_nearest_even(instruction_set, precision):
    """Every tie between neighbouring values, and the floats on either side of it, arrive as the shift."""
    values = precision.decode(np.arange(2**15, dtype=np.uint16).view(precision.storage))
    values = values[np.isfinite(values)]
    past_the_largest = 2 * values[-1] - values[-2]
    ties = ((values + np.append(values[1:], past_the_largest)) / 2).astype(np.float32)
    floats = np.concatenate([ties, np.nextafter(ties, np.float32(0)), np.nextafter(ties, np.float32(np.inf)), [1e38]])
    shift = np.concatenate([floats, -floats]).astype(np.float64)
    kernels, zeros = Kernels(precision), np.zeros(len(shift))
    y = kernels.normalize(kernels.store(zeros.reshape(1, -1, 1)), zeros, zeros, shift)
    np.testing.assert_array_equal(precision.decode(y.ravel()), precision.decode(precision.encode(shift)))
