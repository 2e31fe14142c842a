"""The native kernels behind the layer, on whatever shapes and strides hypothesis can make."""

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from syncbn_adapters._native import extension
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


def test_a_signature_shows_all_that_a_step_depends_on():
    x = torch.randn(2, 2)
    others = [x[:1], x.T, x[None], x.double(), x.int(), x.bfloat16(), x.half(), x._neg_view(), None]
    others.append(torch._efficientzerotensor((2, 2)))
    signatures = [extension.signature(x, tensor) for tensor in (x, *others)]
    assert None not in signatures and len(set(signatures)) == len(signatures)
    assert extension.signature(torch.nn.Parameter(x + 1), x) == signatures[0]
    subclass = x.as_subclass(type("Subclass", (torch.Tensor,), {}))
    for unreadable in (x.to_sparse(), x.to("meta"), subclass, 1.0, torch.ones((1,) * 64)):
        assert extension.signature(unreadable, unreadable) is None
