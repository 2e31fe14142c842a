"""Compiling and launching our kernels through NVRTC and the driver, which every CUDA build of torch brings along.

torch's own wrapper of these is private and wants a CUDA toolkit, and Triton wants a C compiler.
"""

from __future__ import annotations

import ctypes
import functools
import struct
from collections.abc import Callable, Mapping
from ctypes import byref, c_char_p, c_void_p
from typing import Any

import torch

from syncbn_core.collective import log

from ...common.compat import cuda_getters
from .compiler import check, compile_for, find_nvrtc
from .source import CHANNELS_ARGUMENTS, MOMENTS_ARGUMENTS, THREADS, cuda_source

Launch = Callable[..., None]  # a kernel's name and number of blocks, then the fields of its argument


@functools.cache
def driver() -> ctypes.CDLL:
    return ctypes.CDLL("libcuda.so.1")


def load(device: int, source: str, arguments: Mapping[str, struct.Struct], threads: int) -> Launch:
    """For the kernels of this text, each with the layout of its argument."""
    cuda, context, module = driver(), c_void_p(), c_void_p()
    image = compile_for(find_nvrtc(str(torch.version.cuda)), source, torch.cuda.get_device_capability(device))
    kernels = {name: (c_void_p(), layout.pack) for name, layout in arguments.items()}
    with torch.cuda.device(device):
        torch.zeros(1, device=torch.device("cuda", device))  # makes torch's context current on this thread
        check(cuda.cuCtxGetCurrent(byref(context)), "cuCtxGetCurrent")
        check(cuda.cuModuleLoadData(byref(module), image), "cuModuleLoadData")
        for name, (kernel, _) in kernels.items():
            check(cuda.cuModuleGetFunction(byref(kernel), module, name.encode()), "cuModuleGetFunction")
    launch_kernel = cuda.cuLaunchKernel  # without argtypes, whose conversions would double the cost of the call
    current_device, current_stream = cuda_getters()

    def adopt_context() -> bool:
        """An autograd thread has none until torch first needs one there, which a cached allocation does not."""
        current = c_void_p()
        return not (cuda.cuCtxGetCurrent(byref(current)) or current.value or cuda.cuCtxSetCurrent(context))

    def launch(name: str, blocks: int, *fields: Any) -> None:
        if current_device() != device:
            with torch.cuda.device(device):
                return launch(name, blocks, *fields)
        kernel, pack = kernels[name]
        stream, argument = c_void_p(current_stream(device)), byref(c_char_p(pack(*fields)))
        status = launch_kernel(kernel, blocks, 1, 1, threads, 1, 1, 0, stream, argument, None)
        if status:
            if adopt_context():
                return launch(name, blocks, *fields)
            check(status, f"cuLaunchKernel of {name}")

    return launch


@functools.cache
def launcher(device: int) -> Launch | None:
    """None where the kernels cannot be had, as on ROCm."""
    try:
        return load(device, cuda_source(), {**CHANNELS_ARGUMENTS, **MOMENTS_ARGUMENTS}, THREADS)
    except (OSError, RuntimeError, AttributeError) as error:
        log.warning("syncbn: no NVRTC (%s), so CUDA layers take more launches and torch's coarser moments.", error)
        return None
