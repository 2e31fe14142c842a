"""The CUDA source of our kernels, and the layout of their arguments."""

from __future__ import annotations

import struct
from importlib.resources import files

from syncbn_core.as_c import c_source, c_source_for_allreduce

THREADS = 512  # in a block

_VECTOR = "Qq"  # address, dtype
_GATHERED = "QqqQqQ"  # address, ranks, width, pinned headers, addends, checksum

# Each kernel's one argument, field for field as in the .cu files.
MOMENTS_ARGUMENTS = dict.fromkeys(["local_moments", "join_parts"], struct.Struct("QqqqqQQqq"))
CHANNELS_ARGUMENTS = {
    "pack": struct.Struct("QQqqdQ" + 2 * _VECTOR),
    "pack_sums": struct.Struct("QQqqdQ" + 6 * _VECTOR),
    "reduce_moments": struct.Struct(_GATHERED + 4 * _VECTOR + "Qdqd"),
    "reduce_gradients": struct.Struct(_GATHERED + 3 * _VECTOR),
}


def cuda_source() -> str:
    texts = [(files(__package__) / name).read_text() for name in ("dtypes.cu", "channels.cu", "moments.cu")]
    macros = [f"#define THREADS {THREADS}", "#define CORE __device__ inline"]
    return "\n".join([*macros, c_source(), c_source_for_allreduce(), *texts])
