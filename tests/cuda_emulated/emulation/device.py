"""The compiled half of the emulated device."""

import ctypes
import functools
from pathlib import Path

import torch

from tests.cuda_emulated.emulation.build import HERE, shared_library

NO_CONTEXT = -1
ALLOCATIONS, TORCH_LAUNCHES = range(2)  # as in state.h

_SOURCES = ["device.cc", "operators.cc", "ddp_timer.cc"]
_ARGUMENT_COUNTS = {
    **dict.fromkeys(["device_count", "current_device", "current_context", "count_launch", "fences_were_intact"], 0),
    **dict.fromkeys(["exchange_device", "current_stream", "set_context", "exchange_inside_stand_in"], 1),
    **dict.fromkeys(["read_counter", "is_reachable", "let_host_wait", "serve_streams_by"], 1),
    **dict.fromkeys(["free_what_was_held", "host_may_wait_now", "live_bytes", "most_bytes", "reset_most_bytes"], 0),
}


def build():
    home = Path(torch.__file__).parent
    abi = f"-D_GLIBCXX_USE_CXX11_ABI={int(torch.compiled_with_cxx11_abi())}"
    return shared_library(
        [f"// torch {torch.__version__}\n{(HERE / name).read_text()}" for name in _SOURCES],
        ["memory.h", "state.h"],
        ["-std=c++20", abi],
        ["-lc10", "-ltorch_cpu"],
        [f"-I{home / 'include'}", f"-L{home / 'lib'}"],
    )


@functools.cache
def native():
    """Loading it changes torch for good."""
    library = ctypes.PyDLL(str(build()))
    for name, count in _ARGUMENT_COUNTS.items():
        function = getattr(library, name)
        function.argtypes, function.restype = [ctypes.c_int64] * count, ctypes.c_int64
    library.install()
    return library
