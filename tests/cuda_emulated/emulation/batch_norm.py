"""Stand-ins for two batch norm operators that differ on CUDA, and for `zero_`, so that a capture can hold it.

They demand what torch's kernels demand (ATen/native/cuda/Normalization.cu). Those read much through bare pointers,
so where a wrong stride or length would give them wrong numbers, these raise.
"""

import warnings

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

    with torch.cuda.device(results[0].device):
        native().count_launch()
        native().set_context(native().current_device())
        streams.submit(as_a_kernel)
    return results[0] if len(results) == 1 else results


def _demand(condition, message):
    if not condition:
        raise RuntimeError(message)


def _check_activations(x, *others):
    _demand(x.dim() >= 2 and x.numel() and x.is_floating_point(), f"cannot take {x.dtype} of shape {x.shape}")
    for tensor in (x, *others):
        same = (tensor.device, tensor.dtype, tensor.shape) == (x.device, x.dtype, x.shape)
        _demand(same, "the activations differ in device, dtype or shape")


def _new_vector(x):
    return x.new_empty(x.shape[1], dtype=torch.float64 if x.dtype == torch.float64 else torch.float32)


def _other_axes(x):
    return [0, *range(2, x.dim())]


def zero_(x):
    return _launch(lambda: x.fill_(0), x)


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
    for operator in (zero_, batch_norm_update_stats, native_batch_norm_backward):
        with warnings.catch_warnings(action="ignore"):  # of an override
            _library.impl(operator.__name__, operator, "CUDA")
