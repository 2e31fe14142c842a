"""Activation checkpointing, autocast with a loss scaler, FSDP2 and uneven inputs."""

import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from tests.contract.test_uneven import check_uneven_training
from tests.drop_in.models import Block, CallsFunctional, CallsSuper, check_against_one_process
from tests.rig.oracle import (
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

pytestmark = pytest.mark.layout("2")


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("norm", [nn.BatchNorm2d, CallsFunctional])
def test_checkpointing_moves_the_buffers_once_a_step(job, norm, reentrant):
    model = check_against_one_process(
        job,
        Block(norm, momentum=None),
        wrap=lambda model: functools.partial(checkpoint, model, use_reentrant=reentrant),
    )
    assert model.bn.num_batches_tracked == 2


def test_the_recomputation_of_an_unsynced_forward_is_unsynced(job):
    layer = randomise(job.layer())

    def call(x):
        with job.api.unsynced():
            return checkpoint(layer, x, use_reentrant=False)

    warnings.simplefilter("error")
    for _ in range(2):
        if job.rank == 0:
            check_step(job, layer, unequal_batches(job), [0], call=call)
        check_step(job, layer, unequal_batches(job), call=functools.partial(checkpoint, layer, use_reentrant=False))


@pytest.mark.parametrize("norm", [nn.BatchNorm2d, CallsSuper])
def test_fairscales_checkpoint_wrapper_which_leaves_the_buffers_to_the_recomputation(job, norm):
    from fairscale.nn import checkpoint_wrapper

    model = check_against_one_process(job, Block(norm, momentum=None), wrap=checkpoint_wrapper, steps=3)
    assert model.bn.num_batches_tracked == 3


def test_torchs_composable_checkpoint(job):
    from torch.distributed._composable import checkpoint

    check_against_one_process(job, Block(momentum=None), wrap=checkpoint)


def test_selective_checkpointing(job):
    contexts = functools.partial(create_selective_checkpoint_contexts, [torch.ops.aten.convolution.default])
    wrapped = functools.partial(checkpoint, use_reentrant=False, context_fn=contexts)
    check_against_one_process(job, Block(), wrap=lambda model: functools.partial(wrapped, model))


@pytest.mark.sweep("kernels")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_autocast_with_an_empty_rank_and_a_wider_residual(job, dtype):
    layer = randomise(job.layer())
    batches = [make_batch(rank, (2 * rank, 3, 2, 2), dtype) for rank in job.everyone]
    with torch.autocast(job.device.type, dtype):
        check_step(job, layer, batches)
        x = batches[job.rank].x.to(job.device)
        residual = torch.randn_like(x, dtype=torch.float32)
        assert torch.equal(job.layer(activation="relu")(x, residual=residual), (job.layer()(x) + residual).relu())


def test_a_loss_scaler_skips_a_batch_that_overflows_on_one_rank(job):
    model = job.api.convert(nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.Linear(4, 1)), scope="global")
    replica, optimizer = job.driver.distribute(model.to(job.device), torch.optim.SGD(model.parameters(), lr=0.1))
    scaler = torch.amp.GradScaler(job.device.type, init_scale=64)
    assert scaler.is_enabled()

    def step(size):
        optimizer.zero_grad()
        with torch.autocast(job.device.type, torch.float16):
            loss = replica(make_batch(job.rank, (4, 3)).x.to(job.device) * size).float().square().mean()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    before = snapshot(model)
    step(1e6 if job.rank else 1)
    assert_unchanged(model, before)
    assert scaler.get_scale() == 32
    step(1)
    assert scaler.get_scale() == 32 and model[1].num_batches_tracked == 1
    assert all(
        value.isfinite().all() and not value.equal(before[name]) for name, value in model[1:].state_dict().items()
    )


@pytest.mark.sweep("kernels")
def test_fsdp2_mixed_precision_in_training_and_eval(job):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

    single = nn.Sequential(randomise(nn.BatchNorm2d(4)), nn.Tanh(), randomise(nn.BatchNorm2d(4), 3)).bfloat16().double()
    mesh = init_device_mesh("cpu", (job.size,))
    model = job.api.convert(copy.deepcopy(single).float(), process_group=mesh)
    for module in (model[0], model):
        fully_shard(module, mesh=mesh, mp_policy=MixedPrecisionPolicy(torch.bfloat16, torch.float32))
    batches = unequal_batches(job, (4, 5, 5), dtype=torch.bfloat16)
    mine = slice(0, 2) if job.rank == 0 else slice(2, None)
    joined, dy = (exact(torch.cat(part)) for part in list(zip(*batches))[:2])
    tolerance = TOLERANCE[torch.bfloat16]

    for _ in range(2):  # the second pass needs the parameters' storage to have been freed and regrown
        expected, y = single(joined), model(batches[job.rank].x)
        expected.backward(dy / job.size)
        y.backward(batches[job.rank].dy)
        assert_close(y, expected[mine], tolerance)
    assert_close(model[2].weight.grad.full_tensor(), single[2].weight.grad, tolerance)
    assert model[2].running_var.dtype == torch.float32
    assert_close(model[2].running_var, single[2].running_var, tolerance)
    assert_close(model.eval()(batches[job.rank].x), single.eval()(joined)[mine], tolerance)


class Prompts(nn.Module):
    def __init__(self):
        super().__init__()
        self.table, self.norm = nn.Parameter(torch.randn(6, 4)), nn.BatchNorm1d(4)

    def forward(self):
        return nn.functional.silu(self.norm(self.table))


def test_recompute_under_fsdp2_with_a_norm_whose_input_is_a_parameter(job):
    """The linear layer's backward comes while that parameter has no memory."""
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    torch.manual_seed(0)
    single = nn.ModuleList([Prompts(), nn.Linear(4, 4), nn.BatchNorm1d(4)]).double()
    model = job.api.fuse(job.api.convert(copy.deepcopy(single)), recompute=True)
    fully_shard(model[0], mesh=init_device_mesh("cpu", (job.size,)), reshard_after_forward=True)
    dy = torch.randn(6, 4, dtype=torch.float64)  # the ranks have one batch, so its statistics are those of the job
    for prompts, linear, norm in (single, model):
        norm(linear(prompts())).backward(dy)
    assert_close(model[1].weight.grad, single[1].weight.grad, 1e-10)
    assert_close(model[0].table.grad.full_tensor(), single[0].table.grad, 1e-10)


def test_three_batches_beside_five_under_fsdp2(job):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    def shard(model):
        fully_shard(model, mesh=init_device_mesh("cpu", (job.size,)))
        return model, torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)

    check_uneven_training(job, shard)


@pytest.mark.sweep("transport")
def test_uneven_inputs_under_join_stop_every_rank(job):
    model = job.api.convert(Block(), scope="global")
    replica, steps = nn.parallel.DistributedDataParallel(model), 0
    with pytest.raises(RuntimeError, match="exhausted"), replica.join(throw_on_early_termination=True):
        for _ in range(2 + job.rank):
            replica(torch.randn(2, 3, 4, 4)).square().sum().backward()
            steps += 1
    assert steps == 2


def test_statistics_are_per_micro_batch_under_gradient_accumulation(job):
    layer = randomise(job.layer())
    replica = nn.parallel.DistributedDataParallel(layer)
    with replica.no_sync():
        for seed in range(2):
            check_step(job, layer, unequal_batches(job, seed=seed), call=replica)


@pytest.mark.layout("2+2")
def test_group_sizes_under_ddp(job):
    layer, first = randomise(job.layer(scope=2)), job.rank // 2 * 2
    replica = nn.parallel.DistributedDataParallel(layer, broadcast_buffers=False)
    for seed in range(2):
        batches = [make_batch(rank, (2, 3), seed=seed) for rank in job.everyone]
        with replica.no_sync():  # the oracle wants each rank's share of the weight gradient
            check_step(job, layer, batches, [first, first + 1], call=replica)
    with pytest.raises(ValueError, match="scope=3 does not divide"):
        job.api.convert(nn.BatchNorm1d(3), scope=3)


def test_sequences_of_lengths_five_and_two(job):
    mask = torch.arange(5) < torch.tensor([[5], [2]])
    batches = [make_batch(rank, (2, 3, 5)) for rank in job.everyone]
    batches = [batch._replace(x=batch.x.masked_fill(~mask[:, None], torch.nan), mask=mask) for batch in batches]
    y, dx = check_step(job, randomise(job.layer()), batches)
    assert not y[1, :, 2:].any() and not dx[1, :, 2:].any()


def test_an_optimizer_built_before_converting_still_trains_the_layer(job):
    model = randomise(nn.BatchNorm2d(3))
    optimizer, before = torch.optim.SGD(model.parameters(), lr=1), exact(model.weight)
    x, dy, _, _ = unequal_batches(job)[job.rank]
    job.api.convert(model, scope="global")(x).backward(dy)
    optimizer.step()
    assert_close(model.weight, before - model.weight.grad, TOLERANCE[torch.float32])


@pytest.mark.layout("2", "2+2")
@pytest.mark.sweep("kernels", "transport")
def test_a_first_step_in_a_selective_checkpoint_that_saves_all_but_the_activations(job):
    def policy(context, operator, *args, **kwargs):
        return CheckpointPolicy.PREFER_RECOMPUTE if "relu" in str(operator) else CheckpointPolicy.MUST_SAVE

    job.forget_groups()
    layer = randomise(job.layer())
    contexts = functools.partial(create_selective_checkpoint_contexts, policy)
    call = functools.partial(checkpoint, lambda x: layer(x).relu(), use_reentrant=False, context_fn=contexts)
    for seed in range(2):
        check_step(job, layer, unequal_batches(job, seed=seed), relu=True, call=call)
