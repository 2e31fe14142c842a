"""A stand-in for libcuda, with the real one's demands. NVRTC is the real one: this only notes the text it is given.

The driver takes what NVRTC made, checks that it suits the device, and runs the host's build of the same text.
"""

import collections
import contextlib
import ctypes
import functools
import hashlib
import mmap
import os
import re
import struct
import sys
import threading
import traceback
from ctypes import POINTER, c_char_p, c_int, c_size_t, c_uint, c_void_p
from typing import NamedTuple
from unittest import mock

import torch

from tests.cuda_emulated.emulation import registered, streams
from tests.cuda_emulated.emulation.build import BUILT
from tests.cuda_emulated.emulation.device import NO_CONTEXT, native
from tests.cuda_emulated.emulation.kernels import compile_kernels

# The values of CUresult.
INVALID_VALUE, INVALID_IMAGE, INVALID_CONTEXT, NO_BINARY_FOR_GPU, INVALID_PTX = 1, 200, 201, 209, 218
INVALID_HANDLE, NOT_FOUND, ILLEGAL_ADDRESS, LAUNCH_TIMEOUT, UNKNOWN = 400, 500, 700, 702, 999
ALREADY_REGISTERED, NOT_REGISTERED = 712, 713
_MAPPED = 2  # a flag of cuMemHostRegister

_FIRST_CONTEXT = 0x1000_0000_0000  # handles are wider than an int, to catch a call without argtypes
_FIRST_HANDLE = 0x2000_0000_0000
_LOWEST_ADDRESS = 1 << 24  # smaller words are sizes

_CDLL, _libc = ctypes.CDLL, ctypes.CDLL(None)
_functions = {}


class Launch(NamedTuple):
    name: str
    grid: tuple
    block: tuple
    parameters: list  # the bytes of each


class _Module(NamedTuple):
    device: int
    source: str


class _Refused(Exception):
    """Its arguments are the status and the reason."""


launches = collections.Counter()  # by the kernel's name
images = []  # "sm_90" for each binary that was loaded, "compute_90" for PTX
_handles, _compiling = {}, threading.local()
_SOURCES = BUILT / "sources"  # by image, as the product keeps those from one job to the next
_kernels_of = functools.cache(compile_kernels)
_faults = dict.fromkeys(["passes", "common", "launch"], lambda unchanged: unchanged)


def planted(**faults):
    """A block in which `passes` or `common` rewrites the text of those kernels, or `launch` each `Launch`."""
    return mock.patch.dict(_faults, faults)


def _as_planted(source):
    return _kernels_of(_faults["common" if "KERNEL merge_forward" in source else "passes"](source))


def compile_planted():
    """Now, and not within a launch that a peer waits for."""
    for module in list(_handles.values()):
        if isinstance(module, _Module) and "KERNEL merge_forward" in module.source:
            _as_planted(module.source)


def _exported(*argument_types):
    """Makes it a C function that knows nothing of its arguments, like one fresh from `ctypes.CDLL`."""

    def export(function):
        def with_status(*arguments):
            try:
                function(*arguments)
            except _Refused as refusal:
                print(f"{function.__name__}: {refusal.args[1]}", file=sys.stderr)
                return refusal.args[0]
            except Exception:
                traceback.print_exc()
                return UNKNOWN
            return 0

        _functions[function.__name__] = ctypes.CFUNCTYPE(c_int, *argument_types)(with_status)
        return function

    return export


def _demand(condition, status, reason):
    if not condition:
        raise _Refused(status, reason)


def _device_of_context():
    device = native().current_context()
    _demand(device != NO_CONTEXT, INVALID_CONTEXT, "this thread has no current context")
    return device


def _new_handle(value):
    handle = _FIRST_HANDLE + len(_handles)
    _handles[handle] = value
    return handle


def _look_up(handle):
    _demand(handle in _handles, INVALID_HANDLE, "no such handle")
    return _handles[handle]


@_exported(POINTER(c_void_p))
def cuCtxGetCurrent(context):
    device = native().current_context()
    context[0] = None if device == NO_CONTEXT else _FIRST_CONTEXT + device


@_exported(c_void_p)
def cuCtxSetCurrent(context):
    _demand(not context or 0 <= context - _FIRST_CONTEXT < native().device_count(), INVALID_CONTEXT, "no such context")
    native().set_context(context - _FIRST_CONTEXT if context else NO_CONTEXT)


def architecture_of(image):
    """Of a cubin or of PTX, and which of the two it is."""
    header = ctypes.string_at(image, 64)
    if header.startswith(b"\x7fELF"):
        (flags,) = struct.unpack_from("I", header, 48)
        return (flags >> 8 if header[8] >= 8 else flags) & 0xFF, "sm"  # its place depends on the ELF's ABI version
    target = re.search(rb"^\.target sm_(\d+)", ctypes.string_at(image), re.MULTILINE)
    _demand(target, INVALID_IMAGE, "neither a cubin nor PTX")
    return int(target[1]), "compute"


def _source_file(image):
    header, length = ctypes.string_at(image, 64), -1  # PTX ends in a zero, and an ELF file with one of its two tables
    if header.startswith(b"\x7fELF"):
        segments, sections, segment_bytes, segment_count, section_bytes, section_count = struct.unpack(
            "32x2Q6x4H2x", header
        )
        length = max(segments + segment_bytes * segment_count, sections + section_bytes * section_count)
    return _SOURCES / hashlib.sha256(ctypes.string_at(image, length)).hexdigest()[:16]


@_exported(POINTER(c_void_p), c_void_p)
def cuModuleLoadData(module, image):
    device = _device_of_context()
    (major, minor), (number, kind) = torch.cuda.get_device_capability(device), architecture_of(image)
    reason = f"{kind}_{number} cannot run on sm_{major}{minor}"
    if kind == "sm":
        _demand(10 * major <= number <= 10 * major + minor, NO_BINARY_FOR_GPU, reason)
    else:
        _demand(number <= 10 * major + minor, INVALID_PTX, reason)
    images.append(f"{kind}_{number}")
    module[0] = _new_handle(_Module(device, _source_file(image).read_text()))


@_exported(POINTER(c_void_p), c_void_p, c_char_p)
def cuModuleGetFunction(function, handle, name):
    _device_of_context()
    module, name = _look_up(handle), name.decode()
    _demand(name in _kernels_of(module.source), NOT_FOUND, f"no kernel is called {name}")
    function[0] = _new_handle((module, name))


@_exported(c_void_p, c_size_t, c_uint)
def cuMemHostRegister_v2(address, length, flags):
    _device_of_context()
    _demand(address not in registered.aliases, ALREADY_REGISTERED, "it is registered already")
    _demand(flags & _MAPPED and registered.register(address, length), INVALID_VALUE, "a device cannot see this memory")


@_exported(POINTER(c_void_p), c_void_p, c_uint)
def cuMemHostGetDevicePointer_v2(on_device, address, flags):
    _device_of_context()
    _demand(address in registered.aliases and not flags, INVALID_VALUE, "it is not registered")
    on_device[0] = registered.aliases[address][0]


@_exported(c_void_p)
def cuMemHostUnregister(address):
    _device_of_context()
    _demand(address in registered.aliases, NOT_REGISTERED, "it is not registered")
    registered.unregister(address)


def _is_out_of_reach(word):
    """Whether it is the address of memory that is neither the device's, pinned nor registered, or has been freed."""
    if word < _LOWEST_ADDRESS or word >> 47 or native().is_reachable(word) or registered.holds(word):
        return False
    return _libc.mincore(c_void_p(word - word % mmap.PAGESIZE), c_size_t(1), ctypes.create_string_buffer(1)) == 0


@_exported(c_void_p, *[c_uint] * 7, c_void_p, POINTER(c_void_p), c_void_p)
def cuLaunchKernel(handle, *arguments):
    *sizes, shared_bytes, stream, addresses, extra = arguments
    device, (module, name) = _device_of_context(), _look_up(handle)
    _demand(module.device == device, INVALID_HANDLE, f"{name} belongs to another device's context")
    # The real driver takes any stream, and the kernel then races with torch's.
    _demand((stream or 0) == native().current_stream(device), INVALID_HANDLE, "not torch's current stream")
    _demand(addresses and not extra and not shared_bytes, INVALID_VALUE, "the emulation takes plain parameters only")
    kernel = _as_planted(module.source)[name]
    parameters = [ctypes.string_at(addresses[index], size) for index, size in enumerate(kernel.parameter_sizes)]
    _, grid, block, parameters = _faults["launch"](Launch(name, tuple(sizes[:3]), tuple(sizes[3:]), parameters))
    fits = block[0] * block[1] * block[2] <= kernel.most_threads and grid[0] < 2**31 and max(grid[1:]) < 2**16
    _demand(all(grid + block) and fits, INVALID_VALUE, f"{name} cannot run as {grid} blocks of {block}")

    def run():
        for parameter in parameters:
            for index, (word,) in enumerate(struct.iter_unpack("q", parameter[: len(parameter) // 8 * 8])):
                reason = f"word {index} of {name} points to host or freed memory"
                _demand(not _is_out_of_reach(word), ILLEGAL_ADDRESS, reason)
        _demand(kernel.run(grid, block, parameters), LAUNCH_TIMEOUT, f"the threads of {name} wait for each other")
        _demand(native().fences_were_intact(), ILLEGAL_ADDRESS, f"{name} wrote outside a tensor")

    launches[name] += 1
    streams.submit(run)


class _Driver:
    def __getattr__(self, name):
        if name not in _functions:  # not the usual AttributeError, which the product takes for an old driver
            raise NotImplementedError(f"the emulated driver has no {name}; add it to {__file__}")
        function = vars(self)[name] = _libc._FuncPtr(ctypes.cast(_functions[name], c_void_p).value)
        return function


class _Loader(_CDLL):
    def __new__(cls, name=None, *arguments, **options):
        return _Driver() if name == "libcuda.so.1" else super().__new__(cls)

    def __init__(self, name, *arguments, **options):
        super().__init__(name, *arguments, **options)
        with contextlib.suppress(AttributeError):
            self.nvrtcCreateProgram.errcheck = _note_source
            self.nvrtcGetCUBIN.errcheck = self.nvrtcGetPTX.errcheck = _keep_source


def _note_source(status, function, arguments):
    _compiling.source = ctypes.cast(arguments[1], c_char_p).value
    return status


def _keep_source(status, function, arguments):
    _SOURCES.mkdir(parents=True, exist_ok=True)
    unfinished = _SOURCES / f"of {os.getpid()} {threading.get_ident()}"
    unfinished.write_bytes(_compiling.source)
    unfinished.replace(_source_file(ctypes.addressof(arguments[1])))
    return status


class _LoaderWithoutNvrtc(_Loader):
    def __init__(self, name, *arguments, **options):
        if "libnvrtc" in str(name):
            raise OSError(f"{name}: cannot open shared object file: No such file or directory")
        super().__init__(name, *arguments, **options)


def install(has_nvrtc):
    os.environ["SYNCBN_CACHE"] = str(BUILT)
    ctypes.CDLL = _Loader if has_nvrtc else _LoaderWithoutNvrtc
