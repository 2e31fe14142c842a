"""Every kernel against NumPy in float64, on shapes made by hypothesis."""

import numpy as np
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.native.kernels import ACTIVATIONS, RELU, SILU, Kernels, activated, channel_sums

quick = settings(
    max_examples=30, derandomize=True, database=None, deadline=None, suppress_health_check=list(HealthCheck)
)


def shapes_within(outer, channels, inner):
    return st.tuples(st.integers(*outer), st.integers(*channels), st.integers(*inner))


shapes = st.one_of(
    shapes_within((0, 3), (1, 5), (0, 3)),
    shapes_within((1, 20), (1, 9), (1, 80)),  # planes, with every tail
    shapes_within((1, 600), (1, 70), (1, 1)),  # channels-last
    shapes_within((8, 200), (1, 12), (2, 12)),  # short planes, walked as columns
    shapes_within((1, 9), (2000, 4200), (1, 2)),  # more channels than a tile holds
    shapes_within((1, 2), (1, 3), (2000, 9000)),  # planes longer than a run
)

activations = st.sampled_from([None, None, SILU, *ACTIVATIONS])

# Large enough for threads. Each is cut in a different way.
THREADED_SHAPES = [
    (2, 37, 1400),
    (67, 1, 1501),
    (1, 1, 100_003),
    (33_335, 3, 1),
    (41, 2500, 1),
    (700, 29, 5),
    (29, 500, 7),
]


class Case:
    def __init__(self, kernels, shape, seed, offset=3.0, valid=None):
        self.kernels, self.dtype, self.shape = kernels, kernels.dtype, shape
        self.random = np.random.default_rng(seed)
        self.mean = offset + self.vector()
        # `valid` is the share of positions that a mask keeps. The others hold NaN.
        self.mask = None if valid is None else self.random.random((shape[0], shape[2])) < valid
        self.count = shape[0] * shape[2] if valid is None else self.mask.sum()
        self.x = kernels.store(self.kept(self.mean[:, None] + self.random.standard_normal(shape), np.nan))
        self.centred = self.kept(self.dtype.decode(self.x) - self.mean[:, None])

    def kept(self, values, otherwise=0):
        return values if self.mask is None else np.where(self.mask[:, None], values, otherwise)

    def vector(self):
        return self.random.standard_normal(self.shape[1])

    def array(self, padding=None):
        values = self.random.standard_normal(self.shape)
        stored = self.kernels.store(values if padding is None else self.kept(values, padding))
        return stored, self.dtype.decode(stored)

    def assert_sum(self, actual, terms):
        assert np.all(abs(actual - channel_sums(terms)) <= 64 * self.dtype.arithmetic * channel_sums(abs(terms) + 1))

    def assert_elements(self, stored, expected, magnitude):
        allowed = self.dtype.rounding * abs(expected) + 8 * self.dtype.arithmetic * (magnitude + 1)
        assert np.all(abs(self.dtype.decode(stored) - expected) <= allowed)


def check_moments(case):
    mean, m2 = case.kernels.moments(case.x, case.mask)
    count = case.count
    if count == 0:
        assert not mean.any() and not m2.any()
        return
    offset = channel_sums(case.centred) / count
    expected_m2 = channel_sums(case.kept(case.centred - offset[:, None]) ** 2)
    np.testing.assert_allclose(mean, case.mean + offset, rtol=1e-15, atol=32 * case.dtype.arithmetic)
    np.testing.assert_allclose(m2, expected_m2, rtol=128 * case.dtype.arithmetic, atol=1e-15)


def check_normalize(case, has_shift, has_residual, activation):
    scale, shift = case.vector(), case.vector() * has_shift
    residual, added = case.array() if has_residual else (None, 0)
    y = case.kernels.normalize(case.x, case.mean, scale, shift if has_shift else None, residual, activation, case.mask)
    scaled = case.centred * scale[:, None]
    expected = case.kept(scaled + shift[:, None]) + added
    case.assert_elements(y, activated(activation, expected)[0], abs(scaled) + abs(added) + abs(expected))


def check_comparison(case, has_residual):
    kernels, dtype, (scale, shift) = case.kernels, case.dtype, (case.vector(), case.vector())
    residual, added = case.array() if has_residual else (None, 0)
    y = kernels.normalize(case.x, case.mean, scale, shift, mask=case.mask)
    if has_residual:  # as torch adds them
        y = kernels.store((dtype.decode(y) + added).astype(np.float64 if y.itemsize == 8 else np.float32))
    arguments = case.x, case.mean, scale, shift, residual, case.mask
    assert not kernels.differs(y, *arguments)
    lowest_bits = y.reshape(-1, 1).view(np.uint8)[:, 0]
    for place in [0, -1, case.random.integers(y.size)] if y.size else []:
        lowest_bits[place] ^= 1
        assert kernels.differs(y, *arguments)
        lowest_bits[place] ^= 1


def check_gradient_sums(case, activation, has_residual):
    dy, gradient = case.array(padding=None if activation else np.inf)
    forward = {}
    if activation is RELU and has_residual:
        forward["y"] = case.kernels.store(case.random.choice([-1, -0.0, 0, 0.5, 2, np.nan], case.shape))
        expected, is_clear = np.where(case.dtype.decode(forward["y"]) <= 0, 0, gradient), True
    elif activation:
        residual, added = case.array() if has_residual else (None, 0)
        forward = {"scale": 2 * case.vector(), "shift": case.vector(), "residual": residual}
        z = case.kept(case.centred * forward["scale"][:, None] + forward["shift"][:, None]) + added
        expected = gradient * activated(activation, z)[1]
        is_clear = abs(z - 3 * np.round(z / 3)) > 1e-4  # of every kink
    sum_dy, sum_dy_centred, dz = case.kernels.gradient_sums(dy, case.x, case.mean, case.mask, activation, **forward)
    if activation:
        case.assert_elements(dz, np.where(is_clear, expected, case.dtype.decode(dz)), 8 * abs(gradient))
        gradient = case.dtype.decode(dz)
    case.assert_sum(sum_dy, case.kept(gradient))
    case.assert_sum(sum_dy_centred, case.kept(gradient) * case.centred)


def check_input_gradient(case, in_place):
    dy, gradient = case.array(padding=np.inf)
    scale, mean_dy, slope = case.vector(), case.vector(), case.vector()
    dx = case.kernels.input_gradient(dy, case.x, case.mean, scale, mean_dy, slope, in_place, case.mask)
    first, second = case.kept(gradient) * scale[:, None], case.centred * (scale * slope)[:, None]
    case.assert_elements(dx, case.kept(first - second - (scale * mean_dy)[:, None]), abs(first) + abs(second))


@st.composite
def cases(draw, dtype):
    kernels = Kernels(dtype, threads=draw(st.integers(1, 4)), fence=draw(st.booleans()))
    offset, valid = draw(st.sampled_from([0, 3, 1e4])), draw(st.sampled_from([None, None, None, 0.8, 0.02, 0]))
    return Case(kernels, draw(shapes), draw(st.integers(0, 2**32)), offset, valid)


@quick
@given(st.data())
def test_moments(dtype, data):
    check_moments(data.draw(cases(dtype)))


@quick
@given(st.data(), st.booleans(), st.booleans(), activations)
def test_normalize(dtype, data, has_shift, has_residual, activation):
    check_normalize(data.draw(cases(dtype)), has_shift, has_residual, activation)


@quick
@given(st.data(), st.booleans())
def test_comparison(dtype, data, has_residual):
    check_comparison(data.draw(cases(dtype)), has_residual)


@quick
@given(st.data(), activations, st.booleans())
def test_gradient_sums(dtype, data, activation, has_residual):
    check_gradient_sums(data.draw(cases(dtype)), activation, has_residual)


@quick
@given(st.data(), st.booleans())
def test_input_gradient(dtype, data, in_place):
    check_input_gradient(data.draw(cases(dtype)), in_place)


def check_all(case, activation):
    check_moments(case)
    check_normalize(case, has_shift=True, has_residual=activation is RELU, activation=activation)
    check_comparison(case, has_residual=activation is RELU)
    check_gradient_sums(case, activation, has_residual=activation is RELU)
    check_input_gradient(case, in_place=True)


@pytest.mark.parametrize("valid", [None, 0.7])
def test_every_tail_stops_at_the_end_of_the_array(dtype, valid):
    for length in range(1, 35):
        for shape in [(2, 2, length), (5, length, 1)]:
            for activation in (RELU, SILU):
                check_all(Case(Kernels(dtype), shape, seed=length, valid=valid), activation)


@pytest.mark.parametrize("shape", THREADED_SHAPES, ids=str)
@pytest.mark.parametrize("valid", [None, 0.7])
def test_threads_are_right_and_repeatable(dtype, shape, valid):
    case = Case(Kernels(dtype, threads=2 + (dtype.code + shape[0]) % 3), shape, seed=0, valid=valid)
    check_all(case, SILU if dtype.code % 2 else RELU)
    assert np.array_equal(case.kernels.moments(case.x, case.mask), case.kernels.moments(case.x, case.mask))
