"""Compiling and launching our kernels through NVRTC and the driver, which every CUDA build of torch brings along.

torch's own wrapper of these is private and wants a CUDA toolkit, and Triton wants a C compiler.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from ctypes import byref, c_char_p, c_size_t, c_uint, c_void_p
from typing import Any

import torch

from syncbn_core.collective import log

from .source import CHANNELS_ARGUMENTS, MOMENTS_ARGUMENTS, THREADS, cuda_source

_ARGUMENTS = {**CHANNELS_ARGUMENTS, **MOMENTS_ARGUMENTS}

Launch = Callable[..., None]  # a kernel's name and number of blocks, then the fields of its argument


def _check(status: int, call: str) -> None:
    if status:
        raise RuntimeError(f"{call} failed with status {status}")


def _compile(device: int) -> ctypes.Array[ctypes.c_char]:
    major = str(torch.version.cuda).split(".")[0]
    nvrtc = ctypes.CDLL(f"libnvrtc.so.{'11.2' if major == '11' else major}")
    program, size = c_void_p(), c_size_t()
    source = cuda_source("channels.cu", "moments.cu").encode()
    _check(nvrtc.nvrtcCreateProgram(byref(program), source, b"syncbn.cu", 0, None, None), "nvrtcCreateProgram")
    try:
        # No fused multiply-add, so that ranks with different GPUs round alike.
        options = [b"--gpu-architecture=sm_%d%d" % torch.cuda.get_device_capability(device), b"--fmad=false"]
        _check(nvrtc.nvrtcCompileProgram(program, len(options), (c_char_p * 2)(*options)), "nvrtcCompileProgram")
        _check(nvrtc.nvrtcGetCUBINSize(program, byref(size)), "nvrtcGetCUBINSize")
        binary = ctypes.create_string_buffer(size.value)
        _check(nvrtc.nvrtcGetCUBIN(program, binary), "nvrtcGetCUBIN")
        return binary
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def _load(device: int) -> Launch:
    driver, module = ctypes.CDLL("libcuda.so.1"), c_void_p()
    kernels = {name: c_void_p() for name in _ARGUMENTS}
    with torch.cuda.device(device):
        torch.zeros(1, device=device)  # makes torch's context current on this thread
        _check(driver.cuModuleLoadData(byref(module), _compile(device)), "cuModuleLoadData")
        for name, kernel in kernels.items():
            _check(driver.cuModuleGetFunction(byref(kernel), module, name.encode()), "cuModuleGetFunction")
    launch_kernel = driver.cuLaunchKernel
    launch_kernel.argtypes = [c_void_p, *[c_uint] * 7, c_void_p, ctypes.POINTER(c_char_p), c_void_p]

    def launch(name: str, blocks: int, *fields: Any) -> None:
        if torch._C._cuda_getDevice() != device:
            with torch.cuda.device(device):
                return launch(name, blocks, *fields)
        argument = c_char_p(_ARGUMENTS[name].pack(*fields))
        stream = torch._C._cuda_getCurrentRawStream(device)
        _check(launch_kernel(kernels[name], blocks, 1, 1, THREADS, 1, 1, 0, stream, argument, None), "cuLaunchKernel")

    return launch


@functools.cache
def launcher(device: int) -> Launch | None:
    """None where the kernels cannot be had, as on ROCm."""
    try:
        return _load(device)
    except (OSError, RuntimeError, AttributeError) as error:
        log.warning("syncbn: no NVRTC (%s), so CUDA layers take more launches and torch's coarser moments.", error)
        return None
