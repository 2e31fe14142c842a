"""torch.compile with Inductor: one whole graph, compiled once, equal to eager."""

import contextlib
import copy
import functools
import warnings

import pytest
import torch
from torch import nn
from torch._dynamo.backends.common import aot_autograd
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch.aot_autograd import make_boxed_func
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

from syncbn_core import SyncError
from tests.contract.test_drop_in import Slimmable
from tests.contract.test_exactness import AT_LARGE_MEAN, channels_last
from tests.contract.test_masked import on_device
from tests.contract.test_uneven import check_absent_rank, under
from tests.drop_in.models import Block, CallsFunctional, CallsSuper, Residual, check_against_one_process
from tests.rig.oracle import (
    ACTIVATIONS,
    TOLERANCE,
    assert_close,
    check_step,
    make_batch,
    randomise,
    unequal_batches,
    widened,
)

pytestmark = [pytest.mark.layout("2"), pytest.mark.compiles]
BOTH_PATHS = pytest.mark.parametrize("kernels", ["native", "portable"])  # "aten" compiles as the second does


def counting_compiler(backend="inductor"):
    torch._dynamo.reset()
    counter = CompileCounterWithBackend(backend)
    return functools.partial(torch.compile, fullgraph=True, backend=counter), counter


@pytest.mark.parametrize("options", [{}, {"momentum": None}, {"track_running_stats": False}], ids=str)
def test_a_whole_model(job, options):
    compile_whole, counter = counting_compiler()
    with job.traffic() as sent:
        check_against_one_process(job, Block(**options), wrap=compile_whole, steps=3)
    assert counter.frame_count == 1 and len(sent) == 3 * 6


@pytest.mark.parametrize(("norm", "options"), [(CallsFunctional, {}), (CallsSuper, {"momentum": None})])
def test_subclasses_with_their_own_forward(job, norm, options):
    compile_whole, counter = counting_compiler("aot_eager")
    check_against_one_process(job, Block(norm, **options), wrap=compile_whole)
    assert counter.frame_count == 1


def test_a_subclass_that_uses_a_slice_of_its_statistics(job):
    compile_whole, _ = counting_compiler()
    check_against_one_process(job, nn.Sequential(randomise(Slimmable(5, through_data=False))), wrap=compile_whole)


def test_layers_compiled_one_by_one_share_a_graph_and_keep_their_names(job):
    job.set(SYNCBN_DEBUG="1")  # so that a GPU too reports at once
    compile_whole, counter = counting_compiler()
    layers = [randomise(job.layer(name=f"bn{index}"), index) for index in range(10)]
    for layer in layers:
        check_step(job, layer, unequal_batches(job), call=compile_whole(layer))
    assert counter.frame_count == 1
    with pytest.raises(SyncError, match=r"'bn0' .* met layer 'bn1'"):
        compile_whole(layers[job.rank])(unequal_batches(job)[job.rank].x.to(job.device).requires_grad_())


@BOTH_PATHS
def test_masks_fusion_layouts_and_changing_shapes(job, kernels):
    job.set(SYNCBN_KERNELS=kernels)
    compile_whole, _ = counting_compiler()
    layer = randomise(job.layer(activation="relu"))
    for seed, sizes in enumerate([(2, 3), (5, 4), (0, 1)]):
        batches = [make_batch(rank, (sizes[rank], 3, 4, 5), seed=seed, residual=True) for rank in job.everyone]
        arrange = functools.partial(torch.Tensor.contiguous, memory_format=torch.channels_last)
        check_step(job, layer, batches, relu=True, arrange=arrange, call=compile_whole(layer))
    layer = randomise(job.layer())
    check_step(job, layer, unequal_batches(job, (3, 1, 5), masked=True, residual=True), call=compile_whole(layer))


def test_each_activation_with_a_residual(job):
    for activation in ACTIVATIONS:
        compile_whole, _ = counting_compiler("aot_eager")
        layer, batches = widened(job.layer(activation=activation)), unequal_batches(job, masked=True, residual=True)
        check_step(job, layer, batches, activation=activation, call=compile_whole(layer))


def partitioned(model, graphs):
    """As for Inductor, but the two graphs are put in `graphs` and run as they are."""

    def record(module, _):
        graphs.append(module.graph)
        return make_boxed_func(module.forward)

    torch._dynamo.reset()
    backend = aot_autograd(fw_compiler=record, partition_fn=min_cut_rematerialization_partition)
    return torch.compile(model, fullgraph=True, backend=backend)


def large_ones(nodes):
    return [value for value in tree_leaves([node.meta.get("val") for node in nodes]) if getattr(value, "ndim", 0) == 4]


@BOTH_PATHS
def test_a_graph_keeps_what_it_would_for_torchs_layer_and_with_recompute_only_the_inputs(job, kernels):
    job.set(SYNCBN_KERNELS=kernels)
    plain = nn.Sequential(Residual(nn.SiLU), nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3), nn.Conv2d(3, 3, 1))

    def kept(model):
        graphs = []
        partitioned(model, graphs)(torch.randn(7, 3, 5, 5, dtype=torch.float64, device=job.device))
        return sum(len(value) == 7 for value in large_ones(graphs[0].output_node().all_input_nodes)) - 1

    assert kept(job.api.convert(copy.deepcopy(plain).double())) <= kept(plain.double())
    model = check_against_one_process(job, plain, wrap=lambda m: partitioned(job.api.fuse(m, recompute=True), []))
    assert kept(model) == 1 + 3  # the network's and the norms'


def test_with_traced_passes_no_operator_of_ours_meets_an_activation(job):
    job.set(SYNCBN_KERNELS="portable")
    graphs, layer = [], widened(job.layer(activation="silu"))
    batches = unequal_batches(job, masked=True, residual=True)
    check_step(job, layer, batches, activation=nn.SiLU(), call=partitioned(layer, graphs))
    ours = [node for graph in graphs for node in graph.nodes if "syncbn" in f"{node.target} {node.args[:1]}"]
    assert len(ours) >= 2 and not large_ones([near for node in ours for near in (node, *node.all_input_nodes)])


@BOTH_PATHS
def test_a_large_mean_under_inductor(job, kernels):
    job.set(SYNCBN_KERNELS=kernels)
    layer, batches = randomise(job.layer(4)), unequal_batches(job, (4, 64, 64), mean=1e4)
    check_step(job, layer, batches, tolerance=AT_LARGE_MEAN, arrange=channels_last, call=counting_compiler()[0](layer))


def test_an_eager_layers_output_may_enter_a_graph(job):
    def wrap(model):
        compile_whole, counter = counting_compiler()
        counters.append(counter)
        return nn.Sequential(job.api.fuse(model[0], recompute=True), compile_whole(model[1:]))

    counters, plain = [], nn.Sequential(nn.BatchNorm2d(3), nn.SiLU(), nn.Conv2d(3, 3, 1), nn.BatchNorm2d(3))
    warnings.filterwarnings("ignore", "fuse joined no layer")
    check_against_one_process(job, plain, wrap=wrap, steps=3)
    assert counters[0].frame_count == 1


def test_a_layer_whose_output_is_unused_still_sends(job):
    compile_whole, _ = counting_compiler()
    layer = job.layer(track_running_stats=False)
    with job.traffic() as sent:
        compile_whole(lambda x: (layer(x), layer(x), x + 1)[2])(torch.ones(2, 3, device=job.device))
    assert len(sent) == 2


@pytest.mark.parametrize("outside", [False, True], ids=["checkpoint inside", "checkpoint outside"])
def test_with_checkpointing(job, outside):
    compile_whole, _ = counting_compiler()

    def wrap(model):
        if outside:
            return functools.partial(checkpoint, compile_whole(model), use_reentrant=False)
        return compile_whole(lambda x: checkpoint(model, x, use_reentrant=False))

    check_against_one_process(job, Block(), wrap=wrap)


def test_unsynced_around_and_inside_a_graph(job):
    compile_whole, _ = counting_compiler("aot_eager")
    layer, batches = job.layer(), unequal_batches(job)
    compiled = compile_whole(layer)

    def unsynced_call(x, function=layer):
        with job.api.unsynced():
            return function(x)

    check_step(job, layer, batches, call=compiled)
    check_step(job, layer, batches, [job.rank], call=functools.partial(unsynced_call, function=compiled))
    check_step(job, layer, batches, [job.rank], call=compile_whole(unsynced_call))
    check_step(job, layer, batches, call=compiled)


def test_absent_and_masked_around_a_graph(job):
    compile_whole, _ = counting_compiler()
    model = nn.Sequential(randomise(job.layer(affine=False)))
    check_absent_rank(job, model[0], call=(compiled := compile_whole(model)))
    batches = unequal_batches(job, masked=True)
    check_step(job, model[0], batches, call=lambda x, mask: under(job.api.masked(model, mask), compiled, x))
    job.api.recalibrate(compiled, [unequal_batches(job)[job.rank].x.to(job.device)])
    assert_close(model[0].running_var, torch.cat([batch.x for batch in unequal_batches(job)]).var((0, 2, 3)), 2e-5)


def test_a_compiled_loss_under_until_all_done(job):
    compile_whole, _ = counting_compiler("aot_eager")
    layer, x = randomise(job.layer()), unequal_batches(job)[job.rank].x.to(job.device)
    loss_of = compile_whole(lambda x, weight: layer(x).sin().sum() * weight)
    for step, (_, weight) in enumerate(job.api.until_all_done(range(1 + 3 * job.rank))):
        (gradient,) = torch.autograd.grad(loss_of(x, 1.0 if step == 3 else weight), layer.weight)
        if job.rank == 0 and step:
            assert gradient.isnan().all() if step == 3 else not gradient.any()
        else:
            assert gradient.isfinite().all() and gradient.any()


def test_a_checkpoint_around_a_graph_needs_its_block_in_backward(job):
    compile_whole, _ = counting_compiler("aot_eager")
    x = unequal_batches(job)[job.rank].x.to(job.device).requires_grad_()
    y = under(job.api.absent(), functools.partial(checkpoint, compile_whole(job.layer()), use_reentrant=True), x)
    with pytest.raises(SyncError, match=r"Call backward\(\) inside the block"):
        y.sum().backward()


@pytest.mark.parametrize("training", [False, True])
@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_around_a_graph_never_takes_another_mask(job, training, reentrant):
    compile_whole, _ = counting_compiler("aot_eager")
    layer, (x, dy, mask) = randomise(job.layer()).train(training), on_device(job)
    run = functools.partial(checkpoint, compile_whole(lambda x: layer(x).sin()), use_reentrant=reentrant)
    for first, second in [(None, mask), (mask, None), (mask, ~mask)]:
        blocks = [contextlib.nullcontext() if own is None else job.api.masked(layer, own) for own in (first, second)]
        y = under(blocks[0], run, x)
        with pytest.raises(SyncError, match=r"Call backward\(\) inside the block"), blocks[1]:
            y.backward(dy)
    with job.api.masked(layer, mask):
        run(x).backward(dy)
    assert_close(x.grad, torch.autograd.grad(layer(x, mask=mask).sin(), x, dy)[0], 2e-5)


def test_a_checkpoint_inside_a_graph_keeps_a_frozen_layers_mask(job):
    compile_whole, _ = counting_compiler()
    layer, (x, dy, mask) = randomise(job.layer()).eval(), on_device(job)
    run = compile_whole(lambda x: checkpoint(lambda x: layer(x).sin(), x, use_reentrant=False))
    under(job.api.masked(layer, mask), run, x).backward(dy)
    assert_close(x.grad, torch.autograd.grad(layer(x, mask=mask).sin(), x, dy)[0], 2e-5)


def test_masked_layers_and_steps_share_one_graph(job):
    compile_whole, counter = counting_compiler("aot_eager")
    layers, run = nn.ModuleList(randomise(job.layer(), n) for n in range(3)), compile_whole(lambda layer, x: layer(x))
    for seed in range(2):
        for layer in layers:
            call = lambda x, mask, layer=layer: under(job.api.masked(layers, mask), functools.partial(run, layer), x)  # noqa: E731
            check_step(job, layer, unequal_batches(job, masked=True, seed=seed), call=call)
    assert counter.frame_count == 1


def test_under_ddp(job):
    compile_whole, _ = counting_compiler("aot_eager")
    # fullgraph covers the module: DDP's own forward is not traceable.
    check_against_one_process(
        job, Block(), wrap=lambda model: nn.parallel.DistributedDataParallel(compile_whole(model))
    )


@BOTH_PATHS
def test_an_in_place_activation_may_follow_the_graph(job, kernels):
    job.set(SYNCBN_KERNELS=kernels)
    compile_whole, _ = counting_compiler()
    layer = randomise(job.layer())
    compiled = compile_whole(layer)
    for seed in range(2):  # torch runs a graph's first call in a checking mode of its own
        check_step(job, layer, unequal_batches(job, seed=seed), relu=True, call=lambda x: compiled(x).relu_())


def test_around_ddp(job):
    def wrap(model):
        return torch.compile(nn.parallel.DistributedDataParallel(model))

    torch._dynamo.reset()
    plain = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(True), nn.Conv2d(4, 4, 1), nn.BatchNorm2d(4))
    check_against_one_process(job, plain, wrap=wrap)


@pytest.mark.parametrize("strict", [False, True])
def test_one_rank_may_export_alone_in_train_mode(job, strict):
    model = job.api.convert(Block().to(job.device), scope="global")
    if job.rank == 0:
        x = torch.randn(4, 3, 5, 5, device=job.device)
        with job.traffic() as sent:
            program = torch.export.export(model, (x,), strict=strict)
            y = program.module()(x)
        assert not sent and "ops.syncbn" not in program.graph_module.code
        assert_close(y, job.api.revert(model)(x), TOLERANCE[torch.float32])
    check_step(job, job.layer(), unequal_batches(job))
