from collections.abc import Sequence
from typing import Any, Protocol, final

import numpy as np
from numpy.typing import NDArray
from typing_extensions import TypeAlias

# (dtype, outer, channels, inner, threads). dtype: 0 float32, 1 float64, 2 bfloat16, 3 float16.
_Plan: TypeAlias = tuple[int, int, int, int, int]
# (address, nbytes) of a dense [outer, channels, inner] array, which the caller keeps alive during the call.
_Activation: TypeAlias = tuple[int, int]
# Contiguous, one item a channel.
_Vector: TypeAlias = NDArray[np.float64]
# (address, nbytes, itemsize) of a contiguous float32 or float64 vector, or of an int64 counter.
_Tensor: TypeAlias = tuple[int, int, int]

def moments(plan: _Plan, x: _Activation, mean_out: _Vector, m2_out: _Vector, /) -> None:
    """The mean and the centred sum of squares of each channel."""

def normalize(
    plan: _Plan,
    x: _Activation,
    residual: _Activation | None,
    y_out: _Activation,
    mean: _Vector,
    scale: _Vector,
    shift: _Vector | None,
    relu: bool,
    /,
) -> None:
    """y = (x - mean) * scale + shift + residual, then a ReLU that keeps NaN."""

def gradient_sums(
    plan: _Plan,
    dy: _Activation,
    x: _Activation,
    y: _Activation | None,
    gated_out: _Activation | None,
    mean: _Vector,
    sum_dy_out: _Vector,
    sum_dy_centred_out: _Vector,
    /,
) -> None:
    """The sums of g and g * (x - mean). g is dy, or with `y`, dy zeroed where y <= 0 and kept in `gated_out`."""

def input_gradient(
    plan: _Plan,
    dy: _Activation,
    x: _Activation,
    dx_out: _Activation,
    mean: _Vector,
    scale: _Vector,
    mean_dy: _Vector,
    slope: _Vector,
    /,
) -> None:
    """dx = scale * (dy - mean_dy - slope * (x - mean)). `dx_out` may be `dy`."""

def widen(tensor: _Tensor, width: int, out: _Vector, /) -> None: ...
def narrow(values: _Vector, factors: _Vector | None, width: int, tensor_out: _Tensor, /) -> None: ...
def pack(header: _Vector, count: float, first: _Vector, second: _Vector, width: int, out: _Vector, /) -> None:
    """One message, laid out as in syncbn_core.message."""

def rows_start_with(rows: NDArray[Any], count: int, prefix: bytes, /) -> bool:
    """Whether each of the `count` rows of a contiguous array does."""

def pool_moments(
    rows: NDArray[np.float64],
    ranks: int,
    width: int,
    weight: _Tensor | None,
    running_mean: _Tensor | None,
    running_var: _Tensor | None,
    counter: _Tensor | None,
    momentum: float | None,
    eps: float,
    out: NDArray[np.float64],
    /,
) -> float:
    """Merge forward messages and move the buffers. `out` gets mean, invstd and scale as rows. Returns the count."""

def pool_gradients(
    rows: NDArray[np.float64], ranks: int, width: int, count: float, invstd: _Vector, out: NDArray[np.float64], /
) -> None:
    """Reduce backward messages. `out` gets the factors mean_dy and slope as rows."""

def instruction_set() -> str:
    """The one in use: "avx512", "avx2" or "baseline"."""

def _instruction_sets() -> list[str]:
    """Those that this CPU runs, best first."""

def _use_instruction_set(name: str, /) -> None: ...

@final
class _Member: ...

class _Wait(Protocol):
    def check(self, missing: Sequence[int], /) -> None: ...
    def lost(self, members: Sequence[int], /) -> BaseException: ...

SLOT_BYTES: int

def segment_bytes(size: int, /) -> int:
    """The length of a segment for `size` members."""

def attach(descriptor: int, index: int, size: int, last_round: int, /) -> _Member:
    """Join a segment. On success the member owns the descriptor."""

def allgather(
    member: _Member, payload: NDArray[Any], out: NDArray[Any], wait: _Wait, /
) -> tuple[list[int], list[bytes]] | None:
    """Fill `out`, or if the payloads differ in size, return each one's byte count and first bytes."""

def detach(member: _Member, /) -> None: ...
