"""Layers as users write them, at an importable path so that they pickle."""

import copy

import torch
from torch import nn
from torch.nn import functional

from tests.rig.oracle import assert_close, make_batch


class CallsFunctional(nn.BatchNorm2d):
    """Counts, normalises and activates by itself."""

    def __init__(self, width, **options):
        super().__init__(width, **options)
        self.activation = nn.LeakyReLU(0.3, inplace=True)
        self.name = "mine"

    def forward(self, x):
        if self.training and self.track_running_stats:
            self.num_batches_tracked.add_(1)
        factor = 1 / float(self.num_batches_tracked) if self.momentum is None else self.momentum
        batch_statistics = self.training or self.running_mean is None
        statistics = self.running_mean, self.running_var
        y = functional.batch_norm(x, *statistics, self.weight, self.bias, batch_statistics, factor, self.eps)
        return self.activation(y)


class CallsSuper(nn.BatchNorm2d):
    def forward(self, x, gain=2.0):
        return super().forward(x).tanh() * gain


class CallsParentByName(nn.BatchNorm2d):
    def forward(self, x):
        return nn.BatchNorm2d.forward(self, x).sin()


class CallsTorch(nn.BatchNorm2d):
    def forward(self, x):
        return _normalise(self, x) + 1


def _normalise(layer, x):
    statistics = layer.running_mean, layer.running_var
    return torch.batch_norm(x, layer.weight, layer.bias, *statistics, layer.training, 0.2, 1e-3, False)


class BatchAndInstanceNorm(nn.BatchNorm2d):
    """Its second call is instance norm, which must stay local."""

    def forward(self, x):
        instances = functional.batch_norm(x.reshape(1, -1, *x.shape[2:]), None, None, training=True)
        return super().forward(x) + instances.view_as(x)


class ExtendsTorchSync(nn.SyncBatchNorm):
    def forward(self, x):
        return super().forward(x).tanh()


class PicklesItself(nn.BatchNorm2d):
    def __init__(self, width):
        super().__init__(width)
        self.process_group = "mine"

    def __getstate__(self):
        return dict(vars(self))

    def __setstate__(self, state):
        vars(self).update(state)


class OwnMaths(nn.BatchNorm2d):
    def forward(self, x):
        return x - x.mean((0, 2, 3), keepdim=True)


class Ghost(nn.BatchNorm2d):
    """Names F.batch_norm, but not with its own statistics."""

    def forward(self, x):
        return functional.batch_norm(x, self.running_mean.clone(), self.running_var.clone(), training=True)


class HomeMadeBatchNorm(nn.Module):
    def forward(self, x):
        return x - x.mean(0)


class FrozenBatchNorm2d(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.register_buffer("running_mean", torch.zeros(width))
        self.register_buffer("running_var", torch.ones(width))


class Block(nn.Module):
    """Two parallel branches of one width."""

    def __init__(self, norm=nn.BatchNorm2d, **options):
        super().__init__()
        self.conv, self.bn = nn.Conv2d(3, 4, 3, padding=1), norm(4, **options)
        self.side_conv, self.side_bn = nn.Conv2d(3, 4, 1), norm(4, **options)
        self.head, self.head_bn = nn.Conv2d(4, 3, 1), norm(3, **options)

    def forward(self, x):
        return self.head_bn(self.head((self.bn(self.conv(x)) + self.side_bn(self.side_conv(x))).relu()))


class Residual(nn.Module):
    """Written as torchvision's ResNet block is, with one activation module for two places."""

    def __init__(self, activation=nn.ReLU):
        super().__init__()
        self.conv1, self.bn1 = nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4)
        self.conv2, self.bn2 = nn.Conv2d(4, 3, 1), nn.BatchNorm2d(3)
        self.act = activation(inplace=True)

    def forward(self, x):
        out = self.conv1(x)
        out = self.bn1(out)
        out = self.act(out)
        out = self.bn2(self.conv2(out))
        out += x
        return self.act(out)


def check_against_one_process(job, plain, *, model=None, wrap=None, steps=2, tolerance=1e-11, trailing=(3, 5, 5)):
    """A converted copy of `plain`, run through `wrap` on unequal batches, against `plain` on the joined batch."""
    plain = plain.double()
    model = model or job.api.convert(copy.deepcopy(plain).to(job.device), scope="global")
    run = wrap(model) if wrap else model
    for seed in range(steps):
        inputs = [make_batch(rank, (rank + 2, *trailing), torch.float64, seed=seed).x for rank in job.everyone]
        mine = slice(start := sum(map(len, inputs[: job.rank])), start + len(inputs[job.rank]))
        joined, x = torch.cat(inputs).requires_grad_(), inputs[job.rank].to(job.device).requires_grad_()
        plain.zero_grad()
        model.zero_grad()
        expected = plain(joined)
        dy = torch.randn(expected.shape, dtype=torch.float64, generator=torch.Generator().manual_seed(seed))
        expected.backward(dy)
        y = run(x)
        y.backward(dy[mine].to(job.device))
        assert_close(y, expected[mine], tolerance, "the output")
        assert_close(x.grad, joined.grad[mine], tolerance, "the input gradient")
        shares = job.share([parameter.grad.cpu() for parameter in model.parameters()])
        for (name, parameter), *gradients in zip(plain.named_parameters(), *shares):
            total = sum(gradients)  # of each rank's share, or of DDP's average on each
            assert_close(total, parameter.grad, 10 * tolerance, f"the gradient of {name}")
        assert model.state_dict().keys() == plain.state_dict().keys()
        for name, value in plain.state_dict().items():
            assert_close(model.state_dict()[name], value, tolerance, name)
    return model


def check_changing_hooks(model, plain, name, checkpoint, retains=True):
    """Of three checkpointed calls, the second has a hook that only reads. So has the first of two backward passes."""

    def gradients(twin, run):
        def reading():
            return twin.get_submodule(name).register_forward_hook(
                lambda _, inputs, output: output.detach().sum().item() and None
            )

        def call(x):
            return run(lambda x: twin(twin(x)).sin(), x)

        x, dy, *_ = make_batch(1, (4, 3, 2, 2), torch.float64)
        y = call(x.requires_grad_())
        with reading():
            y = call(y)
        y = call(y)
        with reading():
            y.backward(dy, retain_graph=retains)
        if retains:
            y.backward(dy)
        return [x.grad, *(parameter.grad for parameter in twin.parameters() if parameter.grad is not None)]

    actual = gradients(model, checkpoint)
    expected = gradients(plain, lambda function, x: function(x))
    assert len(actual) == len(expected)
    for ours, theirs in zip(actual, expected):
        assert_close(ours, theirs, 1e-9)
