"""The oracle: torch's float64 batch norm on a group's joined batch. It shares no code with the product."""

from types import SimpleNamespace
from typing import NamedTuple

import torch
from torch import nn
from torch.nn import functional

TOLERANCE = {torch.float64: 1e-12, torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
AT_LARGE_MEAN = 2e-3  # float32 at mean 1e4

ACTIVATIONS = [nn.ReLU(), nn.ReLU6(), nn.LeakyReLU(-0.3), nn.SiLU(), nn.Hardswish(), nn.GELU(), nn.GELU("tanh")]
_KINKS = {nn.ReLU: [0], nn.ReLU6: [0, 6], nn.LeakyReLU: [0], nn.Hardswish: [-3, 3]}

ALONE = SimpleNamespace(rank=0, everyone=[0], device="cpu", share=lambda value: [value])  # a job with no runtime


class Batch(NamedTuple):
    x: torch.Tensor
    dy: torch.Tensor
    mask: torch.Tensor = None
    residual: torch.Tensor = None


def make_batch(rank, shape, dtype=torch.float32, mean=0.0, seed=0, masked=False, residual=False):
    """Each rank's own data, with its own mean and spread, so that unsynchronised statistics are far off."""
    generator = torch.Generator().manual_seed(1000 * seed + rank)
    x, dy, added = (torch.randn(shape, generator=generator, dtype=torch.float64) for _ in range(3))
    x = x * (1 + rank / 4) + mean + rank
    mask = None
    if masked:
        mask = torch.rand((shape[0], *shape[2:]), generator=generator) < 0.9 - 0.2 * rank
        x = x.masked_fill(~mask.unsqueeze(1), float("nan"))
    return Batch(x.to(dtype), (dy + 0.5).to(dtype), mask, added.to(dtype) if residual else None)


def unequal_batches(job, trailing=(3, 4, 5), **options):
    return [make_batch(rank, (rank + 2, *trailing), **options) for rank in job.everyone]


def randomise(layer, seed=7):
    """The same parameters and buffers on every rank, and none of them trivial."""
    generator = torch.Generator().manual_seed(seed)
    with torch.no_grad():
        for tensor in (layer.weight, layer.bias, layer.running_mean, layer.running_var):
            if tensor is not None:
                tensor.copy_(torch.rand(tensor.shape, generator=generator) + 0.5)
    return layer


def widened(layer):
    """Random parameters whose output reaches past every kink of an activation."""
    randomise(layer)
    with torch.no_grad():
        layer.weight.mul_(3)
    return layer


def exact(tensor):
    return None if tensor is None else tensor.detach().to("cpu", copy=True).double()


def assert_close(actual, expected, tolerance, what="value"):
    """The largest difference over the largest reference value, or 1."""
    assert actual.shape == expected.shape, f"{what} has shape {actual.shape}, not {expected.shape}"
    if expected.numel():
        error = (exact(actual) - exact(expected)).abs().max() / exact(expected).abs().max().clamp(min=1)
        assert error <= tolerance, f"{what} is off by {error:.3g}, more than {tolerance:g}"


def snapshot(module):
    return {name: value.detach().clone() for name, value in module.state_dict().items()}


def assert_unchanged(module, before):
    after = module.state_dict()
    assert after.keys() == before.keys()
    for name, value in after.items():
        assert torch.equal(value, before[name]), f"{name} changed"


def joined_norm(inputs, masks, weights, biases, mean=None, var=None, momentum=0.1, eps=1e-5):
    """Each rank's output. Every rank has its own copy of the parameters, whose gradient is then its share."""
    rows = [x.movedim(1, -1) for x in inputs]
    masks = [torch.ones(x.shape[:-1], dtype=torch.bool) if mask is None else mask for x, mask in zip(rows, masks)]
    valid = [x[mask] for x, mask in zip(rows, masks)]
    normalised = functional.batch_norm(torch.cat(valid), mean, var, training=True, momentum=momentum, eps=eps)
    return [
        torch.zeros_like(x).index_put((mask,), part * weight + bias).movedim(-1, 1)
        for x, mask, part, weight, bias in zip(rows, masks, normalised.split(list(map(len, valid))), weights, biases)
    ]


def _clear_of_kinks(layer, batches, group, activation, tolerance):
    """With no upstream gradient where rounding may put a value on either side of one."""
    weight, bias = 1 if layer.weight is None else exact(layer.weight), 0 if layer.bias is None else exact(layer.bias)
    inputs, masks = [exact(batches[rank].x) for rank in group], [batches[rank].mask for rank in group]
    batches = list(batches)
    for rank, z in zip(group, joined_norm(inputs, masks, [weight] * len(group), [bias] * len(group), eps=layer.eps)):
        z = z if batches[rank].residual is None else z + exact(batches[rank].residual)
        for kink in _KINKS.get(type(activation), ()):
            batches[rank] = batches[rank]._replace(dy=batches[rank].dy * ((z - kink).abs() > 6 * tolerance))
    return batches


def check_step(
    job, layer, batches, group=None, *, tolerance=None, relu=False, activation=None, arrange=None, call=None
):
    """One forward and backward on this rank's batch, against the oracle on the batches of `group`.

    `arrange` gives the input its strides, `call` stands in for the layer, and `activation` is the module that the
    oracle ends in. Returns the output and input gradient.
    """
    group = job.everyone if group is None else list(group)
    tolerance = tolerance or TOLERANCE[batches[job.rank].x.dtype]
    if activation is not None:
        batches = _clear_of_kinks(layer, batches, group, activation, tolerance)
    mine, batch = group.index(job.rank), batches[job.rank]
    mean, var, counter = (
        exact(getattr(layer, name)) for name in ("running_mean", "running_var", "num_batches_tracked")
    )

    x = batch.x.to(job.device, copy=True)
    x = (arrange(x) if arrange else x).requires_grad_()
    extras = {name: getattr(batch, name) for name in ("mask", "residual") if getattr(batch, name) is not None}
    extras = {name: value.to(job.device, copy=True) for name, value in extras.items()}
    leaves = {"input": x, "weight": layer.weight, "bias": layer.bias, "residual": extras.get("residual")}
    leaves = {name: leaf.requires_grad_() for name, leaf in leaves.items() if leaf is not None}
    y = (layer if call is None else call)(x, **extras)
    gradients = dict(zip(leaves, torch.autograd.grad(y, list(leaves.values()), batch.dy.to(job.device))))
    if hasattr(job, "end_step"):  # a lazy device would otherwise run the step again for each value that is read
        job.end_step()

    width = batch.x.shape[1]
    weight = torch.ones(width) if layer.weight is None else layer.weight
    bias = torch.zeros(width) if layer.bias is None else layer.bias
    references = [
        {
            name: exact(value).requires_grad_()
            for name, value in {"input": x_r, "weight": weight, "bias": bias, "residual": residual_r}.items()
            if value is not None
        }
        for x_r, _, _, residual_r in (batches[rank] for rank in group)
    ]
    inputs, weights, biases = ([leaves[name] for leaves in references] for name in ("input", "weight", "bias"))
    momentum = 1 / float(counter + 1) if layer.momentum is None and counter is not None else layer.momentum or 0.0
    outputs = joined_norm(
        inputs, [batches[rank].mask for rank in group], weights, biases, mean, var, momentum, layer.eps
    )
    outputs = [output + leaves.get("residual", 0) for output, leaves in zip(outputs, references)]
    outputs = outputs if activation is None else list(map(activation, outputs))
    upstream = [exact(batches[rank].dy) for rank in group]
    if relu:  # rounding may put a value on either side of zero, so the gradient follows the layer's own choice
        gates = job.share(exact(y) > 0)
        upstream = [dy * gates[rank] for dy, rank in zip(upstream, group)]
    torch.autograd.backward(outputs, upstream)

    assert y.dtype == x.dtype
    assert_close(y, outputs[mine].relu() if relu else outputs[mine], tolerance, "the output")
    for name, gradient in gradients.items():
        allowed = max(tolerance, TOLERANCE[gradient.dtype]) * (10 if name in ("weight", "bias") else 1)
        assert_close(gradient, references[mine][name].grad, allowed, f"the {name} gradient")
    if mean is not None:
        allowed = max(tolerance, TOLERANCE[layer.running_mean.dtype])
        assert_close(layer.running_mean, mean, allowed, "the running mean")
        assert_close(layer.running_var, var, allowed, "the running variance")
        assert layer.num_batches_tracked.item() == counter + 1
    return y, gradients["input"]
