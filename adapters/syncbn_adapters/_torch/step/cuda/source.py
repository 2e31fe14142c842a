"""The CUDA source of our kernels, and the layout of their arguments."""

from __future__ import annotations

import struct
from importlib.resources import files

from syncbn_core.as_c import c_source, c_source_for_allreduce
from syncbn_core.message import CHECKED_WORDS, HEADER_WORDS

from ...._sync.transports.mailbox_memory import LINE_BYTES, ROW_BYTES, Cause

THREADS = 512  # in a block
MAILBOX_THREADS = 256  # few, so that the block which waits finds room beside NCCL's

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
MAILBOX_ARGUMENTS = dict.fromkeys(["gather", "leave"], struct.Struct(f"QQqqqQQq{4 * HEADER_WORDS}s0q"))


def _read(name: str) -> str:
    return (files(__package__) / name).read_text()


def cuda_source() -> str:
    macros = [f"#define THREADS {THREADS}", "#define CORE __device__ inline"]
    texts = map(_read, ("dtypes.cu", "channels.cu", "moments.cu"))
    return "\n".join([*macros, c_source(), c_source_for_allreduce(), *texts])


def mailbox_source() -> str:
    """Apart from the others, since a rank whose own kernels have failed their check still needs these."""
    sizes = {"LINE_BYTES": LINE_BYTES, "ROW_BYTES": ROW_BYTES, "THREADS": MAILBOX_THREADS}
    macros = {**sizes, "CHECKED_WORDS": CHECKED_WORDS, "HEADER_WORDS": HEADER_WORDS, **Cause.__members__}
    return "\n".join([*(f"#define {name} {int(value)}" for name, value in macros.items()), _read("mailbox.cu")])
