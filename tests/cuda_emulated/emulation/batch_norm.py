"""Stand-ins for the batch norm operators that only CUDA builds have, and for two that differ there.

They demand what torch's kernels demand (ATen/native/cuda/Normalization.cu). Those read much through bare pointers,
so where a wrong stride or length would give them wrong numbers, these raise.
"""

import torch

from tests.cuda_emulated.emulation import streams
from tests.cuda_emulated.emulation.device import native

_library = torch.library.Library("aten", "IMPL")


def _launch(work, *results):
    """What it does counts as one kernel of torch's."""

    def as_a_kernel():
        before = native().exchange_inside_stand_in(True)
        try:
            work()
        finally:
            native().exchange_inside_stand_in(before)

    native().count_launch()
    native().set_context(native().current_device())
    streams.submit(as_a_kernel)
    return results[0] if len(results) == 1 else results


def _demand(condition, message):
    if not condition:
        raise RuntimeError(message)


def _accumulating(x):
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def _check_activations(x, *others):
    _demand(x.dim() >= 2 and x.numel() and x.is_floating_point(), f"cannot take {x.dtype} of shape {x.shape}")
    for tensor in (x, *others):
        same = (tensor.device, tensor.dtype, tensor.shape) == (x.device, x.dtype, x.shape)
        _demand(same, "the activations differ in device, dtype or shape")


def _spread(x, vector, dtypes=()):
    """A checked per-channel vector that broadcasts with `x`."""
    _demand(vector.device == x.device, f"a vector is on {vector.device}, and the input on {x.device}")
    _demand(vector.dtype in (_accumulating(x), *dtypes), f"a vector is {vector.dtype}, and the input {x.dtype}")
    _demand(vector.shape == x.shape[1:2] and vector.is_contiguous(), "a vector must be dense, with a value a channel")
    return vector.to(_accumulating(x)).view(-1, *[1] * (x.dim() - 2))


def _affine(x, weight, bias):
    _demand(weight is None or bias is None or weight.dtype == bias.dtype, "the weight and the bias differ in dtype")
    return [absent if vector is None else _spread(x, vector, [x.dtype]) for vector, absent in ((weight, 1), (bias, 0))]


def _new_vector(x, dtype=None):
    return x.new_empty(x.shape[1], dtype=dtype or _accumulating(x))


def _other_axes(x):
    return [0, *range(2, x.dim())]


def _takes_channels_last_kernel(x):
    formats = {4: torch.channels_last, 5: torch.channels_last_3d}
    last = x.dim() in formats and x.is_contiguous(memory_format=formats[x.dim()])
    return last or (x.is_contiguous() and x.stride(1) == 1)


def batch_norm_elemt(x, weight, bias, mean, invstd, eps):
    def work():
        _check_activations(x)
        gain, shift = _affine(x, weight, bias)
        y.copy_((x - _spread(x, mean)) * _spread(x, invstd) * gain + shift)

    y = torch.empty_like(x)
    return _launch(work, y)


def batch_norm_backward_reduce(dy, x, mean, invstd, weight, input_g, weight_g, bias_g):
    def work():
        _check_activations(x, dy)
        _affine(x, weight, None)
        sum_dy = dy.sum(_other_axes(x), dtype=_accumulating(x))
        sum_dy_centred = (dy * (x - _spread(x, mean))).sum(_other_axes(x))
        values = sum_dy, sum_dy_centred, sum_dy_centred * _spread(x, invstd).flatten(), sum_dy
        for out, value in zip(sums + gradients, values):
            if out is not None:
                out.copy_(value)

    _demand(weight is not None or not (weight_g or bias_g), "the parameters' gradients take the weight's dtype")
    sums = [_new_vector(x) if input_g else None for _ in range(2)]
    gradients = [_new_vector(x, weight.dtype) if wanted else None for wanted in (weight_g, bias_g)]
    return _launch(work, *sums, *gradients)


def batch_norm_backward_elemt(dy, x, mean, invstd, weight, sum_dy, sum_dy_xmu, count):
    def work():
        _check_activations(x, dy)
        _demand(count.device == x.device and count.dtype == torch.int32, "the counts must be int32, on the device")
        centre, scale, first, second = (_spread(x, vector) for vector in (mean, invstd, sum_dy, sum_dy_xmu))
        gain, total = _affine(x, weight, None)[0], count.sum()
        dx.copy_((dy - first / total - (x - centre) * (scale * scale * second / total)) * (gain * scale))

    keeps_layout = _takes_channels_last_kernel(dy) and _takes_channels_last_kernel(x)
    dx = torch.empty_like(x) if keeps_layout else x.new_empty(x.shape)
    return _launch(work, dx)


def batch_norm_update_stats(x, running_mean, running_var, momentum):
    """The CPU's gives half statistics for half input."""

    def work():
        _check_activations(x)
        exact_variance, exact_mean = torch.var_mean(x.double(), _other_axes(x), correction=0)
        mean.copy_(exact_mean), variance.copy_(exact_variance)

    _demand(running_mean is None and running_var is None, "the emulation does not update running statistics here")
    mean, variance = _new_vector(x), _new_vector(x)
    return _launch(work, mean, variance)


def native_batch_norm_backward(dy, x, *arguments):
    """The CPU's misreads some strides. Its results are not known beforehand, so it is not queued."""
    _check_activations(x, dy)
    dx, allowed = torch.empty_like(x), native().let_host_wait(True)
    try:
        dense = [part.to("cpu", memory_format=torch.contiguous_format, copy=True) for part in (dy, x)]
        rest = [value.cpu() if isinstance(value, torch.Tensor) else value for value in arguments]
        first, *vectors = torch.ops.aten.native_batch_norm_backward(*dense, *rest)
        return None if first is None else dx.copy_(first), *(v if v is None else v.to(x.device) for v in vectors)
    finally:
        native().let_host_wait(allowed)


def install():
    for operator in (
        batch_norm_elemt,
        batch_norm_backward_reduce,
        batch_norm_backward_elemt,
        batch_norm_update_stats,
        native_batch_norm_backward,
    ):
        _library.impl(operator.__name__, operator, "CUDA")
