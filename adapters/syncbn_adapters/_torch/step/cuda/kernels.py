"""Our kernels: their text, the layout of their argument, and their launches through the driver.

NVRTC and the driver come with every CUDA build of torch. torch's own wrapper of them is private and wants a CUDA
toolkit, and Triton wants a C compiler.
"""

from __future__ import annotations

import ctypes
import functools
import re
import threading
from ctypes import addressof, byref, c_void_p
from importlib.resources import files
from typing import Any, NamedTuple

import torch
from torch import Tensor

from syncbn_core.as_c import c_source, c_source_for_cuda
from syncbn_core.message import HEADER_WORDS

from ...._sync.transports.mailbox_memory import LINE_BYTES, ROW_BYTES, Cause
from ...common import compat
from ...common.layout import DTYPE_CODES
from .compiler import check, find_nvrtc, image_for
from .grid import ARRIVALS, IN_FLIGHT, THREADS, WIDEST_LOAD, checksum_blocks

Kernel = tuple[Any, ...]  # the arguments of cuLaunchKernel that come before the stream
HeaderWords = ctypes.c_double * HEADER_WORDS
ARRIVALS_BYTES = 4 * ARRIVALS


class Kind(NamedTuple):
    """What the passes are compiled for."""

    dtype: torch.dtype
    channels_last: bool
    pack: int
    activation: str | None
    has_extras: bool

    def __str__(self) -> str:
        layout = "channels-last" if self.channels_last else "channels-first"
        more = [self.activation, "a mask or a residual" if self.has_extras else None]
        return " and ".join(filter(None, [f"{layout} {self.dtype} input in loads of {self.pack}", *more]))


def _read(name: str) -> str:
    return (files(__package__) / name).read_text()


def source_of(kind: Kind | None) -> str:
    """The passes of one kind, or else the kernels that serve every kind."""
    macros: dict[str, object] = {"THREADS": THREADS, "IN_FLIGHT": IN_FLIGHT, "CORE": "__device__ inline"}
    if kind is None:
        names = ["mailbox.cu", "merge.cu", "checksum.cu"]
        macros.update({cause.name: cause.value for cause in Cause}, LINE_BYTES=LINE_BYTES, ROW_BYTES=ROW_BYTES)
    else:
        names = ["activations.cu", "passes.cu"]
        macros.update(DTYPE=DTYPE_CODES[kind.dtype], PACK=kind.pack, ACTIVATION=(kind.activation or "none").upper())
        macros.update(CHANNELS_LAST=int(kind.channels_last), HAS_EXTRAS=int(kind.has_extras))
    # Left to itself, the compiler spills registers to fit more blocks on a multiprocessor than we need.
    is_light = kind is not None and not (
        kind.has_extras or kind.dtype == torch.float64 or "gelu" in str(kind.activation)
    )
    macros["KERNEL"] = f'extern "C" __global__ void __launch_bounds__(THREADS, {2 if is_light else 1})'
    defined = [f"#define {name} {value}" for name, value in macros.items()]
    return "\n".join([*defined, c_source(), c_source_for_cuda(), *map(_read, ["common.cu", *names])])


def _structure(name: str, base: type) -> Any:
    """As common.cu declares it. With no `__dict__`, it refuses a field that is not there."""
    [body] = re.findall(rf"struct {name}\b[^{{]*{{([^}}]*)}};", re.sub("//.*", "", _read("common.cu")))
    fields = []
    for declaration in body.split(";")[:-1]:
        number = ctypes.c_double if "double" in declaration else ctypes.c_longlong
        for declarator in declaration.split(","):
            field, is_array = re.findall(r"(\w+)(\[HEADER_WORDS\])?$", declarator)[0]
            fields.append((field, c_void_p if "*" in declarator else HeaderWords if is_array else number))
    return type(name, (base,), {"_fields_": fields, "__slots__": ()})


Exchange = _structure("Exchange", ctypes.Structure)
Call = _structure("Call", Exchange)


@functools.cache
def driver() -> ctypes.CDLL:
    """Without argtypes, whose conversions would double the cost of a launch."""
    return ctypes.CDLL("libcuda.so.1")


class Module:
    """Raises OSError or RuntimeError where it cannot be had, as on ROCm."""

    def __init__(self, device: int, kind: Kind | None) -> None:
        self.device, self._context = device, c_void_p()
        self._handles: dict[str, c_void_p] = {}
        cuda, source, module = driver(), source_of(kind), c_void_p()
        image = image_for(find_nvrtc(str(torch.version.cuda)), source, torch.cuda.get_device_capability(device))
        with torch.cuda.device(device):
            torch.zeros(1, device=torch.device("cuda", device))  # makes torch's context current on this thread
            check(cuda.cuCtxGetCurrent(byref(self._context)), "cuCtxGetCurrent")
            check(cuda.cuModuleLoadData(byref(module), image), "cuModuleLoadData")
            for name in re.findall(r"^KERNEL (\w+)", source, re.MULTILINE):
                handle = self._handles[name] = c_void_p()
                check(cuda.cuModuleGetFunction(byref(handle), module, name.encode()), "cuModuleGetFunction")

    def kernel(self, name: str, blocks: int) -> Kernel:
        return self._handles[name], blocks, 1, 1, THREADS, 1, 1, 0

    def launch(self, kernel: Kernel, call: Any) -> None:
        """On its device's current stream."""
        current_device, current_stream, _ = compat.cuda_getters()
        if current_device() != self.device:
            with torch.cuda.device(self.device):
                return self.launch(kernel, call)
        arguments = *kernel, c_void_p(current_stream(self.device)), byref(c_void_p(addressof(call))), None
        if status := driver().cuLaunchKernel(*arguments):
            self.launch_again(status, arguments)

    def launch_again(self, status: int, arguments: tuple[Any, ...]) -> None:
        """An autograd thread has no context until torch first needs one there, which a cached allocation does not."""
        cuda, current = driver(), c_void_p()
        if not (cuda.cuCtxGetCurrent(byref(current)) or current.value or cuda.cuCtxSetCurrent(self._context)):
            status = cuda.cuLaunchKernel(*arguments)
        check(status, "cuLaunchKernel")


@functools.cache
def common_module(device: int) -> Module:
    return Module(device, None)


class Scratch(NamedTuple):
    """Its first bytes are the counters of arrivals, which every launch leaves at zero."""

    memory: Tensor
    address: int
    nbytes: int


class _Scratches(threading.local):
    """Work on one stream is in order, so all its layers share one. But two threads' launches may alternate there."""

    def __init__(self) -> None:
        self.by_stream: dict[tuple[int, int], Scratch] = {}

    def at_least(self, nbytes: int, device: int, stream: int, is_captured: bool) -> Scratch:
        """A captured call gets its own, in the graph's memory: captures share a stream, and their replays need not."""
        scratch = None if is_captured else self.by_stream.get((device, stream))
        if scratch is None or scratch.nbytes < nbytes:
            with torch.inference_mode(False):
                memory = torch.empty(-(-nbytes // 8), dtype=torch.float64, device=torch.device("cuda", device))
                memory[: ARRIVALS_BYTES // 8].zero_()
            scratch = Scratch(memory, memory.data_ptr(), memory.nbytes)
            if not is_captured:
                self.by_stream[device, stream] = scratch
        return scratch


scratches = _Scratches()


def checksum_on_device(dense: Tensor) -> Tensor:
    """Of the memory of a tensor that has no gaps."""
    if dense.data_ptr() % WIDEST_LOAD:
        dense = dense.clone()
    device, result = dense.get_device(), dense.new_empty((), dtype=torch.int64)
    _, current_stream, is_capturing = compat.cuda_getters()
    scratch, module = (
        scratches.at_least(ARRIVALS_BYTES, device, current_stream(device), is_capturing()),
        common_module(device),
    )
    call = Call(x=dense.data_ptr(), bytes=dense.nbytes, result=result.data_ptr(), arrivals=scratch.address)
    module.launch(module.kernel("checksum", checksum_blocks(dense.nbytes)), call)
    return result
