"""What the stock layer accepts, the converted one accepts."""

import copy
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.nn import functional

from tests.rig.oracle import TOLERANCE, assert_close, check_step, exact, make_batch, randomise, unequal_batches

pytestmark = [pytest.mark.layout("2"), pytest.mark.layer_only]


class Labelled(torch.Tensor):
    """Passes its label on to each result, as MONAI's MetaTensor does."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        result = super().__torch_function__(function, types, args, kwargs)
        if isinstance(result, cls):
            result.label = next((arg.label for arg in args if hasattr(arg, "label")), None)
        return result


def labelled(tensor):
    tensor = tensor.as_subclass(Labelled)
    tensor.label = "scan"
    return tensor


@pytest.mark.sweep("kernels")
@pytest.mark.parametrize("which", ["input", "residual"])
def test_a_tensor_subclass_keeps_its_class_and_may_be_changed_in_place(job, which):
    layer = randomise(job.layer())

    def call(x, residual):
        y = layer(labelled(x), residual=residual) if which == "input" else layer(x, residual=labelled(residual))
        assert type(y) is Labelled and y.label == "scan"
        return y.relu_().as_subclass(torch.Tensor)

    check_step(job, layer, unequal_batches(job, residual=True), relu=True, call=call)


def test_a_lazy_layer_that_is_loaded_after_converting(job):
    layer = job.api.convert(nn.LazyBatchNorm2d(device=job.device), scope="global")
    layer.load_state_dict(randomise(nn.BatchNorm2d(3)).state_dict())
    check_step(job, layer, unequal_batches(job))


def test_a_layer_is_as_wide_as_its_tensors(job):
    pruned = job.api.convert(nn.BatchNorm2d(5, device=job.device), scope="global")
    for tensor in (pruned.weight, pruned.bias, pruned.running_mean, pruned.running_var):
        tensor.data = tensor.data[:3].clone()
    check_step(job, randomise(pruned), unequal_batches(job))
    bare = job.layer(5, affine=False, track_running_stats=False)
    check_step(job, bare, unequal_batches(job))
    assert bare(torch.ones(2, 0, 3, device=job.device)).shape == (2, 0, 3)


class Slimmable(nn.BatchNorm2d):
    def __init__(self, width, through_data, **options):
        super().__init__(width, **options)
        self.through_data = through_data

    def forward(self, x):
        width, statistics = x.shape[1], (None, None)
        if self.track_running_stats:
            self.num_batches_tracked = self.num_batches_tracked + 1
            statistics = [(s.data if self.through_data else s)[:width] for s in (self.running_mean, self.running_var)]
        return functional.batch_norm(x, *statistics, self.weight[:width], self.bias[:width], self.training)


@pytest.mark.sweep("kernels")
@pytest.mark.parametrize(("tracked", "through_data"), [(True, False), (True, True), (False, False)])
def test_a_subclass_that_uses_a_slice_of_its_statistics(job, tracked, through_data):
    warnings.filterwarnings("error", message=".*synchronised.*")
    plain = randomise(Slimmable(6, through_data, track_running_stats=tracked, dtype=torch.float64))
    layer = job.api.convert(copy.deepcopy(plain).to(job.device), scope="global")
    for width in (2, 6, 1, 4):
        inputs, upstream, _, _ = zip(*unequal_batches(job, (width, 2, 3), dtype=torch.float64, seed=width))
        x, joined = inputs[job.rank].to(job.device).requires_grad_(), torch.cat(inputs).detach().cpu().requires_grad_()
        y, expected = layer(x), plain(joined)
        y.backward(upstream[job.rank].to(job.device))
        expected.backward(torch.cat(upstream))
        for ours, whole in ((y, expected), (x.grad, joined.grad)):
            assert_close(ours, whole.split(list(map(len, inputs)))[job.rank], 1e-12)
    layer(torch.full((2, 3, 1, 1), torch.inf, dtype=torch.float64, device=job.device))  # neither counted nor tracked
    assert_close(sum(job.share(exact(layer.weight.grad))), plain.weight.grad, 1e-11)
    for name, buffer in plain.named_buffers():
        assert_close(layer.get_buffer(name), buffer, 1e-12, name)


def every_arrangement(tensor):
    """Each order of the axes in memory, and each with the stride that indexing by None gives a batch of one."""
    for order in itertools.permutations(range(tensor.dim())):
        arranged = tensor.permute(order).clone(memory_format=torch.contiguous_format)
        arranged = arranged.permute([order.index(axis) for axis in range(tensor.dim())])
        yield from [arranged, arranged[0][None]] if len(tensor) == 1 else [arranged]


@pytest.mark.sweep("kernels")
@pytest.mark.full_only("cuda_emulated", kernels="portable")
@pytest.mark.parametrize("training", [False, True], ids=["eval", "train"])
def test_any_strides_of_input_and_upstream_gradient(job, training):
    layer = randomise(job.layer(scope=1, momentum=0.0)).train(training)
    vectors = [exact(vector) for vector in (layer.running_mean, layer.running_var, layer.weight, layer.bias)]
    for shape in [(2, 3, 4), (1, 3, 4), (1, 3, 2, 4), (2, 3, 1, 4), (1, 3, 2, 1, 4)]:
        values, upstream, _, _ = make_batch(job.rank, shape)
        whole = exact(values).requires_grad_()
        expected = functional.batch_norm(whole, *vectors, training, 0.0)
        expected.backward(exact(upstream))
        inputs, gradients = (list(every_arrangement(tensor.to(job.device))) for tensor in (values, upstream))
        usual = [gradients[0], *(dy for dy in gradients if dy.movedim(1, -1).is_contiguous())]
        for x, dy in [*itertools.product(inputs, usual[:3]), *itertools.product(inputs[:1], gradients)]:
            y = layer(x.requires_grad_())
            (dx,) = torch.autograd.grad(y, x, dy)
            what = f"for strides {x.stride()} and {dy.stride()} the result"
            assert_close(y, expected, TOLERANCE[torch.float32], what)
            assert_close(dx, whole.grad, TOLERANCE[torch.float32], what)
            if x.movedim(1, -1).is_contiguous():
                assert y.movedim(1, -1).is_contiguous() and dx.movedim(1, -1).is_contiguous(), what


def test_helpers_that_select_torchs_classes_find_every_layer(job):
    stock = [nn.BatchNorm1d(3), nn.BatchNorm2d(3), nn.BatchNorm3d(3), nn.SyncBatchNorm(3)]
    classes = [type(layer) for layer in stock]
    model = job.api.convert(nn.Sequential(*stock, job.layer()), scope="global")
    found = [[cls for cls in classes if isinstance(layer, cls)] for layer in model]
    assert found == [[cls] for cls in (*classes[:3], nn.BatchNorm2d, nn.BatchNorm2d)]
    assert all(isinstance(layer, job.api.SyncBatchNorm) for layer in model)
