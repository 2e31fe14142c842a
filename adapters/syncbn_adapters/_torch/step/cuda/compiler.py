"""Finding the NVRTC that came with torch, and compiling for a GPU that it may not know."""

from __future__ import annotations

import ctypes
import sys
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path


def check(status: int, call: str) -> None:
    if status:
        raise RuntimeError(f"{call} failed with status {status}")


def find_nvrtc(cuda_version: str) -> ctypes.CDLL:
    """From PyPI's packages, whose folders the system's loader does not search, or else from the system."""
    major = cuda_version.split(".")[0]
    name = f"libnvrtc.so.{'11.2' if major == '11' else major}"
    for entry in sys.path:
        for path in Path(entry).absolute().glob(f"nvidia/*/lib/{name}"):  # cuda_nvrtc up to CUDA 12, then cu13
            # NVRTC opens these by their bare name when it compiles, which finds a library that is already loaded.
            for builtins in path.parent.glob(f"libnvrtc-builtins.so.{major}.*"):
                ctypes.CDLL(str(builtins))
            return ctypes.CDLL(str(path))
    return ctypes.CDLL(name)


def _target(nvrtc: ctypes.CDLL, capability: tuple[int, int]) -> str:
    """The GPU's own architecture or, if NVRTC is too old for it, a virtual one whose PTX the driver compiles."""
    count, wanted = c_int(), 10 * capability[0] + capability[1]
    check(nvrtc.nvrtcGetNumSupportedArchs(byref(count)), "nvrtcGetNumSupportedArchs")
    known = (c_int * count.value)()
    check(nvrtc.nvrtcGetSupportedArchs(known), "nvrtcGetSupportedArchs")
    if wanted in known:
        return f"sm_{wanted}"
    # The first of each generation only: a later one may be an embedded part, such as 101, which CUDA 13 renumbered.
    older = [number for number in known if number < wanted and number % 10 == 0]
    if not older:
        raise RuntimeError(f"this NVRTC compiles for sm_{min(known)} and later, but the GPU is sm_{wanted}")
    return f"compute_{max(older)}"


def _output(nvrtc: ctypes.CDLL, program: c_void_p, kind: str) -> bytes:
    size = c_size_t()
    check(getattr(nvrtc, f"nvrtcGet{kind}Size")(program, byref(size)), f"nvrtcGet{kind}Size")
    output = ctypes.create_string_buffer(size.value)
    check(getattr(nvrtc, f"nvrtcGet{kind}")(program, output), f"nvrtcGet{kind}")
    return output.raw


def compile_for(nvrtc: ctypes.CDLL, source: str, capability: tuple[int, int]) -> bytes:
    """What the driver loads: a cubin, or PTX."""
    target, program = _target(nvrtc, capability), c_void_p()
    check(nvrtc.nvrtcCreateProgram(byref(program), source.encode(), b"syncbn.cu", 0, None, None), "nvrtcCreateProgram")
    try:
        # No fused multiply-add, so that ranks with different GPUs round alike.
        options = (c_char_p * 2)(f"--gpu-architecture={target}".encode(), b"--fmad=false")
        if status := nvrtc.nvrtcCompileProgram(program, len(options), options):
            said = _output(nvrtc, program, "ProgramLog").rstrip(b"\0\n").decode(errors="replace")
            raise RuntimeError(f"nvrtcCompileProgram failed with status {status}: {said}")
        return _output(nvrtc, program, "CUBIN" if target.startswith("sm_") else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))
