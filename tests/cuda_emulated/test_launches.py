"""Our kernels do run, in few launches, and on whichever device, stream and thread the layer is called."""

import concurrent.futures
import copy

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from tests.cuda_emulated.emulation import driver
from tests.cuda_emulated.emulation.device import NO_CONTEXT, native
from tests.cuda_emulated.emulation.work import device_work
from tests.rig.oracle import check_step, randomise, unequal_batches


def work_of_a_step(job, dtype=torch.float32, **options):
    layer = randomise(job.layer(dtype=dtype, **options))
    batches = unequal_batches(job, dtype=dtype)
    check_step(job, layer, batches)
    x, dy = (part.to(job.device) for part in batches[job.rank][:2])
    with device_work() as work:
        torch.autograd.grad(layer(x.requires_grad_()), [x, *layer.parameters()], dy)
    return work


@pytest.mark.layout("2")
@pytest.mark.parametrize("options", [{"momentum": None}, {"affine": False}, {"dtype": torch.bfloat16}], ids=str)
def test_any_options_take_six_launches(job, options):
    work = work_of_a_step(job, **options)
    assert work.ours.total() == work.launches == 6, work


@pytest.mark.layout("2")
def test_a_wide_layer_merges_in_blocks_that_do_not_wait(job):
    layer, batches = randomise(job.layer(2052)), unequal_batches(job, (2052, 4))
    check_step(job, layer, batches)
    with device_work() as work:
        check_step(job, layer, batches)
    assert work.ours["gather"] == 2 and work.ours.total() == 8


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("activation", [nn.ReLU, nn.SiLU])
def test_making_an_output_again_and_a_checksum_take_one_launch_each(job, dtype, activation):
    parts = job.layer(), activation(), nn.Conv2d(3, 3, 1, device="cuda"), job.layer()
    model, x = (
        job.api.fuse(nn.Sequential(*parts).to(dtype), recompute=True),
        unequal_batches(job, dtype=dtype)[0].x.cuda(),
    )
    outputs = []
    parts[2].register_forward_hook(lambda _, inputs, output: outputs.append((inputs[0].detach().clone(), output)))
    model(x.requires_grad_()).sum().backward()
    with device_work() as work:
        kept = model(x)
    assert work.ours["checksum"] == 2  # as the output is offered, and as it is let go
    with device_work() as work:
        made = outputs[-1][1].grad_fn._saved_input
    assert work.launches == work.ours["apply_forward"] == 1 and torch.equal(made, outputs[-1][0]) and kept.requires_grad


def test_a_weight_whose_memory_holds_the_opposite_sign(job):
    layer = randomise(job.layer())
    lazy = {"weight": torch._neg_view(-layer.weight)}
    check_step(job, layer, unequal_batches(job), call=lambda x: torch.func.functional_call(layer, lazy, x))


def test_a_gpu_that_is_newer_than_its_nvrtc_and_not_the_current_one(job):
    job = copy.copy(job)
    job.device = torch.device("cuda", 1)
    assert torch.cuda.get_device_capability(job.device) == (13, 0)
    assert work_of_a_step(job).ours and "compute_120" in driver.images
    assert torch.cuda.current_device() == 0


def test_our_launch_is_the_first_cuda_call_of_a_thread(job):
    layer = randomise(job.layer())
    check_step(job, layer, unequal_batches(job))

    def on_a_new_thread(x):
        with concurrent.futures.ThreadPoolExecutor(1) as pool:
            return pool.submit(layer, x).result()

    check_step(job, layer, unequal_batches(job, seed=1), call=on_a_new_thread)


def test_our_launch_is_the_first_cuda_call_of_autograds_thread(job):
    layer = randomise(job.layer())
    check_step(job, layer, unequal_batches(job))

    def lose_context(_):
        native().set_context(NO_CONTEXT)  # as before the thread's first task

    def recomputed_first(x):
        y = checkpoint(layer, x, use_reentrant=False, preserve_rng_state=False)
        y.register_hook(lose_context)
        return y

    check_step(job, layer, unequal_batches(job, seed=1), call=recomputed_first)
