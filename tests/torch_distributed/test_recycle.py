"""Outputs use last step's memory, but never memory that anyone can still see."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

from syncbn_adapters._torch.kernels.recycle import pool
from syncbn_adapters.torch_distributed import SyncBatchNorm
from tests.rig.oracle import ALONE, check_step, make_batch, randomise

SHAPE = (4, 8, 32, 32)
NBYTES = 4 * 8 * 32 * 32 * 4


@pytest.fixture(autouse=True)
def empty_pool():
    pool.release()


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_steps_reuse_their_memory_and_stay_right(layout):
    layer, addresses = randomise(SyncBatchNorm(8, activation="relu")), set()
    for seed in range(4):
        batch = make_batch(0, SHAPE, seed=seed, residual=True)
        y, dx = check_step(ALONE, layer, [batch], relu=True, arrange=lambda x: x.contiguous(memory_format=layout))
        assert y.is_contiguous(memory_format=layout) and y._version == 0
        addresses |= {y.data_ptr(), dx.data_ptr()}
        y.detach().zero_()
        del y, dx
    assert len(addresses) <= 3 and pool.nbytes == 3 * NBYTES


HOLDERS = {
    "tensor": (lambda y: y, lambda held: held),
    "view": (lambda y: y.detach().view(-1), lambda held: held),
    "numpy": (lambda y: y.detach().numpy(), torch.from_numpy),
    "dlpack": (lambda y: torch.utils.dlpack.to_dlpack(y.detach()), torch.from_dlpack),
    "storage": (lambda y: y.untyped_storage(), lambda held: torch.empty(0).set_(held)),
    "graph": (lambda y: y.sin().grad_fn, lambda held: held._saved_self),
}


@pytest.mark.parametrize("holder", HOLDERS)
def test_memory_that_is_still_referred_to_is_left_alone(holder):
    hold, read = HOLDERS[holder]
    layer = SyncBatchNorm(8)
    y = layer(torch.randn(SHAPE))
    expected, held = y.detach().flatten().clone(), hold(y)
    del y
    layer(torch.randn(SHAPE))
    assert torch.equal(read(held).flatten(), expected)


@pytest.mark.parametrize("change", [lambda s: s.resize_(0), lambda s: s.share_memory_()], ids=["freed", "shared"])
def test_storage_that_the_user_changed_is_not_used_again(change):
    layer = SyncBatchNorm(8)
    change(layer(torch.randn(SHAPE)).untyped_storage())
    y, _ = check_step(ALONE, layer, [make_batch(0, SHAPE)])
    assert not y.is_shared()


def test_changing_shapes_pile_nothing_up_and_evaluation_lets_go():
    layer = SyncBatchNorm(8)
    for images in range(12, 3, -1):
        layer(torch.randn(images, *SHAPE[1:], requires_grad=True)).sum().backward()
    assert pool.nbytes <= 2 * NBYTES
    with torch.no_grad():
        layer.eval()(torch.randn(SHAPE))
    assert pool.nbytes == 0


def test_a_block_from_inference_mode_can_serve_training():
    layer = SyncBatchNorm(8)
    with torch.inference_mode():
        layer(torch.randn(SHAPE)).relu_()
    check_step(ALONE, layer, [make_batch(0, SHAPE)])


def test_selective_checkpointing():
    layer = randomise(SyncBatchNorm(8))

    def call(x):
        def contexts():
            return create_selective_checkpoint_contexts([torch.ops.aten.mm.default])

        return checkpoint(layer, x, use_reentrant=False, context_fn=contexts)

    for seed in range(2):
        check_step(ALONE, layer, [make_batch(0, SHAPE, seed=seed)], call=call)
