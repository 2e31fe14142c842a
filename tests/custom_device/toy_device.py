"""A `privateuse1` device, as strict as a young accelerator: ordinary operations, no float64, no CPU operands.

Its memory is a CPU tensor inside a wrapper. `register` cannot be undone, so only ranks call it, never pytest itself.
"""

import contextlib

import torch
from torch.utils._pytree import tree_leaves, tree_map
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "toy"
DEVICE = f"{NAME}:0"

aten = torch.ops.aten
_MOVES = {aten._to_copy, aten.copy_}
# Their result, or its shape, depends on values, so the host must wait for the device.
_READS = {aten._local_scalar_dense, aten.equal, aten.nonzero, aten.masked_select, aten.is_nonzero}
_FUSED = ("batch_norm", "var", "std", "convolution")

_reads = []


@contextlib.contextmanager
def host_reads():
    """The operations of this block in which the host reads the device's memory."""
    start, seen = len(_reads), []
    yield seen
    seen += _reads[start:]


class ToyTensor(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, memory):
        if memory.dtype == torch.float64:
            raise TypeError(f"{NAME} has no float64")
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, memory.shape, memory.stride(), memory.storage_offset(), dtype=memory.dtype, device=DEVICE
        )
        tensor.memory = memory
        return tensor

    def __repr__(self):
        return f"{NAME}({self.memory})"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        kwargs, packet = dict(kwargs or {}), func.overloadpacket
        if func.namespace != "aten":  # a collective: let torch look for a backend, as for any device
            with torch._C._DisableTorchDispatch():
                return func(*args, **kwargs)
        if any(word in packet.__name__ for word in _FUSED):
            raise NotImplementedError(f"could not run {func} on {NAME}")
        on_host = [t for t in tree_leaves((args, kwargs)) if isinstance(t, torch.Tensor) and t.is_cpu]
        if packet not in _MOVES and any(t.dim() for t in on_host):  # like CUDA, it takes CPU scalars
            raise RuntimeError(f"{func} expected all tensors on {NAME}, but found one on the CPU")
        to_host = args[0].is_cpu if packet is aten.copy_ else torch.device(kwargs.get("device") or NAME).type == "cpu"
        selects = packet is aten.index and any(index is not None and index.dtype == torch.bool for index in args[1])
        if packet in _READS or selects or (packet in _MOVES and to_host):
            _reads.append(str(func))
        if "device" in kwargs:
            kwargs["device"] = "cpu"
        result = func(*tree_map(unwrap, args), **tree_map(unwrap, kwargs))
        if packet.__name__.endswith("_"):
            return args[0]
        # A view is an inference tensor only if its base is.
        with torch.inference_mode(args[0].is_inference()) if func.is_view else contextlib.nullcontext():
            return result if to_host else tree_map(_wrap, result)


def unwrap(value):
    return value.memory if isinstance(value, ToyTensor) else value


def _wrap(value):
    return ToyTensor(value) if isinstance(value, torch.Tensor) else value


def _empty(size, dtype=None, memory_format=None, **_):
    return ToyTensor(torch.empty(size, dtype=dtype, memory_format=memory_format, device="cpu"))


def _empty_strided(size, stride, dtype=None, **_):
    return ToyTensor(torch.empty_strided(size, stride, dtype=dtype, device="cpu"))


def _copy_from(source, destination, non_blocking=False):
    if destination.is_cpu:
        _reads.append("aten._copy_from")
    unwrap(destination).copy_(unwrap(source))
    return destination


def register():
    _setup_privateuseone_for_python_backend(NAME)
    for name, kernel in {
        "empty.memory_format": _empty,
        "empty_strided": _empty_strided,
        "_copy_from": _copy_from,
    }.items():
        torch.library.impl(f"aten::{name}", "PrivateUse1", kernel)
