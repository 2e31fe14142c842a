"""The native kernels behind the layer, on whatever shapes and strides hypothesis can make."""

from unittest import mock

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from syncbn_adapters._native import extension
from syncbn_adapters._torch.common import layout
from syncbn_adapters._torch.common.inputs import Inputs
from syncbn_adapters.torch_distributed import SyncBatchNorm
from tests.rig.oracle import ALONE, TOLERANCE, check_step, make_batch, randomise


@st.composite
def arrangements(draw, axes):
    """A function that gives a tensor another order of axes in memory, gaps and an offset, keeping its values."""
    order = draw(st.permutations(range(axes)))
    steps = draw(st.lists(st.sampled_from([1, 1, 1, 2]), min_size=axes, max_size=axes))
    offset = draw(st.integers(0, 3))

    def arrange(tensor):
        strides, extent = [0] * axes, 1
        for axis in order:
            strides[axis] = extent * steps[axis]
            extent = strides[axis] * tensor.shape[axis]
        return tensor.new_empty(offset + extent).as_strided(tensor.shape, strides, offset).copy_(tensor)

    return arrange


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.data(), st.sampled_from(list(TOLERANCE)), st.booleans(), st.booleans())
def test_any_shape_and_strides(data, dtype, relu, residual):
    spatial = data.draw(st.lists(st.integers(1, 7), max_size=3))
    shape = (data.draw(st.integers(8, 19)), data.draw(st.integers(1, 35)), *spatial)
    batch = make_batch(0, shape, dtype, residual=residual)
    layer = randomise(SyncBatchNorm(shape[1], activation="relu" if relu else None))
    for_input, for_residual, for_gradient = (data.draw(arrangements(len(shape))) for _ in range(3))

    def call(x, residual=None):
        y = layer(x, residual=None if residual is None else for_residual(residual))
        assert y.grad_fn.record.step.kernel_set == "native"
        y.register_hook(for_gradient)
        return y

    check_step(ALONE, layer, [batch], relu=relu, arrange=for_input, call=call)


def kind_in_c(x, residual=None, mask=None, weight=None):
    return extension.kind_of(x, residual, mask, weight)


def kind_in_python(x, residual=None, mask=None, weight=None):
    with mock.patch.object(layout, "extension", None):
        return layout.kind_of(Inputs(x, weight, None, residual, mask, None))


@pytest.mark.parametrize("kind_of", [kind_in_c, kind_in_python])
def test_a_kind_shows_all_that_a_plan_depends_on(kind_of):
    x, weight = torch.randn(2, 4, 4), torch.randn(4)
    mask, zero = x[:, 0] > 0, torch._efficientzerotensor
    inputs = [x, x[:0], x[:, :3], x.mT, x[None], x.double(), x.int(), x.bfloat16(), x.half(), x._neg_view()]
    kinds = [kind_of(other) for other in (*inputs, zero(x.shape))]
    kinds += [kind_of(x, residual=other) for other in (x, x[:1], x.double(), x._neg_view())]
    kinds += [kind_of(x, mask=other) for other in (mask, mask[:, :3], mask.int())]
    weights = weight, weight[:3], torch.randn(8)[::2], weight[None], weight.half(), weight._neg_view(), zero(4)
    kinds += [kind_of(x, weight=other) for other in weights]
    assert None not in kinds and len(set(kinds)) == len(kinds)


@pytest.mark.parametrize("kind_of", [kind_in_c, kind_in_python])
def test_a_kind_leaves_out_the_batch_and_the_spatial_sizes(kind_of):
    inputs = [torch.randn(shape) for shape in [(2, 3, 4, 5), (7, 3, 1, 2), (1, 3, 9, 9)]]
    assert len({kind_of(x, x, x[:, 0] > 0) for x in inputs}) == 1


def test_the_extension_leaves_to_python_what_it_cannot_read():
    x = torch.randn(2, 2)
    subclass = x.as_subclass(type("Subclass", (torch.Tensor,), {}))
    for unreadable in (x.to_sparse(), x.to("meta"), subclass, 1.0):
        assert kind_in_c(unreadable) is kind_in_c(x, unreadable) is None
        assert layout.Dense(x).sizes_of(x, unreadable) is None
    for unlike in (x.T, x[:1], x.double(), x._neg_view(), torch._efficientzerotensor((2, 2))):
        assert layout.Dense(x).sizes_of(x, unlike) is None


@settings(derandomize=True, deadline=None, max_examples=300, database=None)
@given(st.data(), st.lists(st.integers(1, 3), min_size=2, max_size=5))
def test_the_extension_and_python_agree_on_layouts(data, shape):
    x, other = (data.draw(arrangements(len(shape)))(torch.randn(shape)) for _ in range(2))
    assert (kind_in_c(x) == kind_in_c(other)) == (kind_in_python(x) == kind_in_python(other))
    dense = layout.Dense(x)
    is_dense = (other.movedim(1, -1) if dense.channels_last else other).is_contiguous()
    assert dense.sizes_of(other) == (dense.sizes_for(shape) if is_dense else None)
