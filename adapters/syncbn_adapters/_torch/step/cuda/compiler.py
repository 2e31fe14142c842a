"""Finding the NVRTC that came with torch, compiling for a GPU that it may not know, and keeping the result."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import hashlib
import os
import sys
import tempfile
from ctypes import byref, c_char_p, c_int, c_size_t, c_void_p
from pathlib import Path

# No multiply-add is fused unless the text says so. Then ranks with different GPUs round alike, and so do two kinds.
_OPTIONS = b"--fmad=false", b"--std=c++17"
_DIGEST_BYTES = 32


def check(status: int, call: str) -> None:
    if status:
        raise RuntimeError(f"{call} failed with status {status}")


@functools.cache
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
        options = (c_char_p * (1 + len(_OPTIONS)))(f"--gpu-architecture={target}".encode(), *_OPTIONS)
        if status := nvrtc.nvrtcCompileProgram(program, len(options), options):
            said = _output(nvrtc, program, "ProgramLog").rstrip(b"\0\n").decode(errors="replace")
            raise RuntimeError(f"nvrtcCompileProgram failed with status {status}: {said}")
        return _output(nvrtc, program, "CUBIN" if target.startswith("sm_") else "PTX")
    finally:
        nvrtc.nvrtcDestroyProgram(byref(program))


def image_for(nvrtc: ctypes.CDLL, source: str, capability: tuple[int, int]) -> bytes:
    """`compile_for`, through the user's cache folder if that can be used.

    Ranks that start together may all compile. Each file appears whole, so none needs a lock, which NFS may lack.
    """
    major, minor = c_int(), c_int()
    check(nvrtc.nvrtcVersion(byref(major), byref(minor)), "nvrtcVersion")
    key = hashlib.sha256(repr((source, _OPTIONS, capability, major.value, minor.value)).encode()).hexdigest()
    caches = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    path = Path(os.environ.get("SYNCBN_CACHE") or os.path.join(caches, "syncbn"), "kernels", key)
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if hashlib.sha256(stored[_DIGEST_BYTES:]).digest() == stored[:_DIGEST_BYTES]:
            return stored[_DIGEST_BYTES:]
    image = compile_for(nvrtc, source, capability)
    with contextlib.suppress(OSError):
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as unfinished:
            Path(unfinished, key).write_bytes(hashlib.sha256(image).digest() + image)
            Path(unfinished, key).replace(path)
    return image
