"""DTensor input, against torch's float64 batch norm on the logical batch."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_module, distribute_tensor
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils.checkpoint import checkpoint

from tests.rig.oracle import assert_close, assert_unchanged, exact, joined_norm, make_batch, randomise, snapshot

pytestmark = pytest.mark.layout("2+2")

R, S0, S2, S3 = Replicate(), Shard(0), Shard(2), Shard(3)
SHAPE = (5, 3, 7, 2)  # four ranks divide no axis evenly, and leave empty shards of the first and the last
EXACT = 1e-11


@functools.cache
def line(size=4):
    return DeviceMesh("cpu", list(range(size)))


@functools.cache
def square():
    """Its "tp" dimension lies within a node."""
    return DeviceMesh("cpu", [[0, 1], [2, 3]], mesh_dim_names=("dp", "tp"))


def layer_of(job, **options):
    return randomise(job.layer(dtype=torch.float64, **options))


def batch_of(index=0, shape=SHAPE, **options):
    """Its mean rises along every axis, so that no shard has the statistics of the whole."""
    batch = make_batch(index, shape, torch.float64, **options)
    return batch._replace(x=batch.x + torch.linspace(0, 3, batch.x.numel()).reshape(shape))


def spread(tensor, mesh, placements):
    return distribute_tensor(tensor.clone(), mesh, placements, src_data_rank=None)


def whole(tensor):
    return tensor.full_tensor() if isinstance(tensor, DTensor) else tensor


def check(layer, mesh, placements, batches=None, mine=0, *, upstream=None, activation=None, call=None):
    """One step on `batches[mine]`. The others are the logical batches of the group's other meshes."""
    batches = batches or [batch_of()]
    batch = batches[mine]
    weight, bias, mean, var = (
        None if held is None else exact(whole(held))
        for held in (layer.weight, layer.bias, layer.running_mean, layer.running_var)
    )
    steps = None if mean is None else whole(layer.num_batches_tracked).item()

    x, extras = spread(batch.x, mesh, placements).requires_grad_(), {}
    leaves = [x, layer.weight, layer.bias]
    if batch.mask is not None:
        extras["mask"] = spread(batch.mask, mesh, [R] * mesh.ndim)
    if batch.residual is not None:
        extras["residual"] = spread(batch.residual, mesh, upstream or placements).requires_grad_()
        leaves.append(extras["residual"])
    y = (call or layer)(x, **extras)
    dy = spread(batch.dy, mesh, [R if held.is_partial() else held for held in upstream or placements])
    if upstream == [Partial()]:
        shares = torch.arange(1.0, mesh.size() + 1, dtype=torch.float64)
        dy = DTensor.from_local(batch.dy * shares[mesh.get_local_rank()] / shares.sum(), mesh, upstream)
    layer.zero_grad()
    y.backward(dy)

    references = [
        [exact(value).requires_grad_() for value in (other.x, weight, bias, other.residual) if value is not None]
        for other in batches
    ]
    inputs, weights, biases, *residuals = zip(*references)
    if layer.training or mean is None:
        outputs = joined_norm(inputs, [other.mask for other in batches], weights, biases, mean, var)
    else:
        outputs = [nn.functional.batch_norm(inputs[0], mean, var, weights[0], biases[0])]
    outputs = [output + added for output, added in zip(outputs, *residuals)] if residuals else outputs
    outputs = list(map(activation or nn.Identity(), outputs))
    torch.autograd.backward(outputs, [other.dy for other in batches])

    assert y.placements == x.grad.placements == x.placements
    assert_close(y.full_tensor(), outputs[mine], EXACT, f"the output for {placements}")
    for name, leaf, reference in zip(("input", "weight", "bias", "residual"), leaves, references[mine]):
        assert type(leaf.grad) is (DTensor if isinstance(leaf, DTensor) else torch.Tensor)
        assert_close(whole(leaf.grad), reference.grad, EXACT, f"the {name} gradient for {placements}")
    if mean is not None:
        assert_close(whole(layer.running_mean), mean, EXACT, f"the running mean for {placements}")
        assert_close(whole(layer.running_var), var, EXACT, f"the running variance for {placements}")
        assert whole(layer.num_batches_tracked).item() == steps + layer.training
    return y


def test_replicas_and_uneven_or_empty_shards_of_any_axis_but_the_channels(job):
    layer = layer_of(job)
    for placement in (R, S0, S2, S3):
        check(layer, line(), [placement])
    for placements in ([R, R], [S0, R], [R, S2], [S0, S0], [S3, S0]):
        check(layer, square(), placements)
    check(layer, square(), [S0, R], [batch_of(shape=(1, 3, 2))])  # an empty shard, and its replica
    check(layer, square(), [R, S0], [batch_of(shape=(3, 3))])


def test_shards_of_any_size_and_a_mesh_whose_ranks_do_not_ascend(job):
    mesh, sizes = DeviceMesh("cpu", [[2, 3], [0, 1]]), [1, 4]
    layer, batch = layer_of(job, process_group=mesh), batch_of()
    part = mesh.get_coordinate()[0]
    local = batch.x.split(sizes)[part].clone().requires_grad_()
    y = layer(DTensor.from_local(local, mesh, [S0, R], shape=batch.x.shape, stride=batch.x.stride())).to_local()
    y.backward(batch.dy.split(sizes)[part])
    plain, x = randomise(nn.BatchNorm2d(3).double()), batch.x.requires_grad_()
    expected = plain(x)
    expected.backward(batch.dy)
    assert_close(y, expected.split(sizes)[part], EXACT)
    assert_close(local.grad, x.grad.split(sizes)[part], EXACT)
    assert_close(layer.weight.grad, plain.weight.grad, EXACT)
    assert_close(layer.running_var, plain.running_var, EXACT)
    before = snapshot(layer)
    for placements, extras in [([R, S0], {}), ([S0, S2], {"residual": spread(batch.dy, mesh, [R, S2])})]:
        with pytest.raises(ValueError, match="dimension 0 of its mesh, where the ranks do not ascend"):
            layer(spread(batch.dy, mesh, placements), **extras)
    assert_unchanged(layer, before)


def test_a_group_wider_than_the_mesh_pools_each_logical_batch_once(job):
    mesh, mine = square()["tp"], job.rank // 2
    batches = [batch_of(0), batch_of(1, (2, 3, 1, 1))]
    for placement in (R, S2):
        check(layer_of(job), mesh, [placement], batches, mine)
        check(layer_of(job, scope="node"), mesh, [placement], [batches[mine]])
    check(layer_of(job), mesh, [(R, S0)[mine]], batches, mine)
    check(layer_of(job, process_group=square()["dp"]), mesh, [R], batches, mine)


def test_a_group_may_leave_out_replicas(job):
    check(layer_of(job, process_group=square()["dp"]), square(), [S0, R])
    check(layer_of(job, scope="node"), square(), [R, S2])
    with job.traffic() as sent:
        check(layer_of(job), line(), [R])
    assert not sent


def test_replicated_parameters_and_buffers(job):
    layer = distribute_module(layer_of(job), square())
    for placements in ([S0, S2], [S0, R], [R, R]):
        check(layer, square(), placements)
        assert layer.weight.grad.placements == layer.bias.grad.placements == (R, R)
    check(layer.eval(), square(), [S0, R])


def test_eval_mode_and_the_skip_flag_need_no_group(job):
    untracked = layer_of(job, track_running_stats=False, scope=1).eval()
    evaluating = layer_of(job, scope=1).eval()
    job.set(BYTEPS_SKIP_SYNC_BN="1")
    for layer in (evaluating, untracked, layer_of(job)):
        with job.traffic() as sent:
            check(layer, square(), [S2, R])
        assert not sent


@pytest.mark.sweep("kernels")
def test_a_mask_a_residual_and_an_activation(job):
    for activation, placements, upstream in [(nn.SiLU(), [S3, R], [R, S0]), (nn.ReLU(), [S0, S2], None)]:
        layer, batches = layer_of(job, activation=activation), [batch_of(masked=True, residual=True)]
        check(layer, square(), placements, batches, upstream=upstream, activation=activation)


@pytest.mark.layout("2")
def test_an_upstream_gradient_with_other_placements(job):
    for placement in (R, S0):
        for upstream in (R, Shard(1), S2, Partial()):
            check(layer_of(job), line(2), [placement], upstream=[upstream])


def test_second_derivatives(job):
    batch = batch_of()

    def penalised(layer, x, dy, to_whole):
        y = layer(x.requires_grad_())
        first = torch.autograd.grad((to_whole(y) * dy).pow(3).sum(), (x, layer.weight), create_graph=True)
        penalty = sum(whole(gradient).pow(2).sum() for gradient in first)
        return torch.autograd.grad(penalty, (x, layer.weight, layer.bias))

    expected = penalised(randomise(nn.BatchNorm2d(3).double()), batch.x.clone(), batch.dy, whole)
    for placements in ([S0, S2], [S0, R]):
        found = penalised(layer_of(job), spread(batch.x, square(), placements), batch.dy, whole)
        for gradient, reference in zip(found, expected):
            assert_close(whole(gradient), reference, EXACT)


def test_channels_last_stays(job):
    batch = batch_of()
    for placements in ([S0, S2], [S0, R]):
        local = spread(batch.x, square(), placements).to_local().contiguous(memory_format=torch.channels_last)
        strides = batch.x.contiguous(memory_format=torch.channels_last).stride()
        y = layer_of(job)(DTensor.from_local(local, square(), placements, shape=batch.x.shape, stride=strides))
        assert y.stride() == strides and y.to_local().stride() == local.stride()
        assert_close(y.full_tensor(), randomise(nn.BatchNorm2d(3).double())(batch.x), EXACT)


@pytest.mark.parametrize("reentrant", [False, True])
def test_under_a_checkpoint(job, reentrant):
    layer = layer_of(job)
    for placements in ([S0, R], [R, R]):
        check(layer, square(), placements, call=functools.partial(checkpoint, layer, use_reentrant=reentrant))


@pytest.mark.layout("2")
def test_input_that_is_still_on_its_way_and_an_activation_in_place(job):
    layer = layer_of(job)

    def call(x):
        y = layer(x.redistribute(placements=[S2], async_op=True))
        return y.relu_().redistribute(placements=[S0], async_op=True)

    check(layer, line(2), [S0], call=call, activation=nn.ReLU())


@pytest.mark.layout("2")
@pytest.mark.parametrize("changed", ["input", "weight", "residual", "mask", "output"])
def test_a_change_in_place_to_what_backward_needs_is_an_error(job, changed):
    batch = batch_of(masked=True, residual=True)
    layer = distribute_module(layer_of(job, activation="relu" if changed == "output" else "silu"), line(2))
    x, residual = (spread(value, line(2), [S0]).requires_grad_() * 1 for value in (batch.x, batch.residual))
    mask = spread(batch.mask, line(2), [S0])
    y = layer(x, mask=mask, residual=residual)
    with torch.no_grad():
        {"input": x, "weight": layer.weight, "residual": residual, "mask": mask, "output": y}[changed].zero_()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


@pytest.mark.layout("2")
def test_without_gradients(job):
    batch = batch_of()
    for mode in (torch.no_grad, torch.inference_mode):
        layer, plain = layer_of(job), randomise(nn.BatchNorm2d(3).double())
        for training in (True, False):
            with mode():
                y = layer.train(training)(spread(batch.x, line(2), [S0]))
                assert_close(y.full_tensor(), plain.train(training)(batch.x), EXACT)


@pytest.mark.layout("2")
def test_a_converted_subclass_and_a_fused_model(job):
    class Subclass(nn.BatchNorm2d):
        def forward(self, x):
            return super().forward(x)

    layer = job.api.convert(randomise(Subclass(3).double()), scope="global")
    check(layer, line(2), [S2])
    check(distribute_module(copy.deepcopy(layer), line(2)), line(2), [S2])
    model = job.api.fuse(nn.Sequential(layer_of(job), nn.GELU()), recompute=True)
    check(model[0], line(2), [S2], call=model, activation=nn.GELU())


@pytest.mark.layout("2")
def test_under_the_compiler(job):
    layer = layer_of(job)
    compiled = torch.compile(lambda x: layer(x * 1).tanh(), backend="aot_eager")
    check(layer, line(2), [S0], call=compiled, activation=nn.Tanh())


def test_what_would_be_wrong_is_refused_before_a_buffer_moves(job):
    layer, batch, mesh = layer_of(job, name="bn"), batch_of(masked=True, residual=True), square()
    x, before = spread(batch.x, mesh, [S0, R]), snapshot(layer)
    for refused, cause in [
        (spread(batch.x, line(), [Shard(1)]), "divides the channels"),
        (DTensor.from_local(batch.x, mesh, [S0, Partial()]), "yet to be reduced"),
        (DTensor.from_local(batch.x, mesh, [_StridedShard(0, split_factor=2), S0]), "not a plain shard"),
    ]:
        with pytest.raises(ValueError, match=rf"'bn'.*{cause}.*redistribute\(\) it"):
            layer(refused)
    with pytest.raises(TypeError, match="only one of the input and mask="):
        layer(x, mask=batch.mask)
    with pytest.raises(TypeError, match="only one of the input and residual="):
        layer(batch.x, residual=x)
    with pytest.raises(ValueError, match="put it on the input's mesh"):
        layer(x, residual=spread(batch.residual, line(), [R]))
    with job.api.unsynced(), pytest.raises(ValueError, match=r"inside unsynced\(\)"):
        layer(x)
    assert_unchanged(layer, before)

    cut, before = layer_of(job, scope="node"), snapshot(layer)
    for refused in (x, spread(batch.x, line(), [S0]), spread(batch.x, mesh["dp"], [R])):
        with pytest.raises(ValueError, match=r"cuts through its input.*scope='global'"):
            cut(refused)
    assert_unchanged(cut, before)

    distributed = distribute_module(layer_of(job), mesh)
    with pytest.raises(TypeError, match="DTensor parameters or buffers, but got a plain tensor"):
        distributed(batch.x)
    with pytest.raises(ValueError, match="replicate it on the input's mesh"):
        distributed(spread(batch.x, mesh["tp"], [S0]))
    distributed.weight = nn.Parameter(spread(before["weight"], mesh, [S0, R]))
    with pytest.raises(ValueError, match="replicate it on the input's mesh"):
        distributed(x)
    assert distributed.num_batches_tracked.to_local() == 0


@pytest.mark.layout("2")
def test_absent_and_recalibrate_refuse_it_and_its_buffers_can_be_merged(job):
    layer, x = distribute_module(layer_of(job), line(2)), spread(batch_of().x, line(2), [S0])
    before = layer.running_mean.to_local().clone()
    with pytest.raises(TypeError, match=r"DTensor under absent\(\)"), job.api.absent():
        layer(x)
    with pytest.raises(TypeError, match=r"DTensor under recalibrate\(\)"):
        job.api.recalibrate(layer, [x])
    layer.running_mean.to_local().add_(2 * job.rank)
    job.api.merge_running_stats(layer)
    assert_close(layer.running_mean.to_local(), before + 1, EXACT)
